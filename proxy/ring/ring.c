#include "ring/ring.h"

#include "net/memfd.h"

#include <sys/mman.h>

static uint8_t *get_up_data(const struct ring *ring)
{
    return (uint8_t *)ring->header + RING_HEADER_SIZE;
}

static uint8_t *get_down_data(const struct ring *ring)
{
    return get_up_data(ring) + ring->size;
}

int ring_create(struct ring *ring, size_t size)
{
    void *memory = nullptr;
    int fd = memfd_create_sealed("sidelane-ring", ring_get_memory_size(size), 0, &memory);
    *ring = (struct ring){.header = memory, .size = size};
    return fd;
}

void ring_destroy(struct ring *ring)
{
    /* Free the pages now: an idle application keeps its mapping until its next call. */
    (void)madvise(get_up_data(ring), 2 * ring->size, MADV_REMOVE);
    munmap(ring->header, ring_get_memory_size(ring->size));
}

static void validate_up_head(struct ring *ring, uint64_t word)
{
    uint64_t head = word & ~RING_CLOSED;
    if (head < ring->up_loaded || head - ring->up_tail > ring->size)
        ring->corrupt = true;
    else
        ring->up_loaded = head;
}

static void validate_down_tail(struct ring *ring, uint64_t word)
{
    uint64_t tail = word & ~RING_CLOSED;
    if (tail < ring->down_tail || tail > ring->down_head)
        ring->corrupt = true;
    else
        ring->down_tail = tail;
}

void ring_load_head(struct ring *ring)
{
    if (!ring->closed)
        validate_up_head(ring, ring->header->up_head);
}

size_t ring_read(struct ring *ring, uint8_t *buffer, size_t len)
{
    len = ring->corrupt ? 0 : min(len, ring_get_readable_bytes(ring));
    if (len == 0)
        return 0;
    ring_copy_out(get_up_data(ring), ring->size, ring->up_tail - ring->header->up_base, buffer,
                  len);
    ring_consume(ring, len);
    return len;
}

struct iovec ring_peek(const struct ring *ring)
{
    size_t offset = (ring->up_tail - ring->header->up_base) & (ring->size - 1);
    size_t len = ring->corrupt ? 0 : min(ring_get_readable_bytes(ring), ring->size - offset);
    return (struct iovec){.iov_base = get_up_data(ring) + offset, .iov_len = len};
}

void ring_consume(struct ring *ring, size_t len)
{
    ring->up_tail += len;
    atomic_store_explicit(&ring->header->up_tail, ring->up_tail, memory_order_release);
}

bool ring_is_up_nearly_full(const struct ring *ring)
{
    uint64_t used = (ring->header->up_head & ~RING_CLOSED) - ring->up_tail;
    return ring->size >= RING_SIZE_BLOCKING && !ring_is_below_low_watermark(used, ring->size);
}

bool ring_claim_writer_wakeup(struct ring *ring)
{
    if (ring->size < RING_SIZE_BLOCKING)
        return false;
    /* The library stores library_write_blocked and then loads up_tail. This does the reverse with
     * sequential consistency, so at least one side sees both stores. */
    ring->header->up_tail = ring->up_tail;
    return ring->header->library_write_blocked != 0 && !ring_is_up_nearly_full(ring) &&
           atomic_exchange(&ring->header->library_write_blocked, 0) != 0;
}

size_t ring_get_unread_bytes(struct ring *ring)
{
    if (!ring->closed)
        validate_down_tail(ring, ring->header->down_tail);
    return (size_t)(ring->down_head - ring->down_tail);
}

size_t ring_write(struct ring *ring, const struct iovec *iov, size_t count)
{
    size_t free_bytes = ring->size - ring_get_unread_bytes(ring);
    if (ring->corrupt)
        return 0;
    if (free_bytes == ring->size) {
        ring->down_base = ring->down_head;
        atomic_store_explicit(&ring->header->down_base, ring->down_base, memory_order_relaxed);
    }
    size_t written = 0;
    for (size_t i = 0; i < count && written < free_bytes; i++) {
        size_t len = min(iov[i].iov_len, free_bytes - written);
        ring_copy_in(get_down_data(ring), ring->size, ring->down_head + written - ring->down_base,
                     iov[i].iov_base, len);
        written += len;
    }
    ring->down_head += written;
    atomic_store_explicit(&ring->header->down_head, ring->down_head, memory_order_release);
    return written;
}

