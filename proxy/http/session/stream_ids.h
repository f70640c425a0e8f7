/* http/session/stream_ids.h: detects a client's request on a stream id that is not above all
 * earlier ones (RFC 9113, 5.1.1). Closed streams keep no state, so this must tell such
 * HEADERS from trailers that crossed a reset of their stream. Private to http/session/. */
#pragma once
#include "base/util.h"

constexpr size_t H2_SKIPPED_RANGES_MAX = 8;

/* Starts zeroed. */
struct h2_stream_ids {
    int32_t last_id;
    int32_t last_id_with_body; /* no higher stream can have trailers */
    size_t skipped_count;
    struct {
        int32_t after, before;
    } skipped[H2_SKIPPED_RANGES_MAX]; /* a ring of the latest ranges of unused ids */
};

/* Records a HEADERS frame. Returns false if it neither opens a stream nor can be trailers. */
[[nodiscard]] bool h2_stream_ids_record_headers(struct h2_stream_ids *ids, int32_t id,
                                                bool end_stream);
