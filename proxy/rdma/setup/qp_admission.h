/* rdma/setup/qp_admission.h: obtains the pinned memory and the CQ group membership for one RC or UD
 * queue pair, if necessary by preempting other links. Call only from the worker. */
#pragma once
#include "rdma/setup/device_manager.h"

struct qp_admission;

/* Either callback may detach and deinitialize the admission. */
struct qp_admission_events {
    void (*on_admitted)(struct qp_admission *admission);
    /* `is_contended` means that other links use the memory. This also runs after on_admitted, when
     * the queue pair is preempted. */
    void (*on_rejected)(struct qp_admission *admission, bool is_contended, const struct error *err);
};

/* Zero-initialize it. */
struct qp_admission {
    const struct qp_admission_events *events;
    struct cq_group_set *cq_groups;
    struct cq_member_params params;
    struct qp_quota_entry quota_entry;
    struct cq_member *cq_member; /* nullptr until admitted */
};

/* References `params->device`. `load_bytes` is the priority, as in struct qp_quota_entry. A
 * callback may run within this call. */
void qp_admission_start(struct qp_admission *admission, struct device_manager *manager,
                        struct cq_group_set *group_set, const struct cq_member_params *params,
                        uint64_t load_bytes, const struct qp_admission_events *events);

/* No further callback runs, here or from the CQ group. `admission` need not have been started. */
void qp_admission_detach(struct qp_admission *admission);

/* Releases the memory. Call after qp_admission_detach(), once the queue pair is destroyed. */
void qp_admission_deinit(struct qp_admission *admission);
