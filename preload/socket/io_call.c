#include "socket/io_call.h"

#include "base/deadline.h"
#include "base/real.h"
#include "base/wait_scope.h"
#include "base/yield_spin.h"

#include <errno.h>
#include <limits.h>
#include <netinet/in.h>
#include <pthread.h>
#include <stdckdint.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <sys/syscall.h>

/* The flags that the rings support. */
constexpr int READ_FLAGS = MSG_DONTWAIT | MSG_NOSIGNAL | MSG_PEEK | MSG_WAITALL | MSG_CMSG_CLOEXEC;
constexpr int WRITE_FLAGS = MSG_DONTWAIT | MSG_NOSIGNAL | MSG_MORE | MSG_EOR;

/* How long a read waits for socket prefix bytes that are still in flight in the kernel. */
constexpr int SOCKET_PREFIX_TIMEOUT_MS = 250;

/* The state of an io_call that runs on rings. */
struct io_progress {
    struct io_call *call;
    struct iovec_cursor cursor; /* IO_CALL_SENDFILE uses only `remaining` */
    size_t transferred;
    off_t file_start;
    int error;
    enum signal_interruption interruption; /* of signals whose handlers ran after the last poll */
    bool has_deadline;
    uint64_t deadline; /* 0, which has expired, until `has_deadline` */
};

enum io_step {
    STEP_FINISHED, /* the result is `transferred`, or `error` if that is 0 */
    STEP_BLOCKED,
    STEP_RETRY
};

static bool has_supported_flags(const struct io_call *call)
{
    int flags = call->flags;
    if (call->kind != IO_CALL_READ)
        return (flags & ~WRITE_FLAGS) == 0;
    return (flags & ~READ_FLAGS) == 0 && ((flags & MSG_PEEK) == 0 || (flags & MSG_WAITALL) == 0);
}

/* Returns 0 for an empty or invalid array, which the kernel then handles. */
static size_t sum_vector_lengths(const struct io_call *call)
{
    ssize_t total = 0;
    if (call->count > IOV_MAX || call->vectors == nullptr)
        return 0;
    for (size_t i = 0; i < call->count; i++) {
        const struct iovec *vector = &call->vectors[i];
        if (ckd_add(&total, total, vector->iov_len) ||
            (vector->iov_base == nullptr && vector->iov_len > 0))
            return 0;
    }
    return (size_t)total;
}

/* Also sets `progress->file_start`. */
static size_t get_sendfile_length(struct io_progress *progress)
{
    SCOPED_CALL_GUARD;
    const struct io_call *call = progress->call;
    struct stat file;
    progress->file_start =
        call->offset != nullptr ? *call->offset : lseek(call->file_fd, 0, SEEK_CUR);
    /* glibc exports fstat() only since 2.33. */
    if (progress->file_start < 0 || REAL(syscall)(SYS_fstat, call->file_fd, &file) != 0 ||
        file.st_size <= progress->file_start)
        return 0;
    return MIN((size_t)(file.st_size - progress->file_start), call->count);
}

/* Returns false if the prefix does not arrive, because of a timeout, an error or end of file. */
static bool read_socket_prefix(struct io_progress *progress, struct app_ring *ring)
{
    SCOPED_CALL_GUARD;
    struct pollfd socket = {.fd = progress->call->fd, .events = POLLIN};
    bool can_continue = true;
    while (can_continue && ring->socket_prefix_bytes > 0 && progress->cursor.remaining > 0) {
        /* Checks first, because recv() would consume a socket error that the caller must see. */
        int unread = 0;
        REAL(ioctl)(socket.fd, FIONREAD, &unread);
        if (unread == 0) {
            can_continue =
                socket.revents == 0 && REAL(poll)(&socket, 1, SOCKET_PREFIX_TIMEOUT_MS) != 0;
            continue;
        }
        socket.revents = 0;
        struct iovec part = iovec_cursor_peek(&progress->cursor, ring->socket_prefix_bytes);
        ssize_t received = REAL(recv)(socket.fd, part.iov_base, part.iov_len, MSG_DONTWAIT);
        size_t len = received > 0 ? (size_t)received : 0;
        can_continue = len > 0;
        iovec_cursor_advance(&progress->cursor, len);
        ring->socket_prefix_bytes -= len;
        progress->transferred += len;
    }
    return can_continue;
}

