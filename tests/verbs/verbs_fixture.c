#include "verbs_fixture.h"

#include "crypto/aead.h"
#include "double/fake_blocking_pool.h"
#include "mux/mux.h"
#include "support/allocations.h"

constexpr int ATTEMPTS_MAX = 6;
constexpr int STEPS_MAX = 300000;

struct verbs_fixture fixture;
static bool running;

static uint64_t get_endpoint_id(const struct verbs_endpoint *endpoint)
{
    return (uint64_t)((const char *)endpoint - (const char *)fixture.pairs) / sizeof *endpoint;
}

static void schedule_flush(struct verbs_endpoint *endpoint)
{
    loop_defer_task(&endpoint->worker->loop, &endpoint->flush_task);
}

static void fill_replay_log(struct verbs_endpoint *endpoint)
{
    replay_log_release(&endpoint->replay,
                       min(endpoint->acked, endpoint->transport->min_referenced_offset));
    while (endpoint->replay.head < endpoint->bytes_to_send) {
        uint8_t *buffer = nullptr;
        size_t requested = min(prng_next_size(&fake.prng, endpoint->chunk_max),
                               endpoint->bytes_to_send - endpoint->replay.head);
        size_t len = replay_log_reserve(&endpoint->replay, requested, &buffer);
        if (len == 0)
            return;
        sequence_write(get_endpoint_id(endpoint), endpoint->replay.head, buffer, len);
        replay_log_commit(&endpoint->replay, buffer, len);
        if (prng_is_one_in(&fake.prng, 3)) {
            schedule_flush(endpoint);
            return;
        }
    }
}

static void flush_endpoint(struct loop_task *task)
{
    struct verbs_endpoint *endpoint = container_of(task, struct verbs_endpoint, flush_task);
    struct transport *transport = endpoint->transport;
    if (!endpoint->ready || endpoint->failed)
        return;
    fill_replay_log(endpoint);
    transport->status.acked = endpoint->received;
    if (endpoint->received - endpoint->ack_sent >= MUX_ACK_BYTES) {
        transport->status_pending = true;
        endpoint->ack_sent = endpoint->received;
    }
    const uint8_t *data = nullptr;
    for (size_t len, accepted = 1;
         accepted > 0 && (len = replay_log_peek(&endpoint->replay, endpoint->sent, &data)) > 0;
         endpoint->sent += accepted)
        accepted = transport->ops->send(transport, endpoint->sent, data, len);
    transport->ops->flush(transport);
}

static struct verbs_endpoint *get_live_endpoint(void *user, const struct transport *transport)
{
    struct verbs_endpoint *endpoint = user;
    assert_ptr_equal(endpoint->transport, transport);
    assert_false(endpoint->failed);
    return endpoint;
}

static void on_local_params(void *user, struct transport *transport, struct cursor params)
{
    struct verbs_endpoint *endpoint = get_live_endpoint(user, transport);
    assert_in_range(params.remaining, 1, sizeof endpoint->params);
    memcpy(endpoint->params, params.next, params.remaining);
    endpoint->params_len = params.remaining;
}

static void on_ready(void *user, struct transport *transport)
{
    struct verbs_endpoint *endpoint = get_live_endpoint(user, transport);
    endpoint->ready = transport->status_pending = true;
    schedule_flush(endpoint);
}

static void on_message(void *user, struct transport *transport,
                       const struct transport_message *message)
{
    struct verbs_endpoint *endpoint = get_live_endpoint(user, transport);
    if (message->len > 0) {
        assert_int_equal(message->offset, endpoint->received);
        assert_true(sequence_matches(get_endpoint_id(endpoint->peer), endpoint->received,
                                     message->data, message->len));
    }
    endpoint->received += message->len;
    assert_in_range(message->status.acked, endpoint->acked, endpoint->sent);
    endpoint->acked = message->status.acked;
    endpoint->ready = true;
    schedule_flush(endpoint);
}

static void on_writable(void *user, struct transport *transport)
{
    schedule_flush(get_live_endpoint(user, transport));
}

static void on_failed(void *user, struct transport *transport, enum transport_failure failure,
                      const struct error *err)
{
    struct verbs_endpoint *endpoint = get_live_endpoint(user, transport);
    endpoint->failed = true;
    endpoint->failure_kind = failure;
    endpoint->failure = *err;
}

static void init_endpoint(struct verbs_endpoint *endpoint, struct verbs_worker *worker,
                          struct verbs_endpoint *peer)
{
    *endpoint = (struct verbs_endpoint){.worker = worker, .peer = peer, .chunk_max = KIB(256)};
    loop_task_init(&endpoint->flush_task, flush_endpoint);
}

