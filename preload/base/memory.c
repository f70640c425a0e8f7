#include "base/memory.h"

#include <errno.h>
#include <sys/mman.h>

constexpr int CACHED_BLOCK_COUNT = 16;

struct scratch_block {
    size_t size;
    alignas(max_align_t) char bytes[];
};

static struct scratch_block *_Atomic cached_blocks[CACHED_BLOCK_COUNT];

static void *map_zeroed_memory(size_t size)
{
    int saved_errno = errno;
    void *memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    errno = saved_errno;
    return memory != MAP_FAILED ? memory : nullptr;
}

static bool allocate_chunk(char *_Atomic *slot, size_t size)
{
    char *chunk = map_zeroed_memory(size);
    if (chunk == nullptr)
        return false;
    char *expected = nullptr;
    if (!atomic_compare_exchange_strong(slot, &expected, chunk))
        munmap(chunk, size);
    return true;
}

void *fd_table_get_or_create(struct fd_table *table, int fd, size_t entry_size)
{
    if (fd < 0 || fd >= FD_TABLE_CHUNK_ENTRIES * FD_TABLE_CHUNK_COUNT)
        return nullptr;
    char *_Atomic *slot = &table->chunks[fd / FD_TABLE_CHUNK_ENTRIES];
    if (*slot == nullptr && !allocate_chunk(slot, FD_TABLE_CHUNK_ENTRIES * entry_size))
        return nullptr;
    int fd_limit = table->fd_limit;
    while (fd_limit <= fd && !atomic_compare_exchange_weak(&table->fd_limit, &fd_limit, fd + 1))
        continue;
    return fd_table_find(table, fd, entry_size);
}

void *scratch_acquire(size_t size)
{
    struct scratch_block *block = nullptr;
    for (size_t i = 0; i < CACHED_BLOCK_COUNT && block == nullptr; i++)
        block = cached_blocks[i] != nullptr ? atomic_exchange(&cached_blocks[i], nullptr) : nullptr;
    size += sizeof *block;
    if (block != nullptr && block->size >= size)
        return block->bytes;
    if (block != nullptr)
        munmap(block, block->size);

    block = map_zeroed_memory(2 * size);
    if (block == nullptr)
        return nullptr;
    block->size = 2 * size;
    return block->bytes;
}

void scratch_release(void *memory)
{
    struct scratch_block *block = (void *)((char *)memory - offsetof(struct scratch_block, bytes));
    for (size_t i = 0; i < CACHED_BLOCK_COUNT; i++) {
        struct scratch_block *expected = nullptr;
        if (atomic_compare_exchange_strong(&cached_blocks[i], &expected, block))
            return;
    }
    munmap(block, block->size);
}
