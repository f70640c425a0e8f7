#include "server/restart/handover.h"

#include "base/cleanup.h"
#include "base/clock.h"
#include "net/listener.h"
#include "net/socket.h"
#include "server/restart/restart_query.h"
#include "server/restart/service_manager.h"
#include "server/restart/state_transfer.h"

#include <errno.h>
#include <event2/event.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

/* Applies to each message, so it also bounds the new process's startup. */
constexpr int MESSAGE_TIMEOUT_MS = 60000;

/* Bounds how long captured connections wait if the new process hangs before RESTART_SERVING. */
constexpr int CAPTURE_PAUSE_TIMEOUT_MS = 1000;

/* A process with a blocked worker must remain replaceable, if only without its state. */
constexpr int STATE_TIMEOUT_MS = 5000;

/* With more successors, this process closes its control sockets to free a name for the next. */
constexpr int MAX_SUCCESSORS_WITH_CONTROL_SOCKETS = RING_CONTROL_INSTANCES - 2;

enum restart_client_state {
    AWAITING_REQUEST,
    AWAITING_STATE, /* from this process's workers */
    AWAITING_READY,
    AWAITING_SERVING,
    AWAITING_CONNECTION,
    AWAITING_WORKER, /* `event` is not armed, so nothing can free the client */
    AWAITING_PROCESS_EXIT
};

/* A connection from another process of the same user. */
struct restart_client {
    struct list node;
    struct handover *handover;
    enum restart_client_state state;
    int ipc_fd;
    pid_t pid;
    struct event *event;
    uint64_t timeout_us;
    struct state_collection *collection; /* in AWAITING_STATE, or nullptr */
    /* For RESTART_RESUME. */
    struct handshake_result peer;
    struct worker_task resume_task;
    struct hello resume_reply;
};

struct handover {
    struct handover_params params;
    struct listener *takeover_listener;  /* nullptr once replaced */
    struct listener *successor_listener; /* nullptr until the first takeover request */
    struct restart_socket_name successor_socket_name;
    struct list clients;
    struct restart_client *candidate; /* the process that is taking over, or nullptr */
};

static void free_client(struct restart_client *client)
{
    list_remove(&client->node);
    state_collection_cancel(client->collection);
    if (client->event != nullptr)
        event_free(client->event);
    cleanup_close_fd(&client->ipc_fd);
    explicit_bzero(&client->peer.exporter_secret, sizeof client->peer.exporter_secret);
    free(client);
}

static void disconnect_client(struct restart_client *client)
{
    struct handover *handover = client->handover;
    if (handover->candidate == client) {
        handover->candidate = nullptr;
        ring_control_listeners_pause_capture(handover->params.workers->ring_control, false);
        log_warning("process %d has not taken over, so this one keeps serving", (int)client->pid);
    }
    free_client(client);
}

static uint64_t get_timeout_ms(enum restart_client_state state)
{
    if (state == AWAITING_STATE)
        return STATE_TIMEOUT_MS;
    return state == AWAITING_SERVING ? CAPTURE_PAUSE_TIMEOUT_MS : MESSAGE_TIMEOUT_MS;
}

static bool wait_for_message(struct restart_client *client)
{
    if (client->state == AWAITING_WORKER)
        return true;
    struct timeval timeout = timeval_from_ms(get_timeout_ms(client->state));
    return event_add(client->event, client->state == AWAITING_PROCESS_EXIT ? nullptr : &timeout) ==
           0;
}

/* Sends `number` in `width` bytes, then `text`. `fd` may be -1. */
static bool send_text(int ipc_fd, enum restart_message_type type, uint32_t number, size_t width,
                      const char *text, int fd)
{
    uint8_t buffer[sizeof number + ERROR_TEXT_SIZE];
    struct writer body = writer_from_buffer(buffer, sizeof buffer);
    if (width > 0)
        writer_put_uint(&body, number, width);
    writer_put_bytes(&body, text, strlen(text));
    return restart_message_send(ipc_fd, type, &body, fd);
}

static bool send_sockets(int ipc_fd, const struct socket_registry *sockets)
{
    list_for_each (node, &sockets->groups) {
        const struct socket_group *group = container_of(node, struct socket_group, node);
        struct address_text endpoint = endpoint_format(&group->endpoint);
        for (size_t i = 0; i < socket_group_count_distinct(group); i++)
            if (!send_text(ipc_fd, RESTART_SOCKET, group->role, 1, endpoint.text, group->fds[i]))
                return false;
    }
    return true;
}

