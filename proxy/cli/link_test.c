#include "cli/link_test.h"

#include "base/clock.h"
#include "base/string_util.h"
#include "egress/egress.h"
#include "mux/frame.h"
#include "peer/dialer.h"
#include "peer/peer_manager.h"

#include <event2/event.h>
#include <stdlib.h>

constexpr int STEP_TIMEOUT_MS = 10000;

/* A later attempt may have another port, or a smaller MTU. */
constexpr int ATTEMPTS_MAX = 4;

constexpr int ROUND_TRIPS_MIN = 5;
constexpr int ROUND_TRIPS_MAX = 1000;
constexpr int ROUND_TRIPS_MS = 200;

/* The warm-up lets the replay log and the buffer for one-sided writes reach their full size. */
constexpr int WARM_UP_MS = 150;
constexpr int BULK_MS = 500;
constexpr size_t BULK_MIN_BYTES = MIB(1);
constexpr size_t QUEUED_BYTES = KIB(256);

/* `len` includes the frame header. The throughput test covers the one-sided write. */
static const struct {
    const char *name;
    size_t len;
} message_sizes[LINK_TEST_SIZE_COUNT - 1] = {{"inline", FRAME_HEADER_SIZE},
                                             {"one packet", 400},
                                             {"one slot", 8000},
                                             {"several slots", 40000}};

struct link_test_run {
    struct link_test *test;
    struct loop *loop;
    struct dialer *dialer;
    struct link *link; /* set once it is up; valid until the next loop iteration */
    uint64_t queued;   /* offset in the replay log at which the queued padding ends */
};

/* The periodic link timer bounds how long this blocks. */
static void run_iteration(struct loop *loop)
{
    loop_run_iteration(loop);
    loop_finish_iteration(loop);
}

static bool has_failed_attempt(const struct link_test *test)
{
    return test->first_attempt_failure.text[0] != '\0';
}

/* Prefers the first attempt's failure, since that used the preferred port and MTU. */
static bool fail_test(struct link_test *test, const char *reason)
{
    return error_set(&test->failure, 0, "%s",
                     has_failed_attempt(test) ? test->first_attempt_failure.text : reason);
}

static bool wait_for_link(struct link_test_run *run, const struct peer_settings *settings)
{
    struct link_test *test = run->test;
    uint64_t deadline_ms = clock_now_ms() + settings->handshake_ms +
                           ATTEMPTS_MAX * (uint64_t)settings->failover_ms + STEP_TIMEOUT_MS;
    for (; clock_now_ms() < deadline_ms; run_iteration(run->loop)) {
        dialer_fill_report(run->dialer, &test->link);
        run->link = dialer_get_link(run->dialer);
        test->reached = run->link != nullptr || has_failed_attempt(test);
        if (test->link.state == LINK_DRAINING)
            return error_set(&test->failure, 0, "the peer is draining");
        if (test->link.state == LINK_UP)
            return true;
        if (test->link.reason[0] == '\0')
            continue;
        if (test->link.consecutive_failures == 0 || test->link.consecutive_failures >= ATTEMPTS_MAX)
            return fail_test(test, test->link.reason);
        if (!has_failed_attempt(test))
            error_set(&test->first_attempt_failure, 0, "%s", test->link.reason);
    }
    return fail_test(test, "timed out waiting for the link");
}

static bool is_link_up(const struct link_test_run *run)
{
    return dialer_get_link(run->dialer) == run->link && link_is_usable(run->link);
}

/* Runs one loop iteration. Returns false if the transport failed or `deadline_ms` has passed. */
static bool poll_link(struct link_test_run *run, uint64_t deadline_ms)
{
    struct link_test *test = run->test;
    /* Runs deferred tasks before polling, so that the caller times an ack before the loop sleeps.
     */
    bool sleeps = loop_finish_iteration(run->loop);
    bool has_unacked =
        is_link_up(run) && mux_get_state(link_get_mux(run->link))->acked < run->queued;
    event_base_loop(run->loop->base,
                    sleeps && has_unacked ? EVLOOP_ONCE : EVLOOP_ONCE | EVLOOP_NONBLOCK);
    if (!is_link_up(run)) {
        struct link_report report;
        dialer_fill_report(run->dialer, &report);
        return error_set(&test->failure, 0, "%s",
                         report.reason[0] != '\0' ? report.reason : "the link was lost");
    }
    if (clock_now_ms() > deadline_ms)
        return error_set(&test->failure, 0, "timed out after %d ms waiting for an ack",
                         STEP_TIMEOUT_MS);
    return true;
}

