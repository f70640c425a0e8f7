#include "base/resource_limits.h"
#include "support/check.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

static void smallest_cpu_quota_applies_in_cgroup_v1_and_v2(void **)
{
    char root[] = "/tmp/sidelane-cgroup-XXXXXX";
    char pod[64];
    assert_non_null(mkdtemp(root));
    snprintf(pod, sizeof pod, "%s/pod", root);
    assert_int_equal(mkdir(pod, 0700), 0);

    write_file(pod, "cpu.max", "max 100000\n");
    assert_int_equal(resource_limits_get_cpu_quota(root, "/pod"), 0);
    write_file(pod, "cpu.max", "450000 100000\n");
    assert_int_equal(resource_limits_get_cpu_quota(root, "/pod/unseen"), 5);
    write_file(root, "cpu.cfs_period_us", "100000\n");
    write_file(root, "cpu.cfs_quota_us", "-1\n");
    assert_int_equal(resource_limits_get_cpu_quota(root, "/pod"), 5);
    write_file(root, "cpu.cfs_quota_us", "50000\n");
    assert_int_equal(resource_limits_get_cpu_quota(root, "/pod"), 1);
    remove_directory(root);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(smallest_cpu_quota_applies_in_cgroup_v1_and_v2)};
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
