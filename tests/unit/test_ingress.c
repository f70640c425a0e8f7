/* Routing, dispatch to a peer, and reloads. Each route's only peer is the fixture's link. */
#include "ingress/ingress.h"
#include "ingress/router.h"
#include "peer/peer_set.h"
#include "support/allocations.h"
#include "support/check.h"
#include "support/h2_test_app.h"
#include "support/mux_fixture.h"
#include "support/unix_socket.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

constexpr int CONNECT_TIMEOUT_MS = 200;

static const struct route_upstreams no_upstreams;
static struct mux_fixture fixture;
static struct unix_socket unix_socket;
static struct ingress *ingress;
static struct router *router;
static struct h2_test_app client; /* if client.nghttp2 is set */
static struct mux_open_params last_open;
static size_t open_count, pick_count, ejection_count, peer_set_count;
static enum mux_reason refusal_reason;

/* Test doubles for peer/peer_set.c. */
struct peer_set {
    char unused;
};

struct peer_set *peer_set_new(struct peer_manager *, const struct endpoint *, size_t, const char *,
                              void (*)(void *), void *)
{
    struct peer_set *set = calloc(1, sizeof *set);
    peer_set_count += set != nullptr;
    return set;
}

void peer_set_free(struct peer_set *set)
{
    peer_set_count -= set != nullptr;
    free(set);
}

void peer_set_configure_balancer(struct peer_set *, const struct peer_balance_config *)
{
}

void peer_set_inherit_ejections(struct peer_set *, const struct peer_set *)
{
}

bool peer_set_is_unreachable(const struct peer_set *)
{
    return fixture.initiator == nullptr;
}

bool peer_set_has_link(const struct peer_set *set)
{
    return !peer_set_is_unreachable(set);
}

bool peer_set_has_streams(const struct peer_set *set)
{
    return peer_set_has_link(set) && mux_get_state(fixture.initiator)->stream_count > 0;
}

static enum peer_host_match host_match;

enum peer_host_match peer_set_find_host(struct peer_set *, const struct address *address,
                                        struct peer_host *out)
{
    *out = (struct peer_host){.endpoints = {endpoint_from_ip_address(address)}, .count = 1};
    return host_match;
}

void peer_set_wait_for_link(struct peer_set *)
{
}

struct mux *peer_set_pick_mux(struct peer_set *, struct balancer_attempts *attempts)
{
    pick_count++;
    if (fixture.initiator == nullptr || attempts->count > 0)
        return nullptr;
    attempts->count++;
    return fixture.initiator;
}

bool peer_set_record_outcome(struct peer_set *, uint64_t, enum outcome outcome, uint64_t,
                             struct peer_ejection_report *)
{
    ejection_count += outcome < OUTCOME_FAULT_COUNT;
    return false;
}

uint32_t peer_set_get_link_timeout_ms(const struct peer_set *, uint32_t connect_timeout_ms)
{
    return connect_timeout_ms;
}

void peer_set_format_failure(const struct peer_set *, struct error *out)
{
    error_set(out, 0, "the peer is down");
}

/* Records every stream, and refuses it with the service name as the text. */
static bool on_open(const struct mux_open_params *open, struct mux_reset *refusal)
{
    last_open = *open;
    open_count++;
    *refusal = (struct mux_reset){.reason = refusal_reason, .text = last_open.service};
    return false;
}

static int set_up(void **)
{
    mux_fixture_start(&fixture, on_open);
    unix_socket_init(&unix_socket);
    client.nghttp2 = nullptr;
    open_count = ejection_count = 0;
    refusal_reason = MUX_BACKEND_DOWN;
    ingress = ingress_new(&fixture.context, &fixture.http2, nullptr, nullptr, &no_upstreams);

    struct account *unrouted = mux_fixture_create_account(&fixture, "ingress");
    allocations_set_paused(true);
    router = router_new(unrouted, 0);
    allocations_set_paused(false);
    account_unref(unrouted);
    return 0;
}

static int tear_down(void **)
{
    router_unref(router);
    ingress_free(ingress);
    if (client.nghttp2 != nullptr)
        h2_test_app_deinit(&client);
    mux_fixture_stop(&fixture);
    assert_int_equal(peer_set_count, 0);
    assert_int_equal(unix_socket_connect(&unix_socket), -1);
    unix_socket_remove(&unix_socket);
    return 0;
}

