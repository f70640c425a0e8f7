/* Delivers the double's messages, either with random timing or over a link with a fixed rate. */
#include "objects.h"

#include <stdlib.h>
#include <string.h>

/* Steps until an unroutable send fails. On a real device the retries take far longer than a round
 * trip, so earlier messages must get their replies first. */
constexpr int RETRY_STEPS = 20;

/* Preamble, inter-frame gap, and the headers and checksums of Ethernet, IPv4, UDP and RoCE. */
constexpr int PACKET_OVERHEAD_BYTES = 82;

static uint64_t step_count; /* calls of fake_run_step() */

static void record_write(const struct fake_mr *region)
{
    require(region != nullptr, "no writable region matches the key, address and length of a write");
    fake.strictly_ordered_writes += (region->access & IBV_ACCESS_RELAXED_ORDERING) == 0;
}

static void apply_write(struct fake_qp *to, uint32_t key, uint64_t address, const uint8_t *bytes,
                        size_t len)
{
    require((to->init_attr.qp_access_flags & IBV_ACCESS_REMOTE_WRITE) != 0,
            "qp_access_flags of the destination lacks IBV_ACCESS_REMOTE_WRITE");
    record_write(fake_find_region(to->qp.pd, key, address, len, IBV_ACCESS_REMOTE_WRITE));
    memcpy(fake_pointer_from_address(address), bytes, len);
}

/* A missing receive fails the test regardless of rnr_retry, since credits must prevent it. */
void fake_receive_send(struct fake_qp *to, const uint8_t *message, size_t len, bool solicited)
{
    struct list *node = list_pop(&to->receives);
    require(node != nullptr, "queue pair %u has no receive posted", to->qp.qp_num);
    struct fake_wr *receive = fake_wr_from_node(node);
    const struct ibv_sge *sge = receive->sges;
    uint8_t *buffer = fake_pointer_from_address(sge->addr);
    require(len <= sge->length, "a message of %zu bytes exceeds its %u-byte receive buffer", len,
            sge->length);
    require(buffer[0] == FAKE_POISON && buffer[len - 1] == FAKE_POISON,
            "the program wrote to a posted receive buffer");
    record_write(fake_find_region(to->qp.pd, sge->lkey, sge->addr, len, IBV_ACCESS_LOCAL_WRITE));
    memcpy(buffer, message, len);
    if (fake.tamper != nullptr)
        fake.tamper(buffer, len);
    fake_complete_receive(to, receive, IBV_WC_SUCCESS, len, solicited);
    free(receive);
}

static struct fake_qp *get_single_qp(void)
{
    require(!list_is_empty(&fake_qps) && fake_qps.next == fake_qps.prev,
            "injection needs exactly one queue pair");
    return container_of(fake_qps.next, struct fake_qp, node);
}

void fake_inject_send(const uint8_t *message, size_t len)
{
    LOCKED;
    if (get_single_qp()->qp.qp_type == IBV_QPT_UD)
        fake_receive_datagram(get_single_qp(), message, len);
    else
        fake_receive_send(get_single_qp(), message, len, true);
}

void fake_inject_write(uint32_t key, uint64_t address, const uint8_t *bytes, size_t len)
{
    LOCKED;
    apply_write(get_single_qp(), key, address, bytes, len);
}

static enum ibv_wc_status execute_request(const struct fake_qp *from, const struct fake_wr *wr)
{
    const struct ibv_send_wr *request = &wr->request;
    if (fake.external_peer != nullptr) {
        fake.external_peer(request, wr->snapshot, wr->len);
        return IBV_WC_SUCCESS;
    }
    if (from->qp.qp_type == IBV_QPT_UD) {
        fake_send_datagram(from, wr);
        return IBV_WC_SUCCESS;
    }
    struct fake_qp *to = fake_find_destination(from, wr->len);
    if (to == nullptr)
        return IBV_WC_RETRY_EXC_ERR;
    require(to->rtr_attr.path_mtu == from->rtr_attr.path_mtu,
            "path_mtu is %u at the sender and %u at the receiver", from->rtr_attr.path_mtu,
            to->rtr_attr.path_mtu);
    require(to->rtr_attr.rq_psn == from->rts_attr.sq_psn,
            "sq_psn %u differs from the receiver's rq_psn %u", from->rts_attr.sq_psn,
            to->rtr_attr.rq_psn);
    if (request->opcode == IBV_WR_RDMA_WRITE) {
        apply_write(to, request->wr.rdma.rkey, request->wr.rdma.remote_addr, wr->snapshot, wr->len);
        return IBV_WC_SUCCESS;
    }
    unsigned rnr_naks = fake.spurious_rnr_naks;
    fake.spurious_rnr_naks = 0;
    if (rnr_naks > from->rts_attr.rnr_retry)
        return IBV_WC_RNR_RETRY_EXC_ERR;
    fake_receive_send(to, wr->snapshot, wr->len, (request->send_flags & IBV_SEND_SOLICITED) != 0);
    return IBV_WC_SUCCESS;
}

