/* server/restart/restart_ipc.h: the sockets and messages of a hot restart. Main thread only.
 * docs/protocol.md specifies the messages.
 *
 * A restart socket is an abstract Unix socket. Any user can bind any abstract name, so each name
 * has a random suffix and is discovered in /proc/net/unix, and both sides check SO_PEERCRED. */
#pragma once
#include "base/buffer.h"
#include "base/cursor.h"
#include "peer/handshake/handshake.h"

constexpr int RESTART_SOCKET_NAME_SIZE = 80;
constexpr size_t RESTART_MESSAGE_MAX = KIB(8);

struct restart_socket_name {
    char text[RESTART_SOCKET_NAME_SIZE];
};

/* Wire values, exchanged between releases. */
enum restart_message_type : uint8_t {
    RESTART_TAKEOVER = 1,
    RESTART_FILE_MISMATCH,
    RESTART_REFUSED,
    RESTART_SOCKET,
    RESTART_CONTROL_SOCKET,
    RESTART_PREDECESSOR,
    RESTART_OFFER_END,
    RESTART_READY,
    RESTART_CAPTURE,
    RESTART_PROCEED,
    RESTART_SERVING,
    RESTART_SERVING_ACK,
    RESTART_WATCH,
    RESTART_RESUME,
    RESTART_RESUME_REPLY,
    RESTART_CONNECTION,
    RESTART_LIST,
    RESTART_STREAM,
    RESTART_LIST_END,
    RESTART_COUNT,
    RESTART_COUNT_REPLY,
    RESTART_ADDRESS_MISMATCH,
    RESTART_STATE
};

/* A received message. It must not move, since `body` points into `bytes`. */
struct restart_message {
    enum restart_message_type type; /* can be a value that this release does not know */
    struct cursor body;
    int fd; /* or -1; take ownership with move_fd() */
    uint8_t bytes[RESTART_MESSAGE_MAX];
};

/* Returns a listening socket and sets `name`, or returns -1. restart_socket_find_names() finds it
 * by the configuration file `path`; if `path` is nullptr, it is reachable only by `name`. */
int restart_socket_listen(const char *path, struct restart_socket_name *name, struct error *err);

/* Appends a struct restart_socket_name for each socket, of any user, whose name matches `path`. */
[[nodiscard]] bool restart_socket_find_names(const char *path, struct buffer *names,
                                             struct error *err);

/* Returns a connected socket, or -1 with errno set: EAGAIN if the backlog is full. */
int restart_socket_connect(const struct restart_socket_name *name);

/* Sets `credentials` to the remote process's, and returns whether it has this process's euid. */
bool restart_socket_is_same_user(int ipc_fd, struct ucred *credentials);

/* `body` may be nullptr. Passes a duplicate of `fd` unless that is -1. Blocks for up to a second
 * if the socket buffer is full. */
[[nodiscard]] bool restart_message_send(int ipc_fd, enum restart_message_type type,
                                        const struct writer *body, int fd);

/* Returns false on EOF, an error or a timeout. After success, call restart_message_deinit(). */
[[nodiscard]] bool restart_message_receive(int ipc_fd, int timeout_ms, struct restart_message *out);
void restart_message_deinit(struct restart_message *message);

/* Returns the value that represents `endpoint` in RESTART_TAKEOVER. */
uint64_t restart_hash_endpoint(const struct endpoint *endpoint);

/* RESTART_CAPTURE has two of these. */
void restart_encode_ip_port(struct writer *out, const struct ip_port *address);
void restart_decode_ip_port(struct cursor *in, struct ip_port *out);

/* The body of RESTART_RESUME, which contains key material. It omits peer->address, which the
 * receiver reads from the socket. */
void restart_encode_resume(const struct handshake_result *peer, struct writer *out);
[[nodiscard]] bool restart_decode_resume(struct cursor in, struct handshake_result *out);
