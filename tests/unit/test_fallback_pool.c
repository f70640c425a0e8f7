/* The fallback pool, with a Unix socket as the server; and the original destination cache. */
#include "egress/fallback_pool.h"
#include "ingress/original_dst_cache.h"
#include "stream/tcp_relay.h"
#include "support/allocations.h"
#include "support/check.h"
#include "support/fake_conn.h"
#include "support/mux_fixture.h"
#include "support/unix_socket.h"
#include "support/virtual_clock.h"

#include <event2/event.h>
#include <unistd.h>

constexpr int IDLE_TIMEOUT_MS = 1000;

static struct mux_fixture fixture;
static struct resolver resolver;
static struct fallback_pool *pool;
static struct account *route;
static struct fake_conn client;
static struct unix_socket unix_socket;
static int listener;

static int set_up(void **)
{
    mux_fixture_start(&fixture, nullptr);
    resolver_init(&resolver, fixture.loop.base, 1000);
    unix_socket_init(&unix_socket);
    listener = unix_socket_listen(&unix_socket);
    route = mux_fixture_create_account(&fixture, "route");
    fake_conn_init(&client);
    pool = fallback_pool_new(&fixture.context, &fixture.http2, &resolver, MUX_FIXTURE_WINDOW_MAX,
                             &fixture.reserve, &fixture.windows);
    return 0;
}

static int tear_down(void **)
{
    fallback_pool_free(pool);
    tcp_relay_abort_all(&fixture.context, &(struct mux_reset){.reason = MUX_DRAINING});
    mux_fixture_stop(&fixture);
    fake_conn_deinit(&client);
    account_unref(route);
    close(listener);
    unix_socket_remove(&unix_socket);
    return 0;
}

/* Opens a stream, and returns the server's socket for it, or -1. */
static int open_stream(void)
{
    struct mux_reset refusal;
    allocations_set_paused(true);
    struct tcp_relay *relay = tcp_relay_new(route, &refusal);
    assert_true(tcp_relay_attach_conn(relay, &client.base, true));
    allocations_set_paused(false);
    if (!fallback_pool_open_stream(pool, tcp_relay_get_stream(relay), &(struct mux_open_params){},
                                   &unix_socket.endpoint, 100))
        mux_stream_fail(tcp_relay_get_stream(relay), &mux_out_of_memory);
    mux_fixture_run(&fixture, 0);
    return accept4(listener, nullptr, nullptr, SOCK_NONBLOCK);
}

static void idle_stream_keeps_its_target_and_leaves_no_timer_after_close(void **)
{
    int fd = open_stream();
    virtual_clock_run_in_steps(&fixture.loop, 100000, 500);
    assert_int_equal(write(fd, "late", 4), 4);
    close(fd);
    client.input_eof = true;
    fake_conn_notify(&client, LOCAL_READABLE);
    virtual_clock_run_in_steps(&fixture.loop, 40000, 500);
    assert_string_equal(buffer_get_string(&client.output), "late");
    assert_int_equal(client.close_state, FAKE_CLOSED);
    assert_int_equal(event_base_get_num_events(fixture.loop.base, EVENT_BASE_COUNT_ADDED), 0);
}

static void check_stream_delivers_or_resets(void *)
{
    set_up(nullptr);
    int fd = pool != nullptr ? open_stream() : -1;
    if (fd >= 0)
        (void)send(fd, "word", 4, MSG_NOSIGNAL);
    mux_fixture_run(&fixture, 5);
    assert_true(pool == nullptr || client.close_state == FAKE_ABORTED || client.output.len == 4);
    if (fd >= 0)
        close(fd);
    tear_down(nullptr);
}

static void any_allocation_may_fail(void **)
{
    assert_true(allocations_fail_each(check_stream_delivers_or_resets, nullptr) >= 15);
}

struct fake_original_dst {
    enum original_dst_usage usage;
    bool is_evicted;
};

static enum original_dst_usage get_usage(const void *entry)
{
    return ((const struct fake_original_dst *)entry)->usage;
}

static void on_evict(void *entry)
{
    ((struct fake_original_dst *)entry)->is_evicted = true;
}

static struct address make_test_address(size_t number)
{
    return address_from_ip((uint8_t[]){192, 0, 2, (uint8_t)number}, 4, 80);
}

static struct original_dst_cache *create_filled_cache(struct fake_original_dst *routes,
                                                      size_t count, size_t max_entries)
{
    static const struct original_dst_cache_events events = {.get_usage = get_usage,
                                                            .on_evict = on_evict};
    struct original_dst_cache *cache =
        original_dst_cache_new(fixture.loop.base, &events, IDLE_TIMEOUT_MS, max_entries);
    for (size_t i = 0; i < count; i++) {
        struct address address = make_test_address(i);
        assert_true(original_dst_cache_add(cache, &address, &routes[i]));
    }
    return cache;
}

static void original_dst_route_is_evicted_after_the_idle_timeout(void **)
{
    struct fake_original_dst routes[] = {
        {.usage = ORIGINAL_DST_IDLE}, {.usage = ORIGINAL_DST_IDLE}, {.usage = ORIGINAL_DST_BUSY}};
    struct original_dst_cache *cache = create_filled_cache(routes, COUNT_OF(routes), 10);
    struct address second = make_test_address(1);
    mux_fixture_run(&fixture, IDLE_TIMEOUT_MS);
    assert_false(routes[0].is_evicted);
    assert_ptr_equal(original_dst_cache_find(cache, &second), &routes[1]);
    mux_fixture_run(&fixture, IDLE_TIMEOUT_MS / 2);
    assert_true(routes[0].is_evicted && !routes[1].is_evicted);
    mux_fixture_run(&fixture, IDLE_TIMEOUT_MS);
    assert_null(original_dst_cache_find(cache, &second));
    assert_false(routes[2].is_evicted);
    original_dst_cache_free(cache);
    assert_true(routes[2].is_evicted);
}

static void only_idle_original_dst_routes_are_evicted(void **)
{
    struct fake_original_dst routes[] = {{.usage = ORIGINAL_DST_BUSY},
                                         {.usage = ORIGINAL_DST_IDLE},
                                         {.usage = ORIGINAL_DST_IDLE},
                                         {.usage = ORIGINAL_DST_IDLE_WITH_LINK}};
    struct original_dst_cache *cache = create_filled_cache(routes, COUNT_OF(routes), 3);
    assert_true(routes[1].is_evicted && !routes[3].is_evicted);
    original_dst_cache_evict_idle_link(cache);
    original_dst_cache_evict_idle_link(cache);
    assert_true(routes[3].is_evicted && !routes[0].is_evicted && !routes[2].is_evicted);
    original_dst_cache_free(cache);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(idle_stream_keeps_its_target_and_leaves_no_timer_after_close),
        cmocka_unit_test(any_allocation_may_fail),
        TEST(original_dst_route_is_evicted_after_the_idle_timeout),
        TEST(only_idle_original_dst_routes_are_evicted),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
