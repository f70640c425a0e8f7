#include "transport/replay_memory.h"

#include "base/cleanup.h"
#include "net/memfd.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>

static int create_file(size_t size, void **memory)
{
    return memfd_create_sealed("sidelane-log", size, F_SEAL_FUTURE_WRITE, memory);
}

bool replay_memory_map(struct replay_memory *replay, size_t size, bool is_shareable,
                       struct error *err)
{
    void *memory = MAP_FAILED;
    unsigned *ref_count = malloc(sizeof *ref_count);
    *replay = (struct replay_memory){.fd = -1};
    /* MAP_SHARED, because a device that pinned a private page before its first write would keep
     * reading the zero page. */
    if (ref_count != nullptr && !is_shareable)
        memory = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    else if (ref_count != nullptr)
        replay->fd = create_file(size, &memory);
    if (memory == MAP_FAILED) {
        error_set(err, errno, "cannot map a link buffer of %zu KiB", size / 1024);
        free(ref_count);
        return false;
    }
    *ref_count = 1;
    replay->memory = memory;
    replay->size = size;
    replay->ref_count = ref_count;
    return true;
}

/* F_SEAL_FUTURE_WRITE also forbids punching holes, so an empty file replaces the old one. */
static bool replace_file(const struct replay_memory *replay)
{
    void *memory = nullptr;
    AUTO_CLOSE int fd = create_file(replay->size, &memory);
    if (fd < 0)
        return false;
    if (mremap(memory, replay->size, replay->size, MREMAP_MAYMOVE | MREMAP_FIXED, replay->memory) ==
        MAP_FAILED) {
        munmap(memory, replay->size);
        return false;
    }
    dup3(fd, replay->fd, O_CLOEXEC);
    return true;
}

bool replay_memory_discard_pages(const struct replay_memory *replay)
{
    if (*replay->ref_count > 1) /* a device may have pinned the current pages */
        return false;
    if (replay->fd >= 0)
        return replace_file(replay);
    return madvise(replay->memory, replay->size, MADV_REMOVE) == 0;
}

struct replay_memory replay_memory_ref(const struct replay_memory *replay)
{
    ++*replay->ref_count;
    return *replay;
}

void replay_memory_unref(struct replay_memory *replay)
{
    if (replay->ref_count != nullptr && --*replay->ref_count == 0) {
        munmap(replay->memory, replay->size);
        if (replay->fd >= 0)
            close(replay->fd);
        free(replay->ref_count);
    }
    *replay = (struct replay_memory){.fd = -1};
}
