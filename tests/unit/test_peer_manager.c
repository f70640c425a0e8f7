/* One worker's peer_manager on a virtual clock. The test is the remote side of each handshake, over
 * Unix sockets, which deliver synchronously. */
#include "base/log.h"
#include "base/string_util.h"
#include "net/socket.h"
#include "peer/handshake/acceptor.h"
#include "peer/peer_set.h"
#include "support/allocations.h"
#include "support/check.h"
#include "support/virtual_clock.h"

#include <event2/event.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

constexpr int LISTENER_COUNT = 3;
constexpr int SOCKETS_MAX = 16;
constexpr int WORKER = 5;
constexpr int REDIAL_MS = 1001; /* the maximum backoff, including jitter */

struct peer_manager_fixture {
    char directory[32];
    struct loop loop;
    struct budget links, windows, pinned;
    struct qp_quota qp_quota;
    _Atomic uint64_t handshake_failures;
    struct peer_settings settings;
    struct peer_manager *manager;
    struct peer_set *set;
    size_t change_count;
    struct endpoint endpoints[LISTENER_COUNT];
    int listeners[LISTENER_COUNT];
    int sockets[SOCKETS_MAX];
    size_t socket_count;
    const char *identity; /* the authenticated identity of the next accepted handshake */
};

static int set_up(void **state)
{
    struct peer_manager_fixture *fixture = *state = malloc(sizeof *fixture);
    assert_non_null(fixture);
    *fixture = (struct peer_manager_fixture){
        .directory = "/tmp/sidelane-peers-XXXXXX",
        .links.limit = 8,
        .identity = "",
        .settings = {.name = "local",
                     .incarnation = {{1}},
                     .features = LINK_FEATURES,
                     .transports = {.kinds = {TRANSPORT_TCP}, .count = 1},
                     .failover_ms = 30000,
                     .resume_ms = 60000,
                     .handshake_ms = 5000,
                     .stream_window_bytes = MUX_INITIAL_WINDOW,
                     .link_buffer_bytes = REPLAY_MEMORY_MIN,
                     .links = &fixture->links,
                     .windows = &fixture->windows,
                     .qp_quota = &fixture->qp_quota,
                     .handshake_failures = &fixture->handshake_failures},
    };
    qp_quota_init(&fixture->qp_quota, &fixture->pinned);
    assert_non_null(mkdtemp(fixture->directory));
    for (size_t i = 0; i < LISTENER_COUNT; i++) {
        struct error err;
        fixture->endpoints[i].kind = ENDPOINT_UNIX;
        snprintf(fixture->endpoints[i].host, sizeof fixture->endpoints[i].host, "%s/%zu",
                 fixture->directory, i);
        fixture->listeners[i] = socket_listen(&fixture->endpoints[i], false, &err);
        assert_true(fixture->listeners[i] >= 0);
    }
    loop_init(&fixture->loop, event_base_new(), 0);
    fixture->manager =
        peer_manager_new(&fixture->loop, &fixture->settings, WORKER, nullptr, nullptr);
    assert_non_null(fixture->manager);
    return 0;
}

static void stop_manager(struct peer_manager_fixture *fixture)
{
    if (fixture->manager == nullptr)
        return;
    peer_manager_stop(fixture->manager);
    peer_set_free(fixture->set);
    peer_manager_free(fixture->manager);
    fixture->manager = nullptr;
    fixture->set = nullptr;
    assert_int_equal(budget_get_used(&fixture->links), 0);
    assert_true(list_is_empty(&fixture->loop.deferred_tasks) &&
                list_is_empty(&fixture->loop.pollers));
}

static int tear_down(void **state)
{
    struct peer_manager_fixture *fixture = *state;
    stop_manager(fixture);
    for (size_t i = 0; i < LISTENER_COUNT; i++)
        close(fixture->listeners[i]);
    for (size_t i = 0; i < fixture->socket_count; i++)
        close(fixture->sockets[i]);
    event_base_free(fixture->loop.base);
    remove_directory(fixture->directory);
    free(fixture);
    return 0;
}

static void run_loop_ms(struct peer_manager_fixture *fixture, uint64_t ms)
{
    virtual_clock_run(&fixture->loop, ms);
}

