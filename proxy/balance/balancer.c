#include "balance/balancer.h"

#include <stdatomic.h>
#include <stdlib.h>

static int compare_ids(const void *a, const void *b)
{
    uint64_t a_id = ((const struct balancer_target *)a)->id;
    uint64_t b_id = ((const struct balancer_target *)b)->id;
    return (a_id > b_id) - (a_id < b_id);
}

static struct balancer_target *find_target(const struct balancer *balancer, uint64_t id)
{
    if (balancer->count == 0)
        return nullptr;
    return bsearch(&(struct balancer_target){.id = id}, balancer->targets, balancer->count,
                   sizeof *balancer->targets, compare_ids);
}

/* Orders equal ids by their position in the caller's array. */
static int compare_ids_stable(const void *a, const void *b)
{
    size_t a_position = ((const struct balancer_target *)a)->position;
    size_t b_position = ((const struct balancer_target *)b)->position;
    int by_id = compare_ids(a, b);
    return by_id != 0 ? by_id : (a_position > b_position) - (a_position < b_position);
}

static int compare_ranks(const void *a_target, const void *b_target)
{
    const struct balancer_target *a = a_target;
    const struct balancer_target *b = b_target;
    if (a->preferred != b->preferred)
        return a->preferred ? -1 : 1;
    if (a->rank != b->rank)
        return a->rank > b->rank ? -1 : 1;
    return compare_ids(a, b);
}

/* Sorts `targets` by id and keeps the first of each id. Returns the new count. */
static size_t remove_duplicate_ids(struct balancer_target *targets, size_t count)
{
    for (size_t i = 0; i < count; i++)
        targets[i].position = i;
    if (count < 2)
        return count;
    qsort(targets, count, sizeof *targets, compare_ids_stable);
    size_t kept = 1;
    for (size_t i = 1; i < count; i++)
        if (targets[i].id != targets[kept - 1].id)
            targets[kept++] = targets[i];
    return kept;
}

