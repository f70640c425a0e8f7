/* Tests a ring_conn on a real TCP connection, as it switches to rings and back. */
#include "net/socket.h"
#include "ring/ring_conn.h"
#include "support/allocations.h"
#include "support/check.h"
#include "support/prng.h"
#include "support/ring_test_app.h"
#include "support/virtual_clock.h"

#include <errno.h>
#include <event2/event.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

constexpr int POLL_TIMEOUT_MS = 10000;

struct ring_conn_fixture {
    struct loop loop;
    struct budget buffered;
    struct ring_budgets budgets;
    struct worker_context context;
    struct ring_conn_set *rings;
    struct account *account;
    struct local_conn *conn; /* nullptr once the test has closed it */
    int proxy_fd, app_fd;
    struct ring_notifier *notifier;
    struct ring_test_app app;
    struct ring_reply reply;
};

static uint8_t bytes[RING_SIZE_BLOCKING];

static void ignore_readiness(void *, unsigned)
{
}

static void wait_for_fd(int fd, short events)
{
    assert_int_equal(poll(&(struct pollfd){.fd = fd, .events = events}, 1, POLL_TIMEOUT_MS), 1);
}

static void connect_pair(struct ring_conn_fixture *fixture)
{
    struct endpoint any_port = {.kind = ENDPOINT_IP, .host = "127.0.0.1"};
    struct address address;
    assert_true(endpoint_to_address(&any_port, &address));
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    /* NOLINTNEXTLINE(clang-analyzer-unix.StdCLibraryFunctions): a failed call fails the test */
    assert_int_equal(bind(listener, &address.any, address_get_len(&address)), 0);
    assert_int_equal(listen(listener, 1), 0);
    address = socket_get_local_address(listener);
    fixture->app_fd = socket(AF_INET, SOCK_STREAM, 0);
    /* NOLINTNEXTLINE(clang-analyzer-unix.StdCLibraryFunctions): a failed call fails the test */
    assert_int_equal(connect(fixture->app_fd, &address.any, address_get_len(&address)), 0);
    fixture->proxy_fd = accept4(listener, nullptr, nullptr, SOCK_NONBLOCK);
    socket_set_reset_on_close(fixture->proxy_fd, true);
    close(listener);
}

static int set_up(void **state)
{
    struct ring_conn_fixture *fixture = *state = calloc(1, sizeof *fixture);
    virtual_clock_start();
    loop_init(&fixture->loop, event_base_new(), 0);
    fixture->buffered.limit = MIB(2);
    ring_budgets_init(&fixture->budgets, &fixture->buffered);
    fixture->context = (struct worker_context){.loop = &fixture->loop};
    fixture->rings = ring_conn_set_new(&fixture->loop, &fixture->budgets);
    ring_conn_set_enable(fixture->rings, true);
    fixture->account = account_new(&fixture->context, "route", "test");
    connect_pair(fixture);
    struct address client = socket_get_remote_address(fixture->proxy_fd);
    fixture->conn = ring_conn_new(fixture->rings, fixture->account, fixture->proxy_fd, &client);
    assert_true(local_conn_start(fixture->conn, ignore_readiness, nullptr));
    return 0;
}

static int tear_down(void **state)
{
    struct ring_conn_fixture *fixture = *state;
    local_conn_abort(fixture->conn);
    if (fixture->notifier != nullptr)
        ring_notifier_free(fixture->notifier);
    if (fixture->app.header != nullptr)
        ring_test_app_deinit(&fixture->app);
    ring_conn_set_free(fixture->rings);

    const struct account_stats *stats = &fixture->account->stats;
    for (size_t reason = 0; reason < RING_REASON_COUNT; reason++)
        assert_int_equal(stats->socket_streams[reason], 0);
    assert_int_equal(stats->ring_streams + fixture->context.active_count, 0);
    assert_int_equal(budget_get_used(&fixture->buffered) + budget_get_used(&fixture->budgets.pairs),
                     0);
    account_unref(fixture->account);
    close(fixture->app_fd);
    event_base_free(fixture->loop.base);
    free(fixture);
    return 0;
}

