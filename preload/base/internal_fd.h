/* preload/base/internal_fd.h: file descriptors that the library opens for itself. They are hidden
 * from the application: they have the highest numbers, close() on them fails, and dup2() onto one
 * relocates it. Thread-safe. */
#pragma once
#include <stdatomic.h>

/* A zeroed struct holds no descriptor. A table points to the struct, so it must not be moved. */
struct internal_fd {
    atomic_int fd_plus_one;
};

/* Returns -1 if `internal` holds no descriptor. */
static inline int internal_fd_get(const struct internal_fd *internal)
{
    return internal->fd_plus_one - 1;
}

/* Moves `fd` to a high number and stores it in `internal`. Closes `fd` even on failure, and fails
 * if it is -1. Requires a call guard. */
bool internal_fd_adopt(struct internal_fd *internal, int fd);

/* Like internal_fd_adopt(), but leaves `fd` open. */
bool internal_fd_duplicate(struct internal_fd *internal, int fd);

/* Idempotent. Requires a call guard. */
void internal_fd_close(struct internal_fd *internal);

/* Returns the lowest internal descriptor in [first, last], or -1. */
int internal_fd_find_in_range(unsigned first, unsigned last);

/* Returns whether a request to the proxy may use a few of the lowest free numbers, without causing
 * EMFILE in another thread. Requires a call guard. */
bool internal_fds_allow_request(void);

/* Also checks that a new internal descriptor would be far from the application's. Requires a call
 * guard. */
bool internal_fds_have_capacity(void);

/* Returns whether the application, which was just given `fd`, is about to need the number of an
 * internal descriptor. Makes no system call unless `fd` is close to one. Preserves errno. */
bool internal_fds_are_near(int fd);

/* While any thread reclaims, no new internal descriptor should be opened. Calls may nest. */
void internal_fds_set_reclaiming(bool is_reclaiming);

/* Returns a counter that changes whenever an internal descriptor is closed. */
unsigned internal_fds_get_close_count(void);

/* Returns whether the kernel's descriptor table may be larger than `fd_count` for their sake. */
bool internal_fds_exceed(int fd_count);

void internal_fds_reset_after_fork(void);

/* If `fd` is internal, moves it so that the application can use that number. Preserves errno. */
void internal_fd_relocate(int fd);

/* Call it when the kernel returns `fd` as a new descriptor. If `fd` was internal, an unintercepted
 * call has closed it, and its struct is cleared. */
void internal_fd_invalidate(int fd);