static struct address parse_address(const char *text)
{
    struct endpoint endpoint;
    struct address address;
    struct error err;
    assert_true(endpoint_parse(text, &endpoint, &err));
    assert_true(endpoint_to_address(&endpoint, &address));
    return address;
}

static struct config_route make_route_config(const char *name, enum mux_protocol protocol,
                                             const char *authority, const char *path_prefix)
{
    return (struct config_route){.name = (char *)name,
                                 .service = (char *)name,
                                 .protocol = protocol,
                                 .authority = (char *)authority,
                                 .path_prefix = (char *)path_prefix,
                                 .connect_timeout_us = CONNECT_TIMEOUT_MS * UINT64_C(1000)};
}

static struct config_route make_http2_route(const char *name, const char *authority,
                                            const char *path_prefix)
{
    return make_route_config(name, MUX_PROTOCOL_HTTP2, authority, path_prefix);
}

static struct config_route add_capture(struct config_route route, struct address_range *range)
{
    route.captures = (struct config_ranges){.items = range, .count = 1};
    return route;
}

static void fill_router(const struct config_route *routes, size_t count)
{
    struct router *filled = router_new(router->unrouted, count);
    for (size_t i = 0; i < count; i++)
        assert_true(router_add_route(
            filled, route_new(&no_upstreams, router->unrouted,
                              &(struct route_settings){.config = &routes[i]}, nullptr)));
    router_swap_routes(router, filled);
    router_unref(filled);
}

static const char *match_route(const char *destination, const char *authority, const char *path)
{
    struct address address = parse_address(destination);
    const struct route *route =
        router_match_route(router, &address, cursor_from_bytes(authority, strlen(authority)),
                           cursor_from_bytes(path, strlen(path)));
    return route != nullptr ? route->service : "none";
}

static void narrowest_capture_wins(void **)
{
    struct address_range wide = {.base = parse_address("10.0.0.0:80"), .prefix_bits = 8};
    struct address_range narrow = {.base = parse_address("10.1.0.0:80"), .prefix_bits = 16};
    struct config_route routes[] = {
        add_capture(make_http2_route("wide", nullptr, nullptr), &wide),
        add_capture(make_http2_route("narrow", nullptr, nullptr), &narrow),
        make_http2_route("any", nullptr, nullptr)};
    fill_router(routes, 3);
    assert_string_equal(match_route("10.1.2.3:80", "", ""), "narrow");
    assert_string_equal(match_route("10.2.2.3:80", "", ""), "wide");
    assert_string_equal(match_route("10.1.2.3:81", "", ""), "any");
    fill_router(routes, 2);
    assert_string_equal(match_route("11.0.0.1:80", "", ""), "none");
}

static void longest_path_prefix_wins(void **)
{
    struct config_route routes[] = {make_http2_route("short", nullptr, "/a."),
                                    make_http2_route("long", nullptr, "/a.B/")};
    fill_router(routes, COUNT_OF(routes));
    assert_string_equal(match_route("10.0.0.1:80", "api", "/a.B/C"), "long");
    assert_string_equal(match_route("10.0.0.1:80", "api", "/a.B"), "short");
    assert_string_equal(match_route("10.0.0.1:80", "api", "/A.B/C"), "none");
}

static void most_specific_authority_wins(void **)
{
    struct config_route routes[] = {make_http2_route("any", nullptr, nullptr),
                                    make_http2_route("host", "api", nullptr),
                                    make_http2_route("port", "api:81", nullptr)};
    fill_router(routes, COUNT_OF(routes));
    assert_string_equal(match_route("10.0.0.1:80", "api:81", "/"), "port");
    assert_string_equal(match_route("10.0.0.1:80", "API:810", "/"), "host");
    assert_string_equal(match_route("10.0.0.1:80", "api", "/"), "host");
    assert_string_equal(match_route("10.0.0.1:80", "api2", "/"), "any");
}

static void capture_outranks_path_and_path_outranks_authority(void **)
{
    struct address_range range = {.base = parse_address("10.0.0.0:80"), .prefix_bits = 8};
    struct config_route routes[] = {
        make_http2_route("authority", "api", nullptr), make_http2_route("path", nullptr, "/a"),
        add_capture(make_http2_route("capture", nullptr, nullptr), &range)};
    fill_router(routes, COUNT_OF(routes));
    assert_string_equal(match_route("10.0.0.1:80", "api", "/a"), "capture");
    assert_string_equal(match_route("11.0.0.1:80", "api", "/a"), "path");
    assert_string_equal(match_route("11.0.0.1:80", "api", "/b"), "authority");
}

