/* Re-authentication between two peer managers, with real TLS on a virtual clock. `initiator` dials
 * `responder`, and the stream `long_lived` stays open while their credentials change. */
#include "base/log.h"
#include "net/socket.h"
#include "peer/auth_state.h"
#include "peer/handshake/acceptor.h"
#include "peer/peer_set.h"
#include "support/certificates.h"
#include "support/check.h"
#include "support/virtual_clock.h"

#include <event2/event.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

constexpr int REFRESH_INTERVAL_MS = 500;
constexpr int STEP_MS = 20;
constexpr int HANDSHAKE_MS = 400; /* including the delay before it starts */
constexpr int REVOCATION_LIMIT_S = 30;
constexpr int STREAMS_MAX = 128;
constexpr char FIRST_SECRET[] = "the first secret of all";
constexpr char SECOND_SECRET[] = "the secret that follows";

#define LIST(...) ((const struct certificate *const[]){__VA_ARGS__, nullptr})

/* Sends `pending_bytes`. A server also echoes each byte that it receives. */
struct echo_stream {
    struct mux_stream stream;
    bool is_server, was_reset;
    size_t pending_bytes, received_bytes;
};

struct reauth_node {
    char directory[32];
    char secret[64], old_secret[64], cert[64], key[64], ca[64];
    struct budget links, windows, pinned;
    struct qp_quota qp_quota;
    _Atomic uint64_t handshake_failures;
    struct peer_settings settings;
    struct peer_manager *manager;
    enum credentials_change last_change; /* ignoring CREDENTIALS_UNCHANGED */
    struct echo_stream streams[STREAMS_MAX];
    size_t stream_count;
};

static struct reauth_fixture {
    enum transport_kind transport;
    struct loop loop;
    struct reauth_node initiator, responder;
    struct certificate authority, other_authority;
    struct endpoint endpoint;
    struct acceptor *acceptor;
    struct peer_set *set;
    struct echo_stream *long_lived;
} fixture;

static void on_payload_request(struct mux_stream *stream, struct mux_payload_request *request)
{
    struct echo_stream *echo = container_of(stream, struct echo_stream, stream);
    request->len = min(echo->pending_bytes, request->data_capacity);
    memset(request->buffer, 'x', request->len);
    echo->pending_bytes -= request->len;
    request->has_more = echo->pending_bytes > 0;
}

static void on_data(struct mux_stream *stream, const uint8_t *, size_t len, bool)
{
    struct echo_stream *echo = container_of(stream, struct echo_stream, stream);
    echo->received_bytes += len;
    mux_stream_mark_consumed(stream, len);
    if (echo->is_server) {
        echo->pending_bytes += len;
        mux_stream_schedule(stream);
    }
}

static void on_reset(struct mux_stream *stream, const struct mux_reset *)
{
    container_of(stream, struct echo_stream, stream)->was_reset = true;
    mux_stream_close(stream, nullptr);
}

static struct echo_stream *create_echo_stream(struct reauth_node *node)
{
    static const struct mux_stream_events events = {
        .on_payload_request = on_payload_request, .on_data = on_data, .on_reset = on_reset};
    assert_true(node->stream_count < STREAMS_MAX);
    /* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): an assertion bounds the index */
    struct echo_stream *echo = &node->streams[node->stream_count];
    node->stream_count++;
    echo->is_server = node == &fixture.responder;
    mux_stream_init(&echo->stream, &events);
    return echo;
}

static bool on_open(void *user, struct mux *mux, const char *, const struct caller *,
                    const struct mux_open_params *, struct mux_reset *)
{
    mux_stream_attach(&create_echo_stream(user)->stream, mux);
    return true;
}

static void on_peer(void *, struct handshake *handshake)
{
    peer_manager_accept_link(fixture.responder.manager, handshake);
}

static void ignore_change(void *)
{
}

