/* How much of the replay log a bulk stream may fill beside small messages. */
#include "mux/scheduler.h"
#include "support/check.h"

static struct scheduler scheduler;
static struct replay_log replay;
static struct scheduler_entry bulk_entry, small_entry;

static void init_scheduler(bool has_short_round_trip)
{
    scheduler =
        (struct scheduler){.burst_bytes = SIZE_MAX, .has_short_round_trip = has_short_round_trip};
    replay = (struct replay_log){.capacity = KIB(512)};
    bulk_entry = (struct scheduler_entry){.is_bulk = true};
    list_init(&scheduler.interactive);
    list_init(&scheduler.bulk);
    scheduler_enqueue(&scheduler, &bulk_entry);
}

/* Returns the bytes that the bulk stream writes after an acknowledgement of all earlier ones. */
static size_t fill_replay_log(void)
{
    replay.tail = replay.head;
    for (struct scheduler_pick pick; (pick = scheduler_pick_next(&scheduler, &replay)).entry;) {
        replay.head += pick.payload_max;
        scheduler_charge_entry(&scheduler, &replay, pick.entry, pick.payload_max,
                               SCHEDULER_BUFFER_FULL);
    }
    return replay_log_get_used(&replay);
}

static void send_small_message(void)
{
    scheduler_charge_entry(&scheduler, &replay, &small_entry, 64, SCHEDULER_FINISHED);
}

static void bulk_is_limited_only_while_small_messages_are_sent(void **)
{
    init_scheduler(true);
    assert_in_range(fill_replay_log(), KIB(480), KIB(512));
    for (int i = 0; i < 1000; i++) {
        send_small_message();
        assert_in_range(fill_replay_log(), KIB(32), KIB(128));
    }
    for (size_t total = 0; total < MIB(4);)
        total += fill_replay_log();
    assert_in_range(fill_replay_log(), KIB(480), KIB(512));
}

static void bulk_is_not_limited_on_a_network(void **)
{
    init_scheduler(false);
    send_small_message();
    assert_in_range(fill_replay_log(), KIB(480), KIB(512));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bulk_is_limited_only_while_small_messages_are_sent),
        cmocka_unit_test(bulk_is_not_limited_on_a_network),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
