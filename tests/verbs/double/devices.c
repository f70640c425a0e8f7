/* Listing, opening and querying the double's devices, and their asynchronous events. */
#include "objects.h"

#include <endian.h>
#include <errno.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

struct list fake_contexts = {&fake_contexts, &fake_contexts};

struct ibv_device **ibv_get_device_list(int *num_devices)
{
    LOCKED_AND_MAY_SLEEP;
    fake_read_environment();
    if (fake_should_fail_call())
        return nullptr;
    struct ibv_device **list =
        fake_create_object(nullptr, sizeof(struct ibv_device * [FAKE_DEVICES + 1]));
    for (int i = 0; i < fake.current_host->device_count; i++)
        list[i] = &fake.current_host->devices[i].device;
    if (num_devices != nullptr)
        *num_devices = fake.current_host->device_count;
    return list;
}

void ibv_free_device_list(struct ibv_device **list)
{
    LOCKED;
    fake_destroy_object(nullptr, list);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    LOCKED_AND_MAY_SLEEP;
    if (fake_should_fail_call())
        return nullptr;
    struct fake_context *self = fake_create_object(nullptr, sizeof *self);
    self->context = (struct ibv_context){.device = device,
                                         .ops = {.post_send = fake_post_send,
                                                 .post_recv = fake_post_recv,
                                                 .poll_cq = fake_poll_cq,
                                                 .req_notify_cq = fake_arm_cq},
                                         .async_fd = eventfd(0, EFD_SEMAPHORE),
                                         .num_comp_vectors = FAKE_VECTORS};
    list_append(&fake_contexts, &self->node);
    fake.opens++;
    return &self->context;
}

int ibv_close_device(struct ibv_context *context)
{
    LOCKED_AND_MAY_SLEEP;
    struct fake_context *self = fake_context_from_ibv(context);
    require(self->children == 0, "a context was closed with %zu live objects", self->children);
    close(context->async_fd);
    list_remove(&self->node);
    fake_destroy_object(nullptr, self);
    return 0;
}

static void raise_event(struct fake_context *self, enum ibv_event_type type)
{
    require(self->events_raised - self->events_read < FAKE_EVENTS, "%d async events are unread",
            FAKE_EVENTS);
    self->events[self->events_raised++ % FAKE_EVENTS] = type;
    eventfd_write(self->context.async_fd, 1);
}

void fake_raise_event(struct fake_device *device, enum ibv_event_type type)
{
    LOCKED;
    list_for_each (node, &fake_contexts) {
        struct fake_context *self = container_of(node, struct fake_context, node);
        if (self->context.device == &device->device && !self->dead)
            raise_event(self, type);
    }
}

void fake_reset_device(struct fake_device *device)
{
    LOCKED;
    list_for_each (node, &fake_contexts) {
        struct fake_context *self = container_of(node, struct fake_context, node);
        if (self->context.device != &device->device || self->dead)
            continue;
        raise_event(self, IBV_EVENT_DEVICE_FATAL);
        raise_event(self, IBV_EVENT_PORT_ERR);
        self->dead = true;
        eventfd_write(self->context.async_fd, 1); /* never read, so the fd stays readable */
        fake_hang_up_channels(&self->context);
    }
    list_for_each (node, &fake_qps) {
        struct fake_qp *qp = container_of(node, struct fake_qp, node);
        if (fake_context_from_ibv(qp->qp.context)->dead)
            qp->qp.state = IBV_QPS_ERR;
    }
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    LOCKED;
    struct fake_context *self = fake_context_from_ibv(context);
    fake.calls++;
    if (self->events_read == self->events_raised) {
        errno = self->dead ? EIO : EAGAIN;
        return -1;
    }
    /* ibv_open_device(3) forbids this while another thread may destroy the event's object. */
    require(!self->fatal_event_read, "an event was read after IBV_EVENT_DEVICE_FATAL");
    eventfd_t count = 0;
    eventfd_read(context->async_fd, &count);
    *event = (struct ibv_async_event){
        .element.port_num = 1, .event_type = self->events[self->events_read++ % FAKE_EVENTS]};
    self->fatal_event_read = event->event_type == IBV_EVENT_DEVICE_FATAL;
    fake.live_objects++; /* until it is acknowledged */
    return 0;
}

