/* tests/preload/random/thread_steps.c: calls in other threads, concurrent with further steps. */
#include "steps.h"
#include "wait_methods.h"

/* Exceeds the largest ring. */
constexpr size_t BULK_BYTES_MAX = 1536 * KIB;

struct transfer_thread {
    struct socket_pair unused_pair; /* first, since a thread_fn gets its address */
    struct test_thread thread;
    struct transfer transfer;
    struct waiter waiter;
};

static struct transfer_thread *get_transfer_thread(struct socket_pair *pair)
{
    return container_of(pair, struct transfer_thread, unused_pair);
}

static long run_transfer(struct socket_pair *pair)
{
    transfer_run(&get_transfer_thread(pair)->transfer);
    return 1;
}

static long run_wait(struct socket_pair *pair)
{
    return waiter_wait(&get_transfer_thread(pair)->waiter, -1);
}

static long run_call(struct socket_pair *pair)
{
    return transfer_call_once(&get_transfer_thread(pair)->transfer);
}

static void run_concurrent_steps(struct endpoint *endpoint)
{
    for (size_t count = choose_below(3); count > 0; count--) {
        sleep_us((long)choose_size(1000));
        run_step(SCOPE_CONCURRENT, is_one_in(2) ? endpoint : get_peer(endpoint));
    }
}

/* One or both directions, each with a thread that writes and one that reads. */
void step_bulk_transfer(struct endpoint *endpoint)
{
    struct transfer_thread threads[4] = {};
    size_t thread_count = 0;
    for (size_t count = 1 + choose_below(2); count > 0; count--, endpoint = get_peer(endpoint)) {
        if (endpoint->is_shut_down)
            continue;
        read_all_bytes(get_peer(endpoint));
        size_t bytes = UNREAD_BYTES_MAX + choose_below(choose_size(BULK_BYTES_MAX / KIB) * KIB) + 1;
        threads[thread_count++].transfer = plan_write(endpoint, bytes);
        threads[thread_count++].transfer = plan_read(get_peer(endpoint), bytes);
    }
    for (size_t i = 0; i < thread_count; i++) {
        thread_start(&threads[i].thread, run_transfer, &threads[i].unused_pair);
        if (is_one_in(2))
            run_concurrent_steps(endpoint);
    }
    for (size_t i = 0; i < thread_count; i++)
        EXPECT_RESULT(thread_join(&threads[i].thread), 1);
}

static void start_waiting_thread(struct transfer_thread *thread, const struct endpoint *endpoint)
{
    thread->waiter = create_waiter(choose_descriptor(endpoint), POLLIN);
    thread_start_blocked(&thread->thread, run_wait, &thread->unused_pair);
}

/* One thread reads, or up to three wait for readiness, before any byte is written. */
void step_wake_thread(struct endpoint *endpoint)
{
    struct endpoint *peer = get_peer(endpoint);
    if (peer->is_shut_down)
        return;
    read_all_bytes(endpoint);
    struct transfer_thread threads[3] = {};
    size_t bytes = choose_size(UNREAD_BYTES_MAX);
    size_t waiter_count = is_one_in(2) ? choose_size(COUNT_OF(threads)) : 0;
    for (size_t i = 0; i < waiter_count; i++)
        start_waiting_thread(&threads[i], endpoint);
    if (waiter_count == 0) {
        threads[0].transfer = plan_read(endpoint, bytes);
        thread_start_blocked(&threads[0].thread, run_transfer, &threads[0].unused_pair);
    }
    run_concurrent_steps(endpoint);
    EXPECT_TRUE(!threads[0].thread.finished);
    write_bytes(peer, bytes);
    for (size_t i = 0; i < max(waiter_count, 1U); i++)
        EXPECT_RESULT(thread_join(&threads[i].thread), 1);
    for (size_t i = 0; i < waiter_count; i++)
        waiter_deinit(&threads[i].waiter);
}

void step_cancel_thread(struct endpoint *endpoint)
{
    if (get_peer(endpoint)->is_shut_down)
        return;
    read_all_bytes(endpoint);
    struct transfer_thread thread = {.transfer = plan_transfer_without_data(endpoint, false)};
    const struct io_variant *variant = thread.transfer.variant;
    /* Of the variants without flags, some are no cancellation points. */
    bool is_read = transfer_is_blocking(&thread.transfer) && variant->has_flags;
    if (is_read)
        thread_start_blocked(&thread.thread, run_call, &thread.unused_pair);
    else
        start_waiting_thread(&thread, endpoint);
    void *result = nullptr;
    REQUIRE(pthread_cancel(thread.thread.handle) == 0);
    REQUIRE(pthread_join(thread.thread.handle, &result) == 0);
    EXPECT_TRUE(result == PTHREAD_CANCELED); // NOLINT(performance-no-int-to-ptr)
    if (!is_read)
        waiter_deinit(&thread.waiter);
}

/* The kernel keeps a socket open for a call that is in progress. */
void step_close_during_read(struct endpoint *endpoint)
{
    struct endpoint *peer = get_peer(endpoint);
    if (peer->is_shut_down)
        return;
    read_all_bytes(endpoint);
    close_duplicate(endpoint);
    set_blocking(endpoint->fd, true);
    struct socket_pair pair = {.local = endpoint->fd};
    struct test_thread reader;
    thread_start_blocked(&reader, read_ten_bytes, &pair);
    EXPECT_RESULT(close(endpoint->fd), 0);
    write_bytes(peer, 10);
    EXPECT_RESULT(thread_join(&reader), 10);
    read_all_bytes(peer);
    expect_end_of_file(peer);
    close_endpoint(peer);
    open_connection(endpoint);
}

static long wait_on_epoll_set(struct socket_pair *pair)
{
    return wait_epoll_events(pair->local, -1);
}

void step_add_item_during_wait(struct endpoint *endpoint)
{
    if (get_peer(endpoint)->is_shut_down)
        return;
    struct socket_pair argument = {.local = epoll_create1(EPOLL_CLOEXEC)};
    struct test_thread waiter;
    thread_start_blocked(&waiter, wait_on_epoll_set, &argument);
    uint32_t events = is_one_in(2) ? EPOLLIN : EPOLLIN | EPOLLET;
    EXPECT_RESULT(change_epoll_item(argument.local, EPOLL_CTL_ADD, endpoint->fd, events), 0);
    if (get_unread_bytes(endpoint) == 0)
        write_bytes(get_peer(endpoint), choose_size(KIB));
    EXPECT_RESULT(thread_join(&waiter), EPOLLIN);
    REQUIRE(close(argument.local) == 0);
}
