#include "peer/peer_set.h"

#include "base/clock.h"
#include "net/address.h"

#include <stdio.h>
#include <stdlib.h>

/* Keeps a route with many names from flooding the resolver while its peers are down. */
constexpr int DNS_REFRESHES_PER_WAIT = 8;

/* One entry of the route's `peer` setting. */
struct peer_set_entry {
    struct peer_source *source;
    uint32_t weight;
};

struct peer_set {
    struct peer_watch watch;
    struct peer_manager *manager;
    /* Its targets are the sources' dialers. They are updated lazily, so that a DNS change costs an
     * idle route nothing, and may dangle until sync_targets(). */
    struct balancer balancer;
    uint64_t version, locality_version; /* the values at the last sync_targets() */
    uint64_t identity_hash;
    bool prefer_local;
    /* The latest PEER_HOST_ABSENT and the sources' version then, which saves most searches. */
    struct ip_port absent_host;
    uint64_t absent_host_version;
    size_t next_refresh_index, source_count;
    struct peer_set_entry entries[] COUNTED_BY(source_count);
};

/* As in HTTPS, the certificate must name the dialed host, unless peer_identity overrides that. */
const char *peer_set_get_expected_identity(const struct peer_settings *settings,
                                           const char *identity, const struct endpoint *endpoint)
{
    if (identity != nullptr || !settings->has_certificate)
        return identity;
    if (endpoint->kind != ENDPOINT_NAME)
        return nullptr;
    if (!settings->has_secret)
        return endpoint->host;
    static thread_local char patterns[sizeof endpoint->host + sizeof IDENTITY_ANY_SECRET];
    snprintf(patterns, sizeof patterns, "%s %s", endpoint->host, IDENTITY_ANY_SECRET);
    return patterns;
}

struct peer_set *peer_set_new(struct peer_manager *manager, const struct endpoint *endpoints,
                              size_t count, const char *identity, void (*on_change)(void *user),
                              void *user)
{
    struct peer_set *set = calloc(1, sizeof *set + count * sizeof(struct peer_set_entry));
    if (set == nullptr)
        return nullptr;
    set->manager = manager;
    set->identity_hash = hash_string(HASH_SEED, identity);
    set->source_count = count;
    set->watch = (struct peer_watch){.on_change = on_change, .user = user};
    list_init(&set->watch.node);
    for (size_t i = 0; i < count; i++) {
        const char *expected =
            peer_set_get_expected_identity(manager->settings, identity, &endpoints[i]);
        set->entries[i].source = peer_source_acquire(&manager->sources, &endpoints[i], expected);
        if (set->entries[i].source == nullptr) {
            peer_set_free(set);
            return nullptr;
        }
    }
    return set;
}

static size_t count_streams(const void *dialer)
{
    return dialer_count_streams(dialer);
}

static bool is_connecting(const void *dialer)
{
    return dialer_is_in_connect_grace(dialer);
}

static bool is_reported_unhealthy(const void *dialer, const void *service)
{
    const struct link *link = dialer_get_link(dialer);
    return link != nullptr && mux_is_service_unhealthy(link_get_mux(link), service);
}

void peer_set_configure_balancer(struct peer_set *set, const struct peer_balance_config *config)
{
    struct balancer_config *out = &set->balancer.config;
    out->policy = config->policy;
    out->get_load = count_streams;
    out->is_connecting = is_connecting;
    out->is_reported_unhealthy = is_reported_unhealthy;
    out->context = config->service;
    if (config->sticky_state != nullptr) {
        const struct peer_id *host = &set->manager->settings->host;
        out->seed = hash_bytes(config->sticky_state->seed, host->bytes, sizeof host->bytes);
        out->sticky_key = &config->sticky_state->key;
    }
    set->prefer_local = config->prefer_local;
    for (size_t i = 0; config->weights != nullptr && i < set->source_count; i++)
        set->entries[i].weight = config->weights[i];
}

