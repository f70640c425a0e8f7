#include "rdma/setup/port_selector.h"

#include <string.h>

/* When its history entry expires, a port is tried again with its full MTU. */
constexpr uint64_t HISTORY_TTL_MS = 300000;

/* The peer key under which a port's last result with any peer is stored. */
constexpr uint64_t ANY_PEER = UINT64_MAX;

/* In order of precedence. A higher value is better. */
enum port_criterion {
    CRITERION_SAME_SUBNET,
    CRITERION_HEALTH_WITH_PEER,
    CRITERION_SPEED,
    CRITERION_SUCCEEDED_WITH_PEER,
    CRITERION_HEALTH,
    CRITERION_SAME_NUMA_NODE,
    CRITERION_IPV4,
    CRITERION_FEWEST_LINKS,
    CRITERION_COUNT
};

struct port_score {
    uint64_t values[CRITERION_COUNT];
};

/* Returns `history->count` if there is no such entry. */
static size_t find_entry_index(const struct port_history *history, const struct rdma_port *port,
                               uint64_t peer_key)
{
    size_t index = 0;
    while (index < history->count &&
           (history->entries[index].peer_key != peer_key ||
            memcmp(history->entries[index].gid, port->address.gid, sizeof port->address.gid) != 0))
        index++;
    return index;
}

/* Returns a zeroed entry if there is none, or if it has expired. */
static struct port_history_entry get_history_entry(const struct port_history *history,
                                                   const struct rdma_port *port, uint64_t peer_key,
                                                   uint64_t now_ms)
{
    size_t index = find_entry_index(history, port, peer_key);
    if (index == history->count || now_ms - history->entries[index].updated_ms >= HISTORY_TTL_MS)
        return (struct port_history_entry){};
    return history->entries[index];
}

static size_t find_oldest_index(const struct port_history *history)
{
    size_t found = 0;
    for (size_t i = 1; i < history->count; i++)
        if (history->entries[i].sequence < history->entries[found].sequence)
            found = i;
    return found;
}

static struct port_history_entry *refresh_entry(struct port_history *history,
                                                const struct rdma_port *port, uint64_t peer_key,
                                                uint64_t now_ms)
{
    struct port_history_entry entry = get_history_entry(history, port, peer_key, now_ms);
    size_t index = find_entry_index(history, port, peer_key);
    if (index == PORT_HISTORY_CAPACITY)
        index = find_oldest_index(history);
    else if (index == history->count)
        history->count++;
    memcpy(entry.gid, port->address.gid, sizeof entry.gid);
    entry.peer_key = peer_key;
    entry.sequence = ++history->sequence;
    entry.updated_ms = now_ms;
    history->entries[index] = entry;
    return &history->entries[index];
}

void port_history_record_result(struct port_history *history, const struct rdma_port *port,
                                uint64_t peer_key, enum port_result result, uint64_t now_ms)
{
    refresh_entry(history, port, peer_key, now_ms)->result = result;
    refresh_entry(history, port, ANY_PEER, now_ms)->result = result;
}

void port_history_limit_mtu(struct port_history *history, const struct rdma_port *port,
                            uint64_t peer_key, unsigned mtu_bytes, uint64_t now_ms)
{
    refresh_entry(history, port, peer_key, now_ms)->mtu_limit_bytes = mtu_bytes;
}

static bool can_reach(const struct rdma_port *port, const struct port_query *query,
                      struct error *err)
{
    const struct rdma_address *offer = query->offer;
    if (offer == nullptr)
        return true;
    if (offer->fabric != port->address.fabric)
        return error_set(err, 0, "one side is on %s, the other on %s",
                         rdma_fabric_get_display_name(offer->fabric),
                         rdma_fabric_get_display_name(port->address.fabric));
    if (rdma_address_get_ip(offer, 0).any.sa_family ==
        rdma_address_get_ip(&port->address, 0).any.sa_family)
        return true;
    error_set(err, 0, "no usable GID on %s port %u", port->device_name, port->number);
    error_add_hint(err, "both sides need an IP address of the same family on their RDMA interface");
    return false;
}

/* Failed ports are retried in rotation, starting with the oldest failure. */
static uint64_t get_health_rank(const struct port_history_entry *entry)
{
    return entry->result == PORT_RESULT_FAILURE ? UINT64_MAX - 1 - entry->sequence : UINT64_MAX;
}

static struct port_score compute_score(const struct rdma_port *port,
                                       const struct port_history *history,
                                       const struct port_query *query)
{
    struct port_history_entry with_peer =
        get_history_entry(history, port, query->peer_key, query->now_ms);
    struct port_history_entry with_any = get_history_entry(history, port, ANY_PEER, query->now_ms);
    struct address_range subnet = {rdma_address_get_ip(&port->address, 0), port->prefix_bits};
    struct address peer =
        query->offer != nullptr ? rdma_address_get_ip(query->offer, 0) : subnet.base;
    return (struct port_score){{
        [CRITERION_SAME_SUBNET] = address_range_contains(&subnet, &peer),
        [CRITERION_HEALTH_WITH_PEER] = get_health_rank(&with_peer),
        [CRITERION_SPEED] = port->speed_mbit,
        [CRITERION_SUCCEEDED_WITH_PEER] = with_peer.result == PORT_RESULT_SUCCESS,
        [CRITERION_HEALTH] = get_health_rank(&with_any),
        [CRITERION_SAME_NUMA_NODE] = port->numa_node == query->numa_node,
        [CRITERION_IPV4] = peer.any.sa_family == AF_INET || port->address.fabric == RDMA_INFINIBAND,
        [CRITERION_FEWEST_LINKS] = UINT64_MAX - port->link_count,
    }};
}

static bool is_higher_score(const struct port_score *a, const struct port_score *b)
{
    for (size_t i = 0; i < CRITERION_COUNT; i++)
        if (a->values[i] != b->values[i])
            return a->values[i] > b->values[i];
    return false;
}

bool port_selector_select(const struct rdma_port *ports, size_t count,
                          const struct port_history *history, const struct port_query *query,
                          struct rdma_port *out, struct error *err)
{
    const struct rdma_port *best = nullptr;
    struct port_score best_score = {};
    for (size_t i = 0; i < count; i++) {
        const struct rdma_port *port = &ports[(query->rotation + i) % count];
        if (!can_reach(port, query, err))
            continue;
        struct port_score score = compute_score(port, history, query);
        if (best == nullptr || is_higher_score(&score, &best_score)) {
            best = port;
            best_score = score;
        }
    }
    if (best == nullptr)
        return false;
    *out = *best;
    unsigned limit =
        get_history_entry(history, best, query->peer_key, query->now_ms).mtu_limit_bytes;
    if (limit != 0 && limit < out->mtu_bytes)
        out->mtu_bytes = limit;
    return true;
}
