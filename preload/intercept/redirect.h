/* preload/intercept/redirect.h: makes every lookup of a wrapped function find its wrapper.
 *
 * LD_PRELOAD wins only a lookup by the wrapper's name that starts at the executable. dlsym() on a
 * handle, RTLD_NEXT, RTLD_DEEPBIND and aliases such as __close all find the C library's own symbol.
 * So those symbols are changed to point to the wrappers, as are references already bound to them.
 * No code is modified. */
#pragma once
#include "base/real.h"

/* A wrapper that this library does not export, and so is reached only after redirect_install(). */
struct redirect_hook {
    const char *name; /* nullptr ends an array */
    real_fn *wrapper;
    real_fn **original; /* receives the function that the wrapper replaces */
};

/* Redirects the C library to the exported wrappers and to `libc_hooks`, and liburing, if it is
 * loaded, to `liburing_hooks`. Records a coverage gap for whatever it cannot redirect. Call it
 * once, at startup, when no other thread can be loading an object. */
void redirect_install(const struct redirect_hook *libc_hooks,
                      const struct redirect_hook *liburing_hooks);
