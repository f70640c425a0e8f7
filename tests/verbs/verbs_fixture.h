/* A fixture with pairs of RC transports between two workers. It drives them as a link does, but
 * sends no heartbeats, so a lost wakeup stalls the test. */
#pragma once
#include "mux/replay_log.h"
#include "worker.h"

constexpr int FIXTURE_PAIRS = 24;

struct verbs_endpoint {
    struct verbs_worker *worker;
    struct verbs_endpoint *peer;
    struct transport *transport;
    struct transport_counters counters;
    struct replay_memory memory;
    struct replay_log replay;
    struct loop_task flush_task;
    uint64_t bytes_to_send, sent, acked, received, ack_sent; /* cumulative offsets */
    size_t chunk_max;                    /* the largest single write to `replay` */
    uint8_t params[TRANSPORT_OFFER_MAX]; /* the offer or answer, until the peer receives it */
    size_t params_len;
    bool ready, failed;
    enum transport_failure failure_kind;
    struct error failure;
};

struct verbs_pair {
    struct verbs_endpoint initiator, responder;
};

struct verbs_fixture {
    struct verbs_worker workers[FAKE_HOSTS]; /* workers[0] is the initiator */
    struct verbs_pair pairs[FIXTURE_PAIRS];
    bool encrypt;
};

extern struct verbs_fixture fixture;

/* Calls fixture_stop() first. The test may change the workers' settings and the double's devices
 * before it connects. */
void fixture_start(uint64_t seed, const struct device_model *model, int device_count);

/* Fails the test if an object or pinned byte leaks. */
void fixture_stop(void);

/* Creates the initiator's transport, without running the loops. */
void fixture_dial(struct verbs_pair *pair);
/* Queues `forward_bytes` at the initiator and `reverse_bytes` at the responder. */
void fixture_send(struct verbs_pair *pair, size_t forward_bytes, size_t reverse_bytes);

/* These three run both workers until idle, and return false if an endpoint of `pair` has failed. */
bool fixture_run_until_idle(struct verbs_pair *pair);
bool fixture_connect(struct verbs_pair *pair);
/* Calls fixture_send(), and checks that all bytes arrive. */
bool fixture_transfer(struct verbs_pair *pair, size_t forward_bytes, size_t reverse_bytes);

/* Retries as a link does. Returns the number of failed attempts. */
size_t fixture_connect_with_retries(struct verbs_pair *pair);

void fixture_run_steps(size_t count);
/* Advances the virtual clock by `ms`, without ticks. */
void fixture_advance_ms(uint64_t ms);
/* Ticks both transports, and requests a replay capacity of `requested` bytes. */
void fixture_tick(struct verbs_pair *pair, size_t requested);
/* Does not run the loops. */
void fixture_destroy_transport(struct verbs_endpoint *endpoint);
void fixture_disconnect(struct verbs_pair *pair);

/* Returns the initiator's error text if it has failed, and otherwise the responder's. */
const char *fixture_get_failure(const struct verbs_pair *pair);

/* Each test starts with one mlx5 RoCE device per host. */
int fixture_setup(void **state);
int fixture_teardown(void **state);
#define fixture_test(test) cmocka_unit_test_setup_teardown(test, fixture_setup, fixture_teardown)
