/* tests/preload/epoll.c: epoll sets that contain sockets on rings. */
#include "wait_methods.h"

#include <sys/eventfd.h>
#include <sys/timerfd.h>

constexpr int ITEM_COUNT = 12;
constexpr int THREAD_COUNT = 4;

CASE(level_triggered_fires_until_drained)
{
    struct socket_pair pair = open_attached_pair();
    int set = create_epoll_set(pair.local, EPOLLIN | EPOLLRDHUP);
    EXPECT_RESULT(wait_epoll_events(set, 0), 0);
    deliver_text(&pair, "hello");
    EXPECT_RESULT(wait_epoll_events(set, -1), EPOLLIN);
    EXPECT_RESULT(wait_epoll_events(set, 0), EPOLLIN);
    expect_text(pair.local, "hell");
    EXPECT_RESULT(wait_epoll_events(set, 0), EPOLLIN);
    expect_text(pair.local, "o");
    EXPECT_RESULT(wait_epoll_events(set, 0), 0);
    expect_on_rings(&pair);
}

CASE(edge_triggered_fires_once_per_arrival)
{
    struct socket_pair pair = open_attached_pair();
    int set = create_epoll_set(pair.local, EPOLLIN | EPOLLOUT | EPOLLET);
    EXPECT_RESULT(wait_epoll_events(set, 0), EPOLLOUT);
    EXPECT_RESULT(wait_epoll_events(set, 0), 0);
    deliver_text(&pair, "one");
    EXPECT_RESULT(wait_epoll_events(set, -1), EPOLLIN | EPOLLOUT);
    EXPECT_RESULT(wait_epoll_events(set, 0), 0);
    deliver_text(&pair, "two");
    EXPECT_RESULT(wait_epoll_events(set, -1), EPOLLIN | EPOLLOUT);
    EXPECT_RESULT(wait_epoll_events(set, 0), 0);
    EXPECT_RESULT(change_epoll_item(set, EPOLL_CTL_MOD, pair.local, EPOLLIN | EPOLLET), 0);
    EXPECT_RESULT(wait_epoll_events(set, 0), EPOLLIN);
    expect_text(pair.local, "onetwo");
    EXPECT_RESULT(wait_epoll_events(set, 0), 0);
    expect_on_rings(&pair);
}

CASE(one_shot_does_not_fire_until_rearmed)
{
    struct socket_pair pair = open_attached_pair();
    int set = create_epoll_set(pair.local, EPOLLIN | EPOLLONESHOT);
    deliver_text(&pair, "one");
    EXPECT_RESULT(wait_epoll_events(set, -1), EPOLLIN);
    deliver_text(&pair, "two");
    EXPECT_RESULT(wait_epoll_events(set, 5), 0);
    EXPECT_RESULT(change_epoll_item(set, EPOLL_CTL_MOD, pair.local, EPOLLIN | EPOLLONESHOT), 0);
    EXPECT_RESULT(wait_epoll_events(set, 0), EPOLLIN);
    expect_text(pair.local, "onetwo");
    expect_on_rings(&pair);
}

CASE(one_shot_stays_disarmed_after_detach)
{
    struct socket_pair pair = open_attached_pair();
    int set = create_epoll_set(pair.local, EPOLLIN | EPOLLONESHOT);
    deliver_text(&pair, "one");
    EXPECT_RESULT(wait_epoll_events(set, -1), EPOLLIN);
    expect_no_socket_traffic(&pair);
    close_with_reset(pair.remote);
    while ((poll_events(pair.local, 0, -1) & EPOLLHUP) == 0)
        continue;
    EXPECT_RESULT(wait_epoll_events(set, 5), 0);
    EXPECT_RESULT(change_epoll_item(set, EPOLL_CTL_MOD, pair.local, EPOLLIN | EPOLLONESHOT), 0);
    EXPECT_RESULT(wait_epoll_events(set, 0), EPOLLIN | EPOLLERR | EPOLLHUP);
}

