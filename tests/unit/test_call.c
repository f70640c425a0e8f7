/* Tests how HTTP/2 calls complete, are cancelled and fail. */
#include "support/call_fixture.h"

static void successful_call_forwards_headers_and_bodies(void **)
{
    struct call_exchanges call = start_call(MIB(1), true);
    assert_string_equal(h2_exchange_get_headers(call.at_backend), GRPC_REQUEST);
    assert_int_equal(call.at_backend->received, MIB(1));
    assert_true(call.at_backend->ended);
    send_response(call.at_backend, MIB(1));
    assert_response(call.at_client, MIB(1));
    assert_no_resets();
    assert_int_equal(client.account->stats.grpc_codes[0], 1);
    assert_int_equal(backend.account->stats.grpc_codes[0], 1);
}

/* nghttp2 reads one window in several chunks, which must not be mistaken for a slow reader. */
static void window_grows_while_the_reader_keeps_up(void **)
{
    struct call_exchanges call = start_call(KIB(512), true);
    size_t request_window_bytes = budget_get_used(&fixture.windows);
    start_response(call.at_backend, KIB(512));
    assert_true(request_window_bytes >= KIB(96));
    assert_true(budget_get_used(&fixture.windows) - request_window_bytes >= KIB(96));
    h2_exchange_end(call.at_backend, GRPC_OK);
    mux_fixture_run(&fixture, 0);
}

static void trailers_only_response_stays_one_header_list(void **)
{
    struct h2_exchange *at_client = h2_test_app_send_request(&client.app, GRPC_REQUEST, true);
    mux_fixture_run(&fixture, 0);
    assert_true(get_last_backend_exchange()->ended);
    h2_exchange_respond(get_last_backend_exchange(), GRPC_RESPONSE_HEADERS "grpc-status: 5\n",
                        true);
    mux_fixture_run(&fixture, 0);
    assert_string_equal(h2_exchange_get_headers(at_client),
                        GRPC_RESPONSE_HEADERS "grpc-status: 5\n");
    assert_error_response(at_client, "grpc-status: 5");
    assert_int_equal(client.account->stats.grpc_codes[5], 1);
    assert_no_resets();
}

static void cancel_reaches_the_backend_with_its_code(void **)
{
    struct call_exchanges call = start_call(10, false);
    h2_exchange_reset(call.at_client, NGHTTP2_INADEQUATE_SECURITY);
    mux_fixture_run(&fixture, 0);
    assert_closed(call.at_backend, NGHTTP2_INADEQUATE_SECURITY);
    assert_one_reset(&client.account->stats, MUX_LOCAL_RESET);
    assert_one_reset(&backend.account->stats, MUX_REMOTE_RESET);
    assert_int_equal(h2_session_get_load(backend.session).cancel_count, 1);
}

static void lost_client_cancels_its_calls(void **)
{
    struct call_exchanges call = start_call(10, true);
    disconnect_side(&client, 0);
    assert_closed(call.at_backend, NGHTTP2_CANCEL);
    assert_int_equal(client.close_reason, H2_CLOSE_LOST);
    assert_int_equal(client.app.fake.close_state, FAKE_ABORTED);
}

