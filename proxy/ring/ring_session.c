#include "ring/ring_session.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

constexpr int IDLE_TIMEOUT_TICKS = 5000 / RING_TICK_MS;

enum ring_session_state {
    RING_SESSION_OPEN,
    RING_SESSION_DRAINING, /* the rings have closed; their remaining data precedes socket data */
    RING_SESSION_FAILED
};

/* The state of one ring at the last tick. */
struct ring_progress {
    uint64_t tail;
    bool has_backlog;
};

struct ring_session {
    enum ring_session_state state;
    struct ring ring;
    struct ring_notifier_entry notifier_entry;
    const struct ring_session_events *events;
    void *user;
    uint64_t socket_prefix_bytes;
    uint64_t *byte_counter, counted_bytes;
    bool write_blocked; /* the owner waits for LOCAL_WRITABLE */

    struct local_conn *socket;
    int socket_fd;
    int socket_error; /* from flush_residual(), saved for the owner */
    struct loop *loop;
    struct loop_task ready_task;
    struct ring_progress up, down;
    unsigned idle_ticks, stalled_ticks;
};

static const struct io_result reset_result = {.status = IO_ERROR, .error = ECONNRESET};

static void count_transferred_bytes(struct ring_session *self)
{
    uint64_t transferred = ring_get_transferred_bytes(&self->ring);
    *self->byte_counter += transferred - self->counted_bytes;
    self->counted_bytes = transferred;
}

size_t ring_session_get_residual_bytes(struct ring_session *self)
{
    return self->state == RING_SESSION_DRAINING ? ring_get_unread_bytes(&self->ring) : 0;
}

static void flush_residual(struct ring_session *self)
{
    struct io_result io = {.status = IO_PROGRESS};
    while (io.status == IO_PROGRESS && ring_session_get_residual_bytes(self) > 0) {
        struct iovec chunk = ring_peek_residual(&self->ring);
        io = local_conn_write(self->socket, &chunk, 1);
        ring_drop_residual(&self->ring, io.len);
    }
    if (io.status != IO_ERROR)
        return;
    self->socket_error = io.error;
    ring_drop_residual(&self->ring, ring_session_get_residual_bytes(self));
    /* If the application is still connected, a FIN would hide the lost bytes from it. */
    if (io.error != EPIPE && io.error != ECONNRESET)
        self->state = RING_SESSION_FAILED;
}

/* The library closes the rings before it uses the socket. So new socket data while they are open
 * comes from a write that it did not intercept, made after all the committed ring data. */
static bool has_unintercepted_write(struct ring_session *self)
{
    ring_load_head(&self->ring);
    if (local_conn_get_unread_bytes(self->socket) > self->socket_prefix_bytes)
        return !ring_is_closed_by_library(&self->ring);
    if (self->socket_prefix_bytes == 0)
        ring_commit_head(&self->ring);
    return false;
}

void ring_session_close(struct ring_session *self, enum ring_reason reason)
{
    struct ring *ring = &self->ring;
    if (self->state != RING_SESSION_OPEN)
        return;
    bool unintercepted = has_unintercepted_write(self);
    bool has_abandoned_bytes = !ring_is_closed_by_library(ring) && ring_get_unread_bytes(ring) > 0;
    reason = ring_close(ring, unintercepted ? RING_UNINTERCEPTED_WRITE : reason);
    reason = ring->corrupt ? RING_CORRUPT : unintercepted ? RING_UNINTERCEPTED_WRITE : reason;
    /* A library that timed out before our reply has correctly continued on its socket. */
    if (reason == RING_UNINTERCEPTED_WRITE && !ring_is_activated(ring))
        reason = RING_STALLED;
    /* Ring data that was not yet committed may have been written after the socket data. */
    size_t ordered_bytes = ring_get_readable_bytes(ring);
    ring_commit_head(ring);
    bool may_be_reordered =
        reason == RING_UNINTERCEPTED_WRITE && ring_get_readable_bytes(ring) > ordered_bytes;
    self->state = ring->corrupt || may_be_reordered ? RING_SESSION_FAILED : RING_SESSION_DRAINING;

    count_transferred_bytes(self);
    ring_notifier_entry_unregister(&self->notifier_entry);
    flush_residual(self);
    ring_mark_flushed(ring);
    /* A process that exits with unread data must reset its connection. That data was not in its
     * socket, so the kernel sent a FIN, and a reset only after the flush. Report the reset. */
    if (has_abandoned_bytes && reason == RING_CLOSING && ring_session_pop_error(self) != 0)
        self->socket_error = ECONNRESET;
    loop_defer_task(self->loop, &self->ready_task);
    self->events->on_closed(self->user, reason, ring_cause_from_value(ring->header->cause));
}

