#include "admin/query_string.h"

#include <event2/http.h>
#include <event2/keyvalq_struct.h>
#include <stdlib.h>
#include <string.h>

constexpr int DIGITS_MAX = 9;

/* Otherwise a request to reset two streams would reset only one, and report success. */
static bool check_key_is_unique(const struct evkeyvalq *pairs, const struct evkeyval *pair,
                                struct error *err)
{
    for (const struct evkeyval *earlier = pairs->tqh_first; earlier != pair;
         earlier = earlier->next.tqe_next)
        if (strcmp(earlier->key, pair->key) == 0)
            return error_set(err, 0, "%s may be given only once", pair->key);
    return true;
}

bool query_string_parse(const char *text, query_parameter_fn *on_parameter, void *user,
                        struct error *err)
{
    struct evkeyvalq pairs;
    if (evhttp_parse_query_str(text != nullptr ? text : "", &pairs) != 0)
        return error_set(err, 0, "the query is malformed");
    bool parsed = true;
    for (struct evkeyval *pair = pairs.tqh_first; parsed && pair != nullptr;
         pair = pair->next.tqe_next)
        parsed = check_key_is_unique(&pairs, pair, err) &&
                 on_parameter(pair->key, pair->value, user, err);
    evhttp_clear_headers(&pairs);
    return parsed;
}

bool query_string_parse_seconds(const char *key, const char *value, uint64_t *out,
                                struct error *err)
{
    static const struct {
        const char *suffix;
        uint64_t seconds;
    } units[] = {{"", 1}, {"s", 1}, {"m", 60}, {"h", 3600}};
    size_t len = strspn(value, "0123456789");
    for (size_t i = 0; i < COUNT_OF(units) && len > 0 && len <= DIGITS_MAX; i++) {
        if (strcmp(value + len, units[i].suffix) == 0) {
            *out = strtoull(value, nullptr, 10) * units[i].seconds;
            return true;
        }
    }
    return error_set(err, 0, "%s takes a time such as 30s, 5m or 2h, not '%s'", key, value);
}
