/* Two muxes connected by memcpy: allocation failures, batch limits and HEALTH frames. The simulator
 * in tests/sim covers ordering, flow control and failover. */
#include "mux/frame.h"
#include "mux/mux.h"
#include "support/allocations.h"
#include "support/check.h"
#include "support/prng.h"

#include <stdio.h>
#include <string.h>

constexpr size_t STREAM_COUNT = 40; /* enough for the hash table of streams to grow twice */
constexpr size_t PAYLOAD_BYTES = 300;

/* One end of a stream. Each end sends PAYLOAD_BYTES and FIN. */
struct mux_test_stream {
    struct mux_stream stream;
    struct mux_retry retry;
    size_t received, resets, on_done_count;
    bool received_fin;
};

static struct {
    struct mux *muxes[2]; /* the initiator first */
    struct mux_test_stream streams[2][STREAM_COUNT];
    size_t attached_count, pending_refusals;
} run;

static struct mux_test_stream *test_stream_from_mux_stream(struct mux_stream *stream)
{
    return container_of(stream, struct mux_test_stream, stream);
}

static void on_payload_request(struct mux_stream *, struct mux_payload_request *request)
{
    assert_true(request->data_capacity >= PAYLOAD_BYTES);
    sequence_write(0, 0, request->buffer, PAYLOAD_BYTES);
    request->len = PAYLOAD_BYTES;
    request->fin = true;
}

static void on_data(struct mux_stream *stream, const uint8_t *data, size_t len, bool fin)
{
    struct mux_test_stream *end = test_stream_from_mux_stream(stream);
    assert_true(sequence_matches(0, end->received, data, len));
    end->received += len;
    end->received_fin = fin;
    mux_stream_mark_consumed(stream, len);
    mux_stream_schedule(stream);
}

static void on_reset(struct mux_stream *stream, const struct mux_reset *)
{
    test_stream_from_mux_stream(stream)->resets++;
}

static void open_stream(struct mux_test_stream *end)
{
    if (!mux_stream_open(&end->stream, run.muxes[0], &(struct mux_open_params){.service = "app"}))
        fail_msg("mux_stream_open() failed");
}

static void on_refused(struct mux_retry *retry, const struct mux_reset *)
{
    open_stream(container_of(retry, struct mux_test_stream, retry));
}

static void on_done(struct mux_retry *retry, bool)
{
    container_of(retry, struct mux_test_stream, retry)->on_done_count++;
}

static bool on_open(void *, const struct mux_open_params *, struct mux_reset *)
{
    if (run.pending_refusals > 0) {
        run.pending_refusals--;
        return false;
    }
    mux_stream_attach(&run.streams[1][run.attached_count++].stream, run.muxes[1]);
    return true;
}

static void ignore_event(void *)
{
}

static struct mux *create_mux(size_t side)
{
    static const struct mux_stream_events stream_events = {
        .on_payload_request = on_payload_request, .on_data = on_data, .on_reset = on_reset};
    static const struct mux_events events = {
        .on_wake = ignore_event, .on_open = on_open, .on_drain = ignore_event};
    static struct budget windows = {.limit = MIB(1)};
    static uint8_t replay[2][KIB(64)];
    for (size_t i = 0; i < STREAM_COUNT; i++)
        mux_stream_init(&run.streams[side][i].stream, &stream_events);
    return mux_new(&(struct mux_settings){.events = &events,
                                          .is_initiator = side == 0,
                                          .replay_memory = replay[side],
                                          .replay_capacity = sizeof replay[side],
                                          .max_window = MIB(1),
                                          .window_budget = &windows});
}

/* Returns false if `from` ran out of memory. */
static bool transfer_bytes(struct mux *from, struct mux *to)
{
    struct error err;
    if (mux_write_frames(from, &err) == MUX_WRITE_FAILED) {
        assert_string_equal(err.text, "out of memory");
        return false;
    }
    uint64_t offset = 0;
    const uint8_t *data = nullptr;
    for (size_t len; (len = mux_peek_unsent(from, &offset, &data)) > 0; mux_mark_sent(from, len))
        assert_true(mux_receive(to, offset, data, len, &err));
    assert_true(mux_handle_ack(from, mux_get_state(to)->received, &err));
    mux_release_replay_log(from, UINT64_MAX);
    return true;
}