static void notify_ready(struct loop_task *task)
{
    struct ring_session *self = container_of(task, struct ring_session, ready_task);
    self->events->on_ready(self->user, LOCAL_READABLE | LOCAL_WRITABLE);
}

static void on_ring_ready(struct ring_notifier_entry *entry)
{
    struct ring_session *self = container_of(entry, struct ring_session, notifier_entry);
    struct ring *ring = &self->ring;
    if (ring->corrupt || ring_is_closed_by_library(ring)) {
        ring_session_close(self, RING_APPLICATION);
        return;
    }
    /* Until the prefix has been read, an unintercepted write behind it may be undetected. */
    if (self->socket_prefix_bytes == 0)
        ring_commit_head(ring);
    unsigned readiness = ring_get_readable_bytes(ring) > 0 ? LOCAL_READABLE : 0;
    if (self->write_blocked && !ring_arm_write_wakeup(ring)) {
        self->write_blocked = false;
        readiness |= LOCAL_WRITABLE;
    }
    if (readiness != 0)
        self->events->on_ready(self->user, readiness);
}

static void on_unregistered(struct ring_notifier_entry *entry)
{
    ring_session_close(container_of(entry, struct ring_session, notifier_entry), RING_CLOSING);
}

/* Closes the rings if the socket has new data, a FIN or an error. */
static void check_socket(struct ring_session *self)
{
    struct pollfd socket = {.fd = self->socket_fd, .events = POLLRDHUP};
    if (local_conn_get_unread_bytes(self->socket) > self->socket_prefix_bytes ||
        poll(&socket, 1, 0) > 0)
        ring_session_close(self, RING_CLOSING);
}

void ring_session_on_socket_ready(struct ring_session *self, unsigned readiness)
{
    if (self->state == RING_SESSION_OPEN && (readiness & LOCAL_READABLE) != 0)
        check_socket(self);
    if ((readiness & LOCAL_WRITABLE) != 0)
        flush_residual(self);
    self->events->on_ready(self->user, readiness);
}

static struct io_result read_socket_prefix(struct ring_session *self, uint8_t *buffer, size_t len)
{
    struct io_result io =
        local_conn_read(self->socket, buffer, (size_t)min(len, self->socket_prefix_bytes));
    self->socket_prefix_bytes -= io.len;
    if (io.status == IO_EOF || io.status == IO_ERROR) {
        ring_session_close(self, RING_CLOSING);
        self->state = RING_SESSION_FAILED;
        return reset_result;
    }
    if (self->socket_prefix_bytes > 0)
        return io;
    if (self->state == RING_SESSION_OPEN)
        check_socket(self);
    if (self->state == RING_SESSION_OPEN)
        ring_notifier_entry_mark_ready(&self->notifier_entry);
    return (struct io_result){.len = io.len, .status = IO_PROGRESS};
}

static struct io_result read_socket_after_close(struct ring_session *self, uint8_t *buffer,
                                                size_t len)
{
    struct io_result io = local_conn_read(self->socket, buffer, len);
    if (io.status != IO_EOF || self->socket_error == 0)
        return io;
    return (struct io_result){.status = IO_ERROR, .error = ring_session_pop_error(self)};
}

