#include "egress/backend_names.h"

#include <errno.h>
#include <stdlib.h>

static void on_resolved(struct resolver_watch *watch)
{
    const struct backend_names *names = container_of(watch, struct backend_name, watch)->names;
    names->on_change(names->user);
}

struct backend_names *backend_names_new(struct resolver *resolver, const struct endpoint *endpoints,
                                        size_t count, void (*on_change)(void *user), void *user)
{
    struct backend_names *names = calloc(1, sizeof *names + count * sizeof *names->entries);
    if (names == nullptr)
        return nullptr;
    names->on_change = on_change;
    names->user = user;
    names->count = count;
    for (size_t i = 0; i < count; i++) {
        names->entries[i].endpoint = endpoints[i];
        names->entries[i].names = names;
        if (!resolver_add_watch(resolver, &endpoints[i], &names->entries[i].watch, on_resolved)) {
            backend_names_free(names);
            return nullptr;
        }
    }
    return names;
}

void backend_names_free(struct backend_names *names)
{
    for (size_t i = 0; names != nullptr && i < names->count; i++)
        resolver_remove_watch(&names->entries[i].watch);
    free(names);
}

bool backend_names_equal(const struct backend_names *names, const struct endpoint *endpoints,
                         size_t count)
{
    if (names->count != count)
        return false;
    for (size_t i = 0; i < count; i++)
        if (!endpoint_equal(&names->entries[i].endpoint, &endpoints[i]))
            return false;
    return true;
}

bool backend_names_are_resolved(const struct backend_names *names)
{
    for (size_t i = 0; i < names->count; i++)
        if (!resolver_get_answer(&names->entries[i].watch)->is_resolved)
            return false;
    return true;
}

size_t backend_names_count_addresses(const struct backend_names *names)
{
    size_t count = 0;
    for (size_t i = 0; i < names->count; i++)
        count += resolver_get_answer(&names->entries[i].watch)->count;
    return count;
}

void backend_names_format_error(const struct backend_names *names, struct error *out)
{
    const struct resolver_answer *answer = resolver_get_answer(&names->entries[0].watch);
    if (answer->is_resolved)
        *out = answer->failure;
    else
        error_set(out, ETIMEDOUT, "cannot resolve %s", names->entries[0].endpoint.host);
}
