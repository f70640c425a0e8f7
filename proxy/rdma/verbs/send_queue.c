#include "rdma/verbs/send_queue.h"

#include "rdma/verbs/cq_group.h"

#include <infiniband/verbs.h>
#include <stdlib.h>

struct send_queue_entry {
    struct ibv_send_wr request;
    struct ibv_sge sge;
    struct send_references references;
};

struct send_queue {
    struct ibv_qp *qp;
    struct cq_member *cq_member;
    uint32_t depth, inline_bytes;
    uint64_t added, posted, completed; /* cumulative counts of work requests */
    struct send_queue_entry entries[] COUNTED_BY(depth);
};

static struct send_queue_entry *get_entry(struct send_queue *queue, uint64_t number)
{
    return &queue->entries[number & (queue->depth - 1)];
}

struct send_queue *send_queue_new(struct ibv_qp *qp, struct cq_member *member, uint32_t depth,
                                  uint32_t inline_bytes)
{
    struct send_queue *queue = malloc(sizeof *queue + depth * sizeof *queue->entries);
    if (queue != nullptr)
        *queue = (struct send_queue){
            .qp = qp, .cq_member = member, .depth = depth, .inline_bytes = inline_bytes};
    return queue;
}

void send_queue_free(struct send_queue *queue)
{
    free(queue);
}

uint32_t send_queue_count_free(const struct send_queue *queue)
{
    return queue->depth - (uint32_t)(queue->added - queue->completed);
}

uint64_t send_queue_count_added(const struct send_queue *queue)
{
    return queue->added;
}

uint64_t send_queue_count_completed(const struct send_queue *queue)
{
    return queue->completed;
}

void send_queue_add(struct send_queue *queue, const struct mr_slice *bytes,
                    const struct send_target *target, struct send_references references)
{
    struct send_queue_entry *entry = get_entry(queue, queue->added);
    bool is_write = target != nullptr && target->ah == nullptr;
    *entry = (struct send_queue_entry){
        .request = {.wr_id = cq_member_make_wr_id(queue->cq_member, (uint32_t)queue->added),
                    .sg_list = &entry->sge,
                    .num_sge = 1,
                    .opcode = is_write ? IBV_WR_RDMA_WRITE : IBV_WR_SEND},
        .sge = {(uintptr_t)bytes->memory, (uint32_t)bytes->size, bytes->lkey},
        .references = references,
    };
    if (is_write) {
        entry->request.wr.rdma.remote_addr = target->address;
        entry->request.wr.rdma.rkey = target->key;
    } else if (target != nullptr) {
        entry->request.wr.ud.ah = target->ah;
        entry->request.wr.ud.remote_qpn = target->qp_number;
        entry->request.wr.ud.remote_qkey = target->key;
    }
    if (!is_write && bytes->size <= queue->inline_bytes)
        entry->request.send_flags = IBV_SEND_INLINE;
    if (queue->added > queue->posted)
        get_entry(queue, queue->added - 1)->request.next = &entry->request;
    queue->added++;
}

/* Every chain is signaled. That wakes the worker only if the send CQ is armed. */
int send_queue_post(struct send_queue *queue, bool is_urgent, uint64_t *posted_count)
{
    if (queue->added == queue->posted)
        return 0;
    struct ibv_send_wr *bad_request = nullptr;
    get_entry(queue, queue->added - 1)->request.send_flags |= IBV_SEND_SIGNALED;
    int code = ibv_post_send(queue->qp, &get_entry(queue, queue->posted)->request, &bad_request);
    *posted_count += queue->added - queue->posted;
    queue->posted = queue->added;
    cq_member_record_post(queue->cq_member, (uint32_t)(queue->posted - 1), is_urgent);
    return abs(code); /* Soft-iWARP returns a negative errno value */
}

struct send_references send_queue_complete(struct send_queue *queue, uint32_t wr_number)
{
    queue->completed += (uint32_t)(wr_number + 1 - queue->completed);
    struct send_references remaining = get_entry(queue, wr_number)->references;
    remaining.replay_offset = UINT64_MAX;
    /* After the link rewinds its replay log, the oldest request may not have the lowest offset. */
    for (uint64_t i = queue->completed; i < queue->added; i++)
        remaining.replay_offset =
            min(remaining.replay_offset, get_entry(queue, i)->references.replay_offset);
    return remaining;
}
