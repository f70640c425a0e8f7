/* Health checks against a Unix socket: timing, probe results, and publication over a link. */
#include "health/health_checker.h"
#include "peer/health_publisher.h"
#include "support/allocations.h"
#include "support/check.h"
#include "support/h2_test_app.h"
#include "support/mux_fixture.h"
#include "support/unix_socket.h"

#include <errno.h>
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

constexpr int INTERVAL_MS = 2000;
constexpr int FAST_INTERVAL_MS = INTERVAL_MS / HEALTH_FAST_INTERVAL_DIVISOR;
constexpr int TIMEOUT_MS = 300;

static struct mux_fixture fixture;
static struct resolver resolver;
static struct unix_socket backend_socket;
static int listener;
static struct health_checker_context context;
static struct config_service service;
static struct health_checker *checker;
static bool all_unhealthy;
static size_t update_count, change_count;
static struct error failure_reason;

static void on_update(void *, const struct health_update *update)
{
    assert_string_equal(update->service, "db");
    all_unhealthy = update->all_unhealthy;
    update_count++;
    change_count += update->change_count;
}

static int setup_test(void **)
{
    allocations_set_paused(true);
    mux_fixture_start(&fixture, nullptr);
    resolver_init(&resolver, fixture.loop.base, 1000);
    unix_socket_init(&backend_socket);
    listener = unix_socket_listen(&backend_socket);
    context = (struct health_checker_context){
        .http2 = &fixture.http2, .resolver = &resolver, .on_update = on_update};
    service = (struct config_service){.name = "db",
                                      .backends = {.items = &backend_socket.endpoint, .count = 1},
                                      .health_check.kind = CONFIG_CHECK_TCP,
                                      .health_timeout_us = TIMEOUT_MS * UINT64_C(1000),
                                      .health_interval_us = INTERVAL_MS * UINT64_C(1000)};
    checker = nullptr;
    all_unhealthy = false;
    update_count = change_count = 0;
    allocations_set_paused(false);
    return 0;
}

static int teardown_test(void **)
{
    if (checker != nullptr)
        health_checker_free(checker, false);
    mux_fixture_run(&fixture, 0); /* libevent finalizes a freed bufferevent in the loop */
    mux_fixture_drop_link(&fixture);
    mux_fixture_stop(&fixture);
    close(listener);
    unix_socket_remove(&backend_socket);
    return 0;
}

static void start_checker(void)
{
    checker = health_checker_new(&context, &service, 0);
    mux_fixture_run(&fixture, 0);
}

static void stop_backend(void)
{
    close(listener);
    listener = -1;
    unlink(backend_socket.endpoint.host);
}

static void start_backend(void)
{
    listener = unix_socket_listen(&backend_socket);
}