static void init_node(struct reauth_node *node, uint8_t incarnation)
{
    snprintf(node->directory, sizeof node->directory, "/tmp/sidelane-reauth-XXXXXX");
    assert_non_null(mkdtemp(node->directory));
    snprintf(node->secret, sizeof node->secret, "%s/secret", node->directory);
    snprintf(node->old_secret, sizeof node->old_secret, "%s/old", node->directory);
    snprintf(node->cert, sizeof node->cert, "%s/cert", node->directory);
    snprintf(node->key, sizeof node->key, "%s/key", node->directory);
    snprintf(node->ca, sizeof node->ca, "%s/ca", node->directory);
    node->links.limit = 8;
    node->settings = (struct peer_settings){
        .name = "proxy",
        .incarnation = {{incarnation}},
        .transports = {.kinds = {fixture.transport}, .count = 1},
        .features = LINK_FEATURES,
        .encrypt = true,
        .rekey_bytes = MIB(1),
        .failover_ms = 3000,
        .resume_ms = 15000,
        .handshake_ms = 5000,
        .stream_window_bytes = MUX_INITIAL_WINDOW,
        .link_buffer_bytes = REPLAY_MEMORY_MIN,
        .links = &node->links,
        .windows = &node->windows,
        .qp_quota = &node->qp_quota,
        .handshake_failures = &node->handshake_failures,
    };
    qp_quota_init(&node->qp_quota, &node->pinned);
}

static int set_up(void **state)
{
    memset(&fixture, 0, sizeof fixture);
    fixture.transport = *(const enum transport_kind *)*state;
    loop_init(&fixture.loop, event_base_new(), 0);
    init_node(&fixture.initiator, 1);
    init_node(&fixture.responder, 2);
    fixture.authority = certificate_create((struct certificate_params){.is_ca = true});
    fixture.other_authority = certificate_create((struct certificate_params){.is_ca = true});
    fixture.endpoint.kind = ENDPOINT_UNIX;
    snprintf(fixture.endpoint.host, sizeof fixture.endpoint.host, "%s/peers",
             fixture.responder.directory);
    return 0;
}

static void destroy_node(struct reauth_node *node)
{
    peer_manager_free(node->manager);
    credentials_free(node->settings.credentials);
    remove_directory(node->directory);
    assert_int_equal(budget_get_used(&node->links), 0);
}

static int tear_down(void **)
{
    acceptor_free(fixture.acceptor);
    peer_manager_stop(fixture.initiator.manager);
    peer_manager_stop(fixture.responder.manager);
    peer_set_free(fixture.set);
    destroy_node(&fixture.initiator);
    destroy_node(&fixture.responder);
    certificate_free(&fixture.authority);
    certificate_free(&fixture.other_authority);
    event_base_free(fixture.loop.base);
    return 0;
}

static void refresh_credentials(struct reauth_node *node)
{
    struct error err;
    enum credentials_change change = credentials_refresh(node->settings.credentials, &err);
    if (change != CREDENTIALS_UNCHANGED)
        node->last_change = change;
}

static void advance_time_s(unsigned seconds)
{
    for (unsigned ms = 0; ms < 1000 * seconds; ms += REFRESH_INTERVAL_MS) {
        virtual_clock_run_in_steps(&fixture.loop, REFRESH_INTERVAL_MS, STEP_MS);
        refresh_credentials(&fixture.initiator);
        refresh_credentials(&fixture.responder);
    }
}

static bool check_echo(struct echo_stream *echo)
{
    size_t received = echo->received_bytes;
    if (echo->was_reset)
        return false;
    echo->pending_bytes++;
    mux_stream_schedule(&echo->stream);
    for (unsigned ms = 0; ms < HANDSHAKE_MS && echo->received_bytes == received && !echo->was_reset;
         ms++)
        virtual_clock_run(&fixture.loop, 1);
    return echo->received_bytes == received + 1;
}

static struct mux *get_usable_mux(void)
{
    return peer_set_pick_mux(fixture.set, &(struct balancer_attempts){});
}

