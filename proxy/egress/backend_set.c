#include "egress/backend_set.h"

#include "base/clock.h"
#include "egress/dial.h"

#include <errno.h>
#include <event2/event.h>
#include <stdlib.h>

/* connect_timeout is divided among at most this many backends, so that no share is too short. */
constexpr int TIMEOUT_SHARES_MAX = 3;

/* An address that is a backend, has a health status, or both. */
struct known_address {
    struct address_entry entry;
    enum backend_health health;
    struct backend *backend; /* or nullptr */
    bool is_resolved;        /* only during rebuild_backends() */
};

struct backend_set {
    struct account *account;
    struct backend_names *names;
    bool proxy_protocol;
    uint32_t connect_timeout_ms;
    unsigned ref_count;

    /* Rebuilt lazily by the next pick, so that a change costs an idle service nothing. */
    bool is_stale;
    struct backend *backends;
    size_t count, count_by_health[BACKEND_HEALTH_COUNT];
    struct balancer balancer;
    _Atomic uint64_t sticky_key;
    uint64_t last_id;

    struct address_map addresses; /* of struct known_address */
    struct list waiting;          /* selections that wait for a DNS result, the oldest first */
    struct event *timer;          /* for the oldest one's deadline; created on first use */
};

static struct loop *get_loop(const struct backend_set *set)
{
    return set->account->context->loop;
}

/* `waiting` must not be empty. */
static struct backend_selection *get_first_waiting(const struct backend_set *set)
{
    return container_of(set->waiting.next, struct backend_selection, node);
}

static bool arm_timer(struct backend_set *set, uint64_t deadline_ms, uint64_t now_ms)
{
    struct timeval delay = timeval_from_ms(deadline_ms - now_ms);
    return evtimer_add(set->timer, &delay) == 0;
}

static void resume_until(struct backend_set *set, uint64_t deadline_ms)
{
    while (!list_is_empty(&set->waiting) && get_first_waiting(set)->deadline_ms <= deadline_ms) {
        struct backend_selection *selection = get_first_waiting(set);
        list_remove(&selection->node);
        loop_queue_background_task(get_loop(set), &selection->resume);
    }
}

static void on_timer(evutil_socket_t, short, void *user)
{
    struct backend_set *set = user;
    uint64_t now_ms = clock_now_ms();
    resume_until(set, now_ms);
    if (!list_is_empty(&set->waiting))
        arm_timer(set, get_first_waiting(set)->deadline_ms, now_ms);
}

static void on_names_changed(void *user)
{
    struct backend_set *set = user;
    set->is_stale = true;
    resume_until(set, UINT64_MAX);
}

static enum balancer_policy policy_from_config(const struct config_service *config)
{
    if (config->balance == CONFIG_BACKENDS_FIRST)
        return BALANCER_FIRST;
    return config->balance == CONFIG_BACKENDS_AUTO && config->backends.count == 1
               ? BALANCER_STICKY_FIRST
               : BALANCER_ROUND_ROBIN;
}

struct backend_set *backend_set_new(struct resolver *resolver, struct account *account,
                                    const struct config_service *config)
{
    struct backend_set *set = malloc(sizeof *set);
    if (set == nullptr)
        return nullptr;
    *set = (struct backend_set){
        .account = account_ref(account),
        .proxy_protocol = config->proxy_protocol,
        .connect_timeout_ms = config_us_to_ms(config->connect_timeout_us),
        .ref_count = 1,
        .is_stale = true,
        .balancer.config = {.policy = policy_from_config(config), .sticky_key = &set->sticky_key}};
    list_init(&set->waiting);
    address_map_init(&set->addresses);
    set->names = backend_names_new(resolver, config->backends.items, config->backends.count,
                                   on_names_changed, set);
    if (set->names != nullptr)
        return set;
    backend_set_unref(set);
    return nullptr;
}

struct backend_set *backend_set_ref(struct backend_set *set)
{
    set->ref_count++;
    return set;
}

