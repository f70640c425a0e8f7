/* Tests the ring control server with two real worker threads, each of which has one connection. */
#include "net/fd_passing.h"
#include "net/socket.h"
#include "ring/ring_control_server.h"
#include "support/check.h"

#include <event2/event.h>
#include <poll.h>
#include <semaphore.h>
#include <unistd.h>

constexpr size_t WORKER_COUNT = 2;
constexpr int TIMEOUT_MS = 10000;

struct test_worker {
    struct ring_worker *ring_worker;
    struct worker_context context;
    struct account *account;
    struct local_conn *conn;
    int app_fd;
};

static struct loop loop;
static struct budget buffered;
static struct ring_budgets budgets;
static struct ring_worker ring_workers[WORKER_COUNT];
static struct test_worker workers[WORKER_COUNT];
static struct ring_control_server *server;
static struct message stall_message;
static sem_t stall_end;

static void ignore_readiness(void *, unsigned)
{
}

static bool start_worker(void *argument)
{
    struct test_worker *worker = argument;
    struct address address = address_from_ip((const uint8_t[]){127, 0, 0, 1}, 4, 0);
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    /* NOLINTNEXTLINE(clang-analyzer-unix.StdCLibraryFunctions): a failed call fails the test */
    if (bind(listener, &address.any, address_get_len(&address)) != 0 || listen(listener, 1) != 0)
        return false;
    address = socket_get_local_address(listener);
    worker->app_fd = socket(AF_INET, SOCK_STREAM, 0);
    /* NOLINTNEXTLINE(clang-analyzer-unix.StdCLibraryFunctions): a failed call fails the test */
    if (connect(worker->app_fd, &address.any, address_get_len(&address)) != 0)
        return false;
    int fd = accept4(listener, nullptr, nullptr, SOCK_NONBLOCK);
    close(listener);

    worker->context.loop = loop_thread_get_loop(worker->ring_worker->thread);
    worker->ring_worker->conns = ring_conn_set_new(worker->context.loop, &budgets);
    ring_conn_set_enable(worker->ring_worker->conns, true);
    worker->account = account_new(&worker->context, "route", "test");
    struct address client = socket_get_remote_address(fd);
    worker->conn = ring_conn_new(worker->ring_worker->conns, worker->account, fd, &client);
    return local_conn_start(worker->conn, ignore_readiness, nullptr);
}

static bool stop_worker(void *argument)
{
    struct test_worker *worker = argument;
    local_conn_abort(worker->conn);
    ring_conn_set_free(worker->ring_worker->conns);
    account_unref(worker->account);
    close(worker->app_fd);
    return true;
}

static bool uses_rings(void *argument)
{
    return local_conn_get_info(((struct test_worker *)argument)->conn).uses_rings;
}

static bool is_worker_on_rings(size_t index)
{
    return loop_thread_call(ring_workers[index].thread, uses_rings, &workers[index]);
}

static void wait_for_stall_end(struct message *)
{
    while (sem_wait(&stall_end) != 0)
        continue;
}

/* The worker handles no message until `stall_end` is posted. */
static void stall_worker(size_t index)
{
    message_init(&stall_message, wait_for_stall_end);
    loop_thread_post(ring_workers[index].thread, &stall_message);
}

static int set_up(void **)
{
    struct error err;
    loop_init(&loop, event_base_new(), 0);
    sem_init(&stall_end, 0, 0);
    buffered.limit = MIB(2);
    ring_budgets_init(&budgets, &buffered);
    for (size_t i = 0; i < WORKER_COUNT; i++) {
        ring_workers[i].thread = loop_thread_start("worker", (struct loop_idle_policy){}, &err);
        workers[i] = (struct test_worker){.ring_worker = &ring_workers[i]};
        assert_true(loop_thread_call(ring_workers[i].thread, start_worker, &workers[i]));
    }
    struct ring_control_settings settings = {.workers = ring_workers, .worker_count = WORKER_COUNT};
    server = ring_control_server_new(&loop, &settings, &err);
    assert_non_null(server);
    return 0;
}

