/* Tests how TCP streams end, with a relay on each side of a link between a client and a backend. */
#include "stream/tcp_relay.h"
#include "support/allocations.h"
#include "support/check.h"
#include "support/fake_conn.h"
#include "support/mux_fixture.h"
#include "support/prng.h"

#include <errno.h>

constexpr int SEQUENCE = 1;

struct relay_side {
    struct fake_conn fake;
    struct account *account;
    size_t sent_bytes;
};

static struct mux_fixture fixture;
static struct relay_side client, backend;
static struct tcp_relay *unattached; /* the backend's relay, until it has a connection */

static bool on_open(const struct mux_open_params *, struct mux_reset *rejection)
{
    unattached = tcp_relay_new(backend.account, rejection);
    if (unattached != nullptr)
        mux_stream_attach(tcp_relay_get_stream(unattached), fixture.responder);
    return unattached != nullptr;
}

static int set_up(void **)
{
    mux_fixture_start(&fixture, on_open);
    client = (struct relay_side){.account = mux_fixture_create_account(&fixture, "route")};
    backend = (struct relay_side){.account = mux_fixture_create_account(&fixture, "service")};
    fake_conn_init(&client.fake);
    fake_conn_init(&backend.fake);
    unattached = nullptr;
    return 0;
}

static int tear_down(void **)
{
    mux_fixture_stop(&fixture);
    account_unref(client.account);
    account_unref(backend.account);
    fake_conn_deinit(&client.fake);
    fake_conn_deinit(&backend.fake);
    return 0;
}

static void connect_client(void)
{
    struct mux_reset rejection;
    struct tcp_relay *relay = tcp_relay_new(client.account, &rejection);
    if (relay == nullptr)
        local_conn_abort(&client.fake.base);
    else if (tcp_relay_attach_conn(relay, &client.fake.base, true))
        mux_fixture_open_stream(&fixture, tcp_relay_get_stream(relay),
                                &(struct mux_open_params){.service = "test"});
    mux_fixture_run(&fixture, 0);
}

static void connect_backend(void)
{
    mux_stream_accept(tcp_relay_get_stream(unattached));
    tcp_relay_attach_conn(unattached, &backend.fake.base, false);
    mux_fixture_run(&fixture, 0);
}

static void connect_both(void)
{
    connect_client();
    connect_backend();
}

static void send_bytes(struct relay_side *side, size_t len)
{
    static uint8_t bytes[MIB(1)];
    sequence_write(SEQUENCE, side->sent_bytes, bytes, len);
    side->sent_bytes += len;
    fake_conn_push_input(&side->fake, bytes, len);
}

static void send_eof(struct relay_side *side)
{
    side->fake.input_eof = true;
    fake_conn_notify(&side->fake, LOCAL_READABLE);
    mux_fixture_run(&fixture, 0);
}

static void send_reset(struct relay_side *side)
{
    side->fake.error = ECONNRESET;
    fake_conn_notify(&side->fake, LOCAL_READABLE);
    mux_fixture_run(&fixture, 0);
}

static void set_write_capacity(struct relay_side *side, size_t len)
{
    side->fake.write_capacity = len;
    fake_conn_notify(&side->fake, LOCAL_WRITABLE);
    mux_fixture_run(&fixture, 0);
}

static void assert_received(const struct relay_side *side, size_t len)
{
    assert_int_equal(side->fake.output.len, len);
    assert_true(sequence_matches(SEQUENCE, 0, side->fake.output.data, len));
}

static void close_gracefully(void)
{
    send_eof(&client);
    send_eof(&backend);
    assert_int_equal(client.fake.close_state, FAKE_CLOSED);
    assert_int_equal(backend.fake.close_state, FAKE_CLOSED);
    assert_int_equal(account_stats_count_resets(&client.account->stats), 0);
    assert_int_equal(account_stats_count_resets(&backend.account->stats), 0);
}