static struct echo_stream *open_echo_stream(struct mux *mux)
{
    struct echo_stream *echo = create_echo_stream(&fixture.initiator);
    assert_non_null(mux);
    assert_true(mux_stream_open(&echo->stream, mux, &(struct mux_open_params){.service = "echo"}));
    return echo;
}

static bool can_serve_new_stream(struct mux *mux)
{
    if (mux == nullptr)
        return false;
    struct echo_stream *echo = open_echo_stream(mux);
    bool served = check_echo(echo);
    mux_stream_close(&echo->stream, nullptr);
    return served;
}

static void start_acceptor(void)
{
    struct error err;
    fixture.acceptor =
        acceptor_new(fixture.loop.base, socket_listen(&fixture.endpoint, false, &err),
                     &fixture.responder.settings, 4, on_peer, nullptr, &err);
    assert_non_null(fixture.acceptor);
}

static void start_node(struct reauth_node *node, bool certificates)
{
    struct error err;
    struct credentials_settings files = {.secret_file = node->secret,
                                         .old_secret_file = node->old_secret};
    if (certificates)
        files = (struct credentials_settings){
            .cert_file = node->cert, .key_file = node->key, .ca_file = node->ca};
    node->settings.has_certificate = certificates;
    node->settings.credentials = credentials_new(&files, &err);
    assert_non_null(node->settings.credentials);
    node->manager = peer_manager_new(&fixture.loop, &node->settings, 0, on_open, node);
}

static void start_nodes(bool certificates)
{
    start_node(&fixture.initiator, certificates);
    start_node(&fixture.responder, certificates);
    start_acceptor();
    fixture.set = peer_set_new(fixture.initiator.manager, &fixture.endpoint, 1, nullptr,
                               ignore_change, nullptr);
    advance_time_s(1);
    fixture.long_lived = open_echo_stream(get_usable_mux());
    assert_true(check_echo(fixture.long_lived));
}

static void write_secrets(const struct reauth_node *node, const char *secret, const char *old)
{
    write_file(node->directory, "secret", "%s", secret);
    write_file(node->directory, "old", "%s", old);
}

static void start_with_secrets(void)
{
    write_secrets(&fixture.initiator, FIRST_SECRET, "");
    write_secrets(&fixture.responder, FIRST_SECRET, "");
    start_nodes(false);
}

static void issue_certificate(const struct reauth_node *node, struct certificate_params params)
{
    if (params.issuer == nullptr)
        params.issuer = &fixture.authority;
    if (params.names == nullptr)
        params.names = node == &fixture.initiator ? "DNS:initiator.test" : "DNS:responder.test";
    struct certificate certificate = certificate_create(params);
    certificate_write(node->cert, LIST(&certificate));
    certificate_write_key(node->key, &certificate);
    certificate_free(&certificate);
}

static void write_ca_files(const struct certificate *const *authorities)
{
    certificate_write(fixture.initiator.ca, authorities);
    certificate_write(fixture.responder.ca, authorities);
}

/* A not_after of 0 selects the default of one day. */
static void start_with_certificates(long initiator_not_after_s, long responder_not_after_s)
{
    write_ca_files(LIST(&fixture.authority));
    issue_certificate(&fixture.initiator,
                      (struct certificate_params){.not_after_s = initiator_not_after_s});
    issue_certificate(&fixture.responder,
                      (struct certificate_params){.not_after_s = responder_not_after_s});
    start_nodes(true);
}

static struct link_report get_only_report(const struct reauth_node *node)
{
    struct buffer reports = {};
    struct link_report report;
    peer_manager_append_reports(node->manager, &reports);
    assert_int_equal(reports.len, sizeof report);
    memcpy(&report, reports.data, sizeof report);
    buffer_free(&reports);
    return report;
}

static void assert_no_failover(const struct reauth_node *node)
{
    struct buffer reports = {};
    peer_manager_append_reports(node->manager, &reports);
    const struct link_report *all = (void *)reports.data;
    for (size_t i = 0; i < reports.len / sizeof *all; i++)
        assert_int_equal(all[i].counters.failovers + all[i].counters.returns, 0);
    buffer_free(&reports);
}

