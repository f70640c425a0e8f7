/* Fuzzes a ring_session against a scripted application. While the application follows the protocol,
 * every byte must arrive in order in both directions, whichever side closes the rings and when. An
 * unintercepted write may cause a reset, but never reordering. After the application corrupts the
 * shared memory, the proxy only has to stay within its buffers. */
#include "fuzz.h"
#include "ring/ring_session.h"
#include "script.h"
#include "support/fake_conn.h"
#include "support/prng.h"
#include "support/ring_test_app.h"

#include <event2/event.h>
#include <unistd.h>

constexpr size_t CHUNK_MAX = KIB(96);

enum ring_fuzz_direction {
    UP,
    DOWN
};

enum app_behavior {
    APP_CONFORMING,
    APP_UNINTERCEPTED_WRITES,
    APP_CORRUPTS_MEMORY
};

struct ring_fuzz_state {
    struct loop *loop;
    struct ring_test_app app;
    struct fake_conn socket;
    struct ring_session *session;
    enum app_behavior behavior;
    uint64_t written[2], read[2], ring_bytes;
    unsigned close_count;
    bool readable, writable, reset;
};

static uint8_t chunk[CHUNK_MAX];

static void on_closed(void *user, enum ring_reason reason, enum ring_cause)
{
    struct ring_fuzz_state *state = user;
    fuzz_require(++state->close_count == 1 && reason < RING_REASON_COUNT);
    fuzz_require(reason != RING_CORRUPT || state->behavior == APP_CORRUPTS_MEMORY);
}

static void on_ready(void *user, unsigned readiness)
{
    struct ring_fuzz_state *state = user;
    state->readable |= (readiness & LOCAL_READABLE) != 0;
    state->writable |= (readiness & LOCAL_WRITABLE) != 0;
}

static void check_chunk(struct ring_fuzz_state *state, enum ring_fuzz_direction direction,
                        const uint8_t *data, size_t len)
{
    fuzz_require(state->behavior == APP_CORRUPTS_MEMORY ||
                 sequence_matches(direction, state->read[direction], data, len));
    state->read[direction] += len;
}

static void record_io_result(struct ring_fuzz_state *state, struct io_result io, bool *ready)
{
    fuzz_require(io.status != IO_EOF);
    fuzz_require(io.status != IO_ERROR || state->behavior != APP_CONFORMING);
    state->reset |= io.status == IO_ERROR;
    *ready = io.status == IO_PROGRESS;
}

/* Like a tcp_relay, it reads only after LOCAL_READABLE or IO_PROGRESS. */
static void read_as_proxy(struct ring_fuzz_state *state, size_t len)
{
    if (!state->readable)
        return;
    uint8_t *buffer = chunk + CHUNK_MAX - len; /* so that an overrun is out of bounds */
    struct io_result io = ring_session_read(state->session, buffer, len);
    fuzz_require(io.len <= len);
    check_chunk(state, UP, buffer, io.len);
    record_io_result(state, io, &state->readable);
}

static void write_as_proxy(struct ring_fuzz_state *state, size_t len)
{
    if (!state->writable)
        return;
    sequence_write(DOWN, state->written[DOWN], chunk, len);
    struct iovec halves[] = {{chunk, len / 2}, {chunk + len / 2, len - len / 2}};
    struct io_result io = ring_session_write(state->session, halves, COUNT_OF(halves));
    fuzz_require(io.len <= len);
    state->written[DOWN] += io.len;
    record_io_result(state, io, &state->writable);
}

static void write_to_socket(struct ring_fuzz_state *state, size_t len)
{
    sequence_write(UP, state->written[UP], chunk, len);
    fuzz_require(queue_push(&state->socket.input, chunk, len));
    state->written[UP] += len;
}

static void write_as_app(struct ring_fuzz_state *state, size_t len)
{
    if (ring_test_app_is_closed(&state->app)) {
        write_to_socket(state, len);
        return;
    }
    sequence_write(UP, state->written[UP], chunk, len);
    state->written[UP] += ring_test_app_write(&state->app, chunk, len);
}

static void read_as_app(struct ring_fuzz_state *state, size_t len)
{
    struct fake_conn *socket = &state->socket;
    check_chunk(state, DOWN, chunk, ring_test_app_read(&state->app, chunk, len));
    check_chunk(state, DOWN, socket->output.data, socket->output.len);
    socket->output.len = 0;
    socket->write_capacity = len;
    ring_session_on_socket_ready(state->session, LOCAL_WRITABLE);
}

/* The library detects an unintercepted write only when it closes the rings. */
static void close_as_app(struct ring_fuzz_state *state)
{
    bool unintercepted = state->behavior == APP_UNINTERCEPTED_WRITES;
    ring_test_app_close(&state->app, unintercepted ? RING_UNINTERCEPTED_WRITE : RING_APPLICATION);
}