/* Delivers the oldest send of `from`, or fails `from` once its retries are exhausted. */
static void deliver_oldest_send(struct fake_qp *from)
{
    struct fake_wr *wr = fake_wr_from_node(from->sends.next);
    enum ibv_wc_status status =
        wr->retry_deadline_step > 0 ? IBV_WC_RETRY_EXC_ERR : execute_request(from, wr);
    if (status == IBV_WC_RETRY_EXC_ERR && wr->retry_deadline_step == 0 && fake.wire.gbit_per_s == 0)
        wr->retry_deadline_step = step_count + RETRY_STEPS;
    if (status == IBV_WC_SUCCESS)
        list_append(&from->delivered, list_pop(&from->sends));
    else if (step_count >= wr->retry_deadline_step)
        fake_fail_qp(from, status, true);
}

/* Returns the oldest delivered send that is signaled and has no completion yet, or nullptr. */
static struct fake_wr *find_unreported_send(const struct fake_qp *qp)
{
    list_for_each (node, &qp->delivered)
        if ((fake_wr_from_node(node)->request.send_flags & IBV_SEND_SIGNALED) != 0 &&
            !fake.hold_send_completions)
            return fake_wr_from_node(node);
    return nullptr;
}

static void report_completion(struct fake_qp *qp, struct fake_wr *wr)
{
    wr->request.send_flags &= ~(unsigned)IBV_SEND_SIGNALED;
    fake_complete_send(qp, wr, IBV_WC_SUCCESS);
}

/* The receiver detects a lost packet only when a later one arrives. */
static bool can_deliver(const struct fake_qp *qp)
{
    if (list_is_empty(&qp->sends))
        return false;
    return qp->sends.next != qp->sends.prev ||
           fake_wr_from_node(qp->sends.next)->retransmit_ns <=
               fake_device_from_context(qp->qp.context)->host->now_ns;
}

/* Random timing */

static bool step_qp(struct fake_qp *qp)
{
    if (qp->qp.state != IBV_QPS_RTS || qp->stalled)
        return false;
    struct fake_wr *unreported = find_unreported_send(qp);
    bool waiting = can_deliver(qp);
    if (unreported != nullptr && prng_is_one_in(&fake.prng, 5))
        report_completion(qp, unreported);
    if (waiting && prng_is_one_in(&fake.prng, 2))
        deliver_oldest_send(qp);
    return waiting || unreported != nullptr;
}

void fake_stall_queue_pairs(void)
{
    LOCKED;
    list_for_each (node, &fake_qps)
        container_of(node, struct fake_qp, node)->stalled = true;
}

bool fake_step_all(void)
{
    bool any = false;
    list_for_each (node, &fake_qps)
        any |= step_qp(container_of(node, struct fake_qp, node));
    return any;
}

bool fake_run_step(void)
{
    LOCKED;
    bool any = false;
    step_count++;
    for (size_t steps = prng_next_size(&fake.prng, 512); steps > 0 && fake_step_all(); steps--)
        any = true;
    return any;
}

/* Fixed rate: a port transmits one message at a time. A message arrives `delay_ns` after its last
 * bit is transmitted, and its acknowledgement arrives after another `delay_ns`. */

struct fake_arrival {
    uint64_t at_ns;
    struct fake_qp *qp;
    struct fake_wr *acknowledged; /* nullptr if the oldest send of `qp` arrives */
};

void fake_schedule_arrival(const struct fake_qp *qp, struct fake_wr *wr)
{
    struct fake_device *device = fake_device_from_context(qp->qp.context);
    size_t mtu = 128U << qp->rtr_attr.path_mtu;
    size_t bytes = wr->len + (wr->len + mtu - 1) / mtu * PACKET_OVERHEAD_BYTES;
    device->wire_free_at_ns =
        max(device->wire_free_at_ns, device->host->now_ns) + bytes * 8 / fake.wire.gbit_per_s;
    wr->arrival_ns = device->wire_free_at_ns + fake.wire.delay_ns;
}

static struct fake_arrival find_next_arrival(void)
{
    struct fake_arrival next = {.at_ns = UINT64_MAX};
    list_for_each (node, &fake_qps) {
        struct fake_qp *qp = container_of(node, struct fake_qp, node);
        if (qp->qp.state != IBV_QPS_RTS)
            continue;
        struct fake_wr *wr = find_unreported_send(qp);
        if (wr != nullptr && wr->arrival_ns + fake.wire.delay_ns < next.at_ns)
            next = (struct fake_arrival){wr->arrival_ns + fake.wire.delay_ns, qp, wr};
        wr = list_is_empty(&qp->sends) ? nullptr : fake_wr_from_node(qp->sends.next);
        if (wr != nullptr && wr->arrival_ns < next.at_ns)
            next = (struct fake_arrival){wr->arrival_ns, qp, nullptr};
    }
    return next;
}

uint64_t fake_get_next_arrival_ns(void)
{
    LOCKED;
    return find_next_arrival().at_ns;
}

void fake_deliver_next_arrival(void)
{
    LOCKED;
    struct fake_arrival next = find_next_arrival();
    if (next.acknowledged != nullptr)
        report_completion(next.qp, next.acknowledged);
    else if (next.qp != nullptr)
        deliver_oldest_send(next.qp);
}