static void reset_follows_its_own_data_and_not_other_calls(void **)
{
    h2_test_app_send_setting(&client.app, NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, MIB(8));
    nghttp2_session_set_local_window_size(client.app.nghttp2, NGHTTP2_FLAG_NONE, 0, MIB(8));
    struct call_exchanges bulk[24];
    for (size_t i = 0; i < COUNT_OF(bulk); i++) {
        bulk[i] = start_call(0, true);
        start_response(bulk[i].at_backend, 0);
    }
    struct call_exchanges call = start_call(0, true);

    client.app.fake.write_capacity = 0;
    for (size_t i = 0; i < COUNT_OF(bulk); i++) {
        h2_exchange_send(bulk[i].at_backend, KIB(100));
        h2_exchange_end(bulk[i].at_backend, GRPC_OK);
    }
    mux_fixture_run(&fixture, 0);
    start_response(call.at_backend, 1000);
    h2_exchange_reset(call.at_backend, NGHTTP2_INTERNAL_ERROR);
    mux_fixture_run(&fixture, 0);

    /* From here on, the session sends only what it has already queued. */
    fixture.stalled = true;
    for (int step = 0; step < 1000 && !call.at_client->closed; step++)
        let_client_read(KIB(16));
    assert_int_equal(call.at_client->received, 1000);
    assert_closed(call.at_client, NGHTTP2_INTERNAL_ERROR);
    uint64_t sent_before_reset = client.account->stats.bytes_out;
    let_client_read(SIZE_MAX);
    assert_true(client.account->stats.bytes_out > sent_before_reset);

    fixture.stalled = false;
    mux_fixture_run(&fixture, 0);
    for (size_t i = 0; i < COUNT_OF(bulk); i++)
        assert_response(bulk[i].at_client, KIB(100));
}

static void reset_does_not_wait_for_data_that_has_no_window(void **)
{
    client.app.withholds_window = true;
    struct call_exchanges call = start_call(0, true);
    start_response(call.at_backend, MIB(1));
    h2_exchange_reset(call.at_backend, NGHTTP2_CANCEL);
    mux_fixture_run(&fixture, 250);
    assert_int_equal(call.at_client->received, NGHTTP2_INITIAL_WINDOW_SIZE);
    assert_closed(call.at_client, NGHTTP2_CANCEL);
}

static void backend_lost_mid_response_sends_error_trailers(void **)
{
    struct call_exchanges call = start_call(10, true);
    fixture.stalled = true;
    start_response(call.at_backend, 1000);
    disconnect_side(&backend, ECONNRESET);
    fixture.stalled = false;
    mux_fixture_run(&fixture, 0);
    assert_int_equal(call.at_client->received, 1000);
    assert_error_response(call.at_client, GRPC_RESPONSE_HEADERS "grpc-status: 14\n");
    assert_one_reset(&client.account->stats, MUX_BACKEND_DOWN);
    assert_one_reset(&backend.account->stats, MUX_BACKEND_DOWN);
}

static void complete_response_survives_backend_disconnect(void **)
{
    struct call_exchanges call = start_call(10, true);
    fixture.stalled = true;
    send_response(call.at_backend, KIB(100));
    disconnect_side(&backend, ECONNRESET);
    fixture.stalled = false;
    mux_fixture_run(&fixture, 0);
    assert_response(call.at_client, KIB(100));
    assert_no_resets();
}

static void refused_request_is_retried_with_its_body(void **)
{
    struct call_exchanges call = start_call(KIB(100), true);
    h2_exchange_reset(call.at_backend, NGHTTP2_REFUSED_STREAM);
    mux_fixture_run(&fixture, 0);
    struct h2_exchange *retried = get_last_backend_exchange();
    assert_ptr_not_equal(retried, call.at_backend);
    assert_string_equal(h2_exchange_get_headers(retried), GRPC_REQUEST);
    assert_int_equal(retried->received, KIB(100));
    assert_true(retried->ended);
    send_response(retried, 5);
    assert_response(call.at_client, 5);
    assert_no_resets();
}

static void refused_request_above_the_retry_limit_is_not_retried(void **)
{
    struct call_exchanges call = start_call(KIB(300), true);
    h2_exchange_reset(call.at_backend, NGHTTP2_REFUSED_STREAM);
    mux_fixture_run(&fixture, 0);
    assert_int_equal(backend.app.exchange_count, 1);
    assert_closed(call.at_client, NGHTTP2_REFUSED_STREAM);
}

static void reset_after_complete_response_stops_the_request_body(void **)
{
    struct call_exchanges call = start_call(10, false);
    send_response(call.at_backend, 1000);
    assert_true(call.at_client->ended);
    assert_false(call.at_client->closed);
    h2_exchange_reset(call.at_backend, NGHTTP2_NO_ERROR);
    mux_fixture_run(&fixture, 0);
    assert_response(call.at_client, 1000);
    assert_no_resets();
}