static int track_socket(struct peer_manager_fixture *fixture, int fd)
{
    assert_true(fd >= 0 && fixture->socket_count < SOCKETS_MAX);
    /* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): an assertion bounds the index */
    fixture->sockets[fixture->socket_count++] = fd;
    return fd;
}

static struct hello make_hello(uint8_t incarnation, uint8_t link, uint32_t generation)
{
    return (struct hello){.version_min = HELLO_VERSION,
                          .version_max = HELLO_VERSION,
                          .features = LINK_FEATURES_REQUIRED,
                          .name = "remote",
                          .incarnation = {{incarnation}},
                          .link = {{link}},
                          .generation = generation,
                          .transports = {.kinds = {TRANSPORT_TCP}, .count = 1}};
}

static void write_hello(int fd, const struct hello *hello)
{
    uint8_t bytes[HELLO_SIZE_MAX];
    size_t len = hello_encode(hello, bytes);
    assert_int_equal(write(fd, bytes, len), len);
}

static struct hello read_hello(int fd)
{
    uint8_t bytes[HELLO_SIZE_MAX];
    struct hello hello;
    struct error err;
    /* NOLINTNEXTLINE(clang-analyzer-unix.StdCLibraryFunctions): a failed call fails the test */
    assert_int_equal(recv(fd, bytes, HELLO_PREFIX_SIZE, MSG_PEEK), HELLO_PREFIX_SIZE);
    size_t size = hello_parse_size(bytes);
    assert_int_equal(recv(fd, bytes, size, 0), size);
    assert_true(hello_decode(cursor_from_bytes(bytes, size), &hello, &err));
    return hello;
}

static bool was_closed(int fd)
{
    uint8_t bytes[KIB(4)];
    ssize_t received = 1;
    while (received > 0)
        received = recv(fd, bytes, sizeof bytes, 0);
    return received == 0;
}

/* Returns the number of reports. */
static size_t get_first_report(struct peer_manager_fixture *fixture, struct link_report *out)
{
    struct buffer reports = {};
    allocations_set_paused(true);
    peer_manager_append_reports(fixture->manager, &reports);
    allocations_set_paused(false);
    size_t count = reports.len / sizeof *out;
    *out = (struct link_report){};
    if (count > 0)
        memcpy(out, reports.data, sizeof *out);
    buffer_free(&reports);
    return count;
}

static struct link_report get_only_report(struct peer_manager_fixture *fixture)
{
    struct link_report report;
    assert_int_equal(get_first_report(fixture, &report), 1);
    return report;
}

/* Accepting. */

static void on_accepted_handshake(void *user, struct handshake *handshake,
                                  enum handshake_outcome outcome, const struct error *)
{
    struct peer_manager_fixture *fixture = user;
    struct identity *identity = (struct identity *)&handshake_get_result(handshake)->identity;
    assert_int_equal(outcome, HANDSHAKE_DONE);
    string_copy(identity->names, sizeof identity->names, fixture->identity);
    peer_manager_accept_link(fixture->manager, handshake);
    handshake_free(handshake);
}

/* Returns the response. The connection is the last of fixture->sockets. */
static struct hello connect_with_hello(struct peer_manager_fixture *fixture, struct hello hello)
{
    int fds[2];
    struct handshake_setup setup = {.base = fixture->loop.base,
                                    .settings = &fixture->settings,
                                    .on_done = on_accepted_handshake,
                                    .user = fixture};
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds), 0);
    assert_non_null(handshake_accept(&setup, fds[0]));
    write_hello(track_socket(fixture, fds[1]), &hello);
    run_loop_ms(fixture, 1);
    return read_hello(fds[1]);
}

static void resume_replaces_the_connection_of_the_same_link(void **state)
{
    struct peer_manager_fixture *fixture = *state;
    struct hello response = connect_with_hello(fixture, make_hello(2, 7, 0));
    assert_int_equal(response.status, HELLO_ACCEPTED);
    assert_int_equal(response.link.bytes[0], 7);
    assert_int_equal(response.worker, WORKER);
    assert_int_equal(get_only_report(fixture).counters.resumes, 0);

    assert_int_equal(connect_with_hello(fixture, make_hello(2, 7, 3)).status, HELLO_ACCEPTED);
    assert_int_equal(get_only_report(fixture).counters.resumes, 1);
    assert_true(was_closed(fixture->sockets[0]));
    assert_false(was_closed(fixture->sockets[1]));
}