/* Call after taking `len` bytes from the up ring. Returns IO_PROGRESS if the owner must read again.
 */
static enum io_status finish_ring_read(struct ring_session *self, size_t len)
{
    *self->byte_counter += len;
    self->counted_bytes += len;
    if (self->state != RING_SESSION_OPEN || self->ring.corrupt)
        return IO_PROGRESS;
    if (ring_claim_writer_wakeup(&self->ring))
        ring_notifier_entry_notify(&self->notifier_entry, RING_WRITER);
    return ring_get_readable_bytes(&self->ring) > 0 ? IO_PROGRESS : IO_WOULD_BLOCK;
}

struct iovec ring_session_peek(const struct ring_session *self)
{
    bool is_next = self->state == RING_SESSION_OPEN && self->socket_prefix_bytes == 0;
    return is_next ? ring_peek(&self->ring) : (struct iovec){};
}

enum io_status ring_session_consume(struct ring_session *self, size_t len)
{
    ring_consume(&self->ring, len);
    return finish_ring_read(self, len);
}

struct io_result ring_session_read(struct ring_session *self, uint8_t *buffer, size_t len)
{
    struct ring *ring = &self->ring;
    if (self->state == RING_SESSION_FAILED)
        return reset_result;
    if (self->socket_prefix_bytes > 0)
        return read_socket_prefix(self, buffer, len);

    size_t received = ring_read(ring, buffer, len);
    enum io_status status = finish_ring_read(self, received);
    if (self->state == RING_SESSION_DRAINING)
        return received > 0 ? (struct io_result){.len = received, .status = IO_PROGRESS}
                            : read_socket_after_close(self, buffer, len);
    if (ring->corrupt) {
        ring_session_close(self, RING_CORRUPT);
        return reset_result;
    }
    return (struct io_result){.len = received, .status = status};
}

static struct io_result write_socket_after_close(struct ring_session *self, const struct iovec *iov,
                                                 size_t count)
{
    if (self->state == RING_SESSION_FAILED)
        return reset_result;
    if (self->socket_error != 0)
        return (struct io_result){.status = IO_ERROR, .error = ring_session_pop_error(self)};
    if (ring_session_get_residual_bytes(self) > 0)
        return (struct io_result){.status = IO_WOULD_BLOCK};
    return local_conn_write(self->socket, iov, count);
}

struct io_result ring_session_write(struct ring_session *self, const struct iovec *iov,
                                    size_t count)
{
    struct ring *ring = &self->ring;
    if (self->state != RING_SESSION_OPEN)
        return write_socket_after_close(self, iov, count);

    size_t len = ring_write(ring, iov, count);
    count_transferred_bytes(self);
    if (len > 0) {
        ring_notifier_entry_notify(&self->notifier_entry, RING_READER);
        return (struct io_result){.len = len, .status = IO_PROGRESS};
    }
    if (ring->corrupt || ring->size < RING_SIZE_BLOCKING) {
        ring_session_close(self, RING_TOO_SMALL);
        return write_socket_after_close(self, iov, count);
    }
    self->write_blocked = ring_arm_write_wakeup(ring);
    return (struct io_result){.status = self->write_blocked ? IO_WOULD_BLOCK : IO_PROGRESS};
}

size_t ring_session_get_unread_bytes(struct ring_session *self)
{
    if (self->socket_prefix_bytes > 0)
        return (size_t)min(local_conn_get_unread_bytes(self->socket), self->socket_prefix_bytes);
    size_t readable = ring_get_readable_bytes(&self->ring);
    return readable > 0 || self->state == RING_SESSION_OPEN
               ? readable
               : local_conn_get_unread_bytes(self->socket);
}

int ring_session_pop_error(struct ring_session *self)
{
    int error = self->socket_error;
    self->socket_error = 0;
    if (self->state == RING_SESSION_FAILED)
        return reset_result.error;
    return error != 0 ? error : local_conn_pop_error(self->socket);
}