static uint64_t get_acked_bytes(const struct link_test_run *run)
{
    return mux_get_state(link_get_mux(run->link))->acked;
}

static void queue_padding(struct link_test_run *run, size_t len)
{
    struct mux *mux = link_get_mux(run->link);
    run->queued = max(run->queued, mux_get_state(mux)->written) + mux_write_padding(mux, len);
}

static bool wait_for_ack(struct link_test_run *run)
{
    uint64_t deadline_ms = clock_now_ms() + STEP_TIMEOUT_MS;
    while (get_acked_bytes(run) < run->queued) {
        (void)link_check_drained(run->link); /* requests an immediate ack */
        if (!poll_link(run, deadline_ms))
            return false;
    }
    return true;
}

static bool test_message_sizes(struct link_test_run *run)
{
    struct link_test *test = run->test;
    for (size_t i = 0; i < COUNT_OF(message_sizes); i++) {
        queue_padding(run, message_sizes[i].len);
        if (!wait_for_ack(run))
            return error_set(&test->failure, 0, "a message of %zu bytes: %s", message_sizes[i].len,
                             test->failure.text);
        test->size_names[i] = message_sizes[i].name;
    }
    return true;
}

static int compare_times(const void *a, const void *b)
{
    uint64_t first = *(const uint64_t *)a;
    uint64_t second = *(const uint64_t *)b;
    return (first > second) - (first < second);
}

static bool measure_round_trip(struct link_test_run *run)
{
    uint64_t times_ns[ROUND_TRIPS_MAX];
    uint64_t until_ms = clock_now_ms() + ROUND_TRIPS_MS;
    size_t count = 0;
    while (count < ROUND_TRIPS_MIN || (count < ROUND_TRIPS_MAX && clock_now_ms() < until_ms)) {
        uint64_t start_ns = clock_now_ns();
        queue_padding(run, FRAME_HEADER_SIZE);
        if (!wait_for_ack(run))
            return false;
        times_ns[count++] = clock_now_ns() - start_ns;
    }
    qsort(times_ns, count, sizeof *times_ns, compare_times);
    run->test->round_trip_ns = times_ns[count / 2];
    return true;
}

static bool saturate_link(struct link_test_run *run, uint64_t duration_ms, uint64_t min_bytes)
{
    uint64_t until_ms = clock_now_ms() + duration_ms;
    uint64_t target_bytes = get_acked_bytes(run) + min_bytes;
    while (clock_now_ms() < until_ms || get_acked_bytes(run) < target_bytes) {
        while (run->queued < mux_get_state(link_get_mux(run->link))->written + QUEUED_BYTES)
            queue_padding(run, QUEUED_BYTES);
        if (!poll_link(run, until_ms + STEP_TIMEOUT_MS))
            return false;
    }
    return true;
}

static bool measure_throughput(struct link_test_run *run)
{
    struct link_test *test = run->test;
    if (!saturate_link(run, WARM_UP_MS, BULK_MIN_BYTES))
        return false;
    uint64_t start_us = clock_now_us();
    uint64_t start = get_acked_bytes(run);
    if (!saturate_link(run, BULK_MS, BULK_MIN_BYTES))
        return false;
    test->bytes_per_second = (get_acked_bytes(run) - start) * 1000000 / (clock_now_us() - start_us);
    if (!wait_for_ack(run))
        return false;
    dialer_fill_report(run->dialer, &test->link);
    if (test->link.counters.transport.bulk_bytes > 0)
        test->size_names[LINK_TEST_SIZE_COUNT - 1] = "one-sided write";
    return true;
}

static bool measure_link(struct link_test_run *run, void *)
{
    return test_message_sizes(run) && measure_round_trip(run) && measure_throughput(run);
}

