/* The double's completion queues and their channels. */
#include "objects.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

struct list fake_cqs = {&fake_cqs, &fake_cqs};

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    LOCKED_AND_MAY_SLEEP;
    if (fake_should_fail_command(context))
        return nullptr;
    struct ibv_comp_channel *channel = fake_create_object(context, sizeof *channel);
    *channel = (struct ibv_comp_channel){.context = context, .fd = eventfd(0, EFD_SEMAPHORE)};
    return channel;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
    LOCKED_AND_MAY_SLEEP;
    require(channel->refcnt == 0, "a channel was destroyed while %d CQs use it", channel->refcnt);
    close(channel->fd);
    fake_destroy_object(channel->context, channel);
    return 0;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
                             struct ibv_comp_channel *channel, int comp_vector)
{
    LOCKED_AND_MAY_SLEEP;
    struct fake_device *device = fake_device_from_context(context);
    require(comp_vector >= 0 && comp_vector < context->num_comp_vectors,
            "comp_vector %d is out of range", comp_vector);
    require(cqe > 0 && channel != nullptr && channel->context == context,
            "cqe %d is not positive, or the channel is not of this context", cqe);
    size_t bytes = device->model.get_cq_bytes((size_t)cqe);
    if (fake_should_fail_command(context) || !fake_pin(context, bytes))
        return nullptr;
    struct fake_cq *self = fake_create_object(context, sizeof *self);
    self->cq = (struct ibv_cq){
        .context = context, .channel = channel, .cq_context = cq_context, .cqe = cqe};
    self->pinned_bytes = bytes;
    list_init(&self->completions);
    list_append(&fake_cqs, &self->node);
    channel->refcnt++;
    device->completion_queues++;
    device->host->vectors_used |= 1U << comp_vector;
    return &self->cq;
}

/* Both the old and the new entries are pinned during the call. */
int ibv_resize_cq(struct ibv_cq *cq, int cqe)
{
    LOCKED_AND_MAY_SLEEP;
    struct fake_cq *self = fake_cq_from_ibv(cq);
    const struct device_model *model = &fake_device_from_context(cq->context)->model;
    require(cqe >= self->count && (size_t)cqe >= self->reserved_entries,
            "cqe %d is below %d queued or %zu reserved entries", cqe, self->count,
            self->reserved_entries);
    if (model->resize_error != 0)
        return model->resize_error;
    size_t bytes = model->get_cq_bytes((size_t)cqe);
    if (fake_should_fail_command(cq->context) || !fake_pin(cq->context, bytes))
        return errno;
    fake_unpin(cq->context, self->pinned_bytes);
    self->pinned_bytes = bytes;
    cq->cqe = cqe;
    return 0;
}

static void consume_event(struct fake_cq *self)
{
    eventfd_t count = 0;
    eventfd_read(self->cq.channel->fd, &count);
    self->unread_events--;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
    LOCKED_AND_MAY_SLEEP;
    struct fake_cq *self = fake_cq_from_ibv(cq);
    if (fake_should_fail_destroy(cq->context))
        return errno;
    require(self->unacknowledged == 0, "ibv_destroy_cq() would block on %u unacknowledged events",
            self->unacknowledged);
    require(self->reserved_entries == 0, "a CQ was destroyed before its queue pairs");
    for (struct list *node; (node = list_pop(&self->completions)) != nullptr;)
        free(container_of(node, struct fake_completion, node));
    while (self->unread_events > 0)
        consume_event(self);
    cq->channel->refcnt--;
    fake_device_from_context(cq->context)->completion_queues--;
    fake_unpin(cq->context, self->pinned_bytes);
    list_remove(&self->node);
    fake_destroy_object(cq->context, self);
    return 0;
}

int fake_arm_cq(struct ibv_cq *cq, int solicited_only)
{
    fake_run_call_hook(FAKE_ARM, 0);
    LOCKED;
    struct fake_cq *self = fake_cq_from_ibv(cq);
    const struct device_model *model = &fake_device_from_context(cq->context)->model;
    if (fake_should_fail_call())
        return errno;
    if (solicited_only && model->solicited_error != 0)
        return model->solicited_error;
    if (self->arming != FAKE_ARMED_FOR_ALL)
        self->arming = solicited_only ? FAKE_ARMED_FOR_SOLICITED : FAKE_ARMED_FOR_ALL;
    return 0;
}

