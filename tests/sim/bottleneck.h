/* The bandwidth simulator: two real links over a network with a bandwidth, a delay and a buffer.
 * Time jumps from one event to the next and payload is never copied, so high bandwidths are cheap.
 */
#pragma once
#include "link/link.h"

#define US(n) ((uint64_t)(n) * 1000)
#define MS(n) ((uint64_t)(n) * 1000000)

constexpr size_t BOTTLENECK_REPLAY_BYTES = MIB(4);
constexpr size_t BOTTLENECK_WINDOW_BYTES = MIB(2);

struct bottleneck_params {
    uint64_t bytes_per_s, round_trip_ns;
    size_t buffer_bytes; /* of the network, before the bottleneck */
    size_t budget_bytes; /* the window budget of each endpoint */
    bool paced; /* implements limit_burst, like tcp; otherwise only the replay log bounds the queue
                 */
};

/* A link, its transport, and the outgoing direction of the network. */
struct bottleneck_endpoint {
    struct transport transport;
    struct sim_bottleneck *bottleneck;
    struct link_settings settings;
    struct budget window_budget;
    struct link *link;
    bool needs_flush, blocked;
    size_t unsent_max, record_max;
    uint64_t tick_at_ns, wire_free_at_ns;
    struct list records;
};

typedef bool bottleneck_open_fn(struct sim_bottleneck *bottleneck,
                                const struct mux_open_params *open);

struct sim_bottleneck {
    struct bottleneck_params params;
    struct bottleneck_endpoint endpoints[2]; /* the initiator first */
    bottleneck_open_fn *on_open;
    uint64_t now_ns;
};

/* Returns with the link up. */
void bottleneck_start(struct sim_bottleneck *bottleneck, const struct bottleneck_params *params,
                      bottleneck_open_fn *on_open);

/* Advances the clock by `ns`. Fails the test if a link closes. */
void bottleneck_run(struct sim_bottleneck *bottleneck, uint64_t ns);

void bottleneck_stop(struct sim_bottleneck *bottleneck);

/* Convert between bytes and time at params.bytes_per_s. */
uint64_t bottleneck_get_transfer_ns(const struct sim_bottleneck *bottleneck, uint64_t bytes);
uint64_t bottleneck_get_capacity_bytes(const struct sim_bottleneck *bottleneck, uint64_t ns);
