/* Tests the validation of header fields, and their HPACK coding. */
#include "http/session/grpc.h"
#include "http/session/hpack_decoder.h"
#include "http/session/hpack_encoder.h"
#include "http/session/validator.h"
#include "support/check.h"
#include "support/prng.h"

#include <nghttp2/nghttp2.h>
#include <stdlib.h>

constexpr size_t VALUE_MAX = KIB(200);
#define PLAIN ":method=GET|:scheme=http|:authority=a|:path=/|"
#define GRPC "content-type=application/grpc|"

static struct hpack_encoder encoder;
static struct hpack_decoder decoder;
static uint8_t block[2 * VALUE_MAX];

static int set_up(void **)
{
    hpack_encoder_init(&encoder);
    hpack_decoder_init(&decoder);
    return 0;
}

static int tear_down(void **)
{
    buffer_free(&decoder.output);
    return 0;
}

/* Returns the length of the block, which is left in `block`. */
static size_t encode_and_decode(const struct buffer *headers, struct h2_header_list *list)
{
    size_t len =
        hpack_encoder_encode(&encoder, cursor_from_bytes(headers->data, headers->len), block);
    assert_true(hpack_decoder_decode(&decoder, cursor_from_bytes(block, len), SIZE_MAX, list));
    return len;
}

/* `text` has "name=value|" for each field. */
static bool is_valid_message(const char *text, bool is_request)
{
    struct buffer header_list = {};
    while (*text != '\0') {
        const char *value = strchr(text, '=') + 1;
        const char *end = strchr(value, '|');
        h2_headers_append(&header_list, &(struct h2_header){.name = (const uint8_t *)text,
                                                            .name_len = (size_t)(value - 1 - text),
                                                            .value = (const uint8_t *)value,
                                                            .value_len = (size_t)(end - value)});
        text = end + 1;
    }
    struct h2_validator validator = {};
    struct h2_header_list list;
    encode_and_decode(&header_list, &list);
    bool is_valid = is_request ? h2_validator_check_request(&validator, &list, true)
                               : h2_validator_check_header_list(&validator, &list, true);
    buffer_free(&header_list);
    return is_valid;
}

static void grpc_is_exempt_from_rfc9113_field_checks(void **)
{
    static const char *const nonconforming[][2] = {
#define BOTH(text) {text, text GRPC}
        BOTH(":method=POST|:scheme=http|:authority=/run/a.sock|:path=/a|"),
        BOTH(":method=POST|:scheme=http|:authority=a|:path=a/b|"),
        BOTH(":method=POST|:scheme=http|:authority=a|:path=/a b|"),
        BOTH(":method=POST|:scheme=http|:path=/a|"),
        BOTH(":method=POST|:scheme=http|a=b|:authority=a|:path=/a|"),
        BOTH(":method=CONNECT|:authority=a|:path=/|"),
        BOTH(PLAIN ":other=a|"),
        BOTH(PLAIN "upgrade=1|"),
        BOTH(PLAIN "te=gzip|"),
        BOTH(PLAIN "content-length=7|"),
        BOTH(PLAIN "content-length=x|"),
        BOTH(PLAIN "a=\x01|"),
    };
    for (size_t i = 0; i < COUNT_OF(nonconforming); i++) {
        assert_false(is_valid_message(nonconforming[i][0], true));
        assert_true(is_valid_message(nonconforming[i][1], true));
    }
}

static void line_breaks_and_repeated_pseudo_headers_are_rejected(void **)
{
    assert_false(is_valid_message(PLAIN GRPC "a=b\rc|", true));
    assert_false(is_valid_message(PLAIN GRPC "a=b\nc|", true));
    assert_false(is_valid_message(PLAIN GRPC "a b=c|", true));
    assert_false(is_valid_message(PLAIN ":path=/other|" GRPC, true));
}

static void validates_each_form_of_non_grpc_message(void **)
{
    assert_true(is_valid_message(PLAIN "a= b |te=Trailers|content-length=0|", true));
    assert_true(is_valid_message(":method=CONNECT|:authority=a:1|", true));
    assert_true(is_valid_message(":method=OPTIONS|:scheme=http|:path=*|host=a|", true));
    assert_true(is_valid_message(":status=304|content-length=7|", false));
    assert_false(is_valid_message(":status=100|", false));
    assert_false(is_valid_message(":status=2000|", false));
    assert_false(is_valid_message("a=b|", false));
}

static void grpc_parser_tracks_messages_at_any_split(void **)
{
    uint8_t body[5 + 5 + 258] = {1, 0, 0, 0, 0, 1, 0, 0, 1, 2};
    for (size_t split_offset = 0; split_offset <= sizeof body; split_offset++) {
        struct h2_grpc_parser parser = {};
        h2_grpc_parser_advance(&parser, body, split_offset);
        assert_int_equal(h2_grpc_parser_is_mid_message(&parser),
                         split_offset != 0 && split_offset != 5 && split_offset != sizeof body);
        h2_grpc_parser_advance(&parser, body + split_offset, sizeof body - split_offset);
        assert_false(h2_grpc_parser_is_mid_message(&parser));
    }
}

