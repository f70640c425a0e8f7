/* One worker's loop and budgets on the virtual clock, with two real muxes connected in memory. */
#pragma once
#include "http/session/context.h"
#include "mux/mux.h"
#include "stream/account.h"

constexpr int MUX_FIXTURE_STREAMS_MAX = 1000;
constexpr size_t MUX_FIXTURE_HEADER_LIMIT = KIB(16);
constexpr size_t MUX_FIXTURE_HTTP2_ALLOWANCE = MIB(1);
constexpr size_t MUX_FIXTURE_WINDOW_MAX = KIB(256);

/* The responder's mux_events.on_open. */
typedef bool mux_fixture_open_fn(const struct mux_open_params *open, struct mux_reset *refusal);

struct mux_fixture {
    struct loop loop;
    struct budget streams, windows, reserve;
    struct worker_context context;
    struct h2_context http2;
    struct mux *initiator, *responder; /* nullptr while there is no link */
    bool stalled;                      /* no bytes are transferred */
    struct peer_info *peer;            /* shared by both muxes */
    mux_fixture_open_fn *on_open;
    struct loop_task transfer_task;
    uint8_t *replay_memory;
};

/* Also creates the link. The fixture's own allocations are exempt from injected failures. */
void mux_fixture_start(struct mux_fixture *fixture, mux_fixture_open_fn *on_open);

/* Fails the test unless every budget is back at zero, and no timer or task is left. */
void mux_fixture_stop(struct mux_fixture *fixture);

/* Runs the loop until it is idle, and again after each of `ms` milliseconds. */
void mux_fixture_run(struct mux_fixture *fixture, uint64_t ms);

/* Frees both muxes, which resets their streams. A mux that runs out of memory does so too.
 * Idempotent. */
void mux_fixture_drop_link(struct mux_fixture *fixture);
void mux_fixture_create_link(struct mux_fixture *fixture);

/* Opens the stream on the link, or fails it with MUX_NO_PEER. */
void mux_fixture_open_stream(struct mux_fixture *fixture, struct mux_stream *stream,
                             const struct mux_open_params *open);

/* Never returns nullptr. */
struct account *mux_fixture_create_account(struct mux_fixture *fixture, const char *kind);

/* Fails the test unless `stats` counts exactly one reset, with `reason`. */
void assert_one_reset(const struct account_stats *stats, enum mux_reason reason);