static void stale_resume_is_refused_and_keeps_the_link(void **state)
{
    struct peer_manager_fixture *fixture = *state;
    connect_with_hello(fixture, make_hello(2, 7, 0));
    connect_with_hello(fixture, make_hello(2, 7, 3));
    for (uint32_t generation = 2; generation <= 3; generation++) {
        struct hello response = connect_with_hello(fixture, make_hello(2, 7, generation));
        assert_int_equal(response.status, HELLO_REFUSED);
        assert_contains(response.refusal, "a later connection");
    }
    assert_int_equal(get_only_report(fixture).counters.resumes, 1);
    assert_false(was_closed(fixture->sockets[1]));
}

static void resume_needs_the_same_link_incarnation_and_identity(void **state)
{
    struct peer_manager_fixture *fixture = *state;
    fixture->identity = "a.example";
    connect_with_hello(fixture, make_hello(2, 7, 0));
    assert_int_equal(connect_with_hello(fixture, make_hello(2, 8, 1)).status, HELLO_UNKNOWN_LINK);
    assert_int_equal(connect_with_hello(fixture, make_hello(3, 7, 1)).status, HELLO_UNKNOWN_LINK);
    fixture->identity = "b.example";
    assert_int_equal(connect_with_hello(fixture, make_hello(2, 7, 1)).status, HELLO_UNKNOWN_LINK);
    assert_false(was_closed(fixture->sockets[0]));
    fixture->identity = "a.example";
    assert_int_equal(connect_with_hello(fixture, make_hello(2, 7, 1)).status, HELLO_ACCEPTED);
}

static void max_links_refuses_new_links_but_not_resumes(void **state)
{
    struct peer_manager_fixture *fixture = *state;
    fixture->links.limit = 1;
    connect_with_hello(fixture, make_hello(2, 7, 0));
    struct hello response = connect_with_hello(fixture, make_hello(2, 8, 0));
    assert_int_equal(response.status, HELLO_REFUSED);
    assert_contains(response.refusal, "max_links");
    assert_int_equal(connect_with_hello(fixture, make_hello(2, 7, 1)).status, HELLO_ACCEPTED);
}

static void link_is_freed_after_the_resume_timeout(void **state)
{
    struct peer_manager_fixture *fixture = *state;
    stop_manager(fixture);
    fixture->settings.failover_ms = fixture->settings.resume_ms = 400;
    fixture->manager =
        peer_manager_new(&fixture->loop, &fixture->settings, WORKER, nullptr, nullptr);
    connect_with_hello(fixture, make_hello(2, 7, 0));
    run_loop_ms(fixture, 400);
    assert_int_equal(budget_get_used(&fixture->links), 1);
    run_loop_ms(fixture, 101);
    assert_int_equal(budget_get_used(&fixture->links), 0);
    assert_int_equal(connect_with_hello(fixture, make_hello(2, 7, 1)).status, HELLO_UNKNOWN_LINK);
}

/* Dialing. */

struct incoming_dial {
    int fd;
    struct hello hello;
};

static void on_change(void *user)
{
    ((struct peer_manager_fixture *)user)->change_count++;
}

static void start_set(struct peer_manager_fixture *fixture, size_t count)
{
    fixture->set =
        peer_set_new(fixture->manager, fixture->endpoints, count, nullptr, on_change, fixture);
    assert_non_null(fixture->set);
    peer_set_wait_for_link(fixture->set);
}

/* Returns -1 if no connection arrives within REDIAL_MS. */
static int wait_for_connection(struct peer_manager_fixture *fixture, size_t listener_index)
{
    int fd = -1;
    for (size_t ms = 0; ms <= REDIAL_MS && fd < 0; ms++) {
        run_loop_ms(fixture, 1);
        fd = accept4(fixture->listeners[listener_index], nullptr, nullptr, SOCK_NONBLOCK);
    }
    return fd;
}

static struct incoming_dial wait_for_dial(struct peer_manager_fixture *fixture,
                                          size_t listener_index)
{
    int fd = track_socket(fixture, wait_for_connection(fixture, listener_index));
    return (struct incoming_dial){.fd = fd, .hello = read_hello(fd)};
}