bool ring_arm_write_wakeup(struct ring *ring)
{
    ring->header->proxy_write_blocked = 1;
    return !ring_is_below_low_watermark(ring_get_unread_bytes(ring), ring->size);
}

enum ring_reason ring_close(struct ring *ring, enum ring_reason reason)
{
    struct ring_header *header = ring->header;
    ring_header_set_reason(header, reason);
    uint64_t head = atomic_fetch_or(&header->up_head, RING_CLOSED);
    validate_up_head(ring, head);
    validate_down_tail(ring, atomic_fetch_or(&header->down_tail, RING_CLOSED));
    ring->closed = true;

    uint32_t stored_reason = header->reason;
    bool is_library_reason = stored_reason == RING_TOO_SMALL ||
                             stored_reason == RING_UNINTERCEPTED_WRITE ||
                             stored_reason == RING_APPLICATION || stored_reason == RING_CLOSING;
    return is_library_reason ? stored_reason : reason;
}

struct iovec ring_peek_residual(const struct ring *ring)
{
    size_t offset = (ring->down_tail - ring->down_base) & (ring->size - 1);
    return (struct iovec){get_down_data(ring) + offset,
                          min(ring->down_head - ring->down_tail, ring->size - offset)};
}

void ring_drop_residual(struct ring *ring, size_t len)
{
    ring->down_tail += len;
}

const char *ring_reason_get_name(enum ring_reason reason)
{
    static const char *const names[RING_REASON_COUNT] = {
        [RING_NOT_REQUESTED] = "not_asked",
        [RING_UNIX_SOCKET] = "unix_socket",
        [RING_OFF] = "off",
        [RING_NO_MEMORY] = "no_memory",
        [RING_LIMIT] = "limit",
        [RING_IDLE] = "idle",
        [RING_TOO_SMALL] = "outgrown",
        [RING_STALLED] = "stalled",
        [RING_UNINTERCEPTED_WRITE] = "unseen_write",
        [RING_APPLICATION] = "application",
        [RING_CLOSING] = "ending",
        [RING_CORRUPT] = "corrupt",
    };
    return names[reason];
}

const char *ring_reason_get_description(enum ring_reason reason, enum ring_cause cause)
{
    static const char *const causes[RING_CAUSE_COUNT] = {
        [RING_CAUSE_UNSPECIFIED] =
            "the program shares the socket, or uses a call or option that rings do not support",
        [RING_CAUSE_FORKED] = "two processes use the socket after a fork",
        [RING_CAUSE_PASSED] =
            "the socket was passed between processes, and another may still have it open",
        [RING_CAUSE_INHERITED] =
            "the socket was inherited through exec, and another process may still have it open",
    };
    static const char *const reasons[RING_REASON_COUNT] = {
        [RING_NOT_REQUESTED] =
            "the program runs without the library, is not busy, or cannot use rings here",
        [RING_UNIX_SOCKET] = "rings serve only TCP connections",
        [RING_OFF] = "the configuration has rings = off",
        [RING_NO_MEMORY] = "rings have used up their share of max_buffered",
        [RING_LIMIT] = "the proxy has no descriptor left for this user's rings",
        [RING_IDLE] = "the connection became idle",
        [RING_TOO_SMALL] = "a ring was too small, and a larger one follows if traffic continues",
        [RING_STALLED] = "data stayed unread in a ring for too long",
        [RING_UNINTERCEPTED_WRITE] =
            "the program wrote with a call that the library does not intercept",
        [RING_CLOSING] = "one side has closed its direction",
        [RING_CORRUPT] = "the program corrupted its rings",
    };
    return reason == RING_APPLICATION ? causes[cause] : reasons[reason];
}
