/* Validates posted work requests, and checks that no buffer is reused before completion. */
#include "objects.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

constexpr int INLINE_SLOT_BYTES = 16;

static bool uses_key(const struct list *queue, uint32_t key)
{
    list_for_each (node, queue) {
        const struct fake_wr *wr = fake_wr_from_node(node);
        for (int i = 0; i < wr->request.num_sge; i++)
            if (!wr->copied && wr->sges[i].lkey == key)
                return true;
    }
    return false;
}

bool fake_is_region_in_use(const struct fake_mr *mr)
{
    list_for_each (node, &fake_qps) {
        const struct fake_qp *qp = container_of(node, struct fake_qp, node);
        if (uses_key(&qp->receives, mr->mr.lkey) || uses_key(&qp->sends, mr->mr.lkey) ||
            uses_key(&qp->delivered, mr->mr.lkey))
            return true;
    }
    return false;
}

void fake_discard_requests(struct fake_qp *qp)
{
    list_splice(&qp->sends, &qp->receives);
    list_splice(&qp->sends, &qp->delivered);
    for (struct list *node; (node = list_pop(&qp->sends)) != nullptr;)
        free(fake_wr_from_node(node));
}

/* The device owns a send buffer until a completion for it, or for a later send, is polled. */
void fake_free_sends(struct fake_qp *qp, uint64_t below)
{
    qp->sends_freed = max(qp->sends_freed, below);
    while (!list_is_empty(&qp->delivered) &&
           fake_wr_from_node(qp->delivered.next)->number < below) {
        struct fake_wr *wr = fake_wr_from_node(list_pop(&qp->delivered));
        const uint8_t *expected = wr->snapshot;
        for (int i = 0; i < wr->request.num_sge && !wr->copied; i++) {
            const struct ibv_sge *sge = &wr->sges[i];
            /* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): the count bounds the index */
            require(memcmp(fake_pointer_from_address(sge->addr), expected, sge->length) == 0,
                    "the buffer of send %" PRIu64 " was modified before its completion",
                    wr->number);
            expected += sge->length;
        }
        free(wr);
    }
}

static void check_send(const struct fake_qp *qp, const struct ibv_send_wr *request, bool copied)
{
    size_t len = 0;
    require(qp->qp.state >= IBV_QPS_RTS, "a send was posted in state %u, before RTS", qp->qp.state);
    require(qp->sends_posted - qp->sends_freed < qp->cap.max_send_wr,
            "a send queue of %u entries overflowed", qp->cap.max_send_wr);
    require(request->opcode == IBV_WR_SEND || request->opcode == IBV_WR_RDMA_WRITE,
            "opcode %u is not supported by every device", request->opcode);
    if (qp->qp.qp_type == IBV_QPT_UD)
        require(request->opcode == IBV_WR_SEND && request->wr.ud.ah != nullptr &&
                    request->wr.ud.ah->pd == qp->qp.pd,
                "a UD request needs IBV_WR_SEND and an address handle of its protection domain");
    require(request->num_sge >= 1 &&
                request->num_sge <= (int)min(qp->cap.max_send_sge, FAKE_MAX_SGE),
            "num_sge %d is out of range", request->num_sge);
    for (int i = 0; i < request->num_sge; i++) {
        const struct ibv_sge *sge = &request->sg_list[i];
        require(sge->length > 0, "SGE %d has length 0, which some devices read as 2 GiB", i);
        require(copied || fake_find_region(qp->qp.pd, sge->lkey, sge->addr, sge->length, 0),
                "SGE %d is outside the region with lkey %u", i, sge->lkey);
        len += sge->length;
    }
    require((request->send_flags & IBV_SEND_INLINE) == 0 || len <= qp->cap.max_inline_data,
            "an inline send of %zu bytes exceeds max_inline_data %u", len, qp->cap.max_inline_data);
}

/* Copies `request` and its payload, including the corruption that `model->gather_mode` causes. */
static struct fake_wr *gather_request(const struct device_model *model,
                                      const struct ibv_send_wr *request, bool copied)
{
    struct fake_wr head = {.request = *request, .copied = copied};
    for (int i = 0; i < request->num_sge; i++) {
        head.sges[i] = request->sg_list[model->gather_mode == GATHER_REPEATS_FIRST_SGE ? 0 : i];
        head.len += head.sges[i].length;
    }
    bool overlaps = copied && model->gather_mode == GATHER_INLINE_STRIDE_16;
    struct fake_wr *wr = fake_allocate(sizeof *wr + head.len + INLINE_SLOT_BYTES);
    *wr = head;
    uint8_t *position = wr->snapshot;
    for (int i = 0; i < request->num_sge; i++) {
        memcpy(position, fake_pointer_from_address(wr->sges[i].addr), wr->sges[i].length);
        position += overlaps ? INLINE_SLOT_BYTES : wr->sges[i].length;
    }
    if (copied && model->gather_mode == GATHER_CORRUPTS_INLINE)
        wr->snapshot[wr->len - 1] ^= 1;
    return wr;
}

