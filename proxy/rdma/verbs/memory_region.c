#include "rdma/verbs/memory_region.h"

#include "rdma/common/pin_budget.h"

#include <errno.h>
#include <infiniband/verbs.h>
#include <sys/mman.h>

/* Read-only memory needs LOCAL_WRITE too, or the kernel would pin the shared zero page. Relaxed
 * ordering is safe because no byte is read before its completion; libibverbs drops that flag if the
 * device or the kernel lacks it. */
constexpr unsigned ACCESS_FLAGS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING;

bool memory_region_register(struct memory_region *region, struct ibv_pd *pd, uint8_t *memory,
                            size_t size, bool allows_remote_write, struct error *err)
{
    struct mr_slice *slice = &region->slice;
    *region = (struct memory_region){.slice = {.memory = memory, .size = size},
                                     .owns_memory = memory == nullptr};
    if (region->owns_memory) {
        memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        slice->memory = memory != MAP_FAILED ? memory : nullptr;
    }
    if (slice->memory != nullptr)
        region->mr =
            ibv_reg_mr_iova2(pd, slice->memory, size, (uintptr_t)slice->memory,
                             ACCESS_FLAGS | (allows_remote_write ? IBV_ACCESS_REMOTE_WRITE : 0));
    if (region->mr != nullptr) {
        slice->lkey = region->mr->lkey;
        slice->rkey = region->mr->rkey;
        return true;
    }

    int cause = errno;
    error_set(err, 0, "cannot register %zu KiB", size / 1024);
    pin_set_call_error(cause, err->text, err);
    memory_region_deregister(region);
    return false;
}

void memory_region_deregister(struct memory_region *region)
{
    if (region->mr != nullptr)
        ibv_dereg_mr(region->mr);
    if (region->owns_memory && region->slice.memory != nullptr)
        munmap(region->slice.memory, region->slice.size);
    *region = (struct memory_region){};
}
