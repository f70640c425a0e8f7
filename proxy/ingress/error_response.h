/* ingress/error_response.h: the response that the proxy generates for a failed HTTP/2 call. */
#pragma once
#include "http/session/headers.h"
#include "stream/account.h"

/* Appends a complete response to `headers`. If `has_sent_headers`, appends trailers for gRPC and
 * nothing otherwise. `route_name` may be empty. */
void error_response_append(struct buffer *headers, const char *route_name,
                           const struct mux_reset *reset, bool is_grpc, bool has_sent_headers);
