/* Creation, state transitions and destruction of the double's queue pairs. */
#include "objects.h"

#include <errno.h>

constexpr int RNR_RETRY_INFINITE = 7;
constexpr uint32_t PRIVILEGED_QKEY_MIN = 0x80000000;

struct list fake_qps = {&fake_qps, &fake_qps};
static uint32_t last_number;

/* When a queue pair fails, all its requests complete at once. */
static void reserve_cq_entries(struct ibv_cq *cq, const struct ibv_pd *pd, uint32_t entries)
{
    require(cq->context == pd->context, "the CQ and the protection domain have different contexts");
    fake_cq_from_ibv(cq)->reserved_entries += entries;
    require(fake_cq_from_ibv(cq)->reserved_entries <= (size_t)cq->cqe,
            "flushing %zu requests would overflow a CQ of %d entries",
            fake_cq_from_ibv(cq)->reserved_entries, cq->cqe);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
    LOCKED_AND_MAY_SLEEP;
    struct fake_device *device = fake_device_from_context(pd->context);
    struct ibv_qp_cap cap = qp_init_attr->cap;
    enum ibv_qp_type type = qp_init_attr->qp_type;
    require((type == IBV_QPT_RC || type == IBV_QPT_UD) && qp_init_attr->srq == nullptr &&
                !qp_init_attr->sq_sig_all,
            "only RC and UD without srq and sq_sig_all are modelled");
    if (type == IBV_QPT_UD && device->model.lacks_ud) {
        errno = EOPNOTSUPP;
        return nullptr;
    }
    if (cap.max_inline_data > device->model.max_inline ||
        device->fault == FAKE_REFUSES_QUEUE_PAIRS) {
        errno = EINVAL;
        return nullptr;
    }
    size_t bytes = device->model.get_qp_bytes(&cap);
    if (fake_should_fail_command(pd->context) || !fake_pin(pd->context, bytes))
        return nullptr;

    struct fake_qp *self = fake_create_object(pd->context, sizeof *self);
    last_number = last_number % 0xffffff + 1;
    self->qp = (struct ibv_qp){.context = pd->context,
                               .qp_context = qp_init_attr->qp_context,
                               .pd = pd,
                               .send_cq = qp_init_attr->send_cq,
                               .recv_cq = qp_init_attr->recv_cq,
                               .qp_num = last_number,
                               .state = IBV_QPS_RESET,
                               .qp_type = type};
    self->cap = qp_init_attr->cap = cap;
    self->pinned_bytes = bytes;
    pd->handle++;
    reserve_cq_entries(self->qp.send_cq, pd, cap.max_send_wr);
    reserve_cq_entries(self->qp.recv_cq, pd, cap.max_recv_wr);
    device->queue_pairs++;
    list_init(&self->receives);
    list_init(&self->sends);
    list_init(&self->delivered);
    list_append(&fake_qps, &self->node);
    return &self->qp;
}

struct fake_qp *fake_find_qp(uint32_t number)
{
    list_for_each (node, &fake_qps)
        if (container_of(node, struct fake_qp, node)->qp.qp_num == number)
            return container_of(node, struct fake_qp, node);
    return nullptr;
}

static int move_to_init(struct fake_qp *self, const struct ibv_qp_attr *attr)
{
    const struct fake_device *device = fake_device_from_context(self->qp.context);
    require_port(attr->port_num);
    require(attr->pkey_index < device->port.pkey_tbl_len, "pkey_index %u is out of range",
            attr->pkey_index);
    if (self->qp.qp_type == IBV_QPT_UD && attr->qkey >= PRIVILEGED_QKEY_MIN)
        return EPERM;
    self->init_attr = device->host->last_init_attr = *attr;
    return 0;
}

