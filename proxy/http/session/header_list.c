#include "http/session/header_list.h"

/* The compiler turns each use into integer comparisons, and groups them by length. */
#define IS_NAME(text) (len == sizeof(text) - 1 && memcmp(name, text, sizeof(text) - 1) == 0)

static enum h2_field_name identify_pseudo_header(const uint8_t *name, size_t len)
{
    if (IS_NAME(":status"))
        return H2_NAME_STATUS;
    if (IS_NAME(":method"))
        return H2_NAME_METHOD;
    if (IS_NAME(":scheme"))
        return H2_NAME_SCHEME;
    if (IS_NAME(":path"))
        return H2_NAME_PATH;
    return IS_NAME(":authority") ? H2_NAME_AUTHORITY : H2_NAME_OTHER_PSEUDO;
}

enum h2_field_name h2_field_identify_name(const uint8_t *name, size_t len)
{
    if (len > 0 && name[0] == ':')
        return identify_pseudo_header(name, len);
    if (IS_NAME("content-type"))
        return H2_NAME_CONTENT_TYPE;
    if (IS_NAME("te"))
        return H2_NAME_TE;
    if (IS_NAME("user-agent"))
        return H2_NAME_USER_AGENT;
    if (IS_NAME("grpc-status"))
        return H2_NAME_GRPC_STATUS;
    if (IS_NAME("grpc-timeout"))
        return H2_NAME_GRPC_TIMEOUT;
    if (IS_NAME("content-length"))
        return H2_NAME_CONTENT_LENGTH;
    if (IS_NAME("traceparent"))
        return H2_NAME_TRACEPARENT;
    if (IS_NAME("host"))
        return H2_NAME_HOST;
    if (IS_NAME("b3") || IS_NAME("x-b3-traceid"))
        return H2_NAME_B3;
    if (IS_NAME("connection") || IS_NAME("keep-alive") || IS_NAME("proxy-connection") ||
        IS_NAME("transfer-encoding") || IS_NAME("upgrade"))
        return H2_NAME_CONNECTION_SPECIFIC;
    return len >= 4 && memcmp(name + len - 4, "-bin", 4) == 0 ? H2_NAME_BINARY : H2_NAME_OTHER;
}

bool h2_header_list_parse(struct h2_header_list *list, struct cursor bytes)
{
    h2_header_list_init(list);
    list->bytes = bytes;
    for (struct h2_header field; h2_headers_read_field(&bytes, &field);) {
        struct h2_field_class field_class = {
            .name = h2_field_identify_name(field.name, field.name_len)};
        list->size += field.name_len + field.value_len + H2_HEADER_OVERHEAD;
        h2_header_list_add_field(list, field_class, (size_t)(field.value - list->bytes.next),
                                 field.value_len);
    }
    return !bytes.failed;
}

int h2_header_list_get_number(const struct h2_header_list *list, enum h2_field_name name)
{
    struct cursor value = h2_header_list_get_value(list, name);
    if (value.remaining == 0 || value.remaining > 3)
        return -1;
    int number = 0;
    for (size_t i = 0; i < value.remaining; i++) {
        if (value.next[i] < '0' || value.next[i] > '9')
            return -1;
        number = 10 * number + (value.next[i] - '0');
    }
    return number;
}