static int accept_probe(void)
{
    return accept4(listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
}

static void assert_status_changes_after(uint64_t ms)
{
    bool before = all_unhealthy;
    mux_fixture_run(&fixture, ms - 1);
    assert_int_equal(all_unhealthy, before);
    mux_fixture_run(&fixture, 1);
    assert_int_equal(all_unhealthy, !before);
}

static void save_failure_reason(void *, const struct health_result *result)
{
    error_set(&failure_reason, 0, "%s",
              result->failure_reason != nullptr ? result->failure_reason : "none");
}

static const char *get_failure_reason(void)
{
    health_checker_for_each_result(checker, save_failure_reason, nullptr);
    return failure_reason.text;
}

static void healthy_backend_is_probed_each_interval_without_updates(void **)
{
    start_checker();
    mux_fixture_run(&fixture, 3 * INTERVAL_MS - 1);
    size_t probes = 0;
    for (int fd; (fd = accept_probe()) >= 0; probes++)
        close(fd);
    assert_int_equal(probes, 3);
    assert_int_equal(update_count, 0);
}

static void three_failures_mark_unhealthy_and_two_passes_mark_healthy(void **)
{
    start_checker();
    stop_backend();
    assert_status_changes_after(INTERVAL_MS + 2 * FAST_INTERVAL_MS);
    assert_contains(get_failure_reason(), "cannot connect: No such file");
    start_backend();
    assert_status_changes_after(INTERVAL_MS + FAST_INTERVAL_MS);
}

static void pass_between_failures_resets_the_failure_count(void **)
{
    start_checker();
    for (int i = 0; i < 3; i++) {
        stop_backend();
        mux_fixture_run(&fixture, INTERVAL_MS + FAST_INTERVAL_MS);
        start_backend();
        mux_fixture_run(&fixture, FAST_INTERVAL_MS);
    }
    assert_int_equal(update_count, 0);
}

static void first_failure_marks_unhealthy_and_recovery_uses_the_fast_interval(void **)
{
    stop_backend();
    start_checker();
    assert_true(all_unhealthy);
    start_backend();
    assert_status_changes_after((uint64_t)2 * FAST_INTERVAL_MS);
}

static void status_survives_new_settings_and_clears_when_the_check_is_removed(void **)
{
    stop_backend();
    start_checker();
    assert_true(health_checker_matches_config(checker, &service));
    service.health_interval_us *= 2;
    assert_false(health_checker_matches_config(checker, &service));
    struct health_checker *previous = checker;
    checker = health_checker_new(&context, &service, 100);
    health_checker_inherit_status(checker, previous);
    mux_fixture_run(&fixture, 50);
    assert_true(all_unhealthy);
    health_checker_free(checker, true);
    checker = nullptr;
    assert_false(all_unhealthy);
}

/* Replaces the checker as a hot restart does. Its first probe starts after 100 ms. */
static void restart_checker(void)
{
    struct health_state saved = {};
    address_map_init(&saved.records);
    health_state_copy(&saved, &checker->state, sizeof(struct health_record));
    health_checker_free(checker, false);
    all_unhealthy = false;
    checker = health_checker_new(&context, &service, 100);
    health_checker_restore_state(checker, &saved);
    address_map_clear(&saved.records);
    mux_fixture_run(&fixture, 0);
}

static void restored_unhealthy_status_is_published_and_needs_two_passes(void **)
{
    stop_backend();
    start_checker();
    start_backend();
    restart_checker();
    assert_true(all_unhealthy);
    assert_contains(get_failure_reason(), "cannot connect: No such file");
    assert_status_changes_after(100 + FAST_INTERVAL_MS);
}

static void restored_healthy_status_needs_three_failures(void **)
{
    start_checker();
    stop_backend();
    restart_checker();
    assert_status_changes_after(100 + 2 * FAST_INTERVAL_MS);
}

static void first_result_of_a_changed_probe_decides(void **)
{
    start_checker();
    stop_backend();
    service.health_check.kind = CONFIG_CHECK_GRPC;
    restart_checker();
    assert_status_changes_after(100);
}

static void updates_contain_only_the_changed_addresses(void **)
{
    static struct endpoint endpoints[2 * HEALTH_CHANGES_PER_UPDATE];
    endpoints[0] = backend_socket.endpoint;
    for (size_t i = 1; i < COUNT_OF(endpoints); i++) {
        endpoints[i].kind = ENDPOINT_UNIX;
        snprintf(endpoints[i].host, sizeof endpoints[i].host, "%.80s.%zu",
                 backend_socket.endpoint.host, i);
    }
    service.backends.items = endpoints;
    service.backends.count = COUNT_OF(endpoints);
    start_checker();
    assert_int_equal(change_count, COUNT_OF(endpoints));
    stop_backend();
    assert_status_changes_after(INTERVAL_MS + 2 * FAST_INTERVAL_MS);
    assert_int_equal(change_count, COUNT_OF(endpoints) + 1);
}

static void unresponsive_grpc_server_fails_at_the_timeout(void **)
{
    service.health_check.kind = CONFIG_CHECK_GRPC;
    start_checker();
    assert_status_changes_after(TIMEOUT_MS);
    assert_contains(get_failure_reason(), "health_timeout");
}

static void grpc_responses_other_than_serving_have_a_failure_reason(void **)
{
    static const struct {
        const char *response, *expected_reason;
    } cases[] = {{GRPC_RESPONSE_HEADERS "grpc-status: 12\n", "has no health service"},
                 {GRPC_RESPONSE_HEADERS "grpc-status: 5\n", "does not know that service"},
                 {GRPC_RESPONSE_HEADERS GRPC_OK, "response is not SERVING"},
                 {":status: 200\n", "response has no grpc-status"}};
    service.health_check.kind = CONFIG_CHECK_GRPC;
    start_checker();
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct h2_test_app server;
        h2_test_app_init(&server, &fixture.loop, false, accept_probe());
        server.ignores_bodies = true;
        mux_fixture_run(&fixture, 0);
        assert_contains(h2_exchange_get_headers(&server.exchanges[0]),
                        "/grpc.health.v1.Health/Check");
        h2_exchange_respond(&server.exchanges[0], cases[i].response, true);
        mux_fixture_run(&fixture, 0);
        assert_contains(get_failure_reason(), cases[i].expected_reason);
        assert_int_equal(server.goaway_count, 1);
        h2_test_app_deinit(&server);
        mux_fixture_run(&fixture, FAST_INTERVAL_MS);
    }
}

