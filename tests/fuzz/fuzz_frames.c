/* Feeds an arbitrary byte sequence, in chunks, to a mux of either role with open streams. The
 * limits are tracked from the WINDOW frames, and no stream may exceed one in either direction. */
#include "fuzz.h"
#include "mux/frame.h"
#include "mux/mux.h"
#include "script.h"

constexpr int STREAM_COUNT = 8;
constexpr size_t MAX_WINDOW = KIB(256);
constexpr int CHUNKS_MAX = 8; /* per call of receive_bytes() */

struct frames_fuzz_direction {
    uint64_t data_bytes, limit;
    bool is_shrink_pending; /* so the next limit may be lower */
};

/* The stream at index N has the id N + 1. */
struct frames_fuzz_stream {
    struct mux_stream stream;
    struct frames_fuzz_direction in, out;
    size_t buffered_bytes;
    bool stalled, closes_in_callback, finished;
};

static struct {
    struct mux *mux;
    struct frames_fuzz_stream owners[STREAM_COUNT];
    size_t owner_count;
    uint64_t last_id;
    struct frame_parser from_peer, to_peer;
    size_t chunk_len;
    bool has_protocol_error;
} run;

static struct frames_fuzz_stream *owner_from_stream(struct mux_stream *stream)
{
    return container_of(stream, struct frames_fuzz_stream, stream);
}

static void observe_frames(struct frame_parser *parser, const uint8_t *data, size_t len)
{
    bool is_outgoing = parser == &run.to_peer;
    for (struct cursor in = cursor_from_bytes(data, len); in.remaining > 0;) {
        struct frame_chunk chunk;
        struct error err;
        enum frame_parser_result result = frame_parser_next(parser, &in, &chunk, &err);
        fuzz_require(!is_outgoing || result != FRAME_PARSER_FAILED);
        if (result != FRAME_PARSER_CHUNK)
            return;
        if (chunk.frame->stream_id - 1 >= STREAM_COUNT)
            continue;
        struct frames_fuzz_stream *owner = &run.owners[chunk.frame->stream_id - 1];
        if (chunk.frame->type == FRAME_WINDOW) {
            struct cursor payload = cursor_from_bytes(chunk.data, chunk.len);
            uint64_t limit = cursor_read_u64(&payload);
            struct frames_fuzz_direction *direction = is_outgoing ? &owner->in : &owner->out;
            fuzz_require(!is_outgoing || limit >= direction->limit || direction->is_shrink_pending);
            direction->limit = is_outgoing ? limit : max(direction->limit, limit);
            direction->is_shrink_pending = false;
        } else if (chunk.frame->type == FRAME_WINDOW_SHRINK && is_outgoing) {
            owner->in.is_shrink_pending = true;
        } else if (chunk.frame->type == FRAME_DATA && is_outgoing) {
            owner->out.data_bytes += chunk.len;
            fuzz_require(owner->out.data_bytes <= owner->out.limit);
        }
    }
}

static void read_output(void)
{
    uint64_t offset = 0;
    const uint8_t *data = nullptr;
    for (size_t len; (len = mux_peek_unsent(run.mux, &offset, &data)) > 0;
         mux_mark_sent(run.mux, len))
        observe_frames(&run.to_peer, data, len);
}

static void on_payload_request(struct mux_stream *stream, struct mux_payload_request *request)
{
    request->len = min(request->data_capacity, KIB(9));
    request->fin = owner_from_stream(stream)->out.data_bytes > KIB(100);
    request->has_more = request->len == 0;
    if (owner_from_stream(stream)->closes_in_callback)
        mux_stream_close(stream, nullptr);
}

static void consume_bytes(struct frames_fuzz_stream *owner, size_t len)
{
    owner->buffered_bytes -= len;
    mux_stream_mark_consumed(&owner->stream, len);
}

static void on_data(struct mux_stream *stream, const uint8_t *, size_t len, bool fin)
{
    struct frames_fuzz_stream *owner = owner_from_stream(stream);
    read_output();
    owner->in.data_bytes += len;
    owner->buffered_bytes += len;
    fuzz_require(!owner->finished);
    fuzz_require(owner->in.data_bytes <= owner->in.limit && owner->buffered_bytes <= MAX_WINDOW);
    owner->finished = fin;
    mux_stream_schedule(stream);
    if (owner->closes_in_callback) {
        owner->finished = true;
        mux_stream_close(stream, nullptr);
    } else if (!owner->stalled) {
        consume_bytes(owner, owner->buffered_bytes);
    }
}

