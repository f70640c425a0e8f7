#include "rdma/verbs/device.h"

#include "base/file.h"
#include "base/string_util.h"

#include <dlfcn.h>
#include <errno.h>
#include <event2/event.h>
#include <infiniband/verbs.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int read_numa_node(const struct ibv_device *ibv_device)
{
    char path[IBV_SYSFS_PATH_MAX + 32];
    struct buffer text = {};
    struct error unused;
    int node = -1;
    snprintf(path, sizeof path, "%s/device/numa_node", ibv_device->ibdev_path);
    if (file_read(path, KIB(1), &text, &unused))
        node = (int)strtol(buffer_get_string(&text), nullptr, 10);
    buffer_free(&text);
    return node;
}

/* Returns the file name of the shared library that contains `function`, or "". */
static const char *get_library_name(void (*function)(), char path[PATH_MAX])
{
    Dl_info found;
    void *address = nullptr;
    memcpy(&address, &function, sizeof address);
    if (dladdr(address, &found) == 0 || realpath(found.dli_fname, path) == nullptr)
        return "";
    return strrchr(path, '/') + 1;
}

/* rdma-core has no call that returns its version, but its file names contain it:
 * libibverbs.so.1.14.44.0 belongs to 44.0. A provider is libmlx5.so.1.24.44.0 or librxe-rdmav34.so.
 */
static struct device_info query_info(const struct ibv_context *verbs,
                                     const struct ibv_device_attr *attributes)
{
    struct device_info info = {.vendor_id = attributes->vendor_id,
                               .part_id = attributes->vendor_part_id,
                               .provider = "unknown",
                               .provider_version = "unknown"};
    char path[PATH_MAX];
    string_copy(info.firmware, sizeof info.firmware, attributes->fw_ver);
    (void)sscanf(get_library_name((void (*)())verbs->ops.post_send, path), "lib%15[^-.]",
                 info.provider);
    (void)sscanf(get_library_name((void (*)())ibv_get_device_list, path),
                 "libibverbs.so.%*[0-9].%*[0-9].%15s", info.provider_version);
    return info;
}

static bool open_and_query(struct rdma_device *device, struct ibv_device *ibv_device,
                           struct error *err)
{
    device->verbs = ibv_open_device(ibv_device);
    if (device->verbs == nullptr) {
        int cause = errno;
        error_set(err, cause, "the RDMA device %s may not be opened", ibv_device->name);
        if (cause == EACCES || cause == EPERM || cause == ENOENT)
            error_add_hint(err, "%s", DEVICE_ACCESS_HINT);
        return false;
    }
    struct ibv_device_attr attributes = {};
    int code = ibv_query_device(device->verbs, &attributes);
    if (code == 0) {
        device->info = query_info(device->verbs, &attributes);
        device->max_cq_entries = (size_t)attributes.max_cqe;
        device->port_count = attributes.phys_port_cnt;
        return true;
    }
    ibv_close_device(device->verbs);
    return error_set(err, code, "cannot query the RDMA device %s", ibv_device->name);
}

struct rdma_device *device_open(struct ibv_device *ibv_device, struct blocking_pool *blocking_pool,
                                struct error *err)
{
    struct rdma_device *device = malloc(sizeof *device);
    if (device == nullptr) {
        error_set(err, ENOMEM, "cannot open the RDMA device %s", ibv_device->name);
        return nullptr;
    }
    *device = (struct rdma_device){
        .numa_node = read_numa_node(ibv_device), .blocking_pool = blocking_pool, .ref_count = 1};
    list_init(&device->node);
    list_init(&device->watches);
    if (open_and_query(device, ibv_device, err))
        return device;
    free(device);
    return nullptr;
}

static void on_async_event(evutil_socket_t, short, void *user)
{
    struct rdma_device *device = user;
    struct ibv_async_event event;
    if (ibv_get_async_event(device->verbs, &event) == 0) {
        ibv_ack_async_event(&event);
    } else if (errno == EAGAIN || errno == EINTR) {
        return;
    } else { /* the device has been removed */
        event.event_type = IBV_EVENT_DEVICE_FATAL;
    }
    /* On a dead device, destroying an object does not wait for its events. A later event could
     * reference an object that a blocking task has freed, so stop reading. */
    if (event.event_type == IBV_EVENT_DEVICE_FATAL) {
        event_del(device->async_event);
        device->is_dead = true;
    }
    list_for_each (node, &device->watches) {
        struct device_watch *watch = container_of(node, struct device_watch, node);
        watch->on_event(watch, &event);
    }
}

void device_start(struct rdma_device *device, struct event_base *base)
{
    int fd = device->verbs->async_fd;
    (void)evutil_make_socket_nonblocking(fd);
    device->async_event = event_new(base, fd, EV_READ | EV_PERSIST, on_async_event, device);
    if (device->async_event == nullptr || event_add(device->async_event, nullptr) != 0)
        device->is_dead = true;
}

struct rdma_device *device_ref(struct rdma_device *device)
{
    device->ref_count++;
    return device;
}

static void close_device(struct blocking_task *task)
{
    ibv_close_device(container_of(task, struct rdma_device, close_task)->verbs);
}

static void on_closed(struct blocking_task *task)
{
    free(container_of(task, struct rdma_device, close_task));
}

void device_unref(struct rdma_device *device)
{
    if (--device->ref_count > 0)
        return;
    if (device->async_event != nullptr)
        event_free(device->async_event);
    device->close_task = (struct blocking_task){.run = close_device, .on_done = on_closed};
    blocking_pool_submit(device->blocking_pool, &device->close_task);
}