static void corrupt_memory(struct ring_fuzz_state *state, struct cursor *script)
{
    bool targets_notifier = script_read_choice(script, 4) == 0;
    uint64_t *words =
        targets_notifier ? (void *)&state->app.notifier->worker : (void *)state->app.header;
    size_t size = targets_notifier ? sizeof(struct ready_bitmap) : sizeof(struct ring_header);
    uint64_t *word = &words[script_read_choice(script, (unsigned)(size / sizeof *words))];
    bool is_relative = script_read_choice(script, 2) == 0;
    *word = is_relative ? *word + (uint64_t)(int64_t)(int32_t)cursor_read_u32(script)
                        : cursor_read_u64(script);
    state->behavior = APP_CORRUPTS_MEMORY;
    ring_test_app_notify_worker(&state->app);
}

static void run_loop_iteration(struct ring_fuzz_state *state)
{
    event_base_loop(state->loop->base, EVLOOP_ONCE | EVLOOP_NONBLOCK);
    if (state->socket.input.len > 0)
        ring_session_on_socket_ready(state->session, LOCAL_READABLE);
    loop_finish_iteration(state->loop);
}

static void run_step(struct ring_fuzz_state *state, struct cursor *script)
{
    unsigned step = script_read_choice(script, 32);
    size_t len = 1 + (size_t)cursor_read_u8(script) * (step % 2 == 0 ? 1 : CHUNK_MAX / 256);
    if (step < 6) {
        write_as_app(state, len);
    } else if (step < 10) {
        read_as_app(state, len);
    } else if (step < 14) {
        read_as_proxy(state, len);
    } else if (step < 20) {
        write_as_proxy(state, len);
    } else if (step < 27) {
        run_loop_iteration(state);
    } else if (step == 27) {
        ring_session_on_tick(state->session, 1);
    } else if (step == 28) {
        ring_session_close(state->session, RING_OFF);
    } else if (step == 29) {
        close_as_app(state);
    } else if (step == 30) {
        state->behavior =
            state->behavior == APP_CONFORMING ? APP_UNINTERCEPTED_WRITES : state->behavior;
        write_to_socket(state, len);
    } else {
        corrupt_memory(state, script);
    }
}

/* With no further writes, the readiness notifications alone must deliver all data. */
static void drain_and_verify(struct ring_fuzz_state *state)
{
    for (int idle_count = 0; idle_count < 3 && !state->reset;) {
        uint64_t before = state->read[UP] + state->read[DOWN];
        run_loop_iteration(state);
        read_as_proxy(state, CHUNK_MAX);
        read_as_app(state, CHUNK_MAX);
        idle_count = state->read[UP] + state->read[DOWN] == before ? idle_count + 1 : 0;
    }
    if (state->reset)
        return;
    fuzz_require(state->read[UP] == state->written[UP]);
    fuzz_require(state->read[DOWN] == state->written[DOWN] && state->writable);
    fuzz_require(ring_session_is_drained(state->session) == (state->close_count == 1));
    fuzz_require(state->ring_bytes <= state->read[UP] + state->read[DOWN]);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const struct ring_session_events events = {.on_closed = on_closed, .on_ready = on_ready};
    static struct loop loop;
    static struct ring_notifier_set notifiers;
    if (loop.base == nullptr) {
        loop_init(&loop, event_base_new(), 0);
        ring_notifier_set_init(&notifiers, &loop);
    }
    struct cursor script = cursor_from_bytes(data, size);
    struct ring_fuzz_state state = {.loop = &loop};
    fake_conn_init(&state.socket);
    write_to_socket(&state, script_read_choice(&script, 3) * 100);

    int fds[RING_FD_COUNT];
    struct ring_session_params params = {
        .events = &events,
        .user = &state,
        .loop = &loop,
        .socket = &state.socket.base,
        .socket_fd = -1,
        .socket_prefix_bytes = state.written[UP],
        .byte_counter = &state.ring_bytes,
        .notifier = ring_notifier_new(&notifiers, &fds[RING_FD_NOTIFIER], &fds[RING_FD_WAKEUP]),
        .ring_index = RING_TEST_APP_INDEX,
        .size = script_read_choice(&script, 2) == 0 ? RING_SIZE_MIN : RING_SIZE_BLOCKING};
    state.session = ring_session_new(&params, &fds[RING_FD_RINGS]);
    uint32_t waiter = 0;
    int pipe = ring_notifier_add_waiter(params.notifier, &waiter);
    ring_test_app_init(&state.app, fds[RING_FD_RINGS], fds[RING_FD_NOTIFIER], fds[RING_FD_WAKEUP],
                       params.size);
    state.app.header->waiters[RING_EPOLL] = waiter + 1;
    state.app.notifier->waiters[waiter].needs_wakeup = 1;

    while (script_has_input(&script) && !state.reset)
        run_step(&state, &script);
    if (state.behavior != APP_CORRUPTS_MEMORY)
        drain_and_verify(&state);

    ring_session_free(state.session);
    ring_notifier_free(params.notifier);
    ring_test_app_deinit(&state.app);
    fake_conn_deinit(&state.socket);
    close(pipe);
    return 0;
}
