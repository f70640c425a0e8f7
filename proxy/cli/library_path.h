/* cli/library_path.h: finds the builds of the preload library that belong to this program. */
#pragma once
#include "base/error.h"

#include <limits.h>

#define LIBRARY_NAME "libsidelane-preload.so"

/* Writes the absolute path of `name`, which is beside this program in a build directory, and in
 * the library directory once installed. */
[[nodiscard]] bool library_path_find(const char *name, char path[PATH_MAX], struct error *err);