/* These are passed, not reopened: during any gap the library would dial captured addresses
 * directly. */
static bool send_control_sockets(int ipc_fd, struct ring_control_listeners *listeners)
{
    struct buffer list = {};
    ring_control_listeners_export_capture(listeners, &list);
    const struct ring_control_socket *sockets = (const void *)list.data;
    bool sent = !list.failed;
    for (size_t i = 0; sent && i < list.len / sizeof *sockets; i++)
        sent = send_text(ipc_fd, RESTART_CONTROL_SOCKET, sockets[i].port, 2, "", sockets[i].fd);
    buffer_free(&list);
    return sent;
}

static bool send_predecessors(int ipc_fd, const struct handover *handover)
{
    list_for_each (node, &handover->params.predecessors->running) {
        const struct predecessor *predecessor = container_of(node, struct predecessor, node);
        if (!send_text(ipc_fd, RESTART_PREDECESSOR, predecessor->epoch, 4, predecessor->name.text,
                       -1))
            return false;
    }
    return send_text(ipc_fd, RESTART_PREDECESSOR, handover->params.workers->process->peer.epoch, 4,
                     handover->successor_socket_name.text, -1);
}

static bool send_offer(struct restart_client *client)
{
    const struct handover *handover = client->handover;
    int ipc_fd = client->ipc_fd;
    client->state = AWAITING_READY;
    client->collection = nullptr;
    return send_sockets(ipc_fd, &handover->params.workers->sockets) &&
           send_control_sockets(ipc_fd, handover->params.workers->ring_control) &&
           send_predecessors(ipc_fd, handover) &&
           restart_message_send(ipc_fd, RESTART_OFFER_END, nullptr, -1);
}

static bool send_state_body(void *user, const struct writer *body)
{
    const struct restart_client *client = user;
    return restart_message_send(client->ipc_fd, RESTART_STATE, body, -1);
}

static void on_state_collected(void *user, const struct saved_state *state)
{
    struct restart_client *client = user;
    if (!saved_state_encode(state, clock_now_ms(), send_state_body, client) ||
        !send_offer(client) || !wait_for_message(client))
        disconnect_client(client);
}

/* Sends the captured connections that await accept(), since either process may get them. */
static bool send_captures(int ipc_fd, struct ring_captures *captures)
{
    struct buffer list = {};
    ring_captures_export(captures, &list);
    const struct ring_capture *entries = (const void *)list.data;
    bool sent = !list.failed;
    for (size_t i = 0; sent && i < list.len / sizeof *entries; i++) {
        uint8_t buffer[2 * sizeof *entries];
        struct writer body = writer_from_buffer(buffer, sizeof buffer);
        restart_encode_ip_port(&body, &entries[i].source);
        restart_encode_ip_port(&body, &entries[i].destination);
        sent = restart_message_send(ipc_fd, RESTART_CAPTURE, &body, -1);
    }
    buffer_free(&list);
    return sent;
}

static struct listener *create_listener(struct handover *handover, const char *path,
                                        struct restart_socket_name *name, struct error *err);

static bool is_same_config_file(const struct handover *handover, struct cursor *in)
{
    struct stat file;
    uint64_t device = cursor_read_u64(in);
    uint64_t inode = cursor_read_u64(in);
    if (in->failed || stat(handover->params.path, &file) != 0)
        return false;
    return file.st_dev == device && file.st_ino == inode;
}

static bool has_any_endpoint(const struct socket_registry *sockets, struct cursor endpoint_hashes)
{
    list_for_each (node, &sockets->groups) {
        uint64_t local_hash =
            restart_hash_endpoint(&container_of(node, struct socket_group, node)->endpoint);
        for (struct cursor in = endpoint_hashes; in.remaining >= sizeof local_hash;)
            if (cursor_read_u64(&in) == local_hash)
                return true;
    }
    return false;
}

static bool prepare_handover(struct handover *handover, struct error *err)
{
    if (handover->takeover_listener == nullptr)
        return error_set(err, 0, "it has just been replaced; try again");
    if (handover->candidate != nullptr)
        return error_set(err, 0, "process %d is taking over already",
                         (int)handover->candidate->pid);
    if (!service_manager_allows_successor(err))
        return false;
    if (handover->successor_listener == nullptr)
        handover->successor_listener =
            create_listener(handover, nullptr, &handover->successor_socket_name, err);
    return handover->successor_listener != nullptr;
}