static void send_response(struct peer_manager_fixture *fixture, const struct incoming_dial *dial,
                          struct hello hello)
{
    hello.link = dial->hello.link;
    write_hello(dial->fd, &hello);
    run_loop_ms(fixture, 1);
}

static struct incoming_dial accept_dial(struct peer_manager_fixture *fixture, size_t listener_index)
{
    struct incoming_dial dial = wait_for_dial(fixture, listener_index);
    struct hello hello = make_hello(2, 0, 0);
    hello.worker = 9;
    send_response(fixture, &dial, hello);
    return dial;
}

static struct incoming_dial close_and_wait_for_redial(struct peer_manager_fixture *fixture,
                                                      const struct incoming_dial *dial)
{
    shutdown(dial->fd, SHUT_WR);
    return wait_for_dial(fixture, 0);
}

static struct hello make_refusal(enum hello_status status)
{
    struct hello hello;
    hello_init_refusal(&hello, status, "not now");
    return hello;
}

static struct mux *pick_mux(struct peer_manager_fixture *fixture)
{
    return peer_set_pick_mux(fixture->set, &(struct balancer_attempts){});
}

static void disconnected_link_resumes_with_a_higher_generation_per_attempt(void **state)
{
    struct peer_manager_fixture *fixture = *state;
    start_set(fixture, 1);
    struct incoming_dial first = accept_dial(fixture, 0);
    struct mux *mux = pick_mux(fixture);
    assert_int_equal(first.hello.generation, 0);
    assert_non_null(mux);

    struct incoming_dial second = close_and_wait_for_redial(fixture, &first);
    assert_memory_equal(&second.hello.link, &first.hello.link, sizeof first.hello.link);
    assert_int_equal(second.hello.generation, 1);
    assert_int_equal(second.hello.worker, 9);
    assert_int_equal(get_only_report(fixture).state, LINK_RESUMING);
    assert_null(pick_mux(fixture));

    send_response(fixture, &second, make_refusal(HELLO_REFUSED));
    assert_int_equal(accept_dial(fixture, 0).hello.generation, 2);
    assert_ptr_equal(pick_mux(fixture), mux);
    assert_int_equal(get_only_report(fixture).counters.resumes, 1);
}

static void check_new_link_is_created(struct peer_manager_fixture *fixture, struct hello response,
                                      const char *cause)
{
    start_set(fixture, 1);
    struct incoming_dial first = accept_dial(fixture, 0);
    struct incoming_dial second = close_and_wait_for_redial(fixture, &first);
    send_response(fixture, &second, response);
    struct link_report report = get_only_report(fixture);
    assert_int_equal(report.state, LINK_CONNECTING);
    assert_contains(report.reason, cause);

    struct incoming_dial third = accept_dial(fixture, 0);
    assert_int_equal(third.hello.generation, 0);
    assert_memory_not_equal(&third.hello.link, &first.hello.link, sizeof first.hello.link);
    report = get_only_report(fixture);
    assert_int_equal(report.state, LINK_UP);
    assert_int_equal(report.counters.failovers, 1); /* counters accumulate across links */
}

static void link_unknown_to_the_peer_is_replaced(void **state)
{
    check_new_link_is_created(*state, make_refusal(HELLO_UNKNOWN_LINK), "the peer has restarted");
}

static void link_is_not_resumed_with_another_process(void **state)
{
    check_new_link_is_created(*state, make_hello(3, 0, 0), "a different peer responds");
}

static size_t reset_count;

static void count_reset(struct mux_stream *stream, const struct mux_reset *reset)
{
    assert_int_equal(reset->reason, MUX_LINK_LOST);
    assert_contains(reset->text, "the peer has restarted");
    mux_stream_close(stream, nullptr);
    reset_count++;
}