static void request_body_stops_only_after_the_response_is_sent(void **)
{
    client.app.withholds_window = true;
    struct call_exchanges call = start_call(10, false);
    send_response(call.at_backend, NGHTTP2_INITIAL_WINDOW_SIZE + 100);
    h2_exchange_reset(call.at_backend, NGHTTP2_NO_ERROR);
    mux_fixture_run(&fixture, 0);
    assert_false(call.at_client->closed);
    nghttp2_submit_window_update(client.app.nghttp2, NGHTTP2_FLAG_NONE, call.at_client->id, 1000);
    mux_fixture_run(&fixture, 0);
    assert_response(call.at_client, NGHTTP2_INITIAL_WINDOW_SIZE + 100);
}

static void request_body_continues_after_a_complete_response(void **)
{
    struct call_exchanges call = start_call(10, false);
    send_response(call.at_backend, 5);
    h2_exchange_send(call.at_client, KIB(100));
    h2_exchange_end(call.at_client, nullptr);
    mux_fixture_run(&fixture, 0);
    assert_int_equal(call.at_backend->received, 10 + KIB(100));
    assert_true(call.at_backend->ended);
    assert_no_resets();
}

static struct call_exchanges start_call_with_unread_request(void)
{
    backend.app.withholds_window = true;
    struct call_exchanges call = start_call(NGHTTP2_INITIAL_WINDOW_SIZE + 100, true);
    send_response(call.at_backend, 5);
    assert_response(call.at_client, 5);
    mux_fixture_run(&fixture, 60000);
    assert_false(call.at_backend->closed);
    return call;
}

static void unread_request_body_waits_after_the_response(void **)
{
    struct call_exchanges call = start_call_with_unread_request();
    nghttp2_submit_window_update(backend.app.nghttp2, NGHTTP2_FLAG_NONE, call.at_backend->id, 100);
    mux_fixture_run(&fixture, 0);
    assert_int_equal(call.at_backend->received, NGHTTP2_INITIAL_WINDOW_SIZE + 100);
    assert_closed(call.at_backend, NGHTTP2_NO_ERROR);
    assert_no_resets();
}

static void unread_request_body_is_released_by_a_reset(void **)
{
    h2_exchange_reset(start_call_with_unread_request().at_backend, NGHTTP2_NO_ERROR);
    mux_fixture_run(&fixture, 0);
    assert_int_equal(budget_get_used(&fixture.streams), 0);
    assert_no_resets();
}

static void unread_request_body_outlives_its_link_until_the_backend_closes(void **)
{
    start_call_with_unread_request();
    mux_fixture_drop_link(&fixture);
    mux_fixture_run(&fixture, 0);
    assert_int_equal(budget_get_used(&fixture.streams), 1);
    disconnect_side(&backend, 0);
    assert_int_equal(budget_get_used(&fixture.streams), 0);
}

static void lost_link_sends_an_error_and_cancels_at_the_backend(void **)
{
    struct call_exchanges waiting = start_call(10, false);
    struct call_exchanges started = start_call(10, true);
    start_response(started.at_backend, 100);
    mux_fixture_drop_link(&fixture);
    mux_fixture_run(&fixture, 0);
    assert_error_response(waiting.at_client, GRPC_RESPONSE_HEADERS "grpc-status: 14\n");
    assert_error_response(started.at_client,
                          "grpc-message: sidelane route test: the link was cut\n");
    assert_closed(waiting.at_backend, NGHTTP2_CANCEL);
    assert_closed(started.at_backend, NGHTTP2_CANCEL);
    assert_int_equal(client.account->stats.resets[MUX_LINK_LOST], 2);
}

