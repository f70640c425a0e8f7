/* Tests services, their backends and the HTTP/2 connection pool. Backends are Unix sockets. */
#include "egress/egress.h"
#include "http/call.h"
#include "ingress/error_response.h"
#include "stream/tcp_relay.h"
#include "support/allocations.h"
#include "support/check.h"
#include "support/h2_test_app.h"
#include "support/mux_fixture.h"
#include "support/unix_socket.h"

#include <errno.h>
#include <poll.h>
#include <unistd.h>

constexpr int CONNECT_TIMEOUT_MS = 200;
constexpr int CONNECTIONS_MAX = 3;

static const struct identity identity = {.names = "web.example"};

static struct mux_fixture fixture;
static struct resolver resolver;
static struct egress *egress;
static struct unix_socket backend_socket;
static int listener;
static struct config_service service;
static struct stream_limit *stream_limit; /* for the next reload, or nullptr */

/* Across the link: a TCP client and an HTTP/2 client. Both open streams with `open_params`. */
static struct account *route;
static struct mux_open_params open_params;
static struct fake_conn tcp_client;
static struct h2_test_app client;
static struct h2_session *client_session;

static struct h2_test_app connections[CONNECTIONS_MAX];
static size_t connection_count;

static bool on_open(const struct mux_open_params *open, struct mux_reset *rejection)
{
    return egress_open_stream(egress, fixture.responder, identity.names, &(struct caller){}, open,
                              rejection);
}

static void on_failure(struct h2_call *, const struct mux_reset *reset, bool response_started,
                       struct buffer *header_list)
{
    error_response_append(header_list, reset->refused ? "refused" : "failed", reset, true,
                          response_started);
}

static void on_request(void *, const struct h2_request *request)
{
    static const struct h2_call_events events = {.on_failure = on_failure};
    struct mux_reset rejection;
    allocations_set_paused(true);
    struct h2_call *call =
        h2_call_new(&fixture.http2, H2_ROLE_SERVER, route, &events, 0, &rejection);
    bool served = h2_call_accept_request(call, client_session, request);
    allocations_set_paused(false);
    open_params.protocol = MUX_PROTOCOL_HTTP2;
    if (served)
        mux_fixture_open_stream(&fixture, h2_call_get_stream(call), &open_params);
}

static void on_client_closed(void *, enum h2_close_reason, const struct error *)
{
    client_session = nullptr;
}

static bool egress_apply(struct egress *target, const struct config_service *services, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        struct service_settings settings = {.config = &services[i], .limit = stream_limit};
        if (!egress_prepare_service(target, &settings)) {
            while (egress_rollback_step(target))
                continue;
            return false;
        }
    }
    while (egress_commit_step(target))
        continue;
    return true;
}

static int set_up(void **)
{
    static const struct address unknown;
    static const struct h2_session_events events = {.on_request = on_request,
                                                    .on_closed = on_client_closed};
    allocations_set_paused(true);
    mux_fixture_start(&fixture, on_open);
    resolver_init(&resolver, fixture.loop.base, 1000);
    unix_socket_init(&backend_socket);
    listener = unix_socket_listen(&backend_socket);
    egress = egress_new(&fixture.context, &fixture.http2, nullptr, &resolver);
    service = (struct config_service){.name = "db",
                                      .backends = {.items = &backend_socket.endpoint, .count = 1},
                                      .connect_timeout_us = CONNECT_TIMEOUT_MS * UINT64_C(1000)};
    assert_true(egress_apply(egress, &service, 1));

    route = mux_fixture_create_account(&fixture, "route");
    open_params = (struct mux_open_params){.service = "db"};
    connection_count = 0;
    fake_conn_init(&tcp_client);
    h2_test_app_init(&client, &fixture.loop, true, -1);
    struct h2_session_settings settings = {.role = H2_ROLE_SERVER,
                                           .context = &fixture.http2,
                                           .peer_address = &unknown,
                                           .events = &events};
    client_session = h2_session_new(&settings, &client.fake.base);
    mux_fixture_run(&fixture, 0);
    allocations_set_paused(false);
    return 0;
}

