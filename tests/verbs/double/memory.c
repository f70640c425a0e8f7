/* The double's protection domains and regions, and each host's limit on locked memory. */
#include "objects.h"

#include <errno.h>

static struct list regions = {&regions, &regions};
static uint32_t last_key;

bool fake_pin(const struct ibv_context *context, size_t bytes)
{
    struct fake_host *host = fake_device_from_context(context)->host;
    if (host->pinned_bytes + bytes > host->lock_limit_bytes) {
        host->pin_failures++;
        errno = ENOMEM;
        return false;
    }
    host->pinned_bytes += bytes;
    host->max_pinned_bytes = max(host->max_pinned_bytes, host->pinned_bytes);
    return true;
}

void fake_unpin(const struct ibv_context *context, size_t bytes)
{
    fake_device_from_context(context)->host->pinned_bytes -= bytes;
}

const struct fake_mr *fake_find_region(const struct ibv_pd *pd, uint32_t key, uint64_t address,
                                       size_t len, unsigned access)
{
    list_for_each (node, &regions) {
        const struct fake_mr *mr = container_of(node, struct fake_mr, node);
        uint64_t start = (uintptr_t)mr->mr.addr;
        if (key == (access == IBV_ACCESS_REMOTE_WRITE ? mr->mr.rkey : mr->mr.lkey) &&
            mr->mr.pd == pd && (mr->access & access) == access && address >= start &&
            address + len <= start + mr->mr.length)
            return mr;
    }
    return nullptr;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    LOCKED_AND_MAY_SLEEP;
    if (fake_should_fail_command(context))
        return nullptr;
    struct ibv_pd *pd = fake_create_object(context, sizeof *pd);
    pd->context = context;
    return pd;
}

/* The double uses `pd->handle` to count the objects in the domain. */
int ibv_dealloc_pd(struct ibv_pd *pd)
{
    LOCKED_AND_MAY_SLEEP;
    if (fake_should_fail_destroy(pd->context))
        return errno;
    require(pd->handle == 0, "a protection domain was freed with %u live objects", pd->handle);
    fake_destroy_object(pd->context, pd);
    return 0;
}

/* Pages that two regions share are counted twice, as core/umem.c does. */
struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
                                unsigned int access)
{
    LOCKED_AND_MAY_SLEEP;
    require(iova == (uintptr_t)addr && length > 0, "iova differs from addr, or length is 0");
    require((access & IBV_ACCESS_REMOTE_WRITE) == 0 || (access & IBV_ACCESS_LOCAL_WRITE) != 0,
            "IBV_ACCESS_REMOTE_WRITE requires IBV_ACCESS_LOCAL_WRITE");
    size_t bytes = round_up_to_pages(iova % MODEL_PAGE_BYTES + length);
    if (fake_should_fail_command(pd->context) || !fake_pin(pd->context, bytes))
        return nullptr;
    struct fake_mr *self = fake_create_object(pd->context, sizeof *self);
    last_key += 2;
    self->mr = (struct ibv_mr){.context = pd->context,
                               .pd = pd,
                               .addr = addr,
                               .length = length,
                               .lkey = last_key - 1,
                               .rkey = last_key};
    self->access = access;
    self->pinned_bytes = bytes;
    pd->handle++;
    fake_device_from_context(pd->context)->host->regions++;
    list_append(&regions, &self->node);
    return &self->mr;
}

struct ibv_mr *(ibv_reg_mr)(struct ibv_pd * pd, void *addr, size_t length, int access)
{
    return ibv_reg_mr_iova2(pd, addr, length, (uintptr_t)addr, (unsigned)access);
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
    LOCKED_AND_MAY_SLEEP;
    struct fake_mr *self = container_of(mr, struct fake_mr, mr);
    if (fake_should_fail_destroy(mr->context))
        return errno;
    require(!fake_is_region_in_use(self), "lkey %u was deregistered while a work request uses it",
            mr->lkey);
    mr->pd->handle--;
    fake_device_from_context(mr->context)->host->regions--;
    fake_unpin(mr->context, self->pinned_bytes);
    list_remove(&self->node);
    fake_destroy_object(mr->context, self);
    return 0;
}
