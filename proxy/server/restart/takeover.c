#include "server/restart/takeover.h"

#include "base/cleanup.h"
#include "base/clock.h"
#include "server/restart/state_transfer.h"

#include <errno.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

constexpr int REPLY_TIMEOUT_MS = 10000;

/* Short, because captured connections are paused until the ack. */
constexpr int SERVING_ACK_TIMEOUT_MS = 1000;

/* Bounds the retries on a full backlog, since the socket may belong to an untrusted process. */
constexpr int BUSY_TIMEOUT_MS = 2000;
constexpr int SEARCH_INTERVAL_MS = 2;

/* A read of /proc/net/unix can skip a row while other sockets are created or closed. */
constexpr int SEARCHES_MIN = 3;

/* Sent in RESTART_TAKEOVER. One address in common identifies the proxy to replace. */
constexpr int ADDRESSES_MAX = 256;

/* The proxy to replace. Several can run one file if it uses environment variables. */
struct takeover_target {
    const char *path;
    const struct config *config; /* nullptr to accept any addresses */
    size_t mismatch_count;       /* in the latest search */
    struct restart_socket_name mismatch_name;
};

enum takeover_status {
    TAKEOVER_PENDING,
    TAKEOVER_ACCEPTED,
    TAKEOVER_NOT_FOUND,
    TAKEOVER_ADDRESS_MISMATCH, /* it runs the file, but shares no address with `config` */
    TAKEOVER_BUSY,
    TAKEOVER_FAILED
};

void takeover_close(struct takeover *takeover)
{
    if (takeover->ipc_fd >= 0)
        close(takeover->ipc_fd);
    takeover->ipc_fd = -1;
    saved_state_free(takeover->state);
    takeover->state = nullptr;
}

static bool inherit_socket(struct takeover *takeover, struct restart_message *message)
{
    char text[ADDRESS_TEXT_SIZE];
    struct endpoint endpoint;
    struct error ignored;
    uint8_t role = cursor_read_u8(&message->body);
    cursor_read_string(&message->body, text, sizeof text);
    if (message->body.failed || message->fd < 0)
        return false;
    if (role >= SOCKET_ROLE_COUNT || !endpoint_parse(text, &endpoint, &ignored))
        return true; /* from a later release; this release's configuration cannot refer to it */
    return socket_registry_inherit_socket(&takeover->workers->sockets, role, &endpoint,
                                          move_fd(&message->fd));
}

static bool inherit_control_socket(struct takeover *takeover, struct restart_message *message)
{
    uint16_t port = cursor_read_u16(&message->body);
    if (message->body.failed || message->fd < 0)
        return false;
    struct ring_control_socket control_socket = {.port = port, .fd = move_fd(&message->fd)};
    return ring_control_listeners_inherit(takeover->workers->ring_control, &control_socket);
}

/* The old process lists itself last, so its epoch determines this process's. */
static bool inherit_predecessor(struct takeover *takeover, struct cursor in)
{
    struct restart_socket_name name;
    uint32_t epoch = cursor_read_u32(&in);
    cursor_read_string(&in, name.text, sizeof name.text);
    if (in.failed)
        return false;
    takeover->workers->process->peer.epoch = (epoch + 1) & HELLO_EPOCH_MAX;
    return predecessor_set_add(takeover->predecessors, epoch, &name);
}

static bool inherit_capture(struct takeover *takeover, struct cursor in)
{
    struct ring_capture capture;
    restart_decode_ip_port(&in, &capture.source);
    restart_decode_ip_port(&in, &capture.destination);
    return !in.failed && ring_captures_import(takeover->workers->process->captures, &capture);
}

static void inherit_saved_state(struct takeover *takeover, struct cursor in)
{
    if (takeover->state == nullptr)
        takeover->state = saved_state_new();
    if (takeover->state != nullptr)
        saved_state_decode(takeover->state, in, clock_now_ms());
}

/* Skips unknown types, which come from later releases. */
static bool inherit_state(struct takeover *takeover, struct restart_message *message)
{
    switch (message->type) {
    case RESTART_SOCKET:
        return inherit_socket(takeover, message);
    case RESTART_CONTROL_SOCKET:
        return inherit_control_socket(takeover, message);
    case RESTART_PREDECESSOR:
        return inherit_predecessor(takeover, message->body);
    case RESTART_CAPTURE:
        return inherit_capture(takeover, message->body);
    case RESTART_STATE:
        inherit_saved_state(takeover, message->body);
        return true;
    default:
        return true;
    }
}