static int tear_down(void **)
{
    mux_fixture_drop_link(&fixture);
    if (client_session != nullptr)
        h2_session_close(client_session);
    egress_free(egress);
    for (size_t i = 0; i < connection_count; i++)
        h2_test_app_deinit(&connections[i]);
    h2_test_app_deinit(&client);
    mux_fixture_stop(&fixture);
    fake_conn_deinit(&tcp_client);
    account_unref(route);
    close(listener);
    unix_socket_remove(&backend_socket);
    return 0;
}

static void reload_service(void)
{
    assert_true(egress_apply(egress, &service, 1));
}

static void open_tcp(void)
{
    struct mux_reset rejection;
    allocations_set_paused(true);
    struct tcp_relay *relay = tcp_relay_new(route, &rejection);
    allocations_set_paused(false);
    assert_true(tcp_relay_attach_conn(relay, &tcp_client.base, true));
    open_params.protocol = MUX_PROTOCOL_TCP;
    mux_fixture_open_stream(&fixture, tcp_relay_get_stream(relay), &open_params);
    mux_fixture_run(&fixture, 0);
}

static struct h2_exchange *send_request(const char *header_list)
{
    struct h2_exchange *exchange = h2_test_app_send_request(&client, header_list, true);
    mux_fixture_run(&fixture, 0);
    return exchange;
}

