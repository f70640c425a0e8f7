#include "balance/outlier_stats.h"

#include "base/string_util.h"

#include <assert.h>
#include <stdlib.h>

/* Covers the half-open period, so that a target that keeps failing is shown as ejected throughout.
 */
constexpr uint64_t SHOWN_AFTER_EXPIRY_MS = 2 * (uint64_t)EJECTION_HALF_OPEN_TIMEOUT_MS;

static struct outlier *find_outlier(const struct outlier_stats *stats,
                                    const struct address *address)
{
    for (size_t i = 0; i < stats->count; i++)
        if (address_equal(&stats->entries[i].address, address))
            return &stats->entries[i];
    return nullptr;
}

static struct outlier *find_least_recent(const struct outlier_stats *stats)
{
    struct outlier *oldest = stats->entries;
    assert(oldest != nullptr);
    for (size_t i = 1; i < stats->count; i++)
        if (stats->entries[i].last_fault_ms < oldest->last_fault_ms)
            oldest = &stats->entries[i];
    return oldest;
}

/* Reuses the least recent entry if `stats` is full. Returns nullptr when out of memory. */
static struct outlier *allocate_entry(struct outlier_stats *stats)
{
    if (stats->count == OUTLIER_STATS_MAX)
        return find_least_recent(stats);
    struct outlier *entries = realloc(stats->entries, (stats->count + 1) * sizeof *entries);
    if (entries == nullptr)
        return nullptr;
    stats->entries = entries;
    return &entries[stats->count++];
}

static struct outlier *find_or_add_outlier(struct outlier_stats *stats,
                                           const struct address *address, const char *name)
{
    struct outlier *outlier = find_outlier(stats, address);
    if (outlier == nullptr) {
        outlier = allocate_entry(stats);
        if (outlier == nullptr)
            return nullptr;
        *outlier = (struct outlier){.address = *address};
    }
    if (name[0] != '\0')
        string_copy(outlier->name, sizeof outlier->name, name);
    return outlier;
}

void outlier_stats_record(struct outlier_stats *stats, const struct address *address,
                          const char *name, const struct ejection_sample *sample,
                          struct ejection_decision decision)
{
    bool is_fault = sample->outcome < OUTCOME_FAULT_COUNT;
    struct outlier *outlier =
        is_fault ? find_or_add_outlier(stats, address, name) : find_outlier(stats, address);
    if (outlier == nullptr)
        return;
    if (is_fault) {
        outlier->faults[sample->outcome]++;
        outlier->last_fault_ms = sample->now_ms;
    }
    if (decision.ejected_ms > 0) {
        outlier->ejections++;
        outlier->ejected_until_ms = sample->now_ms + decision.ejected_ms + SHOWN_AFTER_EXPIRY_MS;
    } else if (decision.readmitted) {
        outlier->ejected_until_ms = 0;
    }
}

void outlier_stats_restore_ejection(struct outlier_stats *stats, const struct address *address,
                                    const char *name, const struct ejection *ejection)
{
    struct outlier *outlier =
        ejection_is_open(ejection) ? find_or_add_outlier(stats, address, name) : nullptr;
    if (outlier == nullptr)
        return;
    outlier->last_fault_ms = ejection->since_ms;
    outlier->ejected_until_ms = ejection->since_ms + ejection->duration_ms + SHOWN_AFTER_EXPIRY_MS;
}

void outlier_stats_merge(struct outlier_stats *sum, const struct outlier_stats *addend,
                         uint64_t now_ms)
{
    for (size_t i = 0; addend != nullptr && i < addend->count; i++) {
        const struct outlier *source = &addend->entries[i];
        if (now_ms >= source->last_fault_ms + OUTLIER_RETENTION_MS)
            continue;
        struct outlier *merged = find_or_add_outlier(sum, &source->address, source->name);
        if (merged == nullptr)
            return;
        for (size_t fault = 0; fault < OUTCOME_FAULT_COUNT; fault++)
            merged->faults[fault] += source->faults[fault];
        merged->ejections += source->ejections;
        merged->last_fault_ms = max(merged->last_fault_ms, source->last_fault_ms);
        merged->ejected |= now_ms < source->ejected_until_ms;
    }
}

void outlier_stats_deinit(struct outlier_stats *stats)
{
    free(stats->entries);
    *stats = (struct outlier_stats){};
}
