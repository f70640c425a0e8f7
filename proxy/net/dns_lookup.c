#include "net/dns_lookup.h"

#include "base/cleanup.h"
#include "base/log.h"
#include "event/thread_pool.h"

#include <netdb.h>
#include <stdlib.h>

struct dns_host {
    struct hash_node node;
    struct list list_node, job, subscriptions;
    bool is_inherited;             /* until dns_refresh_inherited() */
    bool is_submitted;             /* `job` is queued or running */
    struct dns_result *result;     /* or nullptr */
    struct dns_result *new_result; /* from resolve_host() to publish_result() */
    char name[];
};

/* Protects `hosts` and each host. It is locked before the pool's and any message queue's. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct hash_table hosts;
static struct list host_list = {&host_list, &host_list};

static void resolve_host(struct list *job);
static void publish_result(struct list *job);

/* Never stopped, since getaddrinfo() cannot be interrupted and would delay the exit. */
static const struct thread_pool_config pool_config = {.thread_name = "sidelane-dns",
                                                      .max_threads = DNS_THREADS_MAX,
                                                      .run = resolve_host,
                                                      .finish = publish_result};
static struct thread_pool pool = THREAD_POOL_INITIALIZER(pool, &pool_config);

void dns_result_unref(struct dns_result *result)
{
    if (result != nullptr && --result->ref_count == 0)
        free(result);
}

static struct dns_result *result_new(size_t count)
{
    struct dns_result *result = calloc(1, sizeof *result + count * sizeof(struct address));
    if (result != nullptr) {
        result->ref_count = 1;
        result->count = count;
    }
    return result;
}

static struct dns_result *result_from_addrinfo(const struct addrinfo *found)
{
    size_t count = 0;
    for (const struct addrinfo *entry = found; entry != nullptr; entry = entry->ai_next)
        count++;
    struct dns_result *result = result_new(count);
    for (size_t i = 0; result != nullptr && found != nullptr; i++, found = found->ai_next)
        memcpy(&result->addresses[i], found->ai_addr,
               min(found->ai_addrlen, sizeof(struct address)));
    return result;
}

/* glibc also returns EAI_NONAME when it cannot open the hosts file or a socket. */
static bool is_nonexistent_name(int status, int error_code)
{
    if (error_code == EMFILE || error_code == ENFILE || error_code == ENOMEM)
        return false;
#ifdef EAI_NODATA
    if (status == EAI_NODATA)
        return true;
#endif
    return status == EAI_NONAME;
}

static struct dns_result *result_from_error(const struct dns_host *host, int status, int error_code)
{
    bool keeps_addresses = host->result != nullptr && !is_nonexistent_name(status, error_code);
    struct dns_result *result = result_new(keeps_addresses ? host->result->count : 0);
    if (result == nullptr)
        return nullptr;
    if (keeps_addresses)
        memcpy(result->addresses, host->result->addresses, result->count * sizeof(struct address));
    error_set(&result->failure, 0, "cannot resolve %s: %s", host->name, gai_strerror(status));
    return result;
}

static int compare_addresses(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(struct address));
}

/* Ignores the order, which DNS servers rotate. Returns false when out of memory. */
static bool is_same_result(const struct dns_result *a, const struct dns_result *b)
{
    if (a->count != b->count || strcmp(a->failure.text, b->failure.text) != 0)
        return false;
    size_t size = a->count * sizeof(struct address);
    struct address *both = malloc(2 * size + 1);
    if (both == nullptr)
        return false;
    qsort(memcpy(both, a->addresses, size), a->count, sizeof *both, compare_addresses);
    qsort(memcpy(both + a->count, b->addresses, size), a->count, sizeof *both, compare_addresses);
    bool is_same = memcmp(both, both + a->count, size) == 0;
    free(both);
    return is_same;
}

/* Sets new_result if the result has changed. It needs no lock: only this job writes `result`. */
static void resolve_host(struct list *job)
{
    struct dns_host *host = container_of(job, struct dns_host, job);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM};
    struct addrinfo *found = nullptr;
    errno = 0;
    int status = getaddrinfo(host->name, nullptr, &hints, &found);
    struct dns_result *result =
        status == 0 ? result_from_addrinfo(found) : result_from_error(host, status, errno);
    if (status == 0)
        freeaddrinfo(found);
    if (result == nullptr || (host->result != nullptr && is_same_result(result, host->result))) {
        free(result);
        return;
    }
    if (status != 0)
        log_warning("%s%s", result->failure.text,
                    result->count > 0 ? "; keeping the last answer" : "");
    host->new_result = result;
}

