/* peer/host_history.h: the IP addresses that one entry of `peer` has, and has had. DNS omits a
 * server while it is down, and its address must still not be routed to another. Not thread-safe. */
#pragma once
#include "base/list.h"
#include "net/address_map.h"

/* The number of previous addresses that are kept, in addition to the current ones. */
constexpr size_t HOST_HISTORY_PREVIOUS_MAX = 1024;

/* Must not move. */
struct host_history {
    struct list entries; /* least recently recorded first */
    struct hash_table by_ip;
};

void host_history_init(struct host_history *history);
void host_history_deinit(struct host_history *history);

/* Records the current `addresses`. Returns false if memory ran out before all were recorded. */
[[nodiscard]] bool host_history_record(struct host_history *history,
                                       const struct address *addresses, size_t count);

/* Adds every address to `saved`, least recent first. When out of memory, some are omitted. */
void host_history_save(const struct host_history *history, struct address_map *saved);

/* Adds the addresses of `saved` as less recent than all present ones. When out of memory, some are
 * omitted. The next host_history_record() applies the limit. */
void host_history_restore(struct host_history *history, const struct address_map *saved);

/* Ignores the port of `address`. False unless it is an IP address. */
bool host_history_contains(const struct host_history *history, const struct address *address);