static void assert_reset_by(const struct relay_side *origin, const struct relay_side *other)
{
    assert_int_equal(origin->fake.close_state, FAKE_ABORTED);
    assert_int_equal(other->fake.close_state, FAKE_ABORTED);
    assert_false(other->fake.write_shut_down);
    assert_one_reset(&origin->account->stats, MUX_LOCAL_RESET);
    assert_one_reset(&other->account->stats, MUX_REMOTE_RESET);
}

/* A TEST_AT() test gets the side that acts as its state. */
static struct relay_side *get_other_side(const struct relay_side *side)
{
    return side == &client ? &backend : &client;
}

static void relays_and_counts_bytes_in_both_directions(void **)
{
    connect_both();
    send_bytes(&client, MIB(1));
    send_bytes(&backend, 7);
    close_gracefully();
    assert_received(&backend, MIB(1));
    assert_received(&client, 7);
    assert_int_equal(client.account->stats.bytes_in, MIB(1));
    assert_int_equal(client.account->stats.bytes_out, 7);
}

static void half_close_leaves_the_other_direction_open(void **state)
{
    struct relay_side *first = *state, *second = get_other_side(first);
    connect_both();
    send_bytes(first, 100);
    send_eof(first);
    assert_received(second, 100);
    assert_true(second->fake.write_shut_down);
    assert_false(second->fake.shutdown_is_final);

    mux_fixture_run(&fixture, 3000);
    send_bytes(second, KIB(100));
    mux_fixture_run(&fixture, 0);
    assert_received(first, KIB(100));
    assert_false(first->fake.write_shut_down);
    close_gracefully();
}

static void fin_follows_unwritten_data(void **)
{
    connect_both();
    backend.fake.write_capacity = 10;
    send_bytes(&client, 100);
    send_eof(&client);
    assert_false(backend.fake.write_shut_down);
    set_write_capacity(&backend, 90);
    assert_received(&backend, 100);
    assert_true(backend.fake.write_shut_down);
    close_gracefully();
}

static void reset_follows_data_while_writes_progress(void **state)
{
    struct relay_side *origin = *state, *other = get_other_side(origin);
    connect_both();
    other->fake.write_capacity = 0;
    send_bytes(origin, 3000);
    send_reset(origin);
    for (int step = 0; step < 3; step++) {
        mux_fixture_run(&fixture, 1500);
        assert_int_equal(other->fake.close_state, FAKE_OPEN);
        set_write_capacity(other, 1000);
    }
    assert_received(other, 3000);
    assert_reset_by(origin, other);
}

static void reset_discards_data_blocked_for_two_seconds(void **state)
{
    struct relay_side *origin = *state, *other = get_other_side(origin);
    connect_both();
    other->fake.write_capacity = 10;
    send_bytes(origin, 3000);
    send_reset(origin);
    mux_fixture_run(&fixture, 1990);
    assert_int_equal(other->fake.close_state, FAKE_OPEN);
    mux_fixture_run(&fixture, 20);
    assert_received(other, 10);
    assert_reset_by(origin, other);
}

static void reset_waits_until_written_data_is_delivered(void **)
{
    connect_both();
    client.fake.undelivered_bytes = 50;
    send_bytes(&backend, 50);
    send_reset(&backend);
    mux_fixture_run(&fixture, 500);
    assert_int_equal(client.fake.close_state, FAKE_OPEN);
    client.fake.undelivered_bytes = 0;
    mux_fixture_run(&fixture, 10);
    assert_reset_by(&backend, &client);
}

static void reset_is_detected_while_flow_blocked(void **state)
{
    struct relay_side *origin = *state, *other = get_other_side(origin);
    connect_both();
    other->fake.write_capacity = 0;
    send_bytes(origin, MIB(1));
    mux_fixture_run(&fixture, 0);
    send_reset(origin);
    mux_fixture_run(&fixture, 990);
    assert_int_equal(origin->fake.close_state, FAKE_OPEN);
    mux_fixture_run(&fixture, 20);
    assert_int_equal(origin->fake.close_state, FAKE_ABORTED);
    mux_fixture_run(&fixture, 2000);
    assert_reset_by(origin, other);
}

