#include "ring/app_ring.h"

#include "base/lock.h"
#include "base/real.h"

#include <sys/mman.h>

static _Atomic uint64_t used_indexes[RING_INDEX_COUNT / 64];

/* Unlike MIN(), it evaluates each argument once, which matters if the proxy can change one. */
static size_t min_size(size_t a, size_t b)
{
    return a < b ? a : b;
}

static uint8_t *get_up_data(const struct app_ring *ring)
{
    return (uint8_t *)ring->header + RING_HEADER_SIZE;
}

struct iovec iovec_cursor_peek(struct iovec_cursor *cursor, size_t max_len)
{
    while (cursor->offset == cursor->vector->iov_len) {
        cursor->vector++;
        cursor->offset = 0;
    }
    return (struct iovec){(char *)cursor->vector->iov_base + cursor->offset,
                          min_size(cursor->vector->iov_len - cursor->offset, max_len)};
}

uint32_t app_ring_find_free_index(void)
{
    for (uint32_t word = 0; word < RING_INDEX_COUNT / 64; word++) {
        uint64_t free_bits = ~used_indexes[word];
        if (free_bits != 0)
            return word * 64 + ring_pop_lowest_bit(&free_bits);
    }
    return RING_INDEX_COUNT;
}

bool app_ring_map(struct app_ring *ring, struct ring_control_call *call)
{
    size_t size = call->reply.size;
    if (size < RING_SIZE_COMPACT || size > RING_SIZE_MAX || (size & (size - 1)) != 0)
        return false;
    struct app_notifier *notifier = app_notifier_from_reply(call);
    if (notifier == nullptr)
        return false;
    void *memory = mmap(nullptr, ring_get_memory_size(size), PROT_READ | PROT_WRITE, MAP_SHARED,
                        call->received_fds[RING_FD_RINGS], 0);
    if (memory == MAP_FAILED) {
        app_notifier_unref(notifier);
        return false;
    }
    ring->notifier = notifier;
    ring->size = size;
    ring->ring_index = call->request.ring_index;
    ring->socket_prefix_bytes = call->reply.socket_prefix_bytes;
    ring->write_blocked = false;
    used_indexes[ring->ring_index / 64] |= UINT64_C(1) << ring->ring_index % 64;
    ((struct ring_header *)memory)->activated = 1;
    ring->header = memory;
    return true;
}

static void unmap_header(struct ring_header *_Atomic *pointer, size_t size)
{
    struct ring_header *header = atomic_exchange(pointer, nullptr);
    mappings_wait_until_unpinned();
    munmap(header, ring_get_memory_size(size));
}

static void release_index(uint32_t ring_index)
{
    used_indexes[ring_index / 64] &= ~(UINT64_C(1) << ring_index % 64);
}

enum ring_reason app_ring_unmap(struct app_ring *ring)
{
    uint32_t reason = ring->header->reason;
    unmap_header(&ring->header, ring->size);
    release_index(ring->ring_index);
    app_notifier_unref(ring->notifier);
    return reason < RING_REASON_COUNT ? reason : RING_APPLICATION;
}

void app_ring_reset_after_fork(struct app_ring *ring)
{
    if (!app_ring_is_mapped(ring))
        return;
    ring->inherited_header = atomic_exchange(&ring->header, nullptr);
    release_index(ring->ring_index);
}

void app_ring_unmap_inherited(struct app_ring *ring)
{
    if (ring->inherited_header != nullptr)
        unmap_header(&ring->inherited_header, ring->size);
}

/* Returns true if the rings were open. */
static bool close_header(struct ring_header *header, enum ring_reason reason)
{
    ring_header_set_reason(header, reason);
    uint64_t previous = atomic_fetch_or(&header->up_head, RING_CLOSED);
    header->down_tail |= RING_CLOSED;
    return (previous & RING_CLOSED) == 0;
}

bool app_ring_close_inherited(struct app_ring *ring)
{
    struct ring_header *header = ring->inherited_header;
    if (header == nullptr)
        return false;
    header->cause = RING_CAUSE_FORKED;
    close_header(header, RING_APPLICATION);
    return true;
}

void app_ring_set_cause(struct app_ring *ring, enum ring_cause cause)
{
    struct ring_header *header = ring->header;
    if (header != nullptr)
        header->cause = cause;
}

void app_ring_close(struct app_ring *ring, enum ring_reason reason)
{
    struct ring_header *header = ring->header;
    if (header != nullptr && close_header(header, reason))
        app_notifier_wake_worker(ring->notifier, ring->ring_index);
}

bool app_ring_is_closed(const struct app_ring *ring)
{
    const struct ring_header *header = ring->header;
    return ((header->up_head | header->down_tail) & RING_CLOSED) != 0 ||
           app_notifier_is_dead(ring->notifier);
}

size_t app_ring_get_unread_bytes(const struct app_ring *ring)
{
    const struct ring_header *header = ring->header;
    uint64_t tail = header->down_tail & ~RING_CLOSED;
    return ring->socket_prefix_bytes + min_size(header->down_head - tail, ring->size);
}

size_t app_ring_get_unsent_bytes(const struct app_ring *ring)
{
    const struct ring_header *header = ring->header;
    uint64_t tail = header->up_tail;
    return min_size((header->up_head & ~RING_CLOSED) - tail, ring->size);
}

uint64_t app_ring_get_bytes_received(const struct app_ring *ring)
{
    return ring->header->down_head;
}

