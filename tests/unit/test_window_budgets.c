/* Two muxes with the default budgets of a process each: no credit is granted without memory, and no
 * accepted stream is reset when that runs out. */
#include "mux/mux.h"
#include "support/check.h"

#include <string.h>

constexpr size_t MAX_STREAMS = 16384;
constexpr size_t MAX_BUFFERED = MIB(64);
constexpr size_t UPLOAD_BYTES = KIB(40);
constexpr size_t RAISE_BYTES = MUX_INITIAL_WINDOW - MUX_MIN_WINDOW;

enum side {
    INITIATOR,
    RESPONDER,
    SIDE_COUNT
};

/* The content of the payload is irrelevant here; the simulator verifies it. */
struct test_stream {
    struct mux_stream stream;
    struct mux_retry retry;
    size_t pending_bytes, received_bytes, buffered_bytes;
};

static struct {
    struct mux *muxes[SIDE_COUNT];
    struct budget reserves[SIDE_COUNT], budgets[SIDE_COUNT];
    struct test_stream streams[SIDE_COUNT][MAX_STREAMS];
    size_t stream_count, retry_count, overload_count;
    bool is_reading, is_accepting;
} fixture;

static struct test_stream *test_stream_from_mux_stream(struct mux_stream *stream)
{
    return container_of(stream, struct test_stream, stream);
}

static void on_payload_request(struct mux_stream *stream, struct mux_payload_request *request)
{
    struct test_stream *sender = test_stream_from_mux_stream(stream);
    request->len = min(sender->pending_bytes, request->data_capacity);
    sender->pending_bytes -= request->len;
    request->has_more = sender->pending_bytes > 0;
}

static void on_data(struct mux_stream *stream, const uint8_t *, size_t len, bool)
{
    struct test_stream *receiver = test_stream_from_mux_stream(stream);
    receiver->received_bytes += len;
    if (fixture.is_reading)
        mux_stream_mark_consumed(stream, len);
    else
        receiver->buffered_bytes += len;
}

static void on_reset(struct mux_stream *stream, const struct mux_reset *reset)
{
    assert_false(stream->accepted);
    assert_int_equal(reset->reason, MUX_OVERLOADED);
    fixture.overload_count++;
}

static const struct mux_stream_events stream_events = {
    .on_payload_request = on_payload_request, .on_data = on_data, .on_reset = on_reset};

static void on_refused(struct mux_retry *retry, const struct mux_reset *reset)
{
    struct mux_stream *stream = &container_of(retry, struct test_stream, retry)->stream;
    fixture.retry_count += reset->needs_small_window;
    if (reset->needs_small_window || reset->reason == MUX_BACKEND_DOWN)
        assert_true(mux_stream_open(stream, fixture.muxes[INITIATOR], &(struct mux_open_params){}));
    else
        mux_stream_fail(stream, reset);
}

static void ignore_done(struct mux_retry *, bool)
{
}

static void ignore_event(void *)
{
}

static bool on_open(void *, const struct mux_open_params *open, struct mux_reset *)
{
    struct mux_stream *stream = &fixture.streams[RESPONDER][open->global_id].stream;
    mux_stream_attach(stream, fixture.muxes[RESPONDER]);
    if (fixture.is_accepting)
        mux_stream_accept(stream);
    return true;
}

static void start_fixture(bool has_small_windows)
{
    static const struct mux_events events = {
        .on_wake = ignore_event, .on_open = on_open, .on_drain = ignore_event};
    static uint8_t replay[SIDE_COUNT][MIB(1)];
    memset(&fixture, 0, sizeof fixture);
    fixture.is_accepting = true;
    for (enum side side = INITIATOR; side < SIDE_COUNT; side++) {
        fixture.reserves[side].limit = mux_window_get_reserve_size(MAX_STREAMS);
        fixture.budgets[side].limit = MAX_BUFFERED;
        for (size_t i = 0; i < MAX_STREAMS; i++)
            mux_stream_init(&fixture.streams[side][i].stream, &stream_events);
        fixture.muxes[side] = mux_new(&(struct mux_settings){
            .events = &events,
            .is_initiator = side == INITIATOR,
            .replay_memory = replay[side],
            .replay_capacity = sizeof replay[side],
            .max_window = MIB(2),
            .window_reserve = &fixture.reserves[side],
            .window_budget = &fixture.budgets[side],
            .features = has_small_windows ? MUX_FEATURE_SMALL_WINDOWS : 0,
        });
    }
}

static int tear_down(void **)
{
    for (enum side side = INITIATOR; side < SIDE_COUNT; side++) {
        for (size_t i = 0; i < fixture.stream_count; i++)
            mux_stream_close(&fixture.streams[side][i].stream, nullptr);
        mux_free(fixture.muxes[side], "the test has ended");
        assert_int_equal(budget_get_used(&fixture.reserves[side]), 0);
        assert_int_equal(budget_get_used(&fixture.budgets[side]), 0);
    }
    return 0;
}

