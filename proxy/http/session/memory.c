#include "http/session/memory.h"

#include <assert.h>
#include <stdlib.h>

/* The budget is shared between threads, so it is acquired in large steps. */
constexpr size_t BUDGET_STEP_BYTES = KIB(64);

/* The reserve divided by this is used only after the budget, so that a budget that TCP exhausts
 * later still leaves space for new connections. */
constexpr size_t HEADROOM_DIVISOR = 2;

static constexpr char EXHAUSTED_TEXT[] =
    "HTTP/2 calls and connections have reached the memory limit (max_buffered)";

const struct mux_reset h2_memory_exhausted = {.reason = MUX_OVERLOADED, .text = EXHAUSTED_TEXT};
const struct mux_reset h2_memory_refusal = {
    .reason = MUX_OVERLOADED, .refused = true, .text = EXHAUSTED_TEXT};

struct h2_memory {
    struct budget *budget;
    size_t reserve_bytes, acquired_bytes, used_bytes;
};

struct h2_memory *h2_memory_new(struct budget *budget, size_t reserve_bytes)
{
    struct h2_memory *memory = malloc(sizeof *memory);
    if (memory != nullptr)
        *memory = (struct h2_memory){.budget = budget, .reserve_bytes = reserve_bytes};
    return memory;
}

void h2_memory_free(struct h2_memory *memory)
{
    assert(memory == nullptr || memory->used_bytes == 0);
    free(memory);
}

static size_t get_limit(const struct h2_memory *memory, enum h2_memory_purpose purpose)
{
    size_t capacity =
        memory->reserve_bytes + memory->acquired_bytes + budget_get_available(memory->budget);
    return capacity / 100 * (size_t)purpose;
}

size_t h2_memory_get_available(const struct h2_memory *memory, enum h2_memory_purpose purpose)
{
    size_t limit = get_limit(memory, purpose);
    return limit - min(limit, memory->used_bytes);
}

bool h2_memory_has_space(const struct h2_memory *memory, enum h2_memory_purpose purpose,
                         size_t bytes)
{
    /* The first test usually suffices, and reads nothing that other threads write. */
    size_t total_bytes = memory->used_bytes + bytes;
    return total_bytes <= memory->reserve_bytes / 100 * (size_t)purpose ||
           total_bytes <= get_limit(memory, purpose);
}

bool h2_memory_can_hold_headers(const struct h2_memory *memory, enum h2_memory_purpose purpose,
                                size_t len)
{
    if (len > H2_CALL_HEADER_BYTES)
        return h2_memory_has_space(memory, purpose, len);
    return purpose != H2_MEMORY_REQUEST_HEADERS ||
           h2_memory_has_space(memory, H2_MEMORY_NEW_CALL, 0);
}

static void sync_budget(struct h2_memory *memory)
{
    size_t unbudgeted_bytes = memory->reserve_bytes - memory->reserve_bytes / HEADROOM_DIVISOR;
    size_t excess = memory->used_bytes - min(memory->used_bytes, unbudgeted_bytes);
    size_t requested = (excess + BUDGET_STEP_BYTES - 1) / BUDGET_STEP_BYTES * BUDGET_STEP_BYTES;
    if (requested < memory->acquired_bytes) {
        budget_release(memory->budget, memory->acquired_bytes - requested);
        memory->acquired_bytes = requested;
    } else if (requested > memory->acquired_bytes) {
        size_t step = min(requested - memory->acquired_bytes, budget_get_available(memory->budget));
        if (budget_acquire(memory->budget, step))
            memory->acquired_bytes += step;
    }
}

void h2_memory_set_charge(struct h2_memory *memory, size_t *charged_bytes, size_t bytes)
{
    if (bytes == *charged_bytes)
        return;
    memory->used_bytes = memory->used_bytes - *charged_bytes + bytes;
    *charged_bytes = bytes;
    sync_budget(memory);
}