static void reset_after_half_close_is_forwarded(void **)
{
    connect_both();
    send_eof(&client);
    send_reset(&client);
    assert_int_equal(backend.fake.close_state, FAKE_ABORTED);
    assert_one_reset(&backend.account->stats, MUX_REMOTE_RESET);
}

static void epipe_forwards_remaining_data_and_fin(void **)
{
    connect_both();
    send_bytes(&client, 10);
    uint8_t final_bytes[20];
    sequence_write(SEQUENCE, 0, final_bytes, sizeof final_bytes);
    assert_true(queue_push(&backend.fake.input, final_bytes, sizeof final_bytes));
    backend.fake.error = EPIPE;
    mux_fixture_run(&fixture, 0);

    assert_received(&client, sizeof final_bytes);
    assert_true(client.fake.write_shut_down);
    assert_int_equal(client.fake.close_state, FAKE_ABORTED);
    assert_one_reset(&backend.account->stats, MUX_LOCAL_RESET);
}

/* The kernel reports EPIPE when a keepalive probe finds that the peer has closed. */
static void report_peer_closed(struct relay_side *side)
{
    side->fake.error = EPIPE;
    fake_conn_notify(&side->fake, LOCAL_READABLE);
    mux_fixture_run(&fixture, 0);
}

static void respond_and_close(size_t len)
{
    connect_both();
    client.fake.write_capacity = 0;
    send_bytes(&backend, len);
    send_eof(&backend);
    report_peer_closed(&backend);
    mux_fixture_run(&fixture, 10000);
    assert_int_equal(client.fake.close_state, FAKE_OPEN);
}

/* The small response is queued in the client's relay; most of the large one is still unread. */
static void complete_response_waits_for_its_reader(void **state)
{
    size_t len = *state == &client ? KIB(10) : MIB(1);
    respond_and_close(len);
    set_write_capacity(&client, SIZE_MAX);
    assert_received(&client, len);
    assert_true(client.fake.write_shut_down);
    assert_int_equal(fixture.context.active_count, 0);
}

static void complete_response_is_reset_if_the_client_writes(void **state)
{
    respond_and_close(*state == &client ? KIB(10) : MIB(1));
    send_bytes(&client, 1);
    mux_fixture_run(&fixture, 3010);
    assert_reset_by(&backend, &client);
}

static void shutdown_aborts_only_streams_whose_local_side_has_closed(void **state)
{
    struct relay_side *first = *state, *second = get_other_side(first);
    connect_both();
    send_bytes(first, 100);
    send_eof(first);
    tcp_relay_abort_closed(&fixture.context);
    assert_int_equal(first->fake.close_state, FAKE_OPEN);

    first->fake.peer_closed = true;
    tcp_relay_abort_closed(&fixture.context);
    mux_fixture_run(&fixture, 0);
    assert_received(second, 100);
    assert_true(second->fake.write_shut_down);
    assert_int_equal(fixture.context.active_count, 0);
}

static void shutdown_waits_for_unread_data_of_a_closed_side(void **)
{
    connect_both();
    client.fake.write_capacity = 0;
    send_bytes(&backend, MIB(1));
    send_eof(&backend);
    backend.fake.peer_closed = true;
    tcp_relay_abort_closed(&fixture.context);
    set_write_capacity(&client, SIZE_MAX);
    assert_received(&client, MIB(1));
    close_gracefully();
}

struct retried_stream {
    struct mux_retry retry;
    struct mux_stream *stream;
};

static void reopen_stream(struct mux_retry *retry, const struct mux_reset *)
{
    mux_fixture_open_stream(&fixture, container_of(retry, struct retried_stream, retry)->stream,
                            &(struct mux_open_params){.service = "test"});
}

static void ignore_done(struct mux_retry *, bool)
{
}

constexpr size_t RESENT_BYTES = 20000;

/* The reserve holds only the client's window. So the stream, with all its data and FIN, is refused
 * and then resent through a small window, to a backend that does not read. */