static void streams_of_a_lost_link_are_reset_over_several_iterations(void **state)
{
    static const struct mux_stream_events events = {.on_reset = count_reset};
    static struct mux_stream streams[1000];
    struct peer_manager_fixture *fixture = *state;
    start_set(fixture, 1);
    struct incoming_dial first = accept_dial(fixture, 0);
    for (size_t i = 0; i < COUNT_OF(streams); i++) {
        mux_stream_init(&streams[i], &events);
        assert_true(mux_stream_open(&streams[i], pick_mux(fixture),
                                    &(struct mux_open_params){.service = "s"}));
    }
    struct hello refusal = make_refusal(HELLO_UNKNOWN_LINK);
    write_hello(close_and_wait_for_redial(fixture, &first).fd, &refusal);

    for (size_t iteration = 0; iteration < COUNT_OF(streams) && reset_count < COUNT_OF(streams);
         iteration++) {
        size_t before = reset_count;
        event_base_loop(fixture->loop.base, EVLOOP_NONBLOCK);
        (void)loop_finish_iteration(&fixture->loop);
        assert_in_range(reset_count - before, 0, COUNT_OF(streams) / 5);
    }
    assert_int_equal(reset_count, COUNT_OF(streams));
    assert_int_equal(accept_dial(fixture, 0).hello.generation, 0);
    assert_non_null(pick_mux(fixture));
}

static void refusal_is_reported_and_retried(void **state)
{
    struct peer_manager_fixture *fixture = *state;
    struct error cause;
    start_set(fixture, 1);
    struct incoming_dial dial = wait_for_dial(fixture, 0);
    send_response(fixture, &dial, make_refusal(HELLO_REFUSED));
    peer_set_format_failure(fixture->set, &cause);
    assert_contains(cause.text, "/0: the peer refuses the link: not now");
    assert_int_equal(fixture->change_count, 0);
    accept_dial(fixture, 0);
    assert_true(fixture->change_count > 0);
    assert_non_null(pick_mux(fixture));
    assert_int_equal(fixture->handshake_failures, 0);
}

static void no_peer_is_dialed_while_max_links_is_reached(void **state)
{
    struct peer_manager_fixture *fixture = *state;
    fixture->links.limit = 0;
    start_set(fixture, 1);
    assert_int_equal(wait_for_connection(fixture, 0), -1);
    struct link_report report = get_only_report(fixture);
    assert_contains(report.reason, "max_links");
    fixture->links.limit = 1;
    accept_dial(fixture, 0);
    assert_non_null(pick_mux(fixture));
}

static void link_has_the_features_that_both_hellos_set(void **state)
{
    struct peer_manager_fixture *fixture = *state;
    struct address address;
    struct hello hello = make_hello(2, 7, 0);
    const uint64_t common = LINK_FEATURES_REQUIRED | UINT64_C(1) << 63;
    const uint64_t local = common | 0x80;
    stop_manager(fixture);
    fixture->settings.features = local;
    hello.features = common | 0x10;
    fixture->manager =
        peer_manager_new(&fixture->loop, &fixture->settings, WORKER, nullptr, nullptr);
    assert_int_equal(connect_with_hello(fixture, hello).features, local);
    struct handshake_result initiator = {.hello = hello};
    const struct link_runner *responder =
        link_runner_set_find_resumable(fixture->manager->dialer_set.runner_set, &initiator);
    assert_int_equal(link_get_features(responder->link), common);

    assert_true(endpoint_to_address(&fixture->endpoints[0], &address));
    struct dialer *dialer = dialer_acquire(&fixture->manager->dialer_set, &address, nullptr);
    struct incoming_dial dial = wait_for_dial(fixture, 0);
    assert_int_equal(dial.hello.features, local);
    send_response(fixture, &dial, hello);
    assert_int_equal(link_get_features(dialer_get_link(dialer)), common);
    dialer_unref(dialer);
}

static void response_without_the_required_features_is_a_refusal(void **state)
{
    struct peer_manager_fixture *fixture = *state;
    struct hello hello = make_hello(2, 0, 0);
    hello.features = 0;
    start_set(fixture, 1);
    struct incoming_dial dial = wait_for_dial(fixture, 0);
    send_response(fixture, &dial, hello);
    assert_null(pick_mux(fixture));
    assert_contains(get_only_report(fixture).reason, "upgrade the peer from 0.1.0 to 0.2.0 first");
    assert_false(peer_set_is_unreachable(fixture->set)); /* so no cleartext fallback */
}

static void fail_on_peer(void *, struct handshake *)
{
    fail();
}