static bool apply_routes(int fd, const struct config_route *routes, size_t count)
{
    struct route_settings settings[2] = {};
    assert_true(count <= COUNT_OF(settings));
    for (size_t i = 0; i < count; i++)
        settings[i].config = &routes[i];
    struct ingress_listener_settings listener = {
        .endpoint = &unix_socket.endpoint, .fd = fd, .routes = settings, .route_count = count};
    bool prepared = true;
    for (size_t i = 0; prepared && i < count; i++)
        prepared = ingress_prepare_route(ingress, &listener, i);
    while (prepared ? ingress_commit_step(ingress) : ingress_rollback_step(ingress))
        continue;
    return prepared;
}

static void reload_with(struct config_route route)
{
    assert_true(apply_routes(-1, &route, 1));
}

static void connect_to_route(struct config_route route)
{
    assert_true(apply_routes(unix_socket_listen(&unix_socket), &route, 1));
    h2_test_app_init(&client, &fixture.loop, true, unix_socket_connect(&unix_socket));
}

static struct h2_exchange *send_request(const char *headers)
{
    struct h2_exchange *exchange = h2_test_app_send_request(&client, headers, true);
    mux_fixture_run(&fixture, 0);
    return exchange;
}

static void unrouted_call_gets_an_error_in_its_own_protocol(void **)
{
    connect_to_route(make_http2_route("api", nullptr, "/other"));
    assert_string_equal(h2_exchange_get_headers(send_request(GRPC_REQUEST)), GRPC_RESPONSE_HEADERS
                        "grpc-status: 12\ngrpc-message: sidelane: no route for api/a.B/C\n");
    assert_string_equal(
        h2_exchange_get_headers(send_request(":method: GET\n:scheme: http\n:path: /%\nhost: h\n")),
        ":status: 404\nsidelane-error: sidelane: no route for h/%25\n");
    assert_int_equal(ingress_get_stats(ingress, nullptr)->resets[MUX_NO_ROUTE], 2);
    assert_int_equal(ingress_get_stats(ingress, nullptr)->grpc_codes[12], 1);
    assert_int_equal(open_count, 0);
}

static void oversized_request_never_reaches_the_link(void **)
{
    connect_to_route(make_http2_route("api", nullptr, nullptr));
    struct h2_exchange *exchange =
        send_request(h2_pad_header_list(GRPC_REQUEST, MUX_FIXTURE_HEADER_LIMIT));
    assert_contains(h2_exchange_get_headers(exchange), "grpc-status: 8\n");
    assert_one_reset(ingress_get_stats(ingress, "api"), MUX_HEADERS_TOO_LARGE);
    assert_int_equal(open_count, 0);
}

static void call_waits_for_a_peer_until_the_connect_timeout(void **)
{
    mux_fixture_drop_link(&fixture);
    connect_to_route(make_http2_route("api", nullptr, nullptr));
    struct h2_exchange *exchange = send_request(GRPC_REQUEST);
    mux_fixture_run(&fixture, CONNECT_TIMEOUT_MS - 1);
    assert_false(exchange->ended);
    mux_fixture_run(&fixture, 1);
    assert_contains(h2_exchange_get_headers(exchange), "no peer within 200 ms: the peer is down");
    assert_one_reset(ingress_get_stats(ingress, "api"), MUX_NO_PEER);
}

static void call_may_wait_for_a_backend_until_the_connect_timeout(void **)
{
    struct config_route route = make_http2_route("api", nullptr, nullptr);
    route.wait_for_backend = true;
    connect_to_route(route);
    struct h2_exchange *exchange = send_request(GRPC_REQUEST);
    h2_exchange_reset(send_request(GRPC_REQUEST), NGHTTP2_CANCEL);
    mux_fixture_run(&fixture, CONNECT_TIMEOUT_MS - 1);
    assert_false(exchange->ended);
    assert_int_equal(open_count, 1 + 4);
    mux_fixture_run(&fixture, 1);
    assert_contains(h2_exchange_get_headers(exchange), "grpc-status: 14\n");

    refusal_reason = MUX_DENIED;
    assert_contains(h2_exchange_get_headers(send_request(GRPC_REQUEST)), "grpc-status: 7\n");
}