static enum takeover_status fail_takeover(const struct takeover *takeover, const char *cause,
                                          struct error *err)
{
    error_set(err, 0, "cannot replace process %d: %s", (int)takeover->pid, cause);
    return TAKEOVER_FAILED;
}

static enum takeover_status handle_message(struct takeover *takeover,
                                           struct restart_message *message,
                                           enum restart_message_type final_type, struct error *err)
{
    char cause[ERROR_TEXT_SIZE] = "";
    if (message->type == final_type)
        return TAKEOVER_ACCEPTED;
    if (message->type == RESTART_FILE_MISMATCH && final_type == RESTART_OFFER_END)
        return TAKEOVER_NOT_FOUND;
    if (message->type == RESTART_ADDRESS_MISMATCH && final_type == RESTART_OFFER_END)
        return TAKEOVER_ADDRESS_MISMATCH;
    if (message->type == RESTART_REFUSED) {
        cursor_read_string(&message->body, cause, sizeof cause);
        return fail_takeover(takeover, cause, err);
    }
    if (!inherit_state(takeover, message)) {
        error_set(err, 0,
                  "cannot replace process %d: cannot decode or store its message of type %u",
                  (int)takeover->pid, message->type);
        return TAKEOVER_FAILED;
    }
    return TAKEOVER_PENDING;
}

/* Sends one message, then handles replies until one has `final_type`. */
static enum takeover_status exchange_messages(struct takeover *takeover,
                                              enum restart_message_type type,
                                              const struct writer *body,
                                              enum restart_message_type final_type,
                                              struct error *err)
{
    int timeout_ms = final_type == RESTART_SERVING_ACK ? SERVING_ACK_TIMEOUT_MS : REPLY_TIMEOUT_MS;
    if (!restart_message_send(takeover->ipc_fd, type, body, -1))
        return fail_takeover(takeover, "it closed the connection", err);
    enum takeover_status status = TAKEOVER_PENDING;
    while (status == TAKEOVER_PENDING) {
        struct restart_message message;
        if (!restart_message_receive(takeover->ipc_fd, timeout_ms, &message))
            return fail_takeover(
                takeover, "it does not respond, or this process's limit on open files is too low",
                err);
        status = handle_message(takeover, &message, final_type, err);
        restart_message_deinit(&message);
    }
    return status;
}

static void encode_endpoint_hash(struct writer *out, const struct endpoint *endpoint)
{
    if (endpoint->kind != ENDPOINT_NONE && out->len < out->capacity)
        writer_put_u64(out, restart_hash_endpoint(endpoint));
}

static void encode_endpoint_hashes(struct writer *out, const struct config *config)
{
    encode_endpoint_hash(out, &config->proxy.listen);
    encode_endpoint_hash(out, &config->proxy.admin);
    for (size_t i = 0; i < config->route_count; i++)
        encode_endpoint_hash(out, &config->routes[i].listen);
}

/* Sends the device and inode, since the same path can be a different file in another container. */
static enum takeover_status
request_takeover(struct takeover *takeover, const struct takeover_target *target, struct error *err)
{
    struct stat file;
    if (stat(target->path, &file) != 0)
        return TAKEOVER_NOT_FOUND;
    uint8_t buffer[(2 + ADDRESSES_MAX) * sizeof(uint64_t)];
    struct writer body = writer_from_buffer(buffer, sizeof buffer);
    writer_put_u64(&body, file.st_dev);
    writer_put_u64(&body, file.st_ino);
    if (target->config != nullptr)
        encode_endpoint_hashes(&body, target->config);
    return exchange_messages(takeover, RESTART_TAKEOVER, &body, RESTART_OFFER_END, err);
}

static enum takeover_status try_candidate(struct takeover *takeover,
                                          const struct restart_socket_name *name,
                                          const struct takeover_target *target, struct error *err)
{
    struct ucred credentials;
    takeover->ipc_fd = restart_socket_connect(name);
    if (takeover->ipc_fd < 0)
        return errno == EAGAIN ? TAKEOVER_BUSY : TAKEOVER_NOT_FOUND;
    enum takeover_status status = TAKEOVER_NOT_FOUND;
    if (restart_socket_is_same_user(takeover->ipc_fd, &credentials)) {
        takeover->pid = credentials.pid;
        status = request_takeover(takeover, target, err);
    } else {
        error_set(&takeover->hint, 0,
                  "user %u seems to run this file, and only the same user may replace a proxy",
                  (unsigned)credentials.uid);
    }
    if (status != TAKEOVER_ACCEPTED)
        takeover_close(takeover);
    return status;
}

