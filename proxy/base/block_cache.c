#include "base/block_cache.h"

#include <malloc.h>
#include <stdlib.h>
#include <string.h>

/* A free block of size class N has at least N * CLASS_BYTES bytes. */
constexpr size_t CLASS_BYTES = 64;
constexpr size_t CACHED_BYTES_MAX = KIB(512);

/* AddressSanitizer must see every release, to detect a use after it. */
#if __has_feature(address_sanitizer)
constexpr size_t BLOCK_BYTES_MAX = 0;
#else
constexpr size_t BLOCK_BYTES_MAX = KIB(2);
#endif

struct free_block {
    struct free_block *next;
};

static thread_local struct {
    size_t cached_bytes;
    struct free_block *free_lists[BLOCK_BYTES_MAX / CLASS_BYTES + 1];
} cache;

void *block_cache_malloc(size_t size)
{
    if (size == 0 || size > BLOCK_BYTES_MAX)
        return malloc(max(size, 1));
    size_t size_class = (size + CLASS_BYTES - 1) / CLASS_BYTES;
    struct free_block *block = cache.free_lists[size_class];
    if (block == nullptr)
        return malloc(size_class * CLASS_BYTES);
    cache.free_lists[size_class] = block->next;
    cache.cached_bytes -= size_class * CLASS_BYTES;
    return block;
}

void *block_cache_realloc(void *block, size_t size)
{
    if (size > BLOCK_BYTES_MAX)
        return realloc(block, size);
    if (block == nullptr)
        return block_cache_malloc(size);
    size_t old_size = malloc_usable_size(block);
    if (size <= old_size)
        return block;
    void *grown = block_cache_malloc(size);
    if (grown != nullptr) {
        memcpy(grown, block, old_size);
        block_cache_free(block);
    }
    return grown;
}

void block_cache_free(void *block)
{
    if (block == nullptr)
        return;
    size_t size_class = malloc_usable_size(block) / CLASS_BYTES;
    if (size_class == 0 || size_class >= COUNT_OF(cache.free_lists) ||
        cache.cached_bytes + size_class * CLASS_BYTES > CACHED_BYTES_MAX) {
        free(block);
        return;
    }
    struct free_block *free_block = block;
    free_block->next = cache.free_lists[size_class];
    cache.free_lists[size_class] = free_block;
    cache.cached_bytes += size_class * CLASS_BYTES;
}

void block_cache_append_to_buffer(struct buffer *buffer, const void *data, size_t len)
{
    if (buffer->data == nullptr && len > 0 && !buffer->failed) {
        buffer->data = block_cache_malloc(len + 1); /* a buffer keeps space for a terminator */
        buffer->failed = buffer->data == nullptr;
        buffer->capacity = buffer->failed ? 0 : len + 1;
    }
    buffer_append(buffer, data, len);
}

void block_cache_free_buffer(struct buffer *buffer)
{
    block_cache_free(buffer->data);
    *buffer = (struct buffer){};
}
