#include "base/resource_limits.h"

#include "base/file.h"
#include "base/string_util.h"
#include "common/cpu_quota.h"

#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

constexpr unsigned WORKERS_MAX = 256;

static void read_file(const char *path, char *text, size_t size)
{
    struct buffer content = {};
    struct error ignored;
    bool is_readable = file_read(path, KIB(64), &content, &ignored);
    string_copy(text, size, is_readable ? buffer_get_string(&content) : "");
    buffer_free(&content);
}

static unsigned round_up_to_cpus(uint64_t quota)
{
    return (unsigned)((quota + CPU_QUOTA_PER_CPU - 1) / CPU_QUOTA_PER_CPU);
}

unsigned resource_limits_get_cpu_quota(const char *root, const char *cgroup)
{
    return round_up_to_cpus(cpu_quota_read_cgroup(read_file, root, cgroup));
}

unsigned resource_limits_get_cpu_count(void)
{
    uint64_t cpu_count = min(max(cpu_quota_count_allowed_cpus(), 1), WORKERS_MAX);
    return round_up_to_cpus(
        cpu_quota_get_stricter(cpu_count * CPU_QUOTA_PER_CPU, cpu_quota_read(read_file)));
}

bool resource_limits_can_be_throttled(void)
{
    return cpu_quota_can_throttle(read_file);
}

bool resource_limits_has_cap_ipc_lock(void)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {};
    return syscall(SYS_capget, &header, sets) == 0 && (sets[0].effective & 1U << CAP_IPC_LOCK) != 0;
}

void resource_limits_raise(void)
{
    const int resources[] = {RLIMIT_NOFILE, RLIMIT_MEMLOCK};
    for (size_t i = 0; i < COUNT_OF(resources); i++) {
        struct rlimit limit;
        if (getrlimit((unsigned)resources[i], &limit) != 0)
            continue;
        limit.rlim_cur = limit.rlim_max;
        (void)setrlimit((unsigned)resources[i], &limit);
    }
}
