/* The server does not know which worker has a request's connection, so it posts a task to all of
 * them at once, and replies as soon as one has found it. It never waits for a worker, so a slow
 * worker delays only the requests for its own connections. */
#include "ring/ring_control_server.h"

#include "base/cleanup.h"
#include "base/clock.h"
#include "base/random.h"
#include "event/syscall_timer.h"
#include "net/fd_passing.h"
#include "net/socket.h"
#include "ring/ring_quota.h"

#include <assert.h>
#include <event2/event.h>
#include <poll.h>
#include <stdlib.h>

/* The library sends its request immediately after connecting. */
constexpr int REQUEST_TIMEOUT_MS = 1000;

/* A worker with this many unfinished tasks gets only evictions, since a lost eviction would leave
 * rings open. Those are dropped only for a user that has USER_JOBS_MAX unfinished jobs. */
constexpr size_t WORKER_BACKLOG_MAX = 1024;
constexpr size_t USER_JOBS_MAX = 4096;

struct ring_control_server {
    struct ring_control_settings settings;
    struct loop *loop;
    /* Closing a socket that an application passed blocks for as long as its SO_LINGER timeout, and
     * a control connection may still hold such a socket. So this runs around every close(). */
    struct syscall_timer *syscall_timer;
    struct message_queue *finished_tasks;
    struct ring_quotas quotas;
    struct list pending, notifier_owners; /* connections before and after their reply */
    struct log_limit log_limit;
    size_t job_count;
    size_t held_connect_count; /* selects the next worker */
    size_t worker_backlogs[];  /* the number of unfinished tasks of each worker */
};

/* One connection to a control socket, which carries one request. If that request creates a
 * notifier, the connection stays open, and the notifier lives until it closes. */
struct ring_control_connection {
    struct list node;
    struct ring_control_server *server;
    int fd;
    int socket_fd; /* passed with the request, or -1; keeps its addresses from being reused */
    struct event *event;
    struct ring_quota *quota;
    size_t fd_count;              /* charged to `quota` */
    struct ring_control_job *job; /* while the request waits for a worker */

    struct ring_notifier *notifier; /* or nullptr; dereferenced only by `worker` */
    uint64_t notifier_id;
    const struct ring_worker *worker;
    struct message free_message;
};

/* One worker's part of a job. That worker owns it from post_task() until on_task_finished(). */
struct ring_worker_task {
    struct message message;
    struct ring_control_job *job;
    const struct ring_worker *worker;
    uint64_t notifier_id; /* of attachment.notifier when the task was posted, or 0 */
    struct ring_attachment attachment;
    struct ring_reply reply;
    int reply_fds[RING_FD_COUNT];
    bool has_reply;
};

/* A request that needs a worker. It is freed after its last task, which may be after the reply. */
struct ring_control_job {
    struct ring_control_server *server;
    enum ring_request_kind kind;
    enum ring_cause cause;
    struct ring_socket_info socket_info;
    atomic_bool cancelled; /* set when `conn` is cleared */

    /* Workers do not access these. */
    struct ring_quota *quota;
    bool ignores_backlog;
    struct ring_control_connection *conn; /* nullptr once it has its reply, or has closed */
    enum ring_status default_status;      /* the reply if no task has one */
    size_t unfinished_count;

    size_t task_count;
    struct ring_worker_task tasks[] COUNTED_BY(task_count);
};

/* These functions run on a worker. */

static void on_task_finished(struct message *message);

static void finish_task(struct ring_worker_task *task)
{
    message_init(&task->message, on_task_finished);
    message_queue_post(task->job->server->finished_tasks, &task->message);
}

