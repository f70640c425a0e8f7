#include "worker.h"

#include <event2/event.h>

void verbs_worker_start(struct verbs_worker *worker, struct fake_host *host)
{
    *worker = (struct verbs_worker){.host = host,
                                    .settings = {.gid_index = -1,
                                                 .ack_timeout_us = 100000,
                                                 .retries = 7,
                                                 .slots = 16,
                                                 .slot_bytes = KIB(8),
                                                 .bulk = true},
                                    .pinned.limit = MIB(8)};
    qp_quota_init(&worker->quota, &worker->pinned);
    worker->process_quota = &worker->quota;
    verbs_worker_enter(worker);
    loop_init(&worker->loop, event_base_new(), 0);
}

void verbs_worker_stop(struct verbs_worker *worker)
{
    verbs_worker_enter(worker);
    fake_on_worker = false; /* a worker may block during shutdown */
    if (worker->driver != nullptr)
        worker->driver->destroy(worker->driver);
    event_base_free(worker->loop.base);
    assert_int_equal(budget_get_used(&worker->pinned), 0);
    if (fake.sleeps_on_worker > 0)
        fail_msg("a worker called %s, which can sleep", fake.first_sleep_on_worker);
}

void verbs_worker_enter(struct verbs_worker *worker)
{
    fake.current_host = worker->host;
    fake_on_worker = true;
}

struct transport_driver *verbs_worker_get_driver(struct verbs_worker *worker)
{
    verbs_worker_enter(worker);
    if (worker->driver == nullptr)
        worker->driver = rdma_driver_new(&worker->loop, &worker->settings, worker->process_quota);
    assert_non_null(worker->driver);
    return worker->driver;
}

static uint64_t get_time_us(void *user)
{
    return 1 + ((struct verbs_worker *)user)->host->now_ns / 1000;
}

static uint32_t apply_no_jitter(void *, uint32_t ms)
{
    return ms;
}

struct link_settings verbs_worker_make_link_settings(struct verbs_worker *worker,
                                                     struct budget *window_budget)
{
    struct transport_driver *driver = verbs_worker_get_driver(worker);
    return (struct link_settings){
        .transports = {.kinds = {TRANSPORT_RDMA}, .count = 1},
        .drivers = {[TRANSPORT_RDMA] = driver,
                    [TRANSPORT_DATAGRAM] = rdma_driver_get_ud_driver(driver)},
        .loop = &worker->loop,
        .features = LINK_FEATURES,
        .failover_ms = 3000,
        .resume_ms = 15000,
        .stream_window_bytes = MIB(2),
        .replay_bytes = MIB(4),
        .rekey_bytes = UINT64_C(16) << 30,
        .window_budget = window_budget,
        .get_time_us = get_time_us,
        .add_jitter = apply_no_jitter,
        .user = worker,
    };
}

bool verbs_worker_run_iteration(struct verbs_worker *worker)
{
    verbs_worker_enter(worker);
    event_base_loop(worker->loop.base, EVLOOP_ONCE | EVLOOP_NONBLOCK);
    return loop_finish_iteration(&worker->loop);
}