CASE(epoll_ctl_matches_kernel_results)
{
    struct socket_pair pair = open_attached_pair();
    int set = epoll_create(1);
    struct epoll_event event = {.events = EPOLLOUT, .data.u64 = 0xfeedfacecafebeef};
    volatile int zero = 0;
    EXPECT_ERRNO(change_epoll_item(set, EPOLL_CTL_MOD, pair.local, EPOLLIN), ENOENT);
    EXPECT_ERRNO(epoll_ctl(set, EPOLL_CTL_DEL, pair.local, nullptr), ENOENT);
    EXPECT_RESULT(change_epoll_item(set, EPOLL_CTL_ADD, pair.local, EPOLLIN), 0);
    EXPECT_ERRNO(change_epoll_item(set, EPOLL_CTL_ADD, pair.local, EPOLLOUT), EEXIST);
    EXPECT_RESULT(wait_epoll_events(set, 0), 0);
    EXPECT_RESULT(epoll_ctl(set, EPOLL_CTL_MOD, pair.local, &event), 0);
    event.data.u64 = 0;
    EXPECT_ERRNO(epoll_wait(set, &event, zero, 0), EINVAL);
    EXPECT_RESULT(epoll_wait(set, &event, 1, 0), 1);
    EXPECT_TRUE(event.events == EPOLLOUT && event.data.u64 == 0xfeedfacecafebeef);
    EXPECT_RESULT(epoll_ctl(set, EPOLL_CTL_DEL, pair.local, nullptr), 0);
    EXPECT_RESULT(wait_epoll_events(set, 0), 0);
    expect_on_rings(&pair);
    EXPECT_ERRNO(change_epoll_item(pair.remote, EPOLL_CTL_ADD, pair.local, EPOLLIN), EINVAL);
    EXPECT_ERRNO(epoll_wait(pair.local, &event, 1, 0), EINVAL);
}

CASE(registration_survives_attach_and_detach)
{
    struct socket_pair pair = open_pair();
    int set = create_epoll_set(pair.local, EPOLLIN);
    attach_rings(&pair);
    deliver_text(&pair, "hello");
    EXPECT_RESULT(wait_epoll_events(set, -1), EPOLLIN);
    expect_no_socket_traffic(&pair);
    REQUIRE(close(dup(pair.local)) == 0);
    EXPECT_RESULT(wait_epoll_events(set, -1), EPOLLIN);
    EXPECT_ERRNO(change_epoll_item(set, EPOLL_CTL_ADD, pair.local, EPOLLIN), EEXIST);
    EXPECT_RESULT(epoll_ctl(set, EPOLL_CTL_DEL, pair.local, nullptr), 0);
    EXPECT_RESULT(wait_epoll_events(set, 0), 0);
    expect_text(pair.local, "hello");
}

CASE(close_removes_registration)
{
    struct socket_pair pair = open_attached_pair();
    int set = create_epoll_set(pair.local, EPOLLOUT);
    REQUIRE(close(set) == 0);
    EXPECT_RESULT(epoll_create1(0), set);
    EXPECT_RESULT(wait_epoll_events(set, 0), 0);
    EXPECT_RESULT(change_epoll_item(set, EPOLL_CTL_ADD, pair.local, EPOLLOUT), 0);
    EXPECT_RESULT(wait_epoll_events(set, 0), EPOLLOUT);
    expect_on_rings(&pair);
    close_pair(&pair);
    EXPECT_RESULT(wait_epoll_events(set, 0), 0);
    struct socket_pair reopened = open_attached_pair();
    EXPECT_RESULT(reopened.local, pair.local);
    EXPECT_RESULT(wait_epoll_events(set, 0), 0);
    EXPECT_RESULT(change_epoll_item(set, EPOLL_CTL_ADD, reopened.local, EPOLLOUT), 0);
}

static size_t stream_len;

static long read_stream(struct socket_pair *pair)
{
    expect_pattern(pair->remote, 0, stream_len);
    return 0;
}

static void write_on_epollout(uint32_t mode)
{
    static char chunk[64 * KIB];
    struct socket_pair pair = open_large_ring_pair();
    int set = create_epoll_set(pair.local, EPOLLOUT | mode);
    size_t total = fill_send_path(&pair);
    stream_len = total + 4000 * KIB;
    struct test_thread reader;
    thread_start(&reader, read_stream, &pair);
    while (total < stream_len) {
        size_t len = stream_len - total < sizeof chunk ? stream_len - total : sizeof chunk;
        pattern_fill(chunk, total, len);
        ssize_t sent = send(pair.local, chunk, len, MSG_DONTWAIT);
        /* NOLINTNEXTLINE(clang-analyzer-unix.Errno): a result that is not -1 fails in any case */
        REQUIRE(sent > 0 || errno == EAGAIN);
        total += sent > 0 ? (size_t)sent : 0;
        if (sent < 0 && mode == EPOLLONESHOT)
            REQUIRE(change_epoll_item(set, EPOLL_CTL_MOD, pair.local, EPOLLOUT | mode) == 0);
        if (sent < 0)
            REQUIRE(wait_epoll_events(set, -1) == EPOLLOUT);
    }
    thread_join(&reader);
    expect_on_rings(&pair);
}