/* Uses a new notifier each time, as a new process would. */
static enum ring_status attach_rings(struct ring_conn_fixture *fixture)
{
    struct ring_socket_info socket_info;
    int reply_fds[RING_FD_COUNT] = {-1, -1, -1};
    if (fixture->notifier != nullptr)
        ring_notifier_free(fixture->notifier);
    if (fixture->app.header != nullptr)
        ring_test_app_deinit(&fixture->app);
    fixture->app.header = nullptr;
    struct ring_attachment attachment = {.socket_info = &socket_info,
                                         .ring_index = RING_TEST_APP_INDEX,
                                         .may_create_notifier = true,
                                         .reply = &fixture->reply,
                                         .reply_fds = reply_fds};
    assert_true(ring_socket_info_query(
        fixture->app_fd, ring_socket_get_netns_cookie(fixture->proxy_fd), &socket_info));
    assert_true(ring_conn_set_attach(fixture->rings, &attachment));
    fixture->notifier = attachment.notifier;
    if (fixture->reply.status == RING_GRANTED) {
        ring_test_app_init(&fixture->app, reply_fds[RING_FD_RINGS], reply_fds[RING_FD_NOTIFIER],
                           reply_fds[RING_FD_WAKEUP], fixture->reply.size);
        return RING_GRANTED;
    }
    for (size_t i = 0; i < RING_FD_COUNT; i++)
        if (reply_fds[i] >= 0)
            close(reply_fds[i]);
    return fixture->reply.status;
}

static void run_loop(struct ring_conn_fixture *fixture, uint64_t ms)
{
    virtual_clock_run(&fixture->loop, ms);
}

static size_t write_from_proxy(struct ring_conn_fixture *fixture, uint64_t offset, size_t len)
{
    sequence_write(0, offset, bytes, len);
    return local_conn_write(fixture->conn, &(struct iovec){bytes, len}, 1).len;
}

static void assert_proxy_reads(struct ring_conn_fixture *fixture, const char *expected)
{
    char text[64] = "";
    size_t len = 0;
    for (int attempt = 0; attempt < 4; attempt++) {
        run_loop(fixture, 0);
        len += local_conn_read(fixture->conn, (uint8_t *)text + len, sizeof text - 1 - len).len;
    }
    assert_string_equal(text, expected);
}

static void write_to_socket(struct ring_conn_fixture *fixture, const char *text)
{
    assert_int_equal(write(fixture->app_fd, text, strlen(text)), strlen(text));
    wait_for_fd(fixture->proxy_fd, POLLIN);
}

static void write_to_ring(struct ring_conn_fixture *fixture, const char *text)
{
    assert_int_equal(ring_test_app_write(&fixture->app, (const uint8_t *)text, strlen(text)),
                     strlen(text));
}

static void assert_socket_receives(struct ring_conn_fixture *fixture, uint64_t offset, uint64_t end)
{
    while (offset < end) {
        run_loop(fixture, 0);
        wait_for_fd(fixture->app_fd, POLLIN);
        ssize_t received = read(fixture->app_fd, bytes, min(sizeof bytes, end - offset));
        assert_true(received > 0 && sequence_matches(0, offset, bytes, (size_t)received));
        offset += (size_t)received;
    }
    run_loop(fixture, 0);
}

static void assert_socket_eof(struct ring_conn_fixture *fixture)
{
    wait_for_fd(fixture->app_fd, POLLIN);
    assert_int_equal(read(fixture->app_fd, bytes, 1), 0);
}

static void attach_blocking_rings(struct ring_conn_fixture *fixture)
{
    while (attach_rings(fixture) != RING_GRANTED || fixture->reply.size < RING_SIZE_BLOCKING) {
        ring_test_app_close(&fixture->app, RING_TOO_SMALL);
        run_loop(fixture, 0);
    }
}

/* Returns the bytes written, which exceed the socket's buffer, so some are only in the ring. */
static uint64_t fill_socket_and_ring(struct ring_conn_fixture *fixture)
{
    const int small = 4096;
    assert_int_equal(setsockopt(fixture->proxy_fd, SOL_SOCKET, SO_SNDBUF, &small, sizeof small), 0);
    uint64_t written = 0;
    for (size_t len; (len = write_from_proxy(fixture, written, KIB(16))) > 0;)
        written += len;
    attach_blocking_rings(fixture);
    return written + write_from_proxy(fixture, written, RING_SIZE_BLOCKING);
}

