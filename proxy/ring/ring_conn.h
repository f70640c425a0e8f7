/* ring/ring_conn.h: a local_conn that starts on its socket, and switches to rings and back whenever
 * the application's library requests it, transparently to its owner. Call only from its worker. */
#pragma once
#include "net/address.h"
#include "ring/ring_notifier.h"
#include "ring/ring_socket_info.h"
#include "stream/account.h"
#include "stream/local_conn.h"

/* Shared by all workers. */
struct ring_budgets {
    struct budget *buffered;   /* max_buffered, which stream windows also use */
    struct budget bytes;       /* the part of `buffered` that rings may use */
    struct budget large_bytes; /* the part of `bytes` for rings above RING_SIZE_COMPACT */
    struct budget pairs;
};

void ring_budgets_init(struct ring_budgets *budgets, struct budget *buffered);

/* The connections of one worker. Borrows both arguments. Returns nullptr when out of memory. */
struct ring_conn_set *ring_conn_set_new(struct loop *loop, struct ring_budgets *budgets);

/* Call after its notifiers are freed and each connection's owner has closed it. Accepts nullptr. */
void ring_conn_set_free(struct ring_conn_set *set);

/* Disabling moves every connection back to its socket. */
void ring_conn_set_enable(struct ring_conn_set *set, bool enabled);

/* Like socket_conn_new(). `client` is the address that `fd` was accepted from, or nullptr for a
 * connection to a backend. References `account`. If `set` is nullptr, it returns a socket_conn. */
struct local_conn *ring_conn_new(struct ring_conn_set *set, struct account *account, int fd,
                                 const struct address *client);

/* The arguments and results of ring_conn_set_attach(). */
struct ring_attachment {
    const struct ring_socket_info *socket_info;
    uint32_t ring_index;
    bool may_create_notifier, accepts_compact;
    /* The process's notifier with this worker. If nullptr, it may be set to a new one, which the
     * caller owns. */
    struct ring_notifier *notifier;
    struct ring_reply *reply;
    int *reply_fds; /* RING_FD_COUNT elements, initially -1; the caller owns those that are set */
};

/* All three return false if `set` has no connection that matches the socket_info. */
bool ring_conn_set_attach(struct ring_conn_set *set, struct ring_attachment *attachment);
bool ring_conn_set_detach(struct ring_conn_set *set, const struct ring_socket_info *info,
                          bool disable_rings);
/* Records why the library keeps the connection on its socket. */
bool ring_conn_set_record_cause(struct ring_conn_set *set, const struct ring_socket_info *info,
                                enum ring_cause cause);
