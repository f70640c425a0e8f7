/* http/session/validator.h: validates received messages against RFC 9113, section 8. gRPC messages
 * are exempt from most checks, because gRPC's own libraries send and accept much that it forbids,
 * such as a socket path as the authority, or metadata named "upgrade". */
#pragma once
#include "http/session/header_list.h"

/* The state of one received message. Starts zeroed. Only validator.c writes its members. */
struct h2_validator {
    uint64_t content_length, received_bytes;
    bool grpc, has_initial_headers, has_content_length;
    bool may_omit_body; /* a response to HEAD has a content-length but no body */
};

/* These perform the checks that concern only one field. The lists that are passed to the functions
 * below must have been summarized with the result of the second. Its `name_class` is the class of
 * the name, or of any field with that name. */
struct h2_field_class h2_validator_classify_name(const uint8_t *name, size_t len);
struct h2_field_class h2_validator_classify_field(const struct h2_header *field,
                                                  struct h2_field_class name_class);

/* Each function returns false if the message is malformed. */
[[nodiscard]] bool h2_validator_check_request(struct h2_validator *validator,
                                              const struct h2_header_list *headers,
                                              bool end_stream);
/* For every header list but a request's first. */
[[nodiscard]] bool h2_validator_check_header_list(struct h2_validator *validator,
                                                  const struct h2_header_list *headers,
                                                  bool end_stream);
[[nodiscard]] bool h2_validator_check_data(struct h2_validator *validator, size_t len,
                                           bool end_stream);
