/* http/session/hpack_decoder.h: decodes HPACK blocks directly into the link's encoding of a header
 * list, and summarizes them in the same pass. A field is validated once, when it is received as a
 * literal. Unlike nghttp2's decoder, this one has no limit on one string, and allocates nothing for
 * a field. Private to http/session/. */
#pragma once
#include "http/session/hpack_table.h"

/* Must not be moved. */
struct hpack_decoder {
    struct hpack_table table;
    struct buffer output; /* the owner may free it between blocks, and must do so at the end */
};

void hpack_decoder_init(struct hpack_decoder *decoder);

/* Decodes a complete `block`. `list` borrows decoder->output. If list->size exceeds `size_limit`,
 * `list` lacks the fields from there on, but the table stays synchronized. Returns false if `block`
 * is malformed or output.failed is set; the connection must then close. */
[[nodiscard]] bool hpack_decoder_decode(struct hpack_decoder *decoder, struct cursor block,
                                        size_t size_limit, struct h2_header_list *list);