void fake_hang_up_channels(const struct ibv_context *context)
{
    list_for_each (node, &fake_cqs) {
        const struct fake_cq *self = container_of(node, struct fake_cq, node);
        if (self->cq.context == context)
            eventfd_write(self->cq.channel->fd, 1); /* never read, so the fd stays readable */
    }
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context)
{
    fake_run_call_hook(FAKE_READ_EVENT, 0);
    LOCKED;
    if (fake_should_fail_command(channel->context))
        return -1;
    list_for_each (node, &fake_cqs) {
        struct fake_cq *self = container_of(node, struct fake_cq, node);
        if (self->cq.channel != channel || self->unread_events == 0)
            continue;
        consume_event(self);
        self->unacknowledged++;
        *cq = &self->cq;
        *cq_context = self->cq.cq_context;
        return 0;
    }
    errno = EAGAIN;
    return -1;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned nevents)
{
    LOCKED;
    require(nevents <= fake_cq_from_ibv(cq)->unacknowledged, "nevents %u exceeds the events read",
            nevents);
    fake_cq_from_ibv(cq)->unacknowledged -= nevents;
}

/* `opcode` and `byte_len` are undefined in a failed completion, so they get wrong values there. */
static void push_completion(struct fake_qp *qp, struct ibv_wc wc, uint64_t frees_below,
                            bool solicited)
{
    struct fake_cq *cq =
        fake_cq_from_ibv(wc.opcode == IBV_WC_RECV ? qp->qp.recv_cq : qp->qp.send_cq);
    bool failed = wc.status != IBV_WC_SUCCESS;
    require(++cq->count <= cq->cq.cqe, "a CQ of %d entries overflowed", cq->cq.cqe);
    if (failed) {
        wc.opcode = wc.opcode == IBV_WC_RECV ? IBV_WC_SEND : IBV_WC_RECV;
        wc.byte_len = UINT32_MAX;
    }
    wc.qp_num = qp->qp.qp_num;
    struct fake_completion *completion = fake_allocate(sizeof *completion);
    *completion = (struct fake_completion){.wc = wc, .qp = qp, .frees_sends_below = frees_below};
    list_append(&cq->completions, &completion->node);

    if (cq->arming < (solicited || failed ? FAKE_ARMED_FOR_SOLICITED : FAKE_ARMED_FOR_ALL))
        return;
    cq->arming = FAKE_UNARMED;
    cq->unread_events++;
    fake_device_from_context(cq->cq.context)->host->wakeups++;
    eventfd_write(cq->cq.channel->fd, 1);
}

void fake_complete_send(struct fake_qp *qp, const struct fake_wr *wr, enum ibv_wc_status status)
{
    struct ibv_wc wc = {
        .wr_id = wr->request.wr_id,
        .status = status,
        .opcode = wr->request.opcode == IBV_WR_SEND ? IBV_WC_SEND : IBV_WC_RDMA_WRITE,
    };
    push_completion(qp, wc, wr->number + 1, false);
}

void fake_complete_receive(struct fake_qp *qp, const struct fake_wr *wr, enum ibv_wc_status status,
                           size_t len, bool solicited)
{
    struct ibv_wc wc = {.wr_id = wr->request.wr_id,
                        .status = status,
                        .opcode = IBV_WC_RECV,
                        .byte_len = (uint32_t)len};
    push_completion(qp, wc, 0, solicited);
}

void fake_orphan_completions(const struct fake_qp *qp, struct ibv_cq *queue)
{
    struct fake_cq *cq = fake_cq_from_ibv(queue);
    list_for_each_safe (node, &cq->completions) {
        struct fake_completion *completion = container_of(node, struct fake_completion, node);
        if (completion->qp != qp)
            continue;
        completion->qp = nullptr;
        if (fake_device_from_context(qp->qp.context)->model.keeps_stale_completions)
            continue;
        list_remove(node);
        cq->count--;
        free(completion);
    }
}

int fake_poll_cq(struct ibv_cq *cq, int count, struct ibv_wc *out)
{
    fake_run_call_hook(FAKE_POLL, 0);
    LOCKED;
    struct fake_cq *self = fake_cq_from_ibv(cq);
    int polled = 0;
    if (fake_should_fail_call())
        return -1;
    for (struct list *node; polled < count && (node = list_pop(&self->completions)) != nullptr;) {
        struct fake_completion *completion = container_of(node, struct fake_completion, node);
        out[polled++] = completion->wc;
        self->count--;
        if (completion->qp != nullptr) {
            completion->qp->receive_count -= completion->frees_sends_below == 0;
            fake_free_sends(completion->qp, completion->frees_sends_below);
        }
        free(completion);
    }
    /* A device runs concurrently, so a completion can arrive between a poll and the arming. */
    bool progressed = false;
    if (fake.wire.gbit_per_s == 0 && prng_is_one_in(&fake.prng, 2))
        progressed = fake_step_all();
    fake.idle_polls += polled == 0 && !progressed;
    return polled;
}