static void execute_task(struct message *message)
{
    struct ring_worker_task *task = container_of(message, struct ring_worker_task, message);
    const struct ring_control_job *job = task->job;
    if (job->kind == RING_EVICT) {
        task->has_reply = ring_conn_set_detach(task->worker->conns, &job->socket_info, true);
        task->reply.status = RING_GRANTED;
    } else if (job->kind == RING_REPORT) {
        task->has_reply =
            ring_conn_set_record_cause(task->worker->conns, &job->socket_info, job->cause);
        task->reply.status = RING_GRANTED;
    } else if (job->kind == RING_ADD_WAITER) {
        task->reply_fds[0] =
            ring_notifier_add_waiter(task->attachment.notifier, &task->reply.waiter_index);
        task->reply.status = task->reply_fds[0] >= 0 ? RING_GRANTED : RING_RETRY_LATER;
        task->has_reply = true;
    } else if (!job->cancelled) {
        task->has_reply = ring_conn_set_attach(task->worker->conns, &task->attachment);
    }
    finish_task(task);
}

static bool has_created_notifier(const struct ring_worker_task *task)
{
    return task->notifier_id == 0 && task->attachment.notifier != nullptr;
}

/* Undoes an attach whose rings or notifier the application did not receive. */
static void roll_back_attach(struct message *message)
{
    struct ring_worker_task *task = container_of(message, struct ring_worker_task, message);
    if (task->reply.status == RING_GRANTED)
        ring_conn_set_detach(task->worker->conns, &task->job->socket_info, false);
    if (has_created_notifier(task))
        ring_notifier_free(task->attachment.notifier);
    task->has_reply = false;
    finish_task(task);
}

static void free_notifier_owner(struct message *message)
{
    struct ring_control_connection *owner =
        container_of(message, struct ring_control_connection, free_message);
    ring_notifier_free(owner->notifier);
    free(owner);
}

static bool do_nothing(void *)
{
    return true;
}

/* The remaining functions run on the server's thread. */

static bool acquire_fd_quota(struct ring_control_connection *conn, enum ring_quota_use use)
{
    bool acquired = ring_quota_acquire_fd(conn->quota, use);
    conn->fd_count += acquired;
    return acquired;
}

static void end_request(struct ring_control_connection *conn)
{
    if (conn->socket_fd >= 0)
        close(move_fd(&conn->socket_fd));
    if (conn->job != nullptr) {
        conn->job->conn = nullptr;
        conn->job->cancelled = true;
        conn->job = nullptr;
    }
}

static void close_connection(struct ring_control_connection *conn)
{
    end_request(conn);
    if (conn->event != nullptr)
        event_free(conn->event);
    close(conn->fd);
    ring_quota_unref(conn->quota, conn->fd_count);
    list_remove(&conn->node);
    if (conn->notifier == nullptr) {
        free(conn);
        return;
    }
    /* Messages are delivered in order, so the tasks that use the notifier run before this. */
    message_init(&conn->free_message, free_notifier_owner);
    loop_thread_post(conn->worker->thread, &conn->free_message);
}

static bool send_reply(struct ring_control_connection *conn, struct ring_reply reply,
                       const int *fds, size_t fd_count)
{
    /* Close our copy first: after the reply, the application may close its own and expect a FIN. */
    end_request(conn);
    reply.version = RING_VERSION;
    return fd_passing_send(conn->fd, &(struct iovec){&reply, sizeof reply}, 1, fds, fd_count) > 0;
}

static void reply_and_close(struct ring_control_connection *conn, struct ring_reply reply)
{
    send_reply(conn, reply, nullptr, 0);
    close_connection(conn);
}

static size_t *get_worker_backlog(struct ring_control_server *server,
                                  const struct ring_worker *worker)
{
    return &server->worker_backlogs[worker - server->settings.workers];
}

static void post_task(struct ring_worker_task *task, message_fn *run)
{
    assert(task->worker != nullptr);
    (*get_worker_backlog(task->job->server, task->worker))++;
    task->job->unfinished_count++;
    message_init(&task->message, run);
    loop_thread_post(task->worker->thread, &task->message);
}

