/* tests/preload/random/waiter.h: one interface to poll(), select(), epoll and their variants. */
#pragma once
#include "model.h"

#include <poll.h>

struct waiter;

struct wait_call {
    const char *name;
    size_t weight;
    int (*wait)(const struct waiter *waiter, int timeout_ms);
    bool has_mask_argument; /* ppoll(), pselect() or epoll_pwait() */
    uint32_t epoll_mode;
};

/* Set the first four fields, and call waiter_init(). */
struct waiter {
    const struct wait_call *call;
    short event; /* POLLIN or POLLOUT */
    size_t fd_count;
    int fds[ENDPOINT_COUNT];
    int epoll_set;
};

const struct wait_call *choose_wait_call(void);

/* Returns an initialized waiter for `fd` alone, with a random call, which it logs. */
struct waiter create_waiter(int fd, short event);

void waiter_init(struct waiter *waiter);
void waiter_deinit(const struct waiter *waiter);

/* Returns a mask whose bit n is set if `fds[n]` is ready, or -1 with errno. An edge-triggered call
 * reports a socket only once for each edge. Owns no resource, so siglongjmp() may leave it. */
int waiter_wait(const struct waiter *waiter, int timeout_ms);