static void oversized_request_trailers_fail_only_their_call(void **)
{
    struct call_exchanges call = start_call(10, false);
    h2_exchange_end(call.at_client, h2_pad_header_list("", MUX_FIXTURE_HEADER_LIMIT));
    mux_fixture_run(&fixture, 0);
    assert_error_response(call.at_client, "grpc-status: 8\n");
    assert_closed(call.at_backend, NGHTTP2_CANCEL);

    call = start_call(10, true);
    send_response(call.at_backend, 5);
    assert_response(call.at_client, 5);
}

static void grpc_request_trailers_become_end_stream(void **)
{
    struct call_exchanges call = start_call(10, false);
    h2_exchange_end(call.at_client, "sum: 4\n");
    mux_fixture_run(&fixture, 0);
    assert_string_equal(h2_exchange_get_headers(call.at_backend), GRPC_REQUEST);
    assert_int_equal(call.at_backend->end_frame_type, NGHTTP2_DATA);
    send_response(call.at_backend, 5);
    assert_response(call.at_client, 5);
}

static void trailers_above_the_backend_limit_are_not_sent(void **)
{
    static const char post[] = ":method: POST\n:scheme: http\n:authority: a\n:path: /\n";
    h2_test_app_send_setting(&backend.app, NGHTTP2_SETTINGS_MAX_HEADER_LIST_SIZE, 1000);
    struct h2_exchange *at_client = h2_test_app_send_request(&client.app, post, false);
    h2_exchange_end(at_client, h2_pad_header_list("", 1000));
    mux_fixture_run(&fixture, 0);
    assert_string_equal(h2_exchange_get_headers(get_last_backend_exchange()), post);
    assert_closed(get_last_backend_exchange(), NGHTTP2_INTERNAL_ERROR);
    assert_true(at_client->closed);
}

static void resets_by_either_side_count_once_against_the_connection(void **)
{
    h2_exchange_reset(start_call(10, false).at_client, NGHTTP2_CANCEL);
    h2_exchange_reset(start_call(10, false).at_backend, NGHTTP2_PROTOCOL_ERROR);
    send_response(start_call(10, true).at_backend, 5);
    assert_int_equal(h2_session_get_load(backend.session).cancel_count, 2);
}

static void oversized_response_sends_an_error(void **)
{
    struct call_exchanges call = start_call(10, true);
    h2_exchange_respond(call.at_backend,
                        h2_pad_header_list(GRPC_RESPONSE_HEADERS, MUX_FIXTURE_HEADER_LIMIT), false);
    mux_fixture_run(&fixture, 0);
    assert_error_response(call.at_client, "grpc-status: 8\n");
    assert_closed(call.at_backend, NGHTTP2_CANCEL);
    assert_one_reset(&backend.account->stats, MUX_HEADERS_TOO_LARGE);
}

/* Acts as a peer whose response has a valid :status followed by a truncated field. */
static void fill_malformed_headers(struct mux_stream *, struct mux_payload_request *request)
{
    struct buffer header_list = {};
    h2_headers_append_text(&header_list, ":status", "200");
    h2_headers_append_text(&header_list, "name", "value");
    request->len = header_list.len - 1;
    memcpy(request->buffer, header_list.data, request->len);
    request->is_headers = request->block_end = true;
    buffer_free(&header_list);
}

static void ignore_headers(struct mux_stream *, const uint8_t *, size_t, bool, bool)
{
}

static bool open_malformed(const struct mux_open_params *, struct mux_reset *)
{
    static const struct mux_stream_events events = {.on_payload_request = fill_malformed_headers,
                                                    .on_headers = ignore_headers,
                                                    .on_reset = mux_stream_close};
    static struct mux_stream stream;
    mux_stream_init(&stream, &events);
    mux_stream_attach(&stream, fixture.responder);
    mux_stream_schedule(&stream);
    return true;
}

static void malformed_response_from_the_peer_sends_an_error(void **)
{
    open_handler = open_malformed;
    struct h2_exchange *at_client = h2_test_app_send_request(&client.app, GRPC_REQUEST, true);
    mux_fixture_run(&fixture, 0);
    assert_error_response(at_client, GRPC_RESPONSE_HEADERS "grpc-status: 13\n");
    assert_one_reset(&client.account->stats, MUX_PROTOCOL_ERROR);
}

