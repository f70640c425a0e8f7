/* rdma/setup/port_selector.h: selects the port for a connection attempt, from the ports' attributes
 * and the results of earlier attempts. Without those results, a broken port that appears active
 * would always win, because it has the fewest links. No I/O and no clock. */
#pragma once
#include "rdma/common/port.h"

constexpr size_t PORT_HISTORY_CAPACITY = 256;

enum port_result {
    PORT_RESULT_UNKNOWN,
    PORT_RESULT_SUCCESS,
    PORT_RESULT_FAILURE
};

struct port_history_entry {
    uint8_t gid[16];
    uint64_t peer_key;
    enum port_result result;
    unsigned mtu_limit_bytes; /* or 0 */
    uint64_t sequence;        /* orders the updates */
    uint64_t updated_ms;
};

/* The last result for each pair of a local GID and a peer. Zero-initialize it. When it is full, the
 * least recently updated entry is evicted. */
struct port_history {
    struct port_history_entry entries[PORT_HISTORY_CAPACITY];
    size_t count;
    uint64_t sequence;
};

struct port_query {
    const struct rdma_address *offer; /* the initiator's address; nullptr on the initiator */
    uint64_t peer_key;
    int numa_node;   /* of the worker */
    size_t rotation; /* breaks ties: the search starts at this index */
    uint64_t now_ms;
};

/* `peer_key` is any number that is constant for one peer. */
void port_history_record_result(struct port_history *history, const struct rdma_port *port,
                                uint64_t peer_key, enum port_result result, uint64_t now_ms);

/* Limits later attempts from `port` to this peer to `mtu_bytes`. */
void port_history_limit_mtu(struct port_history *history, const struct rdma_port *port,
                            uint64_t peer_key, unsigned mtu_bytes, uint64_t now_ms);

/* Copies the best of `count` ports, at least one, to *out, and applies its MTU limit. Returns false
 * if none can reach `query->offer`. */
[[nodiscard]] bool port_selector_select(const struct rdma_port *ports, size_t count,
                                        const struct port_history *history,
                                        const struct port_query *query, struct rdma_port *out,
                                        struct error *err);
