/* health/health_state.h: the results of one service's health check, in the form that outlasts a
 * reload or a hot restart. Not thread-safe. */
#pragma once
#include "egress/backend_health.h"
#include "net/address_map.h"

struct health_record {
    struct address_entry entry;
    enum backend_health status;
    uint8_t consecutive_mismatches; /* results that differ from `status` */
    bool was_ever_healthy;
    bool is_provisional; /* it passed a different check, so the next result decides */
    struct error failure_reason;
};

/* Initialize `records` with address_map_init(), and free it with address_map_clear(). */
struct health_state {
    struct address_map records; /* each begins with a struct health_record */
    uint64_t probe_hash;        /* of the settings that define when a probe passes */
    bool all_unhealthy;
};

/* Copies `source` into the empty `state`, as entries of `entry_size` bytes. An address that has no
 * result is omitted, as is one for which there is no memory. */
void health_state_copy(struct health_state *state, const struct health_state *source,
                       size_t entry_size);
