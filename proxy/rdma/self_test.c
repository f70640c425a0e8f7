#include "rdma/self_test.h"

#include "transport/self_test.h"

constexpr int MAX_ATTEMPTS = 4;

struct rdma_self_test_state {
    struct budget pin_budget[2]; /* one for each side, as two processes would have */
    struct rdma_self_test_result *out;
    struct qp_quota quotas[2];
};

static void on_validated(void *user, const struct transport *initiator)
{
    struct rdma_self_test_state *state = user;
    initiator->ops->fill_device_report(initiator, &state->out->device);
    state->out->pinned_bytes = budget_get_used(&state->pin_budget[0]);
}

/* A failed attempt must release its pinned memory before the next attempt's is measured. */
static void wait_for_blocking_tasks(struct loop *loop, const struct transport_driver *driver)
{
    while (driver != nullptr && rdma_driver_count_blocking_tasks(driver) > 0)
        loop_run_iteration(loop);
}

bool rdma_run_self_test(struct loop *loop, const struct rdma_settings *settings,
                        size_t pinned_limit, struct rdma_self_test_result *out, struct error *err)
{
    struct rdma_self_test_state state = {
        .pin_budget = {{.limit = pinned_limit}, {.limit = pinned_limit}}, .out = out};
    qp_quota_init(&state.quotas[0], &state.pin_budget[0]);
    qp_quota_init(&state.quotas[1], &state.pin_budget[1]);
    struct transport_self_test_params test = {.on_validated = on_validated, .user = &state};
    test.initiator_driver = rdma_driver_new(loop, settings, &state.quotas[0]);
    test.responder_driver = rdma_driver_new(loop, settings, &state.quotas[1]);
    bool passed = transport_run_self_test(loop, &test, err);
    out->first_attempt_failure = passed ? (struct error){} : *err;
    for (int attempt_index = 1; attempt_index < MAX_ATTEMPTS && !passed; attempt_index++) {
        struct error unused;
        wait_for_blocking_tasks(loop, test.initiator_driver);
        wait_for_blocking_tasks(loop, test.responder_driver);
        passed = transport_run_self_test(loop, &test, &unused);
    }
    if (test.initiator_driver != nullptr)
        test.initiator_driver->destroy(test.initiator_driver);
    if (test.responder_driver != nullptr)
        test.responder_driver->destroy(test.responder_driver);
    return passed;
}
