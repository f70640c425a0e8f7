/* The state that a hot restart passes on: merging workers, encoding, and restoring a balancer. */
#include "server/restart/restart_ipc.h"
#include "server/restart/saved_state.h"
#include "support/allocations.h"
#include "support/check.h"

constexpr size_t TARGET_COUNT = 3;
constexpr size_t MANY_BACKENDS = 8000;

/* The two processes' clocks differ, as in two time namespaces. */
constexpr uint64_t OLD_NOW_MS = 900'000;
constexpr uint64_t NEW_NOW_MS = 200'000;

struct balancer_worker {
    struct balancer balancer;
    struct balancer_target targets[TARGET_COUNT];
    struct address addresses[TARGET_COUNT];
    _Atomic uint64_t sticky_key;
};

static struct saved_state *sent, *received;
static struct buffer last_body;
static size_t message_count;

static int setup_test(void **)
{
    sent = saved_state_new();
    received = saved_state_new();
    message_count = 0;
    return 0;
}

static int teardown_test(void **)
{
    saved_state_free(sent);
    saved_state_free(received);
    buffer_free(&last_body);
    return 0;
}

static struct address make_address(size_t index)
{
    return address_from_ip((uint8_t[]){10, 0, (uint8_t)(index >> 8), (uint8_t)index}, 4, 80);
}

static const struct address *get_address(const void *user)
{
    return user;
}

static bool is_ready(const void *)
{
    return true;
}

/* Ids and keys start at `first_id`, since they differ between processes. */
static void init_worker(struct balancer_worker *worker, uint64_t first_id)
{
    *worker = (struct balancer_worker){.balancer.config.sticky_key = &worker->sticky_key};
    for (size_t i = 0; i < TARGET_COUNT; i++) {
        worker->addresses[i] = make_address(i);
        worker->targets[i] = (struct balancer_target){
            .id = first_id + i, .key = first_id + i, .user = &worker->addresses[i]};
    }
    balancer_set_targets(&worker->balancer, worker->targets, TARGET_COUNT);
}

/* Returns the duration of the resulting ejection. */
static uint32_t record_timeout(struct balancer_worker *worker, size_t index, uint64_t now_ms)
{
    struct ejection_sample sample = {OUTCOME_TIMEOUT, now_ms, now_ms};
    struct ejection_decision decision = {};
    balancer_expire_ejections(&worker->balancer, now_ms);
    balancer_record_outcome(&worker->balancer, worker->targets[index].id, &sample, is_ready,
                            &decision);
    return decision.ejected_ms;
}

static bool deliver_body(void *, const struct writer *body)
{
    assert_false(body->failed);
    assert_true(body->len < RESTART_MESSAGE_MAX);
    message_count++;
    last_body.len = 0;
    buffer_append(&last_body, body->start, body->len);
    saved_state_decode(received, cursor_from_bytes(body->start, body->len), NEW_NOW_MS);
    return true;
}

static struct saved_section *transfer_section(enum saved_kind kind, const char *name)
{
    assert_true(saved_state_encode(sent, OLD_NOW_MS, deliver_body, nullptr));
    struct saved_section *section = saved_state_find_section(received, kind, name);
    assert_non_null(section);
    return section;
}

static void ejection_keeps_its_remaining_time_and_backoff(void **)
{
    struct balancer_worker workers[3];
    for (size_t i = 0; i < COUNT_OF(workers); i++)
        init_worker(&workers[i], 10 * i + 1);
    record_timeout(&workers[0], 1, OLD_NOW_MS - 3500);
    record_timeout(&workers[0], 1, OLD_NOW_MS - 2500);
    assert_int_equal(record_timeout(&workers[0], 1, OLD_NOW_MS - 500), 4000);
    assert_int_equal(record_timeout(&workers[1], 1, OLD_NOW_MS - 100), 1000);
    struct saved_section *route = saved_state_find_or_add_section(sent, SAVED_ROUTE, "db");
    for (size_t i = 0; i < 2; i++)
        saved_targets_add_balancer(&route->targets, &workers[i].balancer, get_address, OLD_NOW_MS);

    struct balancer *balancer = &workers[2].balancer;
    struct outlier_stats outliers = {};
    saved_targets_restore_ejections(&transfer_section(SAVED_ROUTE, "db")->targets, balancer,
                                    get_address, &outliers);
    assert_int_equal(balancer->ejected_count, 1);
    assert_int_equal(outliers.count, 1);
    assert_int_equal(outliers.entries[0].ejections, 0);
    outlier_stats_deinit(&outliers);
    balancer_expire_ejections(balancer, NEW_NOW_MS + 3499);
    assert_int_equal(workers[2].targets[1].ejection.state, EJECTION_EJECTED);
    balancer_expire_ejections(balancer, NEW_NOW_MS + 3500);
    assert_int_equal(workers[2].targets[1].ejection.state, EJECTION_HALF_OPEN);
    assert_int_equal(record_timeout(&workers[2], 1, NEW_NOW_MS + 3500), 8000);
}

static void sticky_target_is_identified_by_address(void **)
{
    struct balancer_worker previous;
    struct balancer_worker next;
    init_worker(&previous, 1);
    init_worker(&next, 21);
    previous.sticky_key = 3;
    saved_targets_add_balancer(&saved_state_find_or_add_section(sent, SAVED_ROUTE, "db")->targets,
                               &previous.balancer, get_address, OLD_NOW_MS);
    saved_targets_restore_sticky(&transfer_section(SAVED_ROUTE, "db")->targets, &next.balancer,
                                 get_address);
    assert_int_equal(next.sticky_key, 23);
    assert_null(saved_state_find_section(received, SAVED_SERVICE, "db"));
}

