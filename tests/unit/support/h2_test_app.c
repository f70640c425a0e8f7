#include "support/h2_test_app.h"

#include "support/allocations.h"
#include "support/check.h"
#include "support/prng.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

constexpr int FIELDS_MAX = 64;
constexpr int BODY_SEQUENCE = 2;

struct h2_test_fields {
    nghttp2_nv entries[FIELDS_MAX];
    size_t count;
};

static struct h2_test_fields parse_fields(const char *header_list)
{
    struct h2_test_fields fields = {};
    while (*header_list != '\0') {
        const char *value = strstr(header_list, ": ") + 2;
        const char *end = strchr(value, '\n');
        assert_true(fields.count < FIELDS_MAX);
        fields.entries[fields.count++] = (nghttp2_nv){.name = (uint8_t *)header_list,
                                                      .value = (uint8_t *)value,
                                                      .namelen = (size_t)(value - 2 - header_list),
                                                      .valuelen = (size_t)(end - value)};
        header_list = end + 1;
    }
    return fields;
}

static struct h2_exchange *add_exchange(struct h2_test_app *app, int32_t id)
{
    assert_true(app->exchange_count < H2_TEST_APP_EXCHANGES_MAX);
    /* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): an assertion bounds the index */
    struct h2_exchange *exchange = &app->exchanges[app->exchange_count++];
    *exchange = (struct h2_exchange){.app = app, .id = id};
    return exchange;
}

static struct h2_exchange *get_exchange(struct h2_test_app *app, int32_t id)
{
    for (size_t i = 0; i < app->exchange_count; i++)
        if (app->exchanges[i].id == id)
            return &app->exchanges[i];
    return add_exchange(app, id);
}

static int on_header(nghttp2_session *, const nghttp2_frame *frame, const uint8_t *name,
                     size_t name_len, const uint8_t *value, size_t value_len, uint8_t, void *user)
{
    allocations_set_paused(true);
    buffer_printf(&get_exchange(user, frame->hd.stream_id)->received_headers, "%.*s: %.*s\n",
                  (int)name_len, name, (int)value_len, value);
    allocations_set_paused(false);
    return 0;
}

static int on_data(nghttp2_session *nghttp2, uint8_t, int32_t id, const uint8_t *data, size_t len,
                   void *user)
{
    struct h2_test_app *app = user;
    struct h2_exchange *exchange = get_exchange(app, id);
    assert_true(app->ignores_bodies ||
                sequence_matches(BODY_SEQUENCE, exchange->received, data, len));
    exchange->received += len;
    nghttp2_session_consume_connection(nghttp2, len);
    if (!app->withholds_window)
        nghttp2_session_consume_stream(nghttp2, id, len);
    return 0;
}

static int on_frame(nghttp2_session *, const nghttp2_frame *frame, void *user)
{
    struct h2_test_app *app = user;
    uint8_t type = frame->hd.type;
    if (type == NGHTTP2_GOAWAY)
        app->goaway_count++;
    if (type == NGHTTP2_PING)
        app->ping_count++;
    if ((type == NGHTTP2_DATA || type == NGHTTP2_HEADERS) &&
        (frame->hd.flags & NGHTTP2_FLAG_END_STREAM) != 0) {
        get_exchange(app, frame->hd.stream_id)->ended = true;
        get_exchange(app, frame->hd.stream_id)->end_frame_type = type;
    }
    return 0;
}

static int on_closed(nghttp2_session *, int32_t id, uint32_t code, void *user)
{
    struct h2_exchange *exchange = get_exchange(user, id);
    exchange->closed = true;
    exchange->code = code;
    return 0;
}

static ssize_t read_body(nghttp2_session *nghttp2, int32_t id, uint8_t *buffer, size_t capacity,
                         uint32_t *flags, nghttp2_data_source *, void *user)
{
    struct h2_exchange *exchange = get_exchange(user, id);
    size_t len = min(capacity, exchange->unsent);
    sequence_write(BODY_SEQUENCE, exchange->sent, buffer, len);
    exchange->sent += len;
    exchange->unsent -= len;
    if (exchange->unsent > 0 || !exchange->end_requested)
        return len > 0 ? (ssize_t)len : NGHTTP2_ERR_DEFERRED;
    *flags |= NGHTTP2_DATA_FLAG_EOF;
    if (exchange->trailers != nullptr) {
        struct h2_test_fields fields = parse_fields(exchange->trailers);
        *flags |= NGHTTP2_DATA_FLAG_NO_END_STREAM;
        assert_int_equal(nghttp2_submit_trailer(nghttp2, id, fields.entries, fields.count), 0);
    }
    return (ssize_t)len;
}

static const nghttp2_data_provider body = {.read_callback = read_body};

static ssize_t on_send(nghttp2_session *, const uint8_t *data, size_t len, int, void *user)
{
    struct h2_test_app *app = user;
    ssize_t sent = (ssize_t)len;
    if (app->fd >= 0) {
        sent = send(app->fd, data, len, MSG_NOSIGNAL | MSG_DONTWAIT);
    } else {
        allocations_set_paused(true);
        assert_true(queue_push(&app->fake.input, data, len));
        allocations_set_paused(false);
    }
    app->has_progress |= sent > 0;
    return sent > 0 ? sent : NGHTTP2_ERR_WOULDBLOCK;
}

