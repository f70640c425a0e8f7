/* base/resource_limits.h: the CPU affinity, cgroup quota and rlimits of this process. */
#pragma once
#include "base/util.h"

/* Returns the number of CPUs in the affinity mask, limited by the cgroup quota; from 1 to 256. */
unsigned resource_limits_get_cpu_count(void);

/* Returns the smallest CPU quota of `root`/`cgroup` and its ancestors up to `root`, rounded up to
 * whole CPUs, or 0 if there is none. Supports cgroup v1 and v2. */
unsigned resource_limits_get_cpu_quota(const char *root, const char *cgroup);

/* Returns whether the cgroup quota is less than the CPUs in the affinity mask. */
bool resource_limits_can_be_throttled(void);

/* CAP_IPC_LOCK exempts the process from RLIMIT_MEMLOCK. */
bool resource_limits_has_cap_ipc_lock(void);

/* Raises the soft limits on open files and locked memory to the hard limits. */
void resource_limits_raise(void);
