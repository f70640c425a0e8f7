/* Tests that a client's PING tests the backends of its calls, and ends no other call. */
#include "http/session/codec.h"
#include "http/session/keepalive.h"
#include "mux/internal.h"
#include "support/call_fixture.h"

constexpr int PROBE_TIMEOUT_MS = 20000;

static struct call_side second_backend;

static int set_up_keepalive(void **)
{
    set_up(nullptr);
    fixture.http2.ping_interval_ms = 3600000;
    start_side(&second_backend, H2_ROLE_CLIENT);
    return 0;
}

static int tear_down_keepalive(void **)
{
    mux_fixture_drop_link(&fixture);
    mux_fixture_run(&fixture, 0);
    stop_side(&second_backend);
    return tear_down(nullptr);
}

/* Returns a call whose response has begun, and which has then been idle for one second. */
static struct call_exchanges start_idle_call(struct call_side *side)
{
    struct h2_session *default_session = backend.session;
    backend.session = side->session;
    struct h2_exchange *at_client = h2_test_app_send_request(&client.app, GRPC_REQUEST, true);
    mux_fixture_run(&fixture, 0);
    backend.session = default_session;
    struct h2_exchange *at_backend = &side->app.exchanges[side->app.exchange_count - 1];
    start_response(at_backend, 0);
    mux_fixture_run(&fixture, 1000);
    return (struct call_exchanges){.at_client = at_client, .at_backend = at_backend};
}

static void send_ping(void)
{
    assert_int_equal(nghttp2_submit_ping(client.app.nghttp2, NGHTTP2_FLAG_NONE, nullptr), 0);
    mux_fixture_run(&fixture, 0);
}

static unsigned get_ack_count(void)
{
    return client.app.ping_count;
}

static void send_data(struct call_exchanges call)
{
    h2_exchange_send(call.at_backend, 5);
    mux_fixture_run(&fixture, 0);
}

static void assert_completes(struct call_exchanges call)
{
    h2_exchange_end(call.at_backend, GRPC_OK);
    mux_fixture_run(&fixture, 0);
    assert_response(call.at_client, call.at_backend->sent);
}

static void ping_without_calls_is_acked_at_once(void **)
{
    fixture.stalled = true;
    send_ping();
    assert_int_equal(get_ack_count(), 1);
}

static void live_backend_gets_the_ping_acked_and_sees_no_ping(void **)
{
    struct call_exchanges call = start_idle_call(&backend);
    for (unsigned count = 1; count <= 3; count++) {
        send_ping();
        assert_int_equal(get_ack_count(), count);
        mux_fixture_run(&fixture, PROBE_TIMEOUT_MS + 1000);
    }
    assert_int_equal(backend.app.ping_count, 0);
    assert_completes(call);
}

static void paused_backend_withholds_the_ack_and_keeps_its_calls(void **)
{
    struct call_exchanges calls[] = {start_idle_call(&backend), start_idle_call(&backend)};
    backend.app.stops_reading = true;
    send_ping();
    mux_fixture_run(&fixture, 1000);
    send_ping();
    mux_fixture_run(&fixture, 3 * PROBE_TIMEOUT_MS);
    assert_int_equal(get_ack_count(), 0);
    assert_int_equal(backend.app.fake.output.len, H2_FRAME_HEADER_SIZE); /* one shared probe */
    backend.app.stops_reading = false;
    mux_fixture_run(&fixture, 0);
    assert_int_equal(get_ack_count(), 2);
    mux_fixture_run(&fixture, 2 * PROBE_TIMEOUT_MS);
    assert_completes(calls[0]);
    assert_completes(calls[1]);
}

static void ping_after_data_sends_nothing_on_the_link(void **)
{
    struct call_exchanges call = start_idle_call(&backend);
    send_data(call);
    uint64_t written = mux_get_state(fixture.initiator)->written;
    send_ping();
    assert_int_equal(get_ack_count(), 1);
    assert_int_equal(mux_get_state(fixture.initiator)->written, written);
}

static void recent_input_from_the_backend_replaces_the_probe(void **)
{
    start_idle_call(&backend);
    h2_test_app_send_setting(&backend.app, NGHTTP2_SETTINGS_MAX_CONCURRENT_STREAMS, 100);
    mux_fixture_run(&fixture, H2_RECENT_ACTIVITY_MS - 1);
    backend.app.stops_reading = true;
    send_ping();
    assert_int_equal(get_ack_count(), 1);
    assert_int_equal(backend.app.fake.output.len, 0);
}

static void probe_overtakes_a_flow_controlled_request(void **)
{
    backend.app.withholds_window = true;
    struct call_exchanges call = start_call(MIB(2), true);
    mux_fixture_run(&fixture, 1000);
    send_ping();
    assert_int_equal(get_ack_count(), 1);
    mux_fixture_run(&fixture, 2 * PROBE_TIMEOUT_MS);
    assert_true(call.at_backend->received < MIB(1));
    assert_false(call.at_client->ended);
}