static void decode_input(struct h2_test_app *app, const uint8_t *data, size_t len)
{
    assert_int_equal(nghttp2_session_mem_recv(app->nghttp2, data, len), len);
    app->has_progress = true;
}

static void read_from_proxy(struct h2_test_app *app)
{
    if (app->fake.output.len > 0)
        decode_input(app, app->fake.output.data, app->fake.output.len);
    app->fake.output.len = 0;
    if (app->fd < 0)
        return;
    uint8_t input[KIB(64)];
    ssize_t received = recv(app->fd, input, sizeof input, MSG_DONTWAIT);
    if (received > 0)
        decode_input(app, input, (size_t)received);
    else
        app->socket_closed = received == 0 || errno != EAGAIN;
}

static bool poll_app(struct loop_poller *poller)
{
    struct h2_test_app *app = container_of(poller, struct h2_test_app, poller);
    app->has_progress = false;
    if (!app->stops_reading)
        read_from_proxy(app);
    size_t before = app->fake.input.len;
    assert_int_equal(nghttp2_session_send(app->nghttp2), 0);
    if (app->fake.input.len > before)
        fake_conn_notify(&app->fake, LOCAL_READABLE);
    return app->has_progress;
}

static bool arm_app(struct loop_poller *poller)
{
    return !container_of(poller, struct h2_test_app, poller)->has_progress;
}

void h2_test_app_init(struct h2_test_app *app, struct loop *loop, bool is_client, int fd)
{
    *app = (struct h2_test_app){.poller = {.poll = poll_app, .arm = arm_app}, .fd = fd};
    fake_conn_init(&app->fake);
    loop_add_poller(loop, &app->poller);

    nghttp2_session_callbacks *callbacks = nullptr;
    nghttp2_option *options = nullptr;
    assert_int_equal(nghttp2_session_callbacks_new(&callbacks), 0);
    assert_int_equal(nghttp2_option_new(&options), 0);
    nghttp2_session_callbacks_set_send_callback(callbacks, on_send);
    nghttp2_session_callbacks_set_on_header_callback(callbacks, on_header);
    nghttp2_session_callbacks_set_on_data_chunk_recv_callback(callbacks, on_data);
    nghttp2_session_callbacks_set_on_frame_recv_callback(callbacks, on_frame);
    nghttp2_session_callbacks_set_on_stream_close_callback(callbacks, on_closed);
    nghttp2_option_set_no_auto_window_update(options, 1);
    int status = is_client ? nghttp2_session_client_new2(&app->nghttp2, callbacks, app, options)
                           : nghttp2_session_server_new2(&app->nghttp2, callbacks, app, options);
    assert_int_equal(status, 0);
    nghttp2_option_del(options);
    nghttp2_session_callbacks_del(callbacks);
    assert_int_equal(nghttp2_submit_settings(app->nghttp2, NGHTTP2_FLAG_NONE, nullptr, 0), 0);
}

void h2_test_app_deinit(struct h2_test_app *app)
{
    list_remove(&app->poller.node);
    nghttp2_session_del(app->nghttp2);
    for (size_t i = 0; i < app->exchange_count; i++)
        buffer_free(&app->exchanges[i].received_headers);
    fake_conn_deinit(&app->fake);
    if (app->fd >= 0)
        close(app->fd);
}

void h2_test_app_send_setting(struct h2_test_app *app, int32_t setting, uint32_t value)
{
    nghttp2_settings_entry entry = {.settings_id = setting, .value = value};
    assert_int_equal(nghttp2_submit_settings(app->nghttp2, NGHTTP2_FLAG_NONE, &entry, 1), 0);
}

struct h2_exchange *h2_test_app_send_request(struct h2_test_app *app, const char *header_list,
                                             bool end_stream)
{
    struct h2_test_fields fields = parse_fields(header_list);
    int32_t id = nghttp2_submit_request(app->nghttp2, nullptr, fields.entries, fields.count,
                                        end_stream ? nullptr : &body, nullptr);
    assert_true(id > 0);
    return add_exchange(app, id);
}

void h2_exchange_respond(struct h2_exchange *exchange, const char *header_list, bool end_stream)
{
    struct h2_test_fields fields = parse_fields(header_list);
    assert_int_equal(nghttp2_submit_response(exchange->app->nghttp2, exchange->id, fields.entries,
                                             fields.count, end_stream ? nullptr : &body),
                     0);
}

void h2_exchange_send(struct h2_exchange *exchange, size_t len)
{
    exchange->unsent += len;
    nghttp2_session_resume_data(exchange->app->nghttp2, exchange->id);
}

void h2_exchange_end(struct h2_exchange *exchange, const char *trailers)
{
    exchange->end_requested = true;
    exchange->trailers = trailers;
    nghttp2_session_resume_data(exchange->app->nghttp2, exchange->id);
}

void h2_exchange_reset(struct h2_exchange *exchange, uint32_t code)
{
    assert_int_equal(
        nghttp2_submit_rst_stream(exchange->app->nghttp2, NGHTTP2_FLAG_NONE, exchange->id, code),
        0);
}

const char *h2_exchange_get_headers(struct h2_exchange *exchange)
{
    return buffer_get_string(&exchange->received_headers);
}

const char *h2_pad_header_list(const char *header_list, size_t len)
{
    static char padded[KIB(64)];
    int total = snprintf(padded, sizeof padded, "%spadding: %0*d\n", header_list, (int)len, 0);
    assert_in_range(total, len, sizeof padded - 1);
    return padded;
}