static bool handle_takeover_request(struct restart_client *client, struct cursor in)
{
    struct handover *handover = client->handover;
    struct error err;
    if (!is_same_config_file(handover, &in))
        return restart_message_send(client->ipc_fd, RESTART_FILE_MISMATCH, nullptr, -1);
    if (in.remaining > 0 && !has_any_endpoint(&handover->params.workers->sockets, in))
        return restart_message_send(client->ipc_fd, RESTART_ADDRESS_MISMATCH, nullptr, -1);
    if (!prepare_handover(handover, &err))
        return send_text(client->ipc_fd, RESTART_REFUSED, 0, 0, err.text, -1);
    handover->candidate = client;
    client->state = AWAITING_STATE;
    log_info("process %d is starting, to replace this one", (int)client->pid);
    client->collection =
        state_collection_start(handover->params.workers, on_state_collected, client);
    return client->collection != nullptr || send_offer(client);
}

static bool handle_ready(struct restart_client *client, struct cursor in)
{
    const struct worker_pool *workers = client->handover->params.workers;
    client->timeout_us = cursor_read_u64(&in);
    client->state = AWAITING_SERVING;
    ring_control_listeners_pause_capture(workers->ring_control, true);
    if (!send_captures(client->ipc_fd, workers->process->captures))
        return false;
    return restart_message_send(client->ipc_fd, RESTART_PROCEED, nullptr, -1);
}

static bool handle_serving(struct restart_client *client)
{
    struct handover *handover = client->handover;
    handover->candidate = nullptr;
    listener_free(handover->takeover_listener);
    handover->takeover_listener = nullptr;
    handover->params.on_replaced(handover->params.user, client->pid, client->timeout_us);
    client->state = AWAITING_PROCESS_EXIT;
    return restart_message_send(client->ipc_fd, RESTART_SERVING_ACK, nullptr, -1);
}

static bool handle_watch(struct restart_client *client, struct cursor in)
{
    struct worker_pool *workers = client->handover->params.workers;
    if (cursor_read_u32(&in) > MAX_SUCCESSORS_WITH_CONTROL_SOCKETS && workers->is_replaced)
        ring_control_listeners_close(workers->ring_control, RING_CONTROL_SELECT_ALL);
    client->state = AWAITING_PROCESS_EXIT;
    return true;
}

static bool evaluate_resume(struct worker_task *task, struct worker *worker)
{
    struct restart_client *client = container_of(task, struct restart_client, resume_task);
    peer_manager_evaluate_resume(worker->peer_manager, &client->peer, &client->resume_reply);
    return false;
}

static void send_resume_reply(struct worker_task *task)
{
    struct restart_client *client = container_of(task, struct restart_client, resume_task);
    uint8_t buffer[HELLO_SIZE_MAX];
    struct writer body = writer_from_buffer(buffer, sizeof buffer);
    body.len = hello_encode(&client->resume_reply, buffer);
    client->state = AWAITING_CONNECTION;
    if (!restart_message_send(client->ipc_fd, RESTART_RESUME_REPLY, &body, -1) ||
        !wait_for_message(client))
        disconnect_client(client);
}

static bool handle_resume(struct restart_client *client, struct cursor in)
{
    if (!restart_decode_resume(in, &client->peer))
        return false;
    client->state = AWAITING_WORKER;
    client->resume_task =
        (struct worker_task){.run_batch = evaluate_resume, .on_done = send_resume_reply};
    worker_pool_submit_link_task(client->handover->params.workers, &client->peer.hello,
                                 &client->resume_task);
    return true;
}

/* Takes ownership of `peer_fd`. */
static void handle_connection(struct restart_client *client, int peer_fd)
{
    client->peer.address = socket_get_remote_address(peer_fd);
    struct handshake *handshake = handshake_adopt(&client->peer, peer_fd);
    if (handshake != nullptr)
        worker_pool_accept_peer(client->handover->params.workers, handshake);
    handshake_free(handshake);
}