static void on_headers(struct mux_stream *stream, const uint8_t *, size_t, bool block_end, bool fin)
{
    fuzz_require(!owner_from_stream(stream)->finished && (block_end || !fin));
    owner_from_stream(stream)->finished = fin;
    mux_stream_accept(stream);
}

static void on_reset(struct mux_stream *stream, const struct mux_reset *reset)
{
    fuzz_require(reset->reason < MUX_REASON_COUNT && stream->mux == nullptr);
    owner_from_stream(stream)->finished = true;
    mux_stream_close(stream, nullptr);
}

static struct mux_stream *create_stream(void)
{
    static const struct mux_stream_events events = {.on_payload_request = on_payload_request,
                                                    .on_data = on_data,
                                                    .on_headers = on_headers,
                                                    .on_reset = on_reset};
    struct mux_stream *stream = &run.owners[run.owner_count++].stream;
    mux_stream_init(stream, &events);
    return stream;
}

static bool on_open(void *, const struct mux_open_params *open, struct mux_reset *)
{
    fuzz_require(open->protocol <= MUX_PROTOCOL_COUNT);
    if (run.owner_count == STREAM_COUNT)
        return false;
    struct mux_stream *stream = create_stream();
    mux_stream_attach(stream, run.mux);
    owner_from_stream(stream)->in.limit = stream->window.limit;
    return true;
}

static void ignore_event(void *)
{
}

/* Acknowledges everything at once, so that no WINDOW frame stays queued behind a full replay log.
 */
static void flush_streams(void)
{
    struct error err;
    fuzz_require(mux_write_frames(run.mux, &err) != MUX_WRITE_FAILED);
    read_output();
    fuzz_require(mux_handle_ack(run.mux, mux_get_state(run.mux)->written, &err));
    mux_release_replay_log(run.mux, UINT64_MAX);
}

static void receive_bytes(const uint8_t *data, size_t len)
{
    for (size_t position = 0, chunk_count = 1; position < len && !run.has_protocol_error;
         chunk_count++) {
        struct error err;
        size_t step =
            chunk_count < CHUNKS_MAX ? min(run.chunk_len, len - position) : len - position;
        observe_frames(&run.from_peer, data + position, step);
        run.has_protocol_error =
            !mux_receive(run.mux, mux_get_state(run.mux)->received, data + position, step, &err);
        if (!run.has_protocol_error)
            run.has_protocol_error = !mux_process_backlog(run.mux, &err);
        if (!run.has_protocol_error)
            flush_streams();
        position += step;
    }
}

static void receive_frame(struct frame frame, const uint8_t *payload)
{
    uint8_t header[FRAME_HEADER_SIZE];
    frame_encode(&frame, header);
    receive_bytes(header, sizeof header);
    receive_bytes(payload, frame.len);
}

static void receive_limit_frame(struct frame frame, enum frame_type type, uint64_t limit)
{
    limit = htobe64(limit);
    frame.type = type;
    frame.len = sizeof limit;
    receive_frame(frame, (const uint8_t *)&limit);
}

static void open_stream(bool is_initiator)
{
    if (!is_initiator) {
        receive_frame((struct frame){.type = FRAME_OPEN, .stream_id = ++run.last_id}, nullptr);
    } else if (run.owner_count < STREAM_COUNT) {
        bool opened = mux_stream_open(create_stream(), run.mux, &(struct mux_open_params){});
        fuzz_require(opened != mux_get_state(run.mux)->draining);
    }
}

enum frames_fuzz_step {
    STEP_BYTES,
    STEP_FRAME,
    STEP_DATA,
    STEP_DATA_TO_THE_LIMIT,
    STEP_WINDOW,
    STEP_STALL_OR_RESUME,
    STEP_CLOSE_IN_CALLBACK,
    STEP_OPEN,
    STEP_DRAIN,
    STEP_SHRINK_IDLE_WINDOWS,
    STEP_WINDOW_SHRINK,
    STEP_COUNT
};

