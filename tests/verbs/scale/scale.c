#include "scale.h"

#include "../double/fake_blocking_pool.h"
#include "base/log.h"
#include "fault_injection.h"
#include "support/allocations.h"

#include <inttypes.h>
#include <stdio.h>

constexpr int STEP_NS = 100000;

/* libevent does not expose its next timer deadline, so the time step doubles while all is idle. */
constexpr int IDLE_STEP_MIN_NS = 500000;
constexpr int IDLE_STEP_MAX_NS = 20000000;

struct scale_fixture scale;

static uint64_t get_time_ns(void)
{
    return fake.hosts[0].now_ns;
}

uint64_t scale_get_time_ms(void)
{
    return get_time_ns() / SCALE_NS_PER_MS;
}

void scale_fail(const char *condition, const char *file, int line)
{
    print_error("VERBS_FIRST_SEED=%" PRIu64 ", at %" PRIu64 " ms: %s\n", scale.seed,
                scale_get_time_ms(), condition);
    _fail(file, line);
}

/* Replaces log_write() through the linker's --wrap. It prints only if VERBS_LOG is set. */
/* NOLINTNEXTLINE(readability-redundant-parentheses): typeof requires them */
PRINTF_LIKE(2, 3) typeof(log_write) __wrap_log_write; /* NOLINT(bugprone-reserved-identifier) */
PRINTF_LIKE(2, 3)
void __wrap_log_write(enum log_level level, const char *format,
                      ...) /* NOLINT(bugprone-reserved-identifier) */
{
    scale.warnings += level >= LOG_LEVEL_WARNING;
    if (get_env_number("VERBS_LOG", 0) == 0)
        return;
    va_list args;
    va_start(args, format);
    printf("%8.1f%s ", (double)get_time_ns() / SCALE_NS_PER_MS,
           level >= LOG_LEVEL_WARNING ? "!" : " ");
    vprintf(format, args);
    putchar('\n');
    va_end(args);
}

/* Streams */

static struct scale_endpoint *endpoint_from_stream(struct mux_stream *stream)
{
    return container_of(stream, struct scale_endpoint, stream);
}

static uint64_t get_endpoint_id(const struct scale_endpoint *endpoint)
{
    /* NOLINTNEXTLINE(clang-analyzer-security.PointerSub): every endpoint is inside scale.pairs */
    return (uint64_t)((const char *)endpoint - (const char *)scale.pairs) / sizeof *endpoint;
}

static void on_payload_request(struct mux_stream *stream, struct mux_payload_request *request)
{
    struct scale_endpoint *endpoint = endpoint_from_stream(stream);
    request->len = min(request->data_capacity, endpoint->bytes_to_send - endpoint->sent);
    if (endpoint->frame_max > 0)
        request->len = min(request->len, endpoint->frame_max);
    sequence_write(get_endpoint_id(endpoint), endpoint->sent, request->buffer, request->len);
    endpoint->sent += request->len;
    request->has_more = endpoint->sent < endpoint->bytes_to_send;
}

static void on_data(struct mux_stream *stream, const uint8_t *data, size_t len, bool fin)
{
    struct scale_endpoint *endpoint = endpoint_from_stream(stream);
    scale_require(!fin &&
                  sequence_matches(get_endpoint_id(endpoint->peer), endpoint->received, data, len));
    endpoint->received += len;
    scale_require(endpoint->received <= endpoint->peer->sent);
    mux_stream_mark_consumed(stream, len);
}

static void on_reset(struct mux_stream *stream, const struct mux_reset *)
{
    scale_require(endpoint_from_stream(stream)->link == nullptr || scale.allow_link_close);
    mux_stream_close(stream, nullptr);
}

static void queue_bytes(struct scale_endpoint *endpoint, size_t bytes)
{
    endpoint->bytes_to_send += bytes;
    if (bytes > 0 && endpoint->link != nullptr)
        mux_stream_schedule(&endpoint->stream);
}

void scale_send_bytes(struct scale_pair *pair, size_t forward_bytes, size_t reverse_bytes)
{
    queue_bytes(&pair->initiator, forward_bytes);
    queue_bytes(&pair->responder, reverse_bytes);
}

void scale_set_send_rate(struct scale_pair *pair, size_t forward_bytes, size_t reverse_bytes)
{
    pair->initiator.bytes_per_tick = forward_bytes;
    pair->responder.bytes_per_tick = reverse_bytes;
}

/* Links */

static enum scale_transport get_endpoint_transport(const struct scale_endpoint *endpoint)
{
    struct link_report report;
    if (endpoint->link == nullptr)
        return ON_NO_TRANSPORT;
    link_fill_report(endpoint->link, &report);
    if (!report.has_transport)
        return ON_NO_TRANSPORT;
    if (report.transport == TRANSPORT_TCP)
        return ON_TCP;
    return report.datagrams ? ON_UD : ON_RC;
}

