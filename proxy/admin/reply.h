/* admin/reply.h: sends the reply to an admin request, after which evhttp closes the connection and
 * frees the request. Main thread only. */
#pragma once
#include "base/buffer.h"
#include "base/error.h"

struct evhttp_request;

constexpr char CONTENT_TYPE_TEXT[] = "text/plain; charset=utf-8";

void reply_send_text(struct evhttp_request *request, int code, const char *text);
void reply_send_error(struct evhttp_request *request, int code, const struct error *err);
void reply_send_out_of_memory(struct evhttp_request *request);

/* Sends 200, or 500 if `text` has failed. Frees `text`. */
void reply_send_buffer(struct evhttp_request *request, const char *content_type,
                       struct buffer *text);

/* Returns the socket of `request`, which evhttp owns. */
int reply_get_fd(struct evhttp_request *request);
