#include "admin/reply.h"

#include "base/string_util.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/http.h>
#include <string.h>

static void send_reply(struct evhttp_request *request, int code, const char *content_type,
                       const char *text)
{
    struct evkeyvalq *headers = evhttp_request_get_output_headers(request);
    evhttp_add_header(headers, "Content-Type", content_type);
    evhttp_add_header(headers, "Connection", "close");
    if (evhttp_request_get_command(request) != EVHTTP_REQ_HEAD)
        evbuffer_add(evhttp_request_get_output_buffer(request), text, strlen(text));
    evhttp_send_reply(request, code, nullptr, nullptr);
}

void reply_send_text(struct evhttp_request *request, int code, const char *text)
{
    send_reply(request, code, CONTENT_TYPE_TEXT, text);
}

void reply_send_error(struct evhttp_request *request, int code, const struct error *err)
{
    struct buffer text = {};
    string_append_printable(&text, err->text);
    buffer_printf(&text, "\n");
    reply_send_text(request, code, buffer_get_string(&text));
    buffer_free(&text);
}

void reply_send_out_of_memory(struct evhttp_request *request)
{
    reply_send_text(request, HTTP_INTERNAL, "out of memory\n");
}

void reply_send_buffer(struct evhttp_request *request, const char *content_type,
                       struct buffer *text)
{
    if (text->failed)
        reply_send_out_of_memory(request);
    else
        send_reply(request, HTTP_OK, content_type, buffer_get_string(text));
    buffer_free(text);
}

int reply_get_fd(struct evhttp_request *request)
{
    return bufferevent_getfd(
        evhttp_connection_get_bufferevent(evhttp_request_get_connection(request)));
}
