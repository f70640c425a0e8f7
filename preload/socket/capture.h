/* preload/socket/capture.h: redirects connect() to the route whose `capture` range contains the
 * destination, while getpeername() still returns that destination. A connection to a range that is
 * known to be captured fails if no proxy takes it. Async-signal-safe. */
#pragma once
#include <sys/socket.h>

/* Returns true if SIDELANE_CAPTURE lists a range that may not be dialled directly. */
bool capture_has_required_ranges(void);

/* Returns false if the caller must make the real call. Otherwise it sets `*result` and errno as
 * connect() does. */
bool capture_connect(int fd, const struct sockaddr *address, socklen_t len, int *result);

/* Call it before a send to `address` with MSG_FASTOPEN in `*flags`. For a captured address it
 * connects `fd` and clears that flag. Returns false, and sets errno, if the send must fail. */
bool capture_prepare_fast_open(int fd, const struct sockaddr *address, socklen_t len, int *flags);

/* Returns the errno value for the application, given the kernel's `error` for `fd`. The kernel
 * reports a connect() that the proxy has failed as ECONNRESET. Preserves errno. */
int capture_translate_error(int fd, int error);

/* Call it after a successful getpeername(). If `fd` was captured, it writes up to `capacity` bytes
 * of the original destination to `address`. */
void capture_override_peer_name(int fd, struct sockaddr *address, socklen_t capacity);

/* Call it after `fd` is duplicated to `copy`. */
void capture_copy_peer_name(int fd, int copy);
