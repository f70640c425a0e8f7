#include "health/health_checker.h"

#include "base/clock.h"
#include "base/string_util.h"

#include <event2/event.h>
#include <stdlib.h>

/* One resolved address of a backend. */
struct health_target {
    struct health_record record;
    struct health_checker *checker;
    struct list changed_node;
    size_t name_index;
    bool is_resolved;           /* a name had this address in the latest sync_targets() */
    struct event *timer;        /* until the next probe; nullptr if it is only inherited so far */
    struct health_probe *probe; /* the latest, or nullptr */
};

static struct loop *get_loop(const struct health_checker *checker)
{
    return checker->context->http2->loop;
}

static const struct address *get_address(const struct health_target *target)
{
    return &target->record.entry.address;
}

static bool is_ipv6(const struct health_target *target)
{
    return get_address(target)->any.sa_family == AF_INET6;
}

static void record_passed_family(const struct health_target *target)
{
    target->checker->has_passed[target->name_index][is_ipv6(target)] |=
        target->record.was_ever_healthy;
}

/* Whether the target's name has been healthy only in another address family. A name such as
 * localhost resolves in both families, and its server may listen in just one. */
static bool is_in_unused_family(const struct health_target *target)
{
    const bool *has_passed = target->checker->has_passed[target->name_index];
    return !has_passed[is_ipv6(target)] && has_passed[!is_ipv6(target)];
}

static void send_updates(struct health_checker *checker)
{
    struct backend_health_change changes[HEALTH_CHANGES_PER_UPDATE];
    struct health_update update = {.service = checker->service,
                                   .changes = changes,
                                   .all_unhealthy = checker->state.all_unhealthy};
    do {
        update.change_count = 0;
        while (update.change_count < COUNT_OF(changes) &&
               !list_is_empty(&checker->changed_targets)) {
            struct health_target *target =
                container_of(checker->changed_targets.next, struct health_target, changed_node);
            list_remove(&target->changed_node);
            changes[update.change_count++] = (struct backend_health_change){
                .address = *get_address(target), .health = target->record.status};
        }
        checker->context->on_update(checker->context->user, &update);
    } while (!list_is_empty(&checker->changed_targets));
}

/* `target_count` excludes the targets that are about to be removed. */
static void publish_changes(struct health_checker *checker, size_t target_count)
{
    struct health_state *state = &checker->state;
    state->all_unhealthy = checker->unhealthy_count == target_count &&
                           (checker->are_names_resolved || state->all_unhealthy);
    checker->is_publishing |=
        state->all_unhealthy || checker->unhealthy_count > 0 || target_count > 1;
    if (checker->is_publishing)
        send_updates(checker);
}

static void run_publish_task(struct loop_task *task)
{
    struct health_checker *checker = container_of(task, struct health_checker, publish_task);
    publish_changes(checker, address_map_get_count(&checker->state.records));
}

static void store_status(struct health_target *target, enum backend_health status)
{
    struct health_checker *checker = target->checker;
    checker->unhealthy_count -= target->record.status == BACKEND_UNHEALTHY;
    checker->unhealthy_count += status == BACKEND_UNHEALTHY;
    target->record.status = status;
    if (list_is_empty(&target->changed_node))
        list_append(&checker->changed_targets, &target->changed_node);
}

static void schedule_probe(struct health_target *target, uint32_t delay_ms)
{
    struct timeval delay = timeval_from_ms(delay_ms);
    evtimer_add(target->timer, &delay);
}

static void set_status(struct health_target *target, enum backend_health status)
{
    struct health_checker *checker = target->checker;
    struct health_record *record = &target->record;
    struct address_text address = address_format(get_address(target));
    if (status == BACKEND_UNHEALTHY)
        log_warning("service %s: the backend %s fails its health check: %s", checker->service,
                    address.text, record->failure_reason.text);
    else if (record->status == BACKEND_UNHEALTHY)
        log_info("service %s: the backend %s passes its health check", checker->service,
                 address.text);
    store_status(target, status);
    record->was_ever_healthy |= status == BACKEND_HEALTHY;
    record->consecutive_mismatches = 0;
    record->is_provisional = false;
    record_passed_family(target);
    loop_defer_task(get_loop(checker), &checker->publish_task);
}

