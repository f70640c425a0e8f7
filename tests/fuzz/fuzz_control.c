/* Sends arbitrary control messages to a real link, between ticks and events of its fake transports.
 * The first byte configures the link. Each further step is one byte, followed by any message. */
#include "base/log.h"
#include "fuzz.h"
#include "link/control_message.h"
#include "link/link.h"

enum control_fuzz_action {
    ACTION_TICK,
    ACTION_READY,
    ACTION_RECEIVE_STATUS,
    ACTION_FAIL,
    ACTION_RAW_MESSAGE,        /* arbitrary bytes */
    ACTION_STRUCTURED_MESSAGE, /* a byte for type and kind, a byte for the attempt, then the body */
    ACTION_PREEMPT,            /* rdma loses its resources; for tcp, toggles `full` instead */
    ACTION_LOAD,               /* makes the link busy; rarely, because that is slow */
    ACTION_COUNT
};

struct control_fuzz_state {
    struct link *link;
    struct transport_driver drivers[TRANSPORT_PATH_COUNT];
    struct transport *newest[TRANSPORT_PATH_COUNT];
    size_t transport_count;
    uint32_t last_attempt;
    bool is_initiator, supports_datagrams, full, needs_flush;
};

static struct control_fuzz_state fuzz_state;

/* Parameters that start with a zero byte are invalid. */
static bool validate_params(struct cursor params, struct error *err)
{
    uint8_t copy[TRANSPORT_CONTROL_MAX];
    size_t len = params.remaining;
    cursor_copy_bytes(&params, copy, len);
    if (len > 0 && copy[0] == 0)
        return error_set(err, 0, "invalid parameters");
    return true;
}

static bool fake_connect(struct transport *transport, struct cursor answer, struct error *err)
{
    fuzz_require(fuzz_state.is_initiator && transport->kind != TRANSPORT_TCP);
    return validate_params(answer, err);
}

static size_t fake_send(struct transport *, uint64_t, const uint8_t *, size_t len)
{
    return len;
}

static void fake_flush(struct transport *transport)
{
    transport->status_pending = false;
}

/* Whatever the link has received, each message that it sends must be valid. */
static void fake_send_control(struct transport *transport, const void *bytes, size_t len)
{
    struct control_message message = control_message_decode(cursor_from_bytes(bytes, len));
    char cause[ERROR_TEXT_SIZE];
    fuzz_require(transport->kind == TRANSPORT_TCP && !message.body.failed);
    fuzz_require((message.type == CONTROL_CLOSE || message.type == CONTROL_LAST_STREAM) ==
                 (message.kind == TRANSPORT_TCP));
    fuzz_require(fuzz_state.supports_datagrams ||
                 (message.type != CONTROL_RELEASE && message.kind != TRANSPORT_DATAGRAM));
    if (message.type == CONTROL_DOWN || message.type == CONTROL_RELEASE ||
        message.type == CONTROL_CLOSE)
        fuzz_require(control_message_get_cause(&message, cause));
    else if (message.type == CONTROL_LAST_STREAM)
        fuzz_require(!fuzz_state.is_initiator && message.body.remaining == sizeof(uint64_t));
    else
        fuzz_require(message.type == (fuzz_state.is_initiator ? CONTROL_OFFER : CONTROL_ANSWER));
}

static size_t fake_fit_replay_capacity(struct transport *, size_t)
{
    return REPLAY_MEMORY_MIN;
}

static void fake_destroy(struct transport *transport)
{
    if (fuzz_state.newest[transport->kind] == transport)
        fuzz_state.newest[transport->kind] = nullptr;
    fuzz_state.transport_count--;
    free(transport);
}

static struct transport *fake_new(enum transport_kind kind, const struct transport_setup *setup)
{
    static const struct transport_ops ops = {
        .connect = fake_connect,
        .send = fake_send,
        .flush = fake_flush,
        .send_control = fake_send_control,
        .fit_replay_capacity = fake_fit_replay_capacity,
        .destroy = fake_destroy,
    };
    struct transport *transport = malloc(sizeof *transport);
    fuzz_require(transport != nullptr);
    transport_init(transport, &ops, kind, setup);
    fuzz_state.newest[kind] = transport;
    fuzz_state.transport_count++;
    /* Whatever the peer sends, each kind has at most one live and one closed transport. */
    fuzz_require(fuzz_state.transport_count <= 2 * TRANSPORT_PATH_COUNT + 1);
    return transport;
}

