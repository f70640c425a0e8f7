/* Tests draining, dead peer detection and fair scheduling of HTTP/2 connections. */
#include "config/config.h"
#include "http/session/stream_ids.h"
#include "support/call_fixture.h"

static void drain_completes_calls_and_closes_gracefully(void **)
{
    struct call_exchanges call = start_call(10, true);
    h2_session_drain(client.session);
    mux_fixture_run(&fixture, 0);
    assert_int_equal(client.app.goaway_count, 2);
    assert_false(client.app.fake.write_shut_down);
    send_response(call.at_backend, 5);
    assert_response(call.at_client, 5);
    assert_true(client.app.fake.shutdown_is_final);
    mux_fixture_run(&fixture, 2000);
    assert_int_equal(client.app.fake.close_state, FAKE_CLOSED);
    assert_int_equal(client.close_reason, H2_CLOSE_NORMAL);
}

static void drain_waits_until_a_paused_client_has_its_last_bytes(void **)
{
    h2_session_drain(client.session);
    client.app.fake.undelivered_bytes = 1000;
    mux_fixture_run(&fixture, 10000);
    assert_int_equal(client.app.fake.close_state, FAKE_OPEN);
    client.app.fake.undelivered_bytes = 0;
    mux_fixture_run(&fixture, 2000);
    assert_int_equal(client.app.fake.close_state, FAKE_CLOSED);
}

static void drain_waits_one_second_for_an_unresponsive_client(void **)
{
    mux_fixture_run(&fixture, 0);
    client.app.stops_reading = true;
    h2_session_drain(client.session);
    mux_fixture_run(&fixture, 990);
    assert_false(client.app.fake.write_shut_down);
    mux_fixture_run(&fixture, 20);
    assert_true(client.app.fake.shutdown_is_final);
}

static void idle_client_that_disconnects_is_closed_gracefully(void **)
{
    mux_fixture_run(&fixture, 0);
    disconnect_side(&client, 0);
    assert_int_equal(client.app.fake.close_state, FAKE_CLOSED);
}

static void http1_client_is_reported_as_not_http2(void **)
{
    fake_conn_push_input(&client.app.fake, "GET / HTTP/1.1\r\n\r\n", 18);
    assert_int_equal(client.close_reason, H2_CLOSE_NOT_HTTP2);
    assert_int_equal(client.app.fake.close_state, FAKE_ABORTED);
}

static void one_connection_cannot_monopolize_a_loop_iteration(void **)
{
    static const uint8_t ignored_frame[KIB(16)] = {0x00, 0x3f, 0xf7, 0xee};
    struct fake_conn *fake = &client.app.fake;
    mux_fixture_run(&fixture, 0);
    for (size_t i = 0; i < 64; i++)
        assert_true(queue_push(&fake->input, ignored_frame, sizeof ignored_frame));
    fake_conn_notify(fake, LOCAL_READABLE);
    assert_false(loop_finish_iteration(&fixture.loop));
    assert_true(fake->input.len > KIB(512));
    mux_fixture_run(&fixture, 0);
    assert_int_equal(fake->input.len, 0);
    assert_int_equal(fake->close_state, FAKE_OPEN);
}

static void idle_connections_that_ack_pings_keep_their_call(void **)
{
    struct call_exchanges call = start_call(10, true);
    mux_fixture_run(&fixture, 2 * PING_MS + 1);
    assert_int_equal(client.app.ping_count, 2);
    assert_int_equal(backend.app.ping_count, 0); /* gRPC servers limit the rate of PING */
    send_response(call.at_backend, 5);
    assert_response(call.at_client, 5);
    mux_fixture_run(&fixture, 2 * PING_MS);
    assert_int_equal(client.app.ping_count, 2);
}

static void unresponsive_backend_is_detected(void **)
{
    struct call_exchanges call = start_call(10, true);
    backend.app.stops_reading = true;
    mux_fixture_run(&fixture, 2 * PING_MS - 1);
    assert_false(call.at_client->ended);
    mux_fixture_run(&fixture, 1);
    assert_error_response(call.at_client, "the backend does not ack a ping (http2_ping)\n");
}

static void unresponsive_client_is_detected(void **)
{
    struct call_exchanges call = start_call(10, true);
    client.app.stops_reading = true;
    mux_fixture_run(&fixture, 2 * PING_MS);
    assert_closed(call.at_backend, NGHTTP2_CANCEL);
    assert_null(client.session);
}

