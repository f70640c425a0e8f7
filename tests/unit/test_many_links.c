/* Concurrent setup of many links, and dormant links. Each handshake costs virtual time. */
#include "base/clock.h"
#include "base/log.h"
#include "net/socket.h"
#include "peer/dialer.h"
#include "peer/handshake/acceptor.h"
#include "peer/peer_set.h"
#include "support/check.h"
#include "support/virtual_clock.h"

#include <event2/event.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

constexpr int LINK_COUNT = 150;
constexpr int MAX_HANDSHAKES = 32;
constexpr int HANDSHAKE_MS = 1000;

struct many_links_node {
    struct budget links, windows, pinned;
    struct qp_quota qp_quota;
    struct handshake_limiter accept_limiter;
    _Atomic uint64_t handshake_failures;
    struct peer_settings settings;
};

static struct many_links_fixture {
    char directory[32];
    struct loop loop;
    struct many_links_node initiator, responder;
    struct endpoint endpoint;
    struct acceptor *acceptor;
    struct peer_manager *responder_manager, *initiator_managers[LINK_COUNT];
    struct dialer *dialers[LINK_COUNT];
    size_t initiator_count, dialer_count;
    uint64_t handshake_cost_ms; /* virtual time that each accepted handshake takes */
    size_t accepted_count;
    int idle_fds[2 * MAX_HANDSHAKES];
    size_t idle_fd_count;
} fixture;

static void on_peer(void *, struct handshake *handshake)
{
    virtual_clock_advance(fixture.handshake_cost_ms);
    fixture.accepted_count++;
    peer_manager_accept_link(fixture.responder_manager, handshake);
}

static void init_node(struct many_links_node *node, uint8_t incarnation)
{
    node->links.limit = SIZE_MAX;
    qp_quota_init(&node->qp_quota, &node->pinned);
    handshake_limiter_init(&node->accept_limiter);
    node->settings = (struct peer_settings){
        .name = "proxy",
        .incarnation = {{incarnation}},
        .transports = {.kinds = {TRANSPORT_TCP}, .count = 1},
        .features = LINK_FEATURES,
        .failover_ms = 3000,
        .resume_ms = 15000,
        .handshake_ms = HANDSHAKE_MS,
        .stream_window_bytes = MUX_INITIAL_WINDOW,
        .link_buffer_bytes = REPLAY_MEMORY_MIN,
        .links = &node->links,
        .windows = &node->windows,
        .qp_quota = &node->qp_quota,
        .accept_limiter = &node->accept_limiter,
        .handshake_failures = &node->handshake_failures,
    };
}

static int listen_on_unix_socket(struct endpoint *endpoint, const char *name)
{
    struct error err;
    endpoint->kind = ENDPOINT_UNIX;
    snprintf(endpoint->host, sizeof endpoint->host, "%s/%s", fixture.directory, name);
    int fd = socket_listen(endpoint, false, &err);
    assert_true(fd >= 0);
    return fd;
}

static int set_up(void **)
{
    struct error err;
    fixture = (struct many_links_fixture){.directory = "/tmp/sidelane-links-XXXXXX"};
    assert_non_null(mkdtemp(fixture.directory));
    loop_init(&fixture.loop, event_base_new(), 0);
    init_node(&fixture.initiator, 1);
    init_node(&fixture.responder, 2);
    fixture.responder_manager =
        peer_manager_new(&fixture.loop, &fixture.responder.settings, 0, nullptr, nullptr);
    fixture.acceptor =
        acceptor_new(fixture.loop.base, listen_on_unix_socket(&fixture.endpoint, "port"),
                     &fixture.responder.settings, MAX_HANDSHAKES, on_peer, nullptr, &err);
    assert_non_null(fixture.acceptor);
    return 0;
}

static int tear_down(void **)
{
    acceptor_free(fixture.acceptor);
    peer_manager_stop(fixture.responder_manager);
    peer_manager_free(fixture.responder_manager);
    for (size_t i = 0; i < fixture.initiator_count; i++)
        peer_manager_stop(fixture.initiator_managers[i]);
    for (size_t i = 0; i < fixture.dialer_count; i++)
        dialer_unref(fixture.dialers[i]);
    for (size_t i = 0; i < fixture.initiator_count; i++)
        peer_manager_free(fixture.initiator_managers[i]);
    for (size_t i = 0; i < fixture.idle_fd_count; i++)
        close(fixture.idle_fds[i]);
    assert_true(list_is_empty(&fixture.loop.deferred_tasks) &&
                list_is_empty(&fixture.loop.background_tasks));
    event_base_free(fixture.loop.base);
    remove_directory(fixture.directory);
    return 0;
}