static void run_step(struct cursor *script, bool is_initiator)
{
    static const uint8_t filler[MAX_WINDOW + 1];
    enum frames_fuzz_step step = script_read_choice(script, STEP_COUNT);
    size_t index = script_read_choice(script, STREAM_COUNT);
    struct frames_fuzz_stream *owner = &run.owners[index];
    struct frame frame = {
        .type = FRAME_DATA, .flags = cursor_read_u8(script), .stream_id = index + 1};
    size_t len = script_read_size(script, 15);

    if (step == STEP_BYTES || step == STEP_FRAME) {
        /* NOLINTNEXTLINE(*.EnumCastOutOfRange): invalid types are part of the input */
        frame.type = (uint8_t)script_read_choice(script, FRAME_TYPE_COUNT + 1);
        frame.len = (uint32_t)min(len, script->remaining);
        const uint8_t *bytes = cursor_read_bytes(script, frame.len);
        if (bytes != nullptr && step == STEP_BYTES)
            receive_bytes(bytes, frame.len);
        else if (bytes != nullptr)
            receive_frame(frame, bytes);
    } else if (step == STEP_DATA) {
        frame.len = (uint32_t)len;
        receive_frame(frame, filler);
    } else if (step == STEP_DATA_TO_THE_LIMIT) {
        /* Repeated, because a window shrinks only after many grants without a blocked sender. */
        bool overrun = script_should_inject_fault(script);
        for (size_t times = 1 + len % 40; times > 0; times--) {
            frame.len =
                (uint32_t)(owner->in.limit - owner->in.data_bytes) + (overrun && times == 1);
            receive_frame(frame, filler);
        }
    } else if (step == STEP_WINDOW) {
        receive_limit_frame(frame, FRAME_WINDOW, owner->out.limit + len - 1);
    } else if (step == STEP_WINDOW_SHRINK) {
        receive_limit_frame(frame, FRAME_WINDOW_SHRINK, owner->out.data_bytes + len - 1);
    } else if (step == STEP_SHRINK_IDLE_WINDOWS) {
        mux_shrink_idle_windows(run.mux);
        flush_streams();
        if (owner->in.is_shrink_pending)
            receive_limit_frame(frame, FRAME_WINDOW_SHRINK_ACK, owner->in.data_bytes + len - 1);
    } else if (step == STEP_STALL_OR_RESUME && index < run.owner_count) {
        owner->stalled = !owner->stalled;
        consume_bytes(owner, min(len, owner->buffered_bytes));
        flush_streams();
    } else if (step == STEP_CLOSE_IN_CALLBACK) {
        owner->closes_in_callback = true;
    } else if (step == STEP_OPEN) {
        open_stream(is_initiator);
    } else if (step == STEP_DRAIN) {
        if (!is_initiator)
            mux_start_drain(run.mux);
        if (is_initiator || len % 2 == 0)
            receive_frame((struct frame){.type = is_initiator ? FRAME_DRAIN : FRAME_DRAINED},
                          nullptr);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const struct mux_events events = {
        .on_wake = ignore_event, .on_open = on_open, .on_drain = ignore_event};
    static uint8_t replay[KIB(128)];
    struct budget windows = {.limit = MIB(4)};
    struct cursor script = cursor_from_bytes(data, size);
    size_t mode = script_read_choice(&script, 4);
    bool is_initiator = mode % 2 == 1;
    /* In half of the runs the reserve is low, but still holds every stream's initial window. */
    struct budget reserve = {.limit = MIB(4), .used = mode >= 2 ? MIB(2) : 0};

    memset(&run, 0, sizeof run);
    for (struct frames_fuzz_stream *owner = run.owners; owner < run.owners + STREAM_COUNT; owner++)
        owner->in.limit = owner->out.limit = MUX_INITIAL_WINDOW;
    run.chunk_len = 1 + script_read_size(&script, 14);
    run.mux = mux_new(&(struct mux_settings){.events = &events,
                                             .is_initiator = is_initiator,
                                             .replay_memory = replay,
                                             .replay_capacity = sizeof replay,
                                             .max_window = MAX_WINDOW,
                                             .window_reserve = &reserve,
                                             .window_budget = &windows,
                                             .features = MUX_FEATURE_SMALL_WINDOWS});
    for (int i = 0; i < 3; i++)
        open_stream(is_initiator);

    while (script_has_input(&script) && !run.has_protocol_error)
        run_step(&script, is_initiator);
    mux_free(run.mux, "the input has ended");
    while (run.owner_count > 0)
        mux_stream_close(&run.owners[--run.owner_count].stream, nullptr);
    frame_parser_deinit(&run.from_peer);
    frame_parser_deinit(&run.to_peer);
    fuzz_require(budget_get_used(&windows) == 0);
    fuzz_require(budget_get_used(&reserve) == (mode >= 2 ? MIB(2) : 0));
    return 0;
}