static void call_outlasts_a_paused_client_and_backend_by_default(void **)
{
    struct error err;
    static const char text[] = "[proxy]\nname = a\n";
    struct config *config = config_parse("a.ini", text, strlen(text), &err);
    assert_non_null(config);
    fixture.http2.ping_interval_ms = config_us_to_ms(config->proxy.http2_ping_us);
    config_free(config);
    stop_side(&client);
    stop_side(&backend);
    start_side(&client, H2_ROLE_SERVER);
    start_side(&backend, H2_ROLE_CLIENT);

    struct call_exchanges call = start_call(10, true);
    client.app.stops_reading = backend.app.stops_reading = true;
    mux_fixture_run(&fixture, 20 * 60000);
    client.app.stops_reading = backend.app.stops_reading = false;
    send_response(call.at_backend, 5);
    assert_response(call.at_client, 5);
}

static void stream_id_must_exceed_earlier_ones_except_for_trailers(void **)
{
    struct h2_stream_ids ids = {};
    assert_true(h2_stream_ids_record_headers(&ids, 5, false));
    assert_true(h2_stream_ids_record_headers(&ids, 9, false));
    assert_true(h2_stream_ids_record_headers(&ids, 11, true));
    assert_true(h2_stream_ids_record_headers(&ids, 5, true));
    assert_true(h2_stream_ids_record_headers(&ids, 9, true));
    assert_false(h2_stream_ids_record_headers(&ids, 9, false));
    assert_false(h2_stream_ids_record_headers(&ids, 11, true));
    assert_false(h2_stream_ids_record_headers(&ids, 1, true));
    assert_false(h2_stream_ids_record_headers(&ids, 7, true));
}

/* Each SETTINGS frame may change the window of every stream. */
static void settings_with_many_streams_are_decoded_in_batches(void **)
{
    static const uint8_t settings[] = {0, 0, 0, NGHTTP2_SETTINGS, 0, 0, 0, 0, 0};
    uint8_t request[] = {0, 0, 6, NGHTTP2_HEADERS, 5, 0, 0, 0, 0, 0x82, 0x86, 0x84, 1, 1, 'a'};
    struct fake_conn *fake = &client.app.fake;
    mux_fixture_run(&fixture, 0);
    client.app.stops_reading = backend.app.stops_reading = true;
    for (unsigned id = 1; id < 800; id += 2) {
        request[7] = (uint8_t)(id >> 8);
        request[8] = (uint8_t)id;
        fake_conn_push_input(fake, request, sizeof request);
        mux_fixture_run(&fixture, 0);
    }
    for (size_t i = 0; i < 900; i++)
        assert_true(queue_push(&fake->input, settings, sizeof settings));
    fake_conn_notify(fake, LOCAL_READABLE);
    (void)loop_finish_iteration(&fixture.loop);
    assert_true(fake->output.len < 900 * sizeof settings);
    mux_fixture_run(&fixture, 0);
    assert_int_equal(fake->output.len, 900 * sizeof settings);
    disconnect_side(&client, 0);
}

static void idle_reset_in_the_same_read_as_the_first_grpc_call_is_ignored(void **)
{
    static const uint8_t reset[] = {0, 0, 4, NGHTTP2_RST_STREAM, 0, 0, 0, 0, 3, 0, 0, 0, 8};
    struct h2_exchange *at_client = h2_test_app_send_request(&client.app, GRPC_REQUEST, true);
    assert_int_equal(nghttp2_session_send(client.app.nghttp2), 0);
    fake_conn_push_input(&client.app.fake, reset, sizeof reset);
    mux_fixture_run(&fixture, 0);
    assert_int_equal(client.app.goaway_count, 0);
    send_response(get_last_backend_exchange(), 5);
    assert_response(at_client, 5);
}

static void backend_is_silent_from_two_seconds_after_a_request_until_its_next_input(void **)
{
    mux_fixture_run(&fixture, 5000);
    backend.app.stops_reading = true;
    struct h2_exchange *at_client = h2_test_app_send_request(&client.app, GRPC_REQUEST, true);
    mux_fixture_run(&fixture, 1899);
    assert_false(h2_session_get_load(backend.session).is_silent);
    mux_fixture_run(&fixture, 1);
    assert_true(h2_session_get_load(backend.session).is_silent);
    backend.app.stops_reading = false;
    mux_fixture_run(&fixture, 5000);
    assert_false(h2_session_get_load(backend.session).is_silent);
    assert_int_equal(backend.app.ping_count, 0);
    send_response(get_last_backend_exchange(), 5);
    assert_response(at_client, 5);
}

