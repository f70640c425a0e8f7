/* preload/base/memory.h: allocators that use mmap() instead of the heap, because a wrapper may run
 * inside malloc() or a signal handler. All functions are async-signal-safe and preserve errno. */
#pragma once
#include <stdatomic.h>
#include <stddef.h>

constexpr int FD_TABLE_CHUNK_ENTRIES = 1024;
constexpr int FD_TABLE_CHUNK_COUNT = 1024;

/* A table indexed by file descriptor; a zeroed table is empty. Entries start zeroed and are never
 * moved or freed, so pointers to them stay valid. */
struct fd_table {
    atomic_int fd_limit; /* one more than the highest fd that was ever given an entry */
    char *_Atomic chunks[FD_TABLE_CHUNK_COUNT];
};

/* Accepts any `fd`. Returns nullptr or a zeroed entry if no entry was created for it. */
static inline void *fd_table_find(struct fd_table *table, int fd, size_t entry_size)
{
    unsigned index = (unsigned)fd;
    if (index >= (unsigned)table->fd_limit)
        return nullptr;
    char *chunk = table->chunks[index / FD_TABLE_CHUNK_ENTRIES];
    return chunk != nullptr ? chunk + index % FD_TABLE_CHUNK_ENTRIES * entry_size : nullptr;
}

/* Returns nullptr if `fd` is out of range or mmap() fails. */
void *fd_table_get_or_create(struct fd_table *table, int fd, size_t entry_size);

/* Returns `size` bytes for the duration of one intercepted call, or nullptr if mmap() fails. */
[[nodiscard]] void *scratch_acquire(size_t size);
void scratch_release(void *memory);