static void socket_bytes_precede_ring_bytes_in_both_directions(void **state)
{
    struct ring_conn_fixture *fixture = *state;
    write_to_socket(fixture, "one ");
    assert_int_equal(write_from_proxy(fixture, 0, 100), 100);
    assert_socket_receives(fixture, 0, 30);
    assert_int_equal(attach_rings(fixture), RING_GRANTED);
    assert_int_equal(fixture->reply.socket_prefix_bytes, 70);

    write_to_ring(fixture, "two ");
    assert_proxy_reads(fixture, "one two ");
    write_to_ring(fixture, "three ");
    ring_test_app_close(&fixture->app, RING_APPLICATION);
    write_to_socket(fixture, "four");
    assert_proxy_reads(fixture, "three four");
    assert_int_equal(fixture->account->stats.ring_bytes, strlen("two three "));
    assert_int_equal(fixture->account->stats.socket_streams[RING_APPLICATION], 1);
}

static void idle_rings_are_released(void **state)
{
    struct ring_conn_fixture *fixture = *state;
    assert_int_equal(attach_rings(fixture), RING_GRANTED);
    run_loop(fixture, 4900);
    assert_int_equal(budget_get_used(&fixture->buffered), ring_get_memory_size(RING_SIZE_MIN));
    run_loop(fixture, 200);
    assert_true(ring_test_app_is_closed(&fixture->app));
    assert_int_equal(budget_get_used(&fixture->buffered), 0);
    assert_int_equal(fixture->account->stats.ring_exits[RING_IDLE], 1);
    assert_int_equal(attach_rings(fixture), RING_GRANTED);
}

static void stalled_ring_data_moves_to_the_socket(void **state)
{
    struct ring_conn_fixture *fixture = *state;
    assert_int_equal(attach_rings(fixture), RING_GRANTED);
    assert_int_equal(write_from_proxy(fixture, 0, 100), 100);
    for (int i = 0; i < 5; i++) {
        run_loop(fixture, 90);
        assert_int_equal(ring_test_app_read(&fixture->app, bytes, 10), 10);
    }
    run_loop(fixture, 200);
    assert_int_equal(fixture->account->stats.ring_exits[RING_STALLED], 1);
    assert_socket_receives(fixture, 50, 100);
}

static void full_ring_is_not_stalled_while_the_socket_prefix_is_read(void **state)
{
    struct ring_conn_fixture *fixture = *state;
    write_to_socket(fixture, "before");
    attach_blocking_rings(fixture);
    assert_int_equal(ring_test_app_write(&fixture->app, bytes, RING_SIZE_BLOCKING),
                     RING_SIZE_BLOCKING);
    for (int i = 0; i < 5; i++) {
        run_loop(fixture, 90);
        assert_int_equal(local_conn_read(fixture->conn, bytes, 1).len, 1);
    }
    assert_false(ring_test_app_is_closed(&fixture->app));
    run_loop(fixture, 200);
    assert_int_equal(fixture->account->stats.ring_exits[RING_STALLED], 1);
}

static void unintercepted_write_with_unknown_order_resets_the_connection(void **state)
{
    struct ring_conn_fixture *fixture = *state;
    assert_int_equal(attach_rings(fixture), RING_GRANTED);
    write_to_socket(fixture, "first");
    write_to_ring(fixture, "second");
    run_loop(fixture, 0);
    struct io_result io = local_conn_read(fixture->conn, bytes, sizeof bytes);
    assert_int_equal(io.status, IO_ERROR);
    assert_int_equal(io.error, ECONNRESET);
}

static void unintercepted_write_with_an_empty_ring_disables_rings(void **state)
{
    struct ring_conn_fixture *fixture = *state;
    assert_int_equal(attach_rings(fixture), RING_GRANTED);
    write_to_ring(fixture, "seen ");
    run_loop(fixture, 0);
    write_to_socket(fixture, "unseen");
    assert_proxy_reads(fixture, "seen unseen");
    assert_int_equal(attach_rings(fixture), RING_DENIED);
    assert_int_equal(fixture->account->stats.socket_streams[RING_UNINTERCEPTED_WRITE], 1);
}

static void attach_can_be_repeated_after_the_library_timed_out(void **state)
{
    struct ring_conn_fixture *fixture = *state;
    assert_int_equal(attach_rings(fixture), RING_GRANTED);
    fixture->app.header->activated = 0;
    write_to_socket(fixture, "as before");
    assert_proxy_reads(fixture, "as before");
    assert_int_equal(fixture->account->stats.ring_exits[RING_UNINTERCEPTED_WRITE], 0);
    assert_int_equal(attach_rings(fixture), RING_GRANTED);
}