static void data_that_is_not_blocked_needs_no_allocation(void **)
{
    struct call_exchanges call = start_call(5000, false);
    start_response(call.at_backend, 5000);
    allocations_fail_after(0);
    for (int i = 0; i < 100; i++) {
        h2_exchange_send(call.at_client, 1000);
        h2_exchange_send(call.at_backend, 1000);
        mux_fixture_run(&fixture, 0);
    }
    assert_false(allocations_restore());
    assert_int_equal(call.at_backend->received, 105000);
    assert_int_equal(call.at_client->received, 105000);
    disconnect_side(&client, 0);
}

static void many_unread_data_frames_are_not_a_flood(void **)
{
    struct call_exchanges call = start_call(10, true);
    start_response(call.at_backend, 0);
    client.app.fake.write_capacity = 0;
    for (int i = 0; i < 5000; i++) {
        h2_exchange_send(call.at_backend, 1);
        mux_fixture_run(&fixture, 0);
    }
    nghttp2_submit_ping(client.app.nghttp2, NGHTTP2_FLAG_NONE, nullptr);
    h2_exchange_end(call.at_backend, GRPC_OK);
    mux_fixture_run(&fixture, 0);
    let_client_read(SIZE_MAX);
    assert_response(call.at_client, 5000);
}

constexpr int BURST_CALL_COUNT = 900;

/* Each call is a HEADERS frame for GET http://a/. The client does not read. */
static void start_call_burst(void)
{
    mux_fixture_run(&fixture, 0);
    fixture.stalled = client.app.stops_reading = true;
    struct fake_conn *fake = &client.app.fake;
    for (uint32_t id = 1; id < 2 * BURST_CALL_COUNT; id += 2) {
        uint8_t frame[] = "\0\0\6\1\4\0\0\0\0\x82\x86\x84\1\1a";
        frame[7] = (uint8_t)(id >> 8);
        frame[8] = (uint8_t)id;
        assert_true(queue_push(&fake->input, frame, sizeof frame - 1));
    }
    fake_conn_notify(fake, LOCAL_READABLE);
    assert_in_range(budget_get_used(&fixture.streams), 1, 128);
    mux_fixture_run(&fixture, 0);
    assert_int_equal(budget_get_used(&fixture.streams), BURST_CALL_COUNT);
}

static void lost_link_resets_many_calls_in_batches(void **)
{
    start_call_burst();
    mux_fixture_drop_link(&fixture);
    assert_in_range(account_stats_count_resets(&client.account->stats), 1, 128);
    mux_fixture_run(&fixture, 0);
    assert_int_equal(account_stats_count_resets(&client.account->stats), BURST_CALL_COUNT);
}

static void lost_client_resets_many_calls_in_batches(void **)
{
    struct fake_conn *fake = &client.app.fake;
    start_call_burst();
    fake->input_eof = true;
    fake_conn_notify(fake, LOCAL_READABLE);
    assert_int_equal(fake->close_state, FAKE_ABORTED);
    assert_true(budget_get_used(&fixture.streams) >= BURST_CALL_COUNT - 128);
    mux_fixture_run(&fixture, 0);
    assert_int_equal(account_stats_count_resets(&client.account->stats), BURST_CALL_COUNT);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(drain_completes_calls_and_closes_gracefully),
        TEST(drain_waits_until_a_paused_client_has_its_last_bytes),
        TEST(drain_waits_one_second_for_an_unresponsive_client),
        TEST(idle_client_that_disconnects_is_closed_gracefully),
        TEST(http1_client_is_reported_as_not_http2),
        TEST(one_connection_cannot_monopolize_a_loop_iteration),
        TEST(idle_connections_that_ack_pings_keep_their_call),
        TEST(unresponsive_backend_is_detected),
        TEST(unresponsive_client_is_detected),
        TEST(call_outlasts_a_paused_client_and_backend_by_default),
        cmocka_unit_test(stream_id_must_exceed_earlier_ones_except_for_trailers),
        TEST(settings_with_many_streams_are_decoded_in_batches),
        TEST(idle_reset_in_the_same_read_as_the_first_grpc_call_is_ignored),
        TEST(backend_is_silent_from_two_seconds_after_a_request_until_its_next_input),
        TEST(data_that_is_not_blocked_needs_no_allocation),
        TEST(many_unread_data_frames_are_not_a_flood),
        TEST(lost_link_resets_many_calls_in_batches),
        TEST(lost_client_resets_many_calls_in_batches),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