static void record_result(struct health_target *target, enum backend_health status)
{
    struct health_record *record = &target->record;
    unsigned threshold =
        status == BACKEND_HEALTHY ? HEALTH_HEALTHY_THRESHOLD : HEALTH_UNHEALTHY_THRESHOLD;
    unsigned mismatch_count = status != record->status ? record->consecutive_mismatches + 1U : 0;
    if (record->status == BACKEND_UNCHECKED || record->is_provisional ||
        mismatch_count >= threshold)
        set_status(target, status);
    else
        record->consecutive_mismatches = (uint8_t)mismatch_count;
}

static void on_probe_done(void *user, enum health_probe_result result, const char *failure_reason)
{
    struct health_target *target = user;
    if (result == HEALTH_PROBE_FAILED)
        error_set(&target->record.failure_reason, 0, "%s", failure_reason);
    if (result != HEALTH_PROBE_INCONCLUSIVE)
        record_result(target, result == HEALTH_PROBE_PASSED ? BACKEND_HEALTHY : BACKEND_UNHEALTHY);
    /* A proxy often starts just before its backend, so detect the first success quickly. */
    bool use_fast_interval = target->record.consecutive_mismatches > 0 ||
                             (!target->record.was_ever_healthy && !is_in_unused_family(target));
    schedule_probe(target, target->checker->interval_ms /
                               (use_fast_interval ? HEALTH_FAST_INTERVAL_DIVISOR : 1));
}

static void on_probe_timer(evutil_socket_t, short, void *user)
{
    struct health_target *target = user;
    struct health_checker *checker = target->checker;
    health_probe_free(target->probe);
    target->probe = health_probe_start(&(struct health_probe_params){
        .context = checker->context->http2,
        .settings = &checker->probe,
        .endpoint = &checker->names->entries[target->name_index].endpoint,
        .address = get_address(target),
        .on_done = on_probe_done,
        .user = target});
    if (target->probe == nullptr)
        schedule_probe(target, checker->interval_ms);
}

static void init_target(struct health_target *target, struct health_checker *checker)
{
    target->checker = checker;
    list_init(&target->changed_node);
}

/* Returns nullptr when out of memory; `address` is then not probed. */
static struct health_target *find_or_add_target(struct health_checker *checker,
                                                const struct address *address)
{
    struct health_target *target =
        address_map_find_or_add(&checker->state.records, address, sizeof *target);
    if (target == nullptr || target->timer != nullptr)
        return target;
    if (target->checker == nullptr)
        init_target(target, checker);
    target->timer = evtimer_new(get_loop(checker)->base, on_probe_timer, target);
    if (target->timer == nullptr)
        return nullptr;
    schedule_probe(target, checker->delay_ms);
    return target;
}

static void remove_target(struct health_target *target)
{
    health_probe_free(target->probe);
    if (target->timer != nullptr)
        event_free(target->timer);
    list_remove(&target->changed_node);
    address_map_remove(&target->checker->state.records, target);
}

static void add_resolved_targets(struct health_checker *checker, size_t name_index)
{
    const struct resolver_answer *answer =
        resolver_get_answer(&checker->names->entries[name_index].watch);
    memset(checker->has_passed[name_index], 0, sizeof checker->has_passed[name_index]);
    for (size_t i = 0; i < answer->count; i++) {
        struct health_target *target = find_or_add_target(checker, &answer->addresses[i]);
        if (target == nullptr || target->is_resolved)
            continue;
        target->is_resolved = true;
        target->name_index = name_index;
        record_passed_family(target);
    }
}

/* An inherited address may belong to a name whose first lookup has not finished. */
static bool is_obsolete(const struct health_target *target)
{
    return !target->is_resolved &&
           (target->checker->are_names_resolved || target->timer != nullptr);
}

/* Makes the targets match the resolved addresses. Existing targets keep their status. */
static void sync_targets(struct loop_task *task)
{
    struct health_checker *checker = container_of(task, struct health_checker, sync_task);
    struct address_map *targets = &checker->state.records;
    checker->are_names_resolved = backend_names_are_resolved(checker->names);
    address_map_for_each (struct health_target, target, targets)
        target->is_resolved = false;
    for (size_t i = 0; i < checker->names->count; i++)
        add_resolved_targets(checker, i);

    size_t target_count = 0;
    address_map_for_each (struct health_target, target, targets) {
        if (is_obsolete(target))
            store_status(target, BACKEND_UNCHECKED);
        else
            target_count++;
    }
    publish_changes(checker, target_count);
    address_map_for_each (struct health_target, target, targets)
        if (is_obsolete(target))
            remove_target(target);
}

