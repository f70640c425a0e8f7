/* preload/socket/fd_reclaim.h: closes the library's descriptors when the application needs their
 * numbers. All connections then return to their sockets, and attach again once there is capacity.
 * Safe in any thread, signal handler or vfork() child. All functions preserve errno. */
#pragma once
#include <errno.h>

/* Call it with the result of a call that allocates the descriptor `fd`, or fails with -1. Returns
 * true if the call failed with EMFILE and must be repeated. */
bool fd_reclaim_should_retry(int fd);

/* Evaluates `call` into `fd`, and again if the library's descriptors caused EMFILE. */
#define RETRY_ON_EMFILE(fd, call)                                                                  \
    for (int errno_before_call = errno; fd_reclaim_should_retry((fd) = (call));)                   \
    errno = errno_before_call

/* Closes every internal descriptor. It must not be called if is_reentrant_call(). */
void fd_reclaim_all(void);
