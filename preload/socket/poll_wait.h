/* preload/socket/poll_wait.h: polls sockets on rings and other descriptors. Thread-safe. */
#pragma once
#include <poll.h>
#include <signal.h>
#include <stdint.h>

/* Returns true if `fds` has no tracked socket. It also disables every epoll set in `fds`, because
 * the kernel cannot see the events of user-space items. */
bool poll_can_use_kernel(const struct pollfd *fds, nfds_t count);

/* Has the semantics of ppoll(), with an absolute `deadline`. */
int poll_wait(struct pollfd *fds, nfds_t count, uint64_t deadline, const sigset_t *mask);
