/* Fuzzes HPACK against nghttp2: both decoders must accept the same blocks and yield the same
 * fields, and nghttp2 must decode what the encoder makes of those fields. */
#include "fuzz.h"
#include "http/session/hpack_decoder.h"
#include "http/session/hpack_encoder.h"
#include "script.h"

#include <nghttp2/nghttp2.h>

/* Appends the fields to `headers`. Returns false if nghttp2 rejects `block`. */
static bool inflate_block(nghttp2_hd_inflater *inflater, struct cursor block,
                          struct buffer *headers)
{
    for (int flags = 0; (flags & NGHTTP2_HD_INFLATE_FINAL) == 0;) {
        nghttp2_nv field;
        ssize_t len =
            nghttp2_hd_inflate_hd2(inflater, &field, &flags, block.next, block.remaining, 1);
        if (len < 0)
            return false;
        (void)cursor_read_bytes(&block, (size_t)len);
        if ((flags & NGHTTP2_HD_INFLATE_EMIT) != 0)
            h2_headers_append(
                headers, &(struct h2_header){field.name, field.value, field.namelen, field.valuelen,
                                             (field.flags & NGHTTP2_NV_FLAG_NO_INDEX) != 0});
    }
    nghttp2_hd_inflate_end_headers(inflater);
    return true;
}

static void check_encoder(struct hpack_encoder *encoder, nghttp2_hd_inflater *inflater,
                          struct cursor expected)
{
    struct buffer headers = {};
    uint8_t *block = malloc(hpack_encoder_get_block_max(expected.remaining));
    size_t len = hpack_encoder_encode(encoder, expected, block);
    fuzz_require(inflate_block(inflater, cursor_from_bytes(block, len), &headers));
    fuzz_require(headers.len == expected.remaining);
    struct cursor actual = cursor_from_bytes(headers.data, headers.len);
    for (struct h2_header sent, received; h2_headers_read_field(&expected, &sent);) {
        fuzz_require(h2_headers_read_field(&actual, &received));
        fuzz_require(sent.name_len == received.name_len && sent.value_len == received.value_len);
        fuzz_require(memcmp(sent.name, received.name, sent.name_len + sent.value_len) == 0);
        fuzz_require(received.sensitive || !sent.sensitive);
    }
    free(block);
    buffer_free(&headers);
}

/* Returns false if `block` is malformed. */
static bool check_decoder(struct hpack_decoder *decoder, nghttp2_hd_inflater *inflater,
                          struct cursor block, struct h2_header_list *list)
{
    struct buffer expected = {};
    bool is_valid = hpack_decoder_decode(decoder, block, SIZE_MAX, list);
    fuzz_require(inflate_block(inflater, block, &expected) == is_valid);
    if (is_valid) {
        fuzz_require(list->bytes.remaining == expected.len);
        fuzz_require(expected.len == 0 ||
                     memcmp(list->bytes.next, expected.data, expected.len) == 0);
    }
    buffer_free(&expected);
    return is_valid;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct cursor script = cursor_from_bytes(data, size);
    struct hpack_decoder decoder;
    struct hpack_encoder encoder;
    nghttp2_hd_inflater *input_inflater = nullptr;
    nghttp2_hd_inflater *output_inflater = nullptr;
    hpack_decoder_init(&decoder);
    hpack_encoder_init(&encoder);
    fuzz_require(nghttp2_hd_inflate_new(&input_inflater) == 0);
    fuzz_require(nghttp2_hd_inflate_new(&output_inflater) == 0);
    for (bool is_valid = true; is_valid && script_has_input(&script);) {
        if (script_should_inject_fault(&script)) {
            size_t table_size = script_read_size(&script, 13);
            hpack_encoder_limit_table(&encoder, table_size);
            fuzz_require(nghttp2_hd_inflate_change_table_size(output_inflater, table_size) == 0);
            continue;
        }
        /* Repetition fills the tables from a short input. */
        unsigned repeat_count = 1 + script_read_choice(&script, 32);
        size_t len = cursor_read_u8(&script);
        len = min(len, script.remaining);
        struct cursor block = cursor_from_bytes(script.next, len);
        (void)cursor_read_bytes(&script, len);
        for (unsigned i = 0; is_valid && i < repeat_count; i++) {
            struct h2_header_list list;
            struct h2_header_list parsed;
            is_valid = check_decoder(&decoder, input_inflater, block, &list);
            if (!is_valid || !h2_header_list_parse(&parsed, list.bytes))
                continue;
            fuzz_require(parsed.size == list.size && parsed.names == list.names);
            check_encoder(&encoder, output_inflater, list.bytes);
        }
    }
    nghttp2_hd_inflate_del(input_inflater);
    nghttp2_hd_inflate_del(output_inflater);
    buffer_free(&decoder.output);
    return 0;
}
