/* balance/balancer.h: picks a target for each request, by a policy. It never picks the same target
 * twice for one request, and picks an ejected or unhealthy one only if no other is ready. A pick's
 * cost grows only with the number of targets skipped. No I/O and no clock; not thread-safe. */
#pragma once
#include "balance/ejection.h"

constexpr int BALANCER_ATTEMPTS_MAX = 8;

/* BALANCER_LEAST_LOAD compares a window of this many ready targets, which moves with each pick. */
constexpr int BALANCER_COMPARED_MAX = 8;

enum balancer_policy {
    BALANCER_ROUND_ROBIN,  /* weighted round robin */
    BALANCER_LEAST_LOAD,   /* the lowest load divided by weight */
    BALANCER_FIRST,        /* the highest weight, then the lowest index in the caller's array */
    BALANCER_STICKY_FIRST, /* the current target until it fails; then as BALANCER_FIRST */
    BALANCER_STICKY        /* the current target until it fails; then by rendezvous hash */
};

/* Zeroed means round robin. All pointers are borrowed. */
struct balancer_config {
    enum balancer_policy policy;
    size_t (*get_load)(const void *user); /* of a ready target; for BALANCER_LEAST_LOAD */
    /* Optional. True if a target will be ready soon. A request's first pick then returns nullptr
     * instead of an ejected or unhealthy target, and under BALANCER_FIRST and the sticky policies
     * instead of any later one. */
    bool (*is_connecting)(const void *user);
    /* Optional. True if a ready target has reported that it would refuse the request. */
    bool (*is_reported_unhealthy)(const void *user, const void *context);
    const void *context;
    uint64_t seed; /* of the rendezvous hash */
    /* For the sticky policies: the current target's `key`. Other threads' balancers may share it.
     */
    _Atomic uint64_t *sticky_key;
};

struct balancer_target {
    uint64_t id;     /* identifies the target across balancer_set_targets() calls */
    void *user;      /* not nullptr */
    uint64_t key;    /* identifies it across threads and processes; not 0 */
    uint32_t weight; /* 0 means 1 */
    bool preferred;  /* other targets are picked only if no preferred one is available */

    /* Private. */
    struct ejection ejection;
    uint64_t rank;
    int64_t credit;
    size_t position;     /* of this target in rank order */
    size_t ranked_index; /* in targets[i]: the index of the target whose position is i */
};

/* The range of positions of either the preferred targets or the others. */
struct balancer_priority_level {
    size_t first, count, next;
    uint32_t round_weight;      /* the highest weight available in the previous round */
    uint32_t next_round_weight; /* the same so far in this round */
};

/* A zeroed balancer is empty. The owner may read it, and may set `config` before it sets targets.
 */
struct balancer {
    struct balancer_config config;
    struct balancer_target *targets; /* sorted by id */
    size_t count;
    struct balancer_priority_level levels[2];
    size_t sticky_index;  /* where the search for the sticky target starts */
    size_t ejected_count; /* targets that are not EJECTION_HEALTHY */
    size_t failing_count; /* those, and targets whose latest request failed */
    uint64_t now_ms;      /* of the latest balancer_expire_ejections() */
};

/* The targets picked for one request. `count` starts at 0; lowering it undoes the latest picks. */
struct balancer_attempts {
    uint64_t ids[BALANCER_ATTEMPTS_MAX];
    size_t count;
};

/* Returns true if the target with this `user` can accept a request now. */
typedef bool balancer_ready_fn(const void *user);

/* Borrows and sorts `targets`, removing duplicate ids. Ids that were already present keep their
 * ejection state. The caller may free the previous array afterwards. */
void balancer_set_targets(struct balancer *balancer, struct balancer_target *targets, size_t count);

/* Call right after balancer_set_targets(). Copies the ejection state of each id from `previous`,
 * whose `user` pointers may dangle. */
void balancer_inherit_ejections(struct balancer *balancer, const struct balancer *previous);

/* `target` is an element of balancer->targets. */
void balancer_set_ejection(struct balancer *balancer, struct balancer_target *target,
                           const struct ejection *ejection);

/* Picks a ready target that is not in `attempts` and adds it. Returns its `user`, or nullptr. */
void *balancer_pick_target(struct balancer *balancer, struct balancer_attempts *attempts,
                           balancer_ready_fn *is_ready);

/* Returns false if recording `outcome` would have no effect, which saves most requests from
 * reading the clock. */
static inline bool balancer_needs_outcome(const struct balancer *balancer, enum outcome outcome)
{
    return outcome < OUTCOME_FAULT_COUNT ||
           (outcome == OUTCOME_SUCCESS && balancer->failing_count > 0);
}

/* Records `sample` for the target `id` and sets *decision. Returns the target's `user`, or nullptr,
 * with *decision unchanged, if there is no such target. */
void *balancer_record_outcome(struct balancer *balancer, uint64_t id,
                              const struct ejection_sample *sample, balancer_ready_fn *is_ready,
                              struct ejection_decision *decision);

/* Advances the ejection timers to `now_ms`. Needed before a pick only if `ejected_count` > 0. */
void balancer_expire_ejections(struct balancer *balancer, uint64_t now_ms);
