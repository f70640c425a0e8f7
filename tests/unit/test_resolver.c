/* Name resolution, from getaddrinfo() up to a route's peers. getaddrinfo() is a test double that
 * runs on the real lookup threads; the clock is virtual. */
#include "base/clock.h"
#include "base/log.h"
#include "egress/backend_set.h"
#include "peer/peer_set.h"
#include "rdma/setup/qp_quota.h"
#include "support/allocations.h"
#include "support/check.h"
#include "support/virtual_clock.h"

#include <arpa/inet.h>
#include <errno.h>
#include <event2/event.h>
#include <netdb.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

constexpr int REFRESH_MS = 5000;
constexpr int TIMEOUT_MS = 20000; /* of real time */
constexpr int NAME_COUNT = 1000;

/* What every name resolves to: 127.0.0.N for each digit of `hosts`. */
static const char *_Atomic hosts;
static atomic_int status, error_code;
static atomic_size_t lookup_count, running_count;
static pthread_rwlock_t lookup_lock = PTHREAD_RWLOCK_INITIALIZER;

struct fake_addrinfo {
    struct addrinfo info;
    struct sockaddr_in address;
};

/* These two override the C library's functions. */
int getaddrinfo(const char *, const char *, const struct addrinfo *, struct addrinfo **pai)
{
    running_count++;
    pthread_rwlock_rdlock(&lookup_lock);
    pthread_rwlock_unlock(&lookup_lock);
    running_count--;
    lookup_count++;
    errno = error_code;
    if (status != 0)
        return status;
    const char *digits = hosts;
    struct fake_addrinfo *all = calloc(strlen(digits), sizeof *all);
    for (size_t i = 0; digits[i] != '\0'; i++) {
        all[i].address.sin_family = AF_INET;
        all[i].address.sin_addr.s_addr = htonl(0x7f000000U + (uint32_t)(digits[i] - '0'));
        all[i].info =
            (struct addrinfo){.ai_addr = (struct sockaddr *)&all[i].address,
                              .ai_addrlen = sizeof all[i].address,
                              .ai_next = digits[i + 1] != '\0' ? &all[i + 1].info : nullptr};
    }
    *pai = &all->info;
    return 0;
}

void freeaddrinfo(struct addrinfo *ai)
{
    free(ai);
}

static const struct endpoint db = {.kind = ENDPOINT_NAME, .host = "db.test", .port = 7};
static struct loop loop;
static struct resolver resolver;
static struct resolver_watch watch;
static size_t answer_count;

static void on_answer(struct resolver_watch *)
{
    answer_count++;
}

static int set_up(void **)
{
    hosts = "12";
    status = error_code = 0;
    lookup_count = answer_count = 0;
    loop_init(&loop, event_base_new(), 0);
    resolver_init(&resolver, loop.base, REFRESH_MS);
    return 0;
}

static int tear_down(void **)
{
    resolver_remove_watch(&watch);
    assert_int_equal(resolver.subscription_count, 0);
    event_base_free(loop.base);
    return 0;
}

static void wait_for_result(const struct resolver *source)
{
    assert_true(message_queue_wait(source->result_queue, TIMEOUT_MS));
}

static void wait_for_count(const atomic_size_t *counter, size_t count)
{
    for (size_t ms = 0; ms < TIMEOUT_MS && *counter < count; ms++)
        usleep(1000);
    assert_int_equal(*counter, count);
}

/* `lookup_lock` delays the result until the clock has stopped advancing. */
static void expect_lookup_in(const struct resolver *source, uint64_t ms)
{
    size_t before = lookup_count;
    if (ms > 0)
        virtual_clock_run(&loop, ms - 1);
    assert_int_equal(lookup_count, before);
    pthread_rwlock_wrlock(&lookup_lock);
    virtual_clock_run(&loop, ms > 0);
    pthread_rwlock_unlock(&lookup_lock);
    wait_for_result(source);
    virtual_clock_run(&loop, 0);
    assert_int_equal(lookup_count, before + 1);
}

static const struct resolver_answer *watch_db(void)
{
    assert_true(resolver_add_watch(&resolver, &db, &watch, on_answer));
    expect_lookup_in(&resolver, 0);
    assert_int_equal(answer_count, 1);
    assert_int_equal(resolver_get_answer(&watch)->count, 2);
    return resolver_get_answer(&watch);
}

