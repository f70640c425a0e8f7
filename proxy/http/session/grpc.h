/* http/session/grpc.h: the parts of gRPC that the proxy inspects. */
#pragma once
#include "http/session/header_list.h"
#include "stream/account.h"

/* Returns true if the content-type starts with application/grpc. */
bool h2_grpc_has_content_type(const struct h2_header_list *headers);

/* Returns true if the user-agent is grpc-go, which reports any stream that ends in the middle of a
 * message as INTERNAL, regardless of the trailers or the reset code. */
bool h2_grpc_is_go_client(const struct h2_header_list *headers);

/* Returns true if the user-agent is grpc-js, which sends PING only for keepalive, and does so
 * periodically even while it receives data. */
bool h2_grpc_is_node_client(const struct h2_header_list *headers);

/* Returns true if a -bin field is not base64, which makes gRPC's C core close the connection. */
bool h2_grpc_has_invalid_binary_field(const struct h2_header_list *headers);

/* Counts the grpc-status in `headers`, the last list of a response, if there is one. */
void h2_grpc_count_status(struct account *account, const struct h2_header_list *headers);

/* Tracks the boundaries of the length-prefixed messages in a body. Starts zeroed. */
struct h2_grpc_parser {
    uint32_t remaining; /* bytes left in the message; inside a prefix, the length parsed so far */
    uint8_t prefix_len; /* bytes of the current prefix parsed so far */
};

void h2_grpc_parser_advance(struct h2_grpc_parser *parser, const uint8_t *data, size_t len);

static inline bool h2_grpc_parser_is_mid_message(const struct h2_grpc_parser *parser)
{
    return parser->remaining > 0 || parser->prefix_len > 0;
}