static bool poll_writable(struct app_ring *ring)
{
    if (ring->size < RING_SIZE_BLOCKING ||
        ring_is_below_low_watermark(app_ring_get_unsent_bytes(ring), ring->size))
        return true;
    ring->write_blocked = true;
    ring->header->library_write_blocked = 1;
    return ring_is_below_low_watermark(app_ring_get_unsent_bytes(ring), ring->size);
}

unsigned app_ring_poll_events(struct app_ring *ring, unsigned requested)
{
    unsigned input = requested & (POLLIN | POLLRDNORM);
    unsigned output = requested & (POLLOUT | POLLWRNORM);
    return (input != 0 && app_ring_get_unread_bytes(ring) > 0 ? input : 0) |
           (output != 0 && poll_writable(ring) ? output : 0);
}

size_t app_ring_read(struct app_ring *ring, struct iovec_cursor *to, bool peek)
{
    struct ring_header *header = ring->header;
    uint64_t tail = header->down_tail;
    uint64_t head = header->down_head;
    size_t len = min_size(min_size(head - tail, ring->size), to->remaining);
    if (len == 0 || (tail & RING_CLOSED) != 0)
        return 0;

    struct iovec_cursor cursor = *to;
    const uint8_t *down_data = get_up_data(ring) + ring->size;
    uint64_t position = tail - header->down_base;
    for (size_t done = 0; done < len;) {
        struct iovec part = iovec_cursor_peek(&cursor, len - done);
        ring_copy_out(down_data, ring->size, position + done, part.iov_base, part.iov_len);
        iovec_cursor_advance(&cursor, part.iov_len);
        done += part.iov_len;
    }
    /* If the rings closed during the copy, the proxy sends these bytes again on the socket. */
    if (!atomic_compare_exchange_strong(&header->down_tail, &tail, peek ? tail : tail + len))
        return 0;
    *to = cursor;
    if (header->proxy_write_blocked != 0 &&
        ring_is_below_low_watermark(head - tail - len, ring->size) && !peek) {
        header->proxy_write_blocked = 0;
        app_notifier_wake_worker(ring->notifier, ring->ring_index);
    }
    return len;
}

struct app_ring_reservation {
    uint64_t head, position;
    size_t len;
};

static struct app_ring_reservation reserve_space(struct app_ring *ring, size_t requested)
{
    struct ring_header *header = ring->header;
    uint64_t head = header->up_head;
    if ((head & RING_CLOSED) != 0)
        return (struct app_ring_reservation){};
    size_t used = min_size(head - header->up_tail, ring->size);
    if (requested > ring->size - used && ring->size < RING_SIZE_BLOCKING) {
        app_ring_close(ring, RING_TOO_SMALL);
        return (struct app_ring_reservation){};
    }
    if (used == 0)
        atomic_store_explicit(&header->up_base, head, memory_order_relaxed);
    return (struct app_ring_reservation){.head = head,
                                         .position = head - header->up_base,
                                         .len = min_size(requested, ring->size - used)};
}

static bool commit_reservation(struct app_ring *ring, struct app_ring_reservation reservation)
{
    if (reservation.len == 0 ||
        !atomic_compare_exchange_strong(&ring->header->up_head, &reservation.head,
                                        reservation.head + reservation.len))
        return false;
    app_notifier_wake_worker(ring->notifier, ring->ring_index);
    return true;
}

size_t app_ring_write(struct app_ring *ring, struct iovec_cursor *from)
{
    struct app_ring_reservation reservation = reserve_space(ring, from->remaining);
    struct iovec_cursor cursor = *from;
    for (size_t done = 0; done < reservation.len;) {
        struct iovec part = iovec_cursor_peek(&cursor, reservation.len - done);
        ring_copy_in(get_up_data(ring), ring->size, reservation.position + done, part.iov_base,
                     part.iov_len);
        iovec_cursor_advance(&cursor, part.iov_len);
        done += part.iov_len;
    }
    if (!commit_reservation(ring, reservation))
        return 0;
    *from = cursor;
    return reservation.len;
}

ssize_t app_ring_write_file(struct app_ring *ring, int file_fd, off_t offset, size_t len)
{
    struct app_ring_reservation reservation = reserve_space(ring, len);
    if (reservation.len == 0)
        return 0;
    size_t index = reservation.position & (ring->size - 1);
    SCOPED_CALL_GUARD;
    ssize_t bytes_read = pread(file_fd, get_up_data(ring) + index,
                               min_size(reservation.len, ring->size - index), offset);
    if (bytes_read <= 0)
        return -1;
    reservation.len = (size_t)bytes_read;
    return commit_reservation(ring, reservation) ? bytes_read : 0;
}

bool app_ring_register_waiter(struct app_ring *ring, enum ring_role role,
                              const struct app_waiter *waiter)
{
    _Atomic uint32_t *slot = &ring->header->waiters[role];
    if (*slot == waiter->index + 1)
        return true;
    if (*slot != 0 && role != RING_EPOLL)
        return false;
    *slot = waiter->index + 1;
    return true;
}

bool app_ring_has_waiter(const struct app_ring *ring, enum ring_role role,
                         const struct app_waiter *waiter)
{
    return app_ring_is_mapped(ring) && ring->notifier == waiter->notifier &&
           ring->header->waiters[role] == waiter->index + 1;
}

void app_ring_unregister_waiter(struct app_ring *ring, enum ring_role role,
                                const struct app_waiter *waiter)
{
    if (app_ring_has_waiter(ring, role, waiter))
        atomic_store_explicit(&ring->header->waiters[role], 0, memory_order_relaxed);
}
