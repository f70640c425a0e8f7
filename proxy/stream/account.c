#include "stream/account.h"

#include "base/clock.h"
#include "base/string_util.h"

#include <stdatomic.h>
#include <stdlib.h>

struct stream_limit {
    size_t max_streams;
    atomic_size_t open_count;
    atomic_uint ref_count;
};

const uint64_t account_open_bounds_us[ACCOUNT_OPEN_BUCKETS - 1] = {
    100, 250, 500, 1000, 5000, 25000, 100000, 1000000, 5000000};

void account_stats_add(struct account_stats *sum, const struct account_stats *addend)
{
    for (size_t i = 0; addend != nullptr && i < sizeof *sum / sizeof(uint64_t); i++)
        ((uint64_t *)sum)[i] += ((const uint64_t *)addend)[i];
}

uint64_t account_stats_count_resets(const struct account_stats *stats)
{
    uint64_t total = 0;
    for (size_t reason = 0; reason < MUX_REASON_COUNT; reason++)
        total += stats->resets[reason];
    return total;
}

struct stream_limit *stream_limit_new(size_t max_streams)
{
    struct stream_limit *limit = malloc(sizeof *limit);
    if (limit != nullptr)
        *limit = (struct stream_limit){.max_streams = max_streams, .ref_count = 1};
    return limit;
}

struct stream_limit *stream_limit_ref(struct stream_limit *limit)
{
    if (limit != nullptr)
        atomic_fetch_add(&limit->ref_count, 1);
    return limit;
}

void stream_limit_unref(struct stream_limit *limit)
{
    if (limit != nullptr && atomic_fetch_sub(&limit->ref_count, 1) == 1)
        free(limit);
}

static bool stream_limit_try_add(struct stream_limit *limit)
{
    size_t open_count = atomic_load(&limit->open_count);
    do {
        if (open_count >= limit->max_streams)
            return false;
    } while (!atomic_compare_exchange_weak(&limit->open_count, &open_count, open_count + 1));
    return true;
}

struct account *account_new(struct worker_context *context, const char *kind, const char *name)
{
    struct account *account = malloc(sizeof *account);
    if (account == nullptr)
        return nullptr;
    *account = (struct account){.context = context, .kind = kind, .ref_count = 1};
    string_copy(account->name, sizeof account->name, name);
    return account;
}

struct account *account_ref(struct account *account)
{
    account->ref_count++;
    return account;
}

void account_unref(struct account *account)
{
    if (account == nullptr || --account->ref_count > 0)
        return;
    rate_limit_unref(account->rate_limit);
    stream_limit_unref(account->stream_limit);
    outlier_stats_deinit(&account->outliers);
    free(account);
}

void account_set_rate(struct account *account, struct rate_limit *rate)
{
    rate_limit_ref(rate);
    rate_limit_unref(account->rate_limit);
    account->rate_limit = rate;
}

void account_set_limit(struct account *account, struct stream_limit *limit)
{
    struct stream_limit *previous = account->stream_limit;
    /* Keep an equal limit: a reload reaches the workers one at a time, so a new counter would
     * briefly miss the streams of the others. */
    if (previous != nullptr && limit != nullptr && previous->max_streams == limit->max_streams)
        return;
    if (previous != nullptr)
        previous->open_count -= account->stats.streams;
    if (limit != nullptr)
        limit->open_count += account->stats.streams;
    account->stream_limit = stream_limit_ref(limit);
    stream_limit_unref(previous);
}

void account_record_ejection_sample(struct account *account, const struct address *address,
                                    const char *name, const struct ejection_sample *sample,
                                    struct ejection_decision decision)
{
    outlier_stats_record(&account->outliers, address, name, sample, decision);
    const char *separator = name[0] != '\0' ? " " : "";
    if (decision.ejected_ms > 0)
        log_limited(&account->ejection_log_limit, "%s %s: %s%s%s is ejected for %u s (%s)",
                    account->kind, account->name, name, separator, address_format(address).text,
                    decision.ejected_ms / 1000, outcome_get_fault_name(sample->outcome));
    else if (decision.readmitted)
        log_info("%s %s: %s%s%s is no longer ejected", account->kind, account->name, name,
                 separator, address_format(address).text);
}

void account_record_open_latency(struct account *account, uint64_t latency_us)
{
    size_t bucket = 0;
    while (bucket < COUNT_OF(account_open_bounds_us) && latency_us > account_open_bounds_us[bucket])
        bucket++;
    account->stats.open_buckets[bucket]++;
    account->stats.open_sum_us += latency_us;
}

void account_record_reset(struct account *account, const struct mux_reset *reset)
{
    account->stats.resets[reset->reason]++;
    if (reset->reason == MUX_LOCAL_RESET || reset->reason == MUX_REMOTE_RESET)
        return;
    log_limited(&account->reset_log_limits[reset->reason], "%s%s%s: stream reset (%s): %s",
                account->kind, account->name[0] != '\0' ? " " : "", account->name,
                mux_reason_get_name(reset->reason),
                reset->text != nullptr ? reset->text : "no cause given");
}

/* Returns nullptr on success, or the message for the limit that was reached. */
static const char *acquire_stream_slot(struct account *account)
{
    if (!budget_acquire(account->context->stream_budget, 1))
        return "too many streams are open (max_streams)";
    if (account->stream_limit == nullptr || stream_limit_try_add(account->stream_limit))
        return nullptr;
    budget_release(account->context->stream_budget, 1);
    return "the service has too many streams open (its max_streams)";
}

bool stream_info_init(struct stream_info *info, struct account *account,
                      const struct stream_info_ops *ops, struct mux_reset *rejection)
{
    const char *rejection_text = acquire_stream_slot(account);
    if (rejection_text != nullptr) {
        *rejection = (struct mux_reset){.reason = MUX_OVERLOADED, .text = rejection_text};
        account_record_reset(account, rejection);
        return false;
    }
    *info = (struct stream_info){.ops = ops,
                                 .account = account_ref(account),
                                 .started_us = clock_now_us(),
                                 .last_activity_s = clock_coarse_s()};
    stream_registry_add(&account->context->registry, &info->node);
    account->stats.streams++;
    account->stats.streams_total++;
    account->context->active_count++;
    return true;
}

void stream_info_set_client(struct stream_info *info, struct ip_port client)
{
    info->client = client;
}

void stream_info_set_address(struct stream_info *info, const struct address *address)
{
    struct stream_registry *registry = &info->account->context->registry;
    stream_registry_unref_address(registry, info->address);
    info->address = stream_registry_intern_address(registry, address);
}

void stream_info_set_uses_fallback(struct stream_info *info, bool uses_fallback)
{
    info->account->stats.fallback_streams -= info->uses_fallback;
    info->uses_fallback = uses_fallback;
    info->account->stats.fallback_streams += info->uses_fallback;
}

void stream_info_record_failure(struct stream_info *info, const struct mux_reset *reset)
{
    if (info->failed)
        return;
    info->failed = true;
    info->reset_reason = reset->reason;
    account_record_reset(info->account, reset);
}

void stream_info_deinit(struct stream_info *info)
{
    struct account *account = info->account;
    stream_registry_remove(&account->context->registry, &info->node);
    stream_registry_unref_address(&account->context->registry, info->address);
    account->stats.streams--;
    stream_info_set_uses_fallback(info, false);
    account->context->active_count--;
    budget_release(account->context->stream_budget, 1);
    if (account->stream_limit != nullptr)
        account->stream_limit->open_count--;
    account_unref(account);
}