static void assert_no_disruption_for(unsigned seconds)
{
    for (unsigned i = 0; i < seconds; i++) {
        advance_time_s(1);
        for (unsigned ms = 0; ms < HANDSHAKE_MS && get_usable_mux() == nullptr; ms++)
            virtual_clock_run(&fixture.loop, 1);
        assert_true(can_serve_new_stream(get_usable_mux()));
        assert_true(check_echo(fixture.long_lived));
    }
    assert_no_failover(&fixture.responder);
    assert_no_failover(&fixture.initiator);
}

static void assert_link_is_suspended_in_time(const char *cause)
{
    advance_time_s(REVOCATION_LIMIT_S - 1);
    assert_null(get_usable_mux());
    assert_true(check_echo(fixture.long_lived));
    struct link_report reports[] = {get_only_report(&fixture.responder),
                                    get_only_report(&fixture.initiator)};
    assert_int_equal(reports[1].state, LINK_RESUMING);
    if (strstr(reports[0].reason, cause) == nullptr)
        assert_contains(reports[1].reason, cause);
}

/* Opens a stream on the suspended link directly, as a nonconforming initiator could. */
static void assert_responder_refuses_streams(void)
{
    size_t served = fixture.responder.stream_count;
    assert_false(can_serve_new_stream(fixture.long_lived->stream.mux));
    assert_int_equal(fixture.responder.stream_count, served);
}

/* Closes the listener, so that no redial succeeds, and shuts down the initiator's connection. */
static void disconnect_initiator(void)
{
    acceptor_free(fixture.acceptor);
    fixture.acceptor = nullptr;
    for (int fd = 0; fd < 256; fd++) {
        struct sockaddr_un remote = {};
        if (getpeername(fd, (struct sockaddr *)&remote, &(socklen_t){sizeof remote}) == 0 &&
            strcmp(remote.sun_path, fixture.endpoint.host) == 0) {
            assert_int_equal(shutdown(fd, SHUT_RDWR), 0);
            return;
        }
    }
    fail_msg("no socket is connected to %s", fixture.endpoint.host);
}

/* Revocation. */

static void revoked_secret_opens_no_stream_until_the_peer_has_the_new_one(void **)
{
    start_with_secrets();
    write_secrets(&fixture.responder, SECOND_SECRET, "");
    assert_link_is_suspended_in_time("secret is no longer in secret_file");
    assert_responder_refuses_streams();
    assert_in_range(fixture.initiator.handshake_failures, 1, 200);

    write_secrets(&fixture.initiator, SECOND_SECRET, "");
    advance_time_s(3);
    assert_true(can_serve_new_stream(get_usable_mux()));
}

static void initiator_that_revokes_a_secret_opens_no_stream(void **)
{
    start_with_secrets();
    write_secrets(&fixture.initiator, SECOND_SECRET, "");
    assert_link_is_suspended_in_time("secret is no longer in secret_file");

    mux_stream_close(&fixture.long_lived->stream, nullptr);
    advance_time_s(1);
    assert_int_equal(
        budget_get_used(&fixture.initiator.links) + budget_get_used(&fixture.responder.links), 0);
}

static void dormant_link_is_suspended_in_time_at_any_heartbeat_offset(void **state)
{
    for (unsigned idle_s = 4; idle_s < 12; idle_s++) {
        start_with_secrets();
        mux_stream_close(&fixture.long_lived->stream, nullptr);
        advance_time_s(idle_s);
        write_secrets(&fixture.responder, SECOND_SECRET, "");
        advance_time_s(REAUTH_GRACE_MS / 1000 + 3);
        assert_null(get_usable_mux());
        tear_down(state);
        set_up(state);
    }
    start_with_secrets();
}

