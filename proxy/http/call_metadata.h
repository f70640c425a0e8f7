/* http/call_metadata.h: what a call's headers contribute to stream reports and outlier ejection. */
#pragma once
#include "http/session/header_list.h"
#include "stream/account.h"

constexpr int H2_CALL_METHOD_MAX = 200;

/* Starts zeroed, with a `status` of -1. Its owner frees `method`. */
struct h2_call_metadata {
    /* The path for gRPC, else as in "GET /a"; nullptr if out of memory. The query is omitted, since
     * it may contain secrets. */
    char *method;
    const char
        *trace_id;       /* from traceparent or B3, inside the allocation of `method`; or nullptr */
    int status;          /* grpc-status for gRPC, else :status */
    uint32_t timeout_ms; /* the client's; 0 if it has none */
    enum outcome result; /* valid if `response_started` */
    bool grpc, response_started;
};

void h2_call_metadata_record_request(struct h2_call_metadata *metadata,
                                     const struct h2_header_list *headers, bool grpc);

/* Call for each header list of the response. Also counts the final grpc-status in `account`. */
void h2_call_metadata_record_response(struct h2_call_metadata *metadata, struct account *account,
                                      const struct h2_header_list *headers, bool end_stream);

/* Classifies a call that has ended, for outlier ejection of its peer or backend. */
enum outcome h2_call_metadata_get_outcome(const struct h2_call_metadata *metadata,
                                          const struct stream_info *info);