static void schedule_sync(void *user)
{
    struct health_checker *checker = user;
    loop_defer_task(get_loop(checker), &checker->sync_task);
}

static const char *get_request_target(const struct config_service *service)
{
    const char *request_target = service->health_check.request_target;
    return request_target != nullptr ? request_target : "";
}

static uint64_t hash_probe_settings(const struct health_probe_settings *probe)
{
    uint64_t hash = hash_number(hash_string(HASH_SEED, probe->request_target), probe->kind);
    return hash_number(hash_number(hash, probe->proxy_protocol), probe->timeout_ms);
}

struct health_checker *health_checker_new(const struct health_checker_context *context,
                                          const struct config_service *service, uint32_t delay_ms)
{
    struct health_checker *checker =
        calloc(1, sizeof *checker + service->backends.count * sizeof *checker->has_passed);
    if (checker == nullptr)
        return nullptr;
    *checker = (struct health_checker){
        .context = context,
        .probe = {.kind = service->health_check.kind,
                  .request_target = strdup(get_request_target(service)),
                  .proxy_protocol = service->proxy_protocol,
                  .timeout_ms = config_us_to_ms(service->health_timeout_us)},
        .interval_ms = config_us_to_ms(service->health_interval_us),
        .delay_ms = delay_ms};
    string_copy(checker->service, sizeof checker->service, service->name);
    checker->state.probe_hash = hash_probe_settings(&checker->probe);
    address_map_init(&checker->state.records);
    list_init(&checker->changed_targets);
    loop_task_init(&checker->sync_task, sync_targets);
    loop_task_init(&checker->publish_task, run_publish_task);
    checker->names = backend_names_new(context->resolver, service->backends.items,
                                       service->backends.count, schedule_sync, checker);
    if (checker->probe.request_target == nullptr || checker->names == nullptr) {
        health_checker_free(checker, false);
        return nullptr;
    }
    schedule_sync(checker);
    return checker;
}

void health_checker_restore_state(struct health_checker *checker, const struct health_state *state)
{
    uint64_t probe_hash = checker->state.probe_hash;
    health_state_copy(&checker->state, state, sizeof(struct health_target));
    checker->state.probe_hash = probe_hash;
    address_map_for_each (struct health_target, target, &checker->state.records) {
        struct health_record *record = &target->record;
        init_target(target, checker);
        checker->unhealthy_count += record->status == BACKEND_UNHEALTHY;
        list_append(&checker->changed_targets, &target->changed_node);
        if (state->probe_hash != probe_hash) {
            record->consecutive_mismatches = 0;
            record->is_provisional = record->status == BACKEND_HEALTHY;
        }
    }
}

void health_checker_inherit_status(struct health_checker *checker, struct health_checker *previous)
{
    health_checker_restore_state(checker, &previous->state);
    checker->is_publishing = previous->is_publishing;
    health_checker_free(previous, false);
}

void health_checker_free(struct health_checker *checker, bool publish_healthy)
{
    if (publish_healthy && checker->is_publishing) {
        address_map_for_each (struct health_target, target, &checker->state.records)
            store_status(target, BACKEND_UNCHECKED);
        checker->state.all_unhealthy = false;
        send_updates(checker);
    }
    address_map_for_each (struct health_target, target, &checker->state.records)
        remove_target(target);
    backend_names_free(checker->names);
    loop_cancel_task(&checker->sync_task);
    loop_cancel_task(&checker->publish_task);
    free(checker->probe.request_target);
    free(checker);
}

bool health_checker_matches_config(const struct health_checker *checker,
                                   const struct config_service *service)
{
    return backend_names_equal(checker->names, service->backends.items, service->backends.count) &&
           checker->interval_ms == config_us_to_ms(service->health_interval_us) &&
           checker->probe.kind == service->health_check.kind &&
           checker->probe.proxy_protocol == service->proxy_protocol &&
           checker->probe.timeout_ms == config_us_to_ms(service->health_timeout_us) &&
           strcmp(checker->probe.request_target, get_request_target(service)) == 0;
}

void health_checker_for_each_result(const struct health_checker *checker,
                                    health_result_fn *callback, void *user)
{
    address_map_for_each (const struct health_target, target, &checker->state.records) {
        bool is_unhealthy = target->record.status == BACKEND_UNHEALTHY;
        struct health_result result = {get_address(target),
                                       is_unhealthy ? target->record.failure_reason.text : nullptr};
        if (!is_unhealthy || !is_in_unused_family(target))
            callback(user, &result);
    }
}
