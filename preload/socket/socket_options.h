/* preload/socket/socket_options.h: the socket options that the rings emulate, and those that rule
 * rings out. The tracked socket's lock protects the struct. All functions preserve errno. */
#pragma once
#include <time.h>

constexpr int OPTION_TCP_INQ = 36; /* also TCP_CM_INQ; older headers lack both */

struct socket_options {
    bool reports_unread_bytes; /* TCP_INQ */
    bool corked;               /* TCP_CORK, which is off in the kernel while the socket has rings */
    bool is_cached; /* whether the fields below are valid; cleared when they may have changed */
    bool nonblocking;
    struct timespec receive_timeout, send_timeout; /* zero for none */
};

bool socket_is_tcp(int fd);

/* Returns whether the setsockopt() option `name` has semantics that the rings cannot provide. */
bool socket_option_requires_kernel(int level, int name);

/* Returns whether `fd` is TCP and has no such option set, not even inherited from its listener. */
bool socket_options_allow_rings(int fd);

/* Move the TCP_CORK state from the kernel to `options`, and back. */
void socket_options_on_attach(struct socket_options *options, int fd);
void socket_options_on_detach(struct socket_options *options, int fd);

/* Call it after TCP_INQ is set on a socket with rings. */
void socket_options_read_inq(struct socket_options *options, int fd);

/* Refreshes the cached fields from `fd` if necessary. */
bool socket_options_is_blocking(struct socket_options *options, int fd);

/* Returns nullptr for no timeout. Valid only after socket_options_is_blocking() returned true. */
const struct timespec *socket_options_get_timeout(const struct socket_options *options,
                                                  bool writing);