/* The padding fills the replay log, so that the frames behind it wait in the queue. */
static void exchange_streams(void)
{
    run.pending_refusals = 3;
    mux_write_padding(run.muxes[0], KIB(100));
    for (struct mux_test_stream *end = run.streams[0]; end < run.streams[0] + STREAM_COUNT; end++) {
        end->retry = (struct mux_retry){.on_refused = on_refused, .on_done = on_done};
        end->stream.retry = &end->retry;
        open_stream(end);
        mux_stream_schedule(&end->stream);
    }
    for (size_t round = 0; round < 12; round++)
        if (!transfer_bytes(run.muxes[round % 2], run.muxes[1 - round % 2]))
            return;
    /* A refusal is final only for the stream whose retry copy could not be allocated. */
    assert_in_range(run.attached_count, STREAM_COUNT - 1, STREAM_COUNT);
}

static void run_streams(void *complete_count)
{
    memset(&run, 0, sizeof run);
    for (size_t side = 0; side < 2; side++)
        run.muxes[side] = create_mux(side);
    bool started = run.muxes[0] != nullptr && run.muxes[1] != nullptr;
    if (started)
        exchange_streams();
    for (size_t side = 0; side < 2; side++)
        if (run.muxes[side] != nullptr)
            mux_free(run.muxes[side], "the test has ended");

    *(size_t *)complete_count = 0;
    for (struct mux_test_stream *end = run.streams[0];
         started && end < run.streams[0] + STREAM_COUNT; end++) {
        assert_int_equal(end->on_done_count, 1);
        assert_int_equal(end->resets, end->received_fin ? 0 : 1);
        assert_true(!end->received_fin || end->received == PAYLOAD_BYTES);
        *(size_t *)complete_count += end->received_fin;
        mux_stream_close(&end->stream, nullptr);
    }
}

static void streams_complete_or_reset_when_any_allocation_fails(void **)
{
    size_t complete_count = 0;
    assert_true(allocations_fail_each(run_streams, &complete_count) > STREAM_COUNT);
    assert_int_equal(complete_count, STREAM_COUNT);
}

constexpr int OPEN_BURST = 5000;

/* Returns the *len bytes that open and close OPEN_BURST streams. The responder will refuse them. */
static const uint8_t *encode_open_burst(size_t *len)
{
    static uint8_t bytes[MIB(2)];
    memset(&run, 0, sizeof run);
    run.pending_refusals = OPEN_BURST;
    for (size_t side = 0; side < 2; side++)
        run.muxes[side] = create_mux(side);
    struct mux *mux = run.muxes[0];
    struct error err;
    for (size_t i = 0; i < OPEN_BURST; i++) {
        struct mux_stream stream;
        mux_stream_init(&stream, run.streams[0][0].stream.events);
        assert_true(mux_stream_open(&stream, mux, &(struct mux_open_params){.service = "app"}));
        mux_stream_close(&stream, nullptr);
        assert_int_equal(mux_write_frames(mux, &err), MUX_WRITE_DONE);
        uint64_t offset = 0;
        const uint8_t *data = nullptr;
        for (size_t part; (part = mux_peek_unsent(mux, &offset, &data)) > 0;
             mux_mark_sent(mux, part))
            memcpy(bytes + offset, data, part);
        assert_true(mux_handle_ack(mux, offset, &err));
        mux_release_replay_log(mux, UINT64_MAX);
    }
    *len = (size_t)mux_get_state(mux)->written;
    mux_free(mux, "the test has ended");
    return bytes;
}

static void open_burst_is_parsed_in_batches_and_acked_only_when_parsed(void **)
{
    size_t len = 0;
    const uint8_t *bytes = encode_open_burst(&len);
    struct mux *mux = run.muxes[1];
    struct error err;
    assert_true(mux_receive(mux, 0, bytes, len / 2, &err));
    assert_true(mux_receive(mux, 0, bytes, len, &err)); /* as after a failover */
    assert_in_range(OPEN_BURST - run.pending_refusals, 1, 512);

    for (size_t pending; (pending = run.pending_refusals) > 0;) {
        assert_true(mux_get_state(mux)->received < len);
        enum mux_write_result result = mux_write_frames(mux, &err);
        assert_true(result == MUX_WRITE_MORE || run.pending_refusals == 0);
        assert_true(pending - run.pending_refusals <= 512);
    }
    assert_int_equal(mux_write_frames(mux, &err), MUX_WRITE_DONE);
    assert_int_equal(mux_get_state(mux)->received, len);
    mux_free(mux, "the test has ended");
}

