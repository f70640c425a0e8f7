#include "wait_methods.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/select.h>
#include <sys/uio.h>

atomic_int signal_count;

static void *run_thread(void *argument)
{
    struct test_thread *thread = argument;
    thread->tid = gettid();
    errno = ERRNO_UNTOUCHED;
    thread->result = thread->run(thread->pair);
    thread->error = errno;
    thread->finished = true;
    return nullptr;
}

void thread_start(struct test_thread *thread, thread_fn *run, struct socket_pair *pair)
{
    *thread = (struct test_thread){.run = run, .pair = pair};
    REQUIRE(pthread_create(&thread->handle, nullptr, run_thread, thread) == 0);
}

static bool is_blocked(const struct test_thread *thread)
{
    char path[64];
    char line[256] = "";
    snprintf(path, sizeof path, "/proc/self/task/%d/stat", thread->tid);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return false;
    bool blocked = read(file, line, sizeof line - 1) > 0 && strstr(line, ") S ") != nullptr;
    close(file);
    return blocked;
}

/* Needs three consecutive samples, because a control request also blocks briefly. */
void thread_wait_until_blocked(const struct test_thread *thread)
{
    for (int consecutive = 0; consecutive < 3 && !thread->finished; sleep_us(500))
        consecutive = is_blocked(thread) ? consecutive + 1 : 0;
}

void thread_start_blocked(struct test_thread *thread, thread_fn *run, struct socket_pair *pair)
{
    thread_start(thread, run, pair);
    thread_wait_until_blocked(thread);
}

long thread_join(struct test_thread *thread)
{
    REQUIRE(pthread_join(thread->handle, nullptr) == 0);
    errno = thread->error;
    return thread->result;
}

long thread_interrupt(struct test_thread *thread)
{
    for (; !thread->finished; sleep_us(2000))
        pthread_kill(thread->handle, SIGUSR1);
    return thread_join(thread);
}

long read_ten_bytes(struct socket_pair *pair)
{
    char received[10];
    return recv(pair->local, received, sizeof received, MSG_WAITALL);
}

long write_oversized(struct socket_pair *pair)
{
    static char period[OVERSIZED_PERIOD];
    struct iovec vectors[1000];
    pattern_fill(period, 0, sizeof period);
    for (size_t i = 0; i < COUNT_OF(vectors); i++)
        vectors[i] = (struct iovec){period, sizeof period};
    return writev(pair->local, vectors, COUNT_OF(vectors));
}

static void on_signal(int)
{
    signal_count++;
}

void install_signal_counter(int flags)
{
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = flags};
    REQUIRE(sigaction(SIGUSR1, &action, nullptr) == 0);
}

int change_epoll_item(int set, int operation, int fd, uint32_t events)
{
    return epoll_ctl(set, operation, fd, &(struct epoll_event){.events = events, .data.fd = fd});
}

int create_epoll_set(int fd, uint32_t events)
{
    int set = epoll_create1(EPOLL_CLOEXEC);
    REQUIRE(change_epoll_item(set, EPOLL_CTL_ADD, fd, events) == 0);
    return set;
}

long wait_epoll_events(int set, int timeout_ms)
{
    struct epoll_event events[8];
    int count = epoll_wait(set, events, COUNT_OF(events), timeout_ms);
    REQUIRE(count <= 1);
    return count == 1 ? (long)events[0].events : count;
}

long poll_events(int fd, short events, int timeout_ms)
{
    struct pollfd entry = {.fd = fd, .events = events};
    return poll(&entry, 1, timeout_ms) < 0 ? -1 : entry.revents;
}

long wait_with_peek(struct socket_pair *pair)
{
    char byte = 0;
    return recv(pair->local, &byte, 1, MSG_PEEK);
}

long wait_with_poll(struct socket_pair *pair)
{
    return poll(&(struct pollfd){.fd = pair->local, .events = POLLIN}, 1, -1);
}

static long wait_with_ppoll(struct socket_pair *pair)
{
    struct pollfd entry = {.fd = pair->local, .events = POLLIN};
    return ppoll(&entry, 1, &(struct timespec){.tv_sec = 600}, nullptr);
}

static fd_set make_fd_set(int fd)
{
    fd_set set;
    FD_ZERO(&set);
    FD_SET(fd, &set);
    return set;
}

static long wait_with_select(struct socket_pair *pair)
{
    fd_set reads = make_fd_set(pair->local);
    return select(pair->local + 1, &reads, nullptr, nullptr, nullptr);
}

static long wait_with_pselect(struct socket_pair *pair)
{
    fd_set reads = make_fd_set(pair->local);
    return pselect(pair->local + 1, &reads, nullptr, nullptr, &(struct timespec){.tv_sec = 600},
                   nullptr);
}

static long wait_with_epoll(int fd, uint32_t mode)
{
    struct epoll_event event;
    int set = create_epoll_set(fd, EPOLLIN | mode);
    int count = epoll_wait(set, &event, 1, -1);
    REQUIRE(count != 1 || event.data.fd == fd);
    close(set);
    return count;
}

static long wait_level_triggered(struct socket_pair *pair)
{
    return wait_with_epoll(pair->local, 0);
}

static long wait_edge_triggered(struct socket_pair *pair)
{
    return wait_with_epoll(pair->local, EPOLLET);
}

static long wait_one_shot(struct socket_pair *pair)
{
    return wait_with_epoll(pair->local, EPOLLONESHOT);
}

const struct wait_method wait_methods[WAIT_METHOD_COUNT] = {
    {.name = "recv", .wait = wait_with_peek},
    {.name = "poll", .wait = wait_with_poll},
    {.name = "ppoll", .wait = wait_with_ppoll},
    {.name = "select", .wait = wait_with_select},
    {.name = "pselect", .wait = wait_with_pselect},
    {.name = "epoll, level", .wait = wait_level_triggered},
    {.name = "epoll, edge", .wait = wait_edge_triggered},
    {.name = "epoll, one-shot", .wait = wait_one_shot},
};

void for_each_wait_method(void (*check)(struct socket_pair *pair, thread_fn *wait))
{
    for (size_t i = 0; i < WAIT_METHOD_COUNT; i++) {
        log_line("with %s:", wait_methods[i].name);
        struct socket_pair pair = open_attached_pair();
        check(&pair, wait_methods[i].wait);
    }
}
