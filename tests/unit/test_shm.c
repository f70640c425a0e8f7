/* Two shm transports in one process. */
#include "support/allocations.h"
#include "support/check.h"
#include "support/prng.h"
#include "support/transport_owner.h"
#include "transport/shm.h"

#include <dirent.h>
#include <event2/event.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

static struct transport_owner initiator, responder;

static size_t count_descriptors(void)
{
    DIR *directory = opendir("/proc/self/fd");
    assert_non_null(directory);
    size_t count = 0;
    /* NOLINTNEXTLINE(clang-analyzer-core.NonNullParamChecker): a failed call fails the test */
    while (readdir(directory) != nullptr)
        count++;
    closedir(directory);
    return count;
}

/* Returns the owner whose transport failed, or nullptr. */
static struct transport_owner *connect_transports(struct transport_driver *driver)
{
    uint8_t buffers[2][TRANSPORT_OFFER_MAX];
    struct writer offer = writer_from_buffer(buffers[0], sizeof buffers[0]);
    struct writer answer = writer_from_buffer(buffers[1], sizeof buffers[1]);
    initiator.transport = driver->offer(driver, &initiator.setup, &offer, &initiator.err);
    if (initiator.transport == nullptr)
        return &initiator;
    responder.transport =
        driver->answer(driver, &responder.setup, cursor_from_bytes(buffers[0], offer.len), &answer,
                       &responder.err);
    if (responder.transport == nullptr)
        return &responder;
    if (!initiator.transport->ops->connect(
            initiator.transport, cursor_from_bytes(buffers[1], answer.len), &initiator.err))
        return &initiator;
    run_loop_iteration(initiator.setup.loop);
    return responder.failed ? &responder : nullptr;
}

static void send_and_verify_message(struct transport_owner *from, struct transport_owner *to)
{
    struct transport *transport = from->transport;
    uint8_t *data = from->setup.replay.memory + 100;
    struct buffer expected = {};
    sequence_write(from->setup.is_initiator, 0, data, 5000);
    transcript_add_message(&expected,
                           &(struct transport_message){.offset = 7, .data = data, .len = 5000});
    assert_int_equal(transport->ops->send(transport, 7, data, 5000), 5000);
    transport->ops->flush(transport);
    run_loop_iteration(to->setup.loop);
    transport_owner_assert_received(to, &expected);
}

static void connect_and_send(void *directory)
{
    struct loop loop;
    allocations_set_paused(true);
    size_t descriptors = count_descriptors();
    loop_init(&loop, event_base_new(), 0);
    transport_owner_start(&initiator, &loop, true, ENCRYPT_NOTHING);
    transport_owner_start(&responder, &loop, false, ENCRYPT_NOTHING);
    allocations_set_paused(false);

    struct transport_driver *driver = shm_driver_new(directory);
    if (driver != nullptr) {
        const struct transport_owner *failed = connect_transports(driver);
        if (failed != nullptr) {
            assert_contains(failed->err.text, "shared memory");
            assert_int_not_equal(failed->failure, TRANSPORT_PROTOCOL_ERROR);
        } else {
            assert_true(initiator.ready);
            send_and_verify_message(&initiator, &responder);
            send_and_verify_message(&responder, &initiator);
        }
    }
    transport_owner_stop(&initiator);
    transport_owner_stop(&responder);
    if (driver != nullptr)
        driver->destroy(driver);
    assert_true(list_is_empty(&loop.pollers));
    event_base_free(loop.base);
    assert_int_equal(count_descriptors(), descriptors);
}

static void nothing_leaks_when_any_allocation_fails(void **)
{
    char directory[] = "/tmp/sidelane-shm-XXXXXX";
    assert_non_null(mkdtemp(directory));
    assert_true(allocations_fail_each(connect_and_send, directory) >= 8);
    assert_true(initiator.ready);
    assert_int_equal(rmdir(directory), 0);
}

/* Saturates every eventfd and clears its O_NONBLOCK, as a peer can. Returns their count. */
static size_t make_eventfds_block(void)
{
    size_t count = 0;
    for (int fd = 0; fd < 256; fd++) {
        char path[32];
        char target[32] = "";
        snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
        if (readlink(path, target, sizeof target - 1) < 0 || strstr(target, "eventfd") == nullptr)
            continue;
        eventfd_t value = 0;
        fcntl(fd, F_SETFL, O_NONBLOCK);
        eventfd_read(fd, &value);
        assert_int_equal(eventfd_write(fd, UINT64_MAX - 1), 0);
        assert_int_equal(fcntl(fd, F_SETFL, 0), 0);
        count++;
    }
    return count;
}

static struct loop shared_loop;
static struct transport_driver *shared_driver;

static int connect_pair(void **)
{
    loop_init(&shared_loop, event_base_new(), 0);
    transport_owner_start(&initiator, &shared_loop, true, ENCRYPT_NOTHING);
    transport_owner_start(&responder, &shared_loop, false, ENCRYPT_NOTHING);
    shared_driver = shm_driver_new(nullptr);
    assert_null(connect_transports(shared_driver));
    return 0;
}

static int destroy_pair(void **)
{
    transport_owner_stop(&initiator);
    transport_owner_stop(&responder);
    shared_driver->destroy(shared_driver);
    event_base_free(shared_loop.base);
    return 0;
}

static void free_idle_memory(struct transport_owner *owner)
{
    unsigned char residency = 1;
    assert_true(replay_memory_discard_pages(&owner->setup.replay));
    assert_int_equal(mincore(owner->setup.replay.memory, 1, &residency), 0);
    assert_int_equal(residency & 1, 0);
    owner->transport->ops->on_replay_discarded(owner->transport);
    owner->transport->ops->trim(owner->transport);
}

/* The 8-bit generation wraps, and the receiver is sometimes several generations behind. */
static void messages_arrive_after_the_replay_memory_is_replaced(void **)
{
    for (size_t round = 0; round < 150; round++) {
        for (size_t i = 0; i <= round % 3; i++)
            free_idle_memory(&initiator);
        send_and_verify_message(&initiator, &responder);
        free_idle_memory(&responder);
        send_and_verify_message(&responder, &initiator);
    }
    assert_false(initiator.failed || responder.failed);
}

static void blocking_eventfd_is_a_protocol_error(void **)
{
    send_and_verify_message(&initiator, &responder);
    assert_true(run_loop_iteration(&shared_loop));

    assert_true(make_eventfds_block() >= 4);
    struct transport_owner *owners[] = {&initiator, &responder};
    alarm(30); /* ends a test that hangs */
    for (size_t i = 0; i < COUNT_OF(owners); i++) {
        owners[i]->transport->status_pending = true;
        owners[i]->transport->ops->flush(owners[i]->transport);
        assert_true(owners[i]->failed);
        assert_int_equal(owners[i]->failure, TRANSPORT_PROTOCOL_ERROR);
        assert_contains(owners[i]->err.text, "eventfd");
    }
    alarm(0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(nothing_leaks_when_any_allocation_fails),
        cmocka_unit_test_setup_teardown(messages_arrive_after_the_replay_memory_is_replaced,
                                        connect_pair, destroy_pair),
        cmocka_unit_test_setup_teardown(blocking_eventfd_is_a_protocol_error, connect_pair,
                                        destroy_pair),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