static void dead_backend_fails_only_its_own_calls(void **)
{
    struct call_exchanges dead = start_idle_call(&backend);
    struct call_exchanges healthy = start_idle_call(&second_backend);
    backend.app.stops_reading = true;
    for (unsigned count = 1; count <= 21; count++) { /* the first may be a BDP ping */
        assert_false(dead.at_client->ended);
        send_ping();
        assert_int_equal(get_ack_count(), count);
        mux_fixture_run(&fixture, PROBE_TIMEOUT_MS / 20);
    }
    assert_error_response(dead.at_client, "grpc-status: 14\ngrpc-message: sidelane route test: the "
                                          "backend does not answer the client's keepalive\n");
    assert_completes(healthy);
}

static void bdp_pings_end_no_call_of_a_paused_backend(void **)
{
    struct call_exchanges paused = start_idle_call(&backend);
    struct call_exchanges busy = start_idle_call(&second_backend);
    backend.app.stops_reading = true;
    for (unsigned count = 1; count <= 6; count++) {
        send_data(busy);
        mux_fixture_run(&fixture, count % 2 * 10000); /* gRPC's C core delays some */
        send_ping();
        assert_int_equal(get_ack_count(), count);
    }
    mux_fixture_run(&fixture, PROBE_TIMEOUT_MS);
    backend.app.stops_reading = false;
    assert_completes(paused);
    assert_completes(busy);
}

static void late_bdp_pings_end_no_call(void **)
{
    struct call_exchanges paused = start_idle_call(&backend);
    struct call_exchanges busy = start_idle_call(&second_backend);
    backend.app.stops_reading = true;
    for (unsigned count = 1; count <= 3; count++) {
        send_data(busy);
        mux_fixture_run(&fixture, 60000); /* the client is paused */
        send_ping();
        assert_int_equal(get_ack_count(), count);
    }
    mux_fixture_run(&fixture, 2 * PROBE_TIMEOUT_MS);
    backend.app.stops_reading = false;
    assert_completes(paused);
    assert_completes(busy);
}

static void pings_after_headers_or_a_reset_end_no_call_during_an_outage(void **)
{
    send_ping();
    struct call_exchanges call = start_idle_call(&backend);
    struct call_exchanges cancelled = start_idle_call(&backend);
    fixture.stalled = true;
    send_ping();
    mux_fixture_run(&fixture, 1000);
    h2_exchange_reset(cancelled.at_client, NGHTTP2_CANCEL);
    mux_fixture_run(&fixture, 0);
    send_ping();
    mux_fixture_run(&fixture, 2 * PROBE_TIMEOUT_MS);
    fixture.stalled = false;
    assert_completes(call);
}

static void periodic_ping_tests_an_idle_call_beside_a_busy_one(void **)
{
    struct h2_exchange *first = h2_test_app_send_request(
        &client.app, GRPC_REQUEST "user-agent: grpc-node-js/1.14.0\n", true);
    mux_fixture_run(&fixture, 0);
    h2_exchange_reset(first, NGHTTP2_CANCEL);
    struct call_exchanges dead = start_idle_call(&backend);
    struct call_exchanges busy = start_idle_call(&second_backend);
    backend.app.stops_reading = true;
    send_data(busy);
    mux_fixture_run(&fixture, 15000);
    send_data(busy);
    send_ping();
    mux_fixture_run(&fixture, PROBE_TIMEOUT_MS);
    assert_error_response(dead.at_client, "grpc-status: 14");
    assert_completes(busy);
}

static void new_call_to_a_healthy_backend_releases_the_ack(void **)
{
    start_idle_call(&backend);
    backend.app.stops_reading = true;
    send_ping();
    start_idle_call(&second_backend);
    assert_int_equal(get_ack_count(), 1);
}

static void ack_is_released_when_the_last_call_ends(void **)
{
    struct call_exchanges call = start_idle_call(&backend);
    backend.app.stops_reading = true;
    send_ping();
    h2_exchange_reset(call.at_client, NGHTTP2_CANCEL);
    mux_fixture_run(&fixture, 250);
    assert_int_equal(get_ack_count(), 1);
}

static void link_that_fails_over_delays_the_ack_by_250_ms(void **)
{
    struct call_exchanges call = start_idle_call(&backend);
    fixture.stalled = true;
    for (unsigned count = 1; count <= 3; count++) {
        send_ping();
        mux_fixture_run(&fixture, 250);
        assert_int_equal(get_ack_count(), count);
        mux_fixture_run(&fixture, 750);
    }
    fixture.stalled = false;
    mux_fixture_run(&fixture, 2 * PROBE_TIMEOUT_MS);
    assert_completes(call);
}