static void end_stream_on_empty_data_is_forwarded_as_empty_data(void **)
{
    struct call_exchanges call = start_call(0, true);
    assert_int_equal(call.at_backend->end_frame_type, NGHTTP2_DATA);
    h2_exchange_respond(call.at_backend, GRPC_RESPONSE_HEADERS, false);
    h2_exchange_end(call.at_backend, nullptr);
    mux_fixture_run(&fixture, 0);
    assert_true(call.at_client->closed);
    assert_int_equal(call.at_client->end_frame_type, NGHTTP2_DATA);
}

static void malformed_headers_only_response_sends_an_error(void **)
{
    struct call_exchanges call = start_call(10, true);
    h2_exchange_respond(call.at_backend, ":status: 200\nconnection: close\n", true);
    mux_fixture_run(&fixture, 0);
    assert_error_response(call.at_client, "grpc-status: 13\n");
}

static void error_response_includes_the_goaway_reason(void **)
{
    static const char debug_data[] = "weak_cipher";
    struct call_exchanges call = start_call(10, true);
    nghttp2_submit_goaway(backend.app.nghttp2, NGHTTP2_FLAG_NONE, call.at_backend->id,
                          NGHTTP2_INADEQUATE_SECURITY, (const uint8_t *)debug_data,
                          strlen(debug_data));
    mux_fixture_run(&fixture, 0);
    disconnect_side(&backend, 0);
    assert_error_response(call.at_client,
                          "the backend sent GOAWAY: INADEQUATE_SECURITY, weak_cipher\n");
}

static void error_response_includes_the_socket_error(void **)
{
    struct call_exchanges call = start_call(10, true);
    disconnect_side(&backend, ECONNRESET);
    assert_error_response(call.at_client, "the connection to the backend ended: Connection reset");
}

static struct call_exchanges start_call_from_go(void)
{
    struct h2_exchange *at_client =
        h2_test_app_send_request(&client.app, GRPC_REQUEST "user-agent: app grpc-go/1.33\n", false);
    mux_fixture_run(&fixture, 0);
    return (struct call_exchanges){.at_client = at_client,
                                   .at_backend = get_last_backend_exchange()};
}

static void go_client_connection_closes_on_mid_message_failure(void **)
{
    struct call_exchanges call = start_call_from_go();
    start_response(call.at_backend, 1000);
    disconnect_side(&backend, ECONNRESET);
    assert_int_equal(call.at_client->received, 1000);
    assert_false(call.at_client->ended);
    assert_int_equal(client.app.goaway_count, 2);
    assert_true(client.app.fake.write_shut_down);
    disconnect_side(&client, 0);
    assert_one_reset(&client.account->stats, MUX_BACKEND_DOWN);
}

static void go_client_keeps_its_connection_for_its_other_calls(void **)
{
    struct call_exchanges other = start_call_from_go();
    struct call_exchanges call = start_call_from_go();
    start_response(call.at_backend, 1000);
    h2_exchange_end(call.at_backend, h2_pad_header_list("", MUX_FIXTURE_HEADER_LIMIT));
    mux_fixture_run(&fixture, 1999);
    assert_false(call.at_client->ended);
    mux_fixture_run(&fixture, 1);
    assert_error_response(call.at_client, "grpc-status: 8\n");
    h2_exchange_end(other.at_client, nullptr);
    send_response(other.at_backend, 5);
    assert_response(other.at_client, 5);
}

static void failed_call_waits_two_seconds_for_window(void **)
{
    client.app.withholds_window = true;
    struct call_exchanges call = start_call(0, true);
    start_response(call.at_backend, MIB(1));
    mux_fixture_drop_link(&fixture);
    mux_fixture_run(&fixture, 1000);
    nghttp2_submit_window_update(client.app.nghttp2, NGHTTP2_FLAG_NONE, call.at_client->id, 10);
    mux_fixture_run(&fixture, 2999);
    assert_false(call.at_client->ended);
    mux_fixture_run(&fixture, 1);
    assert_int_equal(call.at_client->received, NGHTTP2_INITIAL_WINDOW_SIZE + 10);
    assert_error_response(call.at_client, "grpc-status: 14\n");
}