/* Returns -1 if the proxy has not connected. */
static int accept_socket(void)
{
    return accept4(listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
}

static struct h2_test_app *serve_http2(int fd, uint32_t call_limit)
{
    assert_true(fd >= 0 && connection_count < CONNECTIONS_MAX);
    /* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): an assertion bounds the index */
    struct h2_test_app *app = &connections[connection_count++];
    h2_test_app_init(app, &fixture.loop, false, fd);
    h2_test_app_send_setting(app, NGHTTP2_SETTINGS_MAX_CONCURRENT_STREAMS, call_limit);
    mux_fixture_run(&fixture, 0);
    return app;
}

static struct h2_test_app *accept_http2(uint32_t call_limit)
{
    return serve_http2(accept_socket(), call_limit);
}

static void respond_to_last_request(struct h2_test_app *app)
{
    h2_exchange_respond(&app->exchanges[app->exchange_count - 1], GRPC_RESPONSE_HEADERS GRPC_OK,
                        true);
    mux_fixture_run(&fixture, 0);
}

static void assert_reads(int fd, const void *expected, size_t len)
{
    char received[100];
    assert_int_equal(read(fd, received, len), len);
    assert_memory_equal(received, expected, len);
}

static void assert_tcp_refused(const char *name, enum mux_reason reason)
{
    assert_int_equal(tcp_client.close_state, FAKE_ABORTED);
    assert_one_reset(&route->stats, reason);
    assert_one_reset(egress_get_stats(egress, name), reason);
    assert_int_equal(accept_socket(), -1);
}

static void unknown_service_is_refused(void **)
{
    strcpy(open_params.service, "dB");
    open_tcp();
    assert_tcp_refused(nullptr, MUX_UNKNOWN_SERVICE);
    assert_contains(h2_exchange_get_headers(send_request(GRPC_REQUEST)),
                    "refused: unknown service 'dB'");
}

static void only_allowed_identities_are_accepted(void **)
{
    service.allow = "api.example";
    reload_service();
    open_tcp();
    assert_tcp_refused("db", MUX_DENIED);

    service.allow = "api.example web.*";
    reload_service();
    send_request(GRPC_REQUEST);
    assert_int_equal(accept_http2(100)->exchange_count, 1);
}

static void unreachable_backend_refuses_the_stream(void **)
{
    assert_int_equal(unlink(backend_socket.endpoint.host), 0);
    open_tcp();
    assert_tcp_refused("db", MUX_BACKEND_DOWN);
    assert_contains(h2_exchange_get_headers(send_request(GRPC_REQUEST)),
                    "refused: cannot connect to the backend");
}

static void tcp_stream_outlives_its_service(void **)
{
    open_tcp();
    int fd = accept_socket();
    assert_true(egress_apply(egress, nullptr, 0));
    assert_null(egress_get_stats(egress, "db"));
    fake_conn_push_input(&tcp_client, "ping", 4);
    assert_int_equal(write(fd, "pong", 4), 4);
    mux_fixture_run(&fixture, 0);
    assert_reads(fd, "ping", 4);
    assert_string_equal(buffer_get_string(&tcp_client.output), "pong");
    close(fd);
}

/* The proxy's connect() stays pending until the test accepts. */
static void open_tcp_with_full_backlog(const char *request)
{
    service.connect_timeout_us = 10000000;
    reload_service();
    assert_int_equal(listen(listener, 0), 0);
    assert_int_equal(close(unix_socket_connect(&backend_socket)), 0);
    fake_conn_push_input(&tcp_client, request, strlen(request));
    open_tcp();
    assert_int_equal(egress_get_stats(egress, "db")->streams, 1);
}

static void reset_tcp_client(void)
{
    tcp_client.error = ECONNRESET;
    fake_conn_notify(&tcp_client, LOCAL_READABLE);
    mux_fixture_run(&fixture, 0);
}

static void assert_dial_has_ended(void)
{
    assert_int_equal(egress_get_stats(egress, "db")->streams, 0);
    assert_int_equal(close(accept_socket()), 0);
    mux_fixture_run(&fixture, 500);
    assert_int_equal(accept_socket(), -1);
}

static void dial_ends_with_its_client(void **)
{
    open_tcp_with_full_backlog("");
    reset_tcp_client();
    assert_dial_has_ended();
}

static void dial_ends_with_its_link(void **)
{
    open_tcp_with_full_backlog("");
    mux_fixture_drop_link(&fixture);
    assert_dial_has_ended();
}

static void dial_with_data_outlives_its_client_by_two_seconds(void **)
{
    open_tcp_with_full_backlog("ping");
    reset_tcp_client();
    mux_fixture_run(&fixture, 1990);
    assert_int_equal(egress_get_stats(egress, "db")->streams, 1);
    mux_fixture_run(&fixture, 20);
    assert_dial_has_ended();
}

static void closed_unix_backend_is_detected(void **)
{
    fixture.context.liveness = LIVENESS_DEFAULT_SETTINGS;
    open_tcp();
    int fd = accept_socket();
    assert_int_equal(shutdown(fd, SHUT_WR), 0);
    mux_fixture_run(&fixture, 75000);
    assert_true(tcp_client.write_shut_down);
    assert_int_equal(tcp_client.close_state, FAKE_OPEN);
    close(fd);
    mux_fixture_run(&fixture, 60000);
    assert_int_equal(egress_get_stats(egress, "db")->streams + route->stats.streams, 0);
}

#define PROXY_SIGNATURE "\r\n\r\n\0\r\nQUIT\n"
#define PROXY_IPV4_HEADER PROXY_SIGNATURE "\x21\x11\0\x0c\x0a\0\0\x01\x0a\0\0\x02\x12\x34\0\x50"

static void use_proxy_protocol(void)
{
    service.proxy_protocol = true;
    reload_service();
    open_params.source = (struct ip_port){.ip = {10, 0, 0, 1}, .ip_len = 4, .port = 0x1234};
    open_params.destination = (struct ip_port){.ip = {10, 0, 0, 2}, .ip_len = 4, .port = 80};
}

static void proxy_header_comes_before_the_data(void **)
{
    static const char expected[] = PROXY_IPV4_HEADER "ping";
    use_proxy_protocol();
    fake_conn_push_input(&tcp_client, "ping", 4);
    open_tcp();
    int fd = accept_socket();
    assert_reads(fd, expected, sizeof expected - 1);
    close(fd);
}

static void proxy_header_for_an_unknown_source_uses_the_proxy_command(void **)
{
    static const char expected[] = PROXY_SIGNATURE "\x21\0\0\0";
    use_proxy_protocol();
    open_params.source = (struct ip_port){};
    open_tcp();
    int fd = accept_socket();
    assert_reads(fd, expected, sizeof expected - 1);
    close(fd);
}

static void proxy_header_keeps_the_source_when_address_families_differ(void **)
{
    static const char expected[] =
        PROXY_SIGNATURE "\x21\x11\0\x0c\x0a\0\0\x01\0\0\0\0\x12\x34\0\x50";
    use_proxy_protocol();
    open_params.destination = (struct ip_port){.ip = {0x20, [15] = 1}, .ip_len = 16, .port = 80};
    open_tcp();
    int fd = accept_socket();
    assert_reads(fd, expected, sizeof expected - 1);
    close(fd);
}

static void proxy_header_gives_each_client_its_own_connection(void **)
{
    use_proxy_protocol();
    send_request(GRPC_REQUEST);
    int fd = accept_socket();
    assert_reads(fd, PROXY_IPV4_HEADER, sizeof PROXY_IPV4_HEADER - 1);
    struct h2_test_app *first = serve_http2(fd, 100);
    send_request(GRPC_REQUEST);
    open_params.source.port++;
    send_request(GRPC_REQUEST);
    assert_int_equal(first->exchange_count, 2);
    assert_int_equal(close(accept_socket()), 0);
}

static void calls_share_a_connection_up_to_the_backends_limit(void **)
{
    for (int i = 0; i < 3; i++)
        send_request(GRPC_REQUEST);
    int fd = accept_socket();
    assert_int_equal(accept_socket(), -1);
    struct h2_test_app *first = serve_http2(fd, 2);
    assert_int_equal(first->exchange_count, 2);
    assert_int_equal(accept_http2(2)->exchange_count, 1);

    respond_to_last_request(first);
    send_request(GRPC_REQUEST);
    assert_int_equal(first->exchange_count, 3);
    assert_int_equal(accept_socket(), -1);
}

static void large_headers_use_an_exclusive_connection(void **)
{
    send_request(GRPC_REQUEST);
    struct h2_test_app *shared = accept_http2(100);
    struct h2_exchange *large = send_request(h2_pad_header_list(GRPC_REQUEST, KIB(9)));
    struct h2_test_app *exclusive = accept_http2(100);
    send_request(GRPC_REQUEST);
    assert_int_equal(shared->exchange_count, 2);
    assert_int_equal(exclusive->exchange_count, 1);
    respond_to_last_request(exclusive);
    assert_string_equal(h2_exchange_get_headers(large), GRPC_RESPONSE_HEADERS GRPC_OK);
    assert_true(exclusive->socket_closed);
}

static void invalid_binary_field_uses_an_exclusive_connection(void **)
{
    send_request(GRPC_REQUEST "a-bin: YQ\n");
    struct h2_test_app *shared = accept_http2(100);
    send_request(GRPC_REQUEST "a-bin: Y!\n");
    send_request(GRPC_REQUEST "a-bin: YWI=\n"); /* must not wait behind the exclusive call */
    assert_int_equal(shared->exchange_count, 2);
    assert_int_equal(accept_http2(100)->exchange_count, 1);
}

static void many_small_fields_use_an_exclusive_connection(void **)
{
    struct buffer header_list = {};
    buffer_printf(&header_list, GRPC_REQUEST);
    for (int i = 0; i < 25; i++)
        buffer_printf(&header_list, "a: 0123456789\n");
    send_request(GRPC_REQUEST);
    struct h2_test_app *shared = accept_http2(100);
    send_request(h2_pad_header_list(buffer_get_string(&header_list), KIB(7)));
    assert_int_equal(accept_http2(100)->exchange_count, 1);
    assert_int_equal(shared->exchange_count, 1);
    buffer_free(&header_list);
}

static void non_grpc_requests_share_no_connection_with_grpc_calls(void **)
{
    static const char get[] = ":method: GET\n:scheme: http\n:authority: a\n:path: /\n";
    send_request(GRPC_REQUEST);
    struct h2_test_app *grpc = accept_http2(100);
    send_request(get);
    struct h2_test_app *non_grpc = accept_http2(100);
    send_request(get);
    send_request(GRPC_REQUEST);
    assert_int_equal(grpc->exchange_count, 2);
    assert_int_equal(non_grpc->exchange_count, 2);
    assert_string_equal(h2_exchange_get_headers(&non_grpc->exchanges[1]), get);
}

static void connection_gets_no_calls_after_goaway(void **)
{
    struct h2_exchange *early = send_request(GRPC_REQUEST);
    struct h2_test_app *draining = accept_http2(100);
    nghttp2_submit_goaway(draining->nghttp2, NGHTTP2_FLAG_NONE, 1, NGHTTP2_NO_ERROR, nullptr, 0);
    send_request(GRPC_REQUEST);
    assert_int_equal(accept_http2(100)->exchange_count, 1);
    respond_to_last_request(draining);
    assert_string_equal(h2_exchange_get_headers(early), GRPC_RESPONSE_HEADERS GRPC_OK);
}

static void call_fails_after_repeated_refused_stream(void **)
{
    struct h2_exchange *exchange = send_request(GRPC_REQUEST);
    struct h2_test_app *backend = accept_http2(100);
    for (size_t i = 0; i < backend->exchange_count; i++) {
        h2_exchange_reset(&backend->exchanges[i], NGHTTP2_REFUSED_STREAM);
        mux_fixture_run(&fixture, 0);
    }
    assert_int_equal(backend->exchange_count, 9);
    assert_contains(h2_exchange_get_headers(exchange), "refused: the backend refuses the call");
}

static void backend_with_zero_stream_limit_is_not_redialed(void **)
{
    struct h2_exchange *exchange = send_request(GRPC_REQUEST);
    accept_http2(0);
    assert_contains(h2_exchange_get_headers(exchange), "accepts no calls");
    assert_int_equal(accept_socket(), -1);
}

static void missing_settings_fail_the_call_at_connect_timeout(void **)
{
    struct h2_exchange *exchange = send_request(GRPC_REQUEST);
    mux_fixture_run(&fixture, CONNECT_TIMEOUT_MS - 1);
    assert_false(exchange->ended);
    mux_fixture_run(&fixture, 1);
    assert_contains(h2_exchange_get_headers(exchange), "does not respond in cleartext HTTP/2");
}

/* Returns a pooled connection that has not answered for two seconds, with one open call. */
static struct h2_test_app *make_silent_connection(void)
{
    send_request(GRPC_REQUEST);
    struct h2_test_app *backend = accept_http2(100);
    backend->stops_reading = true;
    mux_fixture_run(&fixture, 2000);
    return backend;
}

static void silent_connection_gets_no_calls_until_it_answers(void **)
{
    struct h2_test_app *silent = make_silent_connection();
    send_request(GRPC_REQUEST);
    assert_int_equal(accept_http2(1)->exchange_count, 1);
    silent->stops_reading = false;
    mux_fixture_run(&fixture, 0);
    assert_int_equal(silent->exchange_count, 1);
    assert_false(silent->exchanges[0].closed);
    send_request(GRPC_REQUEST);
    assert_int_equal(silent->exchange_count, 2);
}

static void silent_connection_gets_no_calls_once_idle(void **)
{
    make_silent_connection();
    h2_exchange_reset(&client.exchanges[0], NGHTTP2_CANCEL);
    mux_fixture_run(&fixture, 0);
    send_request(GRPC_REQUEST);
    assert_int_equal(accept_http2(100)->exchange_count, 1);
}

static void idle_connection_is_closed_although_its_write_is_blocked(void **)
{
    fixture.http2.ping_interval_ms = 0;
    struct h2_exchange *exchange = h2_test_app_send_request(&client, GRPC_REQUEST, false);
    mux_fixture_run(&fixture, 0);
    struct pollfd hangup = {.fd = accept_socket()};
    struct h2_test_app *backend = serve_http2(hangup.fd, 100);
    for (int32_t stream_id = 0; stream_id <= 1; stream_id++)
        nghttp2_submit_window_update(backend->nghttp2, NGHTTP2_FLAG_NONE, stream_id, MIB(8));
    mux_fixture_run(&fixture, 0);
    backend->stops_reading = true;
    h2_exchange_send(exchange, MIB(8));
    mux_fixture_run(&fixture, 2000);
    h2_exchange_reset(exchange, NGHTTP2_CANCEL);
    mux_fixture_run(&fixture, 50000);
    assert_int_equal(poll(&hangup, 1, 0), 0);
    mux_fixture_run(&fixture, 50000);
    assert_int_equal(poll(&hangup, 1, 0), 1);
}

static void call_waits_for_its_only_backend_while_that_is_paused(void **)
{
    struct h2_test_app *paused = make_silent_connection();
    struct h2_exchange *exchange = send_request(GRPC_REQUEST);
    mux_fixture_run(&fixture, 10 * CONNECT_TIMEOUT_MS);
    paused->stops_reading = false;
    mux_fixture_run(&fixture, 0);
    assert_int_equal(paused->exchange_count, 2);
    respond_to_last_request(paused);
    assert_string_equal(h2_exchange_get_headers(exchange), GRPC_RESPONSE_HEADERS GRPC_OK);
}

static void idle_connection_is_closed_after_thirty_seconds(void **)
{
    send_request(GRPC_REQUEST);
    struct h2_test_app *backend = accept_http2(100);
    respond_to_last_request(backend);
    mux_fixture_run(&fixture, 29999);
    assert_int_equal(backend->goaway_count, 0);
    mux_fixture_run(&fixture, 1);
    assert_int_equal(backend->goaway_count, 1);
    assert_true(backend->socket_closed);
}

static void idle_connection_is_closed_while_others_are_busy(void **)
{
    use_proxy_protocol();
    struct h2_test_app *backends[2];
    for (size_t i = 0; i < COUNT_OF(backends); i++) {
        open_params.source.port++;
        send_request(GRPC_REQUEST);
        int fd = accept_socket();
        char header[sizeof PROXY_IPV4_HEADER - 1];
        assert_int_equal(read(fd, header, sizeof header), sizeof header);
        backends[i] = serve_http2(fd, 100);
    }
    struct h2_test_app *idle = backends[0];
    struct h2_test_app *busy = backends[1];
    respond_to_last_request(idle);
    for (int second = 0; second < 30; second += 2) {
        assert_int_equal(idle->goaway_count, 0);
        nghttp2_submit_ping(idle->nghttp2, NGHTTP2_FLAG_NONE, nullptr);
        respond_to_last_request(busy);
        send_request(GRPC_REQUEST);
        mux_fixture_run(&fixture, 2000);
    }
    assert_int_equal(idle->goaway_count, 1);
    assert_true(idle->socket_closed);
    assert_int_equal(busy->exchange_count, 16);
    assert_false(busy->socket_closed);
}

static void reload_keeps_the_pool_unless_the_backend_changes(void **)
{
    send_request(GRPC_REQUEST);
    struct h2_test_app *old = accept_http2(100);
    respond_to_last_request(old);
    reload_service();
    struct h2_exchange *open_call = send_request(GRPC_REQUEST);
    assert_int_equal(old->exchange_count, 2);

    service.connect_timeout_us += 1000;
    reload_service();
    send_request(GRPC_REQUEST);
    assert_int_equal(accept_http2(100)->exchange_count, 1);
    assert_false(old->socket_closed);
    respond_to_last_request(old);
    assert_string_equal(h2_exchange_get_headers(open_call), GRPC_RESPONSE_HEADERS GRPC_OK);
    assert_true(old->socket_closed);
    assert_int_equal(egress_get_stats(egress, "db")->streams_total, 3);
}

/* Returns how many faults of `kind` have been counted for the backend. */
static uint64_t get_fault_count(enum outcome kind)
{
    const struct outlier_stats *outliers =
        account_get_outliers_from_stats(egress_get_stats(egress, "db"));
    return outliers->count > 0 ? outliers->entries[0].faults[kind] : 0;
}

static void response_status_determines_the_fault_count(void **)
{
    static const struct {
        const char *headers, *trailers;
        uint64_t after_ms, unavailable, deadline;
    } cases[] = {
        {GRPC_RESPONSE_HEADERS "grpc-status: 13\n", nullptr, 0, 0, 0},
        {":status: 500\n", nullptr, 0, 0, 0},
        {GRPC_RESPONSE_HEADERS "grpc-status: 14\n", nullptr, 0, 1, 0},
        {GRPC_RESPONSE_HEADERS, "grpc-status: 14\n", 0, 2, 0},
        {":status: 503\n", nullptr, 0, 3, 0},
        {GRPC_RESPONSE_HEADERS "grpc-status: 4\n", nullptr, 49, 3, 0},
        {GRPC_RESPONSE_HEADERS "grpc-status: 4\n", nullptr, 50, 3, 1},
        {GRPC_RESPONSE_HEADERS, "grpc-status: 4\n", 50, 3, 1},
        {":status: 504\n", nullptr, 50, 3, 2},
    };
    struct h2_test_app *backend = nullptr;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        send_request(GRPC_REQUEST);
        backend = backend != nullptr ? backend : accept_http2(100);
        mux_fixture_run(&fixture, cases[i].after_ms);
        h2_exchange_respond(&backend->exchanges[i], cases[i].headers, cases[i].trailers == nullptr);
        if (cases[i].trailers != nullptr)
            h2_exchange_end(&backend->exchanges[i], cases[i].trailers);
        mux_fixture_run(&fixture, 0);
        assert_int_equal(get_fault_count(OUTCOME_UNAVAILABLE), cases[i].unavailable);
        assert_int_equal(get_fault_count(OUTCOME_DEADLINE), cases[i].deadline);
    }
}