static void start_blocked_resend(void)
{
    static struct retried_stream retried;
    struct mux_reset rejection;
    fixture.reserve.limit = KIB(64);
    struct tcp_relay *relay = tcp_relay_new(client.account, &rejection);
    assert_true(tcp_relay_attach_conn(relay, &client.fake.base, true));
    retried = (struct retried_stream){{.on_refused = reopen_stream, .on_done = ignore_done},
                                      tcp_relay_get_stream(relay)};
    retried.stream->retry = &retried.retry;
    fixture.stalled = true;
    reopen_stream(&retried.retry, nullptr);
    send_bytes(&client, RESENT_BYTES);
    send_eof(&client);
    fixture.stalled = false;
    mux_fixture_run(&fixture, 0);
    backend.fake.write_capacity = 0;
    connect_backend();
    assert_int_equal(client.account->stats.bytes_in, RESENT_BYTES);
    assert_true(retried.stream->is_resending && retried.stream->sent == MUX_MIN_WINDOW);
}

static void assert_resend_completes(void)
{
    tcp_relay_abort_closed(&fixture.context);
    mux_fixture_run(&fixture, 5000);
    set_write_capacity(&backend, SIZE_MAX);
    assert_received(&backend, RESENT_BYTES);
}

static void resend_completes_after_both_sides_have_closed(void **)
{
    start_blocked_resend();
    client.fake.peer_closed = true;
    send_eof(&backend);
    assert_resend_completes();
    close_gracefully();
}

static void resend_completes_after_epipe(void **)
{
    start_blocked_resend();
    client.fake.error = EPIPE;
    fake_conn_notify(&client.fake, LOCAL_READABLE);
    assert_resend_completes();
    assert_true(backend.fake.write_shut_down);
    mux_fixture_run(&fixture, 2010);
}

static void partly_written_chunk_does_not_reopen_the_window(void **)
{
    fixture.reserve.limit = fixture.windows.limit = 0;
    connect_both();
    backend.fake.write_capacity = 0;
    send_bytes(&client, KIB(100));
    mux_fixture_run(&fixture, 0);
    set_write_capacity(&backend, MUX_MIN_WINDOW - 1);
    assert_int_equal(client.account->stats.bytes_in, MUX_MIN_WINDOW);
    set_write_capacity(&backend, SIZE_MAX);
    assert_received(&backend, KIB(100));
    close_gracefully();
}

static void data_and_reset_before_attach_arrive_in_order(void **)
{
    connect_client();
    send_bytes(&client, 100);
    send_reset(&client);
    mux_fixture_run(&fixture, 3000);
    connect_backend();
    assert_received(&backend, 100);
    assert_reset_by(&client, &backend);
}

static void data_and_fin_before_attach_arrive_in_order(void **)
{
    connect_client();
    send_bytes(&client, 100);
    send_eof(&client);
    connect_backend();
    assert_received(&backend, 100);
    assert_true(backend.fake.write_shut_down);
    close_gracefully();
}

static void full_window_pauses_reading_until_the_backend_is_writable(void **)
{
    connect_both();
    backend.fake.write_capacity = 0;
    send_bytes(&client, MIB(1));
    mux_fixture_run(&fixture, 3000);
    assert_int_equal(client.account->stats.bytes_in, MUX_INITIAL_WINDOW);
    set_write_capacity(&backend, SIZE_MAX);
    assert_received(&backend, MIB(1));
    close_gracefully();
}

static void limit_rate(struct relay_side *side)
{
    allocations_set_paused(true);
    struct rate_limit *rate = rate_limit_new(100000, 1000);
    allocations_set_paused(false);
    account_set_rate(side->account, rate);
    rate_limit_unref(rate);
}

static void rate_limit_paces_the_stream(void **state)
{
    limit_rate(*state);
    connect_both();
    send_bytes(&client, 100000);
    mux_fixture_run(&fixture, 500);
    assert_in_range(backend.fake.output.len, 49000, 52000);
    mux_fixture_run(&fixture, 510);
    assert_received(&backend, 100000);
    close_gracefully();
}

