#include "server/restart/predecessors.h"

#include "base/cleanup.h"
#include "base/clock.h"
#include "server/restart/restart_query.h"

#include <errno.h>
#include <event2/event.h>
#include <stdlib.h>
#include <unistd.h>

/* Beyond this, the connection is closed and the peer dials again. */
constexpr int FORWARDED_RESUMES_MAX = 1024;

/* A resume that is waiting for RESTART_RESUME_REPLY. */
struct forwarded_resume {
    struct list node;
    struct predecessor_set *set;
    struct handshake *handshake;
    struct event *reply_event;
};

static struct predecessor *predecessor_from_node(struct list *node)
{
    return container_of(node, struct predecessor, node);
}

/* Accepts nullptr. */
static void close_event(struct event *event)
{
    if (event == nullptr)
        return;
    int ipc_fd = event_get_fd(event);
    event_free(event);
    close(ipc_fd);
}

/* Takes ownership of `ipc_fd`. `timeout` may be nullptr. Returns nullptr when out of memory. */
static struct event *wait_for_readable(struct event_base *base, int ipc_fd,
                                       event_callback_fn on_ready, void *user,
                                       const struct timeval *timeout)
{
    struct event *event = event_new(base, ipc_fd, EV_READ, on_ready, user);
    if (event == nullptr) {
        close(ipc_fd);
        return nullptr;
    }
    if (event_add(event, timeout) == 0)
        return event;
    close_event(event);
    return nullptr;
}

static void free_predecessor(struct predecessor *predecessor)
{
    list_remove(&predecessor->node);
    close_event(predecessor->exit_event);
    free(predecessor);
}

static void free_resume(struct forwarded_resume *resume)
{
    list_remove(&resume->node);
    resume->set->resume_count--;
    close_event(resume->reply_event);
    handshake_free(resume->handshake);
    free(resume);
}

void predecessor_set_init(struct predecessor_set *set, struct worker_pool *workers)
{
    *set = (struct predecessor_set){.workers = workers};
    list_init(&set->running);
    list_init(&set->resumes);
}

void predecessor_set_deinit(struct predecessor_set *set)
{
    list_for_each_safe (node, &set->resumes)
        free_resume(container_of(node, struct forwarded_resume, node));
    list_for_each_safe (node, &set->running)
        free_predecessor(predecessor_from_node(node));
}

bool predecessor_set_add(struct predecessor_set *set, uint32_t epoch,
                         const struct restart_socket_name *name)
{
    struct predecessor *predecessor = malloc(sizeof *predecessor);
    if (predecessor == nullptr)
        return false;
    *predecessor = (struct predecessor){.set = set, .epoch = epoch, .name = *name};
    list_append(&set->running, &predecessor->node);
    return true;
}

/* Returns a connection, or -1 and sets *has_exited unless the failure is temporary. */
static int connect_to_predecessor(struct predecessor *predecessor, bool *has_exited)
{
    struct ucred credentials;
    AUTO_CLOSE int ipc_fd = restart_socket_connect(&predecessor->name);
    /* If another user has bound the name, the predecessor must have exited. */
    *has_exited =
        ipc_fd < 0 ? errno == ECONNREFUSED : !restart_socket_is_same_user(ipc_fd, &credentials);
    if (ipc_fd < 0 || *has_exited)
        return -1;
    predecessor->pid = credentials.pid;
    return move_fd(&ipc_fd);
}

static void on_predecessor_exit(evutil_socket_t, short, void *user)
{
    struct predecessor *predecessor = user;
    log_info("the replaced process %d has exited", (int)predecessor->pid);
    /* It may have held the names of control sockets that this process needs. */
    ring_control_listeners_retry(predecessor->set->workers->ring_control);
    free_predecessor(predecessor);
}

static void watch_predecessor(struct predecessor *predecessor, uint32_t successor_count)
{
    bool has_exited = false;
    AUTO_CLOSE int ipc_fd = connect_to_predecessor(predecessor, &has_exited);
    uint8_t buffer[sizeof successor_count];
    struct writer body = writer_from_buffer(buffer, sizeof buffer);
    writer_put_u32(&body, successor_count);
    if (has_exited)
        free_predecessor(predecessor);
    else if (ipc_fd >= 0 && restart_message_send(ipc_fd, RESTART_WATCH, &body, -1))
        predecessor->exit_event = wait_for_readable(predecessor->set->base, move_fd(&ipc_fd),
                                                    on_predecessor_exit, predecessor, nullptr);
}

void predecessor_set_watch(struct predecessor_set *set, struct event_base *base)
{
    uint32_t successor_count = 0;
    set->base = base;
    list_for_each (node, &set->running)
        successor_count++;
    list_for_each_safe (node, &set->running)
        watch_predecessor(predecessor_from_node(node), successor_count--);
}

