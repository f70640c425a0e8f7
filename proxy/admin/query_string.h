/* admin/query_string.h: parses the query strings of admin requests. Any thread. */
#pragma once
#include "base/error.h"

/* `key` and `value` are decoded, and valid only during the call. Sets `err` if it returns false. */
typedef bool query_parameter_fn(const char *key, const char *value, void *user, struct error *err);

/* Calls on_parameter for each parameter of `text`, which is a URL's query or nullptr. Fails if the
 * query is malformed or repeats a key, or when on_parameter fails. */
[[nodiscard]] bool query_string_parse(const char *text, query_parameter_fn *on_parameter,
                                      void *user, struct error *err);

/* Accepts a number of seconds, or a number with the suffix s, m or h. `key` is for the error. */
[[nodiscard]] bool query_string_parse_seconds(const char *key, const char *value, uint64_t *out,
                                              struct error *err);