static void add_unhealthy(struct saved_section *service, struct address address)
{
    struct health_record *record =
        address_map_find_or_add(&service->health.records, &address, sizeof *record);
    record->status = BACKEND_UNHEALTHY;
    record->consecutive_mismatches = 1;
    record->was_ever_healthy = true;
    error_set(&record->failure_reason, 0, "refused");
}

static void thousands_of_backends_share_few_messages(void **)
{
    struct saved_section *service = saved_state_find_or_add_section(sent, SAVED_SERVICE, "db");
    service->health.all_unhealthy = true;
    for (size_t i = 0; i < MANY_BACKENDS; i++)
        add_unhealthy(service, make_address(i));
    const struct health_state *health = &transfer_section(SAVED_SERVICE, "db")->health;
    assert_int_equal(message_count, 27);
    assert_true(health->all_unhealthy);
    assert_int_equal(address_map_get_count(&health->records), MANY_BACKENDS);
    struct address last = make_address(MANY_BACKENDS - 1);
    const struct health_record *record = address_map_find(&health->records, &last);
    assert_true(record->status == BACKEND_UNHEALTHY && record->was_ever_healthy);
    assert_int_equal(record->consecutive_mismatches, 1);
    assert_string_equal(record->failure_reason.text, "refused");
}

static void every_address_family_is_preserved(void **)
{
    struct address addresses[] = {address_from_ip((uint8_t[16]){0xfe, 0x80, [15] = 1}, 16, 0),
                                  address_from_ip((uint8_t[]){10, 0, 0, 1}, 4, 0)};
    addresses[0].v6.sin6_scope_id = 7;
    buffer_append(&saved_state_find_or_add_section(sent, SAVED_HOST, "db.test")->addresses,
                  addresses, sizeof addresses);
    struct address abstract;
    assert_true(
        endpoint_to_address(&(struct endpoint){.kind = ENDPOINT_UNIX, .host = "@db"}, &abstract));
    add_unhealthy(saved_state_find_or_add_section(sent, SAVED_SERVICE, "db"), abstract);

    const struct buffer *answer = &transfer_section(SAVED_HOST, "db.test")->addresses;
    const struct address *decoded = (const void *)answer->data;
    assert_int_equal(answer->len, sizeof addresses);
    assert_memory_equal(&decoded[0].v6, &addresses[0].v6, sizeof addresses[0].v6);
    assert_true(address_equal(&decoded[1], &addresses[1]));
    const struct saved_section *service = saved_state_find_section(received, SAVED_SERVICE, "db");
    assert_non_null(address_map_find(&service->health.records, &abstract));
}

/* Leaves a body with each record type in `last_body`. */
static void encode_all_record_types(void)
{
    struct balancer_worker worker;
    init_worker(&worker, 1);
    worker.sticky_key = 1;
    record_timeout(&worker, 1, OLD_NOW_MS);
    struct saved_section *service = saved_state_find_or_add_section(sent, SAVED_SERVICE, "db");
    saved_targets_add_balancer(&service->targets, &worker.balancer, get_address, OLD_NOW_MS);
    buffer_append(&service->addresses, worker.addresses, sizeof worker.addresses);
    add_unhealthy(service, worker.addresses[2]);
    transfer_section(SAVED_SERVICE, "db");
}

static void decode_last_body(void *)
{
    struct saved_state *state = saved_state_new();
    if (state == nullptr)
        return;
    saved_state_decode(state, cursor_from_bytes(last_body.data, last_body.len), NEW_NOW_MS);
    list_for_each (node, &state->sections) {
        const struct saved_section *section = container_of(node, struct saved_section, node);
        address_map_for_each (const struct health_record, record, &section->health.records)
            assert_true(record->status < BACKEND_HEALTH_COUNT);
        address_map_for_each (const struct saved_ejection, saved, &section->targets.ejections)
            assert_true(saved->ejection.until_ms <= NEW_NOW_MS + EJECTION_MAX_MS &&
                        saved->ejection.since_ms <= NEW_NOW_MS);
    }
    saved_state_free(state);
}

static void corrupt_or_truncated_body_yields_only_valid_state(void **)
{
    encode_all_record_types();
    for (size_t i = 0; i < last_body.len; i++) {
        for (unsigned step = 0; step <= UINT8_MAX; step++) {
            last_body.data[i]++;
            decode_last_body(nullptr);
        }
    }
    assert_true(allocations_fail_each(decode_last_body, nullptr) >= 4);
    while (--last_body.len > 0)
        decode_last_body(nullptr);
}

static void unknown_record_is_skipped(void **)
{
    static const uint8_t unknown_record[] = {200, 0, 2, 1, 2};
    encode_all_record_types();
    struct buffer body = {};
    buffer_append(&body, unknown_record, sizeof unknown_record);
    buffer_append(&body, last_body.data, last_body.len);
    struct saved_state *state = saved_state_new();
    saved_state_decode(state, cursor_from_bytes(body.data, body.len), NEW_NOW_MS);
    const struct saved_section *service = saved_state_find_section(state, SAVED_SERVICE, "db");
    assert_int_equal(address_map_get_count(&service->health.records), 1);
    saved_state_free(state);
    buffer_free(&body);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, setup_test, teardown_test)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(ejection_keeps_its_remaining_time_and_backoff),
        TEST(sticky_target_is_identified_by_address),
        TEST(thousands_of_backends_share_few_messages),
        TEST(every_address_family_is_preserved),
        TEST(corrupt_or_truncated_body_yields_only_valid_state),
        TEST(unknown_record_is_skipped),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
