/* base/cleanup.h: releases a mutex or a file descriptor when its variable goes out of scope. */
#pragma once
#include <errno.h>
#include <pthread.h>
#include <unistd.h>

/* Locks `mutex`, a pointer, until the end of the enclosing block. Use it once per function. */
#define LOCK_GUARD(mutex)                                                                          \
    [[gnu::cleanup(cleanup_unlock_mutex), maybe_unused]] pthread_mutex_t *const lock_guard =       \
        cleanup_lock_mutex(mutex)

/* As in `AUTO_CLOSE int fd = open(...)`. Ignores a negative value and preserves errno. */
#define AUTO_CLOSE [[gnu::cleanup(cleanup_close_fd)]]

/* Transfers ownership: returns *fd and sets it to -1. */
static inline int move_fd(int *fd)
{
    int moved = *fd;
    *fd = -1;
    return moved;
}

static inline void cleanup_close_fd(const int *fd)
{
    if (*fd < 0)
        return;
    int saved_errno = errno;
    close(*fd);
    errno = saved_errno;
}

static inline pthread_mutex_t *cleanup_lock_mutex(pthread_mutex_t *mutex)
{
    pthread_mutex_lock(mutex);
    return mutex;
}

static inline void cleanup_unlock_mutex(pthread_mutex_t *const *mutex)
{
    pthread_mutex_unlock(*mutex);
}