static enum io_step read_step(struct io_progress *progress, struct tracked_socket *tracked)
{
    struct app_ring *ring = &tracked->ring;
    int flags = progress->call->flags;
    bool peek = (flags & MSG_PEEK) != 0;
    if (ring->socket_prefix_bytes > 0 && (peek || !read_socket_prefix(progress, ring))) {
        tracked_socket_detach_rings(tracked);
        return STEP_RETRY;
    }
    progress->transferred += app_ring_read(ring, &progress->cursor, peek);
    if (tracked->options.reports_unread_bytes) {
        progress->call->reports_unread_bytes = true;
        progress->call->unread_bytes = (int)app_ring_get_unread_bytes(ring);
    }
    if (progress->cursor.remaining == 0 ||
        (progress->transferred > 0 && (flags & MSG_WAITALL) == 0))
        return STEP_FINISHED;
    return STEP_BLOCKED;
}

static enum io_step write_step(struct io_progress *progress, struct tracked_socket *tracked)
{
    const struct io_call *call = progress->call;
    struct app_ring *ring = &tracked->ring;
    do {
        if (call->kind == IO_CALL_WRITE) {
            progress->transferred += app_ring_write(ring, &progress->cursor);
            continue;
        }
        ssize_t len = app_ring_write_file(ring, call->file_fd,
                                          progress->file_start + (off_t)progress->transferred,
                                          progress->cursor.remaining);
        if (len < 0) {
            tracked_socket_detach_rings(tracked);
            return STEP_RETRY;
        }
        progress->transferred += (size_t)len;
        progress->cursor.remaining -= (size_t)len;
    } while (progress->cursor.remaining > 0 && !app_ring_is_closed(ring) &&
             app_ring_poll_events(ring, POLLOUT) != 0);
    return progress->cursor.remaining == 0 ? STEP_FINISHED : STEP_BLOCKED;
}

static enum io_step fail_call(struct io_progress *progress, int error)
{
    progress->error = error;
    return STEP_FINISHED;
}

static void start_timeout(struct io_progress *progress, const struct socket_options *options)
{
    bool writing = progress->call->kind != IO_CALL_READ;
    if (!progress->has_deadline)
        progress->deadline = deadline_from_timeout(socket_options_get_timeout(options, writing));
    progress->has_deadline = true;
}

/* The kernel restarts a call only if it has transferred nothing and has no timeout. */
static bool is_restartable(const struct io_progress *progress)
{
    return progress->transferred == 0 && progress->deadline == NO_DEADLINE;
}

/* Waits until the call's deadline, and returns the result of ppoll(). */
static int poll_socket(const struct io_progress *progress, struct pollfd *socket)
{
    const struct io_call *call = progress->call;
    struct timespec remaining;
    *socket =
        (struct pollfd){.fd = call->fd, .events = call->kind == IO_CALL_READ ? POLLIN : POLLOUT};
    return REAL(ppoll)(socket, 1, deadline_get_remaining(progress->deadline, &remaining), nullptr);
}

/* For a call whose rings closed before it transferred anything. The real call would restart
 * SO_RCVTIMEO or SO_SNDTIMEO, so this waits for the remaining time. Returns false on failure. */
static bool wait_remaining_timeout(struct io_progress *progress)
{
    if (!progress->has_deadline || progress->deadline == NO_DEADLINE)
        return true;
    struct pollfd socket;
    int ready = poll_socket(progress, &socket);
    if (ready <= 0)
        progress->error = ready == 0 ? EAGAIN : errno;
    return ready > 0;
}

/* Waits as the kernel does after a partial transfer: it leaves a socket error pending, and a signal
 * always ends it. Returns false if the call must return its partial result. */
static bool wait_for_socket(const struct io_progress *progress)
{
    const struct io_call *call = progress->call;
    struct pollfd socket;
    if (poll_socket(progress, &socket) <= 0)
        return false;
    int unread = 0;
    if (call->kind == IO_CALL_READ)
        REAL(ioctl)(socket.fd, FIONREAD, &unread);
    return call->kind == IO_CALL_READ ? unread > 0 : socket.revents == POLLOUT;
}