static void dormant_link_survives_a_rotation_and_a_local_stall(void **)
{
    start_with_secrets();
    mux_stream_close(&fixture.long_lived->stream, nullptr);
    advance_time_s(5);
    write_secrets(&fixture.initiator, SECOND_SECRET, FIRST_SECRET);
    write_secrets(&fixture.responder, SECOND_SECRET, FIRST_SECRET);
    advance_time_s(REVOCATION_LIMIT_S);
    write_secrets(&fixture.initiator, SECOND_SECRET, "");
    write_secrets(&fixture.responder, SECOND_SECRET, "");
    advance_time_s(REVOCATION_LIMIT_S);
    assert_true(list_is_empty(&fixture.initiator.manager->dialer_set.runner_set->active) ||
                list_is_empty(&fixture.responder.manager->dialer_set.runner_set->active));
    virtual_clock_advance(600000);
    advance_time_s(10);
    assert_true(can_serve_new_stream(get_usable_mux()));
    assert_no_failover(&fixture.initiator);
    assert_no_failover(&fixture.responder);
}

/* An unreadable file and a missing file both have empty content, but must compare as different. */
static void old_secret_is_revoked_after_its_file_was_unreadable(void **)
{
    start_with_secrets();
    write_secrets(&fixture.responder, SECOND_SECRET, FIRST_SECRET);
    advance_time_s(1);
    assert_int_equal(unlink(fixture.responder.old_secret), 0);
    assert_int_equal(mkdir(fixture.responder.old_secret, 0700), 0);
    advance_time_s(1);
    assert_int_equal(fixture.responder.last_change, CREDENTIALS_REJECTED);

    assert_int_equal(rmdir(fixture.responder.old_secret), 0);
    assert_link_is_suspended_in_time("secret is no longer in secret_file");
}

static void revoked_authority_opens_no_stream(void **)
{
    start_with_certificates(0, 0);
    certificate_write(fixture.responder.ca, LIST(&fixture.other_authority));
    assert_link_is_suspended_in_time("authority is no longer in ca_file");
    assert_responder_refuses_streams();
}

static void authority_is_revoked_while_a_certificate_is_deferred(void **)
{
    start_with_certificates(0, 0);
    issue_certificate(&fixture.responder, (struct certificate_params){.not_before_s = 600});
    certificate_write(fixture.responder.ca, LIST(&fixture.other_authority));
    assert_link_is_suspended_in_time("authority is no longer in ca_file");
    assert_int_equal(fixture.responder.last_change, CREDENTIALS_DEFERRED);
}

static void expired_certificate_opens_no_stream(void **)
{
    start_with_certificates(3, 0);
    advance_time_s(2);
    assert_link_is_suspended_in_time("the peer's certificate has expired");
    assert_responder_refuses_streams();
}

static void responder_with_an_expired_certificate_gets_no_stream(void **)
{
    start_with_certificates(0, 3);
    advance_time_s(2);
    assert_link_is_suspended_in_time("the peer's certificate has expired");
}

static void expired_authority_opens_no_stream(void **)
{
    certificate_free(&fixture.authority);
    fixture.authority =
        certificate_create((struct certificate_params){.is_ca = true, .not_after_s = 3});
    int64_t latest = time(nullptr) + 3;
    start_with_certificates(0, 0);
    assert_int_equal(credentials_get_validity(fixture.responder.settings.credentials).not_after,
                     latest);
    advance_time_s(2);
    assert_link_is_suspended_in_time("has expired");
    assert_responder_refuses_streams();
}

static void peer_whose_new_certificate_is_not_trusted_opens_no_stream(void **)
{
    start_with_certificates(0, 0);
    issue_certificate(&fixture.initiator,
                      (struct certificate_params){.issuer = &fixture.other_authority});
    assert_link_is_suspended_in_time("our certificate has changed");
}

static void link_that_cannot_get_a_new_connection_opens_no_stream(void **)
{
    start_with_secrets();
    disconnect_initiator();
    assert_link_is_suspended_in_time("TCP connection is lost");
    assert_responder_refuses_streams();

    start_acceptor();
    advance_time_s(1);
    assert_no_disruption_for(1);
}

