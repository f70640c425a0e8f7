/* balance/ejection.h: outlier ejection for one peer or backend: a circuit breaker driven by the
 * outcomes of its requests. No clock; not thread-safe.
 *
 *              fast refusal                expiry
 *   HEALTHY ────────────────▶ BACKOFF ────────────────▶ HEALTHY
 *    │ timeout, or consecutive failures
 *    ▼           expiry                    picked                          success
 *   EJECTED ────────────────▶ HALF_OPEN ───────────▶ HALF_OPEN_PENDING ────────────▶ HEALTHY
 *    ▲                            ▲───── no outcome in time ───┤
 *    └──────────────── failure: the duration doubles ──────────┘
 */
#pragma once
#include "base/util.h"

constexpr uint32_t EJECTION_MIN_MS = 1000;
constexpr uint32_t EJECTION_MAX_MS = 64000;
constexpr uint32_t EJECTION_FAILURE_THRESHOLD = 5;
constexpr uint32_t EJECTION_HALF_OPEN_TIMEOUT_MS = 5000;

/* After this long without an ejection, the duration returns to EJECTION_MIN_MS. */
constexpr uint32_t EJECTION_BACKOFF_RESET_MS = 60000;

/* The result of a request. The faults come first; their names are metric labels. */
enum outcome {
    OUTCOME_REFUSED,     /* refused immediately, so that a retry elsewhere costs little */
    OUTCOME_TIMEOUT,     /* refused or failed only after a delay */
    OUTCOME_UNAVAILABLE, /* a call got the status UNAVAILABLE, or was reset */
    OUTCOME_DEADLINE,    /* a call got no response before its deadline */
    OUTCOME_SUCCESS,
    OUTCOME_NONE /* no information about the target's health */
};

constexpr enum outcome OUTCOME_FAULT_COUNT = OUTCOME_SUCCESS;

const char *outcome_get_fault_name(enum outcome fault);

/* Returns OUTCOME_REFUSED or OUTCOME_TIMEOUT, depending on `elapsed_ms`. */
enum outcome outcome_from_refusal(uint64_t elapsed_ms);

/* Wire values of a hot restart. */
enum ejection_state {
    EJECTION_HEALTHY,
    EJECTION_BACKOFF,
    EJECTION_EJECTED,
    EJECTION_HALF_OPEN,
    EJECTION_HALF_OPEN_PENDING
};

/* Zeroed is healthy. Other modules may read it. */
struct ejection {
    enum ejection_state state;
    uint32_t consecutive_failures;
    uint32_t duration_ms; /* of the latest ejection; 0 before the first */
    uint64_t since_ms;    /* the start of that ejection, or its end once it is over */
    uint64_t until_ms;    /* the expiry of `state` */
};

struct ejection_sample {
    enum outcome outcome;
    uint64_t start_ms; /* a request that started before `since_ms` is ignored */
    uint64_t now_ms;
};

/* The effect of one sample. Zeroed means none. */
struct ejection_decision {
    uint32_t ejected_ms; /* the duration of an ejection that has just started */
    bool readmitted;     /* an ejection has just ended */
};

/* True if the target should be picked only when no other is available. */
static inline bool ejection_excludes_target(const struct ejection *ejection)
{
    return ejection->state != EJECTION_HEALTHY && ejection->state != EJECTION_HALF_OPEN;
}

/* True from an ejection until a request succeeds or is refused quickly. */
static inline bool ejection_is_open(const struct ejection *ejection)
{
    return ejection->state != EJECTION_HEALTHY && ejection->state != EJECTION_BACKOFF;
}

/* False if `ejection` behaves like a zeroed one from `now_ms` on. */
bool ejection_has_history(const struct ejection *ejection, uint64_t now_ms);

/* Combines two workers' views of one target: `ejection` becomes the more severe. */
void ejection_merge(struct ejection *ejection, const struct ejection *other);

/* Call before a pick, unless the state is EJECTION_HEALTHY. */
void ejection_check_expiry(struct ejection *ejection, uint64_t now_ms);

void ejection_record_pick(struct ejection *ejection, uint64_t now_ms);

/* `is_last` means that no other healthy target is ready; such a target is never ejected. */
struct ejection_decision ejection_record_sample(struct ejection *ejection,
                                                const struct ejection_sample *sample, bool is_last);
