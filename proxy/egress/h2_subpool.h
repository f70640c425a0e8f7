/* egress/h2_subpool.h: interchangeable HTTP/2 connections to one backend, and the calls that wait
 * for them. It connects on demand and closes idle connections. Private to h2_pool.c. */
#pragma once
#include "base/hash.h"
#include "egress/backend_set.h"
#include "http/call.h"
#include "net/source_address.h"

struct h2_subpool;
struct ring_conn_set;

/* The pool's state for one call, stored in the call's user data. */
struct h2_pool_call {
    struct h2_call *call;
    struct list node; /* in a queue of `subpool`, until the request is sent */
    struct h2_pool *pool;
    struct backend_selection selection;
    struct h2_subpool *subpool; /* of the selected backend, or nullptr */
    struct caller caller;
    struct ip_port source, destination;
    unsigned attempt_count; /* how often the request has been sent */
    bool needs_exclusive;   /* it must not share a connection with later calls */
    bool non_grpc;
};

/* Shared by all subpools of one pool. */
struct h2_subpool_config {
    struct account *account;
    struct h2_context *http2;
    struct ring_conn_set *rings;
    bool uses_proxy_protocol;
    bool retired; /* close connections as soon as they are idle */
    /* `call` got no connection: see subpool->failure. Must remove it from `subpool`. */
    void (*on_call_failed)(struct h2_pool_call *call, const struct h2_subpool *subpool);
    /* `subpool` has no calls and no connections. Must deinitialize it. */
    void (*on_empty)(struct h2_subpool *subpool);
};

/* Calls may share a connection only if their keys are equal. */
struct h2_subpool_key {
    uint64_t backend_id;
    struct caller caller;
    struct ip_port source; /* set only if the PROXY header includes it */
    bool non_grpc; /* such a request may have trailers, which make a gRPC server disconnect */
};

struct h2_subpool {
    struct list node;          /* the pool's */
    struct hash_node key_node; /* likewise */
    struct h2_subpool_key key;
    struct h2_subpool_config *config;
    struct address address;
    const struct endpoint *endpoint;
    struct loop_task maintain_task;
    size_t call_count;
    struct list waiting, waiting_exclusive, failed; /* calls */
    struct list connections;
    struct list available, idle; /* connections below their call limit, with and without calls */
    struct h2_pool_connection *pending_connection; /* not ready yet; at most one at a time */
    struct {
        enum mux_reason reason;
        enum outcome outcome;
        struct error cause;
    } failure; /* of the calls in `failed` */
};

/* Borrows `config`, and backend->endpoint. */
void h2_subpool_init(struct h2_subpool *subpool, struct h2_subpool_config *config,
                     const struct h2_subpool_key *key, const struct backend *backend);

/* Fails the waiting calls and closes all connections, which resets their calls. */
void h2_subpool_deinit(struct h2_subpool *subpool);

/* Sends `call` or queues it. May free `call`. */
void h2_subpool_add_call(struct h2_subpool *subpool, struct h2_pool_call *call);

/* Does nothing if `call` has no subpool. */
void h2_subpool_remove_call(struct h2_pool_call *call);

/* Call after setting config->retired. */
void h2_subpool_schedule_maintenance(struct h2_subpool *subpool);

/* Fails a call that no backend has processed, so that it may be retried on another peer. */
void h2_pool_call_refuse(struct h2_pool_call *call, enum mux_reason reason, const char *text);