static void secret_revoked_at_any_step_of_a_handshake_creates_no_link(void **)
{
    write_secrets(&fixture.initiator, FIRST_SECRET, "");
    write_secrets(&fixture.responder, FIRST_SECRET, "");
    start_node(&fixture.initiator, false);
    start_node(&fixture.responder, false);
    start_acceptor();
    for (unsigned iteration_count = 1;; iteration_count++) {
        assert_true(iteration_count < 100);
        fixture.set = peer_set_new(fixture.initiator.manager, &fixture.endpoint, 1, nullptr,
                                   ignore_change, nullptr);
        for (unsigned i = 0; i < iteration_count; i++) {
            event_base_loop(fixture.loop.base, EVLOOP_ONCE | EVLOOP_NONBLOCK);
            loop_finish_iteration(&fixture.loop);
        }
        if (budget_get_used(&fixture.responder.links) > 0)
            break;
        write_secrets(&fixture.responder, SECOND_SECRET, "");
        refresh_credentials(&fixture.responder);
        advance_time_s(1);
        assert_int_equal(budget_get_used(&fixture.responder.links), 0);

        peer_set_free(fixture.set);
        advance_time_s(1);
        write_secrets(&fixture.responder, FIRST_SECRET, "");
        refresh_credentials(&fixture.responder);
    }
}

/* Rotation. */

static void rotate_secret(const struct reauth_node *first, const struct reauth_node *second)
{
    start_with_secrets();
    write_secrets(first, SECOND_SECRET, FIRST_SECRET);
    assert_no_disruption_for(2);
    write_secrets(second, SECOND_SECRET, FIRST_SECRET);
    assert_no_disruption_for(2);
    assert_int_equal(get_only_report(&fixture.responder).counters.resumes, 0);
    write_secrets(first, SECOND_SECRET, "");
    assert_no_disruption_for(3);
    write_secrets(second, SECOND_SECRET, "");
    assert_no_disruption_for(REVOCATION_LIMIT_S - 5);
    assert_int_equal(get_only_report(&fixture.responder).counters.resumes, 1);
    assert_int_equal(fixture.initiator.handshake_failures + fixture.responder.handshake_failures,
                     0);
}

static void secret_rotation_from_the_initiator_loses_nothing(void **)
{
    rotate_secret(&fixture.initiator, &fixture.responder);
}

static void secret_rotation_from_the_responder_loses_nothing(void **)
{
    rotate_secret(&fixture.responder, &fixture.initiator);
}

static void renewals_lose_nothing_when_the_previous_certificates_expire(void **)
{
    start_with_certificates(5, 8);
    issue_certificate(&fixture.initiator, (struct certificate_params){});
    assert_no_disruption_for(4);
    issue_certificate(&fixture.responder, (struct certificate_params){});
    assert_no_disruption_for(REVOCATION_LIMIT_S - 5);
    assert_in_range(get_only_report(&fixture.responder).counters.resumes, 1, 2);
}

static void connection_lost_in_a_failed_reauth_is_a_failover(void **)
{
    start_with_secrets();
    struct address address;
    assert_true(endpoint_to_address(&fixture.endpoint, &address));
    struct dialer *dialer =
        dialer_acquire(&fixture.initiator.manager->dialer_set, &address, nullptr);
    struct link *link = dialer_get_link(dialer);
    dialer_unref(dialer);
    link_request_reauth(link);
    disconnect_initiator();
    for (unsigned i = 0; i < 100 && link_is_connected(link); i++)
        event_base_loop(fixture.loop.base, EVLOOP_ONCE | EVLOOP_NONBLOCK);
    assert_false(link_is_connected(link));
    assert_int_equal(get_only_report(&fixture.initiator).counters.failovers, 0);
    advance_time_s(1);
    assert_int_equal(get_only_report(&fixture.initiator).counters.failovers, 1);
}