static void free_job_if_finished(struct ring_control_job *job)
{
    if (job->unfinished_count > 0)
        return;
    job->server->job_count--;
    ring_quota_remove_job(job->quota);
    if (job->conn != nullptr)
        reply_and_close(job->conn, (struct ring_reply){.status = job->default_status});
    free(job);
}

static void release_waiter_quota(struct ring_control_server *server, uint64_t notifier_id)
{
    list_for_each (node, &server->notifier_owners) {
        struct ring_control_connection *owner =
            container_of(node, struct ring_control_connection, node);
        if (owner->notifier_id == notifier_id) {
            ring_quota_release_fd(owner->quota);
            owner->fd_count--;
        }
    }
}

/* Returns false if the reply could not be sent. Closes the task's descriptors in either case. */
static bool send_task_reply(struct ring_worker_task *task)
{
    size_t fd_count = 0;
    while (fd_count < RING_FD_COUNT && task->reply_fds[fd_count] >= 0)
        fd_count++;
    bool sent = task->job->conn != nullptr &&
                send_reply(task->job->conn, task->reply, task->reply_fds, fd_count);
    for (size_t i = 0; i < RING_FD_COUNT; i++)
        if (task->reply_fds[i] >= 0)
            close(task->reply_fds[i]);
    return sent;
}

static void handle_task_reply(struct ring_worker_task *task)
{
    struct ring_control_job *job = task->job;
    struct ring_control_connection *conn = job->conn;
    bool granted = task->reply.status == RING_GRANTED;
    bool has_new_notifier = has_created_notifier(task);
    if (has_new_notifier)
        random_fill_bytes(&task->reply.notifier_id, sizeof task->reply.notifier_id);
    bool delivered = send_task_reply(task) && granted;

    if (delivered && has_new_notifier) {
        conn->notifier = task->attachment.notifier;
        conn->notifier_id = task->reply.notifier_id;
        conn->worker = task->worker;
        list_remove(&conn->node);
        list_append(&job->server->notifier_owners, &conn->node);
        return;
    }
    job->conn = nullptr;
    if (conn != nullptr)
        close_connection(conn);
    if (job->kind == RING_ADD_WAITER && !granted)
        release_waiter_quota(job->server, task->notifier_id);
    else if (job->kind == RING_ATTACH && !delivered && (granted || has_new_notifier))
        post_task(task, roll_back_attach);
}

static void on_task_finished(struct message *message)
{
    struct ring_worker_task *task = container_of(message, struct ring_worker_task, message);
    struct ring_control_job *job = task->job;
    struct ring_control_server *server = job->server;
    (*get_worker_backlog(server, task->worker))--;
    job->unfinished_count--;
    bool will_reply = task->has_reply || (job->unfinished_count == 0 && job->conn != nullptr);
    if (will_reply)
        syscall_timer_start(server->syscall_timer);
    if (task->has_reply)
        handle_task_reply(task);
    free_job_if_finished(job);
    if (will_reply)
        syscall_timer_stop(server->syscall_timer);
}

/* Searches the notifiers that `request` lists and that belong to the user of `conn`. Returns
 * the owner of the one on `worker`, or of the first one if `worker` is nullptr. */
static struct ring_control_connection *
find_notifier_owner(const struct ring_control_connection *conn, const struct ring_request *request,
                    const struct ring_worker *worker)
{
    list_for_each (node, &conn->server->notifier_owners) {
        struct ring_control_connection *owner =
            container_of(node, struct ring_control_connection, node);
        if (owner->quota != conn->quota || (worker != nullptr && owner->worker != worker))
            continue;
        for (size_t i = 0; i < request->notifier_count; i++)
            if (request->notifier_ids[i] == owner->notifier_id)
                return owner;
    }
    return nullptr;
}