/* Makes one call with `extra_flags`, which sendfile() ignores. */
static ssize_t transfer_on_socket(struct io_progress *progress, int extra_flags)
{
    const struct io_call *call = progress->call;
    int flags = call->flags | extra_flags;
    off_t offset = progress->file_start + (off_t)progress->transferred;
    if (call->kind == IO_CALL_SENDFILE)
        return REAL(sendfile)(call->fd, call->file_fd, &offset, progress->cursor.remaining);
    struct iovec part = iovec_cursor_peek(&progress->cursor, SIZE_MAX);
    return call->kind == IO_CALL_READ ? REAL(recv)(call->fd, part.iov_base, part.iov_len, flags)
                                      : REAL(send)(call->fd, part.iov_base, part.iov_len, flags);
}

/* Completes a partial transfer whose rings closed, unless a short count is a valid result. */
static void finish_on_socket(struct io_progress *progress)
{
    const struct io_call *call = progress->call;
    if (call->kind == IO_CALL_READ && (call->flags & MSG_WAITALL) == 0)
        return;
    int saved_errno = errno;
    struct socket_options options = {};
    if ((call->flags & MSG_DONTWAIT) == 0 && socket_options_is_blocking(&options, call->fd))
        start_timeout(progress, &options);
    while (progress->cursor.remaining > 0 && wait_for_socket(progress)) {
        ssize_t len = transfer_on_socket(progress, MSG_NOSIGNAL | MSG_DONTWAIT);
        size_t transferred = len > 0 ? (size_t)len : 0;
        iovec_cursor_advance(&progress->cursor, transferred);
        progress->transferred += transferred;
        /* The reset arrived after the poll. The send consumed the error, so report it now. */
        if (len < 0 && errno == ECONNRESET && call->kind != IO_CALL_READ) {
            progress->transferred = 0;
            progress->error = ECONNRESET;
        }
        if (call->kind == IO_CALL_SENDFILE || len == 0 || (len < 0 && errno != EAGAIN))
            break;
    }
    errno = saved_errno;
}

/* What a call holds while it sleeps. */
struct ring_wait {
    struct io_progress *progress;
    struct tracked_socket_handle handle;
    struct app_waiter *waiter; /* nullptr if none was available */
    enum ring_role role;
    bool is_registered;
};

static int sleep_on_waiter(void *context)
{
    const struct ring_wait *wait = context;
    errno = app_waiter_wait(wait->waiter, wait->progress->deadline, is_restartable(wait->progress));
    return errno != 0 ? -1 : 0;
}

/* Completes the call on the copy of a socket whose descriptor another thread has closed. */
static int sleep_on_socket_copy(void *context)
{
    const struct ring_wait *wait = context;
    struct io_progress *progress = wait->progress;
    struct io_call *original = progress->call;
    struct io_call call = *original;
    call.fd = internal_fd_get(&wait->waiter->socket_copy);
    progress->call = &call;
    if (progress->transferred == 0 && wait_remaining_timeout(progress)) {
        ssize_t len = transfer_on_socket(progress, 0);
        progress->error = len < 0 ? errno : 0;
        progress->transferred = len > 0 ? (size_t)len : 0;
        iovec_cursor_advance(&progress->cursor, progress->transferred);
    }
    if (progress->transferred > 0)
        finish_on_socket(progress);
    progress->call = original;
    errno = progress->error;
    return errno != 0 ? -1 : 0;
}

/* Returns false if the descriptor was closed during the wait. */
static bool unregister_wait(struct ring_wait *wait)
{
    AUTO_UNLOCK struct tracked_socket *tracked = tracked_socket_relock_after_wait(wait->handle);
    if (tracked != nullptr && wait->is_registered) {
        app_ring_unregister_waiter(&tracked->ring, wait->role, wait->waiter);
        if (tracked->blocked_calls[wait->role] == wait->waiter)
            atomic_store_explicit(&tracked->blocked_calls[wait->role], nullptr,
                                  memory_order_relaxed);
    }
    return tracked != nullptr;
}

static void abort_wait(void *context)
{
    struct ring_wait *wait = context;
    unregister_wait(wait);
    if (wait->waiter != nullptr)
        app_notifier_release_waiter(wait->waiter);
}

