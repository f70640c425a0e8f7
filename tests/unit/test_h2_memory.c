/* Tests HTTP/2 calls and connections under memory pressure. */
#include "http/session/window.h"
#include "support/call_fixture.h"

static size_t filler_bytes;

static uint32_t get_initial_window(const struct call_side *side)
{
    return nghttp2_session_get_remote_settings(side->app.nghttp2,
                                               NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE);
}

static int32_t get_send_window(const struct h2_exchange *exchange)
{
    return nghttp2_session_get_stream_remote_window_size(exchange->app->nghttp2, exchange->id);
}

/* Makes both sessions flush, and so adapt their windows. */
static void ping_both_sessions(void)
{
    nghttp2_submit_ping(client.app.nghttp2, NGHTTP2_FLAG_NONE, nullptr);
    nghttp2_submit_ping(backend.app.nghttp2, NGHTTP2_FLAG_NONE, nullptr);
    mux_fixture_run(&fixture, 0);
}

/* Charges memory until none is left for `purpose`, even after windows have returned theirs. */
static void fill_memory(enum h2_memory_purpose purpose)
{
    mux_fixture_run(&fixture, 0);
    for (int round = 0; round < 2; round++) {
        size_t available_bytes = h2_memory_get_available(fixture.http2.memory, purpose);
        h2_memory_set_charge(fixture.http2.memory, &filler_bytes,
                             filler_bytes + available_bytes + KIB(128));
        ping_both_sessions();
    }
    assert_false(h2_memory_has_space(fixture.http2.memory, purpose, 0));
}

static void release_memory(void)
{
    h2_memory_set_charge(fixture.http2.memory, &filler_bytes, 0);
}

/* Injects a DATA frame from the client, regardless of its windows. Its payload is zeros. */
static void inject_data_frame(const struct h2_exchange *at_client, size_t len, bool is_padding)
{
    uint8_t frame[9 + KIB(16)] = {0, (uint8_t)(len >> 8), (uint8_t)len, NGHTTP2_DATA};
    frame[4] = is_padding ? NGHTTP2_FLAG_PADDED : NGHTTP2_FLAG_NONE;
    frame[8] = (uint8_t)at_client->id;
    frame[9] = is_padding ? (uint8_t)(len - 1) : 0;
    fake_conn_push_input(&client.app.fake, frame, 9 + len);
    mux_fixture_run(&fixture, 0);
}

static void finish_call(struct call_exchanges call, size_t request_len)
{
    h2_exchange_end(call.at_client, nullptr);
    mux_fixture_run(&fixture, 0);
    assert_int_equal(call.at_backend->received, request_len);
    send_response(call.at_backend, 5);
    assert_response(call.at_client, 5);
}

static void stalled_requests_are_held_within_the_budget(void **)
{
    struct call_exchanges calls[30];
    fixture.windows.limit = MIB(3);
    for (size_t i = 0; i < COUNT_OF(calls); i++)
        calls[i] = start_call(0, false);
    fixture.stalled = true;
    for (size_t i = 0; i < COUNT_OF(calls); i++)
        h2_exchange_send(calls[i].at_client, KIB(300));
    mux_fixture_run(&fixture, 0);
    assert_int_equal(get_initial_window(&client), H2_WINDOW_MIN);
    assert_true(h2_memory_has_space(fixture.http2.memory, H2_MEMORY_WINDOW_GROWTH, 0));

    fixture.stalled = false;
    for (size_t i = 0; i < COUNT_OF(calls); i++)
        finish_call(calls[i], KIB(300));
    assert_no_resets();
}

static void stalled_calls_do_not_block_their_connection(void **)
{
    struct call_exchanges calls[20];
    backend.app.withholds_window = true;
    for (size_t i = 0; i < COUNT_OF(calls); i++)
        calls[i] = start_call(MIB(1), false);
    fill_memory(H2_MEMORY_ESTABLISHED);
    finish_call(start_call(KIB(20), false), KIB(20));
    release_memory();
    for (size_t i = 0; i < COUNT_OF(calls); i++)
        assert_false(calls[i].at_client->closed);
    assert_no_resets();
    disconnect_side(&client, 0);
}