/* Returns false, as each handler does, if the connection must be closed. */
static bool handle_message(struct restart_client *client, struct restart_message *message)
{
    enum restart_client_state state = client->state;
    if (state == AWAITING_REQUEST && message->type == RESTART_TAKEOVER)
        return handle_takeover_request(client, message->body);
    if (state == AWAITING_REQUEST && message->type == RESTART_WATCH)
        return handle_watch(client, message->body);
    if (state == AWAITING_REQUEST && message->type == RESTART_RESUME)
        return handle_resume(client, message->body);
    if (state == AWAITING_REQUEST && message->type == RESTART_COUNT)
        return restart_respond_with_stream_count(client->ipc_fd, client->handover->params.workers);
    if (state == AWAITING_READY && message->type == RESTART_READY)
        return handle_ready(client, message->body);
    if (state == AWAITING_SERVING && message->type == RESTART_SERVING)
        return handle_serving(client);
    if (state == AWAITING_REQUEST && message->type == RESTART_LIST)
        restart_respond_with_streams(move_fd(&client->ipc_fd), message->body,
                                     client->handover->params.workers);
    if (state == AWAITING_CONNECTION && message->type == RESTART_CONNECTION && message->fd >= 0)
        handle_connection(client, move_fd(&message->fd));
    return false;
}

static bool handle_timeout(struct restart_client *client)
{
    if (client->state == AWAITING_STATE) {
        log_warning("a worker has not responded within %d ms, so process %d inherits no health, "
                    "ejections or DNS answers",
                    STATE_TIMEOUT_MS, (int)client->pid);
        state_collection_cancel(client->collection);
        return send_offer(client);
    }
    if (client->state != AWAITING_SERVING)
        return false;
    /* After RESTART_PROCEED the new process can accept at any time, so it stays the candidate. */
    ring_control_listeners_pause_capture(client->handover->params.workers->ring_control, false);
    return true;
}

static void on_client_event(evutil_socket_t ipc_fd, short events, void *user)
{
    struct restart_client *client = user;
    struct restart_message message;
    bool keep_open = false;
    if ((events & EV_READ) == 0) {
        keep_open = handle_timeout(client);
    } else if (restart_message_receive(ipc_fd, 0, &message)) {
        keep_open = handle_message(client, &message);
        restart_message_deinit(&message);
    }
    if (!keep_open || !wait_for_message(client))
        disconnect_client(client);
}

static void on_accept(void *user, int ipc_fd, const struct address *)
{
    struct handover *handover = user;
    struct ucred credentials;
    struct restart_client *client =
        restart_socket_is_same_user(ipc_fd, &credentials) ? malloc(sizeof *client) : nullptr;
    if (client == nullptr) {
        close(ipc_fd);
        return;
    }
    *client =
        (struct restart_client){.handover = handover, .ipc_fd = ipc_fd, .pid = credentials.pid};
    list_append(&handover->clients, &client->node);
    client->event = event_new(handover->params.base, ipc_fd, EV_READ, on_client_event, client);
    if (client->event == nullptr || !wait_for_message(client))
        free_client(client);
}

static struct listener *create_listener(struct handover *handover, const char *path,
                                        struct restart_socket_name *name, struct error *err)
{
    int fd = restart_socket_listen(path, name, err);
    if (fd < 0)
        return nullptr;
    error_set(err, ENOMEM, "cannot listen on a Unix socket");
    return listener_new(handover->params.base, fd, FD_CLASS_ADMIN, on_accept, handover);
}

struct handover *handover_new(const struct handover_params *params, struct error *err)
{
    struct handover *handover = malloc(sizeof *handover);
    if (handover == nullptr) {
        error_set(err, ENOMEM, "cannot listen on a Unix socket");
        return nullptr;
    }
    struct restart_socket_name name;
    *handover = (struct handover){.params = *params};
    list_init(&handover->clients);
    handover->takeover_listener = create_listener(handover, params->path, &name, err);
    if (handover->takeover_listener != nullptr)
        return handover;
    free(handover);
    return nullptr;
}

void handover_free(struct handover *handover)
{
    if (handover == nullptr)
        return;
    if (handover->candidate != nullptr && handover->candidate->state == AWAITING_SERVING)
        socket_registry_clear_keeping_files(&handover->params.workers->sockets);
    listener_free(handover->takeover_listener);
    listener_free(handover->successor_listener);
    list_for_each_safe (node, &handover->clients)
        free_client(container_of(node, struct restart_client, node));
    free(handover);
}

bool handover_is_in_progress(const struct handover *handover)
{
    return handover != nullptr && handover->candidate != nullptr;
}