static void link_without_a_path_withholds_the_ack(void **)
{
    struct call_exchanges call = start_idle_call(&backend);
    fixture.stalled = fixture.peer->is_disconnected = true;
    send_ping();
    mux_fixture_run(&fixture, 2 * PROBE_TIMEOUT_MS);
    assert_int_equal(get_ack_count(), 0);
    fixture.stalled = fixture.peer->is_disconnected = false;
    mux_fixture_run(&fixture, 0);
    assert_int_equal(get_ack_count(), 1);
    assert_completes(call);
}

static void peer_that_dies_just_before_a_ping_is_still_detected(void **)
{
    struct call_exchanges call = start_idle_call(&backend);
    send_ping();
    mux_fixture_run(&fixture, 1000);
    fixture.stalled = true;
    send_ping();
    mux_fixture_run(&fixture, 3000);
    fixture.peer->is_disconnected = true;
    mux_fixture_run(&fixture, PROBE_TIMEOUT_MS - 3000);
    assert_error_response(call.at_client, "the peer does not answer the client's keepalive");
}

static void peer_without_probes_gets_the_ping_acked_at_once(void **)
{
    fixture.initiator->settings.features &= ~MUX_FEATURE_PROBES;
    fixture.responder->settings.features &= ~MUX_FEATURE_PROBES;
    struct call_exchanges call = start_idle_call(&backend);
    backend.app.stops_reading = true;
    send_ping();
    assert_int_equal(get_ack_count(), 1);
    mux_fixture_run(&fixture, 2 * PROBE_TIMEOUT_MS);
    assert_completes(call);
}

static void pending_pings_are_bounded(void **)
{
    start_idle_call(&backend);
    backend.app.stops_reading = true;
    for (size_t i = 0; i < H2_PENDING_PINGS_MAX + 3; i++)
        send_ping();
    assert_int_equal(get_ack_count(), 3);
}

static void probe_does_not_accept_the_stream(void **)
{
    start_call(0, false);
    mux_fixture_run(&fixture, 1000);
    send_ping();
    assert_int_equal(get_ack_count(), 1);
    struct hash_node *node = hash_table_find_first(&fixture.initiator->streams_by_id, 1);
    assert_false(container_of(node, struct mux_stream, id_node)->accepted);
}

static void unrequested_probe_answer_is_a_protocol_violation(void **)
{
    start_idle_call(&backend);
    uint8_t frame[FRAME_HEADER_SIZE + 1] = {[FRAME_HEADER_SIZE] = MUX_PROBE_ALIVE};
    frame_encode(&(struct frame){.type = FRAME_PROBE, .len = 1, .stream_id = 1}, frame);
    struct error err;
    assert_false(mux_receive(fixture.initiator, mux_get_state(fixture.initiator)->received, frame,
                             sizeof frame, &err));
    assert_string_equal(err.text, "unexpected PROBE frame with message 3");
}

#define KEEPALIVE_TEST(name)                                                                       \
    cmocka_unit_test_setup_teardown(name, set_up_keepalive, tear_down_keepalive)

int main(void)
{
    const struct CMUnitTest tests[] = {
        KEEPALIVE_TEST(ping_without_calls_is_acked_at_once),
        KEEPALIVE_TEST(live_backend_gets_the_ping_acked_and_sees_no_ping),
        KEEPALIVE_TEST(paused_backend_withholds_the_ack_and_keeps_its_calls),
        KEEPALIVE_TEST(ping_after_data_sends_nothing_on_the_link),
        KEEPALIVE_TEST(recent_input_from_the_backend_replaces_the_probe),
        KEEPALIVE_TEST(probe_overtakes_a_flow_controlled_request),
        KEEPALIVE_TEST(dead_backend_fails_only_its_own_calls),
        KEEPALIVE_TEST(bdp_pings_end_no_call_of_a_paused_backend),
        KEEPALIVE_TEST(late_bdp_pings_end_no_call),
        KEEPALIVE_TEST(pings_after_headers_or_a_reset_end_no_call_during_an_outage),
        KEEPALIVE_TEST(periodic_ping_tests_an_idle_call_beside_a_busy_one),
        KEEPALIVE_TEST(new_call_to_a_healthy_backend_releases_the_ack),
        KEEPALIVE_TEST(ack_is_released_when_the_last_call_ends),
        KEEPALIVE_TEST(link_that_fails_over_delays_the_ack_by_250_ms),
        KEEPALIVE_TEST(link_without_a_path_withholds_the_ack),
        KEEPALIVE_TEST(peer_that_dies_just_before_a_ping_is_still_detected),
        KEEPALIVE_TEST(peer_without_probes_gets_the_ping_acked_at_once),
        KEEPALIVE_TEST(pending_pings_are_bounded),
        KEEPALIVE_TEST(probe_does_not_accept_the_stream),
        KEEPALIVE_TEST(unrequested_probe_answer_is_a_protocol_violation),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
