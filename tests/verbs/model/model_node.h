/* One node of the model: a real RDMA link with the default settings, and one stream. The initiator
 * always has more data to send, and the responder consumes all data immediately. */
#pragma once
#include "../fake_tcp.h"
#include "cpu.h"
#include "link/link.h"

struct model_node {
    struct model_cpu cpu;
    struct link_settings settings;
    struct budget window_budget;
    struct link *link;
    struct fake_tcp tcp;
    struct loop_task flush_task;
    uint64_t tick_at_ns;
    struct mux_stream stream;
    uint64_t transferred_bytes; /* sent by the initiator, or received by the responder */
};

/* The node on fake.hosts[0] is the initiator. */
void model_node_start(struct model_node *node, struct model_node *peer, struct fake_host *host,
                      bool encrypt);
void model_node_stop(struct model_node *node);
