/* Tests rdma/setup/qp_quota.c from several threads, with the call sequence of qp_admission.c. */
#include "rdma/setup/qp_quota.h"
#include "support/check.h"
#include "support/prng.h"

#include <event2/event.h>
#include <sched.h>

constexpr int WORKERS = 4;
constexpr int CLIENTS_PER_WORKER = 6;
constexpr int BUDGET_BYTES = 16;
constexpr int MAX_REQUEST_BYTES = 3;
constexpr int ROUNDS = 200;
constexpr int STEPS_PER_ROUND = 100;
constexpr int MAX_DRAIN_PASSES = 1000;

/* cmocka can fail a test only from its own thread. */
#define require(condition) ((condition) ? (void)0 : record_violation(#condition))

enum quota_client_state {
    IDLE,
    WAITING,
    HOLDING,
    RELEASING /* its bytes are still charged to the budget */
};

struct quota_client {
    struct qp_quota_entry entry;
    struct quota_test_worker *worker;
    enum quota_client_state state;
    size_t bytes;
};

struct quota_test_worker {
    pthread_t thread;
    struct event_base *base;
    struct message_queue *message_queue;
    struct prng prng;
    struct quota_client clients[CLIENTS_PER_WORKER];
};

static struct quota_fixture {
    struct budget pin_budget;
    struct qp_quota quota;
    struct quota_test_worker workers[WORKERS];
    pthread_barrier_t barrier;
    const char *_Atomic violation; /* the first condition that was false */
    atomic_size_t changes, preemptions, rejections, admitted_after_waiting;
} fixture;

static thread_local struct quota_test_worker *this_worker;

static void record_violation(const char *condition)
{
    const char *none = nullptr;
    atomic_compare_exchange_strong(&fixture.violation, &none, condition);
}

static void set_state(struct quota_client *client, enum quota_client_state state)
{
    client->state = state;
    fixture.changes++;
}

static void request_quota(struct quota_client *client)
{
    bool accepted = qp_quota_request(&client->entry, client->bytes);
    fixture.rejections += !accepted;
    set_state(client, accepted ? WAITING : IDLE);
}

static void acquire_or_request(struct quota_client *client)
{
    if (!budget_acquire(&fixture.pin_budget, client->bytes)) {
        request_quota(client);
        return;
    }
    qp_quota_mark_held(&client->entry, client->bytes);
    fixture.admitted_after_waiting += client->state == WAITING;
    set_state(client, HOLDING);
}

static void start_release(struct quota_client *client)
{
    qp_quota_start_release(&client->entry);
    if (client->state == WAITING)
        qp_quota_finish_release(&client->entry);
    set_state(client, client->state == WAITING ? IDLE : RELEASING);
}

static void finish_release(struct quota_client *client)
{
    budget_release(&fixture.pin_budget, client->bytes);
    qp_quota_finish_release(&client->entry);
    set_state(client, IDLE);
}

static void on_available(struct qp_quota_entry *entry)
{
    struct quota_client *client = container_of(entry, struct quota_client, entry);
    require(client->worker == this_worker && client->state == WAITING);
    if (client->state == WAITING)
        acquire_or_request(client);
}

static void on_preempted(struct qp_quota_entry *entry)
{
    struct quota_client *client = container_of(entry, struct quota_client, entry);
    require(client->worker == this_worker && client->state == HOLDING);
    require(entry->load_bytes != QP_QUOTA_MAX_PRIORITY);
    fixture.preemptions++;
    if (client->state == HOLDING)
        start_release(client);
}

static void start_client(struct quota_client *client, size_t bytes, uint64_t load_bytes)
{
    client->bytes = bytes;
    client->entry.load_bytes = load_bytes;
    if (qp_quota_has_free_bytes(&fixture.quota, bytes))
        acquire_or_request(client);
    else
        request_quota(client);
}

static uint64_t get_random_load(struct prng *prng)
{
    return prng_is_one_in(prng, 2) ? 0 : TRANSPORT_BUSY_BYTES << prng_next_below(prng, 6);
}

static void run_random_step(struct quota_test_worker *worker)
{
    struct prng *prng = &worker->prng;
    struct quota_client *client = &worker->clients[prng_next_below(prng, CLIENTS_PER_WORKER)];
    uint64_t load_bytes = get_random_load(prng);
    if (client->state == RELEASING)
        finish_release(client);
    else if (client->state != IDLE && prng_is_one_in(prng, 4))
        start_release(client);
    else if (client->state != IDLE && client->entry.load_bytes != QP_QUOTA_MAX_PRIORITY)
        client->entry.load_bytes = load_bytes;
    else if (client->state == IDLE && prng_is_one_in(prng, 16))
        start_client(client, MAX_REQUEST_BYTES, QP_QUOTA_MAX_PRIORITY);
    else if (client->state == IDLE && qp_quota_can_admit(&fixture.quota, 1, load_bytes, false))
        start_client(client, prng_next_size(prng, MAX_REQUEST_BYTES), load_bytes);

    if (prng_is_one_in(prng, 4))
        event_base_loop(worker->base, EVLOOP_NONBLOCK);
    if (prng_is_one_in(prng, 8))
        sched_yield();
}

