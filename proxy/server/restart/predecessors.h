/* server/restart/predecessors.h: the replaced processes that still serve streams. A peer that
 * resumes one of their links connects to this process, which authenticates it and forwards the
 * connection. Main thread only. */
#pragma once
#include "server/restart/restart_ipc.h"
#include "server/worker/worker_report.h"

/* Read-only outside predecessors.c. */
struct predecessor {
    struct list node;
    struct predecessor_set *set;
    uint32_t epoch;
    struct restart_socket_name name;
    pid_t pid;                /* 0 until the first connection to it */
    uint64_t stream_count;    /* from its last reply */
    struct event *exit_event; /* waits for EOF on a connection to it; or nullptr */
};

/* Must not move after predecessor_set_init(). */
struct predecessor_set {
    struct event_base *base;
    struct worker_pool *workers;
    struct list running; /* the oldest first */
    struct list resumes;
    size_t resume_count;
};

/* Borrows `workers`. */
void predecessor_set_init(struct predecessor_set *set, struct worker_pool *workers);
void predecessor_set_deinit(struct predecessor_set *set);

/* Returns false when out of memory. */
[[nodiscard]] bool predecessor_set_add(struct predecessor_set *set, uint32_t epoch,
                                       const struct restart_socket_name *name);

/* Call after the takeover. Removes each predecessor from `set` when it exits. */
void predecessor_set_watch(struct predecessor_set *set, struct event_base *base);

/* Both block until each predecessor replies or its query times out. */
void predecessor_set_list_streams(struct predecessor_set *set, struct stream_page *page);
void predecessor_set_fill_report(struct predecessor_set *set, struct snapshot *out);

/* Forwards `handshake` if it resumes a predecessor's link, or else calls worker_pool_accept_peer().
 */
void predecessor_set_accept_peer(struct predecessor_set *set, struct handshake *handshake);