static void reordered_answer_is_not_a_change(void **)
{
    const struct resolver_answer *answer = watch_db();
    hosts = "21";
    expect_lookup_in(&resolver, REFRESH_MS);
    assert_int_equal(answer_count, 1);
    assert_string_equal(address_format(&answer->addresses[0]).text, "127.0.0.1:7");
    hosts = "23";
    expect_lookup_in(&resolver, REFRESH_MS);
    assert_int_equal(answer_count, 2);
    assert_string_equal(address_format(&answer->addresses[1]).text, "127.0.0.3:7");
}

static void nonexistent_name_clears_addresses_but_temporary_failure_keeps_them(void **)
{
    const struct resolver_answer *answer = watch_db();
    status = EAI_AGAIN;
    expect_lookup_in(&resolver, REFRESH_MS);
    assert_int_equal(answer->count, 2);
    assert_contains(answer->failure.text, "cannot resolve db.test");

    status = EAI_NONAME;
    error_code = EMFILE;
    expect_lookup_in(&resolver, 1000);
    assert_int_equal(answer->count, 2);
    error_code = 0;
    expect_lookup_in(&resolver, 1000);
    assert_int_equal(answer->count, 0);

    status = 0;
    expect_lookup_in(&resolver, 1000);
    assert_int_equal(answer->count, 2);
    assert_string_equal(answer->failure.text, "");
}

static void refresh_is_immediate_but_rate_limited(void **)
{
    watch_db();
    resolver_refresh_name(&watch);
    resolver_refresh_name(&watch);
    expect_lookup_in(&resolver, RESOLVER_MIN_REFRESH_MS);
    virtual_clock_run(&loop, RESOLVER_MIN_REFRESH_MS);
    resolver_refresh_name(&watch);
    expect_lookup_in(&resolver, 0);
    expect_lookup_in(&resolver, REFRESH_MS);
}

static void workers_and_ports_share_one_lookup(void **)
{
    struct resolver other;
    struct resolver_watch other_watch;
    struct endpoint other_port = db;
    other_port.port = 8;
    watch_db();
    resolver_init(&other, loop.base, REFRESH_MS);
    assert_true(resolver_add_watch(&other, &other_port, &other_watch, on_answer));
    virtual_clock_run(&loop, 0);
    assert_string_equal(address_format(resolver_get_answer(&other_watch)->addresses).text,
                        "127.0.0.1:8");
    assert_int_equal(lookup_count, 1);

    hosts = "3";
    expect_lookup_in(&resolver, REFRESH_MS);
    assert_string_equal(address_format(resolver_get_answer(&other_watch)->addresses).text,
                        "127.0.0.3:8");
    resolver_remove_watch(&other_watch);
}

static void names_added_together_have_staggered_refreshes(void **)
{
    struct resolver_watch second;
    struct endpoint web = {.kind = ENDPOINT_NAME, .host = "web.test", .port = 7};
    watch_db();
    assert_true(resolver_add_watch(&resolver, &web, &second, on_answer));
    expect_lookup_in(&resolver, 0);
    expect_lookup_in(&resolver, REFRESH_MS - 5);
    expect_lookup_in(&resolver, 5);
    expect_lookup_in(&resolver, REFRESH_MS - 5);
    resolver_remove_watch(&second);
}

static size_t count_threads(void)
{
    char line[128];
    size_t threads = 0;
    FILE *file = fopen("/proc/self/status", "r");
    assert_non_null(file);
    /* NOLINTNEXTLINE(clang-analyzer-unix.Stream): a failed call fails the test */
    while (fgets(line, sizeof line, file) != nullptr)
        if (strncmp(line, "Threads:", 8) == 0)
            threads = strtoul(line + 8, nullptr, 10);
    fclose(file);
    return threads;
}

static void slow_resolver_uses_bounded_threads_and_blocks_no_removal(void **)
{
    static struct resolver_watch watches[NAME_COUNT];
    size_t threads = count_threads();
    pthread_rwlock_wrlock(&lookup_lock);
    for (size_t i = 0; i < NAME_COUNT; i++) {
        struct endpoint name = db;
        snprintf(name.host, sizeof name.host, "db-%zu.test", i);
        assert_true(resolver_add_watch(&resolver, &name, &watches[i], on_answer));
    }
    virtual_clock_run(&loop, 0);
    wait_for_count(&running_count, DNS_THREADS_MAX);
    assert_true(count_threads() <= threads + DNS_THREADS_MAX);
    for (size_t i = 0; i < NAME_COUNT; i++)
        resolver_remove_watch(&watches[i]);
    pthread_rwlock_unlock(&lookup_lock);
    wait_for_count(&lookup_count, DNS_THREADS_MAX);
    assert_int_equal(answer_count, 0);
}