/* A host whose lookup is running is freed later, by publish_result(). */
static void free_host_if_unused(struct dns_host *host)
{
    if (!list_is_empty(&host->subscriptions) || host->is_inherited)
        return;
    if (host->is_submitted && !thread_pool_cancel(&pool, &host->job))
        return;
    hash_table_remove(&hosts, &host->node);
    list_remove(&host->list_node);
    dns_result_unref(host->result);
    free(host);
}

static void publish_result(struct list *job)
{
    struct dns_host *host = container_of(job, struct dns_host, job);
    LOCK_GUARD(&mutex);
    if (host->new_result != nullptr) {
        dns_result_unref(host->result);
        host->result = host->new_result;
        host->new_result = nullptr;
    }
    host->is_submitted = false;
    list_for_each (node, &host->subscriptions) {
        struct dns_subscription *entry = container_of(node, struct dns_subscription, host_node);
        message_queue_post(entry->queue, &entry->message);
    }
    free_host_if_unused(host);
}

bool dns_request_lookup(struct dns_subscription *subscription, bool is_urgent)
{
    struct dns_host *host = subscription->host;
    LOCK_GUARD(&mutex);
    if (thread_pool_ensure_thread(&pool) != 0)
        return false;
    if (message_queue_contains(subscription->queue, &subscription->message))
        return true;
    if (!host->is_submitted || (is_urgent && thread_pool_cancel(&pool, &host->job)))
        thread_pool_submit(&pool, &host->job, is_urgent);
    host->is_submitted = true;
    return true;
}

struct dns_result *dns_ref_result(const struct dns_subscription *subscription)
{
    LOCK_GUARD(&mutex);
    struct dns_result *result = subscription->host->result;
    if (result != nullptr)
        result->ref_count++;
    return result;
}

static struct dns_host *find_or_add_host(const char *name)
{
    uint64_t hash = hash_string(HASH_SEED, name);
    hash_for_each (node, &hosts, hash) {
        struct dns_host *host = container_of(node, struct dns_host, node);
        if (strcmp(host->name, name) == 0)
            return host;
    }
    size_t size = strlen(name) + 1;
    struct dns_host *host = calloc(1, sizeof *host + size);
    if (host == nullptr)
        return nullptr;
    memcpy(host->name, name, size);
    list_init(&host->subscriptions);
    hash_table_insert(&hosts, &host->node, hash);
    list_append(&host_list, &host->list_node);
    return host;
}

bool dns_subscribe(struct dns_subscription *subscription, const char *name,
                   struct message_queue *queue, message_fn *on_result)
{
    LOCK_GUARD(&mutex);
    struct dns_host *host = find_or_add_host(name);
    if (host == nullptr)
        return false;
    *subscription = (struct dns_subscription){.host = host, .queue = queue};
    message_init(&subscription->message, on_result);
    list_append(&host->subscriptions, &subscription->host_node);
    if (host->result != nullptr)
        message_queue_post(queue, &subscription->message);
    return true;
}

void dns_unsubscribe(struct dns_subscription *subscription)
{
    LOCK_GUARD(&mutex);
    list_remove(&subscription->host_node);
    message_queue_cancel(subscription->queue, &subscription->message);
    free_host_if_unused(subscription->host);
    subscription->host = nullptr;
}

void dns_for_each_result(void (*visit)(void *user, const char *name,
                                       const struct dns_result *result),
                         void *user)
{
    LOCK_GUARD(&mutex);
    list_for_each (node, &host_list) {
        const struct dns_host *host = container_of(node, struct dns_host, list_node);
        if (host->result != nullptr && host->result->count > 0)
            visit(user, host->name, host->result);
    }
}

void dns_inherit_result(const char *name, const struct address *addresses, size_t count)
{
    LOCK_GUARD(&mutex);
    struct dns_host *host = find_or_add_host(name);
    if (host == nullptr || host->result != nullptr || host->is_submitted)
        return;
    host->is_inherited = true;
    host->result = result_new(count);
    if (host->result != nullptr)
        memcpy(host->result->addresses, addresses, count * sizeof *addresses);
}

void dns_refresh_inherited(void)
{
    LOCK_GUARD(&mutex);
    list_for_each_safe (node, &host_list) {
        struct dns_host *host = container_of(node, struct dns_host, list_node);
        if (!host->is_inherited)
            continue;
        host->is_inherited = false;
        if (list_is_empty(&host->subscriptions)) {
            free_host_if_unused(host);
        } else if (!host->is_submitted && thread_pool_ensure_thread(&pool) == 0) {
            thread_pool_submit(&pool, &host->job, false);
            host->is_submitted = true;
        }
    }
}
