/* A worker on one of the double's hosts: an event loop and an RDMA driver. */
#pragma once
#include "double/double.h"
#include "link/settings.h"
#include "rdma/driver.h"

struct verbs_worker {
    struct fake_host *host;
    struct loop loop;
    struct rdma_settings settings;
    struct budget pinned;
    struct qp_quota quota;
    struct qp_quota *process_quota;  /* `quota`, or that of a worker that outlives this one */
    struct transport_driver *driver; /* nullptr until verbs_worker_get_driver() */
};

/* Uses the proxy's default settings, except for no RNR retries and an 8 MiB pinned memory limit.
 * The test may change them before verbs_worker_get_driver(). */
void verbs_worker_start(struct verbs_worker *worker, struct fake_host *host);

/* Call it after destroying the worker's transports. Fails the test if `pinned` is still in use, or
 * if any worker made a call that can sleep. */
void verbs_worker_stop(struct verbs_worker *worker);

/* Makes the following calls count as made by `worker`, on its host. */
void verbs_worker_enter(struct verbs_worker *worker);

/* Calls verbs_worker_enter(), and creates the driver on first use. */
struct transport_driver *verbs_worker_get_driver(struct verbs_worker *worker);

/* Returns the proxy's default settings, but with RDMA only and no jitter. Creates the driver. */
struct link_settings verbs_worker_make_link_settings(struct verbs_worker *worker,
                                                     struct budget *window_budget);

/* Runs one non-blocking iteration of the loop. Returns true if the loop would now sleep. */
bool verbs_worker_run_iteration(struct verbs_worker *worker);
