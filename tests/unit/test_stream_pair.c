/* Two streams joined with no mux: ordering, flow control, resets and retries. */
#include "mux/stream_pair.h"
#include "support/check.h"

constexpr size_t MAX_WINDOW = MIB(1);

/* Sends `pending_bytes` of a pattern, and checks the pattern in what it receives. */
struct pair_stream {
    struct mux_stream stream;
    size_t pending_bytes, sent_bytes, received_bytes;
    bool sends_fin, closes_after_sending, stops_reading, received_fin, was_reset;
    struct mux_reset reset;
};

static struct pair_fixture {
    struct stream_pair_set *set;
    struct budget window_budget;
    struct pair_stream client, server;
    struct mux_retry retry;
    bool needs_flush, was_accepted;
    size_t refusal_count;
} fixture;

static void on_payload_request(struct mux_stream *stream, struct mux_payload_request *request)
{
    struct pair_stream *sender = container_of(stream, struct pair_stream, stream);
    request->len = min(sender->pending_bytes, request->data_capacity);
    for (size_t i = 0; i < request->len; i++)
        request->buffer[i] = (uint8_t)(sender->sent_bytes++ % 251);
    sender->pending_bytes -= request->len;
    request->has_more = sender->pending_bytes > 0;
    request->fin = sender->sends_fin && !request->has_more;
    if (sender->closes_after_sending)
        mux_stream_close(stream, &(struct mux_reset){.code = 8, .refused = true});
}

static void on_data(struct mux_stream *stream, const uint8_t *data, size_t len, bool fin)
{
    struct pair_stream *receiver = container_of(stream, struct pair_stream, stream);
    assert_false(receiver->was_reset);
    for (size_t i = 0; i < len; i++)
        assert_true(data[i] == receiver->received_bytes++ % 251);
    receiver->received_fin = fin;
    if (!receiver->stops_reading)
        mux_stream_mark_consumed(stream, len);
}

static void on_reset(struct mux_stream *stream, const struct mux_reset *reset)
{
    struct pair_stream *receiver = container_of(stream, struct pair_stream, stream);
    receiver->was_reset = true;
    receiver->reset = *reset;
}

static const struct mux_stream_events events = {
    .on_payload_request = on_payload_request, .on_data = on_data, .on_reset = on_reset};

static bool on_open(void *, struct mux_open_params *open, struct mux_reset *)
{
    fixture.server = (struct pair_stream){};
    mux_stream_init(&fixture.server.stream, &events);
    mux_stream_attach_incoming(&fixture.server.stream, nullptr, open);
    return true;
}

static void on_wake(void *)
{
    fixture.needs_flush = true;
}

static void on_refused(struct mux_retry *, const struct mux_reset *)
{
    fixture.refusal_count++;
}

static void on_done(struct mux_retry *, bool accepted)
{
    fixture.was_accepted = accepted;
}

static void flush_until_idle(void)
{
    for (size_t i = 0; fixture.needs_flush; i++) {
        assert_true(i < 1000);
        fixture.needs_flush = false;
        stream_pair_set_flush(fixture.set);
    }
}

static void open_client(void)
{
    assert_true(stream_pair_open(fixture.set, &fixture.client.stream, &(struct mux_open_params){},
                                 nullptr));
    flush_until_idle();
}

static void send_bytes(struct pair_stream *sender, size_t len)
{
    sender->pending_bytes += len;
    mux_stream_schedule(&sender->stream);
    flush_until_idle();
}

static int set_up(void **)
{
    fixture = (struct pair_fixture){.window_budget.limit = MIB(64),
                                    .retry = {.on_refused = on_refused, .on_done = on_done}};
    fixture.set = stream_pair_set_new(
        &(struct stream_pair_settings){.on_wake = on_wake,
                                       .on_open = on_open,
                                       .max_window = MAX_WINDOW,
                                       .window_budget = &fixture.window_budget});
    mux_stream_init(&fixture.client.stream, &events);
    fixture.client.stream.retry = &fixture.retry;
    open_client();
    return 0;
}