CASE(level_triggered_epollout_follows_full_ring)
{
    write_on_epollout(0);
}

CASE(edge_triggered_epollout_follows_full_ring)
{
    write_on_epollout(EPOLLET);
}

CASE(one_shot_epollout_follows_full_ring)
{
    write_on_epollout(EPOLLONESHOT);
}

CASE(epoll_timeouts_expire)
{
    struct socket_pair pair = open_attached_pair();
    int set = create_epoll_set(pair.local, EPOLLIN);
    struct epoll_event event;
    uint64_t start = get_time_ms();
    EXPECT_RESULT(epoll_pwait(set, &event, 1, 20, nullptr), 0);
    EXPECT_TRUE(get_time_ms() - start >= 20);
#ifdef __GLIBC__
    EXPECT_RESULT(epoll_pwait2(set, &event, 1, &(struct timespec){.tv_nsec = 20000000}, nullptr),
                  0);
    EXPECT_TRUE(get_time_ms() - start >= 40);
    EXPECT_ERRNO(epoll_pwait2(set, &event, 1, &(struct timespec){.tv_nsec = -1}, nullptr), EINVAL);
    write_text(pair.remote, "!");
    EXPECT_RESULT(epoll_pwait2(set, &event, 1, nullptr, nullptr), 1);
    expect_text(pair.local, "!");
#endif
    expect_on_rings(&pair);
}

/* Every descriptor is always ready, so each must be reported within 3 * ITEM_COUNT calls. */
CASE(small_event_array_starves_no_item)
{
    struct socket_pair pairs[ITEM_COUNT];
    int timer = timerfd_create(CLOCK_MONOTONIC, 0);
    int set = create_epoll_set(timer, EPOLLIN);
    uint64_t all_fds = UINT64_C(1) << timer | UINT64_C(1) << get_backend_listener();
    for (size_t i = 0; i < ITEM_COUNT; i++) {
        pairs[i] = open_attached_pair();
        REQUIRE(change_epoll_item(set, EPOLL_CTL_ADD, pairs[i].local, EPOLLOUT) == 0);
        all_fds |= UINT64_C(1) << pairs[i].local;
    }
    REQUIRE(timerfd_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = 1}, nullptr) == 0);
    REQUIRE(change_epoll_item(set, EPOLL_CTL_ADD, get_backend_listener(), EPOLLIN) == 0);
    connect_to_route();
    REQUIRE(poll_events(get_backend_listener(), EPOLLIN, -1) == EPOLLIN);
    REQUIRE(poll_events(timer, EPOLLIN, -1) == EPOLLIN);

    for (int round = 0; round < 10; round++) {
        struct epoll_event events[5];
        int capacity = round / 2 + 1;
        uint64_t seen = 0;
        for (int iteration = 0; iteration < 3 * ITEM_COUNT; iteration++) {
            int count = epoll_wait(set, events, capacity, round % 2 == 0 ? 0 : -1);
            REQUIRE(count > 0 && count <= capacity);
            while (count-- > 0)
                seen |= UINT64_C(1) << events[count].data.fd;
        }
        EXPECT_TRUE(seen == all_fds);
    }
    for (size_t i = 0; i < ITEM_COUNT; i++)
        expect_on_rings(&pairs[i]);
}

static int shared_set;

static long wait_on_shared_set(struct socket_pair *)
{
    return wait_epoll_events(shared_set, -1);
}

CASE(epoll_ctl_wakes_blocked_thread)
{
    struct socket_pair pair = open_attached_pair();
    struct test_thread waiter;
    shared_set = epoll_create1(0);
    thread_start_blocked(&waiter, wait_on_shared_set, nullptr);
    EXPECT_RESULT(change_epoll_item(shared_set, EPOLL_CTL_ADD, pair.local, EPOLLOUT), 0);
    EXPECT_RESULT(thread_join(&waiter), EPOLLOUT);
    EXPECT_RESULT(change_epoll_item(shared_set, EPOLL_CTL_MOD, pair.local, EPOLLIN), 0);
    thread_start_blocked(&waiter, wait_on_shared_set, nullptr);
    EXPECT_RESULT(change_epoll_item(shared_set, EPOLL_CTL_MOD, pair.local, EPOLLIN | EPOLLOUT), 0);
    EXPECT_RESULT(thread_join(&waiter), EPOLLOUT);
    expect_on_rings(&pair);
}

