/* net/fd_limit.h: reserves the last file descriptors for essential work. Any thread.
 *
 * The kernel allocates the lowest free number, so a high one implies that all below it are in use.
 * Each class may therefore keep only numbers below its ceiling, and no counter is needed.
 * Descriptors with no class, as for dialing a peer, a DNS lookup or a reload, have no ceiling. */
#pragma once
#include "base/util.h"

enum fd_class {
    FD_CLASS_STREAM, /* clients, backends and rings: below 7/8 of RLIMIT_NOFILE */
    FD_CLASS_PEER,   /* accepted on the peer port: below 15/16 */
    FD_CLASS_ADMIN,  /* accepted on the admin port: below 31/32 */
    FD_CLASS_COUNT
};

/* Reads RLIMIT_NOFILE, which another process may change. Until then the limit is INT_MAX. */
void fd_limit_refresh(void);
size_t fd_limit_get(void);

/* Grows the kernel's descriptor table to `count` entries, up to the limit. Call it before starting
 * threads: afterwards each doubling blocks for an RCU grace period, often over 10 ms. */
void fd_limit_expand_table(size_t count);

bool fd_limit_allows(int fd, enum fd_class fd_class);

/* Returns `fd`, which may be -1, if it is allowed. Otherwise closes it and returns -1 with EMFILE.
 */
int fd_limit_enforce(int fd, enum fd_class fd_class);

/* Duplicates `fd`. Returns -1 if no number that `fd_class` allows is free. */
int fd_limit_dup(int fd, enum fd_class fd_class);