void ibv_ack_async_event(struct ibv_async_event *)
{
    LOCKED;
    fake.live_objects--;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device_attr)
{
    LOCKED_AND_MAY_SLEEP;
    if (fake_should_fail_command(context))
        return errno;
    *device_attr =
        (struct ibv_device_attr){.fw_ver = "1.0",
                                 .vendor_id = fake_device_from_context(context)->model.vendor_id,
                                 .max_qp = 1 << 16,
                                 .max_qp_wr = 1 << 14,
                                 .max_sge = FAKE_MAX_SGE,
                                 .max_cqe = 1 << 20,
                                 .max_pkeys = FAKE_PKEYS,
                                 .phys_port_cnt = 1};
    return 0;
}

int(ibv_query_port)(struct ibv_context *context, uint8_t port_num,
                    struct _compat_ibv_port_attr *port_attr)
{
    LOCKED_AND_MAY_SLEEP;
    require_port(port_num);
    if (fake_should_fail_command(context))
        return errno;
    memcpy(port_attr, &fake_device_from_context(context)->port, sizeof(struct ibv_port_attr));
    return 0;
}

/* Returns false if the entry at `index` is empty. */
static bool fill_gid_entry(const struct fake_device *device, uint32_t index,
                           struct ibv_gid_entry *out)
{
    if (index >= FAKE_GIDS || device->gids[index].gid.global.interface_id == 0)
        return false;
    *out = (struct ibv_gid_entry){.gid = device->gids[index].gid,
                                  .gid_index = index,
                                  .port_num = 1,
                                  .gid_type = device->gids[index].type,
                                  .ndev_ifindex = device->model.infiniband ? 0 : 2};
    return true;
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port_num, uint32_t gid_index,
                      struct ibv_gid_entry *entry, uint32_t flags, size_t entry_size)
{
    LOCKED_AND_MAY_SLEEP;
    const struct fake_device *device = fake_device_from_context(context);
    require(flags == 0 && entry_size == sizeof *entry,
            "flags %#x or entry_size %zu is not modelled", flags, entry_size);
    require_port(port_num);
    require(gid_index < (uint32_t)device->port.gid_tbl_len, "gid_index %u is out of range",
            gid_index);
    fake.gid_queries++;
    if (gid_index < FAKE_GIDS && fake_should_fail_command(context))
        return errno;
    return fill_gid_entry(device, gid_index, entry) ? 0 : ENODATA;
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries,
                             size_t max_entries, uint32_t flags, size_t entry_size)
{
    LOCKED_AND_MAY_SLEEP;
    require(flags == 0 && entry_size == sizeof *entries,
            "flags %#x or entry_size %zu is not modelled", flags, entry_size);
    fake.gid_queries++;
    if (fake_should_fail_command(context))
        return -errno;
    size_t count = 0;
    for (uint32_t index = 0; index < FAKE_GIDS; index++) {
        struct ibv_gid_entry entry;
        if (!fill_gid_entry(fake_device_from_context(context), index, &entry))
            continue;
        if (count == max_entries)
            return -EINVAL;
        entries[count++] = entry;
    }
    return (ssize_t)count;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port_num, int index, __be16 *pkey)
{
    LOCKED_AND_MAY_SLEEP;
    const struct fake_device *device = fake_device_from_context(context);
    require_port(port_num);
    if (fake_should_fail_command(context) || index < 0 || index >= device->port.pkey_tbl_len)
        return -1;
    *pkey = htobe16(device->pkeys[index]);
    return 0;
}

/* The membership bit of `pkey` must match too. */
int ibv_get_pkey_index(struct ibv_context *context, uint8_t port_num, __be16 pkey)
{
    __be16 entry = 0;
    for (int index = 0; ibv_query_pkey(context, port_num, index, &entry) == 0; index++)
        if (entry == pkey)
            return index;
    return -1;
}
