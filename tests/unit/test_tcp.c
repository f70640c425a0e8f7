/* Two tcp transports on a socket pair, with a fake sendmsg() that makes short writes. */
#include "support/allocations.h"
#include "support/check.h"
#include "support/prng.h"
#include "support/transport_owner.h"
#include "transport/tcp.h"

#include <errno.h>
#include <event2/event.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

constexpr int HEADER_SIZE = 24;
constexpr size_t PAYLOAD_MAX = KIB(128);
constexpr size_t UNLIMITED = SIZE_MAX / 2;

static struct loop loop;
static struct transport_owner sender, receiver;
static struct buffer expected;
static uint64_t next_offset;
static size_t payload_max;

static struct {
    size_t written;
    size_t full_at;   /* the socket is full once `written` reaches this */
    size_t write_max; /* the limit of one call */
    size_t vectors_max;
} fake_socket;

/* Replaces the C library's function. It runs the receiver's loop, so the real socket never fills.
 */
ssize_t sendmsg(int fd, const struct msghdr *message, int flags)
{
    size_t allowed = min(fake_socket.full_at - fake_socket.written, fake_socket.write_max);
    size_t done = 0;
    fake_socket.vectors_max = max(fake_socket.vectors_max, message->msg_iovlen);
    for (size_t i = 0; i < (size_t)message->msg_iovlen; i++) {
        const struct iovec *vector = &message->msg_iov[i];
        for (size_t position = 0; position < vector->iov_len && done < allowed;) {
            size_t len = min(min(vector->iov_len - position, allowed - done), KIB(64));
            assert_int_equal(send(fd, (uint8_t *)vector->iov_base + position, len, flags), len);
            run_loop_iteration(receiver.setup.loop);
            position += len;
            done += len;
        }
    }
    fake_socket.written += done;
    errno = EAGAIN;
    return done > 0 ? (ssize_t)done : -1;
}

static int set_up(void **state)
{
    static struct loop receiver_loop;
    loop_init(&loop, event_base_new(), 0);
    loop_init(&receiver_loop, event_base_new(), 0);
    *state = &receiver_loop;
    return 0;
}

static int tear_down(void **state)
{
    event_base_free(loop.base);
    event_base_free(((struct loop *)*state)->base);
    return 0;
}

/* Returns the sender's socket. */
static int create_receiver(void **state, enum encryption_mode mode, size_t full_at,
                           size_t write_max)
{
    int fds[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds), 0);
    transport_owner_start(&sender, &loop, true, mode);
    transport_owner_start(&receiver, *state, false, mode);
    receiver.transport = tcp_transport_new(&receiver.setup, fds[1], &receiver.err);
    assert_non_null(receiver.transport);
    fake_socket.written = fake_socket.vectors_max = 0;
    fake_socket.full_at = full_at;
    fake_socket.write_max = write_max;
    next_offset = 1000;
    payload_max = PAYLOAD_MAX;
    return fds[0];
}

static void connect_transports(void **state, enum encryption_mode mode, size_t full_at,
                               size_t write_max)
{
    int fd = create_receiver(state, mode, full_at, write_max);
    sender.transport = tcp_transport_new(&sender.setup, fd, &sender.err);
    assert_non_null(sender.transport);
}

/* Runs one more iteration with the socket full, and then until all output is written. */
static void unblock_socket(void)
{
    run_loop_iteration(&loop);
    fake_socket.full_at = UNLIMITED;
    for (size_t before = SIZE_MAX; before != fake_socket.written;) {
        before = fake_socket.written;
        run_loop_iteration(&loop);
    }
}

static void send_control(size_t len)
{
    uint8_t message[TRANSPORT_CONTROL_MAX];
    sequence_write(len, 0, message, len);
    transcript_add_control(&expected, message, len);
    sender.transport->ops->send_control(sender.transport, message, len);
}

static void send_payload(size_t len)
{
    struct transport *transport = sender.transport;
    uint8_t *data = sender.setup.replay.memory;
    sequence_write(0, next_offset, data, len);
    transport->status.acked += len;
    transport->status.ping++;
    for (size_t position = 0; position < len; position += payload_max)
        transcript_add_message(
            &expected, &(struct transport_message){.status = transport->status,
                                                   .offset = next_offset + position,
                                                   .data = data + position,
                                                   .len = min(len - position, payload_max)});
    for (size_t position = 0; position < len;) {
        size_t accepted = transport->ops->send(transport, next_offset + position, data + position,
                                               len - position);
        memset(data + position, 0, accepted); /* the transport must not read accepted bytes again */
        position += accepted;
        if (position < len) {
            sender.writable_count = 0;
            unblock_socket();
            assert_true(sender.writable_count > 0);
        }
    }
    next_offset += len;
}

static void send_status(void)
{
    struct transport *transport = sender.transport;
    transport->status.pong++;
    transport->status_pending = true;
    transcript_add_message(&expected, &(struct transport_message){.status = transport->status});
    transport->ops->flush(transport);
}

/* Returns the total number of bytes written. */
static size_t verify_and_disconnect(void)
{
    unblock_socket();
    assert_false(sender.failed || receiver.failed);
    transport_owner_assert_received(&receiver, &expected);
    transport_owner_stop(&sender);
    transport_owner_stop(&receiver);
    return fake_socket.written;
}

/* The first two records share a write, as do the last two. */
static void send_each_kind(void)
{
    send_control(7);
    send_control(0);
    send_payload(40);
    send_payload(1);
    send_control(19);
    send_status();
}