CASE(level_triggered_event_wakes_all_threads)
{
    struct socket_pair pair = open_attached_pair();
    struct test_thread waiters[THREAD_COUNT];
    shared_set = create_epoll_set(pair.local, EPOLLIN);
    for (size_t i = 0; i < THREAD_COUNT; i++)
        thread_start_blocked(&waiters[i], wait_on_shared_set, nullptr);
    write_text(pair.remote, "!");
    for (size_t i = 0; i < THREAD_COUNT; i++)
        EXPECT_RESULT(thread_join(&waiters[i]), EPOLLIN);
    expect_text(pair.local, "!");
    expect_on_rings(&pair);
}

static uint32_t pool_mode;
static int pool_stop_fd;
static atomic_bool in_use[64];

static void echo_bytes(int fd)
{
    bool one_shot = pool_mode == EPOLLONESHOT;
    REQUIRE(!one_shot || !atomic_exchange(&in_use[fd], true));
    char byte = 0;
    /* A one-shot item is re-armed with data still unread, so it fires again immediately. */
    while (recv(fd, &byte, 1, MSG_DONTWAIT) == 1) {
        REQUIRE(write(fd, &byte, 1) == 1);
        if (one_shot)
            break;
    }
    sched_yield();
    in_use[fd] = false;
    REQUIRE(!one_shot ||
            change_epoll_item(shared_set, EPOLL_CTL_MOD, fd, EPOLLIN | EPOLLONESHOT) == 0);
}

static long serve_shared_set(struct socket_pair *)
{
    for (;;) {
        struct epoll_event event;
        REQUIRE(epoll_wait(shared_set, &event, 1, -1) == 1);
        if (event.data.fd == pool_stop_fd)
            return 0;
        echo_bytes(event.data.fd);
    }
}

static void exchange_on_all(const struct socket_pair *pairs, int rounds)
{
    for (int round = 0; round < rounds; round++) {
        for (size_t i = 0; i < ITEM_COUNT; i++)
            write_text(pairs[i].remote, "xxx");
        for (size_t i = 0; i < ITEM_COUNT; i++)
            expect_text(pairs[i].remote, "xxx");
    }
}

/* The sockets attach while the threads are serving them. */
static void run_pool(uint32_t mode)
{
    struct socket_pair pairs[ITEM_COUNT];
    struct test_thread threads[THREAD_COUNT];
    pool_mode = mode;
    pool_stop_fd = eventfd(0, 0);
    shared_set = create_epoll_set(pool_stop_fd, EPOLLIN);
    for (size_t i = 0; i < ITEM_COUNT; i++) {
        pairs[i] = open_pair();
        REQUIRE(change_epoll_item(shared_set, EPOLL_CTL_ADD, pairs[i].local, EPOLLIN | mode) == 0);
    }
    for (size_t i = 0; i < THREAD_COUNT; i++)
        thread_start(&threads[i], serve_shared_set, nullptr);
    for (size_t attached = 0; attached < ITEM_COUNT && config.has_library;) {
        for (size_t i = 0; i < ITEM_COUNT; i++)
            pairs[i].baseline_bytes = get_socket_bytes(pairs[i].local);
        exchange_on_all(pairs, 1);
        for (attached = 0; attached < ITEM_COUNT; attached++)
            if (get_socket_bytes(pairs[attached].local) != pairs[attached].baseline_bytes)
                break;
    }
    exchange_on_all(pairs, 100);
    REQUIRE(eventfd_write(pool_stop_fd, 1) == 0);
    for (size_t i = 0; i < THREAD_COUNT; i++)
        thread_join(&threads[i]);
    for (size_t i = 0; i < ITEM_COUNT; i++)
        expect_on_rings(&pairs[i]);
}

CASE(threads_share_level_triggered_set)
{
    run_pool(0);
}

CASE(threads_share_edge_triggered_set)
{
    run_pool(EPOLLET);
}

CASE(one_shot_item_goes_to_one_thread)
{
    run_pool(EPOLLONESHOT);
}