static void undelivered_response_stays_charged_after_a_reset(void **)
{
    struct call_exchanges call = start_call(0, false);
    start_response(call.at_backend, 0);
    client.app.withholds_window = true;
    h2_exchange_send(call.at_backend, MIB(1));
    mux_fixture_run(&fixture, 0);
    assert_true(call.at_client->received < KIB(512));

    mux_fixture_drop_link(&fixture);
    mux_fixture_run(&fixture, 0);
    assert_false(call.at_client->closed);
    assert_true(budget_get_used(&fixture.reserve) >= MUX_INITIAL_WINDOW - MUX_MIN_WINDOW);
    disconnect_side(&client, 0);
    assert_int_equal(budget_get_used(&fixture.reserve), 0);
}

static void calls_complete_with_exhausted_memory(void **)
{
    struct call_exchanges earlier = start_call(KIB(40), false);
    fill_memory(H2_MEMORY_ESTABLISHED);
    h2_exchange_send(earlier.at_client, KIB(40));
    finish_call(earlier, KIB(80));

    struct call_exchanges later = start_call(KIB(100), true);
    assert_int_equal(later.at_backend->received, KIB(100));
    send_response(later.at_backend, KIB(100));
    assert_response(later.at_client, KIB(100));
    release_memory();
    assert_int_equal(client.app.goaway_count + backend.app.goaway_count, 0);
    assert_no_resets();
}

static void small_window_grows_and_shrinks_with_available_memory(void **)
{
    fill_memory(H2_MEMORY_BULK);
    struct call_exchanges call = start_call(100, false);
    assert_int_equal(get_send_window(call.at_client), H2_WINDOW_MIN - 100);
    h2_exchange_send(call.at_client, KIB(300) - 100);
    mux_fixture_run(&fixture, 0);
    assert_int_equal(get_initial_window(&client), H2_WINDOW_MIN);
    assert_in_range(get_send_window(call.at_client), H2_WINDOW_MAX / 2, H2_WINDOW_MAX);

    fill_memory(H2_MEMORY_ESTABLISHED);
    h2_exchange_send(call.at_client, KIB(300));
    mux_fixture_run(&fixture, 0);
    assert_in_range(get_send_window(call.at_client), H2_WINDOW_MIN / 2, H2_WINDOW_MIN);

    /* Padding uses credit too, which must return although nothing is forwarded. */
    for (size_t sent = 0; sent < 4 * H2_WINDOW_MIN; sent += 256)
        inject_data_frame(call.at_client, 256, true);
    finish_call(call, KIB(600));
    release_memory();
    assert_no_resets();
}

static void large_windows_return_on_demand(void **)
{
    fill_memory(H2_MEMORY_BULK);
    release_memory();
    finish_call(start_call(100, false), 100);
    assert_int_equal(get_initial_window(&client), H2_WINDOW_MIN);
    finish_call(start_call(KIB(8), false), KIB(8));
    assert_int_equal(get_initial_window(&client), H2_WINDOW_MAX);
    assert_int_equal(get_initial_window(&backend), H2_WINDOW_MIN);
}

static void client_that_ignores_settings_gets_only_the_shared_credit(void **)
{
    struct call_exchanges calls[17];
    for (size_t i = 0; i < COUNT_OF(calls); i++)
        calls[i] = start_call(0, false);
    fixture.stalled = client.app.stops_reading = backend.app.ignores_bodies = true;
    mux_limit_burst(fixture.initiator, 0); /* the data must stay in its calls */
    fill_memory(H2_MEMORY_BULK);
    for (size_t i = 0; i < 2 * COUNT_OF(calls); i++)
        inject_data_frame(calls[i / 2].at_client, KIB(16), false);
    fixture.stalled = client.app.stops_reading = false;
    mux_limit_burst(fixture.initiator, SIZE_MAX);
    mux_fixture_run(&fixture, 0);
    release_memory();

    /* 512 KiB of shared credit cover 16 calls. */
    assert_closed(calls[16].at_client, NGHTTP2_FLOW_CONTROL_ERROR);
    for (size_t i = 0; i < 16; i++)
        finish_call(calls[i], KIB(32));
}