static struct transport *fake_answer(struct transport_driver *driver,
                                     const struct transport_setup *setup, struct cursor offer,
                                     struct writer *answer, struct error *err)
{
    /* A repeated attempt number would reuse a key. */
    fuzz_require(setup->attempt > fuzz_state.last_attempt);
    fuzz_state.last_attempt = setup->attempt;
    writer_put_u8(answer, 1);
    if (!validate_params(offer, err))
        return nullptr;
    return fake_new((enum transport_kind)(driver - fuzz_state.drivers), setup);
}

static struct transport *fake_offer(struct transport_driver *driver,
                                    const struct transport_setup *setup, struct writer *offer,
                                    struct error *err)
{
    fuzz_require(fuzz_state.is_initiator);
    return fake_answer(driver, setup, cursor_from_bytes(nullptr, 0), offer, err);
}

static bool fake_is_full(struct transport_driver *, const struct transport_setup *setup, bool,
                         struct error *err)
{
    error_set(err, 0, "no resources");
    return fuzz_state.full && setup->load_bytes < TRANSPORT_BUSY_BYTES;
}

static uint64_t get_time_us(void *)
{
    return 1;
}

static uint32_t add_jitter(void *, uint32_t ms)
{
    return ms / 4;
}

static void on_wake(void *)
{
    fuzz_state.needs_flush = true;
}

static void ignore_event(void *)
{
}

static void connect_link(void)
{
    struct transport_setup setup = link_get_transport_setup(fuzz_state.link, nullptr);
    link_attach_connection(fuzz_state.link, fake_new(TRANSPORT_TCP, &setup), nullptr, "unused");
}

static void create_link(uint8_t choices)
{
    static const struct link_events events = {.on_wake = on_wake,
                                              .on_change = ignore_event,
                                              .on_disconnect = ignore_event,
                                              .on_reauth_request = ignore_event};
    static const struct transport_order orders[] = {
        {.kinds = {TRANSPORT_SHM, TRANSPORT_RDMA, TRANSPORT_TCP}, .count = 3},
        {.kinds = {TRANSPORT_TCP, TRANSPORT_RDMA, TRANSPORT_SHM}, .count = 3},
        {.kinds = {TRANSPORT_RDMA, TRANSPORT_TCP}, .count = 2},
        {.kinds = {TRANSPORT_RDMA}, .count = 1},
    };
    static struct budget windows;
    static struct link_settings settings;
    fuzz_state = (struct control_fuzz_state){.is_initiator = (choices & 1) != 0,
                                             .supports_datagrams = (choices & 64) == 0,
                                             .full = (choices & 128) != 0};
    settings = (struct link_settings){.transports = orders[choices >> 1 & 3],
                                      .features = LINK_FEATURES,
                                      .failover_ms = 400,
                                      .resume_ms = 2000,
                                      .stream_window_bytes = MUX_INITIAL_WINDOW,
                                      .replay_bytes = REPLAY_MEMORY_MIN,
                                      .window_budget = &windows,
                                      .get_time_us = get_time_us,
                                      .add_jitter = add_jitter};
    for (size_t kind = TRANSPORT_TCP + 1; kind < TRANSPORT_PATH_COUNT; kind++) {
        fuzz_state.drivers[kind] =
            (struct transport_driver){.offer = fake_offer, .answer = fake_answer};
        settings.drivers[kind] = &fuzz_state.drivers[kind];
    }
    fuzz_state.drivers[TRANSPORT_RDMA].is_full = fake_is_full;
    struct link_setup setup = {
        .settings = &settings,
        .events = &events,
        .is_initiator = fuzz_state.is_initiator,
        .same_host = (choices & 8) == 0,
        .peer_name = "peer",
        .peer_address = "unused",
        .peer_identity = &(struct identity){""},
        .peer_features = fuzz_state.supports_datagrams ? LINK_FEATURES : LINK_FEATURES_REQUIRED,
        .peer_transports = orders[choices >> 4 & 3]};
    struct error err;
    fuzz_state.link = link_new(&setup, &err);
    fuzz_require(fuzz_state.link != nullptr);
    connect_link();
}

/* Copies the message to an allocation of its exact size, so that ASan detects an overread. */
static void deliver_control_message(const uint8_t *bytes, size_t len)
{
    struct transport *tcp = fuzz_state.newest[TRANSPORT_TCP];
    uint8_t *copy = malloc(max(len, 1));
    fuzz_require(copy != nullptr);
    memcpy(copy, bytes, len);
    if (tcp != nullptr && !tcp->failed)
        tcp->setup.events->on_control(tcp->setup.user, tcp, cursor_from_bytes(copy, len));
    free(copy);
}