void peer_set_free(struct peer_set *set)
{
    if (set == nullptr)
        return;
    list_remove(&set->watch.node);
    for (size_t i = 0; i < set->source_count; i++)
        peer_source_unref(set->entries[i].source);
    free(set->balancer.targets);
    free(set);
}

/* Only one, or a route with many dead peers would delay the dials of all other routes. */
static void prioritize_one_dial(const struct peer_set *set)
{
    struct dialer *best = nullptr;
    for (size_t i = 0; i < set->source_count; i++) {
        const struct peer_source *source = set->entries[i].source;
        for (size_t k = 0; k < source->count; k++)
            if (best == nullptr || source->dialers[k]->request.priority < best->request.priority)
                best = source->dialers[k];
    }
    if (best != nullptr && dial_request_is_queued(&best->request))
        dial_queue_push(&best->set->queue, &best->request, DIAL_PRIORITY_WAITING_CLIENTS);
}

void peer_set_wait_for_link(struct peer_set *set)
{
    if (list_is_empty(&set->watch.node))
        list_append(&set->manager->watches, &set->watch.node);
    prioritize_one_dial(set);
    for (size_t i = 0; i < min(set->source_count, DNS_REFRESHES_PER_WAIT); i++)
        resolver_refresh_name(
            &set->entries[set->next_refresh_index++ % set->source_count].source->watch);
}

static bool rebuild_targets(struct peer_set *set)
{
    size_t count = 0;
    for (size_t i = 0; i < set->source_count; i++)
        count += set->entries[i].source->count;
    struct balancer_target *targets = calloc(count + 1, sizeof *targets);
    if (targets == nullptr)
        return false;

    struct balancer_target *next = targets;
    for (size_t i = 0; i < set->source_count; i++) {
        struct dialer **dialers = set->entries[i].source->dialers;
        for (size_t k = 0; k < set->entries[i].source->count; k++)
            *next++ = (struct balancer_target){
                .id = dialers[k]->id,
                .user = dialers[k],
                .key = address_hash(HASH_SEED, &dialers[k]->address),
                .weight = set->entries[i].weight,
                .preferred = set->prefer_local && dialers[k]->is_local,
            };
    }
    struct balancer_target *previous = set->balancer.targets;
    balancer_set_targets(&set->balancer, targets, count);
    free(previous);
    return true;
}

static bool has_stale_locality(const struct peer_set *set)
{
    return set->prefer_local && set->locality_version != set->manager->dialer_set.locality_version;
}

/* Returns false when out of memory. */
static bool sync_targets(struct peer_set *set)
{
    bool changed = has_stale_locality(set);
    for (size_t i = 0; i < set->source_count; i++)
        changed |= set->entries[i].source->version > set->version;
    if (changed && !rebuild_targets(set))
        return false;
    set->version = set->manager->sources.version;
    set->locality_version = set->manager->dialer_set.locality_version;
    return true;
}

void peer_set_inherit_ejections(struct peer_set *set, const struct peer_set *previous)
{
    if (previous->balancer.failing_count > 0 && sync_targets(set))
        balancer_inherit_ejections(&set->balancer, &previous->balancer);
}

static const struct address *get_dialer_address(const void *dialer)
{
    return &((const struct dialer *)dialer)->address;
}

static uint64_t hash_settings(const struct peer_set *set)
{
    const char *service = set->balancer.config.context;
    return hash_string(set->identity_hash, service);
}

void peer_set_save_targets(struct peer_set *set, struct saved_targets *saved)
{
    saved->settings_hash = hash_settings(set);
    bool has_state = set->balancer.count > 0 || set->balancer.config.sticky_key != nullptr;
    if (has_state && sync_targets(set))
        saved_targets_add_balancer(saved, &set->balancer, get_dialer_address, clock_now_ms());
}

