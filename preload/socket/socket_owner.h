/* preload/socket/socket_owner.h: records which process uses a socket after fork(). Rings serve only
 * one process, so when a second one uses the socket, all of them fall back to the kernel. The
 * caller holds the tracked socket's lock unless noted otherwise. */
#pragma once
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

/* A shared mapping with one entry per descriptor, which the descendants of one fork() inherit. */
struct socket_owner_table;

/* Zeroed if the socket was created after the last fork(); this process then always owns it. */
struct socket_owner {
    _Atomic uint32_t *_Atomic word;
    struct socket_owner_table *table;
    /* The number of requests for rings: by all processes, and at this process's last request or
     * its parent's last before fork(). */
    _Atomic uint32_t *shared_attach_count;
    uint32_t attach_count;
};

/* Returns a table for descriptors below `fd_limit` with one reference, or nullptr on failure. */
struct socket_owner_table *socket_owner_table_new(int fd_limit);
void socket_owner_table_unref(struct socket_owner_table *table);
void socket_owner_init(struct socket_owner *owner, struct socket_owner_table *table, int fd,
                       bool has_rings);

static inline bool socket_owner_is_inherited(const struct socket_owner *owner)
{
    return owner->word != nullptr;
}

/* Call it before each use of the socket. Returns false if another process has used it. */
bool socket_owner_acquire(struct socket_owner *owner);

/* Call it before requesting rings and after unmapping them. Returns false if this process is not
 * the only owner. */
bool socket_owner_set_has_rings(struct socket_owner *owner, bool has_rings);

/* Disables rings for all processes. Returns true if another process may have rings, which the
 * caller must then evict. Under mappings_pin() it needs no lock. */
bool socket_owner_mark_shared(struct socket_owner *owner);

/* After socket_owner_mark_shared() returns true: returns whether the other process's rings are
 * those that this process inherited, if it inherited any. */
static inline bool socket_owner_has_current_rings(const struct socket_owner *owner)
{
    return *owner->shared_attach_count == owner->attach_count;
}

/* Call it when this process closes the socket or stops tracking it. */
void socket_owner_deinit(struct socket_owner *owner);