static int tear_down(void **)
{
    stream_pair_set_free(fixture.set, "stopping");
    mux_stream_close(&fixture.client.stream, nullptr);
    mux_stream_close(&fixture.server.stream, nullptr);
    assert_int_equal(budget_get_used(&fixture.window_budget), 0);
    return 0;
}

static void both_directions_deliver_in_order_and_close_without_a_reset(void **)
{
    fixture.client.sends_fin = fixture.server.sends_fin = true;
    send_bytes(&fixture.server, MIB(1));
    send_bytes(&fixture.client, MIB(1));
    assert_true(fixture.was_accepted);
    assert_int_equal(fixture.client.received_bytes, MIB(1));
    assert_int_equal(fixture.server.received_bytes, MIB(1));
    assert_true(fixture.client.received_fin && fixture.server.received_fin);
    mux_stream_close(&fixture.client.stream, nullptr);
    flush_until_idle();
    assert_false(fixture.server.was_reset);
}

static void stalled_reader_blocks_the_sender_at_the_window(void **)
{
    mux_stream_accept(&fixture.server.stream);
    fixture.server.stops_reading = true;
    send_bytes(&fixture.client, MIB(1));
    assert_int_equal(fixture.server.received_bytes, MUX_INITIAL_WINDOW);
    assert_int_equal(mux_stream_get_block_reason(&fixture.client.stream), MUX_BLOCK_WINDOW);

    fixture.server.stops_reading = false;
    mux_stream_mark_consumed(&fixture.server.stream, MUX_INITIAL_WINDOW);
    flush_until_idle();
    assert_int_equal(fixture.server.received_bytes, MIB(1));
}

static void idle_window_is_released_and_grows_again(void **)
{
    for (size_t round = 1; round <= 2; round++) {
        send_bytes(&fixture.server, MIB(1));
        assert_int_equal(fixture.client.received_bytes, round * MIB(1));
        assert_in_range(budget_get_used(&fixture.window_budget), 1, MAX_WINDOW);
        stream_pair_set_shrink_idle_windows(fixture.set);
        stream_pair_set_shrink_idle_windows(fixture.set);
        assert_int_equal(budget_get_used(&fixture.window_budget), 0);
    }
}

static void refused_stream_resends_its_data_when_reopened(void **)
{
    send_bytes(&fixture.client, KIB(100));
    mux_stream_close(&fixture.server.stream,
                     &(struct mux_reset){MUX_BACKEND_DOWN, .refused = true});
    flush_until_idle();
    assert_int_equal(fixture.refusal_count, 1);
    assert_false(fixture.client.was_reset);

    open_client();
    assert_int_equal(fixture.server.received_bytes, MUX_MIN_WINDOW);
    mux_stream_accept(&fixture.server.stream);
    flush_until_idle();
    assert_true(fixture.was_accepted);
    assert_int_equal(fixture.server.received_bytes, KIB(100));
}

static void reset_follows_the_last_payload_which_implies_accept(void **)
{
    fixture.server.closes_after_sending = true;
    send_bytes(&fixture.server, 10);
    assert_int_equal(fixture.client.received_bytes, 10);
    assert_true(fixture.was_accepted && fixture.client.was_reset);
    assert_int_equal(fixture.client.reset.reason, MUX_REMOTE_RESET);
    assert_int_equal(fixture.client.reset.code, 8);
    assert_false(fixture.client.reset.refused);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(both_directions_deliver_in_order_and_close_without_a_reset),
        TEST(stalled_reader_blocks_the_sender_at_the_window),
        TEST(idle_window_is_released_and_grows_again),
        TEST(refused_stream_resends_its_data_when_reopened),
        TEST(reset_follows_the_last_payload_which_implies_accept),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
