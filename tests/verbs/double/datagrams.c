/* The double's address handles, and the delivery of UD datagrams. */
#include "objects.h"

#include <errno.h>
#include <string.h>

constexpr int GRH_BYTES = 40;
constexpr int MTU_MAX = 4096;

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
    bool resolved = fake_resolve_neighbor(pd->context);
    LOCKED_AND_MAY_SLEEP;
    struct fake_device *device = fake_device_from_context(pd->context);
    if (fake_should_fail_command(pd->context))
        return nullptr;
    errno = resolved ? fake_check_route(device, attr) : ETIMEDOUT;
    if (errno != 0)
        return nullptr;
    struct fake_ah *self = fake_create_object(pd->context, sizeof *self);
    *self = (struct fake_ah){.ah = {.context = pd->context, .pd = pd}, .path = *attr};
    pd->handle++;
    device->address_handles++;
    return &self->ah;
}

static bool uses_address_handle(const struct list *queue, const struct ibv_ah *ah)
{
    list_for_each (node, queue)
        if (fake_wr_from_node(node)->request.wr.ud.ah == ah)
            return true;
    return false;
}

int ibv_destroy_ah(struct ibv_ah *ah)
{
    LOCKED_AND_MAY_SLEEP;
    if (fake_should_fail_destroy(ah->context))
        return errno;
    list_for_each (node, &fake_qps) {
        const struct fake_qp *qp = container_of(node, struct fake_qp, node);
        if (qp->qp.pd == ah->pd)
            require(!uses_address_handle(&qp->sends, ah) &&
                        !uses_address_handle(&qp->delivered, ah),
                    "an address handle was destroyed before its sends completed");
    }
    ah->pd->handle--;
    fake_device_from_context(ah->context)->address_handles--;
    fake_destroy_object(ah->context, container_of(ah, struct fake_ah, ah));
    return 0;
}

/* The first GRH_BYTES of a UD receive buffer count in byte_len even if no GRH was sent. */
void fake_receive_datagram(struct fake_qp *to, const uint8_t *bytes, size_t len)
{
    uint8_t message[GRH_BYTES + MTU_MAX];
    if (to->qp.state < IBV_QPS_RTR || to->qp.state > IBV_QPS_RTS ||
        len > 128U << fake_device_from_context(to->qp.context)->port.active_mtu)
        return;
    if (list_is_empty(&to->receives)) {
        fake.overruns++;
        return;
    }
    memset(message, 'G', GRH_BYTES);
    memcpy(message + GRH_BYTES, bytes, len);
    fake_receive_send(to, message, GRH_BYTES + len, false);
}

static void deliver_datagram(const struct fake_datagram *datagram)
{
    struct fake_qp *to = fake_find_qp(datagram->qp_number);
    if (to != nullptr && to->qp.qp_type == IBV_QPT_UD && to->init_attr.qkey == datagram->queue_key)
        fake_receive_datagram(to, datagram->bytes, datagram->len);
}

void fake_deliver_datagram(const struct fake_datagram *datagram)
{
    LOCKED;
    deliver_datagram(datagram);
}

void fake_send_datagram(const struct fake_qp *from, const struct fake_wr *wr)
{
    const struct fake_ah *handle = container_of(wr->request.wr.ud.ah, struct fake_ah, ah);
    struct fake_datagram datagram = {.qp_number = wr->request.wr.ud.remote_qpn,
                                     .queue_key = wr->request.wr.ud.remote_qkey,
                                     .bytes = wr->snapshot,
                                     .len = wr->len};
    const struct fake_qp *to = fake_find_qp(datagram.qp_number);
    if (to == nullptr || !fake_is_datagram_routable(from, &handle->path, to, wr->len))
        return;
    if (fake.intercept != nullptr)
        fake.intercept(&datagram);
    else
        deliver_datagram(&datagram);
}
