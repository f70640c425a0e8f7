#include "rdma/verbs/queue_pair.h"

#include "rdma/common/pin_budget.h"

#include <assert.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdlib.h>

constexpr int HOP_LIMIT = 64;
constexpr int RNR_TIMER_640_US = 12;

int queue_pair_post_receives(const struct queue_pair *pair,
                             const struct recv_completion *completions, size_t count)
{
    struct ibv_recv_wr requests[CQ_POLL_BATCH_SIZE];
    struct ibv_sge sges[CQ_POLL_BATCH_SIZE];
    struct ibv_recv_wr *bad_request = nullptr;
    assert(count > 0 && count <= CQ_POLL_BATCH_SIZE);
    for (size_t i = 0; i < count; i++) {
        uint32_t slot = completions[i].slot;
        sges[i] = (struct ibv_sge){(uintptr_t)queue_pair_get_recv_slot(pair, slot),
                                   pair->slot_bytes, pair->memory.slice.lkey};
        requests[i] = (struct ibv_recv_wr){.wr_id = cq_member_make_wr_id(pair->cq_member, slot),
                                           .next = i + 1 < count ? &requests[i + 1] : nullptr,
                                           .sg_list = &sges[i],
                                           .num_sge = 1};
    }
    return abs(ibv_post_recv(pair->qp, requests, &bad_request));
}

static bool post_all_receives(const struct queue_pair *pair, struct error *err)
{
    for (uint32_t slot = 0; slot < pair->recv_depth; slot++) {
        int code = queue_pair_post_receives(pair, &(struct recv_completion){.slot = slot}, 1);
        if (code != 0)
            return error_set(err, code, "cannot post a receive");
    }
    return true;
}

static bool create_qp(struct queue_pair *pair, enum queue_pair_type type,
                      const struct cq_member_queues *queues, struct error *err)
{
    /* Some devices reject an inline size instead of rounding it down. Intel's E810 allows 101. */
    static const uint32_t inline_sizes[] = {256, 128, 96, 64, 0};
    pair->pd = ibv_alloc_pd(queues->verbs);
    if (pair->pd == nullptr)
        return error_set(err, errno, "cannot allocate a protection domain");
    for (size_t i = 0; i < COUNT_OF(inline_sizes) && pair->qp == nullptr; i++) {
        struct ibv_qp_init_attr init_attributes = {
            .send_cq = queues->send_cq,
            .recv_cq = queues->recv_cq,
            .cap = {.max_send_wr = queues->send_depth,
                    .max_recv_wr = queues->recv_depth,
                    .max_send_sge = 1,
                    .max_recv_sge = 1,
                    .max_inline_data = inline_sizes[i]},
            .qp_type = type == QUEUE_PAIR_RC ? IBV_QPT_RC : IBV_QPT_UD,
        };
        pair->qp = ibv_create_qp(pair->pd, &init_attributes);
        pair->inline_bytes = init_attributes.cap.max_inline_data;
    }
    if (pair->qp == nullptr)
        return pin_set_call_error(errno,
                                  type == QUEUE_PAIR_RC ? "cannot create an RC queue pair"
                                                        : "cannot create a UD queue pair",
                                  err);
    pair->number = pair->qp->qp_num;
    return true;
}

bool queue_pair_create(struct queue_pair *pair, enum queue_pair_type type, struct cq_member *member,
                       size_t memory_bytes, uint32_t slot_bytes, struct error *err)
{
    struct cq_member_queues queues;
    if (!cq_member_create_queues(member, &queues, err) || !create_qp(pair, type, &queues, err) ||
        !memory_region_register(&pair->memory, pair->pd, nullptr, memory_bytes, false, err))
        return false;
    pair->cq_member = member;
    pair->recv_depth = queues.recv_depth;
    pair->slot_bytes = slot_bytes;
    pair->send_queue = send_queue_new(pair->qp, member, queues.send_depth, pair->inline_bytes);
    return pair->send_queue != nullptr || error_set(err, ENOMEM, "cannot allocate a send queue");
}

/* NOLINTBEGIN(bugprone-invalid-enum-default-initialization): `mask` excludes the unset fields. */

static bool modify_qp(const struct queue_pair *pair, struct ibv_qp_attr *attributes, int mask,
                      struct error *err)
{
    int code = ibv_modify_qp(pair->qp, attributes, IBV_QP_STATE | mask);
    return code == 0 || error_set(err, code, "cannot start the queue pair");
}