static void waiting_call_keeps_its_route_through_a_reload(void **)
{
    mux_fixture_drop_link(&fixture);
    connect_to_route(make_http2_route("old", nullptr, nullptr));
    struct h2_exchange *exchange = send_request(GRPC_REQUEST);
    reload_with(make_http2_route("new", nullptr, nullptr));
    mux_fixture_create_link(&fixture);
    mux_fixture_run(&fixture, 50);
    assert_contains(h2_exchange_get_headers(exchange), "sidelane route old: old\n");
}

static void call_that_a_draining_peer_refuses_waits_for_its_successor(void **)
{
    connect_to_route(make_http2_route("api", nullptr, nullptr));
    mux_start_drain(fixture.responder);
    fixture.stalled = true;
    struct h2_exchange *exchange = send_request(GRPC_REQUEST);
    fixture.stalled = false;
    mux_fixture_run(&fixture, 60);
    assert_false(exchange->ended);
    assert_int_equal(ingress_get_stats(ingress, "api")->retries, 1);
    assert_int_equal(ejection_count, 0);

    mux_fixture_drop_link(&fixture);
    mux_fixture_create_link(&fixture);
    refusal_reason = MUX_DENIED;
    mux_fixture_run(&fixture, 50);
    assert_contains(h2_exchange_get_headers(exchange), "grpc-status: 7\n");
    assert_int_equal(ejection_count, 1);
}

static void open_connection_follows_a_reload_and_counters_follow_the_name(void **)
{
    struct config_route route = make_http2_route("api", nullptr, nullptr);
    connect_to_route(route);
    send_request(GRPC_REQUEST);
    assert_string_equal(last_open.service, "api");

    route.service = "moved";
    reload_with(route);
    send_request(GRPC_REQUEST);
    assert_string_equal(last_open.service, "moved");
    assert_int_equal(ingress_get_stats(ingress, "api")->streams_total, 2);

    reload_with(make_http2_route("other", nullptr, nullptr));
    assert_null(ingress_get_stats(ingress, "api"));
    assert_int_equal(client.goaway_count, 0);
}

/* With no call open, nghttp2 reads nothing after the first GOAWAY, and so acks no PING. */
static void assert_client_is_drained(void)
{
    mux_fixture_run(&fixture, 1000);
    assert_int_equal(client.goaway_count, 1);
    assert_true(client.socket_closed);
}

static void listener_that_changes_to_tcp_drains_its_http2_clients(void **)
{
    connect_to_route(make_http2_route("api", nullptr, nullptr));
    mux_fixture_run(&fixture, 0);
    client.stops_reading = true;
    reload_with(make_route_config("db", MUX_PROTOCOL_TCP, nullptr, nullptr));
    send_request(GRPC_REQUEST);
    assert_string_equal(last_open.service, "api");
    client.stops_reading = false;
    assert_client_is_drained();

    int fd = unix_socket_connect(&unix_socket);
    mux_fixture_run(&fixture, 0);
    assert_string_equal(last_open.service, "db");
    assert_int_equal(last_open.protocol, MUX_PROTOCOL_TCP);
    close(fd);
}

static void removed_listener_closes_and_drains_its_clients(void **)
{
    connect_to_route(make_http2_route("api", nullptr, nullptr));
    mux_fixture_run(&fixture, 0);
    assert_true(apply_routes(-1, nullptr, 0));
    assert_int_equal(unix_socket_connect(&unix_socket), -1);
    assert_client_is_drained();
}

static size_t count_readable(const int *fds, size_t count)
{
    size_t readable = 0;
    char bytes[256];
    for (size_t i = 0; i < count; i++)
        readable += read(fds[i], bytes, sizeof bytes) > 0;
    return readable;
}

static void many_http2_clients_are_drained_over_several_iterations(void **)
{
    static const char preface[] = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0";
    struct config_route route = make_http2_route("api", nullptr, nullptr);
    int fds[200];
    fixture.windows.limit = MIB(64);
    assert_true(apply_routes(unix_socket_listen(&unix_socket), &route, 1));
    for (size_t i = 0; i < COUNT_OF(fds); i++) {
        fds[i] = unix_socket_connect(&unix_socket);
        assert_int_equal(write(fds[i], preface, sizeof preface), sizeof preface);
        mux_fixture_run(&fixture, 0);
    }
    assert_int_equal(count_readable(fds, COUNT_OF(fds)), COUNT_OF(fds));

    ingress_drain_clients(ingress);
    loop_finish_iteration(&fixture.loop);
    size_t first = count_readable(fds, COUNT_OF(fds));
    assert_in_range(first, 1, 64);
    mux_fixture_run(&fixture, 0);
    assert_int_equal(count_readable(fds, COUNT_OF(fds)), COUNT_OF(fds) - first);
    for (size_t i = 0; i < COUNT_OF(fds); i++)
        close(fds[i]);
    mux_fixture_run(&fixture, 0);
}

