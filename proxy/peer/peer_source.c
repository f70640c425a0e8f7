#include "peer/peer_source.h"

#include "base/string_util.h"
#include "net/address.h"

#include <stdlib.h>

static void unref_dialers(struct dialer **dialers, size_t count)
{
    for (size_t i = 0; i < count; i++)
        dialer_unref(dialers[i]);
    free(dialers);
}

/* Returns false if memory ran out before each address had a dialer. */
static bool sync_dialers(struct peer_source *source)
{
    struct peer_source_set *sources = source->sources;
    const struct resolver_answer *answer = resolver_get_answer(&source->watch);
    struct dialer **dialers = calloc(answer->count + 1, sizeof(struct dialer *));
    source->is_resolved = false;
    if (dialers == nullptr)
        return false;
    size_t count = 0;
    for (size_t i = 0; i < answer->count; i++) {
        dialers[count] =
            dialer_acquire(sources->dialer_set, &answer->addresses[i], source->identity);
        count += dialers[count] != nullptr;
    }
    unref_dialers(source->dialers, source->count);
    source->dialers = dialers;
    source->count = count;
    source->version = ++sources->version;
    bool is_complete = host_history_record(&source->hosts, answer->addresses, answer->count) &&
                       count == answer->count;
    source->is_resolved = answer->is_resolved && is_complete;
    return is_complete;
}

static void run_update_task(struct loop_task *task)
{
    struct peer_source *source = container_of(task, struct peer_source, update_task);
    struct peer_source_set *sources = source->sources;
    list_remove(&source->incomplete_node);
    if (!sync_dialers(source))
        list_append(&sources->incomplete, &source->incomplete_node);
    loop_defer_task(sources->loop, sources->on_change);
}

static void on_resolved(struct resolver_watch *watch)
{
    struct peer_source *source = container_of(watch, struct peer_source, watch);
    loop_queue_background_task(source->sources->loop, &source->update_task);
}

static bool start_source(struct peer_source *source, const char *identity)
{
    struct peer_source_set *sources = source->sources;
    source->identity = identity != nullptr ? strdup(identity) : nullptr;
    if (!string_equal(source->identity, identity) ||
        !resolver_add_watch(sources->resolver, &source->endpoint, &source->watch, on_resolved))
        return false;
    if (source->endpoint.kind == ENDPOINT_NAME)
        list_append(&sources->named, &source->named_node);
    return sync_dialers(source);
}

struct peer_source *peer_source_acquire(struct peer_source_set *sources,
                                        const struct endpoint *endpoint, const char *identity)
{
    uint64_t hash = endpoint_hash(hash_string(HASH_SEED, identity), endpoint);
    hash_for_each (node, &sources->by_endpoint, hash) {
        struct peer_source *source = container_of(node, struct peer_source, node);
        if (endpoint_equal(&source->endpoint, endpoint) &&
            string_equal(source->identity, identity)) {
            source->ref_count++;
            return source;
        }
    }
    struct peer_source *source = malloc(sizeof *source);
    if (source == nullptr)
        return nullptr;
    *source = (struct peer_source){.sources = sources, .endpoint = *endpoint, .ref_count = 1};
    list_init(&source->named_node);
    list_init(&source->incomplete_node);
    host_history_init(&source->hosts);
    loop_task_init(&source->update_task, run_update_task);
    hash_table_insert(&sources->by_endpoint, &source->node, hash);
    if (start_source(source, identity))
        return source;
    peer_source_unref(source);
    return nullptr;
}

void peer_source_unref(struct peer_source *source)
{
    if (source == nullptr || --source->ref_count > 0)
        return;
    hash_table_remove(&source->sources->by_endpoint, &source->node);
    list_remove(&source->named_node);
    list_remove(&source->incomplete_node);
    loop_cancel_task(&source->update_task);
    resolver_remove_watch(&source->watch);
    unref_dialers(source->dialers, source->count);
    host_history_deinit(&source->hosts);
    free(source->identity);
    free(source);
}

const char *peer_source_get_failure(const struct peer_source *source)
{
    const char *failure = resolver_get_answer(&source->watch)->failure.text;
    if (!list_is_empty(&source->incomplete_node))
        return "out of memory";
    return failure[0] != '\0' ? failure : "its name is still being resolved";
}

void peer_source_set_init(struct peer_source_set *sources, struct resolver *resolver,
                          struct dialer_set *dialer_set)
{
    const struct link_runner_set_setup *worker = &dialer_set->runner_set->setup;
    *sources = (struct peer_source_set){.loop = worker->loop,
                                        .resolver = resolver,
                                        .dialer_set = dialer_set,
                                        .on_change = worker->on_change};
    list_init(&sources->named);
    list_init(&sources->incomplete);
}

static bool has_disconnected_since(const struct peer_source *source, uint64_t sequence)
{
    for (size_t i = 0; i < source->count; i++)
        if (source->dialers[i]->disconnect_sequence > sequence)
            return true;
    return false;
}

void peer_source_set_tick(struct peer_source_set *sources)
{
    list_for_each (node, &sources->incomplete)
        loop_queue_background_task(
            sources->loop, &container_of(node, struct peer_source, incomplete_node)->update_task);
    if (sources->seen_disconnect_sequence == sources->dialer_set->disconnect_sequence)
        return;
    list_for_each (node, &sources->named) {
        const struct peer_source *source = container_of(node, struct peer_source, named_node);
        if (has_disconnected_since(source, sources->seen_disconnect_sequence))
            resolver_refresh_name(&source->watch);
    }
    sources->seen_disconnect_sequence = sources->dialer_set->disconnect_sequence;
}

static bool is_ipv6(const struct dialer *dialer)
{
    return dialer->address.any.sa_family == AF_INET6;
}

static void hide_unused_family(const struct peer_source *source)
{
    bool has_had_link[2] = {}; /* indexed by is_ipv6() */
    for (size_t i = 0; i < source->count; i++)
        has_had_link[is_ipv6(source->dialers[i])] |= dialer_has_had_link(source->dialers[i]);
    if (has_had_link[0] == has_had_link[1])
        return;
    for (size_t i = 0; i < source->count; i++)
        if (!has_had_link[is_ipv6(source->dialers[i])])
            source->dialers[i]->hide_count++;
}

void peer_source_set_hide_unused_family(const struct peer_source_set *sources)
{
    list_for_each (node, &sources->named)
        hide_unused_family(container_of(node, struct peer_source, named_node));
}
