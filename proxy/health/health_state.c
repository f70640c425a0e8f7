#include "health/health_state.h"

void health_state_copy(struct health_state *state, const struct health_state *source,
                       size_t entry_size)
{
    state->probe_hash = source->probe_hash;
    state->all_unhealthy = source->all_unhealthy;
    address_map_for_each (const struct health_record, record, &source->records) {
        if (record->status == BACKEND_UNCHECKED)
            continue;
        struct health_record *copy =
            address_map_find_or_add(&state->records, &record->entry.address, entry_size);
        if (copy == nullptr)
            continue;
        struct address_entry entry = copy->entry;
        *copy = *record;
        copy->entry = entry;
    }
}
