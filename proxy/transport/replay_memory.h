/* transport/replay_memory.h: the mapping that holds a link's replay log. Transports send directly
 * from it: a device registers it, or the peer maps it. Call only from the link's worker. */
#pragma once
#include "base/error.h"
#include "base/util.h"

constexpr size_t REPLAY_MEMORY_MIN = KIB(128);

/* The address never changes. The replay log uses only the prefix that
 * transport_ops.fit_replay_capacity allows. */
struct replay_memory {
    uint8_t *memory;
    size_t size;
    int fd; /* a sealed memfd that other processes can map only read-only, or -1 */
    unsigned *ref_count;
};

/* Maps `size` bytes, which become resident only when used. `is_shareable` backs them with a memfd.
 * On success the caller holds one reference. */
[[nodiscard]] bool replay_memory_map(struct replay_memory *replay, size_t size, bool is_shareable,
                                     struct error *err);

/* Frees the pages and their content. The address and the descriptor's number stay, but the
 * descriptor refers to a new file, which a peer must map again. Returns false, with no change, if
 * there is another reference or the call fails. */
bool replay_memory_discard_pages(const struct replay_memory *replay);

/* Returns a copy that keeps the memory mapped until it is passed to replay_memory_unref(). */
struct replay_memory replay_memory_ref(const struct replay_memory *replay);
void replay_memory_unref(struct replay_memory *replay);