static enum takeover_status search_once(struct takeover *takeover, struct takeover_target *target,
                                        struct error *err)
{
    struct buffer found = {};
    enum takeover_status result =
        restart_socket_find_names(target->path, &found, err) ? TAKEOVER_NOT_FOUND : TAKEOVER_FAILED;
    const struct restart_socket_name *names = (const void *)found.data;
    size_t count = found.len / sizeof *names;
    target->mismatch_count = 0;
    for (size_t i = 0; i < count && result != TAKEOVER_ACCEPTED && result != TAKEOVER_FAILED; i++) {
        enum takeover_status status = try_candidate(takeover, &names[i], target, err);
        if (status == TAKEOVER_ADDRESS_MISMATCH) {
            target->mismatch_name = names[i];
            target->mismatch_count++;
        } else if (status != TAKEOVER_NOT_FOUND) {
            result = status;
        }
    }
    buffer_free(&found);
    return result;
}

static enum takeover_status search_with_retries(struct takeover *takeover,
                                                struct takeover_target *target, struct error *err)
{
    uint64_t deadline_ms = clock_now_ms() + BUSY_TIMEOUT_MS;
    for (unsigned search_count = 1;; search_count++) {
        enum takeover_status status = search_once(takeover, target, err);
        if (status == TAKEOVER_ACCEPTED || status == TAKEOVER_FAILED)
            return status;
        bool should_retry = status == TAKEOVER_BUSY && clock_now_ms() < deadline_ms;
        if (search_count >= SEARCHES_MIN && !should_retry)
            return TAKEOVER_NOT_FOUND;
        poll(nullptr, 0, SEARCH_INTERVAL_MS);
    }
}

bool takeover_begin(struct takeover *takeover, const char *path, const struct config *config,
                    struct error *err)
{
    error_set(&takeover->hint, 0,
              "no proxy that runs this file offers to hand over: stop the process that holds the "
              "address, and start again");
    struct takeover_target target = {.path = path, .config = config};
    enum takeover_status status = search_with_retries(takeover, &target, err);
    /* With variables, even a single mismatch can be an unrelated instance, if the target crashed.
     */
    if (status == TAKEOVER_NOT_FOUND && target.mismatch_count > (config->uses_variables ? 0 : 1))
        return error_set(
            err, 0,
            "of the proxies that run this file (%zu), none listens where this one would; give "
            "it the environment of the one to replace, or leave out --replace",
            target.mismatch_count);
    if (status == TAKEOVER_NOT_FOUND && target.mismatch_count == 1)
        status = try_candidate(takeover, &target.mismatch_name,
                               &(struct takeover_target){.path = path}, err);
    if (status != TAKEOVER_ACCEPTED)
        takeover->workers->sockets.hint = takeover->hint.text;
    else if (takeover->state != nullptr)
        state_restore_hosts(takeover->state);
    return status != TAKEOVER_FAILED;
}

bool takeover_confirm(struct takeover *takeover, uint64_t timeout_us, struct error *err)
{
    if (takeover->ipc_fd < 0)
        return true;
    if (takeover->state != nullptr)
        state_restore_routes(takeover->state, takeover->workers);
    uint8_t buffer[sizeof timeout_us];
    struct writer body = writer_from_buffer(buffer, sizeof buffer);
    writer_put_u64(&body, timeout_us);
    /* The old process could still accept a connection that this one captured now. */
    ring_control_listeners_pause_capture(takeover->workers->ring_control, true);
    return exchange_messages(takeover, RESTART_READY, &body, RESTART_PROCEED, err) ==
           TAKEOVER_ACCEPTED;
}

void takeover_finish(struct takeover *takeover)
{
    struct error ignored;
    takeover->workers->sockets.hint = nullptr;
    if (takeover->ipc_fd < 0)
        return;
    if (exchange_messages(takeover, RESTART_SERVING, nullptr, RESTART_SERVING_ACK, &ignored) ==
        TAKEOVER_ACCEPTED)
        log_info("took over from process %d", (int)takeover->pid);
    else
        log_warning("took over from process %d, which has not confirmed it", (int)takeover->pid);
    ring_control_listeners_pause_capture(takeover->workers->ring_control, false);
    socket_registry_close_unused(&takeover->workers->sockets);
    if (takeover->state != nullptr)
        state_restore_services(takeover->state, takeover->workers);
    takeover_close(takeover);
}