static void only_new_calls_with_large_headers_are_refused(void **)
{
    struct call_exchanges established = start_call(10, true);
    fill_memory(H2_MEMORY_REQUEST_HEADERS);
    struct h2_exchange *refused =
        h2_test_app_send_request(&client.app, h2_pad_header_list(GRPC_REQUEST, KIB(8)), true);
    mux_fixture_run(&fixture, 0);
    assert_error_response(refused, "grpc-status: 14\n");
    assert_error_response(refused, "(max_buffered)\n");
    assert_int_equal(backend.app.exchange_count, 1);

    finish_call(start_call(10, false), 10);
    start_response(established.at_backend, 5);
    h2_exchange_end(established.at_backend, h2_pad_header_list(GRPC_OK, KIB(8)));
    mux_fixture_run(&fixture, 0);
    assert_contains(h2_exchange_get_headers(established.at_client), GRPC_OK);
    release_memory();
}

static void assert_large_response_headers_arrived(struct call_exchanges call)
{
    assert_contains(h2_exchange_get_headers(call.at_client), GRPC_OK);
    assert_true(strlen(h2_exchange_get_headers(call.at_client)) > KIB(16));
    assert_closed(call.at_client, NGHTTP2_NO_ERROR);
}

static void send_large_response_headers(struct call_exchanges call)
{
    h2_exchange_respond(call.at_backend, h2_pad_header_list(GRPC_RESPONSE_HEADERS, KIB(8)), false);
    mux_fixture_run(&fixture, 0);
    h2_exchange_end(call.at_backend, h2_pad_header_list(GRPC_OK, KIB(8)));
    mux_fixture_run(&fixture, 0);
}

static void response_headers_pass_while_new_calls_are_refused(void **)
{
    struct call_exchanges established = start_call(10, true);
    fill_memory(H2_MEMORY_NEW_CALL);
    struct h2_exchange *refused = h2_test_app_send_request(&client.app, GRPC_REQUEST, true);
    mux_fixture_run(&fixture, 0);
    assert_error_response(refused, "(max_buffered)\n");
    send_large_response_headers(established);
    assert_large_response_headers_arrived(established);
    release_memory();
}

static void backend_is_not_read_until_its_headers_fit(void **)
{
    struct call_exchanges call = start_call(10, true);
    fill_memory(H2_MEMORY_RESPONSE_HEADERS);
    send_large_response_headers(call);
    mux_fixture_run(&fixture, 10000);
    assert_string_equal(h2_exchange_get_headers(call.at_client), "");
    release_memory();
    mux_fixture_run(&fixture, 50);
    assert_large_response_headers_arrived(call);
    assert_no_resets();
}

static void only_small_requests_are_kept_for_a_retry(void **)
{
    fill_memory(H2_MEMORY_BULK);
    struct call_exchanges small = start_call(100, false);
    h2_exchange_reset(small.at_backend, NGHTTP2_REFUSED_STREAM);
    mux_fixture_run(&fixture, 0);
    small.at_backend = get_last_backend_exchange();
    finish_call(small, 100);

    struct call_exchanges large = start_call(KIB(8), true);
    h2_exchange_reset(large.at_backend, NGHTTP2_REFUSED_STREAM);
    mux_fixture_run(&fixture, 0);
    assert_closed(large.at_client, NGHTTP2_REFUSED_STREAM);
    release_memory();
}