static void on_wake(void *user)
{
    struct scale_endpoint *endpoint = user;
    loop_defer_task(&endpoint->worker->verbs.loop, &endpoint->flush_task);
}

static void on_change(void *user)
{
    ((struct scale_endpoint *)user)->changed = true;
}

static void on_disconnect(void *user)
{
    scale_require(((struct scale_endpoint *)user)->peer->link == nullptr);
}

static bool on_open(void *user, const struct mux_open_params *, struct mux_reset *)
{
    struct scale_endpoint *endpoint = user;
    mux_stream_attach(&endpoint->stream, link_get_mux(endpoint->link));
    mux_stream_accept(&endpoint->stream);
    mux_stream_schedule(&endpoint->stream);
    return true;
}

static void stop_endpoint(struct scale_endpoint *endpoint)
{
    struct link *link = endpoint->link;
    size_t warnings = scale.warnings;
    if (link == nullptr)
        return;
    verbs_worker_enter(&endpoint->worker->verbs);
    endpoint->link = nullptr;
    link_close(link, "closed by the test");
    link_free(link);
    mux_stream_close(&endpoint->stream, nullptr);
    loop_cancel_task(&endpoint->flush_task);
    list_remove(&endpoint->node);
    scale.warnings = warnings; /* the warning about its open stream is expected */
}

static void handle_link_change(struct scale_endpoint *endpoint)
{
    bool on_rc = get_endpoint_transport(endpoint) == ON_RC;
    endpoint->rc_grant_count += on_rc && !endpoint->on_rc;
    endpoint->on_rc = on_rc;
    endpoint->changed = false;
    if (!endpoint->is_initiator || endpoint->opened || !link_is_usable(endpoint->link))
        return;
    endpoint->opened = mux_stream_open(&endpoint->stream, link_get_mux(endpoint->link),
                                       &(struct mux_open_params){});
    scale_require(endpoint->opened || scale.allow_link_close);
    mux_stream_schedule(&endpoint->stream);
}

static void flush_link(struct loop_task *task)
{
    struct scale_endpoint *endpoint = container_of(task, struct scale_endpoint, flush_task);
    if (link_flush(endpoint->link) == LINK_FLUSHED) {
        if (endpoint->changed)
            handle_link_change(endpoint);
        return;
    }
    if (endpoint->peer->link != nullptr && !scale.allow_link_close)
        scale_fail(link_get_close_cause(endpoint->link), __FILE__, __LINE__);
    stop_endpoint(endpoint);
}

static void on_tcp_enqueue(struct fake_tcp *connection, uint64_t)
{
    struct scale_endpoint *endpoint = container_of(connection, struct scale_endpoint, tcp);
    loop_defer_task(&endpoint->worker->verbs.loop, &endpoint->deliver_task);
}

static void deliver_tcp_messages(struct loop_task *task)
{
    struct scale_endpoint *endpoint = container_of(task, struct scale_endpoint, deliver_task);
    if (fake_tcp_deliver_messages(&endpoint->tcp) != UINT64_MAX)
        loop_defer_task(&endpoint->worker->verbs.loop, task);
}

static uint32_t apply_jitter(void *, uint32_t ms)
{
    return ms - ms / 4 + (uint32_t)prng_next_below(&fake.prng, ms / 2 + 1);
}

static void init_link_settings(struct scale_worker *worker)
{
    struct link_settings *settings = &worker->settings;
    if (settings->loop != nullptr)
        return;
    *settings = verbs_worker_make_link_settings(&worker->verbs, &worker->window_budget);
    settings->features = worker->features;
    settings->rekey_bytes = KIB(64);
    settings->add_jitter = apply_jitter;
    if (scale.tcp_enabled)
        settings->transports.kinds[settings->transports.count++] = TRANSPORT_TCP;
}

static void init_endpoint(struct scale_endpoint *endpoint, struct scale_worker *worker,
                          struct scale_endpoint *peer)
{
    static const struct mux_stream_events events = {
        .on_payload_request = on_payload_request, .on_data = on_data, .on_reset = on_reset};
    *endpoint =
        (struct scale_endpoint){.worker = worker, .peer = peer, .is_initiator = endpoint < peer};
    init_link_settings(worker);
    fake_tcp_init(&endpoint->tcp, &peer->tcp, worker->verbs.host, on_tcp_enqueue);
    loop_task_init(&endpoint->flush_task, flush_link);
    loop_task_init(&endpoint->deliver_task, deliver_tcp_messages);
    mux_stream_init(&endpoint->stream, &events);
    list_append(&worker->endpoints, &endpoint->node);
}