void fixture_start(uint64_t seed, const struct device_model *model, int device_count)
{
    fixture_stop();
    fake_reset(seed * 0x9e3779b97f4a7c15U, model, device_count);
    running = true;
    fixture.encrypt = false;
    for (size_t i = 0; i < FAKE_HOSTS; i++)
        verbs_worker_start(&fixture.workers[i], &fake.hosts[i]);
    for (struct verbs_pair *pair = fixture.pairs; pair < fixture.pairs + FIXTURE_PAIRS; pair++) {
        init_endpoint(&pair->initiator, &fixture.workers[0], &pair->responder);
        init_endpoint(&pair->responder, &fixture.workers[1], &pair->initiator);
    }
}

static struct transport_setup prepare_setup(struct verbs_endpoint *endpoint)
{
    static const struct transport_events events = {
        .on_local_params = on_local_params,
        .on_ready = on_ready,
        .on_message = on_message,
        .on_writable = on_writable,
        .on_failed = on_failed,
    };
    static const struct exporter_secret secret = {{1, 2, 3}};
    assert_null(endpoint->transport);
    allocations_set_paused(true);
    assert_true(replay_memory_map(&endpoint->memory, MIB(4), false, &endpoint->failure));
    allocations_set_paused(false);
    endpoint->replay =
        (struct replay_log){.memory = endpoint->memory.memory, .capacity = REPLAY_MEMORY_MIN};
    return (struct transport_setup){.loop = &endpoint->worker->loop,
                                    .events = &events,
                                    .user = endpoint,
                                    .counters = &endpoint->counters,
                                    .replay = endpoint->memory,
                                    .is_initiator = endpoint->worker == fixture.workers,
                                    .peer_key = get_endpoint_id(endpoint),
                                    .attempt = 1,
                                    .secret = &secret,
                                    .encrypt = fixture.encrypt,
                                    .rekey_bytes = KIB(100)};
}

static void reset_attempt(struct verbs_endpoint *endpoint)
{
    endpoint->bytes_to_send = endpoint->sent = endpoint->acked = endpoint->received =
        endpoint->ack_sent = 0;
    endpoint->ready = endpoint->failed = false;
    endpoint->failure_kind = TRANSPORT_LOST;
}

void fixture_dial(struct verbs_pair *pair)
{
    struct verbs_endpoint *endpoint = &pair->initiator;
    reset_attempt(endpoint);
    reset_attempt(endpoint->peer);
    struct transport_setup setup = prepare_setup(endpoint);
    struct transport_driver *driver = verbs_worker_get_driver(endpoint->worker);
    endpoint->transport = driver->offer(driver, &setup, &(struct writer){}, &endpoint->failure);
    endpoint->failed = endpoint->transport == nullptr;
}

static void handle_offer(struct verbs_endpoint *endpoint, struct cursor offer)
{
    struct transport_setup setup = prepare_setup(endpoint);
    struct transport_driver *driver = verbs_worker_get_driver(endpoint->worker);
    endpoint->transport =
        driver->answer(driver, &setup, offer, &(struct writer){}, &endpoint->failure);
    endpoint->failed = endpoint->transport == nullptr;
}

static void handle_answer(struct verbs_endpoint *endpoint, struct cursor answer)
{
    verbs_worker_enter(endpoint->worker);
    if (endpoint->transport != nullptr && !endpoint->failed)
        endpoint->failed =
            !endpoint->transport->ops->connect(endpoint->transport, answer, &endpoint->failure);
}

/* Passes the pending offer or answer of `endpoint` to its peer. Returns false if there is none. */
static bool forward_params(struct verbs_endpoint *endpoint,
                           void (*handle)(struct verbs_endpoint *, struct cursor))
{
    struct cursor params = cursor_from_bytes(endpoint->params, endpoint->params_len);
    if (endpoint->params_len == 0)
        return false;
    endpoint->params_len = 0;
    handle(endpoint->peer, params);
    return true;
}

bool fixture_connect(struct verbs_pair *pair)
{
    fixture_dial(pair);
    if (!fixture_run_until_idle(pair))
        return false;
    assert_true(pair->initiator.ready && pair->responder.ready);
    return true;
}