static struct address address_from_endpoint(const struct endpoint *endpoint)
{
    struct address address;
    assert_true(endpoint_to_address(endpoint, &address));
    return address;
}

static struct peer_manager *add_proxy(void)
{
    struct peer_manager *manager =
        peer_manager_new(&fixture.loop, &fixture.initiator.settings, 0, nullptr, nullptr);
    assert_non_null(manager);
    fixture.initiator_managers[fixture.initiator_count++] = manager;
    return manager;
}

/* Each dialer expects a different identity, so that no two share a link. */
static struct dialer *start_dialer(struct peer_manager *manager, const struct endpoint *endpoint)
{
    char identity[16];
    struct address address = address_from_endpoint(endpoint);
    snprintf(identity, sizeof identity, "%zu", fixture.dialer_count);
    struct dialer *dialer = dialer_acquire(&manager->dialer_set, &address, identity);
    assert_non_null(dialer);
    fixture.dialers[fixture.dialer_count++] = dialer;
    return dialer;
}

static size_t count_usable_links(void)
{
    size_t count = 0;
    for (size_t i = 0; i < fixture.dialer_count; i++) {
        const struct link *link = dialer_get_link(fixture.dialers[i]);
        count += link != nullptr && link_is_usable(link);
    }
    return count;
}

/* Returns the elapsed time in milliseconds. */
static uint64_t wait_for_links(size_t count)
{
    uint64_t started_ms = clock_now_ms();
    while (count_usable_links() < count) {
        assert_true(clock_now_ms() - started_ms < 60000);
        virtual_clock_run(&fixture.loop, 1);
    }
    return clock_now_ms() - started_ms;
}

static void assert_few_handshakes_are_repeated(void)
{
    assert_in_range(wait_for_links(LINK_COUNT), 0,
                    LINK_COUNT * fixture.handshake_cost_ms + 2 * (uint64_t)HANDSHAKE_MS);
    assert_in_range(fixture.accepted_count, LINK_COUNT, LINK_COUNT + LINK_COUNT / 20);
}

static void one_proxy_with_many_peers_loses_no_handshake_on_a_slow_machine(void **)
{
    struct peer_manager *manager = add_proxy();
    fixture.handshake_cost_ms = 40;
    for (size_t i = 0; i < LINK_COUNT; i++)
        start_dialer(manager, &fixture.endpoint);
    assert_few_handshakes_are_repeated();
    assert_int_equal(fixture.responder.handshake_failures, 0);
}

static void separate_initiators_connect_at_a_steady_rate_on_a_slow_machine(void **)
{
    fixture.handshake_cost_ms = 40;
    for (size_t i = 0; i < LINK_COUNT; i++)
        start_dialer(add_proxy(), &fixture.endpoint);
    assert_few_handshakes_are_repeated();
}

static void overloaded_peer_is_reported_as_refusing_not_unreachable(void **)
{
    struct dialer *dialer = start_dialer(add_proxy(), &fixture.endpoint);
    for (uint32_t ms = 0; ms < HANDSHAKE_MS + 50; ms++) {
        /* Keeps the responder's limiter saturated. */
        struct handshake_permit permit =
            handshake_limiter_acquire_permit(&fixture.responder.accept_limiter);
        while (handshake_limiter_get_delay_ms(&fixture.responder.accept_limiter) == 0)
            permit = handshake_limiter_acquire_permit(&fixture.responder.accept_limiter);
        handshake_permit_record_response(&permit);
        virtual_clock_run(&fixture.loop, 1);
    }
    assert_int_equal(fixture.accepted_count, 0);
    assert_true(dialer_is_refused(dialer));
}

static void stalled_unauthenticated_clients_do_not_block_peers(void **)
{
    struct address address = address_from_endpoint(&fixture.endpoint);
    for (; fixture.idle_fd_count < COUNT_OF(fixture.idle_fds); fixture.idle_fd_count++) {
        int fd = fixture.idle_fds[fixture.idle_fd_count] = socket_connect(&address);
        assert_true(fd >= 0);
        if (fixture.idle_fd_count % 4 != 0)
            assert_int_equal(write(fd, "S", 1), 1);
        virtual_clock_run(&fixture.loop, 1);
    }
    struct peer_manager *manager = add_proxy();
    for (size_t i = 0; i < LINK_COUNT; i++)
        start_dialer(manager, &fixture.endpoint);
    assert_in_range(wait_for_links(LINK_COUNT), 0, HANDSHAKE_MS / 2);
}