static void lost_link_resets_both_connections(void **)
{
    connect_both();
    mux_fixture_drop_link(&fixture);
    assert_int_equal(client.fake.close_state, FAKE_ABORTED);
    assert_int_equal(backend.fake.close_state, FAKE_ABORTED);
    assert_one_reset(&client.account->stats, MUX_LINK_LOST);
    assert_one_reset(&backend.account->stats, MUX_LINK_LOST);
}

static void stream_beyond_the_limit_is_refused(void **)
{
    fixture.streams.limit = 1;
    connect_client();
    assert_null(unattached);
    assert_int_equal(client.fake.close_state, FAKE_ABORTED);
    assert_one_reset(&client.account->stats, MUX_OVERLOADED);
}

static void exchange_completely_or_reset(void *user)
{
    const bool *ends_with_reset = user;
    set_up(nullptr);
    limit_rate(&client);
    send_bytes(&client, 2000);
    connect_client();
    backend.fake.write_capacity = 100;
    client.fake.write_capacity = 100;
    if (unattached != nullptr)
        connect_backend();
    send_bytes(&backend, 2000);
    mux_fixture_run(&fixture, 30);
    (*ends_with_reset ? send_reset : send_eof)(&backend);
    send_eof(&client);
    set_write_capacity(&backend, SIZE_MAX);
    set_write_capacity(&client, SIZE_MAX);
    mux_fixture_run(&fixture, 50);

    assert_int_not_equal(client.fake.close_state, FAKE_OPEN);
    if (client.fake.close_state == FAKE_CLOSED)
        assert_received(&client, 2000);
    if (backend.fake.write_shut_down || backend.fake.close_state == FAKE_CLOSED)
        assert_received(&backend, 2000);
    tear_down(nullptr);
}

static void survives_each_allocation_failure(void **)
{
    assert_true(allocations_fail_each(exchange_completely_or_reset, &(bool){false}) >= 6);
    assert_true(allocations_fail_each(exchange_completely_or_reset, &(bool){true}) >= 6);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)
#define TEST_AT(name, side) {#name " (" #side ")", name, set_up, tear_down, &(side)}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(relays_and_counts_bytes_in_both_directions),
        TEST_AT(half_close_leaves_the_other_direction_open, client),
        TEST_AT(half_close_leaves_the_other_direction_open, backend),
        TEST(fin_follows_unwritten_data),
        TEST_AT(reset_follows_data_while_writes_progress, client),
        TEST_AT(reset_follows_data_while_writes_progress, backend),
        TEST_AT(reset_discards_data_blocked_for_two_seconds, client),
        TEST_AT(reset_discards_data_blocked_for_two_seconds, backend),
        TEST(reset_waits_until_written_data_is_delivered),
        TEST_AT(reset_is_detected_while_flow_blocked, client),
        TEST_AT(reset_is_detected_while_flow_blocked, backend),
        TEST(reset_after_half_close_is_forwarded),
        TEST(epipe_forwards_remaining_data_and_fin),
        TEST_AT(complete_response_waits_for_its_reader, client),
        TEST_AT(complete_response_waits_for_its_reader, backend),
        TEST_AT(complete_response_is_reset_if_the_client_writes, client),
        TEST_AT(complete_response_is_reset_if_the_client_writes, backend),
        TEST_AT(shutdown_aborts_only_streams_whose_local_side_has_closed, client),
        TEST_AT(shutdown_aborts_only_streams_whose_local_side_has_closed, backend),
        TEST(shutdown_waits_for_unread_data_of_a_closed_side),
        TEST(resend_completes_after_both_sides_have_closed),
        TEST(resend_completes_after_epipe),
        TEST(partly_written_chunk_does_not_reopen_the_window),
        TEST(data_and_reset_before_attach_arrive_in_order),
        TEST(data_and_fin_before_attach_arrive_in_order),
        TEST(full_window_pauses_reading_until_the_backend_is_writable),
        TEST_AT(rate_limit_paces_the_stream, client),
        TEST_AT(rate_limit_paces_the_stream, backend),
        TEST(lost_link_resets_both_connections),
        TEST(stream_beyond_the_limit_is_refused),
        cmocka_unit_test(survives_each_allocation_failure),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
