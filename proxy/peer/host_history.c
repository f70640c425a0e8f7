#include "peer/host_history.h"

#include <stdlib.h>

struct host_history_entry {
    struct list node;
    struct hash_node ip_node;
    struct ip_port host; /* its port is 0 */
};

static struct ip_port get_host(const struct address *address)
{
    struct address unmapped = *address;
    address_unmap(&unmapped);
    struct ip_port host = address_to_ip_port(&unmapped);
    host.port = 0;
    return host;
}

static uint64_t hash_host(const struct ip_port *host)
{
    return hash_bytes(HASH_SEED, host->ip, host->ip_len);
}

static struct host_history_entry *find_entry(const struct host_history *history,
                                             const struct ip_port *host)
{
    hash_for_each (node, &history->by_ip, hash_host(host)) {
        struct host_history_entry *entry = container_of(node, struct host_history_entry, ip_node);
        if (ip_port_equal(&entry->host, host))
            return entry;
    }
    return nullptr;
}

static void trim_entries(struct host_history *history, size_t max_count)
{
    while (history->by_ip.count > max_count) {
        struct host_history_entry *entry =
            container_of(list_pop(&history->entries), struct host_history_entry, node);
        hash_table_remove(&history->by_ip, &entry->ip_node);
        free(entry);
    }
}

/* Returns false when out of memory. */
static bool record_host(struct host_history *history, const struct ip_port *host)
{
    struct host_history_entry *entry = find_entry(history, host);
    if (entry != nullptr) {
        list_remove(&entry->node);
    } else {
        entry = malloc(sizeof *entry);
        if (entry == nullptr)
            return false;
        entry->host = *host;
        hash_table_insert(&history->by_ip, &entry->ip_node, hash_host(host));
    }
    list_append(&history->entries, &entry->node);
    return true;
}

void host_history_init(struct host_history *history)
{
    *history = (struct host_history){};
    list_init(&history->entries);
}

void host_history_deinit(struct host_history *history)
{
    trim_entries(history, 0);
}

bool host_history_record(struct host_history *history, const struct address *addresses,
                         size_t count)
{
    bool is_complete = true;
    for (size_t i = 0; i < count; i++) {
        struct ip_port host = get_host(&addresses[i]);
        if (host.ip_len > 0)
            is_complete &= record_host(history, &host);
    }
    trim_entries(history, count + HOST_HISTORY_PREVIOUS_MAX);
    return is_complete;
}

void host_history_save(const struct host_history *history, struct address_map *saved)
{
    list_for_each (node, &history->entries) {
        const struct ip_port *host = &container_of(node, struct host_history_entry, node)->host;
        struct address address = address_from_ip(host->ip, host->ip_len, 0);
        address_map_find_or_add(saved, &address, sizeof(struct address_entry));
    }
}

void host_history_restore(struct host_history *history, const struct address_map *saved)
{
    size_t present_count = history->by_ip.count;
    address_map_for_each (const struct address_entry, entry, saved) {
        struct ip_port host = get_host(&entry->address);
        if (find_entry(history, &host) == nullptr)
            record_host(history, &host);
    }
    for (size_t i = 0; i < present_count; i++)
        list_append(&history->entries, list_pop(&history->entries));
}

bool host_history_contains(const struct host_history *history, const struct address *address)
{
    struct ip_port host = get_host(address);
    return find_entry(history, &host) != nullptr;
}
