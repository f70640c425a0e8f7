/* Lets `tests/run UNIT_TEST PATTERN` select tests by name in every cmocka program. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

[[gnu::constructor]] void apply_name_filter(void)
{
    const char *pattern = getenv("TEST_FILTER");
    if (pattern != nullptr)
        cmocka_set_test_filter(pattern);
}
