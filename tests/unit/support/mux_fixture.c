#include "support/mux_fixture.h"
#include "http/session/memory.h"

#include "support/allocations.h"
#include "support/check.h"
#include "support/virtual_clock.h"

#include <event2/event.h>
#include <stdlib.h>

constexpr size_t REPLAY_BYTES = KIB(256);

static void on_wake(void *user)
{
    struct mux_fixture *fixture = user;
    loop_defer_task(&fixture->loop, &fixture->transfer_task);
}

static bool forward_open(void *user, const struct mux_open_params *open, struct mux_reset *refusal)
{
    const struct mux_fixture *fixture = user;
    return fixture->on_open(open, refusal);
}

static void transfer_bytes(struct mux_fixture *fixture, struct mux *from, struct mux *to)
{
    struct error err;
    uint64_t offset = 0;
    const uint8_t *data = nullptr;
    size_t len = mux_peek_unsent(from, &offset, &data);
    if (len == 0)
        return;
    mux_mark_sent(from, len);
    if (!mux_receive(to, offset, data, len, &err))
        fail_msg("%s", err.text);
    assert_true(mux_handle_ack(from, offset + len, &err));
    mux_release_replay_log(from, UINT64_MAX);
    on_wake(fixture);
}

static void on_transfer_task(struct loop_task *task)
{
    struct mux_fixture *fixture = container_of(task, struct mux_fixture, transfer_task);
    struct mux *muxes[] = {fixture->initiator, fixture->responder};
    for (size_t i = 0; i < COUNT_OF(muxes) && fixture->initiator != nullptr && !fixture->stalled;
         i++) {
        struct error err;
        if (mux_write_frames(muxes[i], &err) == MUX_WRITE_FAILED)
            mux_fixture_drop_link(fixture);
        else
            transfer_bytes(fixture, muxes[i], muxes[1 - i]);
    }
}

static struct mux *create_mux(struct mux_fixture *fixture, bool is_initiator)
{
    static const struct mux_events events = {
        .on_wake = on_wake, .on_open = forward_open, .on_drain = on_wake};
    struct mux_settings settings = {
        .events = &events,
        .user = fixture,
        .is_initiator = is_initiator,
        .peer = fixture->peer,
        .replay_memory = fixture->replay_memory + (is_initiator ? 0 : REPLAY_BYTES),
        .replay_capacity = REPLAY_BYTES,
        .max_window = MUX_FIXTURE_WINDOW_MAX,
        .features = MUX_FEATURE_SMALL_WINDOWS | MUX_FEATURE_PROBES,
        .window_reserve = &fixture->reserve,
        .window_budget = &fixture->windows,
    };
    struct mux *mux = mux_new(&settings);
    assert_non_null(mux);
    return mux;
}

void mux_fixture_create_link(struct mux_fixture *fixture)
{
    allocations_set_paused(true);
    fixture->initiator = create_mux(fixture, true);
    fixture->responder = create_mux(fixture, false);
    allocations_set_paused(false);
}

void mux_fixture_drop_link(struct mux_fixture *fixture)
{
    struct mux *muxes[] = {fixture->initiator, fixture->responder};
    fixture->initiator = fixture->responder = nullptr;
    for (size_t i = 0; i < COUNT_OF(muxes) && muxes[i] != nullptr; i++)
        mux_free(muxes[i], "the link was cut");
}

void mux_fixture_start(struct mux_fixture *fixture, mux_fixture_open_fn *on_open)
{
    virtual_clock_start();
    log_configure(LOG_LEVEL_ERROR, LOG_FORMAT_TEXT);
    allocations_set_paused(true);
    *fixture = (struct mux_fixture){
        .streams.limit = MUX_FIXTURE_STREAMS_MAX,
        .windows.limit = MIB(64),
        .reserve.limit = MIB(256),
        .context = {.loop = &fixture->loop, .stream_budget = &fixture->streams},
        .http2 = {.loop = &fixture->loop,
                  .stream_budget = &fixture->streams,
                  .header_limit_bytes = MUX_FIXTURE_HEADER_LIMIT},
        .on_open = on_open,
        .replay_memory = malloc(2 * REPLAY_BYTES),
    };
    fixture->peer = peer_info_new("peer", "192.0.2.1:7471", "");
    loop_init(&fixture->loop, event_base_new(), 0);
    fixture->http2.memory = h2_memory_new(&fixture->windows, MUX_FIXTURE_HTTP2_ALLOWANCE);
    allocations_set_paused(false);
    stream_registry_init(&fixture->context.registry);
    loop_task_init(&fixture->transfer_task, on_transfer_task);
    mux_fixture_create_link(fixture);
}

void mux_fixture_stop(struct mux_fixture *fixture)
{
    mux_fixture_drop_link(fixture);
    loop_cancel_task(&fixture->transfer_task);
    h2_memory_free(fixture->http2.memory);
    assert_int_equal(budget_get_used(&fixture->streams), 0);
    assert_int_equal(budget_get_used(&fixture->windows), 0);
    assert_int_equal(budget_get_used(&fixture->reserve), 0);
    assert_int_equal(fixture->context.active_count, 0);
    assert_true(list_is_empty(&fixture->loop.deferred_tasks));
    assert_int_equal(event_base_get_num_events(fixture->loop.base, EVENT_BASE_COUNT_ADDED), 0);
    event_base_free(fixture->loop.base);
    free(fixture->replay_memory);
    peer_info_unref(fixture->peer);
}

void mux_fixture_run(struct mux_fixture *fixture, uint64_t ms)
{
    on_wake(fixture);
    virtual_clock_run(&fixture->loop, ms);
}

void mux_fixture_open_stream(struct mux_fixture *fixture, struct mux_stream *stream,
                             const struct mux_open_params *open)
{
    bool opened =
        fixture->initiator != nullptr ? mux_stream_open(stream, fixture->initiator, open) : false;
    if (!opened)
        mux_stream_fail(stream, &(struct mux_reset){.reason = MUX_NO_PEER});
}

struct account *mux_fixture_create_account(struct mux_fixture *fixture, const char *kind)
{
    allocations_set_paused(true);
    struct account *account = account_new(&fixture->context, kind, "test");
    allocations_set_paused(false);
    assert_non_null(account);
    return account;
}

void assert_one_reset(const struct account_stats *stats, enum mux_reason reason)
{
    assert_int_equal(stats->resets[reason], 1);
    assert_int_equal(account_stats_count_resets(stats), 1);
}