void peer_set_restore_targets(struct peer_set *set, const struct saved_targets *saved,
                              struct outlier_stats *outliers)
{
    if (!sync_targets(set))
        return;
    saved_targets_restore_sticky(saved, &set->balancer, get_dialer_address);
    if (saved->settings_hash == hash_settings(set))
        saved_targets_restore_ejections(saved, &set->balancer, get_dialer_address, outliers);
}

static bool is_ready(const void *dialer)
{
    const struct link *link = dialer_get_link(dialer);
    return link != nullptr && link_is_usable(link);
}

struct mux *peer_set_pick_mux(struct peer_set *set, struct balancer_attempts *attempts)
{
    bool stale = set->version != set->manager->sources.version || has_stale_locality(set);
    if (stale && !sync_targets(set))
        return nullptr;
    if (set->balancer.ejected_count > 0)
        balancer_expire_ejections(&set->balancer, clock_now_ms());
    const struct dialer *dialer = balancer_pick_target(&set->balancer, attempts, is_ready);
    return dialer != nullptr ? link_get_mux(dialer_get_link(dialer)) : nullptr;
}

bool peer_set_record_outcome(struct peer_set *set, uint64_t id, enum outcome outcome,
                             uint64_t sent_ms, struct peer_ejection_report *out)
{
    if (!balancer_needs_outcome(&set->balancer, outcome) || !sync_targets(set))
        return false;
    out->sample =
        (struct ejection_sample){.outcome = outcome, .start_ms = sent_ms, .now_ms = clock_now_ms()};
    const struct dialer *dialer =
        balancer_record_outcome(&set->balancer, id, &out->sample, is_ready, &out->decision);
    if (dialer == nullptr || (outcome == OUTCOME_SUCCESS && !out->decision.readmitted))
        return false;
    struct link_report report;
    dialer_fill_report(dialer, &report);
    memcpy(out->name, report.peer, sizeof out->name);
    out->address = dialer->address;
    return true;
}

static const struct peer_source *find_unresolved_source(const struct peer_set *set)
{
    for (size_t i = 0; i < set->source_count; i++)
        if (!set->entries[i].source->is_resolved)
            return set->entries[i].source;
    return nullptr;
}

static const struct peer_source *find_name_without_history(const struct peer_set *set)
{
    for (size_t i = 0; i < set->source_count; i++) {
        const struct peer_source *source = set->entries[i].source;
        if (source->endpoint.kind == ENDPOINT_NAME && source->hosts.by_ip.count == 0)
            return source;
    }
    return nullptr;
}

static void add_host_peer(struct peer_host *host, const struct peer_set_entry *entry,
                          const struct address *address)
{
    if (host->count == PEER_HOST_PEERS_MAX)
        return;
    host->endpoints[host->count] = endpoint_from_ip_address(address);
    host->endpoints[host->count].port = entry->source->endpoint.port;
    host->weights[host->count++] = entry->weight;
}

/* A name with one IPv4 and one IPv6 address is one host, whose proxy may listen on only one of
 * them. Returns the other address if `address` belongs to such a name, or else nullptr. */
static const struct address *find_other_family(const struct peer_source *source,
                                               const struct address *address)
{
    if (source->count != 2)
        return nullptr;
    for (size_t i = 0; i < 2; i++) {
        const struct address *other = &source->dialers[1 - i]->address;
        struct ip_port peer = address_to_ip_port(&source->dialers[i]->address);
        struct ip_port host = address_to_ip_port(address);
        host.port = peer.port;
        if (ip_port_equal(&peer, &host) && other->any.sa_family != address->any.sa_family)
            return other;
    }
    return nullptr;
}