static void create_link(struct scale_endpoint *endpoint)
{
    static const struct link_events events = {.on_wake = on_wake,
                                              .on_change = on_change,
                                              .on_disconnect = on_disconnect,
                                              .on_open = on_open};
    char address[24];
    snprintf(address, sizeof address, "%" PRIu64, get_endpoint_id(endpoint) / 2);
    verbs_worker_enter(&endpoint->worker->verbs);
    endpoint->link = fake_tcp_create_link(
        &endpoint->tcp, (struct link_setup){.settings = &endpoint->worker->settings,
                                            .events = &events,
                                            .user = endpoint,
                                            .is_initiator = endpoint->is_initiator,
                                            .encrypt = scale.encrypted,
                                            .peer_address = address,
                                            .peer_features = endpoint->peer->worker->features});
}

struct scale_pair *scale_add_link(struct scale_worker *initiator, struct scale_worker *responder)
{
    scale_require(scale.pair_count < SCALE_PAIRS);
    /* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): an assertion bounds the index */
    struct scale_pair *pair = &scale.pairs[scale.pair_count++];
    init_endpoint(&pair->initiator, initiator, &pair->responder);
    init_endpoint(&pair->responder, responder, &pair->initiator);
    create_link(&pair->initiator);
    create_link(&pair->responder);
    return pair;
}

void scale_add_ud_links(size_t count, size_t pinned_limit)
{
    struct scale_worker *initiator = scale_add_ud_process(0, pinned_limit);
    struct scale_worker *responder = scale_add_ud_process(1, pinned_limit);
    while (count-- > 0)
        scale_add_link(initiator, responder);
}

void scale_remove_link(struct scale_pair *pair)
{
    stop_endpoint(&pair->initiator);
    stop_endpoint(&pair->responder);
}

/* Workers */

struct scale_worker *scale_add_process(size_t host, size_t pinned_limit)
{
    scale_require(scale.worker_count < SCALE_WORKERS);
    /* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): an assertion bounds the index */
    struct scale_worker *worker = &scale.workers[scale.worker_count++];
    *worker = (struct scale_worker){
        .window_budget.limit = MIB(64),
        .features = LINK_FEATURES,
        .tick_at_ns =
            get_time_ns() + prng_next_below(&fake.prng, LINK_TICK_MAX_MS) * SCALE_NS_PER_MS};
    list_init(&worker->endpoints);
    verbs_worker_start(&worker->verbs, &fake.hosts[host]);
    worker->verbs.pinned.limit = pinned_limit;
    return worker;
}

struct scale_worker *scale_add_worker(struct scale_worker *first)
{
    struct scale_worker *worker = scale_add_process((size_t)(first->verbs.host - fake.hosts), 0);
    worker->verbs.process_quota = &first->verbs.quota;
    worker->verbs.settings.workers = first->verbs.settings.workers;
    return worker;
}

struct scale_worker *scale_add_ud_process(size_t host, size_t pinned_limit)
{
    struct scale_worker *worker = scale_add_process(host, pinned_limit);
    worker->verbs.settings.queue_pairs = RDMA_QUEUE_PAIRS_DATAGRAM;
    return worker;
}

void scale_start(uint64_t seed, const struct device_model *model, int device_count)
{
    scale_stop();
    fake_reset(seed * 0x9e3779b97f4a7c15U, model, device_count);
    faults_init();
    scale.seed = seed;
    scale.encrypted = scale.allow_link_close = false;
    scale.tcp_enabled = true;
    scale.step_ns = STEP_NS;
    scale.idle_step_ns = IDLE_STEP_MIN_NS;
    scale.warnings = 0;
}

static void discard_tcp_messages(struct scale_endpoint *endpoint)
{
    loop_cancel_task(&endpoint->deliver_task);
    fake_tcp_deinit(&endpoint->tcp);
}

void scale_stop(void)
{
    scale_for_each (pair) {
        scale_remove_link(pair);
        discard_tcp_messages(&pair->initiator);
        discard_tcp_messages(&pair->responder);
    }
    scale.pair_count = 0;
    while (scale.worker_count > 0)
        verbs_worker_stop(&scale.workers[--scale.worker_count].verbs);
    faults_deinit();
    scale_require(fake.live_objects == 0);
    scale_require(fake.hosts[0].pinned_bytes == 0 && fake.hosts[1].pinned_bytes == 0);
}

void scale_run_seeds(unsigned percent, void (*scenario)(void))
{
    uint64_t first = get_env_number("VERBS_FIRST_SEED", 0);
    uint64_t count = max(get_env_number("VERBS_SEEDS", 150) * percent / 100, 1);
    for (uint64_t seed = first; seed < first + count; seed++) {
        const struct device_model *model = device_models[seed % DEVICE_MODEL_COUNT];
        scale_start(seed, model->lacks_ud ? &model_rxe : model, 1);
        scale.encrypted = prng_is_one_in(&fake.prng, 2);
        scenario();
    }
}

