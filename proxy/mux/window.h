/* mux/window.h: a stream's receive window, every byte of which is backed by memory.
 *
 * max_streams bounds the first MUX_MIN_WINDOW bytes of all windows. The rest is charged to a budget
 * before it is granted: to the reserve, up to MUX_INITIAL_WINDOW, or else to max_buffered.
 *
 * The window grows while the sender is blocked by it and the reader keeps up, so it converges
 * just above the bandwidth-delay product without a clock. Shrinking an idle window needs a round
 * trip, because only the sender knows how much is in flight. */
#pragma once
#include "base/budget.h"

/* A stream opens with one of these two windows, which are fixed by the protocol. */
constexpr size_t MUX_INITIAL_WINDOW = KIB(32);
constexpr size_t MUX_MIN_WINDOW = KIB(2);

enum mux_window_demand : uint8_t {
    MUX_WINDOW_SUFFICIENT,
    MUX_WINDOW_SENDER_BLOCKED, /* possibly because the reader is slow */
    MUX_WINDOW_TOO_SMALL       /* the sender was blocked, and the reader has since caught up */
};

/* The offsets count a stream's data: consumed <= received <= limit <= consumed + size. */
struct mux_window {
    uint64_t received, consumed, limit;
    uint64_t idle_threshold; /* the window is idle if `consumed` is below this at the next check */
    struct budget *reserve;  /* charged with reserved_bytes; borrowed; nullptr for no limit */
    struct budget *budget;   /* charged with mux_window_get_charged_bytes(); borrowed */
    uint32_t size, reserved_bytes;
    enum mux_window_demand demand;
    uint8_t unblocked_grant_count;
    bool is_shrink_pending; /* no grant is sent until WINDOW_SHRINK_ACK arrives */
    bool is_tcp;
};

/* Returns the size in bytes of a process's reserve. */
static inline size_t mux_window_get_reserve_size(size_t max_streams)
{
    return max(MIB(40), max_streams * 2560);
}

/* Returns the part of `budget` that TCP streams and rings must leave for HTTP/2. */
static inline size_t mux_window_get_http2_share(const struct budget *budget)
{
    return budget->limit / 8;
}

/* Sets the size and the limit to MUX_MIN_WINDOW. */
void mux_window_init(struct mux_window *window);

/* Must precede any growth. The budgets must be the same in every call. */
void mux_window_set_budgets(struct mux_window *window, struct budget *reserve,
                            struct budget *budget, bool is_tcp);

/* Raises the size, but not the limit, to at least MUX_INITIAL_WINDOW. Returns false, with no
 * change, if memory is short. `is_required` also uses the memory that is kept for peers without
 * small windows. */
bool mux_window_raise(struct mux_window *window, bool is_required);

/* Whether over half of the reserve is in use, so that windows shrink below MUX_INITIAL_WINDOW. */
bool mux_window_is_reserve_low(const struct mux_window *window);

/* Returns false, with no change, if `len` bytes exceed the limit. `is_sender_blocked` is the
 * frame's FRAME_FLOW_BLOCKED flag. */
[[nodiscard]] bool mux_window_receive(struct mux_window *window, size_t len,
                                      bool is_sender_blocked);

void mux_window_consume(struct mux_window *window, size_t len);

static inline bool mux_window_needs_grant(const struct mux_window *window)
{
    return window->limit - window->consumed <= window->size / 2 && !window->is_shrink_pending;
}

/* Call when mux_window_needs_grant(). Adapts the size and raises window->limit, which the caller
 * sends to the peer. */
void mux_window_grant(struct mux_window *window, size_t max_size_bytes);

/* Returns true if less than window->size was consumed since the previous call. */
bool mux_window_check_idle(struct mux_window *window);

/* Reduces the size to the bytes granted and not consumed. `received_fin` voids the unused grant. */
void mux_window_trim(struct mux_window *window, bool received_fin);

/* Returns true if the caller must send WINDOW_SHRINK with *limit. */
bool mux_window_request_shrink(struct mux_window *window, uint64_t *limit);

/* Returns false, with no change, if no shrink is pending or `limit` is below window->received. */
[[nodiscard]] bool mux_window_handle_shrink_ack(struct mux_window *window, uint64_t limit);

/* Returns a copy of `window` that owns its charges, and reduces `window` to MUX_MIN_WINDOW. */
[[nodiscard]] struct mux_window mux_window_move(struct mux_window *window);

/* Releases the charges to both budgets. No grant may follow. Idempotent. */
void mux_window_release(struct mux_window *window);

/* Returns the charge to max_buffered. */
static inline size_t mux_window_get_charged_bytes(const struct mux_window *window)
{
    return window->size - MUX_MIN_WINDOW - window->reserved_bytes;
}