static int move_to_rtr(struct fake_qp *self, const struct ibv_qp_attr *attr)
{
    const struct fake_device *device = fake_device_from_context(self->qp.context);
    require(attr->path_mtu <= device->port.active_mtu, "path_mtu %u exceeds active_mtu %u",
            attr->path_mtu, device->port.active_mtu);
    self->rtr_attr = device->host->last_rtr_attr = *attr;
    return fake_check_route(device, &attr->ah_attr);
}

static int move_to_rts(struct fake_qp *self, const struct ibv_qp_attr *attr)
{
    require(attr->timeout != 0, "timeout 0 disables the ACK timeout");
    require(attr->rnr_retry < RNR_RETRY_INFINITE, "rnr_retry 7 retries without limit");
    self->rts_attr = fake_device_from_context(self->qp.context)->host->last_rts_attr = *attr;
    return 0;
}

struct fake_qp_transition {
    int mask; /* the required attributes, besides IBV_QP_STATE */
    int (*apply)(struct fake_qp *self, const struct ibv_qp_attr *attr); /* optional */
};

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
    static const struct fake_qp_transition ud_transitions[] = {
        [IBV_QPS_INIT] = {.mask = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
                          .apply = move_to_init},
        [IBV_QPS_RTS] = {.mask = IBV_QP_SQ_PSN},
    };
    static const struct fake_qp_transition rc_transitions[] = {
        [IBV_QPS_INIT] = {.mask = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
                          .apply = move_to_init},
        [IBV_QPS_RTR] = {.mask = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                 IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
                         .apply = move_to_rtr},
        [IBV_QPS_RTS] = {.mask = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                                 IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
                         .apply = move_to_rts},
    };
    const struct fake_qp_transition *transitions =
        qp->qp_type == IBV_QPT_UD ? ud_transitions : rc_transitions;
    bool resolved = (attr_mask & IBV_QP_AV) != 0 ? fake_resolve_neighbor(qp->context) : true;

    LOCKED_AND_MAY_SLEEP;
    struct fake_qp *self = container_of(qp, struct fake_qp, qp);
    if (fake_should_fail_command(qp->context))
        return errno;
    if (attr->qp_state == IBV_QPS_ERR && attr_mask == IBV_QP_STATE) {
        fake_fail_qp(self, IBV_WC_WR_FLUSH_ERR, true);
        return 0;
    }
    if (qp->state == IBV_QPS_ERR)
        return EINVAL;
    if (attr->qp_state == IBV_QPS_RTR && (attr_mask & IBV_QP_PKEY_INDEX) != 0) {
        self->init_attr.pkey_index = attr->pkey_index;
        attr_mask &= ~IBV_QP_PKEY_INDEX;
    }
    require(attr->qp_state == qp->state + 1 && attr->qp_state <= IBV_QPS_RTS &&
                attr_mask == (transitions[attr->qp_state].mask | IBV_QP_STATE),
            "invalid transition from state %u to %u with attr_mask %#x", qp->state, attr->qp_state,
            (unsigned)attr_mask);
    if (!resolved)
        return ETIMEDOUT;
    int code = transitions[attr->qp_state].apply != nullptr
                   ? transitions[attr->qp_state].apply(self, attr)
                   : 0;
    if (code == 0)
        qp->state = attr->qp_state;
    return code;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
    LOCKED_AND_MAY_SLEEP;
    struct fake_qp *self = container_of(qp, struct fake_qp, qp);
    if (fake_should_fail_destroy(qp->context))
        return errno;
    fake_discard_requests(self);
    fake_orphan_completions(self, qp->send_cq);
    fake_orphan_completions(self, qp->recv_cq);
    qp->pd->handle--;
    fake_cq_from_ibv(qp->send_cq)->reserved_entries -= self->cap.max_send_wr;
    fake_cq_from_ibv(qp->recv_cq)->reserved_entries -= self->cap.max_recv_wr;
    fake_device_from_context(qp->context)->queue_pairs--;
    fake_unpin(qp->context, self->pinned_bytes);
    list_remove(&self->node);
    fake_destroy_object(qp->context, self);
    return 0;
}