size_t fixture_connect_with_retries(struct verbs_pair *pair)
{
    size_t failures = 0;
    while (!fixture_connect(pair)) {
        assert_int_not_equal(pair->initiator.failure_kind, TRANSPORT_PROTOCOL_ERROR);
        assert_int_not_equal(pair->responder.failure_kind, TRANSPORT_PROTOCOL_ERROR);
        if (++failures == ATTEMPTS_MAX)
            fail_msg("%d connection attempts failed: %s", ATTEMPTS_MAX, fixture_get_failure(pair));
        fixture_disconnect(pair);
    }
    return failures;
}

/* Returns false if both loops are idle until their next timer. */
static bool run_step(void)
{
    size_t progress = fake_get_progress();
    bool busy = fake_run_step();
    for (size_t i = 0; i < FAKE_HOSTS; i++)
        busy |= !verbs_worker_run_iteration(&fixture.workers[i]);
    for (struct verbs_pair *pair = fixture.pairs; pair < fixture.pairs + FIXTURE_PAIRS; pair++) {
        busy |= forward_params(&pair->initiator, handle_offer);
        busy |= forward_params(&pair->responder, handle_answer);
    }
    return busy || fake_get_progress() != progress || fake_pool_has_tasks();
}

void fixture_run_steps(size_t count)
{
    while (count-- > 0)
        run_step();
}

static void run_until_idle(void)
{
    for (size_t steps = 0; run_step(); steps++)
        assert_in_range(steps, 0, STEPS_MAX); /* detects an endless exchange of credit updates */
}

bool fixture_run_until_idle(struct verbs_pair *pair)
{
    run_until_idle();
    return !pair->initiator.failed && !pair->responder.failed;
}

void fixture_advance_ms(uint64_t ms)
{
    for (run_until_idle(); ms > 0; ms--) {
        for (size_t i = 0; i < FAKE_HOSTS; i++)
            fake.hosts[i].now_ns += 1000000;
        run_until_idle();
    }
}

void fixture_send(struct verbs_pair *pair, size_t forward_bytes, size_t reverse_bytes)
{
    pair->initiator.bytes_to_send += forward_bytes;
    pair->responder.bytes_to_send += reverse_bytes;
    schedule_flush(&pair->initiator);
    schedule_flush(&pair->responder);
}

bool fixture_transfer(struct verbs_pair *pair, size_t forward_bytes, size_t reverse_bytes)
{
    fixture_send(pair, forward_bytes, reverse_bytes);
    if (!fixture_run_until_idle(pair))
        return false;
    assert_int_equal(pair->responder.received, pair->initiator.bytes_to_send);
    assert_int_equal(pair->initiator.received, pair->responder.bytes_to_send);
    return true;
}

static void tick_endpoint(struct verbs_endpoint *endpoint, size_t requested)
{
    verbs_worker_enter(endpoint->worker);
    endpoint->transport->ops->tick(endpoint->transport);
    endpoint->replay.capacity =
        endpoint->transport->ops->fit_replay_capacity(endpoint->transport, requested);
    schedule_flush(endpoint);
}

void fixture_tick(struct verbs_pair *pair, size_t requested)
{
    tick_endpoint(&pair->initiator, requested);
    tick_endpoint(&pair->responder, requested);
}

void fixture_destroy_transport(struct verbs_endpoint *endpoint)
{
    verbs_worker_enter(endpoint->worker);
    if (endpoint->transport != nullptr)
        endpoint->transport->ops->destroy(endpoint->transport);
    endpoint->params_len = 0;
    endpoint->transport = nullptr;
    endpoint->ready = false;
    loop_cancel_task(&endpoint->flush_task);
    if (endpoint->memory.memory != nullptr)
        replay_memory_unref(&endpoint->memory);
    endpoint->memory.memory = nullptr;
}

void fixture_disconnect(struct verbs_pair *pair)
{
    fixture_destroy_transport(&pair->initiator);
    fixture_destroy_transport(&pair->responder);
    run_until_idle();
}

void fixture_stop(void)
{
    if (!running)
        return;
    running = false;
    for (struct verbs_pair *pair = fixture.pairs; pair < fixture.pairs + FIXTURE_PAIRS; pair++) {
        fixture_destroy_transport(&pair->initiator);
        fixture_destroy_transport(&pair->responder);
    }
    for (size_t i = 0; i < FAKE_HOSTS; i++)
        verbs_worker_stop(&fixture.workers[i]);
    assert_int_equal(fake.live_objects, 0);
}

const char *fixture_get_failure(const struct verbs_pair *pair)
{
    return (pair->initiator.failed ? &pair->initiator : &pair->responder)->failure.text;
}

int fixture_setup(void **)
{
    fixture_start(1, &model_mlx5_roce, 1);
    return 0;
}

int fixture_teardown(void **)
{
    fixture_stop();
    return 0;
}
