#include "waiter.h"

#include <signal.h>
#include <sys/epoll.h>
#include <sys/select.h>

/* Returns `storage`, or nullptr if `timeout_ms` is negative. */
static struct timespec *convert_timeout(int timeout_ms, struct timespec *storage)
{
    *storage = (struct timespec){timeout_ms / 1000, timeout_ms % 1000 * 1000000L};
    return timeout_ms < 0 ? nullptr : storage;
}

static sigset_t *get_signal_mask(sigset_t *storage)
{
    REQUIRE(pthread_sigmask(SIG_BLOCK, nullptr, storage) == 0);
    return storage;
}

static int call_poll(const struct waiter *waiter, int timeout_ms)
{
    struct pollfd entries[ENDPOINT_COUNT];
    for (size_t i = 0; i < waiter->fd_count; i++)
        entries[i] = (struct pollfd){.fd = waiter->fds[i], .events = waiter->event};
    int count =
        waiter->call->has_mask_argument
            ? ppoll(entries, waiter->fd_count, convert_timeout(timeout_ms, &(struct timespec){}),
                    get_signal_mask(&(sigset_t){}))
            : poll(entries, waiter->fd_count, timeout_ms);
    if (count < 0)
        return -1;
    int ready = 0;
    for (size_t i = 0; i < waiter->fd_count; i++) {
        REQUIRE(entries[i].revents == 0 || (entries[i].revents & ~POLLHUP) == waiter->event);
        ready |= (entries[i].revents != 0) << i;
    }
    REQUIRE(count == __builtin_popcount((unsigned)ready));
    return ready;
}

static int call_select(const struct waiter *waiter, int timeout_ms)
{
    fd_set set;
    int fd_limit = 0;
    FD_ZERO(&set);
    for (size_t i = 0; i < waiter->fd_count; i++) {
        FD_SET(waiter->fds[i], &set);
        fd_limit = max(fd_limit, waiter->fds[i] + 1);
    }
    fd_set *reads = waiter->event == POLLIN ? &set : nullptr;
    fd_set *writes = waiter->event == POLLOUT ? &set : nullptr;
    struct timeval time = {timeout_ms / 1000, timeout_ms % 1000 * 1000L};
    int count = waiter->call->has_mask_argument
                    ? pselect(fd_limit, reads, writes, nullptr,
                              convert_timeout(timeout_ms, &(struct timespec){}),
                              get_signal_mask(&(sigset_t){}))
                    : select(fd_limit, reads, writes, nullptr, timeout_ms < 0 ? nullptr : &time);
    if (count < 0)
        return -1;
    int ready = 0;
    for (size_t i = 0; i < waiter->fd_count; i++)
        ready |= (FD_ISSET(waiter->fds[i], &set) != 0) << i;
    REQUIRE(count == __builtin_popcount((unsigned)ready));
    return ready;
}

static void change_epoll_items(const struct waiter *waiter, int operation)
{
    for (size_t i = 0; i < waiter->fd_count; i++) {
        struct epoll_event item = {.events = (uint32_t)waiter->event | waiter->call->epoll_mode,
                                   .data.u64 = i};
        REQUIRE(epoll_ctl(waiter->epoll_set, operation, waiter->fds[i], &item) == 0);
    }
}

static int call_epoll(const struct waiter *waiter, int timeout_ms)
{
    struct epoll_event events[ENDPOINT_COUNT];
    if (waiter->call->epoll_mode == EPOLLONESHOT)
        change_epoll_items(waiter, EPOLL_CTL_MOD);
    int count = waiter->call->has_mask_argument
                    ? epoll_pwait(waiter->epoll_set, events, COUNT_OF(events), timeout_ms,
                                  get_signal_mask(&(sigset_t){}))
                    : epoll_wait(waiter->epoll_set, events, COUNT_OF(events), timeout_ms);
    if (count < 0)
        return -1;
    int ready = 0;
    for (int i = 0; i < count; i++) {
        REQUIRE(events[i].data.u64 < waiter->fd_count);
        REQUIRE((events[i].events & ~(uint32_t)EPOLLHUP) == (uint32_t)waiter->event);
        ready |= 1 << events[i].data.u64;
    }
    REQUIRE(count == __builtin_popcount((unsigned)ready));
    return ready;
}

static const struct wait_call wait_calls[] = {
    {.name = "poll", .weight = 100, .wait = call_poll},
    {.name = "ppoll", .weight = 50, .wait = call_poll, .has_mask_argument = true},
    {.name = "select", .weight = 50, .wait = call_select},
    {.name = "pselect", .weight = 50, .wait = call_select, .has_mask_argument = true},
    {.name = "epoll_wait", .weight = 50, .wait = call_epoll},
    {.name = "epoll_pwait", .weight = 50, .wait = call_epoll, .has_mask_argument = true},
    {.name = "EPOLLET", .weight = 100, .wait = call_epoll, .epoll_mode = EPOLLET},
    {.name = "EPOLLONESHOT", .weight = 50, .wait = call_epoll, .epoll_mode = EPOLLONESHOT},
};

const struct wait_call *choose_wait_call(void)
{
    return CHOOSE_ENTRY(wait_calls);
}

void waiter_init(struct waiter *waiter)
{
    if (waiter->call->wait != call_epoll)
        return;
    waiter->epoll_set = epoll_create1(EPOLL_CLOEXEC);
    change_epoll_items(waiter, EPOLL_CTL_ADD);
}

struct waiter create_waiter(int fd, short event)
{
    struct waiter waiter = {.call = choose_wait_call(), .event = event, .fd_count = 1, .fds = {fd}};
    log_line("  waits with %s", waiter.call->name);
    waiter_init(&waiter);
    return waiter;
}

void waiter_deinit(const struct waiter *waiter)
{
    REQUIRE(waiter->call->wait != call_epoll || close(waiter->epoll_set) == 0);
}

int waiter_wait(const struct waiter *waiter, int timeout_ms)
{
    return waiter->call->wait(waiter, timeout_ms);
}