static void open_client_windows(void)
{
    h2_test_app_send_setting(&client.app, NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, MIB(8));
    nghttp2_session_set_local_window_size(client.app.nghttp2, NGHTTP2_FLAG_NONE, 0, MIB(8));
}

/* Fills the session's output, so that further data stays in the queue of its call. */
static struct call_exchanges start_queued_response(void)
{
    fixture.http2.ping_interval_ms = 3600000;
    open_client_windows();
    struct call_exchanges call = start_call(0, false);
    client.app.fake.write_capacity = 0;
    start_response(call.at_backend, 0);
    while (client.account->stats.bytes_out == call.at_backend->sent) {
        h2_exchange_send(call.at_backend, KIB(4));
        mux_fixture_run(&fixture, 0);
    }
    return call;
}

static void failed_call_keeps_its_response_for_a_paused_client(void **)
{
    struct call_exchanges call = start_queued_response();
    disconnect_side(&backend, ECONNRESET);
    mux_fixture_run(&fixture, 60000);
    let_client_read(SIZE_MAX);
    assert_int_equal(call.at_client->received, call.at_backend->sent);
    assert_error_response(call.at_client, "grpc-status: 14\n");
}

static void reset_call_keeps_its_response_for_a_paused_client(void **)
{
    struct call_exchanges call = start_queued_response();
    h2_exchange_reset(call.at_backend, NGHTTP2_CANCEL);
    mux_fixture_run(&fixture, 60000);
    let_client_read(SIZE_MAX);
    assert_int_equal(call.at_client->received, call.at_backend->sent);
    assert_closed(call.at_client, NGHTTP2_CANCEL);
}

static void failed_call_is_freed_with_its_paused_client(void **)
{
    start_queued_response();
    backend.app.fake.write_capacity = 0;
    mux_fixture_drop_link(&fixture);
    mux_fixture_run(&fixture, 60000);
    assert_int_equal(budget_get_used(&fixture.streams), 1);
    disconnect_side(&client, 0);
    assert_int_equal(budget_get_used(&fixture.streams), 0);
}

static void reset_follows_data_beyond_the_window_of_a_stalled_link(void **)
{
    open_client_windows();
    struct call_exchanges call = start_call(0, true);
    fixture.stalled = true;
    start_response(call.at_backend, KIB(100));
    h2_exchange_reset(call.at_backend, NGHTTP2_CANCEL);
    mux_fixture_run(&fixture, 10000);
    fixture.stalled = false;
    mux_fixture_run(&fixture, 0);
    assert_int_equal(call.at_client->received, KIB(100));
    assert_closed(call.at_client, NGHTTP2_CANCEL);
}

static void failed_call_without_data_is_freed_while_both_connections_are_blocked(void **)
{
    struct call_exchanges call = start_call(0, false);
    client.app.fake.write_capacity = backend.app.fake.write_capacity = 0;
    h2_exchange_send(call.at_client, KIB(60));
    start_response(call.at_backend, 0);
    mux_fixture_drop_link(&fixture);
    mux_fixture_run(&fixture, 1999);
    assert_int_equal(budget_get_used(&fixture.streams), 2);
    mux_fixture_run(&fixture, 1);
    assert_int_equal(budget_get_used(&fixture.streams), 0);
    let_client_read(SIZE_MAX);
    assert_error_response(call.at_client, "grpc-status: 14\n");
}

