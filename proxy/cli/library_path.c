#include "cli/library_path.h"

#include "base/buffer.h"

#include <errno.h>
#include <libgen.h>
#include <stdlib.h>

bool library_path_find(const char *name, char path[PATH_MAX], struct error *err)
{
    char program[PATH_MAX];
    if (realpath("/proc/self/exe", program) == nullptr)
        return error_set(err, errno, "cannot resolve /proc/self/exe");
    const char *directory = dirname(program);
    const char *const search_paths[] = {".", SIDELANE_LIBRARY_FROM_PROGRAM};
    for (size_t i = 0; i < COUNT_OF(search_paths); i++) {
        struct buffer candidate = {};
        buffer_printf(&candidate, "%s/%s/%s", directory, search_paths[i], name);
        bool found = realpath(buffer_get_string(&candidate), path) != nullptr;
        buffer_free(&candidate);
        if (found)
            return true;
    }
    return error_set(err, 0, "cannot find %s in %s or %s/" SIDELANE_LIBRARY_FROM_PROGRAM, name,
                     directory, directory);
}
