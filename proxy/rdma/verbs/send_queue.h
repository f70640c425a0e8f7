/* rdma/verbs/send_queue.h: collects send work requests, and posts them as one chain. Each has a
 * single SGE, because some providers corrupt a second one. Call only from the worker. */
#pragma once
#include "rdma/verbs/memory_region.h"

struct cq_member;
struct ibv_ah;
struct ibv_qp;
struct send_queue;

/* The memory that a work request references until it, or a later one, has completed. */
struct send_references {
    uint64_t replay_offset; /* in the replay log, or UINT64_MAX for none */
    uint64_t staging_mark;  /* the head of the staging buffer's allocator */
};

/* The destination of a UD send if `ah` is set, and otherwise of an RDMA WRITE. */
struct send_target {
    uint64_t address; /* WRITE only */
    uint32_t key;     /* the rkey or qkey */
    struct ibv_ah *ah;
    uint32_t qp_number; /* UD only */
};

/* Borrows `qp` and `member`. `depth` is a power of two. Returns nullptr when out of memory. */
struct send_queue *send_queue_new(struct ibv_qp *qp, struct cq_member *member, uint32_t depth,
                                  uint32_t inline_bytes);

/* Accepts nullptr. */
void send_queue_free(struct send_queue *queue);

uint32_t send_queue_count_free(const struct send_queue *queue);

/* Both counts of work requests are cumulative. */
uint64_t send_queue_count_added(const struct send_queue *queue);
uint64_t send_queue_count_completed(const struct send_queue *queue);

/* Requires a free entry. If `target` is nullptr, adds a SEND to the connected peer. */
void send_queue_add(struct send_queue *queue, const struct mr_slice *bytes,
                    const struct send_target *target, struct send_references references);

/* Posts all added work requests, and adds their number to *posted_count. `is_urgent` starts the
 * tail loss timer. Returns 0, or an errno value after which `queue` is unusable. */
[[nodiscard]] int send_queue_post(struct send_queue *queue, bool is_urgent, uint64_t *posted_count);

/* Call from on_send_completion. Returns the staging mark up to which memory is free, and the lowest
 * replay offset that is still referenced. */
struct send_references send_queue_complete(struct send_queue *queue, uint32_t wr_number);