enum peer_host_match peer_set_find_host(struct peer_set *set, const struct address *address,
                                        struct peer_host *out)
{
    struct ip_port host = address_to_ip_port(address);
    if (set->absent_host_version == set->manager->sources.version &&
        ip_port_equal(&set->absent_host, &host))
        return PEER_HOST_ABSENT;
    out->count = 0;
    for (size_t i = 0; i < set->source_count; i++) {
        const struct peer_source *source = set->entries[i].source;
        if (!host_history_contains(&source->hosts, address) ||
            (out->count > 0 && !string_equal(out->identity, source->identity)))
            continue;
        out->identity = source->identity;
        add_host_peer(out, &set->entries[i], address);
        const struct address *other = find_other_family(source, address);
        if (other != nullptr)
            add_host_peer(out, &set->entries[i], other);
    }
    if (out->count > 0)
        return PEER_HOST_FOUND;
    if (find_unresolved_source(set) != nullptr)
        return PEER_HOST_PENDING;
    if (find_name_without_history(set) != nullptr)
        return PEER_HOST_UNKNOWN;
    set->absent_host = host;
    set->absent_host_version = set->manager->sources.version;
    return PEER_HOST_ABSENT;
}

/* Returns the first dialer that satisfies `predicate`, or nullptr. */
static const struct dialer *find_dialer(const struct peer_set *set,
                                        bool (*predicate)(const struct dialer *))
{
    for (size_t i = 0; i < set->source_count; i++) {
        const struct peer_source *source = set->entries[i].source;
        for (size_t k = 0; k < source->count; k++)
            if (predicate(source->dialers[k]))
                return source->dialers[k];
    }
    return nullptr;
}

static bool lacks_data_path(const struct dialer *dialer)
{
    const struct link *link = dialer_get_link(dialer);
    return link != nullptr && link_lacks_data_path(link);
}

static bool match_any(const struct dialer *)
{
    return true;
}

uint32_t peer_set_get_link_timeout_ms(const struct peer_set *set, uint32_t connect_timeout_ms)
{
    if (find_dialer(set, lacks_data_path) == nullptr)
        return connect_timeout_ms;
    return min(max(connect_timeout_ms, LINK_SHORT_OUTAGE_MS), set->manager->settings->resume_ms);
}

static bool may_be_reachable(const struct dialer *dialer)
{
    return !dialer_is_unreachable(dialer);
}

bool peer_set_is_unreachable(const struct peer_set *set)
{
    return find_unresolved_source(set) == nullptr && find_dialer(set, may_be_reachable) == nullptr;
}

static bool has_link(const struct dialer *dialer)
{
    return dialer_get_link(dialer) != nullptr;
}

bool peer_set_has_link(const struct peer_set *set)
{
    return find_dialer(set, has_link) != nullptr;
}

static bool has_streams(const struct dialer *dialer)
{
    return dialer_count_streams(dialer) > 0;
}

bool peer_set_has_streams(const struct peer_set *set)
{
    return find_dialer(set, has_streams) != nullptr;
}

static bool has_usable_link(const struct dialer *dialer)
{
    return is_ready(dialer);
}

void peer_set_format_failure(const struct peer_set *set, struct error *out)
{
    const struct peer_source *name = find_name_without_history(set);
    if (name != nullptr && find_dialer(set, has_usable_link) != nullptr) {
        error_set(out, 0, "%s may be the dialled server: %s", name->endpoint.host,
                  peer_source_get_failure(name));
        return;
    }
    const struct dialer *dialer = find_dialer(set, dialer_is_refused);
    if (dialer == nullptr)
        dialer = find_dialer(set, dialer_has_had_link);
    if (dialer == nullptr)
        dialer = find_dialer(set, match_any);
    if (dialer == nullptr) {
        error_set(out, 0, "%s", peer_source_get_failure(set->entries[0].source));
        return;
    }
    struct link_report report;
    dialer_fill_report(dialer, &report);
    bool has_no_reason = report.reason[0] == '\0' || report.state == LINK_DRAINING;
    error_set(out, 0, "%s: %s", report.address,
              has_no_reason ? link_state_get_name(report.state) : report.reason);
}