static void oversized_backlog_is_parsed_immediately(void **)
{
    static const uint8_t invalid_frames[MIB(1)];
    size_t len = 0;
    const uint8_t *bytes = encode_open_burst(&len);
    struct error err;
    assert_true(mux_receive(run.muxes[1], 0, bytes, len, &err));
    assert_false(mux_receive(run.muxes[1], len, invalid_frames, sizeof invalid_frames, &err));
    assert_int_equal(run.pending_refusals, 0);
    mux_free(run.muxes[1], "the test has ended");
}

static size_t empty_request_count;

static void write_no_payload(struct mux_stream *, struct mux_payload_request *)
{
    empty_request_count++;
}

static void scheduled_streams_without_payload_are_served_in_batches(void **)
{
    static const struct mux_stream_events events = {.on_payload_request = write_no_payload};
    static struct mux_stream streams[600];
    struct mux *mux = create_mux(0);
    struct error err;
    for (size_t i = 0; i < COUNT_OF(streams); i++) {
        mux_stream_init(&streams[i], &events);
        assert_true(mux_stream_open(&streams[i], mux, &(struct mux_open_params){.service = "app"}));
        mux_stream_schedule(&streams[i]);
    }
    assert_int_equal(mux_write_frames(mux, &err), MUX_WRITE_MORE);
    assert_int_equal(empty_request_count, 512);
    assert_int_equal(mux_write_frames(mux, &err), MUX_WRITE_DONE);
    assert_int_equal(empty_request_count, COUNT_OF(streams));
    for (size_t i = 0; i < COUNT_OF(streams); i++)
        mux_stream_close(&streams[i], nullptr);
    mux_free(mux, "the test has ended");
}

static void incremental_reset_resets_each_stream_once(void **)
{
    memset(&run, 0, sizeof run);
    run.muxes[0] = create_mux(0);
    for (size_t i = 0; i < STREAM_COUNT; i++)
        open_stream(&run.streams[0][i]);
    mux_reset_streams(run.muxes[0], 16, "the link has ended");
    assert_int_equal(mux_get_state(run.muxes[0])->stream_count, STREAM_COUNT - 16);
    mux_free(run.muxes[0], "the link has ended");
    for (size_t i = 0; i < STREAM_COUNT; i++)
        assert_int_equal(run.streams[0][i].resets, 1);
}

static bool receive_health(struct mux *mux, const char *service, uint8_t flags, struct error *err)
{
    uint8_t header[FRAME_HEADER_SIZE];
    struct frame frame = {.type = FRAME_HEALTH, .flags = flags, .len = (uint32_t)strlen(service)};
    const struct mux_state *state = mux_get_state(mux);
    frame_encode(&frame, header);
    return mux_receive(mux, state->received, header, sizeof header, err) &&
           mux_process_backlog(mux, err) &&
           mux_receive(mux, state->received, (const uint8_t *)service, frame.len, err) &&
           mux_process_backlog(mux, err);
}

static void health_frame_from_the_initiator_is_a_protocol_error(void **)
{
    struct mux *mux = create_mux(1);
    struct error err;
    assert_false(receive_health(mux, "app", 0, &err));
    assert_contains(err.text, "the initiator sent a HEALTH frame");
    mux_free(mux, "the test has ended");
}

static void unhealthy_service_count_is_bounded(void **)
{
    const int max_count = 8192;
    struct mux *mux = create_mux(0);
    struct error err;
    char name[16];
    for (int i = 0; i < max_count + 10; i++) {
        snprintf(name, sizeof name, "%d", i);
        assert_true(receive_health(mux, name, FRAME_UNHEALTHY, &err));
    }
    assert_int_equal(mux_get_state(mux)->unhealthy_service_count, max_count);
    for (int i = 0; i < max_count; i++) {
        snprintf(name, sizeof name, "%d", i);
        assert_true(mux_is_service_unhealthy(mux, name));
        assert_true(receive_health(mux, name, 0, &err));
    }
    assert_int_equal(mux_get_state(mux)->unhealthy_service_count, 0);
    mux_free(mux, "the test has ended");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(streams_complete_or_reset_when_any_allocation_fails),
        cmocka_unit_test(open_burst_is_parsed_in_batches_and_acked_only_when_parsed),
        cmocka_unit_test(oversized_backlog_is_parsed_immediately),
        cmocka_unit_test(scheduled_streams_without_payload_are_served_in_batches),
        cmocka_unit_test(incremental_reset_resets_each_stream_once),
        cmocka_unit_test(health_frame_from_the_initiator_is_a_protocol_error),
        cmocka_unit_test(unhealthy_service_count_is_bounded),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
