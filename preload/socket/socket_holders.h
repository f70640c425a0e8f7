/* preload/socket/socket_holders.h: tells whether another process may have a socket open, after the
 * socket was passed over a Unix socket or inherited through exec. The kernel has no such query, so
 * the holders keep records on the socket itself, as byte-range locks that every namespace sees:
 *
 * - Each holder has a process-associated lock, which ends when it closes the socket or exits.
 * - Before a transfer, the sender adds a token: an open file description lock that names the
 *   recipient. The recipient's library replaces it with a holder's lock.
 *
 * A recipient without the library leaves its token, and a sender without it adds none. Either way
 * the socket gets no rings. The functions acquire no lock of the library, and preserve errno. */
#pragma once
#include <stdatomic.h>
#include <stdint.h>
#include <sys/types.h>

/* Zeroed for a socket that this process created. */
struct socket_holders {
    atomic_bool has_records;
    atomic_bool is_unknown;       /* some holder may have no record */
    atomic_bool has_parent_token; /* a vfork() child added it in place of this process's lock */
    off_t fork_token;             /* for the child of the current fork(), or 0 */
};

enum recipient_kind {
    RECIPIENT_FORKED = 1, /* the child of a fork() by process `id` */
    RECIPIENT_SPAWNED,    /* a new program whose parent is process `id` */
    RECIPIENT_EXECUTED,   /* the next program of process `id` */
    RECIPIENT_UNIX_SOCKET /* the reader of the Unix socket with inode `id` */
};

struct socket_recipient {
    enum recipient_kind kind;
    uint32_t id; /* 0 if it is unknown */
};

/* Return the recipient of descriptors that are sent, or were received, on `unix_fd`. */
struct socket_recipient socket_recipient_for_send(int unix_fd);
struct socket_recipient socket_recipient_for_receive(int unix_fd);

/* Call it before `recipient` gets `fd`. `accepted` is passed on to it. On failure, the caller must
 * call socket_holders_mark_unknown(). */
[[nodiscard]] bool socket_holders_add_token(struct socket_holders *holders, int fd,
                                            struct socket_recipient recipient, bool accepted);

/* Call it when this process has got `fd` as `recipient`. Returns false if the socket has no such
 * token. Otherwise it sets *accepted, and the caller must set `has_records`. */
[[nodiscard]] bool socket_holders_redeem_token(int fd, struct socket_recipient recipient,
                                               bool *accepted);

/* Call it before a use of `fd` that may create a holder without a record. It is permanent. */
void socket_holders_mark_unknown(struct socket_holders *holders, int fd);

/* Returns whether no other process has `fd` open. */
bool socket_holders_is_exclusive(struct socket_holders *holders, int fd);

void socket_holders_prepare_close(struct socket_holders *holders, int fd);
void socket_holders_reset_after_fork(struct socket_holders *holders, int fd);
