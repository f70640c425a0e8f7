/* Tests rdma/ against the verbs double. VERBS_SEEDS is the number of random runs, and the optional
 * argument is a pattern that selects tests by name. */
#include "groups.h"

int main(int argc, char **argv)
{
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    rdma_driver_prepare_process();
    int failed = run_traffic_tests();
    failed += run_address_tests();
    failed += run_failure_tests();
    failed += run_resource_tests();
    return failed != 0;
}