static void client_connections_are_refused_before_backend_connections(void **)
{
    assert_true(h2_session_can_admit(&fixture.http2, H2_ROLE_SERVER));
    fill_memory(H2_MEMORY_CLIENT_CONNECTION);
    assert_false(h2_session_can_admit(&fixture.http2, H2_ROLE_SERVER));
    assert_true(h2_session_can_admit(&fixture.http2, H2_ROLE_CLIENT));
    fill_memory(H2_MEMORY_BACKEND_CONNECTION);
    assert_false(h2_session_can_admit(&fixture.http2, H2_ROLE_CLIENT));
    release_memory();
}

static void blocked_client_is_not_read_while_memory_is_exhausted(void **)
{
    client.app.fake.write_capacity = 0;
    fill_memory(H2_MEMORY_ESTABLISHED);
    struct h2_exchange *at_client = h2_test_app_send_request(&client.app, GRPC_REQUEST, true);
    mux_fixture_run(&fixture, 0);
    assert_int_equal(backend.app.exchange_count, 0);
    release_memory();
    let_client_read(SIZE_MAX);
    send_response(get_last_backend_exchange(), 5);
    assert_response(at_client, 5);
}

#define TEN_FIELDS "a: 0\na: 1\na: 2\na: 3\na: 4\na: 5\na: 6\na: 7\na: 8\na: 9\n"
#define MANY_FIELDS TEN_FIELDS TEN_FIELDS TEN_FIELDS TEN_FIELDS

/* Large header lists, REFUSED_STREAM and trailers together reach every allocation of a call. */
static void run_call_to_completion_or_failure(void *)
{
    set_up(nullptr);
    struct h2_exchange *at_client = h2_test_app_send_request(
        &client.app, h2_pad_header_list(GRPC_REQUEST MANY_FIELDS, 3000), false);
    h2_exchange_send(at_client, 5000);
    h2_exchange_end(at_client, nullptr);
    mux_fixture_run(&fixture, 0);
    if (backend.app.exchange_count == 1)
        h2_exchange_reset(get_last_backend_exchange(), NGHTTP2_REFUSED_STREAM);
    mux_fixture_run(&fixture, 0);
    if (backend.app.exchange_count == 2 && !get_last_backend_exchange()->closed) {
        h2_exchange_respond(get_last_backend_exchange(),
                            h2_pad_header_list(GRPC_RESPONSE_HEADERS MANY_FIELDS, 3000), false);
        h2_exchange_send(get_last_backend_exchange(), 5000);
        h2_exchange_end(get_last_backend_exchange(), GRPC_OK MANY_FIELDS);
    }
    mux_fixture_run(&fixture, 0);

    assert_true(at_client->closed || client.session == nullptr);
    assert_int_equal(client.account->stats.resets[MUX_HEADERS_TOO_LARGE], 0);
    if (at_client->ended && strstr(h2_exchange_get_headers(at_client), GRPC_OK) != nullptr) {
        assert_int_equal(at_client->received, 5000);
        assert_int_equal(get_last_backend_exchange()->received, 5000);
    }
    tear_down(nullptr);
}

static void survives_each_allocation_failure(void **)
{
    assert_true(allocations_fail_each(run_call_to_completion_or_failure, nullptr) >= 20);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(stalled_requests_are_held_within_the_budget),
        TEST(stalled_calls_do_not_block_their_connection),
        TEST(undelivered_response_stays_charged_after_a_reset),
        TEST(calls_complete_with_exhausted_memory),
        TEST(small_window_grows_and_shrinks_with_available_memory),
        TEST(large_windows_return_on_demand),
        TEST(client_that_ignores_settings_gets_only_the_shared_credit),
        TEST(only_new_calls_with_large_headers_are_refused),
        TEST(response_headers_pass_while_new_calls_are_refused),
        TEST(backend_is_not_read_until_its_headers_fit),
        TEST(only_small_requests_are_kept_for_a_retry),
        TEST(client_connections_are_refused_before_backend_connections),
        TEST(blocked_client_is_not_read_while_memory_is_exhausted),
        cmocka_unit_test(survives_each_allocation_failure),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
