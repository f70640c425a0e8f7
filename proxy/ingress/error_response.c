#include "ingress/error_response.h"

struct error_response_status {
    const char *grpc, *http;
};

static struct error_response_status status_from_reason(enum mux_reason reason)
{
    switch (reason) {
    case MUX_NO_ROUTE:
        return (struct error_response_status){"12" /* UNIMPLEMENTED */, "404"};
    case MUX_DENIED:
        return (struct error_response_status){"7" /* PERMISSION_DENIED */, "403"};
    case MUX_PROTOCOL_ERROR:
        return (struct error_response_status){"13" /* INTERNAL */, "502"};
    case MUX_HEADERS_TOO_LARGE:
        return (struct error_response_status){"8" /* RESOURCE_EXHAUSTED */, "431"};
    default:
        return (struct error_response_status){"14" /* UNAVAILABLE */, "503"};
    }
}

/* The encoding of grpc-message, which also makes any `text` a valid field value. */
static void append_percent_encoded(struct buffer *out, const char *text)
{
    for (; *text != '\0'; text++) {
        uint8_t byte = (uint8_t)*text;
        bool is_literal =
            (byte > ' ' && byte <= '~' && byte != '%') || (byte == ' ' && text[1] != '\0');
        if (is_literal)
            buffer_append(out, &byte, 1);
        else
            buffer_printf(out, "%%%02X", byte);
    }
}

void error_response_append(struct buffer *headers, const char *route_name,
                           const struct mux_reset *reset, bool is_grpc, bool has_sent_headers)
{
    if (has_sent_headers && !is_grpc)
        return;
    struct error_response_status status = status_from_reason(reset->reason);
    struct error text;
    struct buffer message = {};
    error_set(&text, 0, "sidelane%s%s: %s", route_name[0] != '\0' ? " route " : "", route_name,
              reset->text != nullptr ? reset->text : mux_reason_get_name(reset->reason));
    append_percent_encoded(&message, text.text);

    if (!has_sent_headers)
        h2_headers_append_text(headers, ":status", is_grpc ? "200" : status.http);
    if (!has_sent_headers && is_grpc)
        h2_headers_append_text(headers, "content-type", "application/grpc");
    if (is_grpc)
        h2_headers_append_text(headers, "grpc-status", status.grpc);
    h2_headers_append_text(headers, is_grpc ? "grpc-message" : "sidelane-error",
                           buffer_get_string(&message));
    buffer_free(&message);
}