/* Returns nullptr on failure. Otherwise, post the tasks and call free_job_if_finished(). */
static struct ring_control_job *create_job(struct ring_control_connection *conn,
                                           enum ring_request_kind kind, size_t task_count)
{
    /* From here on, an event means that the application has closed the connection. */
    if (event_add(conn->event, nullptr) != 0)
        return nullptr;
    struct ring_control_job *job = calloc(1, sizeof *job + task_count * sizeof job->tasks[0]);
    if (job == nullptr)
        return nullptr;
    job->server = conn->server;
    job->kind = kind;
    job->quota = conn->quota;
    job->ignores_backlog = ring_quota_add_job(job->quota) <= USER_JOBS_MAX && kind == RING_EVICT;
    job->conn = conn;
    job->default_status = RING_NOT_FOUND;
    job->task_count = task_count;
    job->server->job_count++;
    conn->job = job;
    return job;
}

static struct ring_worker_task *init_task(struct ring_control_job *job, size_t task_index,
                                          const struct ring_worker *worker,
                                          const struct ring_control_connection *owner)
{
    struct ring_worker_task *task = &job->tasks[task_index];
    *task = (struct ring_worker_task){
        .job = job,
        .worker = worker,
        .notifier_id = owner != nullptr ? owner->notifier_id : 0,
        .attachment = {.socket_info = &job->socket_info,
                       .notifier = owner != nullptr ? owner->notifier : nullptr,
                       .reply = &task->reply,
                       .reply_fds = task->reply_fds},
        .reply_fds = {-1, -1, -1}};
    return task;
}

/* This and the next function return RING_GRANTED if they have started a job, which will send the
 * reply. Any other status is the reply. */
static enum ring_status start_socket_job(struct ring_control_connection *conn,
                                         const struct ring_request *request)
{
    struct ring_control_server *server = conn->server;
    bool is_attach = request->kind == RING_ATTACH;
    if (is_attach && request->ring_index >= RING_INDEX_COUNT)
        return RING_NOT_FOUND;
    uint64_t netns_cookie = ring_socket_get_netns_cookie(conn->fd);
    if (netns_cookie == 0)
        log_limited(&server->log_limit, "rings need Linux 5.14 or later (SO_NETNS_COOKIE)");
    struct ring_socket_info socket_info;
    if (!ring_socket_info_query(conn->socket_fd, netns_cookie, &socket_info))
        return RING_NOT_FOUND;

    struct ring_control_job *job = create_job(conn, request->kind, server->settings.worker_count);
    if (job == nullptr)
        return RING_RETRY_LATER;
    job->socket_info = socket_info;
    job->cause = ring_cause_from_value(request->cause);
    bool may_create_notifier = is_attach && acquire_fd_quota(conn, RING_QUOTA_FOR_NOTIFIER);
    for (size_t i = 0; i < job->task_count; i++) {
        const struct ring_worker *worker = &server->settings.workers[i];
        if (!job->ignores_backlog && *get_worker_backlog(server, worker) >= WORKER_BACKLOG_MAX) {
            job->default_status = RING_RETRY_LATER;
            continue;
        }
        struct ring_worker_task *task =
            init_task(job, i, worker, find_notifier_owner(conn, request, worker));
        task->attachment.ring_index = request->ring_index;
        task->attachment.may_create_notifier = may_create_notifier;
        task->attachment.accepts_compact = (request->flags & RING_ACCEPTS_COMPACT) != 0;
        task->reply.notifier_id = task->notifier_id;
        post_task(task, execute_task);
    }
    free_job_if_finished(job);
    return RING_GRANTED;
}

static enum ring_status start_add_waiter(struct ring_control_connection *conn,
                                         const struct ring_request *request)
{
    struct ring_control_connection *owner = find_notifier_owner(conn, request, nullptr);
    if (owner == nullptr)
        return RING_NOT_FOUND;
    if (*get_worker_backlog(conn->server, owner->worker) >= WORKER_BACKLOG_MAX ||
        !acquire_fd_quota(owner, RING_QUOTA_FOR_NOTIFIER))
        return RING_RETRY_LATER;
    struct ring_control_job *job = create_job(conn, RING_ADD_WAITER, 1);
    if (job == nullptr) {
        release_waiter_quota(conn->server, owner->notifier_id);
        return RING_RETRY_LATER;
    }
    post_task(init_task(job, 0, owner->worker, owner), execute_task);
    return RING_GRANTED;
}

