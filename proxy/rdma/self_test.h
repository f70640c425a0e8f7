/* rdma/self_test.h: connects two RC queue pairs on this host, and reports their device. */
#pragma once
#include "rdma/driver.h"

struct rdma_self_test_result {
    struct transport_device_report device;
    size_t pinned_bytes;                /* by a worker's first link */
    struct error first_attempt_failure; /* empty if the first attempt passed */
};

/* Runs transport_run_self_test(), and retries as a link would: a later attempt may use another port
 * or a smaller MTU. If all fail, `err` is the first attempt's error. */
[[nodiscard]] bool rdma_run_self_test(struct loop *loop, const struct rdma_settings *settings,
                                      size_t pinned_limit, struct rdma_self_test_result *out,
                                      struct error *err);
