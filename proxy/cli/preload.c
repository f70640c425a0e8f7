/* cli/preload.c: the preload command, which copies the library for other containers. */
#include "base/file.h"
#include "cli/commands.h"
#include "cli/library_path.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <sys/stat.h>
#include <unistd.h>

/* Each program's loader selects the build for its C library: glibc expands $PLATFORM in LD_PRELOAD
 * to the processor type, and musl treats it as a literal directory name. */
#define GLIBC_DIRECTORY "glibc"
#define MUSL_DIRECTORY "$PLATFORM"

constexpr size_t FILE_MAX = MIB(16);

/* Built by deploy/lib/portable-preload.sh. */
static const struct {
    const char *from, *to;
} copies[] = {
    {.from = "sidelane/musl/" LIBRARY_NAME, .to = MUSL_DIRECTORY "/" LIBRARY_NAME},
    {.from = "sidelane/glibc/" LIBRARY_NAME, .to = GLIBC_DIRECTORY "/" LIBRARY_NAME},
    {.from = "sidelane/glibc/libdl.so.2", .to = GLIBC_DIRECTORY "/libdl.so.2"},
    {.from = "sidelane/glibc/libpthread.so.0", .to = GLIBC_DIRECTORY "/libpthread.so.0"},
};

static bool copy_file(const char *from, const char *to, struct error *err)
{
    char path[PATH_MAX];
    if (!library_path_find(from, path, err)) {
        error_add_hint(
            err, "the image and the .deb have it; elsewhere, run deploy/lib/portable-preload.sh");
        return false;
    }
    struct buffer content = {};
    bool copied = file_read(path, FILE_MAX, &content, err) && file_replace(to, &content, err);
    buffer_free(&content);
    return copied;
}

static bool create_directories(struct error *err)
{
    const char *const directories[] = {GLIBC_DIRECTORY, MUSL_DIRECTORY};
    for (size_t i = 0; i < COUNT_OF(directories); i++)
        if (mkdir(directories[i], 0755) != 0 && errno != EEXIST)
            return error_set(err, errno, "cannot create the directory %s", directories[i]);

    /* The kernel's AT_PLATFORM, and the values that glibc substitutes on some x86 processors. */
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    const char *const platforms[] = {(const char *)getauxval(AT_PLATFORM), "haswell", "xeon_phi"};
    for (size_t i = 0; i < COUNT_OF(platforms); i++) {
        if (platforms[i] == nullptr)
            continue;
        if (symlink(GLIBC_DIRECTORY, platforms[i]) != 0 && errno != EEXIST)
            return error_set(err, errno, "cannot create the symbolic link %s", platforms[i]);
    }
    return true;
}

static bool populate_directory(const char *directory, struct error *err)
{
    char path[PATH_MAX];
    if (realpath(directory, path) == nullptr)
        return error_set(err, errno, "cannot find %s", directory);
    if (chdir(path) != 0)
        return error_set(err, errno, "cannot enter %s", directory);
    umask(022); /* the application runs as another user */
    if (!create_directories(err))
        return false;
    for (size_t i = 0; i < COUNT_OF(copies); i++)
        if (!copy_file(copies[i].from, copies[i].to, err))
            return false;

    struct buffer list = {};
    buffer_printf(&list, "%s/" GLIBC_DIRECTORY "/" LIBRARY_NAME "\n", path);
    bool written = file_replace("ld.so.preload", &list, err);
    buffer_free(&list);
    return written;
}

int command_preload(const struct command_line *line)
{
    struct error err;
    if (!populate_directory(line->operands[0], &err)) {
        fprintf(stderr, "sidelane preload: %s\n", err.text);
        return EXIT_FAILED;
    }
    /* The chart cannot read an image's environment, so the init container's log has this notice. */
    fprintf(stderr, "sidelane preload: notice: the chart's LD_PRELOAD replaces one that the "
                    "application's image sets (such as jemalloc); repeat it in env, or use the "
                    "annotation sidelane/preload-by-file\n");
    return EXIT_OK;
}
