/* http/session/context.h: the types that HTTP/2 sessions and calls have in common. */
#pragma once
#include "base/budget.h"
#include "base/log.h"
#include "event/loop.h"
#include "http/session/validator.h"
#include "mux/stream.h"

/* One for each thread. Its owner fills it in, and keeps it until the last session and call have
 * been freed. */
struct h2_context {
    struct loop *loop;
    struct h2_memory *memory;
    const struct budget *stream_budget; /* its limit is sent to clients as MAX_CONCURRENT_STREAMS */
    size_t header_limit_bytes;
    uint32_t ping_interval_ms; /* 0 disables pings */
    struct log_limit log_limit;
};

enum h2_role {
    H2_ROLE_SERVER, /* on a connection from a client */
    H2_ROLE_CLIENT  /* on a connection to a backend */
};

/* What a pool needs to choose a backend connection for a request. */
struct h2_request_info {
    size_t header_size; /* as RFC 9113 defines it */
    bool grpc, has_invalid_binary_field;
};

/* Valid only during on_request. */
struct h2_request {
    int32_t id;
    const struct h2_header_list *headers;
    struct h2_validator validator;   /* its state after `headers` */
    const struct mux_reset *failure; /* why the list is incomplete, or nullptr */
    bool end_stream;                 /* no body follows */
};