/* Decodes the block that nghttp2 encodes for `value` between two short fields. */
static void decode_from_nghttp2(nghttp2_hd_deflater *deflater, const uint8_t *value, size_t len,
                                size_t size_limit, struct h2_header_list *list)
{
    nghttp2_nv fields[] = {
        {.name = (uint8_t *)"a", .namelen = 1, .value = (uint8_t *)"<", .valuelen = 1},
        {.name = (uint8_t *)"b3", .namelen = 2, .value = (uint8_t *)value, .valuelen = len},
        {.name = (uint8_t *)"te", .namelen = 2, .value = (uint8_t *)">", .valuelen = 1}};
    ssize_t block_len = nghttp2_hd_deflate_hd(deflater, block, sizeof block, fields, 3);
    assert_true(block_len > 0);
    assert_true(hpack_decoder_decode(&decoder, cursor_from_bytes(block, (size_t)block_len),
                                     size_limit, list));
    assert_int_equal(list->size, 7 + len + 3 * (size_t)H2_HEADER_OVERHEAD);
}

/* A value of mostly letters is Huffman-coded, with all symbol lengths; random bytes are not. */
static void long_values_are_decoded_in_both_encodings(void **)
{
    static uint8_t value[VALUE_MAX];
    struct prng prng = {.state = 1};
    nghttp2_hd_deflater *deflater = nullptr;
    assert_int_equal(nghttp2_hd_deflate_new(&deflater, 4096), 0);
    for (size_t iteration = 0; iteration < 20; iteration++) {
        size_t len = iteration < 4 ? KIB(64) + iteration / 2 : KIB(10) * (iteration + 1);
        for (size_t i = 0; i < len; i++)
            value[i] = (uint8_t)(prng_is_one_in(&prng, iteration % 2 == 0 ? 20 : 1)
                                     ? prng_next_below(&prng, 256)
                                     : 'a' + prng_next_below(&prng, 26));
        struct h2_header_list list;
        decode_from_nghttp2(deflater, value, len, SIZE_MAX, &list);
        assert_int_equal(h2_header_list_get_value(&list, H2_NAME_B3).remaining, len);
        assert_memory_equal(h2_header_list_get_value(&list, H2_NAME_B3).next, value, len);
        assert_memory_equal(h2_header_list_get_value(&list, H2_NAME_TE).next, ">", 1);
    }
    nghttp2_hd_deflate_del(deflater);
}

static void oversized_list_is_truncated_and_keeps_the_table_synchronized(void **)
{
    static const uint8_t value[1000] = {'v'};
    struct h2_header_list list;
    nghttp2_hd_deflater *deflater = nullptr;
    assert_int_equal(nghttp2_hd_deflate_new(&deflater, 4096), 0);
    for (int repetition = 0; repetition < 2; repetition++) {
        decode_from_nghttp2(deflater, value, sizeof value, 500, &list);
        assert_int_equal(list.bytes.remaining, H2_HEADER_PREFIX_SIZE + 2);
    }
    decode_from_nghttp2(deflater, value, sizeof value, SIZE_MAX, &list);
    assert_memory_equal(h2_header_list_get_value(&list, H2_NAME_B3).next, value, sizeof value);
    assert_int_equal(list.defects, H2_DEFECT_INVALID_VALUE | H2_DEFECT_NONCONFORMING);
    nghttp2_hd_deflate_del(deflater);
}

static void only_repeated_fields_that_are_not_secret_enter_the_table(void **)
{
    const struct h2_header sensitive = {(const uint8_t *)"key", (const uint8_t *)"1", 3, 1, true};
    for (size_t iteration = 0; iteration < 10; iteration++) {
        struct buffer headers = {};
        struct h2_header_list list;
        h2_headers_append(&headers, &sensitive);
        h2_headers_append_text(&headers, "authorization", "secret");
        h2_headers_append_text(&headers, "cookie", "short");
        h2_headers_append_text(&headers, "traceparent", (char[]){(char)('0' + iteration), '\0'});
        h2_headers_append_text(&headers, "repeated", "value");
        size_t len = encode_and_decode(&headers, &list);
        assert_int_equal(decoder.table.count, iteration > 0);
        assert_int_equal(block[len - 1], iteration > 1 ? HPACK_INDEXED | 62 : 'e');
        struct h2_header field;
        for (size_t i = 0; h2_headers_read_field(&list.bytes, &field); i++)
            assert_int_equal(field.sensitive, i < 3);
        buffer_free(&headers);
    }
}

static bool decode_text(const char *text, size_t size_limit, struct h2_header_list *list)
{
    return hpack_decoder_decode(&decoder, cursor_from_bytes(text, strlen(text)), size_limit, list);
}

static void indexed_name_keeps_its_own_defect_only(void **)
{
    struct h2_header_list list;
    assert_true(decode_text("\x40\1A\1x\x40\1z\1\n", SIZE_MAX, &list));
    assert_true(decode_text("\x0f\x2f\1x", SIZE_MAX, &list));
    assert_int_equal(list.defects, 0);
    assert_true(decode_text("\x0f\x30\1x", SIZE_MAX, &list));
    assert_int_equal(list.defects, H2_DEFECT_INVALID_NAME);
}

static void literals_far_beyond_the_size_limit_fail_the_block(void **)
{
    struct h2_header_list list;
    assert_true(decode_text("\x41\1x\x7e\1x", 1, &list));
    assert_false(decode_text("\x41\1x\x7e\1x\x7e\1x", 1, &list));
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(grpc_is_exempt_from_rfc9113_field_checks),
        TEST(line_breaks_and_repeated_pseudo_headers_are_rejected),
        TEST(validates_each_form_of_non_grpc_message),
        TEST(grpc_parser_tracks_messages_at_any_split),
        TEST(long_values_are_decoded_in_both_encodings),
        TEST(oversized_list_is_truncated_and_keeps_the_table_synchronized),
        TEST(indexed_name_keeps_its_own_defect_only),
        TEST(literals_far_beyond_the_size_limit_fail_the_block),
        TEST(only_repeated_fields_that_are_not_secret_enter_the_table),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