static void initiator_that_lacks_any_required_feature_is_refused(void **state)
{
    static constexpr unsigned required_bits[] = {0, 1, 2, 3, 5, 6, 8};
    struct peer_manager_fixture *fixture = *state;
    struct error err;
    struct address address;
    assert_true(endpoint_to_address(&fixture->endpoints[0], &address));
    struct acceptor *acceptor = acceptor_new(fixture->loop.base, dup(fixture->listeners[0]),
                                             &fixture->settings, 4, fail_on_peer, nullptr, &err);
    for (size_t i = 0; i < COUNT_OF(required_bits); i++) {
        struct hello hello = make_hello(2, 7, 0);
        hello.features = LINK_FEATURES & ~(UINT64_C(1) << required_bits[i]);
        int fd = track_socket(fixture, socket_connect(&address));
        write_hello(fd, &hello);
        run_loop_ms(fixture, 5);
        struct hello response = read_hello(fd);
        assert_int_equal(response.status, HELLO_REFUSED);
        assert_contains(response.refusal, "upgrade the peer from 0.1.0 to 0.2.0 first");
    }
    acceptor_free(acceptor);
}

/* Picking. */

static void usable_peers_are_picked_round_robin_and_a_refusing_one_is_ejected(void **state)
{
    struct peer_manager_fixture *fixture = *state;
    struct balancer_attempts attempts = {};
    start_set(fixture, 3);
    assert_null(pick_mux(fixture));
    accept_dial(fixture, 0);
    accept_dial(fixture, 2);
    struct mux *first = peer_set_pick_mux(fixture->set, &attempts);
    struct mux *last = pick_mux(fixture);
    assert_true(first != nullptr && last != nullptr && first != last);

    struct peer_ejection_report report;
    assert_true(
        peer_set_record_outcome(fixture->set, attempts.ids[0], OUTCOME_REFUSED, 0, &report));
    run_loop_ms(fixture, EJECTION_MIN_MS - 1);
    assert_ptr_equal(pick_mux(fixture), last);
    run_loop_ms(fixture, 1);
    assert_ptr_equal(pick_mux(fixture), first);
    assert_ptr_equal(peer_set_pick_mux(fixture->set, &attempts), last);
    assert_null(peer_set_pick_mux(fixture->set, &attempts));
}

static void sets_share_a_link_that_closes_with_the_last_set(void **state)
{
    struct peer_manager_fixture *fixture = *state;
    const struct endpoint duplicates[] = {fixture->endpoints[0], fixture->endpoints[0]};
    struct balancer_attempts attempts = {};
    start_set(fixture, 1);
    struct peer_set *other =
        peer_set_new(fixture->manager, duplicates, 2, nullptr, on_change, fixture);
    struct incoming_dial dial = accept_dial(fixture, 0);
    assert_ptr_equal(peer_set_pick_mux(other, &attempts), pick_mux(fixture));
    assert_null(peer_set_pick_mux(other, &attempts));

    peer_set_free(other);
    run_loop_ms(fixture, 200);
    assert_int_equal(get_only_report(fixture).state, LINK_UP);
    peer_set_free(fixture->set);
    fixture->set = nullptr;
    assert_int_equal(get_only_report(fixture).state, LINK_DRAINING);
    assert_int_equal(wait_for_connection(fixture, 0), -1);
    assert_true(was_closed(dial.fd));
}

static void streams_wait_longer_for_a_peer_that_lacks_only_a_transport(void **state)
{
    struct peer_manager_fixture *fixture = *state;
    struct hello hello = make_hello(2, 0, 0);
    hello.transports.kinds[0] = TRANSPORT_SHM;
    start_set(fixture, 1);
    struct incoming_dial dial = wait_for_dial(fixture, 0);
    assert_int_equal(peer_set_get_link_timeout_ms(fixture->set, 70), 70);
    send_response(fixture, &dial, hello);
    assert_null(pick_mux(fixture));
    assert_int_equal(peer_set_get_link_timeout_ms(fixture->set, 70), 15000);
    assert_int_equal(peer_set_get_link_timeout_ms(fixture->set, 20000), 20000);
    assert_int_equal(peer_set_get_link_timeout_ms(fixture->set, 90000),
                     fixture->settings.resume_ms);
}