/* All workers call this together. It returns when no client changes state any more. */
static void run_until_idle(struct quota_test_worker *worker)
{
    size_t pass = 0;
    for (bool changed = true; changed && pass < MAX_DRAIN_PASSES; pass++) {
        pthread_barrier_wait(&fixture.barrier);
        size_t changes = fixture.changes;
        pthread_barrier_wait(&fixture.barrier);
        event_base_loop(worker->base, EVLOOP_NONBLOCK);
        for (size_t i = 0; i < CLIENTS_PER_WORKER; i++)
            if (worker->clients[i].state == RELEASING)
                finish_release(&worker->clients[i]);
        pthread_barrier_wait(&fixture.barrier);
        changed = fixture.changes != changes;
    }
    require(pass < MAX_DRAIN_PASSES);
}

/* An entry that is still waiting or releasing has missed a notification. */
static void check_idle_state(void)
{
    size_t held_bytes = 0;
    list_for_each (node, &fixture.quota.holders) {
        const struct quota_client *client = container_of(node, struct quota_client, entry.node);
        require(client->state == HOLDING);
        held_bytes += client->bytes;
    }
    require(held_bytes == budget_get_used(&fixture.pin_budget));
    require(list_is_empty(&fixture.quota.waiters));
    require(fixture.quota.reserved_bytes == 0 && fixture.quota.releasing_bytes == 0);
}

static void *run_worker(void *argument)
{
    this_worker = argument;
    for (size_t round = 0; round < ROUNDS; round++) {
        for (size_t step = 0; step < STEPS_PER_ROUND; step++)
            run_random_step(this_worker);
        run_until_idle(this_worker);
        if (this_worker == fixture.workers)
            check_idle_state();
        pthread_barrier_wait(&fixture.barrier);
    }
    return nullptr;
}

static int set_up(void **)
{
    fixture = (struct quota_fixture){.pin_budget.limit = BUDGET_BYTES};
    qp_quota_init(&fixture.quota, &fixture.pin_budget);
    for (struct quota_test_worker *worker = fixture.workers; worker < fixture.workers + WORKERS;
         worker++) {
        worker->prng.state = (uint64_t)(worker - fixture.workers) + 1;
        worker->base = event_base_new();
        worker->message_queue = message_queue_new(worker->base);
        assert_non_null(worker->message_queue);
        for (struct quota_client *client = worker->clients;
             client < worker->clients + CLIENTS_PER_WORKER; client++) {
            *client = (struct quota_client){
                .entry = {.on_available = on_available, .on_preempted = on_preempted},
                .worker = worker};
            qp_quota_entry_init(&client->entry, &fixture.quota, worker->message_queue, 0);
        }
    }
    return 0;
}

static int tear_down(void **)
{
    for (struct quota_test_worker *worker = fixture.workers; worker < fixture.workers + WORKERS;
         worker++) {
        for (struct quota_client *client = worker->clients;
             client < worker->clients + CLIENTS_PER_WORKER; client++) {
            qp_quota_start_release(&client->entry);
            qp_quota_finish_release(&client->entry);
        }
        message_queue_free(worker->message_queue);
        event_base_free(worker->base);
    }
    return 0;
}

static void assert_no_violation(void)
{
    const char *violation = fixture.violation;
    assert_string_equal(violation != nullptr ? violation : "", "");
}

static void contending_workers_lose_no_byte_and_no_notification(void **)
{
    pthread_barrier_init(&fixture.barrier, nullptr, WORKERS);
    for (size_t i = 0; i < WORKERS; i++)
        assert_int_equal(
            pthread_create(&fixture.workers[i].thread, nullptr, run_worker, &fixture.workers[i]),
            0);
    for (size_t i = 0; i < WORKERS; i++)
        pthread_join(fixture.workers[i].thread, nullptr);
    pthread_barrier_destroy(&fixture.barrier);
    assert_no_violation();
    assert_true(fixture.preemptions > 0 && fixture.rejections > 0 &&
                fixture.admitted_after_waiting > 0);
}

/* While on_available runs, a second worker releases bytes and a third acquires them. */
static void rejected_request_gets_no_callback(void **)
{
    this_worker = fixture.workers;
    struct quota_client *idle = &this_worker->clients[0];
    struct quota_client *busy = &this_worker->clients[1];
    start_client(idle, BUDGET_BYTES, 0);
    start_client(busy, 1, TRANSPORT_BUSY_BYTES);
    event_base_loop(this_worker->base, EVLOOP_NONBLOCK);
    assert_int_equal(idle->state, RELEASING);
    finish_release(idle);

    assert_true(budget_acquire(&fixture.pin_budget, BUDGET_BYTES));
    request_quota(busy);
    assert_int_equal(busy->state, IDLE);
    event_base_loop(this_worker->base, EVLOOP_NONBLOCK);
    assert_no_violation();
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(contending_workers_lose_no_byte_and_no_notification, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(rejected_request_gets_no_callback, set_up, tear_down),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
