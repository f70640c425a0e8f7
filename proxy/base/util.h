/* base/util.h: macros and helpers that every layer uses. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#define PRINTF_LIKE(format_index, args_index)                                                      \
    __attribute__((format(printf, format_index, args_index)))

/* After a flexible array: `member` holds its length, and must be set before it is accessed. */
#define COUNTED_BY(member) __attribute__((counted_by(member)))

#define KIB(n) ((size_t)(n) << 10)
#define MIB(n) ((size_t)(n) << 20)
#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* Returns the struct of `type` whose `member` is at `pointer`. It does not compile unless `pointer`
 * points to the type of `member`, or to void. */
#define container_of(pointer, type, member)                                                        \
    ((type *)(void *)((char *)(const typeof(((type *)nullptr)->member) *){(pointer)} -             \
                      offsetof(type, member)))

/* Each evaluates `a` and `b` once, and returns their common type. */
#define min(a, b) SELECT_OPERAND(a, <, b, __COUNTER__)
#define max(a, b) SELECT_OPERAND(a, >, b, __COUNTER__)

/* The unique `id` keeps the temporaries of nested calls from shadowing each other. */
#define SELECT_OPERAND(a, comparison, b, id) SELECT_OPERAND_WITH_ID(a, comparison, b, id)
#define SELECT_OPERAND_WITH_ID(a, comparison, b, id)                                               \
    ({                                                                                             \
        typeof((a) + (b)) left_##id = (a), right_##id = (b);                                       \
        left_##id comparison right_##id ? left_##id : right_##id;                                  \
    })

static inline size_t round_up_to_power_of_two(size_t size)
{
    return size <= 1 ? 1 : (size_t)2 << (63 - __builtin_clzll(size - 1));
}
