/* preload/base/fd_placement.h: chooses numbers for the library's descriptors that the application
 * reaches last, or never. Thread-safe. */
#pragma once

constexpr int FD_MARGIN_MAX = 64;

/* Returns the soft RLIMIT_NOFILE, at most INT_MAX. Preserves errno. */
int fd_placement_get_limit(void);

/* Returns how many free numbers, at most FD_MARGIN_MAX, must stay between the application's
 * descriptors and the library's. They serve calls that the library does not intercept. */
int fd_placement_get_margin(int limit);

/* Returns a close-on-exec duplicate of `fd`, or -1. Its number is at or above the soft limit if the
 * hard limit allows that, and otherwise as high as possible. The search skips each number for which
 * `is_internal` is true. Requires a call guard. */
int fd_placement_duplicate(int fd, bool (*is_internal)(int fd));

void fd_placement_reset_after_fork(void);
