/* A client, a server-role call, a link, a client-role call and a backend. Include it in only one
 * file of a test program. */
#pragma once
#include "http/call.h"
#include "http/session/headers.h"
#include "http/session/memory.h"
#include "ingress/error_response.h"
#include "support/allocations.h"
#include "support/check.h"
#include "support/h2_test_app.h"
#include "support/mux_fixture.h"

#include <errno.h>

constexpr int PING_MS = 15000;

struct call_side {
    struct h2_test_app app;
    struct h2_session *session; /* nullptr once closed */
    enum h2_close_reason close_reason;
    struct account *account;
};

static struct mux_fixture fixture;
static struct call_side client, backend;
static mux_fixture_open_fn *open_handler;
static struct mux_retry *next_retry; /* for the next call, or nullptr */

static inline void on_failure(struct h2_call *, const struct mux_reset *reset,
                              bool response_started, struct buffer *header_list)
{
    error_response_append(header_list, "test", reset, true, response_started);
}

static inline void on_unassigned(struct h2_call *call)
{
    bool sent = backend.session != nullptr ? h2_call_send_request(call, backend.session) : false;
    if (!sent)
        h2_call_fail(call, &(struct mux_reset){.reason = MUX_BACKEND_DOWN});
}

static const struct h2_call_events call_events = {.on_failure = on_failure,
                                                  .on_unassigned = on_unassigned};

static inline void on_request(void *, const struct h2_request *request)
{
    struct mux_reset rejection;
    struct h2_call *call =
        h2_call_new(&fixture.http2, H2_ROLE_SERVER, client.account, &call_events, 0, &rejection);
    if (call != nullptr)
        h2_call_get_stream(call)->retry = next_retry;
    next_retry = nullptr;
    if (call == nullptr)
        h2_session_send_response(client.session, request, &(struct buffer){.failed = true});
    else if (h2_call_accept_request(call, client.session, request))
        mux_fixture_open_stream(&fixture, h2_call_get_stream(call),
                                &(struct mux_open_params){.protocol = MUX_PROTOCOL_HTTP2});
}

static inline bool open_call(const struct mux_open_params *, struct mux_reset *rejection)
{
    struct h2_call *call =
        h2_call_new(&fixture.http2, H2_ROLE_CLIENT, backend.account, &call_events, 0, rejection);
    if (call != nullptr)
        mux_stream_attach(h2_call_get_stream(call), fixture.responder);
    return call != nullptr;
}

static inline bool on_open(const struct mux_open_params *open, struct mux_reset *rejection)
{
    return open_handler(open, rejection);
}

static inline void on_change(void *)
{
}

static inline void on_closed(void *user, enum h2_close_reason close_reason, const struct error *err)
{
    struct call_side *side = user;
    assert_true((err == nullptr) == (close_reason == H2_CLOSE_NORMAL));
    side->session = nullptr;
    side->close_reason = close_reason;
}

static inline void start_side(struct call_side *side, enum h2_role role)
{
    static const struct address unknown;
    static const struct h2_session_events events = {
        .on_request = on_request, .on_change = on_change, .on_closed = on_closed};
    struct h2_session_settings settings = {.role = role,
                                           .context = &fixture.http2,
                                           .peer_address = &unknown,
                                           .events = &events,
                                           .user = side};
    side->account =
        mux_fixture_create_account(&fixture, role == H2_ROLE_SERVER ? "route" : "service");
    h2_test_app_init(&side->app, &fixture.loop, role == H2_ROLE_SERVER, -1);
    side->session = h2_session_new(&settings, &side->app.fake.base);
}

static inline int set_up(void **)
{
    open_handler = open_call;
    mux_fixture_start(&fixture, on_open);
    fixture.http2.ping_interval_ms = PING_MS;
    start_side(&client, H2_ROLE_SERVER);
    start_side(&backend, H2_ROLE_CLIENT);
    return 0;
}

static inline void stop_side(struct call_side *side)
{
    if (side->session != nullptr)
        h2_session_close(side->session);
    assert_int_not_equal(side->app.fake.close_state, FAKE_OPEN);
    h2_test_app_deinit(&side->app);
    account_unref(side->account);
}

/* Fails unless every call has already ended. */
static inline int tear_down(void **)
{
    assert_int_equal(budget_get_used(&fixture.streams), 0);
    stop_side(&client);
    stop_side(&backend);
    mux_fixture_stop(&fixture);
    return 0;
}

/* One call, as the client and the backend see it. */
struct call_exchanges {
    struct h2_exchange *at_client, *at_backend;
};

static inline struct h2_exchange *get_last_backend_exchange(void)
{
    assert_true(backend.app.exchange_count > 0);
    return &backend.app.exchanges[backend.app.exchange_count - 1];
}

static inline struct call_exchanges start_call(size_t request_len, bool end_stream)
{
    struct h2_exchange *at_client = h2_test_app_send_request(&client.app, GRPC_REQUEST, false);
    h2_exchange_send(at_client, request_len);
    if (end_stream)
        h2_exchange_end(at_client, nullptr);
    mux_fixture_run(&fixture, 0);
    return (struct call_exchanges){.at_client = at_client,
                                   .at_backend = get_last_backend_exchange()};
}

static inline void start_response(struct h2_exchange *at_backend, size_t len)
{
    h2_exchange_respond(at_backend, GRPC_RESPONSE_HEADERS, false);
    h2_exchange_send(at_backend, len);
    mux_fixture_run(&fixture, 0);
}

static inline void send_response(struct h2_exchange *at_backend, size_t len)
{
    start_response(at_backend, len);
    h2_exchange_end(at_backend, GRPC_OK);
    mux_fixture_run(&fixture, 0);
}

static inline void disconnect_side(struct call_side *side, int error)
{
    side->app.fake.input_eof = true;
    side->app.fake.error = error;
    fake_conn_notify(&side->app.fake, LOCAL_READABLE);
    mux_fixture_run(&fixture, 0);
}

static inline void assert_closed(const struct h2_exchange *exchange, uint32_t code)
{
    assert_true(exchange->closed);
    assert_int_equal(exchange->code, code);
}

static inline void assert_response(struct h2_exchange *at_client, size_t len)
{
    assert_string_equal(h2_exchange_get_headers(at_client), GRPC_RESPONSE_HEADERS GRPC_OK);
    assert_int_equal(at_client->received, len);
    assert_true(at_client->ended);
    assert_closed(at_client, NGHTTP2_NO_ERROR);
}

static inline void assert_error_response(struct h2_exchange *at_client, const char *expected_text)
{
    assert_contains(h2_exchange_get_headers(at_client), expected_text);
    assert_true(at_client->ended);
    assert_closed(at_client, NGHTTP2_NO_ERROR);
}

static inline void assert_no_resets(void)
{
    assert_int_equal(account_stats_count_resets(&client.account->stats), 0);
    assert_int_equal(account_stats_count_resets(&backend.account->stats), 0);
}

static inline void let_client_read(size_t len)
{
    client.app.fake.write_capacity = len;
    fake_conn_notify(&client.app.fake, LOCAL_WRITABLE);
    mux_fixture_run(&fixture, 0);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)
