/* preload/socket/descriptor.h: applies descriptor lifecycle events to the tables of sockets, epoll
 * sets and internal descriptors. Safe in any thread, signal handler or vfork() child. All functions
 * except the two that close preserve errno. */
#pragma once

/* No socket or epoll set at or above the result is tracked. */
int descriptors_get_fd_limit(void);

/* Discards stale state for `fd`, which the kernel has just allocated or is -1. Returns `fd`. */
int descriptor_record_open(int fd);

/* Calls descriptor_record_open() for a new socket or epoll set. Returns whether to track it. */
bool descriptor_prepare_tracking(int fd);

/* Call it before the socket or epoll set `fd` is used in a way that cannot be intercepted. */
void descriptor_disable_rings(int fd);

/* Disables all rings, and stops tracking new descriptors. */
void descriptors_disable_tracking(void);

/* Call it before this thread gets a private descriptor table. If there are other threads, a number
 * no longer identifies one file, so all sockets stay in the kernel from then on. */
void descriptors_prepare_unshare(void);

/* The kernel reduces the `count` of select() to the size of its descriptor table, and programs that
 * pass RLIMIT_NOFILE with smaller sets depend on that. Returns `count`, reduced as if the table had
 * no internal descriptors. */
int descriptors_clamp_select_count(int count);

/* Implement close() and close_range(). They treat internal descriptors as not open. */
int descriptor_close(int fd);
int descriptor_close_range(unsigned first, unsigned last, int flags);

/* Call it before `fd` is duplicated onto `target`. */
void descriptor_prepare_dup2(int fd, int target);

/* Call it with the result `copy` of any call that duplicates `fd`. Returns `copy`. */
int descriptor_record_dup(int fd, int copy);
