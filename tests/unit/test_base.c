#include "base/cursor.h"
#include "base/queue.h"
#include "base/rate_limit.h"
#include "base/string_util.h"
#include "net/address.h"
#include "support/allocations.h"
#include "support/check.h"
#include "support/prng.h"

static void cursor_failure_is_sticky_after_overrun(void **)
{
    struct cursor in = cursor_from_bytes("\x01\x02\x03", 3);
    assert_int_equal(cursor_read_u16(&in), 0x0102);
    assert_int_equal(cursor_read_u16(&in), 0);
    assert_int_equal(cursor_read_u8(&in), 0);
    assert_true(in.failed);

    uint8_t bytes[3];
    struct writer out = writer_from_buffer(bytes, sizeof bytes);
    writer_put_u32(&out, 1);
    writer_put_u8(&out, 1);
    assert_true(out.failed && out.len == 0);
}

static void queue_preserves_bytes_and_frees_chunks_when_empty(void **)
{
    static uint8_t block[KIB(64)];
    struct prng prng = {1};
    struct queue queue = {};
    size_t pushed = 0;
    size_t pulled = 0;
    for (int i = 0; i < 2000 || queue.len > 0; i++) {
        size_t len = i < 2000 ? prng_next_size(&prng, sizeof block) : 0;
        sequence_write(1, pushed, block, len);
        assert_true(queue_push(&queue, block, len));
        pushed += len;
        len = queue_pull(&queue, block, prng_next_size(&prng, sizeof block));
        assert_true(sequence_matches(1, pulled, block, len));
        pulled += len;
    }
    assert_int_equal(pulled, pushed);
    assert_null(queue.first);
}

static void endpoints_are_canonicalized_or_rejected(void **)
{
    const char *valid[][2] = {
        {"DB.Example:80", "db.example:80"}, {"[0:0::1]:1", "[::1]:1"}, {"UNIX:/a b", "unix:/a b"}};
    const char *invalid[] = {"db",    ":80",     "::1:80", "db:0", "db:65536",
                             "db:8x", "1.2.3:4", "a..b:1", "unix:"};
    struct endpoint endpoint;
    struct error err;
    for (size_t i = 0; i < COUNT_OF(valid); i++) {
        assert_true(endpoint_parse(valid[i][0], &endpoint, &err));
        struct address_text text = endpoint_format(&endpoint);
        assert_string_equal(text.text, valid[i][1]);
    }
    for (size_t i = 0; i < COUNT_OF(invalid); i++)
        assert_false(endpoint_parse(invalid[i], &endpoint, &err));
}

static void control_characters_and_invalid_utf8_are_escaped(void **)
{
    const char *text = "a\"\\\n\x1b\xff\xc2\x9b\xc3\xa9";
    struct buffer out = {};
    string_append_json(&out, text);
    string_append_printable(&out, text);
    assert_string_equal(buffer_get_string(&out), "\"a\\\"\\\\\\u000a\\u001b\\ufffd\\u009b\xc3\xa9\""
                                                 "a\"\\\\x0a\\x1b\\xff\\xc2\\x9b\xc3\xa9");
    buffer_free(&out);
}

static void rate_is_within_one_percent_despite_late_timers(void **)
{
    const uint64_t second_ns = 1000000000;
    struct prng prng = {1};
    for (uint64_t rate = 1000; rate <= 10000000000; rate *= 10) {
        struct rate_limit *limit = rate_limit_new(rate, 1);
        uint64_t total_bytes = 0;
        for (uint64_t now_ns = second_ns; now_ns < 21 * second_ns;) {
            size_t len = rate_limit_get_quantum(limit);
            uint64_t wait_ns = rate_limit_reserve(limit, RATE_IN, len, now_ns);
            now_ns += wait_ns > 0 ? wait_ns + prng_next_below(&prng, 5000000) : 0;
            total_bytes += len;
        }
        assert_in_range(total_bytes, 20 * rate * 99 / 100, 20 * rate * 101 / 100);
        rate_limit_unref(limit);
    }
}

static void burst_has_no_delay_and_directions_are_independent(void **)
{
    const uint64_t now_ns = 100000000000;
    struct rate_limit *limit = rate_limit_new(1000, 5000);
    assert_int_equal(rate_limit_reserve(limit, RATE_IN, 5000, now_ns), 0);
    assert_int_equal(rate_limit_reserve(limit, RATE_IN, 1000, now_ns), 1000000000);
    assert_int_equal(rate_limit_reserve(limit, RATE_OUT, 5000, now_ns), 0);
    rate_limit_release(limit, RATE_IN, 2000);
    assert_int_equal(rate_limit_reserve(limit, RATE_IN, 1000, now_ns), 0);
    rate_limit_unref(limit);
}

static void owned_string_stores_a_copy_or_reports_out_of_memory(void **)
{
    struct owned_string string = {};
    assert_string_equal(owned_string_get(&string), "");
    owned_string_set(&string, "at the peer: gone");
    owned_string_set(&string, strchr(owned_string_get(&string), 'g'));
    assert_string_equal(owned_string_get(&string), "gone");

    allocations_fail_after(0);
    owned_string_set(&string, "more");
    assert_true(allocations_restore());
    assert_string_equal(owned_string_get(&string), "out of memory");
    owned_string_clear(&string);
    assert_true(owned_string_is_empty(&string));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(cursor_failure_is_sticky_after_overrun),
        cmocka_unit_test(queue_preserves_bytes_and_frees_chunks_when_empty),
        cmocka_unit_test(endpoints_are_canonicalized_or_rejected),
        cmocka_unit_test(owned_string_stores_a_copy_or_reports_out_of_memory),
        cmocka_unit_test(control_characters_and_invalid_utf8_are_escaped),
        cmocka_unit_test(rate_is_within_one_percent_despite_late_timers),
        cmocka_unit_test(burst_has_no_delay_and_directions_are_independent),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
