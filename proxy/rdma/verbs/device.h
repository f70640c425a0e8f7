/* rdma/verbs/device.h: one worker's context on an RDMA device, and its asynchronous events. Call
 * only from that worker, unless stated otherwise. */
#pragma once
#include "base/error.h"
#include "event/blocking_pool.h"
#include "transport/transport.h"

#include <stdatomic.h>

struct event;
struct ibv_async_event;
struct ibv_context;
struct ibv_device;

constexpr char DEVICE_ACCESS_HINT[] =
    "in a pod, request the RDMA device plugin's resource (a hostPath is not enough); elsewhere, "
    "let this user read and write /dev/infiniband/uverbs*";

struct rdma_device {
    struct list node; /* for the caller of device_open() */
    struct ibv_context *verbs;
    struct device_info info;
    size_t max_cq_entries;
    uint8_t port_count;
    int numa_node;       /* or -1 */
    atomic_bool is_dead; /* it was reset or removed, and must be reopened. Any thread may set it */
    struct list watches; /* of struct device_watch; watchers add and remove themselves */
    struct {
        int code; /* an errno value */
        uint64_t until_ms;
    } ud_failure; /* the last failure to create a UD queue pair; ud_qp.c maintains it */

    struct blocking_pool *blocking_pool;
    struct blocking_task close_task;
    struct event *async_event;
    unsigned ref_count;
};

struct device_watch {
    struct list node;
    /* The objects in `event` may have been destroyed: compare the pointers, never dereference. */
    void (*on_event)(struct device_watch *watch, const struct ibv_async_event *event);
};

/* Returns a device with one reference, or nullptr. Blocks: call it from a blocking task. */
struct rdma_device *device_open(struct ibv_device *ibv_device, struct blocking_pool *blocking_pool,
                                struct error *err);

/* Starts to read asynchronous events on `base`. Sets `is_dead` on failure. */
void device_start(struct rdma_device *device, struct event_base *base);

struct rdma_device *device_ref(struct rdma_device *device);

/* Dropping the last reference closes `device` in a blocking task. */
void device_unref(struct rdma_device *device);