/* Runs `step` on a new link. It returns false, with test->failure set, if it fails. */
static void run_on_link(struct link_test *test, struct loop *loop,
                        const struct peer_settings *settings, const struct link_test_peer *peer,
                        enum transport_kind transport,
                        bool (*step)(struct link_test_run *run, void *user), void *user)
{
    struct peer_settings test_settings = *settings;
    struct link_test_run run = {.test = test, .loop = loop};
    test_settings.transports = (struct transport_order){{transport}, 1};
    *test = (struct link_test){.transport = transport};
    error_set(&test->failure, 0, "out of memory");
    struct peer_manager *manager = peer_manager_new(loop, &test_settings, 0, nullptr, nullptr);
    if (manager == nullptr)
        return;
    run.dialer = dialer_acquire(&manager->dialer_set, &peer->address, peer->identity);
    if (run.dialer != nullptr)
        test->works = wait_for_link(&run, &test_settings) && step(&run, user);
    peer_manager_stop(manager);
    if (run.dialer != nullptr)
        dialer_unref(run.dialer);
    peer_manager_free(manager);
}

void link_test_execute(struct link_test *test, struct loop *loop,
                       const struct peer_settings *settings, const struct link_test_peer *peer,
                       enum transport_kind transport)
{
    run_on_link(test, loop, settings, peer, transport, measure_link, nullptr);
}

/* Service queries (docs/protocol.md) */

/* No release supports this protocol, so the peer refuses the stream after it has checked the
 * service and its `allow`. */
constexpr uint8_t QUERY_PROTOCOL = 255;

struct query_stream {
    struct mux_stream stream;
    struct service_query *query;
    bool is_answered;
};

static void on_query_data(struct mux_stream *, const uint8_t *, size_t, bool)
{
}

static void on_query_reset(struct mux_stream *stream, const struct mux_reset *reset)
{
    struct query_stream *query_stream = container_of(stream, struct query_stream, stream);
    struct service_query *query = query_stream->query;
    query_stream->is_answered = true;
    error_set(&query->cause, 0, "%s",
              reset->text != nullptr ? reset->text : mux_reason_get_name(reset->reason));
    if (reset->reason == MUX_DENIED)
        query->result = SERVICE_QUERY_DENIED;
    else if (reset->reason == MUX_UNKNOWN_SERVICE)
        query->result = string_equal(reset->text, EGRESS_UNKNOWN_PROTOCOL) ? SERVICE_QUERY_OFFERED
                                                                           : SERVICE_QUERY_MISSING;
}

static bool send_query(struct link_test_run *run, void *query)
{
    static const struct mux_stream_events events = {.on_data = on_query_data,
                                                    .on_reset = on_query_reset};
    struct query_stream query_stream = {.query = query};
    /* NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): it is reserved on the wire. */
    struct mux_open_params open = {.protocol = (enum mux_protocol)QUERY_PROTOCOL};
    string_copy(open.service, sizeof open.service, query_stream.query->service);
    mux_stream_init(&query_stream.stream, &events);
    uint64_t deadline_ms = clock_now_ms() + STEP_TIMEOUT_MS;
    bool is_open = mux_stream_open(&query_stream.stream, link_get_mux(run->link), &open);
    while (is_open && !query_stream.is_answered && clock_now_ms() < deadline_ms)
        run_iteration(run->loop);
    mux_stream_close(&query_stream.stream, nullptr);
    if (!is_open)
        return error_set(&run->test->failure, 0, "the link accepts no stream");
    if (!query_stream.is_answered)
        return error_set(&run->test->failure, 0, "no answer within %d ms", STEP_TIMEOUT_MS);
    return true;
}

void link_test_query_service(struct service_query *query, struct loop *loop,
                             const struct peer_settings *settings,
                             const struct link_test_peer *peer, enum transport_kind transport)
{
    struct link_test test;
    query->result = SERVICE_QUERY_UNDETERMINED;
    run_on_link(&test, loop, settings, peer, transport, send_query, query);
    if (!test.works)
        query->cause = test.failure;
}