static int tear_down(void **)
{
    ring_control_server_free(server);
    for (size_t i = 0; i < WORKER_COUNT; i++) {
        assert_false(is_worker_on_rings(i));
        loop_thread_stop(ring_workers[i].thread, stop_worker, &workers[i]);
    }
    assert_int_equal(budget_get_used(&buffered), 0);
    event_base_free(loop.base);
    return 0;
}

static void run_server(void)
{
    event_base_loop(loop.base, EVLOOP_ONCE | EVLOOP_NONBLOCK);
}

/* Returns the application's end of the control connection, once the request has been read. */
static int send_request(enum ring_request_kind kind, size_t index)
{
    int fds[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, fds), 0);
    struct ring_request request = {.version = RING_VERSION, .kind = kind};
    assert_int_equal(fd_passing_send(fds[0], &(struct iovec){&request, sizeof request}, 1,
                                     &workers[index].app_fd, 1),
                     sizeof request);
    ring_control_server_add_connection(server, fds[1]);
    run_server();
    return fds[0];
}

static bool has_reply(int fd, int timeout_ms)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, timeout_ms) > 0;
}

static void assert_status(int fd, enum ring_status expected)
{
    for (int elapsed_ms = 0; elapsed_ms < TIMEOUT_MS && !has_reply(fd, 1); elapsed_ms++)
        run_server();
    struct ring_reply reply;
    assert_int_equal(read(fd, &reply, sizeof reply), sizeof reply);
    assert_int_equal(reply.status, expected);
}

static void stalled_worker_delays_only_its_own_connections(void **)
{
    stall_worker(0);
    int delayed_fd = send_request(RING_ATTACH, 0);
    int other_fd = send_request(RING_ATTACH, 1);
    assert_status(other_fd, RING_GRANTED);
    assert_false(has_reply(delayed_fd, 0));
    sem_post(&stall_end);
    assert_status(delayed_fd, RING_GRANTED);
    close(delayed_fd);
    close(other_fd);
}

static void request_that_closes_before_its_task_runs_is_cancelled(void **)
{
    stall_worker(0);
    close(send_request(RING_ATTACH, 0));
    run_server();
    assert_false(ring_control_server_has_requests(server));
    sem_post(&stall_end);
    assert_false(is_worker_on_rings(0));
}

static void attach_is_rolled_back_if_its_reply_cannot_be_sent(void **)
{
    int fd = send_request(RING_ATTACH, 0);
    assert_true(is_worker_on_rings(0));
    close(fd);
    run_server();
    assert_false(is_worker_on_rings(0));
}

static void overloaded_worker_rejects_attaches_but_not_evictions(void **)
{
    stall_worker(0);
    for (int i = 0; i < 1024; i++) {
        close(send_request(RING_ATTACH, 0));
        run_server();
    }
    int fds[] = {send_request(RING_ATTACH, 0), send_request(RING_EVICT, 0)};
    assert_status(fds[0], RING_RETRY_LATER);
    sem_post(&stall_end);
    assert_status(fds[1], RING_GRANTED);
    close(fds[0]);
    close(fds[1]);
}

/* tear_down() makes the assertions. */
static void freeing_the_server_rolls_back_unfinished_attaches(void **)
{
    int fd = send_request(RING_ATTACH, 0);
    assert_true(is_worker_on_rings(0));
    close(fd);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(stalled_worker_delays_only_its_own_connections),
        TEST(request_that_closes_before_its_task_runs_is_cancelled),
        TEST(attach_is_rolled_back_if_its_reply_cannot_be_sent),
        TEST(overloaded_worker_rejects_attaches_but_not_evictions),
        TEST(freeing_the_server_rolls_back_unfinished_attaches),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