static void cancel_counts_only_near_the_calls_deadline(void **)
{
    static const struct {
        const char *request;
        uint64_t after_ms, deadline;
    } cases[] = {{GRPC_REQUEST, 5000, 0},
                 {GRPC_REQUEST "grpc-timeout: 1S\n", 700, 0},
                 {GRPC_REQUEST "grpc-timeout: 1x\n", 2000, 0},
                 {GRPC_REQUEST "grpc-timeout: 99999999H\n", 2000, 0},
                 {GRPC_REQUEST "grpc-timeout: 1S\n", 990, 1},
                 {GRPC_REQUEST "grpc-timeout: 200000u\n", 199, 2}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct h2_exchange *call = send_request(cases[i].request);
        if (i == 0)
            accept_http2(100);
        mux_fixture_run(&fixture, cases[i].after_ms);
        h2_exchange_reset(call, NGHTTP2_CANCEL);
        mux_fixture_run(&fixture, 0);
        assert_int_equal(get_fault_count(OUTCOME_DEADLINE), cases[i].deadline);
    }
}

static void stream_tries_more_backends_than_a_route_would_peers(void **)
{
    struct endpoint endpoints[BALANCER_ATTEMPTS_MAX + 3];
    for (size_t i = 0; i < COUNT_OF(endpoints); i++) {
        endpoints[i] = backend_socket.endpoint;
        if (i + 1 < COUNT_OF(endpoints))
            endpoints[i].host[strlen(backend_socket.endpoint.host) - 1] = (char)('A' + i);
    }
    service.backends.items = endpoints;
    service.backends.count = COUNT_OF(endpoints);
    reload_service();
    open_tcp();
    assert_int_equal(close(accept_socket()), 0);
    mux_fixture_run(&fixture, 1000);
    send_request(GRPC_REQUEST);
    assert_int_equal(accept_http2(100)->exchange_count, 1);
}