int scale_teardown(void **)
{
    allocations_restore();
    scale_stop();
    return 0;
}

/* Time */

static void tick_worker(struct scale_worker *worker)
{
    worker->tick_at_ns += LINK_TICK_MAX_MS * SCALE_NS_PER_MS;
    verbs_worker_enter(&worker->verbs);
    list_for_each (node, &worker->endpoints) {
        struct scale_endpoint *endpoint = container_of(node, struct scale_endpoint, node);
        queue_bytes(endpoint, endpoint->bytes_per_tick);
        link_tick(endpoint->link);
    }
}

void scale_run_step(void)
{
    size_t progress = fake_get_progress();
    bool busy = fake_run_step();
    uint64_t next_event_ns = UINT64_MAX;
    faults_deliver_datagrams(get_time_ns());
    for (size_t i = 0; i < scale.worker_count; i++) {
        struct scale_worker *worker = &scale.workers[i];
        if (worker->tick_at_ns <= get_time_ns())
            tick_worker(worker);
        busy |= !verbs_worker_run_iteration(&worker->verbs);
        next_event_ns = min(next_event_ns, worker->tick_at_ns);
    }
    busy |= fake_get_progress() != progress || fake_pool_has_tasks();
    for (size_t i = 0; i < scale.worker_count; i++)
        busy |= !list_is_empty(&scale.workers[i].verbs.loop.deferred_tasks);

    next_event_ns =
        min(min(next_event_ns, faults_get_next_arrival_ns()), get_time_ns() + scale.idle_step_ns);
    scale.idle_step_ns = busy ? IDLE_STEP_MIN_NS : min(2 * scale.idle_step_ns, IDLE_STEP_MAX_NS);
    fake.hosts[0].now_ns = fake.hosts[1].now_ns =
        max(get_time_ns() + scale.step_ns, busy ? 0 : next_event_ns);
}

void scale_run_ms(uint64_t ms)
{
    for (uint64_t deadline_ms = scale_get_time_ms() + ms; scale_get_time_ms() < deadline_ms;)
        scale_run_step();
}

static bool has_received_all(const struct scale_endpoint *endpoint)
{
    return endpoint->link == nullptr || endpoint->received == endpoint->peer->bytes_to_send;
}

void scale_wait_for_delivery(uint64_t timeout_ms)
{
    uint64_t deadline_ms = scale_get_time_ms() + timeout_ms;
    scale_for_each (pair)
        scale_set_send_rate(pair, 0, 0);
    scale_for_each (pair)
        for (; !has_received_all(&pair->initiator) || !has_received_all(&pair->responder);
             scale_run_step())
            scale_require(scale_get_time_ms() <= deadline_ms);
}

void scale_wait_for_transport(const struct scale_pair *pair, enum scale_transport transport,
                              uint64_t timeout_ms)
{
    uint64_t deadline_ms = scale_get_time_ms() + timeout_ms;
    for (; scale_get_transport(pair) != transport; scale_run_step())
        scale_require(scale_get_time_ms() <= deadline_ms);
}

static bool are_all_on_rdma(void)
{
    scale_for_each (pair)
        if (pair->initiator.link != nullptr && scale_get_transport(pair) < ON_UD)
            return false;
    return true;
}

void scale_wait_for_rdma(uint64_t timeout_ms)
{
    uint64_t deadline_ms = scale_get_time_ms() + timeout_ms;
    for (; !are_all_on_rdma(); scale_run_ms(1))
        scale_require(scale_get_time_ms() <= deadline_ms);
}

/* Results */

enum scale_transport scale_get_transport(const struct scale_pair *pair)
{
    enum scale_transport transport = get_endpoint_transport(&pair->initiator);
    return transport == get_endpoint_transport(&pair->responder) ? transport : ON_NO_TRANSPORT;
}

size_t scale_count_links(enum scale_transport transport)
{
    size_t count = 0;
    scale_for_each (pair)
        count += scale_get_transport(pair) == transport;
    return count;
}

struct link_counters scale_sum_counters(void)
{
    struct link_counters sum = {};
    for (size_t i = 0; i < scale.worker_count; i++) {
        list_for_each (node, &scale.workers[i].endpoints) {
            struct link_report report;
            link_fill_report(container_of(node, struct scale_endpoint, node)->link, &report);
            link_counters_add(&sum, &report.counters);
        }
    }
    return sum;
}

void scale_require_no_failures(void)
{
    struct link_counters counters = scale_sum_counters();
    scale_require(counters.failovers == 0 && counters.transport.qp_errors == 0);
    scale_require(scale.warnings == 0);
}
