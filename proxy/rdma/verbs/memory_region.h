/* rdma/verbs/memory_region.h: memory that is registered with a device. */
#pragma once
#include "base/error.h"

struct ibv_mr;
struct ibv_pd;

/* An address range within a memory region, with its keys. It owns nothing. */
struct mr_slice {
    uint8_t *memory;
    size_t size;
    uint32_t lkey, rkey;
};

/* Zero-initialized means unregistered. */
struct memory_region {
    struct mr_slice slice; /* the whole region */
    struct ibv_mr *mr;
    bool owns_memory;
};

/* Registers `size` bytes at `memory`, or maps new memory if that is nullptr. May block. */
[[nodiscard]] bool memory_region_register(struct memory_region *region, struct ibv_pd *pd,
                                          uint8_t *memory, size_t size, bool allows_remote_write,
                                          struct error *err);

/* No outstanding work request may reference `region`. Idempotent. May block. */
void memory_region_deregister(struct memory_region *region);

/* The result has no rkey: it is for local access only. */
static inline struct mr_slice mr_slice_get_range(const struct mr_slice *slice, size_t offset,
                                                 size_t size)
{
    return (struct mr_slice){.memory = slice->memory + offset, .size = size, .lkey = slice->lkey};
}

static inline bool mr_slice_contains(const struct mr_slice *slice, const uint8_t *data, size_t len)
{
    uintptr_t start = (uintptr_t)slice->memory;
    return (uintptr_t)data >= start && (uintptr_t)data + len <= start + slice->size;
}