static void use_http(void)
{
    service.health_check.kind = CONFIG_CHECK_HTTP;
    service.health_check.request_target = "/ready?a=1";
}

/* Returns the failure reason of a new check whose server sends `response` one byte at a time and
 * then closes. */
static const char *get_reason_for_response(const char *response)
{
    static const char expected_request[] = "GET /ready?a=1 HTTP/1.1\r\nHost: localhost\r\n";
    char request[256];
    start_checker();
    int fd = accept_probe();
    assert_true(read(fd, request, sizeof request) > 0);
    assert_memory_equal(request, expected_request, sizeof expected_request - 1);
    for (; *response != '\0'; response++) {
        assert_int_equal(send(fd, response, 1, MSG_NOSIGNAL), 1);
        mux_fixture_run(&fixture, 0);
    }
    close(fd);
    mux_fixture_run(&fixture, 0);
    get_failure_reason();
    health_checker_free(checker, false);
    checker = nullptr;
    return failure_reason.text;
}

static void http_check_uses_the_final_status_code(void **)
{
    use_http();
    assert_string_equal(get_reason_for_response("HTTP/1.1 200 OK\r\n\r\nbody"), "none");
    assert_string_equal(get_reason_for_response("HTTP/1.0 399\n\n"), "none");
    assert_string_equal(
        get_reason_for_response("HTTP/1.1 103 x\r\nLink: a\r\n\r\nHTTP/1.1 204 x\r\n"), "none");
    assert_contains(get_reason_for_response("HTTP/1.1 400 Bad\r\n\r\n"), "status 400");
    assert_contains(get_reason_for_response("HTTP/1.1 100 x\r\n\r\nHTTP/1.1 503 x\r\n"),
                    "status 503");
    assert_contains(get_reason_for_response("HTTP/1.1 2000 x\r\n"), "status 2000");
    assert_contains(get_reason_for_response("HTTP/1.1 200"), "is not HTTP/1");
    assert_contains(get_reason_for_response("-ERR unknown command\r\n"), "is not HTTP/1");
    assert_contains(get_reason_for_response(""), "is not HTTP/1");
}

