/* Tests the UD transport and the queue pair quota through the real link/, mux/ and rdma/. Random
 * tests run VERBS_SEEDS seeds from VERBS_FIRST_SEED. An argument selects tests by name. */
#include "scale.h"

/* The double allocates each message, so a large ASan quarantine would keep touching new pages. */
const char *__asan_default_options(void); /* NOLINT(bugprone-reserved-identifier) */
const char *__asan_default_options(void)  /* NOLINT(bugprone-reserved-identifier) */
{
    return "quarantine_size_mb=16:malloc_context_size=8";
}

int main(int argc, char **argv)
{
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    rdma_driver_prepare_process();
    int failed = run_ud_transport_tests();
    failed += run_scale_failure_tests();
    failed += run_qp_quota_tests();
    return failed != 0;
}