bool queue_pair_start_rc(struct queue_pair *pair, const struct rdma_port *port, uint16_t pkey_index,
                         bool allows_remote_write, struct error *err)
{
    struct ibv_qp_attr attributes = {.qp_state = IBV_QPS_INIT,
                                     .pkey_index = pkey_index,
                                     .port_num = port->number,
                                     .qp_access_flags =
                                         allows_remote_write ? IBV_ACCESS_REMOTE_WRITE : 0};
    int mask = IBV_QP_PORT | IBV_QP_ACCESS_FLAGS |
               (port->address.fabric != RDMA_IWARP ? IBV_QP_PKEY_INDEX : 0);
    pair->pkey_index = pkey_index;
    return modify_qp(pair, &attributes, mask, err) && post_all_receives(pair, err);
}

static bool set_address_error(const struct rdma_port *port, int code, struct error *err)
{
    error_set(err, code, "cannot resolve the peer's address");
    if (code == ENODEV && !port->is_in_local_netns)
        error_add_hint(err,
                       "this driver refuses the GID of another network namespace: give the pod "
                       "an interface of its own on the RDMA network (macvlan, ipvlan or SR-IOV), "
                       "or use hostNetwork");
    else if (code == ETIMEDOUT || code == EHOSTUNREACH || code == ENETUNREACH)
        error_add_hint(err,
                       "the peer is unreachable on the RDMA network: check ARP and the routes");
    return false;
}

static struct ibv_ah_attr make_ah_attributes(const struct queue_pair_path *path)
{
    const struct rdma_address *peer = &path->remote->address;
    struct ibv_ah_attr address = {.grh = {.sgid_index = path->port->gid_index,
                                          .hop_limit = HOP_LIMIT,
                                          .traffic_class = (uint8_t)(path->negotiated.dscp << 2)},
                                  .dlid = peer->lid,
                                  .sl = path->negotiated.service_level,
                                  .is_global = path->negotiated.uses_grh,
                                  .port_num = path->port->number};
    memcpy(address.grh.dgid.raw, peer->gid, sizeof peer->gid);
    return address;
}

bool queue_pair_connect(struct queue_pair *pair, const struct queue_pair_path *path,
                        struct error *err)
{
    struct ibv_qp_attr receive = {
        .qp_state = IBV_QPS_RTR,
        .path_mtu = (enum ibv_mtu)__builtin_ctz(path->negotiated.mtu_bytes / 128),
        .dest_qp_num = path->remote->qp_number,
        .rq_psn = path->remote->initial_psn,
        .ah_attr = make_ah_attributes(path),
        .pkey_index = path->pkey_index,
        .min_rnr_timer = RNR_TIMER_640_US,
    };
    int code = ibv_modify_qp(pair->qp, &receive,
                             IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                                 IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER |
                                 (path->pkey_index != pair->pkey_index ? IBV_QP_PKEY_INDEX : 0));
    if (code != 0)
        return set_address_error(path->port, code, err);

    struct ibv_qp_attr send = {
        .qp_state = IBV_QPS_RTS,
        .sq_psn = path->local->initial_psn,
        .timeout = path->negotiated.ack_timeout,
        .retry_cnt = path->negotiated.retries,
        .rnr_retry = (uint8_t)path->rnr_retries,
    };
    return modify_qp(pair, &send,
                     IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                         IBV_QP_MAX_QP_RD_ATOMIC,
                     err);
}

bool queue_pair_start_ud(struct queue_pair *pair, const struct rdma_port *port, uint16_t pkey_index,
                         uint32_t qkey, struct error *err)
{
    static const struct {
        enum ibv_qp_state state;
        int mask;
    } steps[] = {{IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY},
                 {IBV_QPS_RTR, 0},
                 {IBV_QPS_RTS, IBV_QP_SQ_PSN}};
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        struct ibv_qp_attr attributes = {.qp_state = steps[i].state,
                                         .pkey_index = pkey_index,
                                         .port_num = port->number,
                                         .qkey = qkey};
        if (!modify_qp(pair, &attributes, steps[i].mask, err))
            return false;
    }
    return post_all_receives(pair, err);
}

/* NOLINTEND(bugprone-invalid-enum-default-initialization) */

struct ibv_ah *queue_pair_create_ah(const struct queue_pair *pair,
                                    const struct queue_pair_path *path, struct error *err)
{
    struct ibv_ah_attr address = make_ah_attributes(path);
    struct ibv_ah *ah = ibv_create_ah(pair->pd, &address);
    if (ah == nullptr)
        set_address_error(path->port, errno, err);
    return ah;
}

void queue_pair_destroy_ah(struct ibv_ah *ah)
{
    ibv_destroy_ah(ah);
}

void queue_pair_stop(struct queue_pair *pair)
{
    if (pair->qp != nullptr)
        ibv_destroy_qp(pair->qp);
    pair->qp = nullptr;
}

void queue_pair_destroy(struct queue_pair *pair)
{
    queue_pair_stop(pair);
    send_queue_free(pair->send_queue);
    memory_region_deregister(&pair->memory);
    if (pair->pd != nullptr)
        ibv_dealloc_pd(pair->pd);
    *pair = (struct queue_pair){};
}
