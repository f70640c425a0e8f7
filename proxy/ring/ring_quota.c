#include "ring/ring_quota.h"

#include <stdlib.h>
#include <sys/resource.h>

/* Enough for one user's 4,000 processes, each with a notifier and a waiter. */
constexpr int FD_COUNT_MAX = 24576;
constexpr int REQUEST_RESERVE_DIVISOR = 4;

/* Per user. Each request costs a worker tens of microseconds. */
constexpr int REQUESTS_PER_SECOND = 4000;

struct ring_quota {
    struct list node;
    struct ring_quotas *quotas;
    uid_t uid;
    size_t ref_count, fd_count, request_count, job_count;
    uint64_t window_s;
};

void ring_quotas_init(struct ring_quotas *quotas)
{
    struct rlimit nofile = {};
    (void)getrlimit(RLIMIT_NOFILE, &nofile);
    *quotas = (struct ring_quotas){.fd_limit = min(nofile.rlim_cur / 4, FD_COUNT_MAX)};
    list_init(&quotas->users);
}

struct ring_quota *ring_quota_ref(struct ring_quotas *quotas, uid_t uid)
{
    list_for_each (node, &quotas->users) {
        struct ring_quota *quota = container_of(node, struct ring_quota, node);
        if (quota->uid == uid) {
            quota->ref_count++;
            return quota;
        }
    }
    struct ring_quota *quota = malloc(sizeof *quota);
    if (quota == nullptr)
        return nullptr;
    *quota = (struct ring_quota){.quotas = quotas, .uid = uid, .ref_count = 1};
    list_append(&quotas->users, &quota->node);
    return quota;
}

void ring_quota_unref(struct ring_quota *quota, size_t fd_count)
{
    if (quota == nullptr)
        return;
    quota->fd_count -= fd_count;
    quota->quotas->fd_count -= fd_count;
    if (--quota->ref_count > 0)
        return;
    list_remove(&quota->node);
    free(quota);
}

bool ring_quota_acquire_fd(struct ring_quota *quota, enum ring_quota_use use)
{
    struct ring_quotas *quotas = quota->quotas;
    size_t reserved =
        use == RING_QUOTA_FOR_NOTIFIER ? quotas->fd_limit / REQUEST_RESERVE_DIVISOR : 0;
    size_t limit = quotas->fd_limit - reserved;
    if (quota->fd_count >= limit / 2 || quotas->fd_count >= limit)
        return false;
    quota->fd_count++;
    quotas->fd_count++;
    return true;
}

void ring_quota_release_fd(struct ring_quota *quota)
{
    quota->fd_count--;
    quota->quotas->fd_count--;
}

bool ring_quota_admit_request(struct ring_quota *quota, uint64_t now_ms)
{
    if (quota->window_s != now_ms / 1000) {
        quota->window_s = now_ms / 1000;
        quota->request_count = 0;
    }
    return ++quota->request_count <= REQUESTS_PER_SECOND;
}

size_t ring_quota_add_job(struct ring_quota *quota)
{
    quota->ref_count++;
    return ++quota->job_count;
}

void ring_quota_remove_job(struct ring_quota *quota)
{
    quota->job_count--;
    ring_quota_unref(quota, 0);
}