/* Returns whether any byte was transferred. */
static bool send_unsent_bytes(enum side side)
{
    struct mux *from = fixture.muxes[side];
    struct mux *to = fixture.muxes[side == INITIATOR ? RESPONDER : INITIATOR];
    struct error err;
    uint64_t offset = 0;
    const uint8_t *data = nullptr;
    size_t len = mux_peek_unsent(from, &offset, &data);
    mux_mark_sent(from, len);
    assert_true(len == 0 || mux_receive(to, offset, data, len, &err));
    assert_true(mux_process_backlog(to, &err));
    assert_true(mux_handle_ack(from, mux_get_state(to)->received, &err));
    mux_release_replay_log(from, UINT64_MAX);
    return len > 0;
}

/* Returns false if `side` had nothing to do. */
static bool transfer_batch(enum side side)
{
    struct error err;
    enum mux_write_result result = mux_write_frames(fixture.muxes[side], &err);
    assert_int_not_equal(result, MUX_WRITE_FAILED);
    return send_unsent_bytes(side) || result == MUX_WRITE_MORE;
}

static void run_until_idle(void)
{
    while (transfer_batch(INITIATOR) || transfer_batch(RESPONDER))
        continue;
}

static void send_bytes(enum side side, size_t index, size_t len)
{
    fixture.streams[side][index].pending_bytes += len;
    mux_stream_schedule(&fixture.streams[side][index].stream);
}

static bool open_stream(enum mux_protocol protocol, size_t upload_bytes)
{
    struct test_stream *client = &fixture.streams[INITIATOR][fixture.stream_count];
    client->retry = (struct mux_retry){.on_refused = on_refused, .on_done = ignore_done};
    client->stream.retry = &client->retry;
    client->stream.global_id = fixture.stream_count;
    if (!mux_stream_open(&client->stream, fixture.muxes[INITIATOR],
                         &(struct mux_open_params){.protocol = protocol}))
        return false;
    send_bytes(INITIATOR, fixture.stream_count++, upload_bytes);
    return true;
}

static void open_streams(size_t count, size_t upload_bytes)
{
    for (size_t i = 0; i < count; i++)
        assert_true(open_stream(MUX_PROTOCOL_TCP, upload_bytes));
    run_until_idle();
}

static void shrink_idle_windows(void)
{
    for (size_t i = 0; i < 2 * SIDE_COUNT; i++)
        mux_shrink_idle_windows(fixture.muxes[i % SIDE_COUNT]);
    run_until_idle();
}

static void resume_reading(void)
{
    fixture.is_reading = true;
    for (enum side side = INITIATOR; side < SIDE_COUNT; side++)
        for (size_t i = 0; i < fixture.stream_count; i++) {
            struct test_stream *reader = &fixture.streams[side][i];
            mux_stream_mark_consumed(&reader->stream, reader->buffered_bytes);
            reader->buffered_bytes = 0;
        }
    run_until_idle();
}

static void assert_buffers_are_charged(enum side side)
{
    size_t buffered_bytes = 0;
    for (size_t i = 0; i < fixture.stream_count; i++)
        buffered_bytes += fixture.streams[side][i].buffered_bytes;
    assert_in_range(buffered_bytes, 1,
                    fixture.stream_count * MUX_MIN_WINDOW +
                        budget_get_used(&fixture.reserves[side]) +
                        budget_get_used(&fixture.budgets[side]));
}

static void max_streams_stall_both_ways_and_then_complete(void **)
{
    start_fixture(true);
    /* As if other links had taken it, so that the responder runs out first. */
    assert_true(budget_acquire(&fixture.reserves[RESPONDER], MIB(10)));
    open_streams(MAX_STREAMS, UPLOAD_BYTES);
    assert_true(fixture.retry_count > 0);
    budget_release(&fixture.reserves[RESPONDER], MIB(10));
    for (size_t i = 0; i < MAX_STREAMS; i++)
        send_bytes(RESPONDER, i, UPLOAD_BYTES);
    run_until_idle();
    shrink_idle_windows();
    assert_buffers_are_charged(INITIATOR);
    assert_buffers_are_charged(RESPONDER);

    resume_reading();
    assert_int_equal(fixture.overload_count, 0);
    for (enum side side = INITIATOR; side < SIDE_COUNT; side++)
        for (size_t i = 0; i < MAX_STREAMS; i++)
            assert_int_equal(fixture.streams[side][i].received_bytes, UPLOAD_BYTES);
}

static void initial_window_is_sent_without_a_round_trip(void **)
{
    start_fixture(true);
    assert_true(open_stream(MUX_PROTOCOL_TCP, UPLOAD_BYTES));
    transfer_batch(INITIATOR);
    assert_int_equal(fixture.streams[RESPONDER][0].received_bytes, MUX_INITIAL_WINDOW);
    send_bytes(RESPONDER, 0, UPLOAD_BYTES);
    transfer_batch(RESPONDER);
    assert_int_equal(fixture.streams[INITIATOR][0].received_bytes, MUX_INITIAL_WINDOW);
}