static void fin_follows_residual_bytes(void **state)
{
    struct ring_conn_fixture *fixture = *state;
    uint64_t written = fill_socket_and_ring(fixture);
    local_conn_shutdown_write(fixture->conn, false);
    assert_true(local_conn_get_undelivered_bytes(fixture->conn) >= RING_SIZE_BLOCKING);
    assert_socket_receives(fixture, 0, written);
    assert_socket_eof(fixture);
}

static void graceful_close_is_deferred_until_residual_bytes_are_written(void **state)
{
    struct ring_conn_fixture *fixture = *state;
    uint64_t written = fill_socket_and_ring(fixture);
    local_conn_close(fixture->conn);
    fixture->conn = nullptr;
    run_loop(fixture, 1000);
    assert_int_equal(fixture->context.active_count, 1);
    assert_socket_receives(fixture, 0, written);
    assert_socket_eof(fixture);
    assert_int_equal(fixture->context.active_count, 0);
}

static void freeing_the_set_resets_a_deferred_close(void **state)
{
    struct ring_conn_fixture *fixture = *state;
    fill_socket_and_ring(fixture);
    local_conn_close(fixture->conn);
    fixture->conn = nullptr;
    assert_int_equal(budget_get_used(&fixture->buffered), ring_get_memory_size(RING_SIZE_BLOCKING));
}

static void max_ring_size_requires_free_budget(void **state)
{
    struct ring_conn_fixture *fixture = *state;
    fixture->buffered.limit = MIB(64);
    ring_budgets_init(&fixture->budgets, &fixture->buffered);
    for (size_t size = RING_SIZE_MIN; size < RING_SIZE_BLOCKING; size *= 4) {
        assert_int_equal(attach_rings(fixture), RING_GRANTED);
        assert_int_equal(fixture->reply.size, size);
        assert_int_equal(write_from_proxy(fixture, 0, size), size);
        size_t extra = write_from_proxy(fixture, size, 1);
        assert_true(ring_test_app_is_closed(&fixture->app));
        assert_socket_receives(fixture, 0, size + extra);
    }
    assert_int_equal(attach_rings(fixture), RING_GRANTED);
    assert_int_equal(fixture->reply.size, RING_SIZE_MAX);

    ring_test_app_close(&fixture->app, RING_APPLICATION);
    run_loop(fixture, 0);
    assert_true(budget_acquire(&fixture->budgets.large_bytes, MIB(15)));
    assert_int_equal(attach_rings(fixture), RING_GRANTED);
    assert_int_equal(write_from_proxy(fixture, 0, RING_SIZE_BLOCKING), RING_SIZE_BLOCKING);
    assert_int_equal(write_from_proxy(fixture, 0, 1), 0);
    assert_false(ring_test_app_is_closed(&fixture->app));
    budget_release(&fixture->budgets.large_bytes, MIB(15));
}

static void failed_residual_write_resets_the_connection(void **state)
{
    struct ring_conn_fixture *fixture = *state;
    assert_int_equal(attach_rings(fixture), RING_GRANTED);
    assert_int_equal(write_from_proxy(fixture, 0, 100), 100);
    /* Makes send() fail once while the connection stays up, as it does with ENOMEM. */
    int connection = dup(fixture->proxy_fd);
    int no_socket = eventfd(0, 0);
    assert_int_equal(dup2(no_socket, fixture->proxy_fd), fixture->proxy_fd);
    ring_conn_set_enable(fixture->rings, false);
    /* NOLINTNEXTLINE(clang-analyzer-unix.StdCLibraryFunctions): a failed call fails the test */
    assert_int_equal(dup2(connection, fixture->proxy_fd), fixture->proxy_fd);
    close(connection);
    close(no_socket);

    local_conn_close(fixture->conn);
    fixture->conn = nullptr;
    wait_for_fd(fixture->app_fd, POLLIN);
    assert_int_equal(read(fixture->app_fd, bytes, 1), -1);
    assert_int_equal(errno, ECONNRESET);
}