void backend_set_unref(struct backend_set *set)
{
    if (set == nullptr || --set->ref_count > 0)
        return;
    if (set->timer != nullptr)
        event_free(set->timer);
    backend_names_free(set->names);
    account_unref(set->account);
    address_map_clear(&set->addresses);
    free(set->balancer.targets);
    free(set->backends);
    free(set);
}

bool backend_set_has_settings(const struct backend_set *set, const struct config_service *config)
{
    return backend_names_equal(set->names, config->backends.items, config->backends.count) &&
           set->balancer.config.policy == policy_from_config(config) &&
           set->proxy_protocol == config->proxy_protocol &&
           set->connect_timeout_ms == config_us_to_ms(config->connect_timeout_us);
}

bool backend_set_uses_proxy_protocol(const struct backend_set *set)
{
    return set->proxy_protocol;
}

static bool is_unchecked(const void *backend, const void *)
{
    return ((const struct backend *)backend)->health == BACKEND_UNCHECKED;
}

static void update_balancer_config(struct backend_set *set)
{
    bool is_partly_checked =
        set->count_by_health[BACKEND_HEALTHY] > 0 && set->count_by_health[BACKEND_UNCHECKED] > 0;
    set->balancer.config.is_reported_unhealthy = is_partly_checked ? is_unchecked : nullptr;
}

static void remove_if_unused(struct backend_set *set, struct known_address *known)
{
    if (known->backend == nullptr && known->health == BACKEND_UNCHECKED)
        address_map_remove(&set->addresses, known);
}

void backend_set_update_health(struct backend_set *set, const struct backend_health_change *change)
{
    struct known_address *known =
        address_map_find_or_add(&set->addresses, &change->address, sizeof *known);
    if (known == nullptr)
        return;
    known->health = change->health;
    if (known->backend != nullptr) {
        set->count_by_health[known->backend->health]--;
        set->count_by_health[change->health]++;
        known->backend->health = change->health;
        update_balancer_config(set);
    }
    remove_if_unused(set, known);
}

void backend_set_inherit_health(struct backend_set *set, const struct backend_set *previous)
{
    address_map_for_each (const struct known_address, known, &previous->addresses) {
        struct backend_health_change change = {known->entry.address, known->health};
        if (known->health != BACKEND_UNCHECKED)
            backend_set_update_health(set, &change);
    }
}

/* Adds every resolved address to set->addresses. Returns false when out of memory. */
static bool add_resolved_addresses(struct backend_set *set)
{
    for (size_t i = 0; i < set->names->count; i++) {
        const struct resolver_answer *answer = resolver_get_answer(&set->names->entries[i].watch);
        for (size_t k = 0; k < answer->count; k++)
            if (address_map_find_or_add(&set->addresses, &answer->addresses[k],
                                        sizeof(struct known_address)) == nullptr)
                return false;
    }
    return true;
}

/* Fills `backends` with the distinct addresses, and returns their count. */
static size_t list_backends(struct backend_set *set, struct backend *backends)
{
    size_t count = 0;
    for (size_t i = 0; i < set->names->count; i++) {
        const struct backend_name *name = &set->names->entries[i];
        const struct resolver_answer *answer = resolver_get_answer(&name->watch);
        for (size_t k = 0; k < answer->count; k++) {
            struct known_address *known = address_map_find(&set->addresses, &answer->addresses[k]);
            if (known->is_resolved)
                continue;
            backends[count] = (struct backend){.id = known->backend != nullptr ? known->backend->id
                                                                               : ++set->last_id,
                                               .address = answer->addresses[k],
                                               .endpoint = &name->endpoint,
                                               .health = known->health};
            known->backend = &backends[count++];
            known->is_resolved = true;
        }
    }
    address_map_for_each (struct known_address, known, &set->addresses) {
        if (!known->is_resolved)
            known->backend = nullptr;
        known->is_resolved = false;
        remove_if_unused(set, known);
    }
    return count;
}