static const char *get_reason_for_endless_response(const char *head)
{
    static const char filler[4096];
    start_checker();
    int fd = accept_probe();
    assert_true(send(fd, head, strlen(head), MSG_NOSIGNAL) > 0);
    for (size_t sent = 0; send(fd, filler, sizeof filler, MSG_NOSIGNAL) > 0; sent++) {
        assert_true(sent < 1000);
        mux_fixture_run(&fixture, 0);
    }
    assert_true(errno == EPIPE || errno == ECONNRESET);
    close(fd);
    get_failure_reason();
    health_checker_free(checker, false);
    checker = nullptr;
    return failure_reason.text;
}

static void http_check_closes_on_an_unbounded_line_or_body(void **)
{
    use_http();
    assert_string_equal(get_reason_for_endless_response("HTTP/1.1 200 OK\r\n\r\n"), "none");
    assert_contains(get_reason_for_endless_response("HTTP/1.1 200 "), "is not HTTP/1");
}

static void descriptor_exhaustion_does_not_mark_the_backend_unhealthy(void **)
{
    struct rlimit limit;
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &limit), 0);
    use_http();
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){.rlim_max = limit.rlim_max}), 0);
    start_checker();
    mux_fixture_run(&fixture, INTERVAL_MS);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &limit), 0);
    assert_int_equal(accept_probe(), -1);
    assert_int_equal(update_count, 0);
}

static void run_grpc_probe(void *)
{
    setup_test(nullptr);
    service.health_check.kind = CONFIG_CHECK_GRPC;
    start_checker();
    teardown_test(nullptr);
}

static void any_allocation_may_fail(void **)
{
    assert_true(allocations_fail_each(run_grpc_probe, nullptr) >= 10);
}

/* Publication over a link */

static void publish_health(struct health_publisher *publisher, const char *name, bool is_unhealthy)
{
    health_publisher_set_status(publisher, name, is_unhealthy);
    while (health_publisher_notify_batch(publisher))
        continue;
    mux_fixture_run(&fixture, 0);
}

static void subscriber_receives_current_status_and_later_updates(void **)
{
    struct health_publisher publisher;
    struct health_subscriber subscriber;
    health_publisher_init(&publisher);
    publish_health(&publisher, "db", true);
    publish_health(&publisher, "over", true);
    publish_health(&publisher, "over", false);
    health_publisher_subscribe(&publisher, &subscriber, fixture.responder);
    publish_health(&publisher, "web", true);
    assert_true(mux_is_service_unhealthy(fixture.initiator, "db") &&
                mux_is_service_unhealthy(fixture.initiator, "web"));
    assert_int_equal(mux_get_state(fixture.initiator)->unhealthy_service_count, 2);
    publish_health(&publisher, "db", false);
    assert_true(!mux_is_service_unhealthy(fixture.initiator, "db") &&
                mux_is_service_unhealthy(fixture.initiator, "web"));
    list_remove(&subscriber.node);
    health_publisher_deinit(&publisher);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, setup_test, teardown_test)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(healthy_backend_is_probed_each_interval_without_updates),
        TEST(three_failures_mark_unhealthy_and_two_passes_mark_healthy),
        TEST(pass_between_failures_resets_the_failure_count),
        TEST(first_failure_marks_unhealthy_and_recovery_uses_the_fast_interval),
        TEST(status_survives_new_settings_and_clears_when_the_check_is_removed),
        TEST(restored_unhealthy_status_is_published_and_needs_two_passes),
        TEST(restored_healthy_status_needs_three_failures),
        TEST(first_result_of_a_changed_probe_decides),
        TEST(updates_contain_only_the_changed_addresses),
        TEST(unresponsive_grpc_server_fails_at_the_timeout),
        TEST(grpc_responses_other_than_serving_have_a_failure_reason),
        TEST(http_check_uses_the_final_status_code),
        TEST(http_check_closes_on_an_unbounded_line_or_body),
        TEST(descriptor_exhaustion_does_not_mark_the_backend_unhealthy),
        cmocka_unit_test(any_allocation_may_fail),
        TEST(subscriber_receives_current_status_and_later_updates),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
