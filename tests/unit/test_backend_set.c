/* The choice of a backend by its health, and the ejections that a hot restart restores. */
#include "base/clock.h"
#include "base/log.h"
#include "egress/backend_set.h"
#include "support/check.h"
#include "support/virtual_clock.h"

#include <event2/event.h>

constexpr size_t BACKEND_COUNT = 3;

static struct loop loop;
static struct resolver resolver;
static struct worker_context context = {.loop = &loop};
static struct account *account;
static struct endpoint endpoints[BACKEND_COUNT]; /* with the ports 1, 2 and 3 */
static struct config_service service;
static struct backend_set *set;

static int setup_test(void **)
{
    loop_init(&loop, event_base_new(), 0);
    resolver_init(&resolver, loop.base, 1000);
    for (size_t i = 0; i < BACKEND_COUNT; i++)
        endpoints[i] =
            (struct endpoint){.kind = ENDPOINT_IP, .host = "127.0.0.1", .port = (uint16_t)(i + 1)};
    service = (struct config_service){.backends = {.items = endpoints, .count = BACKEND_COUNT},
                                      .connect_timeout_us = 1'000'000};
    account = account_new(&context, "service", "db");
    set = backend_set_new(&resolver, account, &service);
    return 0;
}

static int teardown_test(void **)
{
    backend_set_unref(set);
    account_unref(account);
    event_base_free(loop.base);
    return 0;
}

static void set_health(size_t port, enum backend_health health)
{
    struct backend_health_change change = {.health = health};
    assert_true(endpoint_to_address(&endpoints[port - 1], &change.address));
    backend_set_update_health(set, &change);
}

/* Returns the ports that one stream tries, as decimal digits, and records `outcome` for the last.
 */
static unsigned pick_ports(size_t attempt_count, enum outcome outcome)
{
    struct backend_selection selection;
    const struct backend *backend = nullptr;
    unsigned ports = 0;
    backend_selection_init(&selection, set, clock_now_ms(), nullptr);
    while (attempt_count-- > 0 &&
           backend_selection_pick_next(&selection, clock_now_ms(), &backend) == BACKEND_SELECTED)
        ports = 10 * ports + address_get_port(&backend->address);
    backend_selection_record_outcome(&selection, outcome);
    backend_selection_deinit(&selection);
    return ports;
}

/* Returns the first choice of each of `stream_count` streams, as decimal digits. */
static unsigned pick_first_ports(size_t stream_count)
{
    unsigned ports = 0;
    for (size_t i = 0; i < stream_count; i++)
        ports = 10 * ports + pick_ports(1, OUTCOME_NONE);
    return ports;
}

static void unchecked_backend_is_used_only_without_a_healthy_one(void **)
{
    assert_int_equal(pick_first_ports(3), 123);
    set_health(2, BACKEND_HEALTHY);
    assert_int_equal(pick_first_ports(3), 222);
    set_health(3, BACKEND_UNHEALTHY);
    assert_int_equal(pick_ports(3, OUTCOME_NONE), 21);
    set_health(2, BACKEND_UNHEALTHY);
    assert_int_equal(pick_first_ports(3), 111);
    set_health(1, BACKEND_UNHEALTHY);
    assert_int_equal(pick_first_ports(1), 0);
}

static void replace_set(void)
{
    backend_set_unref(set);
    set = backend_set_new(&resolver, account, &service);
}

static void ejection_is_restored_only_with_the_same_settings(void **)
{
    struct saved_targets saved;
    saved_targets_init(&saved);
    assert_int_equal(pick_ports(1, OUTCOME_TIMEOUT), 1);
    backend_set_save_targets(set, &saved);
    replace_set();
    backend_set_restore_targets(set, &saved);
    assert_int_equal(pick_first_ports(4), 2323);

    service.backends.count--;
    replace_set();
    backend_set_restore_targets(set, &saved);
    assert_int_equal(pick_first_ports(4), 1212);
    saved_targets_deinit(&saved);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, setup_test, teardown_test)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(unchecked_backend_is_used_only_without_a_healthy_one),
        TEST(ejection_is_restored_only_with_the_same_settings),
    };
    log_configure(LOG_LEVEL_ERROR, LOG_FORMAT_TEXT);
    virtual_clock_start();
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