static void short_write_at_any_offset_preserves_every_record_type(void **state)
{
    const size_t tags[ENCRYPTION_MODE_COUNT] = {[ENCRYPT_CONTROL] = 3, [ENCRYPT_ALL] = 6};
    for (enum encryption_mode mode = 0; mode < ENCRYPTION_MODE_COUNT; mode++) {
        size_t total = 6 * HEADER_SIZE + 7 + 40 + 1 + 19 + tags[mode] * AEAD_TAG_SIZE;
        for (size_t split_offset = 0; split_offset <= total; split_offset++) {
            connect_transports(state, mode, split_offset, UNLIMITED);
            send_each_kind();
            assert_int_equal(verify_and_disconnect(), total);
        }
    }
}

static void repeated_short_writes_preserve_records(void **state)
{
    for (enum encryption_mode mode = 0; mode < ENCRYPTION_MODE_COUNT; mode++) {
        for (size_t write_max = 1; write_max <= HEADER_SIZE + 2; write_max++) {
            connect_transports(state, mode, UNLIMITED, write_max);
            send_each_kind();
            verify_and_disconnect();
        }
    }
}

/* Five records, one more than a write holds. Splits deep within a payload are equivalent, and
 * skipped. */
static void short_vectored_write_near_any_header_preserves_records(void **state)
{
    const enum encryption_mode modes[] = {ENCRYPT_NOTHING, ENCRYPT_ALL};
    for (size_t i = 0; i < COUNT_OF(modes); i++) {
        size_t tag_size = modes[i] == ENCRYPT_ALL ? AEAD_TAG_SIZE : 0;
        size_t record_size = HEADER_SIZE + PAYLOAD_MAX + tag_size;
        for (size_t start = record_size; start <= 4 * record_size; start += record_size) {
            for (size_t split_offset = start - tag_size - 1;
                 split_offset <= start + HEADER_SIZE + 1; split_offset++) {
                connect_transports(state, modes[i], split_offset, UNLIMITED);
                send_payload(4 * PAYLOAD_MAX + 5);
                send_control(TRANSPORT_CONTROL_MAX);
                assert_int_equal(fake_socket.vectors_max, tag_size > 0 ? 1 : 8);
                verify_and_disconnect();
            }
        }
    }
}

static void transport_fails_when_unread_control_messages_fill_the_buffer(void **state)
{
    connect_transports(state, ENCRYPT_CONTROL, 0, UNLIMITED);
    size_t count = 0;
    for (; count < 1000 && !sender.failed; count++) {
        send_control(TRANSPORT_CONTROL_MAX);
        run_loop_iteration(&loop);
    }
    assert_in_range(count, 32, 999);
    assert_int_equal(sender.failure, TRANSPORT_LOST);
    assert_contains(sender.err.text, "does not read");
    buffer_free(&expected);
    transport_owner_stop(&sender);
    transport_owner_stop(&receiver);
}

static void burst_limit_shortens_records(void **state)
{
    for (enum encryption_mode mode = 0; mode < ENCRYPTION_MODE_COUNT; mode++) {
        connect_transports(state, mode, UNLIMITED, UNLIMITED);
        sender.transport->ops->limit_burst(sender.transport, KIB(2));
        payload_max = KIB(4);
        send_payload(KIB(41));
        verify_and_disconnect();
    }
}

static void burst_limit_sets_tcp_notsent_lowat(void **)
{
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    transport_owner_start(&sender, &loop, true, ENCRYPT_NOTHING);
    sender.transport = tcp_transport_new(&sender.setup, fd, &sender.err);
    assert_non_null(sender.transport);
    sender.transport->ops->limit_burst(sender.transport, KIB(8));
    int limit = 0;
    socklen_t len = sizeof limit;
    assert_int_equal(getsockopt(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &limit, &len), 0);
    assert_int_equal(limit, KIB(8));
    transport_owner_stop(&sender);
}

static void each_kibibyte_of_a_partial_record_counts_as_input(void **state)
{
    connect_transports(state, ENCRYPT_ALL, 0, UNLIMITED);
    send_payload(KIB(10));
    size_t progress_count = 0;
    for (fake_socket.full_at = 100; fake_socket.full_at < KIB(10); fake_socket.full_at += 100) {
        run_loop_iteration(&loop);
        assert_int_equal(fake_socket.written, fake_socket.full_at);
        progress_count += receiver.transport->has_partial_input;
        receiver.transport->has_partial_input = false;
    }
    assert_int_equal(receiver.transcript.len, 0);
    assert_int_equal(progress_count, 9);
    verify_and_disconnect();
}

static void start_and_send(void *state)
{
    allocations_set_paused(true);
    event_base_free(
        loop.base); /* a new base must allocate for the descriptor, which can then fail */
    loop_init(&loop, event_base_new(), 0);
    int fd = create_receiver(state, ENCRYPT_ALL, 30, UNLIMITED);
    allocations_set_paused(false);

    sender.transport = tcp_transport_new(&sender.setup, fd, &sender.err);
    if (sender.transport != nullptr) {
        send_each_kind();
    } else {
        assert_contains(sender.err.text, strerror(ENOMEM));
        assert_int_equal(fcntl(fd, F_GETFD), -1);
    }
    verify_and_disconnect();
}

static void setup_fails_cleanly_when_any_allocation_fails(void **state)
{
    assert_true(allocations_fail_each(start_and_send, state) >= 7);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(short_write_at_any_offset_preserves_every_record_type),
        cmocka_unit_test(repeated_short_writes_preserve_records),
        cmocka_unit_test(short_vectored_write_near_any_header_preserves_records),
        cmocka_unit_test(transport_fails_when_unread_control_messages_fill_the_buffer),
        cmocka_unit_test(burst_limit_shortens_records),
        cmocka_unit_test(burst_limit_sets_tcp_notsent_lowat),
        cmocka_unit_test(each_kibibyte_of_a_partial_record_counts_as_input),
        cmocka_unit_test(setup_fails_cleanly_when_any_allocation_fails),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