static struct cursor read_body(struct cursor *in, size_t max_len)
{
    size_t len = cursor_read_u8(in);
    len = min(min(len < 128 ? len % 16 : len * 8, max_len), in->remaining);
    return cursor_from_bytes(cursor_read_bytes(in, len), len);
}

static void deliver_structured_message(struct cursor *in)
{
    uint8_t bytes[TRANSPORT_CONTROL_MAX];
    uint8_t type_and_kind = cursor_read_u8(in);
    struct control_message message = {.type = type_and_kind & 7, .kind = type_and_kind >> 3 & 3};
    message.attempt = fuzz_state.last_attempt + cursor_read_u8(in) % 4 - 1;
    message.body = read_body(in, TRANSPORT_OFFER_MAX);
    deliver_control_message(bytes, control_message_encode(&message, bytes));
}

static void apply_transport_action(struct transport *transport, enum control_fuzz_action action)
{
    const struct transport_setup *setup = &transport->setup;
    struct transport_message message = {
        .status = {.acked = mux_get_state(link_get_mux(fuzz_state.link))->written,
                   .pong = transport->status.ping}};
    if (action == ACTION_FAIL)
        transport_fail(transport, TRANSPORT_LOST, &(struct error){.text = "injected fault"});
    else if (action == ACTION_PREEMPT && transport->kind == TRANSPORT_RDMA)
        transport_fail(transport, TRANSPORT_NO_RESOURCES, &(struct error){.text = "preempted"});
    else if (action == ACTION_RECEIVE_STATUS)
        setup->events->on_message(setup->user, transport, &message);
    else if (fuzz_state.is_initiator && transport->kind != TRANSPORT_TCP)
        setup->events->on_ready(setup->user, transport);
}

static void run_step(uint8_t step, struct cursor *in)
{
    enum control_fuzz_action action = (step & 15) % ACTION_COUNT;
    enum transport_kind kind = (step >> 4 & 3) % TRANSPORT_PATH_COUNT;
    struct transport *transport = fuzz_state.newest[kind];
    if (action == ACTION_TICK) {
        link_tick(fuzz_state.link);
    } else if (action == ACTION_PREEMPT && kind == TRANSPORT_TCP) {
        fuzz_state.full = !fuzz_state.full;
    } else if (action == ACTION_LOAD) {
        if (cursor_read_u8(in) == UINT8_MAX &&
            mux_get_state(link_get_mux(fuzz_state.link))->written == 0)
            mux_write_padding(link_get_mux(fuzz_state.link), 3 * TRANSPORT_BUSY_BYTES / 2);
    } else if (action == ACTION_STRUCTURED_MESSAGE) {
        deliver_structured_message(in);
    } else if (action == ACTION_RAW_MESSAGE) {
        struct cursor body = read_body(in, TRANSPORT_CONTROL_MAX);
        if (body.next != nullptr)
            deliver_control_message(body.next, body.remaining);
    } else if (transport != nullptr && !transport->failed) {
        apply_transport_action(transport, action);
    } else if (kind == TRANSPORT_TCP && link_get_close_cause(fuzz_state.link) == nullptr) {
        connect_link();
    }
}

/* Returns false once the link is closed. */
static bool flush_link(void)
{
    for (int flushes = 0; fuzz_state.needs_flush; flushes++) {
        fuzz_require(flushes < 8);
        fuzz_state.needs_flush = false;
        if (link_flush(fuzz_state.link) == LINK_CLOSED)
            return false;
    }
    struct link_report report;
    link_fill_report(fuzz_state.link, &report);
    fuzz_require(link_is_usable(fuzz_state.link) == report.has_transport);
    fuzz_require(!report.has_transport ||
                 fuzz_state.newest[report.datagrams ? TRANSPORT_DATAGRAM : report.transport] !=
                     nullptr);
    return true;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct cursor in = cursor_from_bytes(data, size);
    log_configure(LOG_LEVEL_ERROR, LOG_FORMAT_TEXT);
    create_link(cursor_read_u8(&in));
    for (bool alive = flush_link(); alive && in.remaining > 0 && !in.failed;) {
        uint8_t step = cursor_read_u8(&in);
        run_step(step, &in);
        if (step < 128) /* otherwise the next step belongs to the same loop iteration */
            alive = flush_link();
    }
    link_close(fuzz_state.link, "the input has ended");
    link_free(fuzz_state.link);
    fuzz_require(fuzz_state.transport_count == 0);
    return 0;
}