/* Returns 0 or an errno value. */
static int run_sleep(struct wait_scope *scope, int (*sleep)(void *context),
                     const struct io_progress *progress)
{
    int saved_errno = errno;
    int error = 0;
    if (wait_scope_sleep(scope, sleep, progress->deadline, is_restartable(progress)) < 0)
        error = errno;
    errno = saved_errno;
    return error;
}

/* Requires the lock. While that was released, another thread may have detached the rings. */
static bool is_blocked(const struct ring_wait *wait, struct app_ring *ring)
{
    return app_ring_has_waiter(ring, wait->role, wait->waiter) &&
           app_ring_poll_events(ring, wait->role == RING_READER ? POLLIN : POLLOUT) == 0 &&
           !app_ring_is_closed(ring);
}

/* Polls the rings, and then requests a wakeup. Unlocks `tracked`, and returns whether the call
 * must sleep. */
static bool poll_and_arm_wakeup(struct ring_wait *wait, struct tracked_socket *tracked)
{
    while (yield_spin_should_continue(wait->progress->deadline, nullptr)) {
        tracked_socket_unlock(tracked);
        yield_spin_yield_cpu();
        tracked = tracked_socket_relock_after_wait(wait->handle);
        if (tracked == nullptr)
            return false;
        if (!is_blocked(wait, &tracked->ring)) {
            tracked_socket_unlock(tracked);
            return false;
        }
    }
    wait->waiter->bitmap->needs_wakeup = 1;
    bool must_sleep = is_blocked(wait, &tracked->ring);
    tracked_socket_unlock(tracked);
    return must_sleep;
}

/* Unlocks `tracked`. */
static enum io_step wait_on_ring(struct io_progress *progress, struct tracked_socket *tracked)
{
    start_timeout(progress, &tracked->options);
    if (signal_causes_eintr(progress->interruption, is_restartable(progress))) {
        tracked_socket_unlock(tracked);
        return fail_call(progress, EINTR);
    }
    struct app_ring *ring = &tracked->ring;
    struct ring_wait wait = {.progress = progress,
                             .handle = {.tracked = tracked, .generation = tracked->generation},
                             .waiter = app_notifier_acquire_waiter(ring->notifier),
                             .role =
                                 progress->call->kind == IO_CALL_READ ? RING_READER : RING_WRITER};
    wait.is_registered =
        wait.waiter != nullptr && app_ring_register_waiter(ring, wait.role, wait.waiter);
    if (wait.is_registered)
        atomic_store_explicit(&tracked->blocked_calls[wait.role], wait.waiter,
                              memory_order_relaxed);
    else
        tracked_socket_detach_rings(tracked);

    struct wait_scope scope;
    wait_scope_enter(&scope, abort_wait, &wait);
    int error = 0;
    if (!wait.is_registered)
        tracked_socket_unlock(tracked);
    else if (poll_and_arm_wakeup(&wait, tracked))
        error = run_sleep(&scope, sleep_on_waiter, progress);
    yield_spin_end_wait(error == 0);
    bool is_open = unregister_wait(&wait);
    /* The call's own descriptor number may now refer to another file. */
    if (!is_open && error == 0)
        error = wait.is_registered && internal_fd_get(&wait.waiter->socket_copy) >= 0
                    ? run_sleep(&scope, sleep_on_socket_copy, progress)
                    : EBADF;
    if (wait.waiter != nullptr)
        app_notifier_release_waiter(wait.waiter);
    progress->interruption = signals_get_deferred_interruption();
    wait_scope_leave(&scope);
    return error != 0 || !is_open ? fail_call(progress, error) : STEP_RETRY;
}

/* Unlocks `tracked`. */
static enum io_step run_step(struct io_progress *progress, struct tracked_socket *tracked)
{
    const struct io_call *call = progress->call;
    struct app_ring *ring = &tracked->ring;
    bool reading = call->kind == IO_CALL_READ;
    /* A program that never blocks must still detect that the proxy has exited. */
    if (!reading || app_ring_get_unread_bytes(ring) == 0)
        app_notifier_check_liveness(ring->notifier);
    enum io_step step = STEP_RETRY;
    if (!app_notifier_is_dead(ring->notifier))
        step = reading ? read_step(progress, tracked) : write_step(progress, tracked);