static void unhealthy_backend_is_not_dialed_after_a_reload(void **)
{
    struct backend_health_change change = {.health = BACKEND_UNHEALTHY};
    assert_true(endpoint_to_address(&backend_socket.endpoint, &change.address));
    backend_set_update_health(egress_find_backends(egress, "db"), &change);
    service.connect_timeout_us += 1000;
    reload_service();
    open_tcp();
    assert_tcp_refused("db", MUX_BACKEND_DOWN);
    assert_contains(h2_exchange_get_headers(send_request(GRPC_REQUEST)), "fails its health check");
    change.health = BACKEND_HEALTHY;
    backend_set_update_health(egress_find_backends(egress, "db"), &change);
    send_request(GRPC_REQUEST);
    assert_int_equal(accept_http2(100)->exchange_count, 1);
}

static void limit_counts_the_streams_that_were_open_before_it(void **)
{
    send_request(GRPC_REQUEST);
    struct h2_test_app *backend = accept_http2(100);
    stream_limit = stream_limit_new(2);
    reload_service();
    stream_limit_unref(stream_limit);
    stream_limit = nullptr;
    assert_false(send_request(GRPC_REQUEST)->ended);
    assert_contains(h2_exchange_get_headers(send_request(GRPC_REQUEST)),
                    "refused: the service has too many");
    respond_to_last_request(backend);
    assert_false(send_request(GRPC_REQUEST)->ended);
}