/* Returns true if the ring had a backlog at both ticks, and `tail` has not advanced. */
static bool update_progress(struct ring_progress *progress, uint64_t tail, bool has_backlog)
{
    bool stalled = progress->has_backlog && has_backlog && progress->tail == tail;
    *progress = (struct ring_progress){.tail = tail, .has_backlog = has_backlog};
    return stalled;
}

/* If the down ring stalls, the application may be reading its socket with a call that is not
 * intercepted. If the up ring stalls, it may depend on a socket's larger buffers. Returning to the
 * socket fixes both, and otherwise only costs speed. */
void ring_session_on_tick(struct ring_session *self, unsigned stall_timeout_ticks)
{
    struct ring *ring = &self->ring;
    if (self->state != RING_SESSION_OPEN)
        return;
    bool unread = ring_get_unread_bytes(ring) > 0;
    /* Ring data waits behind the socket prefix, so reading the prefix counts as progress. */
    uint64_t up_tail = ring->up_tail - self->socket_prefix_bytes;
    bool has_progress = up_tail != self->up.tail || ring->down_tail != self->down.tail;
    bool down_stalled = update_progress(&self->down, ring->down_tail, unread);
    bool up_stalled = update_progress(&self->up, up_tail, ring_is_up_nearly_full(ring));
    self->idle_ticks = has_progress ? 0 : self->idle_ticks + 1;
    count_transferred_bytes(self);
    self->stalled_ticks = down_stalled || up_stalled ? self->stalled_ticks + 1 : 0;
    if (ring_is_closed_by_library(ring)) /* a child process cannot wake this worker */
        ring_session_close(self, RING_APPLICATION);
    else if (self->stalled_ticks >= stall_timeout_ticks || ring->corrupt)
        ring_session_close(self, RING_STALLED);
    else if (self->idle_ticks >= IDLE_TIMEOUT_TICKS)
        ring_session_close(self, RING_IDLE);
}

bool ring_session_is_drained(struct ring_session *self)
{
    return self->state == RING_SESSION_DRAINING && ring_get_readable_bytes(&self->ring) == 0 &&
           ring_session_get_residual_bytes(self) == 0 && self->socket_error == 0 &&
           list_is_empty(&self->ready_task.node);
}

bool ring_session_has_failed(const struct ring_session *self)
{
    return self->state == RING_SESSION_FAILED;
}

struct ring_session *ring_session_new(const struct ring_session_params *params, int *memory_fd)
{
    static const struct ring_notifier_entry_events entry_events = {
        .on_ready = on_ring_ready, .on_unregistered = on_unregistered};
    struct ring_session *self = malloc(sizeof *self);
    if (self == nullptr)
        return nullptr;
    *self = (struct ring_session){
        .events = params->events,
        .user = params->user,
        .socket_prefix_bytes = params->socket_prefix_bytes,
        .byte_counter = params->byte_counter,
        .socket = params->socket,
        .socket_fd = params->socket_fd,
        .loop = params->loop,
    };
    loop_task_init(&self->ready_task, notify_ready);
    *memory_fd = ring_create(&self->ring, params->size);
    if (*memory_fd >= 0 &&
        ring_notifier_entry_register(&self->notifier_entry, params->notifier, params->ring_index,
                                     &self->ring, &entry_events)) {
        /* The owner may be blocked on the socket, and can now write to the ring. */
        loop_defer_task(self->loop, &self->ready_task);
        return self;
    }
    if (*memory_fd >= 0) {
        close(*memory_fd);
        ring_destroy(&self->ring);
    }
    *memory_fd = -1;
    free(self);
    return nullptr;
}

void ring_session_free(struct ring_session *self)
{
    ring_session_close(self, RING_CLOSING);
    loop_cancel_task(&self->ready_task);
    ring_destroy(&self->ring);
    free(self);
}
