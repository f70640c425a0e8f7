#include "http/session/validator.h"

#include "http/session/grpc.h"

#include <nghttp2/nghttp2.h>

constexpr int LENGTH_DIGITS_MAX = 18;

static inline bool has_value(const struct h2_header_list *headers, enum h2_field_name name,
                             const char *text)
{
    struct cursor value = h2_header_list_get_value(headers, name);
    return value.remaining == strlen(text) && memcmp(value.next, text, strlen(text)) == 0;
}

/* These bytes could inject a header field behind a gateway to HTTP/1.1. */
static bool has_nul_cr_or_lf(const struct h2_header *field)
{
    return memchr(field->value, '\0', field->value_len) != nullptr ||
           memchr(field->value, '\r', field->value_len) != nullptr ||
           memchr(field->value, '\n', field->value_len) != nullptr;
}

static bool is_conforming_field(const struct h2_header *field, enum h2_field_name name)
{
    switch (name) {
    case H2_NAME_TE:
        return field->value_len == strlen("trailers") &&
               strncasecmp((const char *)field->value, "trailers", field->value_len) == 0;
    case H2_NAME_AUTHORITY:
    case H2_NAME_HOST:
        return nghttp2_check_authority(field->value, field->value_len) != 0;
    case H2_NAME_METHOD:
    case H2_NAME_PATH:
    case H2_NAME_SCHEME:
        return field->value_len > 0 && memchr(field->value, ' ', field->value_len) == nullptr &&
               memchr(field->value, '\t', field->value_len) == nullptr;
    default:
        return name != H2_NAME_CONNECTION_SPECIFIC;
    }
}

struct h2_field_class h2_validator_classify_name(const uint8_t *name, size_t len)
{
    return (struct h2_field_class){
        .name = h2_field_identify_name(name, len),
        .defects = nghttp2_check_header_name(name, len) == 0 ? H2_DEFECT_INVALID_NAME : 0};
}

struct h2_field_class h2_validator_classify_field(const struct h2_header *field,
                                                  struct h2_field_class name_class)
{
    struct h2_field_class result = {.name = name_class.name,
                                    .defects = name_class.defects & H2_DEFECT_INVALID_NAME};
    if (nghttp2_check_header_value(field->value, field->value_len) == 0)
        result.defects |=
            has_nul_cr_or_lf(field) ? H2_DEFECT_INVALID_VALUE : H2_DEFECT_NONCONFORMING;
    else if (!is_conforming_field(field, result.name))
        result.defects |= H2_DEFECT_NONCONFORMING;
    return result;
}

static bool parse_content_length(struct h2_validator *validator,
                                 const struct h2_header_list *headers)
{
    struct cursor value = h2_header_list_get_value(headers, H2_NAME_CONTENT_LENGTH);
    if ((headers->repeated_names & 1U << H2_NAME_CONTENT_LENGTH) != 0 || value.remaining == 0 ||
        value.remaining > LENGTH_DIGITS_MAX)
        return false;
    validator->has_content_length = true;
    for (size_t i = 0; i < value.remaining; i++) {
        if (value.next[i] < '0' || value.next[i] > '9')
            return false;
        validator->content_length =
            10 * validator->content_length + (uint64_t)(value.next[i] - '0');
    }
    return true;
}

/* Even gRPC may not repeat a pseudo-header: the route and the backend could disagree. */
static bool check_fields(struct h2_validator *validator, const struct h2_header_list *headers)
{
    if ((headers->defects & (H2_DEFECT_INVALID_NAME | H2_DEFECT_INVALID_VALUE)) != 0 ||
        (headers->repeated_names & H2_PSEUDO_NAMES) != 0)
        return false;
    if (validator->grpc)
        return true;
    if (headers->defects != 0)
        return false;
    if (validator->has_initial_headers || !h2_header_list_has_name(headers, H2_NAME_CONTENT_LENGTH))
        return true;
    return parse_content_length(validator, headers);
}

static bool has_valid_target(const struct h2_header_list *headers)
{
    uint32_t pseudo_names = headers->names & H2_PSEUDO_NAMES;
    if (has_value(headers, H2_NAME_METHOD, "CONNECT"))
        return pseudo_names == (1U << H2_NAME_METHOD | 1U << H2_NAME_AUTHORITY);
    if ((pseudo_names & ~(1U << H2_NAME_AUTHORITY)) !=
        (1U << H2_NAME_METHOD | 1U << H2_NAME_SCHEME | 1U << H2_NAME_PATH))
        return false;
    if (!h2_header_list_has_name(headers, H2_NAME_AUTHORITY) &&
        h2_header_list_get_value(headers, H2_NAME_HOST).remaining == 0)
        return false;
    if (h2_header_list_get_value(headers, H2_NAME_PATH).next[0] == '/')
        return true;
    if (has_value(headers, H2_NAME_PATH, "*"))
        return has_value(headers, H2_NAME_METHOD, "OPTIONS");
    return !has_value(headers, H2_NAME_SCHEME, "http") &&
           !has_value(headers, H2_NAME_SCHEME, "https");
}

bool h2_validator_check_request(struct h2_validator *validator,
                                const struct h2_header_list *headers, bool end_stream)
{
    validator->grpc = h2_grpc_has_content_type(headers);
    if (!check_fields(validator, headers))
        return false;
    validator->has_initial_headers = true;
    if (!validator->grpc && !has_valid_target(headers))
        return false;
    return h2_validator_check_data(validator, 0, end_stream);
}

static bool check_response(struct h2_validator *validator, const struct h2_header_list *headers,
                           bool end_stream)
{
    *validator =
        (struct h2_validator){.grpc = h2_grpc_has_content_type(headers), .may_omit_body = true};
    if (!check_fields(validator, headers))
        return false;
    int status = h2_header_list_get_number(headers, H2_NAME_STATUS);
    validator->has_initial_headers = !h2_status_is_informational(status);
    if (!validator->has_initial_headers)
        return !end_stream && status != 101;
    return validator->grpc ||
           ((headers->names & H2_PSEUDO_NAMES) == 1U << H2_NAME_STATUS && status >= 200);
}

bool h2_validator_check_header_list(struct h2_validator *validator,
                                    const struct h2_header_list *headers, bool end_stream)
{
    if (!validator->has_initial_headers)
        return check_response(validator, headers, end_stream);
    if (!check_fields(validator, headers))
        return false;
    if (!end_stream || ((headers->names & H2_PSEUDO_NAMES) != 0 && !validator->grpc))
        return false;
    return h2_validator_check_data(validator, 0, true);
}

bool h2_validator_check_data(struct h2_validator *validator, size_t len, bool end_stream)
{
    validator->received_bytes += len;
    if (!validator->has_initial_headers)
        return false;
    if (!validator->has_content_length ||
        (validator->received_bytes == 0 && validator->may_omit_body))
        return true;
    return end_stream ? validator->received_bytes == validator->content_length
                      : validator->received_bytes <= validator->content_length;
}