static void idle_stream_is_reset_within_125_percent_of_the_timeout(void **)
{
    service.idle_timeout_us = 1000000;
    reload_service();
    open_tcp();
    int fd = accept_socket();
    for (int i = 0; i < 4; i++) {
        mux_fixture_run(&fixture, 999);
        if (i % 2 == 0)
            fake_conn_push_input(&tcp_client, "a", 1);
        else
            assert_int_equal(write(fd, "b", 1), 1);
    }
    mux_fixture_run(&fixture, 999);
    assert_int_equal(egress_get_stats(egress, "db")->streams, 1);
    mux_fixture_run(&fixture, 251);
    assert_one_reset(egress_get_stats(egress, "db"), MUX_IDLE);
    assert_one_reset(&route->stats, MUX_IDLE);
    close(fd);
}

static void idle_call_is_cancelled_without_counting_a_fault(void **)
{
    service.idle_timeout_us = 1000000;
    reload_service();
    struct h2_exchange *call = send_request(GRPC_REQUEST);
    struct h2_test_app *backend = accept_http2(100);
    mux_fixture_run(&fixture, 999);
    assert_false(call->ended);
    mux_fixture_run(&fixture, 1);
    assert_contains(h2_exchange_get_headers(call), "idle_timeout");
    assert_int_equal(backend->exchanges[0].code, NGHTTP2_CANCEL);
    assert_int_equal(get_fault_count(OUTCOME_UNAVAILABLE) + get_fault_count(OUTCOME_DEADLINE), 0);
}