/* The link budget is 0, so no connection is opened. */
static struct budget no_links, nothing_pinned;
static struct qp_quota qp_quota;
static const struct peer_settings settings = {.failover_ms = 3000,
                                              .resume_ms = 15000,
                                              .dns_refresh_ms = REFRESH_MS,
                                              .links = &no_links,
                                              .qp_quota = &qp_quota};

static void ignore_change(void *)
{
}

static void stop_peers(struct peer_manager *peers, struct peer_set *set)
{
    peer_manager_stop(peers);
    peer_set_free(set);
    peer_manager_free(peers);
}

static void resolve_peer_set(void *user)
{
    size_t *countdown = user;
    struct peer_manager *peers = peer_manager_new(&loop, &settings, 0, nullptr, nullptr);
    struct peer_set *set = peer_set_new(peers, &db, 1, nullptr, ignore_change, nullptr);
    pthread_rwlock_wrlock(&lookup_lock);
    virtual_clock_run(&loop, 0);
    pthread_rwlock_unlock(&lookup_lock);
    wait_for_result(&peers->resolver);
    allocations_fail_after(*countdown);
    virtual_clock_run(&loop, 0);
    *countdown = allocations_restore() ? *countdown + 1 : 0;

    for (size_t ms = 0; ms < TIMEOUT_MS && peers->dialer_set.by_address.count < 2; ms++) {
        virtual_clock_run(&loop, 10);
        usleep(100);
    }
    assert_int_equal(peers->dialer_set.by_address.count, 2);
    stop_peers(peers, set);
}

static void every_address_gets_a_dialer_whichever_allocation_fails(void **)
{
    size_t countdown = 0;
    size_t runs = 0;
    do {
        resolve_peer_set(&countdown);
        runs++;
    } while (countdown > 0);
    assert_true(runs > 5);
}

static void waiting_streams_trigger_a_refresh(void **)
{
    struct peer_manager *peers = peer_manager_new(&loop, &settings, 0, nullptr, nullptr);
    struct peer_set *set = peer_set_new(peers, &db, 1, nullptr, ignore_change, nullptr);
    expect_lookup_in(&peers->resolver, 0);
    uint64_t version = peers->sources.version;
    peer_set_wait_for_link(set);
    expect_lookup_in(&peers->resolver, RESOLVER_MIN_REFRESH_MS);
    assert_int_equal(peers->sources.version, version);
    stop_peers(peers, set);
}

static enum peer_host_match find_loopback_host(struct peer_set *set, uint8_t last_byte,
                                               struct peer_host *out)
{
    struct address address = address_from_ip((uint8_t[]){127, 0, 0, last_byte}, 4, 5432);
    return peer_set_find_host(set, &address, out);
}

static void host_is_found_by_the_current_and_previous_addresses_of_a_name(void **)
{
    struct peer_host host;
    struct peer_manager *peers = peer_manager_new(&loop, &settings, 0, nullptr, nullptr);
    struct peer_set *set = peer_set_new(peers, &db, 1, "db.test", ignore_change, nullptr);
    assert_int_equal(find_loopback_host(set, 2, &host), PEER_HOST_PENDING);
    expect_lookup_in(&peers->resolver, 0);
    assert_int_equal(find_loopback_host(set, 3, &host), PEER_HOST_ABSENT);

    hosts = "13";
    peer_set_wait_for_link(set);
    expect_lookup_in(&peers->resolver, RESOLVER_MIN_REFRESH_MS);
    assert_int_equal(find_loopback_host(set, 3, &host), PEER_HOST_FOUND);
    assert_int_equal(find_loopback_host(set, 2, &host), PEER_HOST_FOUND);
    assert_int_equal(host.count, 1);
    assert_string_equal(endpoint_format(&host.endpoints[0]).text, "127.0.0.2:7");
    assert_string_equal(host.identity, "db.test");
    stop_peers(peers, set);
}

static struct address make_numbered_address(size_t number)
{
    return address_from_ip((uint8_t[]){10, 0, (uint8_t)(number >> 8), (uint8_t)number}, 4, 7);
}

static void host_history_drops_the_oldest_previous_address(void **)
{
    struct host_history history;
    host_history_init(&history);
    for (size_t number = 1; number <= HOST_HISTORY_PREVIOUS_MAX + 2; number++) {
        struct address current[] = {make_numbered_address(0), make_numbered_address(number)};
        assert_true(host_history_record(&history, current, COUNT_OF(current)));
    }
    for (size_t number = 0; number <= HOST_HISTORY_PREVIOUS_MAX + 2; number++) {
        struct address address = make_numbered_address(number);
        assert_int_equal(host_history_contains(&history, &address), number != 1);
    }
    host_history_deinit(&history);
}

