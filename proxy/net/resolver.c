#include "net/resolver.h"

#include "base/clock.h"

#include <event2/event.h>
#include <stdlib.h>

constexpr uint64_t RETRY_MS = 1000;

/* Names that are added together are refreshed this far apart, since a burst of lookups would take
 * CPU time from the workers. */
constexpr uint64_t STAGGER_MS = 5;

struct resolver_name {
    struct hash_node node;
    struct list watches;
    struct resolver *resolver;
    struct endpoint endpoint;
    struct resolver_answer answer;
    bool is_notifying;

    /* Only for ENDPOINT_NAME. */
    struct event *timer; /* starts the next lookup; not pending during one */
    struct dns_subscription subscription;
    struct dns_result *result; /* the source of `answer`, or nullptr */
    uint64_t last_result_ms;
    uint64_t stagger_ms;       /* subtracted from the first refresh interval */
    bool is_refresh_requested; /* since the last lookup started */
};

static void unref_result_queue(struct resolver *resolver)
{
    if (--resolver->subscription_count > 0)
        return;
    message_queue_free(resolver->result_queue);
    resolver->result_queue = nullptr;
}

static void free_if_unwatched(struct resolver_name *name)
{
    if (!list_is_empty(&name->watches) || name->is_notifying)
        return;
    hash_table_remove(&name->resolver->names, &name->node);
    if (name->subscription.host != nullptr) {
        dns_unsubscribe(&name->subscription);
        unref_result_queue(name->resolver);
    }
    if (name->timer != nullptr)
        event_free(name->timer);
    dns_result_unref(name->result);
    free(name->answer.addresses);
    free(name);
}

static void notify_watches(struct resolver_name *name)
{
    struct list pending;
    list_init(&pending);
    list_splice(&pending, &name->watches);
    name->is_notifying = true;
    for (struct list *node; (node = list_pop(&pending)) != nullptr;) {
        struct resolver_watch *watch = container_of(node, struct resolver_watch, node);
        list_append(&name->watches, node);
        watch->on_answer(watch);
    }
    name->is_notifying = false;
    free_if_unwatched(name);
}

static void schedule_lookup(struct resolver_name *name, uint64_t delay_ms)
{
    struct timeval delay = timeval_from_ms(min(delay_ms, name->resolver->refresh_ms));
    evtimer_add(name->timer, &delay);
}

static void schedule_next_lookup(struct resolver_name *name)
{
    uint64_t interval_ms = max(name->resolver->refresh_ms, 1);
    if (name->answer.failure.text[0] != '\0')
        interval_ms = min(interval_ms, RETRY_MS);
    name->last_result_ms = clock_now_ms();
    schedule_lookup(name, name->is_refresh_requested
                              ? RESOLVER_MIN_REFRESH_MS
                              : interval_ms - name->stagger_ms % interval_ms);
    name->stagger_ms = 0;
}

static void report_no_resources(struct resolver_name *name)
{
    error_set(&name->answer.failure, 0, "cannot resolve %s: out of memory or threads",
              name->endpoint.host);
    name->answer.is_resolved = true;
    dns_result_unref(name->result);
    name->result = nullptr;
    schedule_next_lookup(name);
    notify_watches(name);
}

static bool store_answer(struct resolver_answer *answer, const struct dns_result *result,
                         uint16_t port)
{
    struct address *addresses = calloc(result->count + 1, sizeof *addresses);
    if (addresses == nullptr)
        return false;
    for (size_t i = 0; i < result->count; i++) {
        addresses[i] = result->addresses[i];
        if (addresses[i].any.sa_family == AF_INET)
            addresses[i].v4.sin_port = htons(port);
        else
            addresses[i].v6.sin6_port = htons(port);
    }
    free(answer->addresses);
    *answer = (struct resolver_answer){.addresses = addresses,
                                       .count = result->count,
                                       .is_resolved = true,
                                       .failure = result->failure};
    return true;
}

