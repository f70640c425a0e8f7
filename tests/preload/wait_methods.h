/* tests/preload/wait_methods.h: the calls that wait for readability, and threads to run them in. */
#pragma once
#include "socket_pair.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/epoll.h>

typedef long thread_fn(struct socket_pair *pair);

/* A thread that calls `run(pair)`. The struct must not be moved until the thread is joined. */
struct test_thread {
    pthread_t handle;
    thread_fn *run;
    struct socket_pair *pair;
    atomic_int tid;
    atomic_bool finished;
    long result;
    int error;
};

void thread_start(struct test_thread *thread, thread_fn *run, struct socket_pair *pair);

/* Returns when `thread` is blocked in the kernel or has finished. */
void thread_wait_until_blocked(const struct test_thread *thread);
void thread_start_blocked(struct test_thread *thread, thread_fn *run, struct socket_pair *pair);

/* Returns the result of `run`, and sets errno to the thread's final errno. */
long thread_join(struct test_thread *thread);

/* Sends SIGUSR1 until `thread` finishes, since one may arrive before the call. Then joins. */
long thread_interrupt(struct test_thread *thread);

/* One recv() with MSG_WAITALL. */
long read_ten_bytes(struct socket_pair *pair);
/* One writev() that exceeds all buffers. It repeats the first OVERSIZED_PERIOD pattern bytes. */
long write_oversized(struct socket_pair *pair);
constexpr size_t OVERSIZED_PERIOD = 500 * KIB;

/* Installs a SIGUSR1 handler, with sa_flags `flags`, that increments signal_count. */
void install_signal_counter(int flags);
extern atomic_int signal_count;

/* `wait` returns 1 when the local socket is readable, and consumes no data. */
struct wait_method {
    const char *name;
    thread_fn *wait;
};

/* The first method is wait_with_peek(), a blocking recv(). The others poll for readiness. */
constexpr int WAIT_METHOD_COUNT = 8;
extern const struct wait_method wait_methods[WAIT_METHOD_COUNT];
long wait_with_peek(struct socket_pair *pair);
long wait_with_poll(struct socket_pair *pair);

/* Runs `check` for each method, each time with a new attached pair. */
void for_each_wait_method(void (*check)(struct socket_pair *pair, thread_fn *wait));

/* Returns a new epoll set that contains `fd`. The epoll_data of every item is its descriptor. */
int create_epoll_set(int fd, uint32_t events);
int change_epoll_item(int set, int operation, int fd, uint32_t events);

/* Returns the events of the one ready item in `set`, or 0 after `timeout_ms`. */
long wait_epoll_events(int set, int timeout_ms);

/* Returns the `revents` of `fd`, or -1 if poll() fails. */
long poll_events(int fd, short events, int timeout_ms);