static void apply_services_atomically(void *)
{
    set_up(nullptr);
    struct config_service services[] = {service, service};
    services[0].allow = "*";
    services[1].name = "web";
    struct endpoint other_endpoint = backend_socket.endpoint;
    other_endpoint.host[1] = '-';
    services[1].backends.items = &other_endpoint;
    bool applied = egress_apply(egress, services, COUNT_OF(services));
    assert_non_null(egress_get_stats(egress, "db"));
    assert_true((egress_get_stats(egress, "web") != nullptr) == applied);
    tear_down(nullptr);
}

static void connect_or_refuse(void *)
{
    set_up(nullptr);
    struct h2_exchange *exchange = send_request(GRPC_REQUEST);
    int fd = -1;
    while ((fd = accept_socket()) >= 0) /* an unsent request gets a new connection */
        if (serve_http2(fd, 100)->exchange_count > 0)
            respond_to_last_request(&connections[connection_count - 1]);
    assert_true(exchange->closed || client_session == nullptr);

    open_tcp();
    fd = accept_socket();
    assert_true(fd >= 0 || tcp_client.close_state == FAKE_ABORTED);
    if (fd < 0 && fixture.initiator != nullptr)
        assert_one_reset(egress_get_stats(egress, "db"), MUX_OVERLOADED);
    if (fd >= 0)
        close(fd);
    tear_down(nullptr);
}

