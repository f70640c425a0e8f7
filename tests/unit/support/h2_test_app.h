/* An HTTP/2 client or backend on a fake_conn or a socket. It runs
 * as a poller of the loop. Header lists are text: a "name: value\n" line for each field. */
#pragma once
#include "event/loop.h"
#include "support/fake_conn.h"

#include <nghttp2/nghttp2.h>

constexpr int H2_TEST_APP_EXCHANGES_MAX = 32;

#define GRPC_REQUEST_TO(authority, path)                                                           \
    ":method: POST\n:scheme: http\n:authority: " authority "\n:path: " path                        \
    "\ncontent-type: application/grpc\n"
#define GRPC_REQUEST GRPC_REQUEST_TO("api", "/a.B/C")
#define GRPC_RESPONSE_HEADERS ":status: 200\ncontent-type: application/grpc\n"
#define GRPC_OK "grpc-status: 0\n"

/* One request and its response. Bodies are a fixed sequence, which the receiver checks. */
struct h2_exchange {
    struct h2_test_app *app;
    int32_t id;
    struct buffer received_headers; /* every list received */
    size_t received;
    bool ended;             /* END_STREAM has been received */
    uint8_t end_frame_type; /* the type of that frame */
    bool closed;            /* with `code` */
    uint32_t code;

    size_t sent, unsent;
    bool end_requested;
    const char *trailers;
};

struct h2_test_app {
    struct loop_poller poller;
    nghttp2_session *nghttp2;
    struct fake_conn fake; /* used if `fd` is -1 */
    int fd;
    bool has_progress;
    bool socket_closed;
    bool withholds_window; /* sends no WINDOW_UPDATE for streams */
    bool stops_reading;
    bool ignores_bodies; /* does not check received bodies */
    unsigned goaway_count, ping_count;
    struct h2_exchange exchanges[H2_TEST_APP_EXCHANGES_MAX]; /* in the order that they began */
    size_t exchange_count;
};

/* Takes ownership of `fd`. If it is -1, pass &app->fake.base to the proxy. */
void h2_test_app_init(struct h2_test_app *app, struct loop *loop, bool is_client, int fd);
void h2_test_app_deinit(struct h2_test_app *app);

void h2_test_app_send_setting(struct h2_test_app *app, int32_t setting, uint32_t value);

/* With `end_stream`, these two have no body. */
struct h2_exchange *h2_test_app_send_request(struct h2_test_app *app, const char *header_list,
                                             bool end_stream);
void h2_exchange_respond(struct h2_exchange *exchange, const char *header_list, bool end_stream);

void h2_exchange_send(struct h2_exchange *exchange, size_t len);

/* Ends the stream after the body. `trailers` is borrowed, and may be nullptr. */
void h2_exchange_end(struct h2_exchange *exchange, const char *trailers);
void h2_exchange_reset(struct h2_exchange *exchange, uint32_t code);

const char *h2_exchange_get_headers(struct h2_exchange *exchange);

/* Returns `header_list` plus a field with a value of `len` bytes. Valid until the next call. */
const char *h2_pad_header_list(const char *header_list, size_t len);
