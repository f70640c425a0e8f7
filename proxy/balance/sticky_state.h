/* balance/sticky_state.h: the current peer of a sticky route, shared by all workers. Thread-safe.
 */
#pragma once
#include "net/address.h"

struct sticky_state {
    _Atomic uint64_t key; /* see balancer_config.sticky_key */
    uint64_t seed;        /* for rendezvous hashing */
    _Atomic unsigned ref_count;
};

/* Returns a state with one reference, or nullptr when out of memory. The seed depends only on the
 * network namespace and `listen`, so a restarted proxy selects the same peer. */
struct sticky_state *sticky_state_new(const struct endpoint *listen);

/* Both accept nullptr. */
struct sticky_state *sticky_state_ref(struct sticky_state *state);
void sticky_state_unref(struct sticky_state *state);
