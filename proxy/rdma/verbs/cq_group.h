/* rdma/verbs/cq_group.h: the completion queues (CQs) that one worker's queue pairs on one device
 * share. A group has a receive CQ, a send CQ, their completion channel and a poller. The send CQ
 * is separate so that it wakes the worker only when a member needs a send completion. Call only
 * from the worker, unless stated otherwise.
 *
 * Not every device can resize a CQ, and mlx5 blocks polling while it does. So a group has a fixed
 * capacity, and a larger group is added when all are full. */
#pragma once
#include "base/budget.h"
#include "event/loop.h"
#include "rdma/verbs/device.h"

/* One loop iteration delivers about this many bytes, so that their ack is sent while the remainder
 * is processed and the sender never stalls for a whole window. */
constexpr size_t CQ_POLL_BUDGET_BYTES = KIB(64);

constexpr int CQ_POLL_BATCH_SIZE = 32;

struct cq_member; /* one queue pair in a group */
struct ibv_cq;
struct ibv_qp;

/* The groups for queue pairs of one size. The owner fills in every field. */
struct cq_group_set {
    struct loop *loop;
    struct blocking_pool *blocking_pool;
    struct budget *pin_budget;
    unsigned comp_vector;            /* used modulo the device's number of completion vectors */
    uint32_t send_depth, recv_depth; /* of each queue pair; send_depth is a power of two */
    bool is_exclusive;               /* one group for each queue pair */
    struct list groups;
};

struct recv_completion {
    uint32_t slot, len;
};

/* Every callback may detach any member. */
struct cq_member_events {
    /* Handles a non-empty prefix of `completions`, and returns its length. Adds the bytes that it
     * delivers to *delivered_bytes, and stops when that reaches CQ_POLL_BUDGET_BYTES. */
    size_t (*on_recv_completions)(void *user, const struct recv_completion *completions,
                                  size_t count, size_t *delivered_bytes);
    /* All sends up to and including `wr_number` have completed. */
    void (*on_send_completion)(void *user, uint32_t wr_number);
    /* Returns whether a send completion must wake the worker. Has no side effects. */
    bool (*needs_send_completion)(void *user);
    /* An urgent send has not completed in time. May be nullptr if no send is urgent. */
    void (*on_tail_loss_timeout)(void *user);
    /* The queue pair, its port or its device has failed. May run more than once. */
    void (*on_fault)(void *user, const char *reason);
};

struct cq_member_params {
    struct rdma_device *device;
    uint8_t port;
    size_t pinned_bytes; /* charged to the pin budget for the member's lifetime */
    const struct cq_member_events *events;
    void *user;
};

/* What a queue pair is created with. */
struct cq_member_queues {
    struct ibv_context *verbs;
    struct ibv_cq *send_cq, *recv_cq;
    uint32_t send_depth, recv_depth;
};

size_t cq_group_set_count_members(const struct cq_group_set *group_set,
                                  const struct rdma_device *device);

/* Returns what cq_member_new() would charge: `params->pinned_bytes`, plus any new group's CQs. */
size_t cq_member_get_cost_bytes(const struct cq_group_set *group_set,
                                const struct cq_member_params *params);

/* References `params->device`. Returns nullptr if the pin budget or memory is exhausted. */
struct cq_member *cq_member_new(struct cq_group_set *group_set,
                                const struct cq_member_params *params, struct error *err);

/* Creates the group's CQs unless they exist. Blocks: call it from a blocking task. */
[[nodiscard]] bool cq_member_create_queues(struct cq_member *member, struct cq_member_queues *out,
                                           struct error *err);

/* Starts to deliver the completions and events of `qp`. Requires cq_member_create_queues(). */
[[nodiscard]] bool cq_member_start(struct cq_member *member, const struct ibv_qp *qp,
                                   struct error *err);

/* `wr_number` is a send's sequence number or a receive's slot. Any thread may call this. */
uint64_t cq_member_make_wr_id(const struct cq_member *member, uint32_t wr_number);

/* Records that sends up to `wr_number` are posted, and that the last one is signaled. `is_urgent`
 * starts the tail loss timer. */
void cq_member_record_post(struct cq_member *member, uint32_t wr_number, bool is_urgent);

/* No further callback runs. */
void cq_member_detach(struct cq_member *member);

/* Call after cq_member_detach(), once the queue pair is destroyed. Freeing the last member destroys
 * the group. */
void cq_member_free(struct cq_member *member);