static void rejected_attach_is_counted_by_reason(void **state)
{
    struct ring_conn_fixture *fixture = *state;
    const uint64_t *reasons = fixture->account->stats.socket_streams;
    assert_int_equal(reasons[RING_NOT_REQUESTED], 1);
    ring_conn_set_enable(fixture->rings, false);
    assert_int_equal(attach_rings(fixture), RING_RETRY_LATER);
    assert_int_equal(reasons[RING_OFF], 1);

    ring_conn_set_enable(fixture->rings, true);
    assert_true(budget_acquire(&fixture->buffered, fixture->buffered.limit - 1));
    assert_int_equal(attach_rings(fixture), RING_RETRY_LATER);
    assert_int_equal(reasons[RING_NO_MEMORY], 1);
    budget_release(&fixture->buffered, fixture->buffered.limit - 1);
    assert_int_equal(attach_rings(fixture), RING_GRANTED);
}

static void socket_of_another_connection_does_not_match(void **state)
{
    struct ring_conn_fixture *fixture = *state;
    struct ring_conn_fixture other = {};
    struct ring_socket_info socket_info;
    connect_pair(&other);
    uint64_t netns_cookie = ring_socket_get_netns_cookie(fixture->proxy_fd);
    assert_false(ring_socket_info_query(fixture->app_fd, netns_cookie + 1, &socket_info));
    assert_true(ring_socket_info_query(other.app_fd, netns_cookie, &socket_info));
    assert_false(ring_conn_set_detach(fixture->rings, &socket_info, true));
    close(other.proxy_fd);
    close(other.app_fd);
}

static void attach_and_transfer(void *user)
{
    struct ring_conn_fixture *fixture = user;
    bool granted = attach_rings(fixture) == RING_GRANTED;
    allocations_set_paused(true);
    if (granted)
        ring_test_app_close(&fixture->app, RING_APPLICATION);
    write_to_socket(fixture, "still here");
    assert_proxy_reads(fixture, "still here");
    assert_int_equal(budget_get_used(&fixture->buffered), 0);
    allocations_set_paused(false);
}

static void allocation_failure_keeps_the_connection_on_its_socket(void **state)
{
    assert_true(allocations_fail_each(attach_and_transfer, *state) >= 4);
}

static void peek_returns_ring_bytes_in_place_after_socket_bytes(void **state)
{
    struct ring_conn_fixture *fixture = *state;
    write_to_socket(fixture, "socket");
    assert_int_equal(local_conn_peek(fixture->conn).iov_len, 0);
    assert_int_equal(attach_rings(fixture), RING_GRANTED);
    write_to_ring(fixture, "in place");
    run_loop(fixture, 0);
    assert_int_equal(local_conn_peek(fixture->conn).iov_len, 0);
    assert_int_equal(local_conn_read(fixture->conn, bytes, 6).len, 6);
    run_loop(fixture, 0);
    assert_int_equal(local_conn_peek(fixture->conn).iov_len, 8);
    assert_memory_equal(local_conn_peek(fixture->conn).iov_base, "in place", 8);
    assert_int_equal(local_conn_consume(fixture->conn, 3), IO_PROGRESS);
    assert_memory_equal(local_conn_peek(fixture->conn).iov_base, "place", 5);
    assert_int_equal(local_conn_consume(fixture->conn, 5), IO_WOULD_BLOCK);
    assert_int_equal(fixture->account->stats.ring_bytes, 8);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(socket_bytes_precede_ring_bytes_in_both_directions),
        TEST(peek_returns_ring_bytes_in_place_after_socket_bytes),
        TEST(idle_rings_are_released),
        TEST(stalled_ring_data_moves_to_the_socket),
        TEST(full_ring_is_not_stalled_while_the_socket_prefix_is_read),
        TEST(unintercepted_write_with_unknown_order_resets_the_connection),
        TEST(unintercepted_write_with_an_empty_ring_disables_rings),
        TEST(attach_can_be_repeated_after_the_library_timed_out),
        TEST(fin_follows_residual_bytes),
        TEST(graceful_close_is_deferred_until_residual_bytes_are_written),
        TEST(freeing_the_set_resets_a_deferred_close),
        TEST(failed_residual_write_resets_the_connection),
        TEST(max_ring_size_requires_free_budget),
        TEST(rejected_attach_is_counted_by_reason),
        TEST(socket_of_another_connection_does_not_match),
        TEST(allocation_failure_keeps_the_connection_on_its_socket),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
