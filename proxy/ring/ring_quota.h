/* ring/ring_quota.h: per-user limits on the descriptors and request rate of the control sockets,
 * so that one user cannot starve the others. Not thread-safe. */
#pragma once
#include "base/list.h"

#include <sys/types.h>

struct ring_quota;

struct ring_quotas {
    struct list users;
    size_t fd_count, fd_limit; /* one user may have half of `fd_limit` */
};

/* The total is a quarter of RLIMIT_NOFILE, up to 24,576. */
void ring_quotas_init(struct ring_quotas *quotas);

/* Returns a reference to the quota of `uid`, or nullptr when out of memory. */
struct ring_quota *ring_quota_ref(struct ring_quotas *quotas, uid_t uid);

/* Also releases `fd_count` descriptors. Accepts nullptr. */
void ring_quota_unref(struct ring_quota *quota, size_t fd_count);

enum ring_quota_use {
    RING_QUOTA_FOR_REQUEST,
    RING_QUOTA_FOR_NOTIFIER /* has a lower limit, since a captured connect() needs a request */
};

/* Returns false at the limit for `use`. */
[[nodiscard]] bool ring_quota_acquire_fd(struct ring_quota *quota, enum ring_quota_use use);
void ring_quota_release_fd(struct ring_quota *quota);

/* Counts a request that needs a worker. Returns false above the rate limit. */
[[nodiscard]] bool ring_quota_admit_request(struct ring_quota *quota, uint64_t now_ms);

/* Counts an unfinished job, which references `quota`. Returns the user's total. */
size_t ring_quota_add_job(struct ring_quota *quota);
void ring_quota_remove_job(struct ring_quota *quota);
