/* Lookup structures: the hash table, the endpoint map and link numbers. */
#include "admin/metrics.h"
#include "net/endpoint_map.h"
#include "support/allocations.h"
#include "support/check.h"

#include <stdio.h>

constexpr int NODE_COUNT = 4000;

static struct hash_node nodes[NODE_COUNT];

static uint64_t hash_index(size_t i)
{
    char name[32];
    snprintf(name, sizeof name, "service-%zu", i);
    return hash_string(HASH_SEED, name);
}

static size_t get_max_chain_len(const struct hash_table *table)
{
    size_t max_len = 0;
    for (size_t i = 0; i < (size_t)1 << table->bits; i++) {
        size_t len = 0;
        for (const struct hash_node *node = table->buckets[i]; node != nullptr; node = node->next)
            len++;
        max_len = max(max_len, len);
    }
    return max_len;
}

static void insert_and_remove_all(void *)
{
    struct hash_table table = {};
    for (size_t i = 0; i < NODE_COUNT; i++)
        hash_table_insert(&table, &nodes[i], hash_index(i));
    assert_true(get_max_chain_len(&table) <= 8);
    for (size_t i = 0; i < NODE_COUNT; i++) {
        assert_ptr_equal(hash_table_find_first(&table, hash_index(i)), &nodes[i]);
        assert_null(hash_table_find_next(&nodes[i]));
        hash_table_remove(&table, &nodes[i]);
        assert_null(hash_table_find_first(&table, hash_index(i)));
    }
    assert_null(table.buckets);
}

static void chains_stay_short_and_nothing_is_lost_whichever_allocation_fails(void **)
{
    assert_true(allocations_fail_each(insert_and_remove_all, nullptr) > 5);
}

static void endpoint_map_agrees_with_comparing_every_pair(void **)
{
    static const char *const texts[] = {"127.0.0.1:1", "127.0.0.2:1", "[::1]:1",   "localhost:1",
                                        "0.0.0.0:1",   "[::]:1",      "0.0.0.0:2", "db.test:1",
                                        "unix:/a",     "unix:/b"};
    struct endpoint all[COUNT_OF(texts)];
    struct error err;
    for (size_t i = 0; i < COUNT_OF(all); i++)
        assert_true(endpoint_parse(texts[i], &all[i], &err));
    for (size_t stored = 0; stored < COUNT_OF(all); stored++) {
        struct endpoint_map map;
        assert_true(endpoint_map_init(&map, 1));
        assert_int_equal(endpoint_map_add(&map, &all[stored], 7), 7);
        assert_int_equal(endpoint_map_add(&map, &all[stored], 8), 7);
        for (size_t i = 0; i < COUNT_OF(all); i++) {
            bool overlaps = i != stored && endpoint_overlaps(&all[i], &all[stored]);
            assert_int_equal(endpoint_map_find(&map, &all[i]), i == stored ? 7 : ENDPOINT_MAP_NONE);
            assert_int_equal(endpoint_map_find_overlap(&map, &all[i]),
                             overlaps ? 7 : ENDPOINT_MAP_NONE);
        }
        endpoint_map_deinit(&map);
    }
}

/* In `serials`, digits are links from one peer and letters from another. Returns their numbers. */
static const char *assign_numbers(struct link_numbers *numbers, const char *serials)
{
    static struct link_report links[8];
    static char digits[COUNT_OF(links) + 1];
    size_t count = strlen(serials);
    for (size_t i = 0; i < count; i++) {
        links[i].serial = (uint64_t)serials[i];
        snprintf(links[i].address, sizeof links[i].address, "10.0.0.%d:%zu", serials[i] > '9', i);
    }
    assert_true(link_numbers_assign(numbers, links, count));
    for (size_t i = 0; i < count; i++)
        digits[i] = (char)('0' + link_numbers_get(numbers, i));
    digits[count] = '\0';
    return digits;
}

static void link_keeps_its_number_and_new_link_gets_the_lowest_free(void **)
{
    struct link_numbers numbers = {};
    assert_string_equal(assign_numbers(&numbers, "12a3"), "0102");
    assert_string_equal(assign_numbers(&numbers, "32a"), "210");
    assert_string_equal(assign_numbers(&numbers, "453b"), "0120");
    assert_string_equal(assign_numbers(&numbers, "3"), "2");
    assert_string_equal(assign_numbers(&numbers, ""), "");
    link_numbers_deinit(&numbers);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(chains_stay_short_and_nothing_is_lost_whichever_allocation_fails),
        cmocka_unit_test(endpoint_map_agrees_with_comparing_every_pair),
        cmocka_unit_test(link_keeps_its_number_and_new_link_gets_the_lowest_free),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