static void complete_response_waits_for_a_slow_client(void **)
{
    client.app.withholds_window = true;
    struct call_exchanges call = start_call(10, false);
    send_response(call.at_backend, NGHTTP2_INITIAL_WINDOW_SIZE + 100);
    h2_exchange_reset(call.at_backend, NGHTTP2_NO_ERROR);
    mux_fixture_run(&fixture, 5000);
    nghttp2_submit_window_update(client.app.nghttp2, NGHTTP2_FLAG_NONE, call.at_client->id, 1000);
    mux_fixture_run(&fixture, 0);
    assert_response(call.at_client, NGHTTP2_INITIAL_WINDOW_SIZE + 100);
}

static void early_response_does_not_block_a_client_that_writes_before_reading(void **)
{
    client.app.withholds_window = backend.app.withholds_window = true;
    /* The first response is queued only at the route, the second also at the service. */
    static const size_t response_sizes[] = {KIB(70), KIB(120)};
    for (size_t i = 0; i < COUNT_OF(response_sizes); i++) {
        h2_test_app_send_setting(&client.app, NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE,
                                 i == 0 ? KIB(64) : 100);
        struct call_exchanges call = start_call(MIB(1), false);
        send_response(call.at_backend, response_sizes[i]);
        assert_true(call.at_client->unsent > 0 && call.at_backend->unsent == 0);
        h2_exchange_reset(call.at_backend, NGHTTP2_NO_ERROR);
        mux_fixture_run(&fixture, 0);
        assert_int_equal(call.at_client->unsent, 0);
        nghttp2_submit_window_update(client.app.nghttp2, NGHTTP2_FLAG_NONE, call.at_client->id,
                                     MIB(1));
        mux_fixture_run(&fixture, 0);
        assert_response(call.at_client, response_sizes[i]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(successful_call_forwards_headers_and_bodies),
        TEST(window_grows_while_the_reader_keeps_up),
        TEST(trailers_only_response_stays_one_header_list),
        TEST(cancel_reaches_the_backend_with_its_code),
        TEST(lost_client_cancels_its_calls),
        TEST(reset_follows_its_own_data_and_not_other_calls),
        TEST(reset_does_not_wait_for_data_that_has_no_window),
        TEST(backend_lost_mid_response_sends_error_trailers),
        TEST(complete_response_survives_backend_disconnect),
        TEST(refused_request_is_retried_with_its_body),
        TEST(refused_request_above_the_retry_limit_is_not_retried),
        TEST(reset_after_complete_response_stops_the_request_body),
        TEST(request_body_stops_only_after_the_response_is_sent),
        TEST(request_body_continues_after_a_complete_response),
        TEST(unread_request_body_waits_after_the_response),
        TEST(unread_request_body_is_released_by_a_reset),
        TEST(unread_request_body_outlives_its_link_until_the_backend_closes),
        TEST(lost_link_sends_an_error_and_cancels_at_the_backend),
        TEST(oversized_request_trailers_fail_only_their_call),
        TEST(grpc_request_trailers_become_end_stream),
        TEST(trailers_above_the_backend_limit_are_not_sent),
        TEST(resets_by_either_side_count_once_against_the_connection),
        TEST(oversized_response_sends_an_error),
        TEST(malformed_response_from_the_peer_sends_an_error),
        TEST(end_stream_on_empty_data_is_forwarded_as_empty_data),
        TEST(malformed_headers_only_response_sends_an_error),
        TEST(error_response_includes_the_goaway_reason),
        TEST(error_response_includes_the_socket_error),
        TEST(go_client_connection_closes_on_mid_message_failure),
        TEST(go_client_keeps_its_connection_for_its_other_calls),
        TEST(failed_call_waits_two_seconds_for_window),
        TEST(failed_call_keeps_its_response_for_a_paused_client),
        TEST(reset_call_keeps_its_response_for_a_paused_client),
        TEST(failed_call_is_freed_with_its_paused_client),
        TEST(reset_follows_data_beyond_the_window_of_a_stalled_link),
        TEST(failed_call_without_data_is_freed_while_both_connections_are_blocked),
        TEST(complete_response_waits_for_a_slow_client),
        TEST(early_response_does_not_block_a_client_that_writes_before_reading),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