static void unresponsive_peers_delay_a_responsive_one_only_briefly(void **)
{
    struct endpoint unresponsive;
    struct peer_manager *manager = add_proxy();
    fixture.idle_fds[fixture.idle_fd_count++] =
        listen_on_unix_socket(&unresponsive, "unresponsive");
    for (size_t i = 0; i < LINK_COUNT - 1; i++)
        start_dialer(manager, &unresponsive);
    virtual_clock_run(&fixture.loop, 1);
    start_dialer(manager, &fixture.endpoint);
    assert_in_range(wait_for_links(1), 1, 800);
}

static void ignore_change(void *)
{
}

/* virtual_clock_run() would not return while the other dialers keep the loop busy. */
static void run_loop_iteration(void)
{
    event_base_loop(fixture.loop.base, EVLOOP_ONCE | EVLOOP_NONBLOCK);
    (void)loop_finish_iteration(&fixture.loop);
    virtual_clock_advance(1);
}

static void peer_with_waiting_clients_is_dialed_first(void **)
{
    struct peer_manager *manager = add_proxy();
    struct balancer_attempts attempts = {};
    fixture.handshake_cost_ms = 40;
    for (size_t i = 0; i < LINK_COUNT; i++)
        start_dialer(manager, &fixture.endpoint);
    uint64_t deadline_ms = clock_now_ms() + 600000;
    while (count_usable_links() == 0 && clock_now_ms() < deadline_ms)
        run_loop_iteration();
    struct peer_set *set =
        peer_set_new(manager, &fixture.endpoint, 1, nullptr, ignore_change, nullptr);
    assert_non_null(set);
    while (peer_set_pick_mux(set, &attempts) == nullptr && count_usable_links() < LINK_COUNT) {
        assert_true(clock_now_ms() < deadline_ms);
        peer_set_wait_for_link(set);
        run_loop_iteration();
    }
    peer_set_free(set);
    assert_in_range(count_usable_links(), 1, LINK_COUNT / 3);
}

static void limiter_stall_timeout_tracks_the_last_setup_time(void **)
{
    struct handshake_limiter *limiter = &fixture.initiator.accept_limiter;
    struct handshake_permit permits[HANDSHAKE_CONCURRENCY_MAX];
    for (size_t i = 0; i < HANDSHAKE_CONCURRENCY_MAX; i++) {
        assert_int_equal(handshake_limiter_get_delay_ms(limiter), 0);
        permits[i] = handshake_limiter_acquire_permit(limiter);
    }
    assert_int_not_equal(handshake_limiter_get_delay_ms(limiter), 0);
    virtual_clock_advance(300);
    handshake_permit_complete(&permits[0]);
    assert_int_equal(handshake_limiter_get_delay_ms(limiter), 0);
    permits[0] = handshake_limiter_acquire_permit(limiter);
    virtual_clock_advance(599);
    assert_int_not_equal(handshake_limiter_get_delay_ms(limiter), 0);
    virtual_clock_advance(1);
    assert_int_equal(handshake_limiter_get_delay_ms(limiter), 0);

    /* Cancelling a permit of an earlier generation does not decrement active_count. */
    for (size_t i = 0; i < HANDSHAKE_CONCURRENCY_MAX; i++) {
        (void)handshake_limiter_acquire_permit(limiter);
        handshake_permit_cancel(&permits[i]);
    }
    assert_int_not_equal(handshake_limiter_get_delay_ms(limiter), 0);
}

static void limiter_counts_slow_peers_that_have_responded(void **)
{
    struct handshake_limiter *limiter = &fixture.initiator.accept_limiter;
    struct handshake_permit permits[HANDSHAKE_CONCURRENCY_MAX];
    for (size_t i = 0; i < HANDSHAKE_CONCURRENCY_MAX; i++)
        permits[i] = handshake_limiter_acquire_permit(limiter);
    virtual_clock_advance(400);
    assert_int_equal(handshake_limiter_get_delay_ms(limiter), 0);
    for (size_t i = 0; i < HANDSHAKE_CONCURRENCY_MAX; i++)
        handshake_permit_record_response(&permits[i]);
    virtual_clock_advance(900);
    assert_int_not_equal(handshake_limiter_get_delay_ms(limiter), 0);

    /* Setups that take over 1 s reduce max_concurrent. */
    for (size_t i = 0; i < HANDSHAKE_CONCURRENCY_MAX; i++)
        handshake_permit_complete(&permits[i]);
    size_t permit_count = 0;
    for (; handshake_limiter_get_delay_ms(limiter) == 0; permit_count++)
        (void)handshake_limiter_acquire_permit(limiter);
    assert_int_equal(permit_count, 2);
}

