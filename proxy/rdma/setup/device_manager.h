/* rdma/setup/device_manager.h: one worker's RDMA state apart from its transports: open devices,
 * completion queues, port history and threads for blocking calls. Call only from that worker. */
#pragma once
#include "rdma/setup/port_selector.h"
#include "rdma/setup/qp_quota.h"
#include "rdma/verbs/cq_group.h"
#include "rdma/verbs/device_scan.h"

struct device_manager {
    struct rdma_settings settings;
    struct cq_group_set cq_groups; /* for RC queue pairs */
    struct port_history history;
    struct qp_quota *quota;               /* the process's */
    struct message_queue *quota_messages; /* notifies this worker's quota entries */
    size_t port_count;                    /* usable ports in the last scan */

    /* Private to device_manager.c. */
    struct list devices; /* a running scan reads this list, so it changes only between scans */
    size_t rotation;
    struct blocking_task scan_task;
    struct device_scan scan;
    bool is_scanning, is_stopping;
    struct list current_requests; /* the running scan completes these */
    struct list queued_requests;  /* the next scan completes these */
};

/* A connection attempt's request for a port. Concurrent requests share one device scan. */
struct port_request {
    struct list node;                 /* remove it to cancel the request */
    const struct rdma_address *offer; /* the initiator's address; nullptr on the initiator */
    uint64_t peer_key;                /* identifies the peer in the port history */
    /* `port` is nullptr on failure. `port->device` is borrowed for the call. */
    void (*on_done)(struct port_request *request, const struct rdma_port *port,
                    const struct error *err);
};

/* Copies `settings`, and borrows `loop` and `quota`. `rotation` selects the completion vector and
 * the first choice among equal devices. Opens no device. Returns nullptr on failure. */
struct device_manager *device_manager_new(struct loop *loop, const struct rdma_settings *settings,
                                          struct qp_quota *quota, unsigned rotation);

/* Call after every queue pair is closed. Waits until they and the devices are destroyed. */
void device_manager_free(struct device_manager *manager);

/* If this returns true, `request->on_done` runs in a later loop iteration. */
[[nodiscard]] bool device_manager_request_port(struct device_manager *manager,
                                               struct port_request *request, struct error *err);