static void certificate_must_name_the_host_unless_peer_identity_is_set(void **)
{
    struct peer_settings settings = {.has_certificate = true};
    struct endpoint name = {.kind = ENDPOINT_NAME, .host = "a.example"};
    struct endpoint ip = {.kind = ENDPOINT_IP, .host = "127.0.0.1"};
    assert_string_equal(peer_set_get_expected_identity(&settings, nullptr, &name), "a.example");
    assert_string_equal(peer_set_get_expected_identity(&settings, "b*", &name), "b*");
    assert_null(peer_set_get_expected_identity(&settings, nullptr, &ip));
    settings.has_certificate = false;
    assert_null(peer_set_get_expected_identity(&settings, nullptr, &name));
}

/* Running out of memory. */

static void on_peer(void *user, struct handshake *handshake)
{
    peer_manager_accept_link(((struct peer_manager_fixture *)user)->manager, handshake);
}

static bool is_on_shm(struct peer_manager_fixture *fixture)
{
    struct link_report report;
    get_first_report(fixture, &report);
    return report.state == LINK_UP && report.transport == TRANSPORT_SHM;
}

/* If the constructors succeed, the link must come up despite a later allocation failure. */
static void dial_own_acceptor(void *user)
{
    struct peer_manager_fixture *fixture = user;
    struct error err;
    struct endpoint endpoint = {.kind = ENDPOINT_UNIX};
    snprintf(endpoint.host, sizeof endpoint.host, "%s/self", fixture->directory);
    struct acceptor *acceptor =
        acceptor_new(fixture->loop.base, socket_listen(&endpoint, false, &err), &fixture->settings,
                     4, on_peer, fixture, &err);
    fixture->manager =
        peer_manager_new(&fixture->loop, &fixture->settings, WORKER, nullptr, nullptr);
    if (acceptor != nullptr && fixture->manager != nullptr)
        fixture->set = peer_set_new(fixture->manager, &endpoint, 1, "*", on_change, fixture);
    if (fixture->set != nullptr) {
        for (size_t ms = 0; ms < 2 * REDIAL_MS && !is_on_shm(fixture); ms++)
            run_loop_ms(fixture, 1);
        assert_true(is_on_shm(fixture));
    }
    acceptor_free(acceptor);
    stop_manager(fixture);
}

static void link_comes_up_and_nothing_leaks_whichever_allocation_fails(void **state)
{
    struct peer_manager_fixture *fixture = *state;
    stop_manager(fixture);
    fixture->settings.transports =
        (struct transport_order){.kinds = {TRANSPORT_SHM, TRANSPORT_TCP}, .count = 2};
    fixture->settings.shm_directory = fixture->directory;
    assert_true(allocations_fail_each(dial_own_acceptor, fixture) > 30);
}

#define FIXTURE_TEST(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        FIXTURE_TEST(resume_replaces_the_connection_of_the_same_link),
        FIXTURE_TEST(stale_resume_is_refused_and_keeps_the_link),
        FIXTURE_TEST(resume_needs_the_same_link_incarnation_and_identity),
        FIXTURE_TEST(max_links_refuses_new_links_but_not_resumes),
        FIXTURE_TEST(link_is_freed_after_the_resume_timeout),
        FIXTURE_TEST(disconnected_link_resumes_with_a_higher_generation_per_attempt),
        FIXTURE_TEST(link_unknown_to_the_peer_is_replaced),
        FIXTURE_TEST(link_is_not_resumed_with_another_process),
        FIXTURE_TEST(streams_of_a_lost_link_are_reset_over_several_iterations),
        FIXTURE_TEST(refusal_is_reported_and_retried),
        FIXTURE_TEST(no_peer_is_dialed_while_max_links_is_reached),
        FIXTURE_TEST(link_has_the_features_that_both_hellos_set),
        FIXTURE_TEST(response_without_the_required_features_is_a_refusal),
        FIXTURE_TEST(initiator_that_lacks_any_required_feature_is_refused),
        FIXTURE_TEST(usable_peers_are_picked_round_robin_and_a_refusing_one_is_ejected),
        FIXTURE_TEST(sets_share_a_link_that_closes_with_the_last_set),
        FIXTURE_TEST(streams_wait_longer_for_a_peer_that_lacks_only_a_transport),
        cmocka_unit_test(certificate_must_name_the_host_unless_peer_identity_is_set),
        FIXTURE_TEST(link_comes_up_and_nothing_leaks_whichever_allocation_fails),
    };
    log_configure(LOG_LEVEL_ERROR, LOG_FORMAT_TEXT);
    virtual_clock_start();
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