static void authority_rotation_loses_nothing(void **)
{
    start_with_certificates(0, 0);
    write_ca_files(LIST(&fixture.authority, &fixture.other_authority));
    assert_no_disruption_for(2);
    issue_certificate(&fixture.initiator,
                      (struct certificate_params){.issuer = &fixture.other_authority});
    issue_certificate(&fixture.responder,
                      (struct certificate_params){.issuer = &fixture.other_authority});
    assert_no_disruption_for(2);
    write_ca_files(LIST(&fixture.other_authority));
    assert_no_disruption_for(REVOCATION_LIMIT_S - 5);
    assert_int_equal(fixture.initiator.handshake_failures + fixture.responder.handshake_failures,
                     0);
}

static void assert_retired_link_is_reported(void)
{
    struct buffer reports = {};
    peer_manager_append_reports(fixture.initiator.manager, &reports);
    assert_int_equal(reports.len, 2 * sizeof(struct link_report));
    const struct link_report *current = (void *)reports.data;
    const struct link_report *retired = current + 1;
    assert_int_equal(current->state, LINK_UP);
    assert_int_equal(retired->state, LINK_DRAINING);
    assert_true(retired->is_initiator);
    assert_int_equal(retired->stream_count, 1);
    assert_int_not_equal(retired->serial, current->serial);
    assert_contains(retired->reason, "a new link");
    assert_true(retired->counters.bytes_sent <
                mux_get_state(fixture.long_lived->stream.mux)->written);
    buffer_free(&reports);
}

static void change_certificate_names(const struct reauth_node *node,
                                     const struct reauth_node *other)
{
    start_with_certificates(0, 0);
    issue_certificate(node, (struct certificate_params){.names = "DNS:renamed.test"});
    assert_no_disruption_for(REVOCATION_LIMIT_S - 5);
    assert_ptr_not_equal(get_usable_mux(), fixture.long_lived->stream.mux);
    assert_retired_link_is_reported();

    mux_stream_close(&fixture.long_lived->stream, nullptr);
    advance_time_s(1);
    assert_int_equal(budget_get_used(&fixture.initiator.links), 1);
    assert_string_equal(get_only_report(other).identity.names, "renamed.test");
}

static void initiator_with_new_names_gets_a_new_link_and_keeps_its_streams(void **)
{
    change_certificate_names(&fixture.initiator, &fixture.responder);
}

static void responder_with_new_names_gets_a_new_link_and_keeps_its_streams(void **)
{
    change_certificate_names(&fixture.responder, &fixture.initiator);
}

/* Loading. */

static void certificate_is_deferred_until_its_not_before_time(void **)
{
    start_with_certificates(0, 100);
    int64_t previous_not_after =
        credentials_get_validity(fixture.responder.settings.credentials).not_after;
    issue_certificate(&fixture.responder, (struct certificate_params){.not_before_s = 5});
    /* A new initiator certificate forces a handshake. */
    issue_certificate(&fixture.initiator, (struct certificate_params){});
    assert_no_disruption_for(3);
    assert_int_equal(fixture.responder.last_change, CREDENTIALS_DEFERRED);
    assert_int_equal(get_only_report(&fixture.responder).counters.resumes, 1);
    assert_int_equal(credentials_get_validity(fixture.responder.settings.credentials).not_after,
                     previous_not_after);

    assert_no_disruption_for(3);
    assert_int_equal(fixture.responder.last_change, CREDENTIALS_CHANGED);
    assert_true(credentials_get_validity(fixture.responder.settings.credentials).not_after >
                previous_not_after);
    assert_int_equal(fixture.initiator.handshake_failures, 0);
}

static void expired_certificate_does_not_replace_a_valid_one(void **)
{
    start_with_certificates(0, 0);
    issue_certificate(&fixture.responder, (struct certificate_params){.not_after_s = -1});
    assert_no_disruption_for(2);
    assert_int_equal(fixture.responder.last_change, CREDENTIALS_DEFERRED);
    struct validity validity = credentials_get_validity(fixture.responder.settings.credentials);
    assert_true(validity_includes(&validity, time(nullptr)));
    assert_int_equal(validity.not_after - validity.renew_by,
                     (validity.not_after - validity.not_before) / 6);
}

