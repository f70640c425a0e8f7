/* cli/program.h: finds the program that a command runs, and whether the preload library can
 * intercept it. */
#pragma once
#include "base/util.h"

#include <limits.h>

struct program_info {
    char path[PATH_MAX];         /* of the last file inspected: the command, or its interpreter */
    const char *incompatibility; /* a static predicate such as "is statically linked", or nullptr */
    bool has_other_libc;         /* its loader would fail on the library */
    bool needs_asan_runtime;
};

/* Writes the path of the executable file that execvp() would run for `command`. Returns false if
 * there is none. */
[[nodiscard]] bool program_find(const char *command, char path[PATH_MAX]);

/* Follows #! lines, also through env(1). A file that execve() would refuse is not incompatible. */
void program_inspect(const char *path, struct program_info *out);