static void run_reload_with_failing_allocation(void *)
{
    struct config_route new_routes[] = {make_http2_route("new", nullptr, nullptr),
                                        make_http2_route("x", nullptr, "/x")};
    allocations_set_paused(true);
    set_up(nullptr);
    connect_to_route(make_http2_route("old", nullptr, nullptr));
    mux_fixture_run(&fixture, 0);
    allocations_set_paused(false);
    bool applied = apply_routes(-1, new_routes, COUNT_OF(new_routes));

    allocations_set_paused(true);
    send_request(GRPC_REQUEST);
    assert_string_equal(last_open.service, applied ? "new" : "old");
    assert_null(ingress_get_stats(ingress, applied ? "old" : "new"));
    int fd = unix_socket_connect(&unix_socket);
    assert_true(fd >= 0);
    close(fd);
    tear_down(nullptr);
    allocations_set_paused(false);
}

static void reload_without_memory_keeps_the_listener_and_its_routes(void **)
{
    assert_true(allocations_fail_each(run_reload_with_failing_allocation, nullptr) >= 10);
}

static void new_listener_accepts_nothing_until_the_reload_is_committed(void **)
{
    struct config_route route = make_route_config("db", MUX_PROTOCOL_TCP, nullptr, nullptr);
    struct ingress_listener_settings listener = {.endpoint = &unix_socket.endpoint,
                                                 .fd = unix_socket_listen(&unix_socket),
                                                 .routes =
                                                     &(struct route_settings){.config = &route},
                                                 .route_count = 1};
    assert_true(ingress_prepare_route(ingress, &listener, 0));
    int fd = unix_socket_connect(&unix_socket);
    mux_fixture_run(&fixture, 0);
    assert_int_equal(open_count, 0);
    while (ingress_commit_step(ingress))
        continue;
    mux_fixture_run(&fixture, 0);
    assert_int_equal(open_count, 1);
    close(fd);
}

static void each_of_4000_routes_is_found_in_one_lookup(void **)
{
    enum {
        ROUTES = 4000
    };
    static char names[ROUTES][16];
    static struct config_route routes[ROUTES];
    for (size_t i = 0; i < ROUTES; i++) {
        snprintf(names[i], sizeof names[i], "/s%04zu/", i);
        routes[i] = make_http2_route(names[i], nullptr, names[i]);
    }
    fill_router(routes, ROUTES);
    for (size_t i = 0; i < ROUTES; i++) {
        char path[32];
        snprintf(path, sizeof path, "%.16sCall", names[i]);
        assert_string_equal(match_route("10.0.0.1:80", "api", path), names[i]);
    }
    assert_int_equal(router->table.path_lengths.len, sizeof(size_t));
}

constexpr int WAITING_STREAM_COUNT = 15000;

static struct mux_stream waiting_streams[WAITING_STREAM_COUNT];
static size_t reset_count;

static void on_waiting_stream_reset(struct mux_stream *stream, const struct mux_reset *)
{
    assert_ptr_equal(stream, &waiting_streams[reset_count++]);
}

static void dispatch_waiting_streams(void)
{
    static const struct mux_stream_events events = {.on_reset = on_waiting_stream_reset};
    struct config_route route = make_route_config("db", MUX_PROTOCOL_TCP, nullptr, nullptr);
    struct address unspecified = {};
    mux_fixture_drop_link(&fixture);
    fill_router(&route, 1);
    pick_count = reset_count = 0;
    for (size_t i = 0; i < WAITING_STREAM_COUNT; i++) {
        mux_stream_init(&waiting_streams[i], &events);
        route_dispatch_stream(router->table.routes[0], &waiting_streams[i], nullptr, &unspecified,
                              &unspecified, nullptr);
    }
}

