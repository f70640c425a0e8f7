#include "rdma/setup/device_manager.h"

#include "base/clock.h"
#include "rdma/common/qp_params.h"

#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

static void run_scan(struct blocking_task *task)
{
    struct device_manager *manager = container_of(task, struct device_manager, scan_task);
    device_scan_run(&manager->scan, &manager->settings, &manager->devices,
                    manager->cq_groups.blocking_pool);
}

static void complete_request(struct device_manager *manager, struct port_request *request)
{
    struct rdma_port *ports = (void *)manager->scan.ports.data;
    size_t count = manager->scan.ports.len / sizeof *ports;
    if (count == 0) {
        request->on_done(request, nullptr, &manager->scan.port_error);
        return;
    }
    for (size_t i = 0; i < count; i++)
        ports[i].link_count = cq_group_set_count_members(&manager->cq_groups, ports[i].device);
    unsigned node = 0;
    (void)syscall(SYS_getcpu, nullptr, &node, nullptr);
    struct port_query query = {.offer = request->offer,
                               .peer_key = request->peer_key,
                               .numa_node = (int)node,
                               .rotation = manager->rotation++,
                               .now_ms = clock_now_ms()};
    struct rdma_port port;
    struct error err;
    bool is_selected = port_selector_select(ports, count, &manager->history, &query, &port, &err);
    request->on_done(request, is_selected ? &port : nullptr, &err);
}

static void release_dead_devices(struct device_manager *manager)
{
    list_for_each_safe (node, &manager->devices) {
        struct rdma_device *device = container_of(node, struct rdma_device, node);
        if (device->is_dead || manager->is_stopping) {
            list_remove(node);
            device_unref(device);
        }
    }
}

static void start_scan_if_needed(struct device_manager *manager)
{
    if (manager->is_scanning || list_is_empty(&manager->queued_requests))
        return;
    list_splice(&manager->current_requests, &manager->queued_requests);
    manager->is_scanning = true;
    blocking_pool_submit(manager->cq_groups.blocking_pool, &manager->scan_task);
}

/* `scan->ports` has one element for each GID, and those of one port are adjacent. */
static size_t count_ports(const struct device_scan *scan)
{
    const struct rdma_port *ports = (const void *)scan->ports.data;
    size_t count = 0;
    for (size_t i = 0; i < scan->ports.len / sizeof *ports; i++)
        count += i == 0 || ports[i].device != ports[i - 1].device ||
                 ports[i].number != ports[i - 1].number;
    return count;
}

static void on_scan_done(struct blocking_task *task)
{
    struct device_manager *manager = container_of(task, struct device_manager, scan_task);
    list_for_each (node, &manager->scan.opened)
        device_start(container_of(node, struct rdma_device, node), manager->cq_groups.loop->base);
    list_splice(&manager->devices, &manager->scan.opened);
    manager->port_count = count_ports(&manager->scan);
    for (struct list *node; (node = list_pop(&manager->current_requests)) != nullptr;)
        complete_request(manager, container_of(node, struct port_request, node));
    buffer_free(&manager->scan.ports);
    release_dead_devices(manager);
    manager->is_scanning = false;
    start_scan_if_needed(manager);
}

bool device_manager_request_port(struct device_manager *manager, struct port_request *request,
                                 struct error *err)
{
    if (!blocking_pool_ensure_thread(manager->cq_groups.blocking_pool, err))
        return false;
    list_append(&manager->queued_requests, &request->node);
    start_scan_if_needed(manager);
    return true;
}

struct device_manager *device_manager_new(struct loop *loop, const struct rdma_settings *settings,
                                          struct qp_quota *quota, unsigned rotation)
{
    struct device_manager *manager = calloc(1, sizeof *manager);
    if (manager == nullptr)
        return nullptr;
    manager->settings = *settings;
    manager->rotation = rotation;
    manager->cq_groups = (struct cq_group_set){
        .loop = loop,
        .blocking_pool = blocking_pool_new(loop->base),
        .pin_budget = quota->pin_budget,
        .comp_vector = rotation,
        /* An RDMA WRITE and its notification need two send entries for one remote slot. */
        .send_depth = (uint32_t)round_up_to_power_of_two(2 * (size_t)settings->slots),
        .recv_depth = settings->slots + RC_RESERVED_SLOTS,
    };
    manager->scan_task = (struct blocking_task){.run = run_scan, .on_done = on_scan_done};
    list_init(&manager->cq_groups.groups);
    list_init(&manager->devices);
    list_init(&manager->current_requests);
    list_init(&manager->queued_requests);
    manager->quota = quota;
    manager->quota_messages = message_queue_new(loop->base);
    if (manager->cq_groups.blocking_pool != nullptr && manager->quota_messages != nullptr)
        return manager;
    device_manager_free(manager);
    return nullptr;
}

void device_manager_free(struct device_manager *manager)
{
    manager->is_stopping = true;
    if (!manager->is_scanning)
        release_dead_devices(manager);
    blocking_pool_free(manager->cq_groups.blocking_pool);
    message_queue_free(manager->quota_messages);
    free(manager);
}
