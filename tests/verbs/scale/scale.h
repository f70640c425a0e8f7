/* A fixture with many real links between many workers, on the verbs double and a virtual clock.
 * Each link has one stream, and every byte is verified in both directions. */
#pragma once
#include "../fake_tcp.h"
#include "../worker.h"

constexpr int SCALE_WORKERS = 101;
constexpr int SCALE_PAIRS = 1000;

/* A pinned memory limit whose UD share covers only the smallest UD queue pair. */
constexpr size_t SCALE_SMALL_LIMIT = KIB(512);

constexpr uint64_t SCALE_NS_PER_MS = 1000000;

enum scale_transport {
    ON_NO_TRANSPORT,
    ON_TCP,
    ON_UD,
    ON_RC
};

struct scale_worker {
    struct verbs_worker verbs;
    struct link_settings settings; /* initialized with its first link */
    struct budget window_budget;
    uint64_t features;
    struct list endpoints;
    uint64_t tick_at_ns;
};

struct scale_endpoint {
    struct list node;
    struct scale_worker *worker;
    struct scale_endpoint *peer;
    bool is_initiator;
    struct link *link; /* nullptr after it closes */
    struct fake_tcp tcp;
    struct loop_task flush_task, deliver_task;
    struct mux_stream stream;
    uint64_t bytes_to_send, sent, received; /* cumulative stream offsets */
    size_t bytes_per_tick;                  /* added to `bytes_to_send` on each tick */
    size_t frame_max;                       /* the payload limit per frame, or 0 for none */
    bool changed, opened, on_rc;
    size_t rc_grant_count; /* transitions to ON_RC */
};

struct scale_pair {
    struct scale_endpoint initiator, responder;
};

struct scale_fixture {
    uint64_t seed;
    struct scale_worker workers[SCALE_WORKERS];
    struct scale_pair pairs[SCALE_PAIRS];
    size_t worker_count, pair_count;

    /* The test may change these before its first link. */
    bool encrypted, tcp_enabled;
    bool allow_link_close; /* if false, a link that closes unexpectedly fails the test */
    uint64_t step_ns;      /* virtual time for one loop iteration of all workers */

    uint64_t idle_step_ns;
    size_t warnings;
};

extern struct scale_fixture scale;

#define scale_require(condition)                                                                   \
    do {                                                                                           \
        if (!(condition))                                                                          \
            scale_fail(#condition, __FILE__, __LINE__);                                            \
    } while (0)
void scale_fail(const char *condition, const char *file, int line);

#define scale_for_each(pair)                                                                       \
    for (struct scale_pair * (pair) = scale.pairs; (pair) < scale.pairs + scale.pair_count;        \
         (pair)++)

/* Calls scale_stop() first. */
void scale_start(uint64_t seed, const struct device_model *model, int device_count);

/* Closes all links and stops all workers. Fails the test if an object or pinned byte leaks. */
void scale_stop(void);

/* Adds a process with one worker on fake.hosts[host]. The test may change the worker's settings
 * before its first link. */
struct scale_worker *scale_add_process(size_t host, size_t pinned_limit);
/* The same with `queue_pairs = datagram`. */
struct scale_worker *scale_add_ud_process(size_t host, size_t pinned_limit);
/* Adds a worker to the process of `first`. */
struct scale_worker *scale_add_worker(struct scale_worker *first);

struct scale_pair *scale_add_link(struct scale_worker *initiator, struct scale_worker *responder);
/* Adds two UD-only processes, and `count` links between them. */
void scale_add_ud_links(size_t count, size_t pinned_limit);
void scale_remove_link(struct scale_pair *pair);

/* Queues `forward_bytes` at the initiator and `reverse_bytes` at the responder. */
void scale_send_bytes(struct scale_pair *pair, size_t forward_bytes, size_t reverse_bytes);
/* Does the same on every tick. */
void scale_set_send_rate(struct scale_pair *pair, size_t forward_bytes, size_t reverse_bytes);

uint64_t scale_get_time_ms(void);
void scale_run_step(void);
void scale_run_ms(uint64_t ms);

/* Each runs steps until its condition is true, and fails the test after `timeout_ms`.
 * scale_wait_for_delivery() first sets all send rates to 0. */
void scale_wait_for_delivery(uint64_t timeout_ms);
void scale_wait_for_transport(const struct scale_pair *pair, enum scale_transport transport,
                              uint64_t timeout_ms);
void scale_wait_for_rdma(uint64_t timeout_ms);

/* Returns ON_NO_TRANSPORT if the endpoints of `pair` report different transports. */
enum scale_transport scale_get_transport(const struct scale_pair *pair);
size_t scale_count_links(enum scale_transport transport);

/* Returns the sum over both endpoints of every open link. */
struct link_counters scale_sum_counters(void);

/* Fails the test if there was a failover, a queue pair error or a logged warning. */
void scale_require_no_failures(void);

/* Runs `scenario` for `percent` of VERBS_SEEDS, each time on a new fixture with one UD-capable
 * device per host. */
void scale_run_seeds(unsigned percent, void (*scenario)(void));

int scale_teardown(void **state);
#define scale_test(test) cmocka_unit_test_teardown(test, scale_teardown)

/* The test groups. Each returns its number of failed tests. */
int run_ud_transport_tests(void);
int run_scale_failure_tests(void);
int run_qp_quota_tests(void);
