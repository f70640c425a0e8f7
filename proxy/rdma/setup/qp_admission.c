#include "rdma/setup/qp_admission.h"

#include "rdma/common/pin_budget.h"

static void request_quota(struct qp_admission *admission, size_t cost_bytes)
{
    const struct budget *pin_budget = admission->cq_groups->pin_budget;
    struct error err;
    if (qp_quota_request(&admission->quota_entry, cost_bytes))
        return;
    pin_budget_set_exhausted_error(pin_budget, cost_bytes, &err);
    admission->events->on_rejected(admission, cost_bytes <= pin_budget->limit, &err);
}

static void join_cq_group(struct qp_admission *admission, size_t cost_bytes)
{
    struct error err;
    admission->cq_member = cq_member_new(admission->cq_groups, &admission->params, &err);
    if (admission->cq_member != nullptr) {
        qp_quota_mark_held(&admission->quota_entry, admission->params.pinned_bytes);
        admission->events->on_admitted(admission);
    } else if (cost_bytes > budget_get_available(admission->cq_groups->pin_budget)) {
        /* Another worker acquired the memory first. */
        request_quota(admission, cost_bytes);
    } else {
        qp_quota_start_release(&admission->quota_entry);
        admission->events->on_rejected(admission, false, &err);
    }
}

static void on_quota_available(struct qp_quota_entry *entry)
{
    struct qp_admission *admission = container_of(entry, struct qp_admission, quota_entry);
    size_t cost_bytes = cq_member_get_cost_bytes(admission->cq_groups, &admission->params);
    if (cost_bytes <= budget_get_available(admission->cq_groups->pin_budget))
        join_cq_group(admission, cost_bytes);
    else
        request_quota(admission, cost_bytes);
}

static void on_preempted(struct qp_quota_entry *entry)
{
    struct qp_admission *admission = container_of(entry, struct qp_admission, quota_entry);
    struct error err;
    error_set(&err, 0, "too little lockable memory: a busier link preempted the queue pair");
    admission->events->on_rejected(admission, true, &err);
}

void qp_admission_start(struct qp_admission *admission, struct device_manager *manager,
                        struct cq_group_set *group_set, const struct cq_member_params *params,
                        uint64_t load_bytes, const struct qp_admission_events *events)
{
    *admission = (struct qp_admission){
        .events = events,
        .cq_groups = group_set,
        .params = *params,
        .quota_entry = {.on_available = on_quota_available, .on_preempted = on_preempted}};
    qp_quota_entry_init(&admission->quota_entry, manager->quota, manager->quota_messages,
                        load_bytes);
    device_ref(params->device);
    size_t cost_bytes = cq_member_get_cost_bytes(group_set, params);
    if (qp_quota_has_free_bytes(manager->quota, cost_bytes))
        join_cq_group(admission, cost_bytes);
    else
        request_quota(admission, cost_bytes);
}

void qp_admission_detach(struct qp_admission *admission)
{
    if (admission->events != nullptr)
        qp_quota_start_release(&admission->quota_entry);
    if (admission->cq_member != nullptr)
        cq_member_detach(admission->cq_member);
}

void qp_admission_deinit(struct qp_admission *admission)
{
    if (admission->events == nullptr)
        return;
    if (admission->cq_member != nullptr)
        cq_member_free(admission->cq_member);
    qp_quota_finish_release(&admission->quota_entry);
    device_unref(admission->params.device);
}