static void survives_each_allocation_failure(void **)
{
    assert_true(allocations_fail_each(apply_services_atomically, nullptr) >= 4);
    assert_true(allocations_fail_each(connect_or_refuse, nullptr) >= 15);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(unknown_service_is_refused),
        TEST(only_allowed_identities_are_accepted),
        TEST(unreachable_backend_refuses_the_stream),
        TEST(tcp_stream_outlives_its_service),
        TEST(dial_ends_with_its_client),
        TEST(dial_ends_with_its_link),
        TEST(dial_with_data_outlives_its_client_by_two_seconds),
        TEST(closed_unix_backend_is_detected),
        TEST(proxy_header_comes_before_the_data),
        TEST(proxy_header_for_an_unknown_source_uses_the_proxy_command),
        TEST(proxy_header_keeps_the_source_when_address_families_differ),
        TEST(proxy_header_gives_each_client_its_own_connection),
        TEST(calls_share_a_connection_up_to_the_backends_limit),
        TEST(large_headers_use_an_exclusive_connection),
        TEST(invalid_binary_field_uses_an_exclusive_connection),
        TEST(many_small_fields_use_an_exclusive_connection),
        TEST(non_grpc_requests_share_no_connection_with_grpc_calls),
        TEST(connection_gets_no_calls_after_goaway),
        TEST(call_fails_after_repeated_refused_stream),
        TEST(backend_with_zero_stream_limit_is_not_redialed),
        TEST(missing_settings_fail_the_call_at_connect_timeout),
        TEST(silent_connection_gets_no_calls_until_it_answers),
        TEST(silent_connection_gets_no_calls_once_idle),
        TEST(idle_connection_is_closed_although_its_write_is_blocked),
        TEST(call_waits_for_its_only_backend_while_that_is_paused),
        TEST(idle_connection_is_closed_after_thirty_seconds),
        TEST(idle_connection_is_closed_while_others_are_busy),
        TEST(reload_keeps_the_pool_unless_the_backend_changes),
        TEST(response_status_determines_the_fault_count),
        TEST(cancel_counts_only_near_the_calls_deadline),
        TEST(stream_tries_more_backends_than_a_route_would_peers),
        TEST(unhealthy_backend_is_not_dialed_after_a_reload),
        TEST(limit_counts_the_streams_that_were_open_before_it),
        TEST(idle_stream_is_reset_within_125_percent_of_the_timeout),
        TEST(idle_call_is_cancelled_without_counting_a_fault),
        cmocka_unit_test(survives_each_allocation_failure),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