static void refusal_of_a_window_makes_later_streams_small_until_the_next_check(void **)
{
    start_fixture(true);
    fixture.reserves[RESPONDER].limit = 0;
    for (size_t i = 0; i < 3; i++)
        open_streams(1, UPLOAD_BYTES);
    assert_int_equal(fixture.retry_count, 1);
    send_bytes(RESPONDER, 2, UPLOAD_BYTES);
    transfer_batch(RESPONDER);
    assert_int_equal(fixture.streams[INITIATOR][2].received_bytes, MUX_INITIAL_WINDOW);
    shrink_idle_windows();
    open_streams(1, UPLOAD_BYTES);
    assert_int_equal(fixture.retry_count, 2);
}

static void idle_streams_return_the_reserve_only_when_it_is_low(void **)
{
    start_fixture(true);
    open_streams(100, 0);
    shrink_idle_windows();
    assert_int_equal(budget_get_used(&fixture.reserves[RESPONDER]), 100 * RAISE_BYTES);

    open_streams(5000, 0);
    shrink_idle_windows();
    open_streams(1, UPLOAD_BYTES);
    assert_int_equal(fixture.streams[RESPONDER][5100].received_bytes, MUX_INITIAL_WINDOW);
}

static void tcp_streams_leave_a_share_for_http2(void **)
{
    start_fixture(true);
    fixture.is_reading = true;
    fixture.budgets[RESPONDER].limit = MIB(1);
    open_streams(2000, KIB(100));
    assert_true(budget_get_available(&fixture.budgets[RESPONDER]) >= KIB(128));

    fixture.is_reading = false;
    assert_true(open_stream(MUX_PROTOCOL_HTTP2, UPLOAD_BYTES));
    run_until_idle();
    assert_int_equal(fixture.streams[RESPONDER][2000].received_bytes, MUX_INITIAL_WINDOW);
}

static void without_small_windows_max_streams_can_be_idle(void **)
{
    start_fixture(false);
    while (fixture.stream_count < MAX_STREAMS)
        open_streams(1024, 0);
    assert_int_equal(fixture.overload_count, 0);
}

static void without_small_windows_only_new_streams_are_held_or_refused(void **)
{
    start_fixture(false);
    fixture.is_accepting = false;
    fixture.budgets[RESPONDER].limit = 0;
    while (open_stream(MUX_PROTOCOL_TCP, UPLOAD_BYTES))
        continue;
    assert_in_range(fixture.stream_count, 3000, 3200);
    run_until_idle();
    size_t admitted_count = fixture.reserves[RESPONDER].limit * 7 / 8 / RAISE_BYTES;
    assert_int_equal(fixture.overload_count, fixture.stream_count - admitted_count);
    assert_buffers_are_charged(RESPONDER);

    for (size_t i = 0; i < admitted_count; i++)
        mux_stream_accept(&fixture.streams[RESPONDER][i].stream);
    resume_reading();
    for (size_t i = 0; i < admitted_count; i++)
        assert_int_equal(fixture.streams[RESPONDER][i].received_bytes, UPLOAD_BYTES);
}

/* The copy has no charge of its own then, so it must not be left waiting for window. */
static void shrink_does_not_block_a_retry_copy(void **)
{
    start_fixture(false);
    fixture.is_accepting = false;
    open_streams(1, KIB(20));
    struct mux_stream *client = &fixture.streams[INITIATOR][0].stream;
    struct test_stream *server = &fixture.streams[RESPONDER][0];
    mux_stream_close(&server->stream, &(struct mux_reset){MUX_BACKEND_DOWN, .refused = true});
    *server = (struct test_stream){};
    mux_stream_init(&server->stream, &stream_events);
    assert_true(budget_acquire(&fixture.reserves[RESPONDER], MIB(21)));
    fixture.is_accepting = true;
    transfer_batch(RESPONDER);

    /* Only OPEN is sent before ACCEPT and WINDOW_SHRINK arrive. */
    send_unsent_bytes(INITIATOR);
    transfer_batch(RESPONDER);
    assert_true(client->accepted && client->is_resending);
    run_until_idle();
    assert_int_equal(server->received_bytes, KIB(20));
    budget_release(&fixture.reserves[RESPONDER], MIB(21));
}

static void unknown_protocol_needs_no_window(void **)
{
    start_fixture(true);
    fixture.reserves[RESPONDER].limit = 0;
    assert_true(open_stream(MUX_PROTOCOL_COUNT, 0));
    run_until_idle();
    assert_int_equal(fixture.retry_count, 0);
}

#define TEST(name) cmocka_unit_test_teardown(name, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(max_streams_stall_both_ways_and_then_complete),
        TEST(initial_window_is_sent_without_a_round_trip),
        TEST(refusal_of_a_window_makes_later_streams_small_until_the_next_check),
        TEST(idle_streams_return_the_reserve_only_when_it_is_low),
        TEST(tcp_streams_leave_a_share_for_http2),
        TEST(without_small_windows_max_streams_can_be_idle),
        TEST(without_small_windows_only_new_streams_are_held_or_refused),
        TEST(shrink_does_not_block_a_retry_copy),
        TEST(unknown_protocol_needs_no_window),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
