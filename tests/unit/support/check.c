#include "support/check.h"

#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

void assert_contains(const char *text, const char *substring)
{
    if (strstr(text, substring) == nullptr)
        fail_msg("\"%s\" does not contain \"%s\"", text, substring);
}

void write_file(const char *directory, const char *name, const char *format, ...)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", directory, name);
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    va_list args;
    va_start(args, format);
    /* NOLINTNEXTLINE(clang-analyzer-unix.Stream): a failed call fails the test */
    vfprintf(file, format, args);
    va_end(args);
    assert_int_equal(fclose(file), 0);
}

static int remove_entry(const char *path, const struct stat *, int, struct FTW *)
{
    return remove(path);
}

void remove_directory(const char *directory)
{
    assert_int_equal(nftw(directory, remove_entry, 8, FTW_DEPTH | FTW_PHYS), 0);
}