/* The finalizer of SplitMix64: keys that differ in one bit must get unrelated hashes. */
static uint64_t mix_bits(uint64_t x)
{
    x = (x ^ (x >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
    x = (x ^ (x >> 27)) * UINT64_C(0x94d049bb133111eb);
    return x ^ (x >> 31);
}

/* Weighted rendezvous hashing: the maximum of one hash for each unit of weight. */
static uint64_t compute_rendezvous_hash(uint64_t seed, const struct balancer_target *target)
{
    uint64_t start = mix_bits(mix_bits(seed) ^ target->key);
    uint64_t best = 0;
    for (uint32_t i = 0; i < target->weight; i++)
        best = max(best, mix_bits(start + i));
    return best;
}

/* The highest rank is tried first. The other policies rank all targets 0, which orders them by id:
 * the caller's order is unstable, since DNS servers rotate their answers. */
static uint64_t compute_rank(const struct balancer_config *config,
                             const struct balancer_target *target)
{
    if (config->policy == BALANCER_STICKY)
        return compute_rendezvous_hash(config->seed, target);
    if (config->policy == BALANCER_FIRST || config->policy == BALANCER_STICKY_FIRST)
        return (uint64_t)target->weight << 32 | (UINT32_MAX - target->position);
    return 0;
}

static void assign_positions(struct balancer_target *targets, size_t count)
{
    if (count == 0)
        return;
    qsort(targets, count, sizeof *targets, compare_ranks);
    for (size_t i = 0; i < count; i++)
        targets[i].position = i;
    qsort(targets, count, sizeof *targets, compare_ids);
    for (size_t i = 0; i < count; i++)
        targets[targets[i].position].ranked_index = i;
}

static void split_priority_levels(struct balancer *balancer)
{
    struct balancer_priority_level *levels = balancer->levels;
    levels[0] = (struct balancer_priority_level){.next = levels[0].next};
    levels[1] = (struct balancer_priority_level){.next = levels[1].next};
    for (size_t i = 0; i < balancer->count; i++) {
        struct balancer_priority_level *level = &levels[balancer->targets[i].preferred ? 0 : 1];
        level->count++;
        level->round_weight = max(level->round_weight, balancer->targets[i].weight);
        level->next_round_weight = level->round_weight;
    }
    levels[1].first = levels[0].count;
}

static bool has_recent_failure(const struct balancer_target *target)
{
    return target->ejection.state != EJECTION_HEALTHY || target->ejection.consecutive_failures > 0;
}

static void add_to_counts(struct balancer *balancer, const struct balancer_target *target)
{
    balancer->ejected_count += target->ejection.state != EJECTION_HEALTHY;
    balancer->failing_count += has_recent_failure(target);
}

static void subtract_from_counts(struct balancer *balancer, const struct balancer_target *target)
{
    balancer->ejected_count -= target->ejection.state != EJECTION_HEALTHY;
    balancer->failing_count -= has_recent_failure(target);
}

void balancer_set_targets(struct balancer *balancer, struct balancer_target *targets, size_t count)
{
    count = remove_duplicate_ids(targets, count);
    balancer->ejected_count = 0;
    balancer->failing_count = 0;
    for (size_t i = 0; i < count; i++) {
        const struct balancer_target *old = find_target(balancer, targets[i].id);
        targets[i].weight = max(targets[i].weight, 1);
        targets[i].rank = compute_rank(&balancer->config, &targets[i]);
        targets[i].credit = old != nullptr ? old->credit : 0;
        targets[i].ejection = old != nullptr ? old->ejection : (struct ejection){};
        add_to_counts(balancer, &targets[i]);
    }
    assign_positions(targets, count);
    balancer->targets = targets;
    balancer->count = count;
    split_priority_levels(balancer);
}

void balancer_set_ejection(struct balancer *balancer, struct balancer_target *target,
                           const struct ejection *ejection)
{
    subtract_from_counts(balancer, target);
    target->ejection = *ejection;
    add_to_counts(balancer, target);
}

void balancer_inherit_ejections(struct balancer *balancer, const struct balancer *previous)
{
    for (size_t i = 0; i < balancer->count; i++) {
        const struct balancer_target *old = find_target(previous, balancer->targets[i].id);
        if (old != nullptr)
            balancer_set_ejection(balancer, &balancer->targets[i], &old->ejection);
    }
}

/* The parameters of one search for a target. */
struct balancer_search {
    struct balancer *balancer;
    const struct balancer_attempts *attempts;
    balancer_ready_fn *is_ready;
    bool includes_ejected;
};

static bool was_attempted(const struct balancer_attempts *attempts, uint64_t id)
{
    for (size_t i = 0; i < attempts->count; i++)
        if (attempts->ids[i] == id)
            return true;
    return false;
}

static bool is_eligible(const struct balancer_search *search, const struct balancer_target *target)
{
    const struct balancer_config *config = &search->balancer->config;
    if (search->includes_ejected)
        return true;
    return !ejection_excludes_target(&target->ejection) &&
           (config->is_reported_unhealthy == nullptr ||
            !config->is_reported_unhealthy(target->user, config->context));
}

static bool is_available(const struct balancer_search *search, const struct balancer_target *target)
{
    return is_eligible(search, target) && !was_attempted(search->attempts, target->id) &&
           search->is_ready(target->user);
}

static bool should_wait_for_target(const struct balancer_search *search,
                                   const struct balancer_target *target)
{
    bool (*is_connecting)(const void *) = search->balancer->config.is_connecting;
    return is_connecting != nullptr && is_eligible(search, target) &&
           search->attempts->count == 0 && is_connecting(target->user);
}

static struct balancer_target *get_target_at(const struct balancer_search *search,
                                             const struct balancer_priority_level *level,
                                             size_t position)
{
    struct balancer_target *targets = search->balancer->targets;
    return &targets[targets[level->first + position].ranked_index];
}

/* Deficit round robin: each round credits a target its weight, and a pick costs round_weight. */
static struct balancer_target *choose_round_robin(const struct balancer_search *search,
                                                  struct balancer_priority_level *level)
{
    for (size_t skipped_count = 0; skipped_count < level->count;) {
        if (level->next >= level->count) {
            level->next %= level->count;
            level->round_weight = level->next_round_weight;
            level->next_round_weight = 1;
        }
        struct balancer_target *target = get_target_at(search, level, level->next++);
        if (!is_available(search, target)) {
            skipped_count++;
            continue;
        }
        skipped_count = 0;
        level->next_round_weight = max(level->next_round_weight, target->weight);
        target->credit += target->weight;
        if (target->credit >= level->round_weight) {
            target->credit %= level->round_weight;
            return target;
        }
    }
    return nullptr;
}

/* Smooth weighted round robin; without it an idle route, where all loads are 0, ignores weights. */
static struct balancer_target *break_tie(struct balancer_target **tied, size_t count)
{
    struct balancer_target *best = tied[0];
    int64_t total = 0;
    for (size_t i = 0; i < count; i++) {
        tied[i]->credit += tied[i]->weight;
        total += tied[i]->weight;
        if (tied[i]->credit > best->credit)
            best = tied[i];
    }
    best->credit -= total;
    return best;
}

static struct balancer_target *choose_least_loaded(const struct balancer_search *search,
                                                   struct balancer_priority_level *level)
{
    struct balancer_target *tied[BALANCER_COMPARED_MAX];
    size_t tied_count = 0;
    uint64_t min_load = 0;
    size_t start = level->next;
    for (size_t visited = 0, compared = 0; visited < level->count && compared < COUNT_OF(tied);
         visited++) {
        size_t position = (start + visited) % level->count;
        struct balancer_target *target = get_target_at(search, level, position);
        if (!is_available(search, target))
            continue;
        if (compared++ == 0)
            level->next = position + 1;
        uint64_t load =
            ((uint64_t)search->balancer->config.get_load(target->user) << 20) / target->weight;
        if (tied_count == 0 || load < min_load) {
            min_load = load;
            tied_count = 0;
        }
        if (load == min_load)
            tied[tied_count++] = target;
    }
    return tied_count > 0 ? break_tie(tied, tied_count) : nullptr;
}

static struct balancer_target *choose_first(const struct balancer_search *search,
                                            const struct balancer_priority_level *level)
{
    for (size_t position = 0; position < level->count; position++) {
        struct balancer_target *target = get_target_at(search, level, position);
        if (is_available(search, target) || should_wait_for_target(search, target))
            return target;
    }
    return nullptr;
}

static struct balancer_target *choose_by_policy(const struct balancer_search *search)
{
    struct balancer *balancer = search->balancer;
    struct balancer_target *chosen = nullptr;
    for (size_t i = 0; chosen == nullptr && i < COUNT_OF(balancer->levels); i++) {
        if (balancer->config.policy == BALANCER_ROUND_ROBIN)
            chosen = choose_round_robin(search, &balancer->levels[i]);
        else if (balancer->config.policy == BALANCER_LEAST_LOAD)
            chosen = choose_least_loaded(search, &balancer->levels[i]);
        else
            chosen = choose_first(search, &balancer->levels[i]);
    }
    return chosen;
}

static struct balancer_target *find_sticky_target(struct balancer *balancer, uint64_t key)
{
    for (size_t i = 0; i < balancer->count; i++) {
        size_t index = (balancer->sticky_index + i) % balancer->count;
        if (balancer->targets[index].key == key) {
            balancer->sticky_index = index;
            return &balancer->targets[index];
        }
    }
    return nullptr;
}

/* The sticky target does not change merely because this request has already attempted it. */
static struct balancer_target *choose_sticky(const struct balancer_search *search)
{
    _Atomic uint64_t *shared = search->balancer->config.sticky_key;
    uint64_t key = atomic_load(shared);
    for (;;) {
        struct balancer_target *sticky_target = find_sticky_target(search->balancer, key);
        if (sticky_target != nullptr &&
            (is_available(search, sticky_target) || should_wait_for_target(search, sticky_target)))
            return sticky_target;
        struct balancer_target *chosen = choose_by_policy(search);
        bool keeps_sticky_target = sticky_target != nullptr && is_eligible(search, sticky_target) &&
                                   search->is_ready(sticky_target->user);
        if (chosen == nullptr || keeps_sticky_target || !search->is_ready(chosen->user))
            return chosen;
        if (atomic_compare_exchange_strong(shared, &key, chosen->key))
            return chosen;
    }
}

static struct balancer_target *choose_target(const struct balancer_search *search)
{
    enum balancer_policy policy = search->balancer->config.policy;
    return policy == BALANCER_STICKY || policy == BALANCER_STICKY_FIRST ? choose_sticky(search)
                                                                        : choose_by_policy(search);
}

/* After a hot restart, the link to an ejected peer can be the first that is up. */
static struct balancer_target *choose_last_resort(const struct balancer_search *search)
{
    struct balancer_search extended = *search;
    extended.includes_ejected = true;
    struct balancer_target *chosen = choose_target(&extended);
    for (size_t i = 0; chosen != nullptr && i < search->balancer->count; i++) {
        const struct balancer_target *other = &search->balancer->targets[i];
        if (should_wait_for_target(search, other))
            return nullptr;
    }
    return chosen;
}

void *balancer_pick_target(struct balancer *balancer, struct balancer_attempts *attempts,
                           balancer_ready_fn *is_ready)
{
    if (attempts->count == BALANCER_ATTEMPTS_MAX)
        return nullptr;
    struct balancer_search search = {
        .balancer = balancer, .attempts = attempts, .is_ready = is_ready};
    struct balancer_target *chosen = choose_target(&search);
    if (chosen == nullptr &&
        (balancer->ejected_count > 0 || balancer->config.is_reported_unhealthy != nullptr))
        chosen = choose_last_resort(&search);
    if (chosen == nullptr || !is_ready(chosen->user))
        return nullptr;
    ejection_record_pick(&chosen->ejection, balancer->now_ms);
    attempts->ids[attempts->count++] = chosen->id;
    return chosen->user;
}

static bool is_last_healthy(struct balancer *balancer, const struct balancer_target *target,
                            balancer_ready_fn *is_ready)
{
    struct balancer_search search = {.balancer = balancer};
    for (size_t i = 0; i < balancer->count; i++) {
        const struct balancer_target *other = &balancer->targets[i];
        if (other != target && is_ready(other->user) && is_eligible(&search, other) &&
            other->ejection.state == EJECTION_HEALTHY)
            return false;
    }
    return true;
}

void *balancer_record_outcome(struct balancer *balancer, uint64_t id,
                              const struct ejection_sample *sample, balancer_ready_fn *is_ready,
                              struct ejection_decision *decision)
{
    struct balancer_target *target = find_target(balancer, id);
    if (target == nullptr)
        return nullptr;
    bool is_last =
        sample->outcome < OUTCOME_FAULT_COUNT && is_last_healthy(balancer, target, is_ready);
    subtract_from_counts(balancer, target);
    *decision = ejection_record_sample(&target->ejection, sample, is_last);
    add_to_counts(balancer, target);
    return target->user;
}

void balancer_expire_ejections(struct balancer *balancer, uint64_t now_ms)
{
    if (now_ms == balancer->now_ms)
        return;
    balancer->now_ms = now_ms;
    for (size_t i = 0; i < balancer->count; i++) {
        subtract_from_counts(balancer, &balancer->targets[i]);
        ejection_check_expiry(&balancer->targets[i].ejection, now_ms);
        add_to_counts(balancer, &balancer->targets[i]);
    }
}
