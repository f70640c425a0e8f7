/* common/cpu_quota.h: reads the CPU quota of a cgroup, version 1 or 2, without the heap. A quota is
 * in thousandths of a CPU, rounded up, and 0 means none. */
#pragma once
#include <limits.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#define CPU_QUOTA_CGROUP_ROOT "/sys/fs/cgroup"
constexpr uint64_t CPU_QUOTA_PER_CPU = 1000;

/* Stores the start of the file as a string of less than `size` bytes, which is empty on failure. */
typedef void cpu_quota_read_fn(const char *path, char *text, size_t size);

/* Reads the first two numbers of a file. Both are 0 if it is missing, "max" or negative. */
static inline void cpu_quota_read_numbers(cpu_quota_read_fn *read_file, const char *directory,
                                          const char *name, uint64_t numbers[2])
{
    char path[PATH_MAX + 32];
    char text[64];
    snprintf(path, sizeof path, "%s/%s", directory, name);
    read_file(path, text, sizeof text);
    /* Avoids strtoul(), which glibc 2.38+ redirects to a symbol that older versions lack. */
    const char *digit = text;
    for (size_t i = 0; i < 2; i++) {
        for (numbers[i] = 0; *digit >= '0' && *digit <= '9'; digit++)
            numbers[i] = numbers[i] * 10 + (uint64_t)(*digit - '0');
        digit += *digit == ' ';
    }
}

static inline uint64_t cpu_quota_read_directory(cpu_quota_read_fn *read_file, const char *directory)
{
    uint64_t quota[2];
    uint64_t period[2];
    cpu_quota_read_numbers(read_file, directory, "cpu.max", quota);
    period[0] = quota[1];
    if (quota[0] == 0)
        cpu_quota_read_numbers(read_file, directory, "cpu.cfs_quota_us", quota);
    if (quota[0] != 0 && period[0] == 0)
        cpu_quota_read_numbers(read_file, directory, "cpu.cfs_period_us", period);
    return period[0] > 0 ? (quota[0] * CPU_QUOTA_PER_CPU + period[0] - 1) / period[0] : 0;
}

static inline uint64_t cpu_quota_get_stricter(uint64_t a, uint64_t b)
{
    return a == 0 || (b != 0 && b < a) ? b : a;
}

/* Returns the smallest quota of `root`/`cgroup` and its ancestors up to `root`. */
static inline uint64_t cpu_quota_read_cgroup(cpu_quota_read_fn *read_file, const char *root,
                                             const char *cgroup)
{
    char directory[PATH_MAX];
    uint64_t quota = 0;
    snprintf(directory, sizeof directory, "%s%s/", root, strcmp(cgroup, "/") == 0 ? "" : cgroup);
    for (char *slash;
         (slash = strrchr(directory, '/')) != nullptr && slash >= directory + strlen(root);) {
        *slash = '\0';
        quota = cpu_quota_get_stricter(quota, cpu_quota_read_directory(read_file, directory));
    }
    return quota;
}

/* Returns the quota of the calling process. */
static inline uint64_t cpu_quota_read(cpu_quota_read_fn *read_file)
{
    char cgroups[8192];
    char *position = nullptr;
    uint64_t quota = 0;
    read_file("/proc/self/cgroup", cgroups, sizeof cgroups);
    /* Each line is ID:CONTROLLERS:PATH; version 2 names no controllers. */
    for (char *line = cgroups; (line = strtok_r(line, "\n", &position)); line = nullptr) {
        const char *cgroup = strstr(line, ":/");
        bool is_v2 = strncmp(line, "0::", 3) == 0;
        const char *root = is_v2 ? CPU_QUOTA_CGROUP_ROOT : CPU_QUOTA_CGROUP_ROOT "/cpu";
        if (cgroup != nullptr && (is_v2 || strstr(line, ":cpu:") || strstr(line, ":cpu,")))
            quota =
                cpu_quota_get_stricter(quota, cpu_quota_read_cgroup(read_file, root, cgroup + 1));
    }
    return quota;
}

/* Returns the number of CPUs in the affinity mask of the calling thread, or 0 if it is unknown. */
static inline uint64_t cpu_quota_count_allowed_cpus(void)
{
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? (uint64_t)CPU_COUNT(&allowed) : 0;
}

/* Returns whether the calling process has a quota that its allowed CPUs can exceed. */
static inline bool cpu_quota_can_throttle(cpu_quota_read_fn *read_file)
{
    uint64_t quota = cpu_quota_read(read_file);
    if (quota == 0)
        return false;
    uint64_t cpu_count = cpu_quota_count_allowed_cpus();
    return cpu_count == 0 || quota < cpu_count * CPU_QUOTA_PER_CPU;
}
