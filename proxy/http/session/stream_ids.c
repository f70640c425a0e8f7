#include "http/session/stream_ids.h"

static bool was_skipped(const struct h2_stream_ids *ids, int32_t id)
{
    for (size_t i = 0; i < H2_SKIPPED_RANGES_MAX; i++)
        if (id > ids->skipped[i].after && id < ids->skipped[i].before)
            return true;
    return false;
}

bool h2_stream_ids_record_headers(struct h2_stream_ids *ids, int32_t id, bool end_stream)
{
    if (id <= ids->last_id)
        return end_stream && id <= ids->last_id_with_body && !was_skipped(ids, id);
    if (id - ids->last_id > 2) {
        size_t index = ids->skipped_count++ % H2_SKIPPED_RANGES_MAX;
        ids->skipped[index].after = ids->last_id;
        ids->skipped[index].before = id;
    }
    ids->last_id = id;
    if (!end_stream)
        ids->last_id_with_body = id;
    return true;
}