/* When out of memory, the previous backends remain and the set stays stale. */
static void rebuild_backends(struct backend_set *set)
{
    size_t max_count = backend_names_count_addresses(set->names);
    struct backend *backends = calloc(max_count + 1, sizeof *backends);
    struct balancer_target *targets = calloc(max_count + 1, sizeof *targets);
    if (backends == nullptr || targets == nullptr || !add_resolved_addresses(set)) {
        free(backends);
        free(targets);
        return;
    }
    size_t count = list_backends(set, backends);
    memset(set->count_by_health, 0, sizeof set->count_by_health);
    for (size_t i = 0; i < count; i++) {
        targets[i] = (struct balancer_target){
            .id = backends[i].id, .user = &backends[i], .key = backends[i].id};
        set->count_by_health[backends[i].health]++;
    }
    struct balancer_target *previous = set->balancer.targets;
    balancer_set_targets(&set->balancer, targets, count);
    update_balancer_config(set);
    free(previous);
    free(set->backends);
    set->backends = backends;
    set->count = count;
    set->is_stale = false;
}

static const struct address *get_backend_address(const void *backend)
{
    return &((const struct backend *)backend)->address;
}

/* Covers what backend_set_has_settings() compares. */
static uint64_t hash_settings(const struct backend_set *set)
{
    uint64_t hash = hash_number(HASH_SEED, set->balancer.config.policy);
    hash = hash_number(hash_number(hash, set->proxy_protocol), set->connect_timeout_ms);
    for (size_t i = 0; i < set->names->count; i++)
        hash = endpoint_hash(hash, &set->names->entries[i].endpoint);
    return hash;
}

void backend_set_save_targets(const struct backend_set *set, struct saved_targets *saved)
{
    saved->settings_hash = hash_settings(set);
    saved_targets_add_balancer(saved, &set->balancer, get_backend_address, clock_now_ms());
}

void backend_set_restore_targets(struct backend_set *set, const struct saved_targets *saved)
{
    if (saved->settings_hash != hash_settings(set))
        return;
    if (set->is_stale)
        rebuild_backends(set);
    saved_targets_restore_sticky(saved, &set->balancer, get_backend_address);
    saved_targets_restore_ejections(saved, &set->balancer, get_backend_address,
                                    &set->account->outliers);
}

/* Selection */

void backend_selection_init(struct backend_selection *selection, struct backend_set *set,
                            uint64_t now_ms, void (*resume)(struct loop_task *task))
{
    selection->set = set;
    selection->attempts.count = 0;
    selection->attempt_count = 0;
    selection->deadline_ms = now_ms + set->connect_timeout_ms;
    list_init(&selection->node);
    loop_task_init(&selection->resume, resume);
}

void backend_selection_deinit(struct backend_selection *selection)
{
    list_remove(&selection->node);
    loop_cancel_task(&selection->resume);
}

static enum backend_selection_status wait_for_names(struct backend_selection *selection,
                                                    uint64_t now_ms)
{
    struct backend_set *set = selection->set;
    if (set->timer == nullptr)
        set->timer = evtimer_new(get_loop(set)->base, on_timer, set);
    if (set->timer == nullptr)
        return BACKEND_NONE;
    if (list_is_empty(&set->waiting) && !arm_timer(set, selection->deadline_ms, now_ms))
        return BACKEND_NONE;
    list_append(&set->waiting, &selection->node);
    return BACKEND_RESOLVING;
}

static bool is_usable(const void *backend)
{
    return ((const struct backend *)backend)->health != BACKEND_UNHEALTHY;
}

static size_t count_usable(const struct backend_set *set)
{
    return set->count - set->count_by_health[BACKEND_UNHEALTHY];
}

bool backend_selection_has_untried(const struct backend_selection *selection)
{
    return selection->attempt_count < count_usable(selection->set);
}