static void routes_share_sources_and_dials_run_in_batches(void **)
{
    static struct endpoint endpoints[NAME_COUNT];
    for (size_t i = 0; i < NAME_COUNT; i++)
        endpoints[i] =
            (struct endpoint){.kind = ENDPOINT_IP, .host = "127.0.0.1", .port = (uint16_t)(i + 1)};
    struct peer_manager *peers = peer_manager_new(&loop, &settings, 0, nullptr, nullptr);
    struct peer_set *set =
        peer_set_new(peers, endpoints, NAME_COUNT, nullptr, ignore_change, nullptr);
    peer_set_free(peer_set_new(peers, endpoints, NAME_COUNT, nullptr, ignore_change, nullptr));
    assert_int_equal(peers->sources.version, NAME_COUNT);

    size_t iteration_count = 1;
    event_base_loop(loop.base, EVLOOP_ONCE | EVLOOP_NONBLOCK);
    while (!loop_finish_iteration(&loop))
        iteration_count++;
    assert_int_equal(iteration_count, NAME_COUNT / LOOP_BACKGROUND_TASKS_PER_ITERATION);
    stop_peers(peers, set);
}

static size_t resume_count;

static void count_resume(struct loop_task *)
{
    resume_count++;
}

static void stream_waits_for_first_backend_lookup_until_its_deadline(void **)
{
    struct worker_context context = {.loop = &loop};
    struct account *account = account_new(&context, "service", "db");
    struct endpoint endpoint = db;
    struct config_service service = {.backends = {.items = &endpoint, .count = 1},
                                     .connect_timeout_us = 100000};
    struct backend_set *set = backend_set_new(&resolver, account, &service);
    struct backend_selection early;
    struct backend_selection late;
    const struct backend *backend = nullptr;
    struct error text;
    pthread_rwlock_wrlock(&lookup_lock);
    backend_selection_init(&early, set, clock_now_ms(), count_resume);
    assert_int_equal(backend_selection_pick_next(&early, clock_now_ms(), &backend),
                     BACKEND_RESOLVING);
    virtual_clock_run(&loop, 99);
    backend_selection_init(&late, set, clock_now_ms(), count_resume);
    assert_int_equal(backend_selection_pick_next(&late, clock_now_ms(), &backend),
                     BACKEND_RESOLVING);
    assert_int_equal(resume_count, 0);
    virtual_clock_run(&loop, 1);
    assert_int_equal(resume_count, 1);
    assert_int_equal(backend_selection_pick_next(&early, clock_now_ms(), &backend), BACKEND_NONE);
    assert_int_equal(backend_selection_make_refusal(&early, &text).reason, MUX_BACKEND_DOWN);
    assert_contains(text.text, "cannot resolve db.test");

    pthread_rwlock_unlock(&lookup_lock);
    wait_for_result(&resolver);
    virtual_clock_run(&loop, 0);
    assert_int_equal(resume_count, 2);
    assert_int_equal(backend_selection_pick_next(&late, clock_now_ms(), &backend),
                     BACKEND_SELECTED);
    backend_selection_deinit(&early);
    backend_selection_deinit(&late);
    backend_set_unref(set);
    account_unref(account);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(reordered_answer_is_not_a_change),
        TEST(nonexistent_name_clears_addresses_but_temporary_failure_keeps_them),
        TEST(refresh_is_immediate_but_rate_limited),
        TEST(workers_and_ports_share_one_lookup),
        TEST(names_added_together_have_staggered_refreshes),
        TEST(slow_resolver_uses_bounded_threads_and_blocks_no_removal),
        TEST(stream_waits_for_first_backend_lookup_until_its_deadline),
        TEST(waiting_streams_trigger_a_refresh),
        TEST(host_is_found_by_the_current_and_previous_addresses_of_a_name),
        TEST(host_history_drops_the_oldest_previous_address),
        TEST(routes_share_sources_and_dials_run_in_batches),
        TEST(every_address_gets_a_dialer_whichever_allocation_fails),
    };
    log_configure(LOG_LEVEL_ERROR, LOG_FORMAT_TEXT);
    virtual_clock_start();
    qp_quota_init(&qp_quota, &nothing_pinned);
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