static void captured_stream_waits_until_the_addresses_of_the_peers_are_known(void **)
{
    static const struct mux_stream_events events = {.on_reset = on_waiting_stream_reset};
    struct address_range range = {.base = parse_address("10.0.0.1:80"), .prefix_bits = 32};
    struct config_route route =
        add_capture(make_route_config("db", MUX_PROTOCOL_TCP, nullptr, nullptr), &range);
    route.peer_idle_timeout_us = 60'000'000;
    fill_router(&route, 1);
    reset_count = 0;
    host_match = PEER_HOST_PENDING;
    mux_stream_init(&waiting_streams[0], &events);
    route_dispatch_stream(router->table.routes[0], &waiting_streams[0], nullptr, &range.base,
                          &range.base, nullptr);
    mux_fixture_run(&fixture, CONNECT_TIMEOUT_MS / 2);
    assert_int_equal(open_count, 0);

    host_match = PEER_HOST_FOUND;
    mux_fixture_run(&fixture, 50);
    assert_int_equal(open_count, 1);
    assert_int_equal(peer_set_count, 2); /* the second has only the dialled peer */
    mux_stream_close(&waiting_streams[0], nullptr);
}

static size_t previous_reset_count, max_resets_per_iteration;

static bool count_iteration_resets(struct loop_poller *)
{
    max_resets_per_iteration = max(max_resets_per_iteration, reset_count - previous_reset_count);
    previous_reset_count = reset_count;
    return false;
}

static bool can_sleep(struct loop_poller *)
{
    return true;
}

static void waiting_streams_cost_one_pick_per_round_and_time_out_in_ordered_batches(void **)
{
    struct loop_poller counter = {.poll = count_iteration_resets, .arm = can_sleep};
    loop_add_poller(&fixture.loop, &counter);
    dispatch_waiting_streams();
    assert_int_equal(pick_count, 1);
    mux_fixture_run(&fixture, CONNECT_TIMEOUT_MS - 1);
    assert_int_equal(pick_count, 4);
    assert_int_equal(reset_count, 0);

    mux_fixture_run(&fixture, 1);
    list_remove(&counter.node);
    assert_int_equal(reset_count, WAITING_STREAM_COUNT);
    assert_int_equal(max_resets_per_iteration,
                     LOOP_BACKGROUND_TASKS_PER_ITERATION * ROUTE_DISPATCHES_PER_TASK);
}

static void apply_serve_and_reload(void *)
{
    struct config_route http2[] = {make_http2_route("a", "api", "/a"),
                                   make_http2_route("b", nullptr, nullptr)};
    struct config_route tcp = make_route_config("db", MUX_PROTOCOL_TCP, nullptr, nullptr);
    set_up(nullptr);
    bool applied =
        ingress != nullptr ? apply_routes(unix_socket_listen(&unix_socket), http2, 2) : false;
    if (applied) {
        assert_non_null(ingress_get_stats(ingress, "b"));
        h2_test_app_init(&client, &fixture.loop, true, unix_socket_connect(&unix_socket));
        struct h2_exchange *exchange = send_request(GRPC_REQUEST);
        assert_true(exchange->closed || client.socket_closed);
        applied = apply_routes(-1, &tcp, 1);
    }
    if (applied) {
        int fd = unix_socket_connect(&unix_socket);
        mux_fixture_run(&fixture, 0);
        assert_int_equal(read(fd, &(char){}, 1), 0);
        close(fd);
    }
    tear_down(nullptr);
}

static void any_allocation_may_fail(void **)
{
    assert_true(allocations_fail_each(apply_serve_and_reload, nullptr) >= 30);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(narrowest_capture_wins),
        TEST(longest_path_prefix_wins),
        TEST(most_specific_authority_wins),
        TEST(capture_outranks_path_and_path_outranks_authority),
        TEST(unrouted_call_gets_an_error_in_its_own_protocol),
        TEST(oversized_request_never_reaches_the_link),
        TEST(call_waits_for_a_peer_until_the_connect_timeout),
        TEST(call_may_wait_for_a_backend_until_the_connect_timeout),
        TEST(waiting_call_keeps_its_route_through_a_reload),
        TEST(call_that_a_draining_peer_refuses_waits_for_its_successor),
        TEST(open_connection_follows_a_reload_and_counters_follow_the_name),
        TEST(listener_that_changes_to_tcp_drains_its_http2_clients),
        TEST(removed_listener_closes_and_drains_its_clients),
        TEST(many_http2_clients_are_drained_over_several_iterations),
        TEST(new_listener_accepts_nothing_until_the_reload_is_committed),
        TEST(each_of_4000_routes_is_found_in_one_lookup),
        TEST(captured_stream_waits_until_the_addresses_of_the_peers_are_known),
        TEST(waiting_streams_cost_one_pick_per_round_and_time_out_in_ordered_batches),
        cmocka_unit_test(reload_without_memory_keeps_the_listener_and_its_routes),
        cmocka_unit_test(any_allocation_may_fail),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