static void on_result(struct message *message)
{
    struct resolver_name *name = container_of(message, struct resolver_name, subscription.message);
    struct dns_result *result = dns_ref_result(&name->subscription);
    bool has_changed = result != name->result;
    dns_result_unref(name->result);
    name->result = result;
    if (result == nullptr ||
        (has_changed && !store_answer(&name->answer, result, name->endpoint.port))) {
        report_no_resources(name);
        return;
    }
    schedule_next_lookup(name);
    if (has_changed)
        notify_watches(name);
}

static void on_timer(evutil_socket_t, short, void *user)
{
    struct resolver_name *name = user;
    bool is_urgent = name->is_refresh_requested || !name->answer.is_resolved;
    name->is_refresh_requested = false;
    if (!dns_request_lookup(&name->subscription, is_urgent))
        report_no_resources(name);
}

static bool subscribe_name(struct resolver_name *name)
{
    struct resolver *resolver = name->resolver;
    name->stagger_ms = resolver->subscription_count * STAGGER_MS;
    if (resolver->subscription_count == 0)
        resolver->result_queue = message_queue_new(resolver->base);
    if (resolver->result_queue == nullptr)
        return false;
    resolver->subscription_count++;
    if (!dns_subscribe(&name->subscription, name->endpoint.host, resolver->result_queue,
                       on_result)) {
        unref_result_queue(resolver);
        return false;
    }
    name->result = dns_ref_result(&name->subscription);
    if (name->result != nullptr && !store_answer(&name->answer, name->result, name->endpoint.port))
        return false;
    name->timer = evtimer_new(resolver->base, on_timer, name);
    return name->timer != nullptr && evtimer_add(name->timer, &(struct timeval){}) == 0;
}

static bool store_literal_address(struct resolver_name *name)
{
    struct resolver_answer *answer = &name->answer;
    *answer = (struct resolver_answer){
        .addresses = malloc(sizeof(struct address)), .count = 1, .is_resolved = true};
    return answer->addresses != nullptr && endpoint_to_address(&name->endpoint, answer->addresses);
}

static struct resolver_name *find_or_add_name(struct resolver *resolver,
                                              const struct endpoint *endpoint)
{
    uint64_t hash = endpoint_hash(HASH_SEED, endpoint);
    hash_for_each (node, &resolver->names, hash) {
        struct resolver_name *name = container_of(node, struct resolver_name, node);
        if (endpoint_equal(&name->endpoint, endpoint))
            return name;
    }
    struct resolver_name *name = calloc(1, sizeof *name);
    if (name == nullptr)
        return nullptr;
    name->resolver = resolver;
    name->endpoint = *endpoint;
    list_init(&name->watches);
    hash_table_insert(&resolver->names, &name->node, hash);
    if (endpoint->kind == ENDPOINT_NAME ? subscribe_name(name) : store_literal_address(name))
        return name;
    free_if_unwatched(name);
    return nullptr;
}

void resolver_init(struct resolver *resolver, struct event_base *base, uint32_t refresh_ms)
{
    *resolver = (struct resolver){.base = base, .refresh_ms = refresh_ms};
}

bool resolver_add_watch(struct resolver *resolver, const struct endpoint *endpoint,
                        struct resolver_watch *watch, void (*on_answer)(struct resolver_watch *))
{
    watch->name = find_or_add_name(resolver, endpoint);
    watch->on_answer = on_answer;
    if (watch->name != nullptr)
        list_append(&watch->name->watches, &watch->node);
    return watch->name != nullptr;
}

void resolver_remove_watch(struct resolver_watch *watch)
{
    struct resolver_name *name = watch->name;
    if (name == nullptr)
        return;
    watch->name = nullptr;
    list_remove(&watch->node);
    free_if_unwatched(name);
}

const struct resolver_answer *resolver_get_answer(const struct resolver_watch *watch)
{
    return &watch->name->answer;
}

void resolver_refresh_name(const struct resolver_watch *watch)
{
    struct resolver_name *name = watch->name;
    if (name->timer == nullptr || name->is_refresh_requested || !name->answer.is_resolved)
        return;
    name->is_refresh_requested = true;
    uint64_t age_ms = clock_now_ms() - name->last_result_ms;
    if (evtimer_pending(name->timer, nullptr))
        schedule_lookup(name, RESOLVER_MIN_REFRESH_MS - min(age_ms, RESOLVER_MIN_REFRESH_MS));
}
