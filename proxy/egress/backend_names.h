/* egress/backend_names.h: tracks the addresses of all entries in one service's `backend` setting.
 * One thread. */
#pragma once
#include "net/resolver.h"

struct backend_name {
    struct endpoint endpoint;
    struct resolver_watch watch;
    struct backend_names *names;
};

/* Others may read it. */
struct backend_names {
    void (*on_change)(void *user);
    void *user;
    size_t count;
    struct backend_name entries[] COUNTED_BY(count);
};

/* Copies `endpoints`. `on_change` runs after each new DNS result. Returns nullptr when out of
 * memory. */
struct backend_names *backend_names_new(struct resolver *resolver, const struct endpoint *endpoints,
                                        size_t count, void (*on_change)(void *user), void *user);

/* Accepts nullptr. */
void backend_names_free(struct backend_names *names);

bool backend_names_equal(const struct backend_names *names, const struct endpoint *endpoints,
                         size_t count);

/* True once the first lookup of every name has succeeded or failed. */
bool backend_names_are_resolved(const struct backend_names *names);

/* Includes duplicates. */
size_t backend_names_count_addresses(const struct backend_names *names);

/* Sets `out` to the reason why there is no address. */
void backend_names_format_error(const struct backend_names *names, struct error *out);
