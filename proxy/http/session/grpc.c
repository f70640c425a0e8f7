#include "http/session/grpc.h"

constexpr int GRPC_UNKNOWN = 2;
constexpr int PREFIX_SIZE = 5;

bool h2_grpc_has_content_type(const struct h2_header_list *headers)
{
    static const char prefix[] = "application/grpc";
    struct cursor type = h2_header_list_get_value(headers, H2_NAME_CONTENT_TYPE);
    return type.remaining >= strlen(prefix) && memcmp(type.next, prefix, strlen(prefix)) == 0;
}

void h2_grpc_count_status(struct account *account, const struct h2_header_list *headers)
{
    int code = h2_header_list_get_number(headers, H2_NAME_GRPC_STATUS);
    if (code >= 0)
        account->stats.grpc_codes[code < ACCOUNT_GRPC_CODES ? code : GRPC_UNKNOWN]++;
}

static bool has_product(const struct h2_header_list *headers, const char *product)
{
    struct cursor agent = h2_header_list_get_value(headers, H2_NAME_USER_AGENT);
    return memmem(agent.next, agent.remaining, product, strlen(product)) != nullptr;
}

bool h2_grpc_is_go_client(const struct h2_header_list *headers)
{
    return has_product(headers, "grpc-go/");
}

bool h2_grpc_is_node_client(const struct h2_header_list *headers)
{
    return has_product(headers, "grpc-node-js/");
}

static int decode_base64_digit(uint8_t byte)
{
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    const char *found = byte != '\0' ? strchr(digits, byte) : nullptr;
    return found != nullptr ? (int)(found - digits) : -1;
}

static bool is_base64(const uint8_t *text, size_t len)
{
    while (len > 0 && text[len - 1] == '=')
        len--;
    int last = 0;
    for (size_t i = 0; i < len && last >= 0; i++)
        last = decode_base64_digit(text[i]);
    static const int padding_masks[] = {0, 0, 0xf, 0x3};
    return last >= 0 && len % 4 != 1 && (last & padding_masks[len % 4]) == 0;
}

bool h2_grpc_has_invalid_binary_field(const struct h2_header_list *headers)
{
    if (!h2_header_list_has_name(headers, H2_NAME_BINARY))
        return false;
    struct cursor in = headers->bytes;
    for (struct h2_header field; h2_headers_read_field(&in, &field);)
        if (h2_field_identify_name(field.name, field.name_len) == H2_NAME_BINARY &&
            !is_base64(field.value, field.value_len))
            return true;
    return false;
}

void h2_grpc_parser_advance(struct h2_grpc_parser *parser, const uint8_t *data, size_t len)
{
    for (size_t offset = 0; offset < len;) {
        if (parser->prefix_len == 0 && parser->remaining > 0) {
            size_t step = min(parser->remaining, len - offset);
            parser->remaining -= (uint32_t)step;
            offset += step;
        } else { /* the four length bytes shift out the compression flag that precedes them */
            parser->remaining = (parser->remaining & 0xffffff) << 8 | data[offset++];
            parser->prefix_len = (uint8_t)((parser->prefix_len + 1) % PREFIX_SIZE);
        }
    }
}
