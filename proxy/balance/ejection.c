#include "balance/ejection.h"

/* A refusal that takes this long counts as a timeout, since retrying has a visible cost. */
constexpr uint64_t SLOW_REFUSAL_MS = 100;

const char *outcome_get_fault_name(enum outcome fault)
{
    static const char *const names[OUTCOME_FAULT_COUNT] = {[OUTCOME_REFUSED] = "refused",
                                                           [OUTCOME_TIMEOUT] = "timeout",
                                                           [OUTCOME_UNAVAILABLE] = "unavailable",
                                                           [OUTCOME_DEADLINE] = "deadline"};
    return names[fault];
}

enum outcome outcome_from_refusal(uint64_t elapsed_ms)
{
    return elapsed_ms >= SLOW_REFUSAL_MS ? OUTCOME_TIMEOUT : OUTCOME_REFUSED;
}

void ejection_check_expiry(struct ejection *ejection, uint64_t now_ms)
{
    if (ejection_excludes_target(ejection) && now_ms >= ejection->until_ms)
        ejection->state =
            ejection->state == EJECTION_BACKOFF ? EJECTION_HEALTHY : EJECTION_HALF_OPEN;
}

void ejection_record_pick(struct ejection *ejection, uint64_t now_ms)
{
    if (ejection->state != EJECTION_HALF_OPEN)
        return;
    ejection->state = EJECTION_HALF_OPEN_PENDING;
    ejection->until_ms = now_ms + EJECTION_HALF_OPEN_TIMEOUT_MS;
}

bool ejection_has_history(const struct ejection *ejection, uint64_t now_ms)
{
    return ejection->state != EJECTION_HEALTHY || ejection->consecutive_failures > 0 ||
           (ejection->duration_ms > 0 && now_ms < ejection->since_ms + EJECTION_BACKOFF_RESET_MS);
}

static bool is_more_severe(const struct ejection *a, const struct ejection *b)
{
    if (ejection_is_open(a) != ejection_is_open(b))
        return ejection_is_open(a);
    return a->until_ms >= b->until_ms;
}

void ejection_merge(struct ejection *ejection, const struct ejection *other)
{
    struct ejection merged = is_more_severe(other, ejection) ? *other : *ejection;
    merged.consecutive_failures = max(ejection->consecutive_failures, other->consecutive_failures);
    merged.duration_ms = max(ejection->duration_ms, other->duration_ms);
    *ejection = merged;
}

static struct ejection_decision readmit_target(struct ejection *ejection, uint64_t now_ms)
{
    ejection->consecutive_failures = 0;
    if (!ejection_is_open(ejection))
        return (struct ejection_decision){};
    ejection->state = EJECTION_HEALTHY;
    ejection->since_ms = now_ms;
    return (struct ejection_decision){.readmitted = true};
}

static struct ejection_decision eject_target(struct ejection *ejection, uint64_t now_ms)
{
    bool resets_duration =
        !ejection_is_open(ejection) &&
        (ejection->duration_ms == 0 || now_ms - ejection->since_ms >= EJECTION_BACKOFF_RESET_MS);
    ejection->duration_ms =
        resets_duration ? EJECTION_MIN_MS : min(2 * ejection->duration_ms, EJECTION_MAX_MS);
    ejection->state = EJECTION_EJECTED;
    ejection->consecutive_failures = 0;
    ejection->since_ms = now_ms;
    ejection->until_ms = now_ms + ejection->duration_ms;
    return (struct ejection_decision){.ejected_ms = ejection->duration_ms};
}

/* A fast refusal is cheap and the target may restart at any moment, so this backoff never grows. */
static void start_backoff(struct ejection *ejection, uint64_t now_ms)
{
    if (ejection_is_open(ejection))
        ejection->since_ms = now_ms;
    ejection->state = EJECTION_BACKOFF;
    ejection->until_ms = now_ms + EJECTION_MIN_MS;
}

struct ejection_decision ejection_record_sample(struct ejection *ejection,
                                                const struct ejection_sample *sample, bool is_last)
{
    enum outcome outcome = sample->outcome;
    if (outcome == OUTCOME_NONE || sample->start_ms < ejection->since_ms)
        return (struct ejection_decision){};
    if (outcome == OUTCOME_SUCCESS)
        return readmit_target(ejection, sample->now_ms);
    if (ejection->state == EJECTION_EJECTED) /* picked as a last resort, not while half-open */
        return (struct ejection_decision){};
    if (outcome == OUTCOME_REFUSED) {
        start_backoff(ejection, sample->now_ms);
        return (struct ejection_decision){};
    }
    ejection->consecutive_failures += ejection->consecutive_failures < EJECTION_FAILURE_THRESHOLD;
    if (outcome != OUTCOME_TIMEOUT && !ejection_is_open(ejection) &&
        ejection->consecutive_failures < EJECTION_FAILURE_THRESHOLD)
        return (struct ejection_decision){};
    return is_last ? readmit_target(ejection, sample->now_ms)
                   : eject_target(ejection, sample->now_ms);
}