static void connect_captured_socket(struct ring_control_connection *conn,
                                    const struct ring_request *request)
{
    struct ring_control_server *server = conn->server;
    const struct ring_control_settings *settings = &server->settings;
    struct ring_held_connect *held = nullptr;
    struct ring_reply reply =
        ring_captures_connect(settings->captures, request, conn->fd, conn->socket_fd, &held);
    reply_and_close(conn, reply);
    if (held != nullptr) {
        const struct ring_worker *worker =
            &settings->workers[server->held_connect_count++ % settings->worker_count];
        ring_held_connect_post(held, worker->thread, worker->on_held_connect, worker->user);
    }
}

/* A library that does not trust this process's uid closes the connection without a request. */
static void warn_if_capture_is_bypassed(const struct ring_control_connection *conn)
{
    static const char prefix[] = "\0sidelane/capture/";
    struct address name = socket_get_local_address(conn->fd);
    if (memcmp(name.local.sun_path, prefix, sizeof prefix - 1) == 0)
        log_limited(&conn->server->log_limit,
                    "an application does not trust uid %u, so its connections are not captured; "
                    "start it with SIDELANE_UID=%u",
                    (unsigned)geteuid(), (unsigned)geteuid());
}

/* Returns false if the message is malformed or has another RING_VERSION. */
static bool receive_request(struct ring_control_connection *conn, struct ring_request *request)
{
    int flags = 0;
    ssize_t received =
        fd_passing_receive(conn->fd, request, sizeof *request, &conn->socket_fd, 1, &flags);
    if (received == 0)
        warn_if_capture_is_bypassed(conn);
    if (received >= (ssize_t)sizeof request->version && request->version != RING_VERSION)
        log_limited(&conn->server->log_limit,
                    "an application's library is from another release (ring ABI version %u, "
                    "expected %u), so the application stays on its sockets",
                    request->version, RING_VERSION);
    return received == sizeof *request && (flags & MSG_TRUNC) == 0 &&
           request->version == RING_VERSION && request->notifier_count <= RING_NOTIFIERS_MAX;
}

static bool is_peer_closed(const struct ring_control_connection *conn)
{
    struct pollfd poll_fd = {.fd = conn->fd, .events = POLLRDHUP};
    return poll(&poll_fd, 1, 0) > 0;
}

/* Returns as start_socket_job(). */
static enum ring_status start_job(struct ring_control_connection *conn,
                                  const struct ring_request *request)
{
    if (request->kind != RING_EVICT && !ring_quota_admit_request(conn->quota, clock_now_ms()))
        return RING_RETRY_LATER;
    if (request->kind == RING_ATTACH || request->kind == RING_EVICT || request->kind == RING_REPORT)
        return start_socket_job(conn, request);
    return request->kind == RING_ADD_WAITER ? start_add_waiter(conn, request) : RING_NOT_FOUND;
}

/* The other requests take effect even if their sender has timed out. */
static bool needs_reply(const struct ring_request *request)
{
    return request->kind == RING_CONNECT ? (request->flags & RING_IS_CONNECTING) == 0
                                         : request->kind != RING_EVICT;
}

static void handle_request(struct ring_control_connection *conn)
{
    struct ring_request request = {};
    if (!receive_request(conn, &request) || (needs_reply(&request) && is_peer_closed(conn))) {
        reply_and_close(conn, (struct ring_reply){.status = RING_NOT_FOUND});
    } else if (request.kind == RING_CONNECT) {
        connect_captured_socket(conn, &request);
    } else {
        enum ring_status status = start_job(conn, &request);
        if (status != RING_GRANTED)
            reply_and_close(conn, (struct ring_reply){.status = status});
    }
}