enum backend_selection_status backend_selection_pick_next(struct backend_selection *selection,
                                                          uint64_t now_ms,
                                                          const struct backend **out)
{
    struct backend_set *set = selection->set;
    bool has_expired = now_ms >= selection->deadline_ms;
    if (set->is_stale)
        rebuild_backends(set);
    if (selection->attempt_count > 0 && (has_expired || !backend_selection_has_untried(selection)))
        return BACKEND_NONE;
    /* The backends dropped from `attempts` have just failed, so the balancer picks them last. */
    if (selection->attempts.count == BALANCER_ATTEMPTS_MAX)
        selection->attempts.count = 0;
    if (set->balancer.ejected_count > 0)
        balancer_expire_ejections(&set->balancer, now_ms);
    *out = count_usable(set) > 0
               ? balancer_pick_target(&set->balancer, &selection->attempts, is_usable)
               : nullptr;
    if (*out != nullptr) {
        selection->attempt_count++;
        selection->selected_ms = now_ms;
        return BACKEND_SELECTED;
    }
    if (selection->attempt_count > 0 || has_expired || backend_names_are_resolved(set->names))
        return BACKEND_NONE;
    return wait_for_names(selection, now_ms);
}

uint32_t backend_selection_get_timeout_ms(const struct backend_selection *selection,
                                          uint64_t now_ms)
{
    const struct backend_set *set = selection->set;
    size_t untried_count = count_usable(set) - min(selection->attempt_count, count_usable(set));
    uint64_t remaining_ms = selection->deadline_ms - min(now_ms, selection->deadline_ms);
    uint64_t share_ms =
        set->connect_timeout_ms / min(selection->attempt_count + untried_count, TIMEOUT_SHARES_MAX);
    return (uint32_t)max(max(share_ms, 1),
                         remaining_ms / min(untried_count + 1, TIMEOUT_SHARES_MAX));
}

void backend_selection_record_outcome(const struct backend_selection *selection,
                                      enum outcome outcome)
{
    struct backend_set *set = selection->set;
    if (selection->attempts.count == 0 || !balancer_needs_outcome(&set->balancer, outcome))
        return;
    struct ejection_sample sample = {
        .outcome = outcome, .start_ms = selection->selected_ms, .now_ms = clock_now_ms()};
    struct ejection_decision decision;
    const struct backend *backend = balancer_record_outcome(
        &set->balancer, selection->attempts.ids[selection->attempts.count - 1], &sample, is_usable,
        &decision);
    if (backend != nullptr)
        account_record_ejection_sample(set->account, &backend->address, "", &sample, decision);
}

struct mux_reset backend_selection_make_refusal(const struct backend_selection *selection,
                                                struct error *text)
{
    const struct backend_set *set = selection->set;
    if (set->is_stale)
        error_set(text, ENOMEM, "cannot list the backends");
    else if (set->count == 0)
        backend_names_format_error(set->names, text);
    else
        error_set(text, 0, "the backend %s fails its health check%s",
                  endpoint_format(set->backends[0].endpoint).text,
                  set->count > 1 ? ", as do all others" : "");
    return (struct mux_reset){.reason = set->is_stale ? MUX_OVERLOADED : MUX_BACKEND_DOWN,
                              .refused = true,
                              .text = text->text};
}

struct mux_reset backend_make_dial_refusal(const struct endpoint *endpoint, int error_code,
                                           struct error *text)
{
    bool lacks_source = error_code == SOURCE_ADDRESS_MISSING;
    error_set(text, lacks_source ? 0 : error_code, "cannot connect to the backend %s%s",
              endpoint_format(endpoint).text,
              lacks_source ? ": the caller is remote, and the host has only loopback addresses of "
                             "that IP family; add an address, use the other family, or set "
                             "source_address = loopback in the service"
                           : "");
    return (struct mux_reset){.reason = dial_is_local_error(error_code) ? MUX_OVERLOADED
                                                                        : MUX_BACKEND_DOWN,
                              .refused = true,
                              .text = text->text};
}

enum outcome backend_classify_dial_error(int error_code, uint64_t waited_ms)
{
    if (dial_is_local_error(error_code) || error_code == SOURCE_ADDRESS_MISSING)
        return OUTCOME_NONE;
    return error_code == ETIMEDOUT ? OUTCOME_TIMEOUT : outcome_from_refusal(waited_ms);
}
