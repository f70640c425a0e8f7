#include "mux/window.h"

#include <assert.h>

/* A window shrinks after this many consecutive grants for which the sender was not blocked. */
constexpr int SHRINK_AFTER_GRANTS = 32;

/* Each call starts with a new window, so it must reach its size within one large message. */
constexpr size_t CALL_GROWTH_FACTOR = 4;

/* One growth step is at most the available budget divided by this, so that the first streams cannot
 * exhaust it. */
constexpr int BUDGET_STEP_DIVISOR = 16;

/* A window shrinks while its charge exceeds this multiple of the available budget, so that the
 * windows of old and new busy streams converge. */
constexpr int BUDGET_MAX_RATIO = 2;

/* This fraction of the reserve is kept for new streams that cannot open with a small window. */
constexpr int REQUIRED_SHARE_DIVISOR = 8;

void mux_window_init(struct mux_window *window)
{
    *window = (struct mux_window){.limit = MUX_MIN_WINDOW, .size = MUX_MIN_WINDOW};
}

void mux_window_set_budgets(struct mux_window *window, struct budget *reserve,
                            struct budget *budget, bool is_tcp)
{
    window->reserve = reserve;
    window->budget = budget;
    window->is_tcp = is_tcp;
}

/* Charging */

static size_t get_headroom(const struct mux_window *window, const struct budget *budget)
{
    return window->is_tcp ? mux_window_get_http2_share(budget) : 0;
}

static size_t get_available_bytes(const struct mux_window *window)
{
    size_t available = budget_get_available(window->budget);
    return available - min(available, get_headroom(window, window->budget));
}

static bool grow_from_budget(struct mux_window *window, size_t step)
{
    if (!budget_acquire_with_headroom(window->budget, step, get_headroom(window, window->budget)))
        return false;
    window->size += (uint32_t)step;
    return true;
}

static bool grow_from_reserve(struct mux_window *window, size_t step, bool is_required)
{
    struct budget *reserve = window->reserve;
    if (reserve != nullptr) {
        size_t required_share = is_required ? 0 : reserve->limit / REQUIRED_SHARE_DIVISOR;
        size_t headroom = get_headroom(window, reserve) + required_share;
        if (!budget_acquire_with_headroom(reserve, step, headroom))
            return false;
    }
    window->size += (uint32_t)step;
    window->reserved_bytes += (uint32_t)step;
    return true;
}

bool mux_window_raise(struct mux_window *window, bool is_required)
{
    if (window->size >= MUX_INITIAL_WINDOW)
        return true;
    size_t step = MUX_INITIAL_WINDOW - window->size;
    return grow_from_reserve(window, step, is_required) ||
           (is_required && grow_from_budget(window, step));
}

bool mux_window_is_reserve_low(const struct mux_window *window)
{
    return window->reserve != nullptr &&
           budget_get_used(window->reserve) > window->reserve->limit / 2;
}

static size_t get_min_size(const struct mux_window *window)
{
    return MUX_MIN_WINDOW + (mux_window_is_reserve_low(window) ? 0 : window->reserved_bytes);
}

/* Releases the charge to max_buffered first. */
static void reduce_size(struct mux_window *window, size_t step)
{
    size_t budget_step = min(step, mux_window_get_charged_bytes(window));
    size_t reserve_step = step - budget_step;
    window->size -= (uint32_t)step;
    window->reserved_bytes -= (uint32_t)reserve_step;
    if (budget_step > 0)
        budget_release(window->budget, budget_step);
    if (reserve_step > 0 && window->reserve != nullptr)
        budget_release(window->reserve, reserve_step);
}

struct mux_window mux_window_move(struct mux_window *window)
{
    struct mux_window moved = *window;
    window->size = MUX_MIN_WINDOW;
    window->reserved_bytes = 0;
    return moved;
}

void mux_window_release(struct mux_window *window)
{
    reduce_size(window, window->size - MUX_MIN_WINDOW);
}

/* Flow control */

bool mux_window_receive(struct mux_window *window, size_t len, bool is_sender_blocked)
{
    if (len > window->limit - window->received)
        return false;
    window->received += len;
    if (is_sender_blocked && window->demand == MUX_WINDOW_SUFFICIENT)
        window->demand = MUX_WINDOW_SENDER_BLOCKED;
    return true;
}

void mux_window_consume(struct mux_window *window, size_t len)
{
    window->consumed += len;
    assert(window->consumed <= window->received);
    /* Checked on every call: at the next grant, a reader with small reads is still half behind. */
    if (window->demand == MUX_WINDOW_SENDER_BLOCKED &&
        window->received - window->consumed <= window->size / 4)
        window->demand = MUX_WINDOW_TOO_SMALL;
}

static void grow_window(struct mux_window *window, size_t max_size_bytes)
{
    size_t factor = window->is_tcp ? 2 : CALL_GROWTH_FACTOR;
    size_t step = min((factor - 1) * window->size, max_size_bytes - window->size);
    grow_from_budget(window, min(step, get_available_bytes(window) / BUDGET_STEP_DIVISOR));
    window->idle_threshold = 0;
    window->unblocked_grant_count = 0;
}

/* At most half of the window is outstanding here, so removing a quarter revokes no grant. */
static void shrink_window(struct mux_window *window)
{
    reduce_size(window, min(window->size / 4, window->size - get_min_size(window)));
    window->unblocked_grant_count = 0;
}

void mux_window_grant(struct mux_window *window, size_t max_size_bytes)
{
    window->unblocked_grant_count++;
    bool too_small = window->demand == MUX_WINDOW_TOO_SMALL;
    bool exceeds_share =
        mux_window_get_charged_bytes(window) / BUDGET_MAX_RATIO > get_available_bytes(window);
    if (too_small && !exceeds_share)
        grow_window(window, max_size_bytes);
    else if (exceeds_share || window->unblocked_grant_count == SHRINK_AFTER_GRANTS)
        shrink_window(window);
    if (window->size < MUX_INITIAL_WINDOW && (too_small || !mux_window_is_reserve_low(window)))
        mux_window_raise(window, false);
    if (too_small)
        window->demand = MUX_WINDOW_SUFFICIENT;
    window->limit = window->consumed + window->size;
}

bool mux_window_check_idle(struct mux_window *window)
{
    bool underused = window->consumed < window->idle_threshold;
    window->idle_threshold = window->consumed + window->size;
    return underused;
}

void mux_window_trim(struct mux_window *window, bool received_fin)
{
    if (received_fin)
        window->limit = window->received;
    size_t granted_bytes = (size_t)(window->limit - window->consumed);
    reduce_size(window, window->size - max(granted_bytes, get_min_size(window)));
}

bool mux_window_request_shrink(struct mux_window *window, uint64_t *limit)
{
    *limit = max(window->received, window->consumed + get_min_size(window));
    if (window->is_shrink_pending || *limit >= window->limit)
        return false;
    window->is_shrink_pending = true;
    return true;
}

bool mux_window_handle_shrink_ack(struct mux_window *window, uint64_t limit)
{
    if (!window->is_shrink_pending || limit < window->received)
        return false;
    window->is_shrink_pending = false;
    window->limit = min(window->limit, limit);
    mux_window_trim(window, false);
    return true;
}