void predecessor_set_list_streams(struct predecessor_set *set, struct stream_page *page)
{
    list_for_each (node, &set->running) {
        struct predecessor *predecessor = predecessor_from_node(node);
        bool has_exited = false;
        AUTO_CLOSE int ipc_fd = connect_to_predecessor(predecessor, &has_exited);
        if (!has_exited && (ipc_fd < 0 || !restart_query_streams(ipc_fd, predecessor->pid, page)))
            page->incomplete = true;
    }
}

void predecessor_set_fill_report(struct predecessor_set *set, struct snapshot *out)
{
    list_for_each (node, &set->running) {
        struct predecessor *predecessor = predecessor_from_node(node);
        bool has_exited = false;
        AUTO_CLOSE int ipc_fd = connect_to_predecessor(predecessor, &has_exited);
        if (has_exited)
            continue;
        if (ipc_fd >= 0 && !restart_query_stream_count(ipc_fd, &predecessor->stream_count))
            log_debug("process %d did not report its stream count", (int)predecessor->pid);
        out->replaced_processes++;
        out->replaced_streams += predecessor->stream_count;
    }
}

/* This process has the TLS session, so it sends the reply before it passes the socket. */
static void complete_resume(struct forwarded_resume *resume, int ipc_fd, struct cursor reply)
{
    struct hello hello;
    struct error ignored;
    if (!hello_decode(reply, &hello, &ignored))
        return;
    if (hello.status != HELLO_ACCEPTED) {
        handshake_send_refusal(resume->handshake, hello.status, hello.refusal);
        return;
    }
    if (!handshake_send_response(resume->handshake, &hello, &ignored))
        return;
    AUTO_CLOSE int peer_fd = handshake_detach_socket(resume->handshake);
    if (!restart_message_send(ipc_fd, RESTART_CONNECTION, nullptr, peer_fd))
        log_debug("a replaced process exited while one of its links was being resumed");
}

/* On any failure the connection is closed, and the peer dials again. */
static void on_resume_reply(evutil_socket_t ipc_fd, short, void *user)
{
    struct restart_message message;
    if (restart_message_receive(ipc_fd, 0, &message)) {
        if (message.type == RESTART_RESUME_REPLY)
            complete_resume(user, ipc_fd, message.body);
        restart_message_deinit(&message);
    }
    free_resume(user);
}

static bool send_resume(int ipc_fd, const struct handshake *handshake)
{
    uint8_t buffer[RESTART_MESSAGE_MAX - 1];
    struct writer body = writer_from_buffer(buffer, sizeof buffer);
    restart_encode_resume(handshake_get_result(handshake), &body);
    bool sent = restart_message_send(ipc_fd, RESTART_RESUME, &body, -1);
    explicit_bzero(buffer, body.len);
    return sent;
}

/* Takes ownership of `ipc_fd`. */
static void forward_resume(struct predecessor_set *set, int ipc_fd, struct handshake *handshake)
{
    bool sent = set->resume_count < FORWARDED_RESUMES_MAX && send_resume(ipc_fd, handshake);
    struct forwarded_resume *resume = sent ? malloc(sizeof *resume) : nullptr;
    if (resume == nullptr) {
        close(ipc_fd);
        return;
    }
    struct timeval timeout = timeval_from_ms(set->workers->process->peer.handshake_ms);
    *resume = (struct forwarded_resume){.set = set, .handshake = handshake_move(handshake)};
    resume->reply_event = wait_for_readable(set->base, ipc_fd, on_resume_reply, resume, &timeout);
    list_append(&set->resumes, &resume->node);
    set->resume_count++;
    if (resume->handshake == nullptr || resume->reply_event == nullptr)
        free_resume(resume);
}

static struct predecessor *find_owner(const struct predecessor_set *set, const struct hello *hello)
{
    list_for_each (node, &set->running)
        if (hello->generation > 0 &&
            predecessor_from_node(node)->epoch == hello->worker >> HELLO_WORKER_BITS)
            return predecessor_from_node(node);
    return nullptr;
}

void predecessor_set_accept_peer(struct predecessor_set *set, struct handshake *handshake)
{
    struct predecessor *owner = find_owner(set, &handshake_get_result(handshake)->hello);
    bool has_exited = true;
    int ipc_fd = owner != nullptr ? connect_to_predecessor(owner, &has_exited) : -1;
    if (ipc_fd >= 0)
        forward_resume(set, ipc_fd, handshake);
    else if (has_exited)
        worker_pool_accept_peer(set->workers, handshake);
}