    if (step == STEP_BLOCKED && app_ring_is_closed(ring))
        step = STEP_RETRY;
    if (step == STEP_BLOCKED && (call->flags & MSG_DONTWAIT) == 0 &&
        socket_options_is_blocking(&tracked->options, call->fd))
        return wait_on_ring(progress, tracked);
    tracked_socket_unlock(tracked);
    return step == STEP_BLOCKED ? fail_call(progress, EAGAIN) : step;
}

static void set_result(struct io_call *call, const struct io_progress *progress)
{
    off_t file_end = progress->file_start + (off_t)progress->transferred;
    bool has_failed = progress->transferred == 0 && progress->error != 0;
    call->result = has_failed ? -1 : (ssize_t)progress->transferred;
    if (has_failed)
        errno = progress->error;
    else if (call->kind == IO_CALL_SENDFILE && call->offset != nullptr)
        *call->offset = file_end;
    else if (call->kind == IO_CALL_SENDFILE)
        lseek(call->file_fd, file_end, SEEK_SET);
}

static bool run_on_rings(struct io_call *call, struct tracked_socket *tracked)
{
    struct io_progress progress = {.call = call, .cursor.vector = call->vectors};
    progress.cursor.remaining =
        call->kind == IO_CALL_SENDFILE ? get_sendfile_length(&progress) : sum_vector_lengths(call);
    /* The kernel must handle it: the call may block or fail, and st_size can be wrong. */
    if (progress.cursor.remaining == 0 && call->kind != IO_CALL_WRITE)
        tracked_socket_detach_rings(tracked);

    bool finished = false;
    while (tracked != nullptr && app_ring_is_mapped(&tracked->ring) &&
           progress.cursor.remaining > 0) {
        finished = run_step(&progress, tracked) == STEP_FINISHED;
        tracked = finished ? nullptr : tracked_socket_lock(call->fd);
    }
    if (tracked != nullptr)
        call->handle = tracked_socket_begin_kernel_call(tracked);
    if (!finished) {
        if (signal_causes_eintr(progress.interruption, is_restartable(&progress)))
            progress.error = EINTR; /* the handler ran during the poll in which the rings closed */
        else if (progress.transferred > 0)
            finish_on_socket(&progress);
        else if (wait_remaining_timeout(&progress))
            return false;
        tracked_socket_end_kernel_call(call->handle, progress.transferred > 0);
    }
    set_result(call, &progress);
    return true;
}

bool io_call_try_rings(struct io_call *call)
{
    if (!tracked_socket_is_active(call->fd) || (call->flags & MSG_ERRQUEUE) != 0)
        return false;
    if (!has_supported_flags(call))
        tracked_socket_disable_rings(call->fd);
    pthread_testcancel();
    struct tracked_socket *tracked = tracked_socket_lock(call->fd);
    if (tracked == nullptr)
        return false;
    if (app_ring_is_mapped(&tracked->ring))
        return run_on_rings(call, tracked);
    call->handle = tracked_socket_begin_kernel_call(tracked);
    return false;
}

/* Returns the length of the TCP_CM_INQ message, which it truncates as the kernel does. */
static socklen_t write_inq_message(struct msghdr *message, int unread_bytes)
{
    size_t capacity = message->msg_control != nullptr ? message->msg_controllen : 0;
    if (capacity < CMSG_LEN(sizeof unread_bytes))
        message->msg_flags |= MSG_CTRUNC;
    if (capacity < CMSG_LEN(0))
        return 0;
    struct cmsghdr header = {.cmsg_len = (socklen_t)MIN(capacity, CMSG_LEN(sizeof unread_bytes)),
                             .cmsg_level = IPPROTO_TCP,
                             .cmsg_type = OPTION_TCP_INQ};
    memcpy(message->msg_control, &header, sizeof header);
    memcpy((char *)message->msg_control + CMSG_LEN(0), &unread_bytes,
           header.cmsg_len - CMSG_LEN(0));
    return (socklen_t)MIN(capacity, CMSG_SPACE(sizeof unread_bytes));
}

void io_call_complete_message(const struct io_call *call, struct msghdr *message)
{
    message->msg_namelen = message->msg_name != nullptr ? 0 : message->msg_namelen;
    message->msg_flags = call->flags & MSG_CMSG_CLOEXEC;
    message->msg_controllen =
        call->reports_unread_bytes ? write_inq_message(message, call->unread_bytes) : 0;
}