static void on_connection_event(evutil_socket_t, short events, void *user)
{
    struct ring_control_connection *conn = user;
    struct ring_control_server *server = conn->server;
    syscall_timer_start(server->syscall_timer);
    if ((events & EV_READ) != 0 && conn->job == nullptr && conn->notifier == nullptr)
        handle_request(conn);
    else
        close_connection(conn);
    syscall_timer_stop(server->syscall_timer);
}

static bool admit_connection(struct ring_control_connection *conn)
{
    struct ring_control_server *server = conn->server;
    struct ucred credentials = {};
    socklen_t len = sizeof credentials;
    if (getsockopt(conn->fd, SOL_SOCKET, SO_PEERCRED, &credentials, &len) != 0)
        return false;
    conn->quota = ring_quota_ref(&server->quotas, credentials.uid);
    if (conn->quota == nullptr || !acquire_fd_quota(conn, RING_QUOTA_FOR_REQUEST)) {
        log_limited(&server->log_limit,
                    "uid %u has too many descriptors for rings; raise the limit on open files",
                    (unsigned)credentials.uid);
        return false;
    }
    struct timeval timeout = timeval_from_ms(REQUEST_TIMEOUT_MS);
    conn->event = event_new(server->loop->base, conn->fd, EV_READ, on_connection_event, conn);
    return conn->event != nullptr && event_add(conn->event, &timeout) == 0;
}

struct syscall_timer *ring_control_server_get_timer(struct ring_control_server *server)
{
    return server->syscall_timer;
}

bool ring_control_server_has_requests(const struct ring_control_server *server)
{
    return !list_is_empty(&server->pending);
}

void ring_control_server_add_connection(struct ring_control_server *server, int fd)
{
    struct ring_control_connection *conn = malloc(sizeof *conn);
    if (conn != nullptr) {
        *conn = (struct ring_control_connection){.server = server, .fd = fd, .socket_fd = -1};
        list_append(&server->pending, &conn->node);
        if (admit_connection(conn))
            return;
    }
    syscall_timer_start(server->syscall_timer);
    if (conn != nullptr)
        close_connection(conn);
    else
        close(fd);
    syscall_timer_stop(server->syscall_timer);
}

struct ring_control_server *ring_control_server_new(struct loop *loop,
                                                    const struct ring_control_settings *settings,
                                                    struct error *err)
{
    struct ring_control_server *server =
        calloc(1, sizeof *server + settings->worker_count * sizeof server->worker_backlogs[0]);
    if (server != nullptr) {
        server->settings = *settings;
        server->loop = loop;
        list_init(&server->pending);
        list_init(&server->notifier_owners);
        ring_quotas_init(&server->quotas);
        server->syscall_timer = syscall_timer_new();
        if (server->syscall_timer != nullptr)
            server->finished_tasks = message_queue_new(loop->base);
        if (server->finished_tasks != nullptr)
            return server;
        syscall_timer_free(server->syscall_timer);
    }
    error_set(err, errno, "cannot start the ring control server");
    free(server);
    return nullptr;
}

void ring_control_server_free(struct ring_control_server *server)
{
    if (server == nullptr)
        return;
    list_splice(&server->pending, &server->notifier_owners);
    syscall_timer_start(server->syscall_timer);
    list_for_each_safe (node, &server->pending)
        close_connection(container_of(node, struct ring_control_connection, node));
    syscall_timer_stop(server->syscall_timer);
    /* Once a call has returned, that worker has handled every earlier message. */
    do {
        message_queue_dispatch(server->finished_tasks);
        for (size_t i = 0; i < server->settings.worker_count; i++)
            loop_thread_call(server->settings.workers[i].thread, do_nothing, nullptr);
    } while (server->job_count > 0);
    message_queue_free(server->finished_tasks);
    syscall_timer_free(server->syscall_timer);
    free(server);
}