static void intermediate_is_an_anchor_for_its_own_certificates_only(void **)
{
    struct certificate root = certificate_create((struct certificate_params){.is_ca = true});
    struct certificate_params intermediate = {.issuer = &root, .is_ca = true};
    certificate_free(&fixture.authority);
    fixture.authority = certificate_create(intermediate);
    start_with_certificates(0, 0);

    struct certificate sibling = certificate_create(intermediate);
    struct certificate leaf = certificate_create(
        (struct certificate_params){.issuer = &sibling, .names = "DNS:initiator.test"});
    certificate_write(fixture.initiator.cert, LIST(&leaf, &sibling, &root));
    certificate_write_key(fixture.initiator.key, &leaf);
    advance_time_s(3);
    assert_true(fixture.responder.handshake_failures > 0);
    assert_int_equal(get_only_report(&fixture.responder).counters.resumes, 0);
    certificate_free(&leaf);
    certificate_free(&sibling);
    certificate_free(&root);
}

static enum transport_kind on_tcp = TRANSPORT_TCP;
static enum transport_kind on_shm = TRANSPORT_SHM;

#define TEST(test, variant)                                                                        \
    {.name = #test " " #variant,                                                                   \
     .test_func = (test),                                                                          \
     .setup_func = set_up,                                                                         \
     .teardown_func = tear_down,                                                                   \
     .initial_state = &(variant)}
#define TEST_BOTH(test) TEST(test, on_tcp), TEST(test, on_shm)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST_BOTH(revoked_secret_opens_no_stream_until_the_peer_has_the_new_one),
        TEST_BOTH(initiator_that_revokes_a_secret_opens_no_stream),
        TEST(old_secret_is_revoked_after_its_file_was_unreadable, on_tcp),
        TEST(dormant_link_is_suspended_in_time_at_any_heartbeat_offset, on_shm),
        TEST(dormant_link_survives_a_rotation_and_a_local_stall, on_tcp),
        TEST(dormant_link_survives_a_rotation_and_a_local_stall, on_shm),
        TEST_BOTH(revoked_authority_opens_no_stream),
        TEST(authority_is_revoked_while_a_certificate_is_deferred, on_tcp),
        TEST_BOTH(expired_certificate_opens_no_stream),
        TEST_BOTH(responder_with_an_expired_certificate_gets_no_stream),
        TEST(expired_authority_opens_no_stream, on_tcp),
        TEST(peer_whose_new_certificate_is_not_trusted_opens_no_stream, on_tcp),
        TEST(link_that_cannot_get_a_new_connection_opens_no_stream, on_shm),
        TEST(secret_revoked_at_any_step_of_a_handshake_creates_no_link, on_tcp),
        TEST_BOTH(secret_rotation_from_the_initiator_loses_nothing),
        TEST_BOTH(secret_rotation_from_the_responder_loses_nothing),
        TEST_BOTH(renewals_lose_nothing_when_the_previous_certificates_expire),
        TEST(connection_lost_in_a_failed_reauth_is_a_failover, on_tcp),
        TEST_BOTH(authority_rotation_loses_nothing),
        TEST(initiator_with_new_names_gets_a_new_link_and_keeps_its_streams, on_tcp),
        TEST(responder_with_new_names_gets_a_new_link_and_keeps_its_streams, on_shm),
        TEST(certificate_is_deferred_until_its_not_before_time, on_tcp),
        TEST(expired_certificate_does_not_replace_a_valid_one, on_tcp),
        TEST(intermediate_is_an_anchor_for_its_own_certificates_only, on_tcp),
    };
    signal(SIGPIPE, SIG_IGN); /* as in the program */
    log_configure(LOG_LEVEL_ERROR, LOG_FORMAT_TEXT);
    virtual_clock_start();
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