static struct link *start_links_on(enum transport_kind kind, size_t count)
{
    peer_manager_stop(fixture.responder_manager);
    peer_manager_free(fixture.responder_manager);
    fixture.initiator.settings.transports.kinds[0] =
        fixture.responder.settings.transports.kinds[0] = kind;
    fixture.responder_manager =
        peer_manager_new(&fixture.loop, &fixture.responder.settings, 0, nullptr, nullptr);
    struct peer_manager *manager = add_proxy();
    for (size_t i = 0; i < count; i++)
        start_dialer(manager, &fixture.endpoint);
    wait_for_links(count);
    return dialer_get_link(fixture.dialers[0]);
}

static void advance_time_ms(uint64_t ms)
{
    virtual_clock_run_in_steps(&fixture.loop, ms, 50);
}

static size_t count_list_nodes(const struct list *list)
{
    size_t length = 0;
    list_for_each (node, list)
        length++;
    return length;
}

static void idle_links_have_no_poller_or_tick_and_wake_immediately(void **)
{
    struct link *link = start_links_on(TRANSPORT_SHM, 20);
    const struct link_runner_set *runner_set = fixture.initiator_managers[0]->dialer_set.runner_set;
    advance_time_ms(5000);
    for (size_t i = 0; i < 200; i++) {
        virtual_clock_run(&fixture.loop, 100);
        assert_in_range(count_list_nodes(&runner_set->active), 0, 1);
        assert_in_range(count_list_nodes(&fixture.loop.pollers), 0, 2);
    }
    mux_write_padding(link_get_mux(link), KIB(64));
    virtual_clock_run(&fixture.loop, 1);
    assert_true(mux_get_state(link_get_mux(link))->acked >= KIB(64) - MUX_ACK_BYTES);
    assert_false(list_is_empty(&runner_set->active));
}

/* Includes the pages that only the peer has mapped. */
static size_t count_resident_log_pages(struct link *link)
{
    struct replay_memory log = link_get_transport_setup(link, nullptr).replay;
    unsigned char present[REPLAY_MEMORY_MIN / 4096] = {};
    size_t count = 0;
    assert_int_equal(mincore(log.memory, log.size, present), 0);
    for (size_t i = 0; i < sizeof present; i++)
        count += present[i] & 1U;
    return count;
}

static void check_replay_log_is_released(enum transport_kind kind, size_t repeat_count)
{
    struct link *link = start_links_on(kind, 1);
    for (size_t i = 0; i < repeat_count; i++) {
        mux_write_padding(link_get_mux(link), KIB(20) + i);
        virtual_clock_run(&fixture.loop, 1);
        assert_int_not_equal(count_resident_log_pages(link), 0);
        advance_time_ms(3500);
        assert_int_equal(count_resident_log_pages(link), 0);
    }
    struct link_report report;
    assert_ptr_equal(dialer_get_link(fixture.dialers[0]), link);
    link_fill_report(link, &report);
    assert_int_equal(report.counters.failovers, 0);
    assert_int_equal(mux_get_state(link_get_mux(link))->acked,
                     mux_get_state(link_get_mux(link))->written);
}

static void idle_tcp_link_releases_its_replay_log(void **)
{
    check_replay_log_is_released(TRANSPORT_TCP, 2);
}

static void idle_shm_link_releases_its_replay_log_more_than_256_times(void **)
{
    check_replay_log_is_released(TRANSPORT_SHM, 260);
}

#define FIXTURE_TEST(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        FIXTURE_TEST(one_proxy_with_many_peers_loses_no_handshake_on_a_slow_machine),
        FIXTURE_TEST(separate_initiators_connect_at_a_steady_rate_on_a_slow_machine),
        FIXTURE_TEST(overloaded_peer_is_reported_as_refusing_not_unreachable),
        FIXTURE_TEST(stalled_unauthenticated_clients_do_not_block_peers),
        FIXTURE_TEST(unresponsive_peers_delay_a_responsive_one_only_briefly),
        FIXTURE_TEST(peer_with_waiting_clients_is_dialed_first),
        FIXTURE_TEST(limiter_stall_timeout_tracks_the_last_setup_time),
        FIXTURE_TEST(idle_links_have_no_poller_or_tick_and_wake_immediately),
        FIXTURE_TEST(idle_tcp_link_releases_its_replay_log),
        FIXTURE_TEST(idle_shm_link_releases_its_replay_log_more_than_256_times),
        FIXTURE_TEST(limiter_counts_slow_peers_that_have_responded),
    };
    log_configure(LOG_LEVEL_ERROR, LOG_FORMAT_TEXT);
    virtual_clock_start();
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
