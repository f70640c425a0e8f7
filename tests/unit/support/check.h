/* cmocka with the headers it needs first, and helpers that every unit test may use. */
#pragma once
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

/* Fails the test unless `substring` occurs in `text`, and then prints both. */
void assert_contains(const char *text, const char *substring);

/* For a test's temporary files, in a `directory` from mkdtemp(). */
__attribute__((format(printf, 3, 4))) void write_file(const char *directory, const char *name,
                                                      const char *format, ...);
void remove_directory(const char *directory);