static void post_one_send(struct fake_qp *qp, const struct ibv_send_wr *request)
{
    const struct fake_device *device = fake_device_from_context(qp->qp.context);
    bool is_inline = (request->send_flags & IBV_SEND_INLINE) != 0;
    bool copied = is_inline && !device->model.ignores_inline;
    check_send(qp, request, copied);

    struct fake_wr *wr = gather_request(&device->model, request, copied);
    wr->number = qp->sends_posted++;
    if (fake.lose_next_send)
        wr->retransmit_ns = device->host->now_ns + (UINT64_C(4096) << qp->rts_attr.timeout);
    fake.lose_next_send = false;
    if (fake.wire.gbit_per_s > 0)
        fake_schedule_arrival(qp, wr);
    list_append(&qp->sends, &wr->node);
    *(request->opcode == IBV_WR_SEND ? &fake.sends : &fake.writes) += 1;
    fake.inline_sends += is_inline;
}

static bool should_fail_post(const struct ibv_qp *qp)
{
    if (fake_should_fail_call())
        return true;
    if (qp->state != IBV_QPS_ERR ||
        !fake_device_from_context(qp->context)->model.refuses_posts_in_error)
        return false;
    errno = EINVAL;
    return true;
}

/* Each request of a chain counts as a call, so a failure leaves a chain partly posted. */
int fake_post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **bad_request)
{
    size_t count = 0;
    for (const struct ibv_send_wr *entry = request; entry != nullptr; entry = entry->next)
        count++;
    fake_run_call_hook(FAKE_POST_SEND, count);
    LOCKED;
    fake.posts++;
    for (*bad_request = request; *bad_request != nullptr; *bad_request = (*bad_request)->next) {
        if (should_fail_post(qp))
            return errno;
        post_one_send(container_of(qp, struct fake_qp, qp), *bad_request);
    }
    return 0;
}

static void post_one_receive(struct fake_qp *qp, const struct ibv_recv_wr *request)
{
    const struct ibv_sge *sge = request->sg_list;
    require(qp->qp.state >= IBV_QPS_INIT && request->num_sge == 1,
            "a receive was posted before INIT, or with num_sge other than 1");
    require(++qp->receive_count <= qp->cap.max_recv_wr, "a receive queue of %u entries overflowed",
            qp->cap.max_recv_wr);
    require(fake_find_region(qp->qp.pd, sge->lkey, sge->addr, sge->length, IBV_ACCESS_LOCAL_WRITE),
            "a receive buffer is outside the writable region with lkey %u", sge->lkey);
    list_for_each (node, &qp->receives)
        require(fake_wr_from_node(node)->sges[0].addr != sge->addr,
                "a receive buffer was posted twice");
    struct fake_wr *wr = fake_allocate(sizeof *wr);
    wr->request = (struct ibv_send_wr){.wr_id = request->wr_id, .num_sge = 1};
    wr->sges[0] = *sge;
    /* fake_receive_send() detects writes by the program from this pattern. */
    memset(fake_pointer_from_address(sge->addr), FAKE_POISON, sge->length);
    list_append(&qp->receives, &wr->node);
}

int fake_post_recv(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **bad_request)
{
    size_t count = 0;
    for (const struct ibv_recv_wr *entry = request; entry != nullptr; entry = entry->next)
        count++;
    fake_run_call_hook(FAKE_POST_RECEIVE, count);
    LOCKED;
    for (*bad_request = request; *bad_request != nullptr; *bad_request = (*bad_request)->next) {
        if (should_fail_post(qp))
            return errno;
        post_one_receive(container_of(qp, struct fake_qp, qp), *bad_request);
    }
    return 0;
}

void fake_fail_qp(struct fake_qp *qp, enum ibv_wc_status first, bool flush)
{
    if (qp->qp.state == IBV_QPS_ERR)
        return;
    qp->qp.state = IBV_QPS_ERR;
    enum ibv_wc_status status = first;
    list_for_each (node, &qp->sends) {
        if (flush || status == first)
            fake_complete_send(qp, fake_wr_from_node(node), status);
        status = IBV_WC_WR_FLUSH_ERR;
    }
    list_for_each (node, &qp->receives) {
        if (flush || status == first)
            fake_complete_receive(qp, fake_wr_from_node(node), status, 0, false);
        status = IBV_WC_WR_FLUSH_ERR;
    }
}

void fake_fail_queue_pairs(bool flush)
{
    LOCKED;
    list_for_each (node, &fake_qps)
        fake_fail_qp(container_of(node, struct fake_qp, node), IBV_WC_GENERAL_ERR, flush);
}
