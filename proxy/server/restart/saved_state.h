/* server/restart/saved_state.h: what a process has learned about its peers, backends and host
 * names, and its encoding for a hot restart. docs/protocol.md specifies the records. Not
 * thread-safe. */
#pragma once
#include "balance/saved_targets.h"
#include "base/buffer.h"
#include "base/cursor.h"
#include "health/health_state.h"

/* Wire values, exchanged between releases. */
enum saved_kind : uint8_t {
    SAVED_ROUTE,
    SAVED_SERVICE,
    SAVED_HOST
};

/* The state of one route, service or host name. */
struct saved_section {
    struct list node;
    struct hash_node name_node;
    enum saved_kind kind;
    struct saved_targets targets; /* of a route or a service */
    struct health_state health;   /* of a service */
    struct buffer addresses;      /* of a host: struct address, in the order of its DNS answer */
    struct address_map history;   /* of a peer's host: every address that it has had */
    char name[];
};

/* Must not move. */
struct saved_state {
    struct list sections;
    struct hash_table by_name;
    struct saved_section *decoded_section; /* that the next record belongs to, or nullptr */
};

/* Returns nullptr when out of memory. */
struct saved_state *saved_state_new(void);

/* Accepts nullptr. */
void saved_state_free(struct saved_state *state);

/* Returns nullptr if there is no such section. */
struct saved_section *saved_state_find_section(const struct saved_state *state,
                                               enum saved_kind kind, const char *name);

/* Returns nullptr when out of memory. */
struct saved_section *saved_state_find_or_add_section(struct saved_state *state,
                                                      enum saved_kind kind, const char *name);

/* Sends one message body. Returns false on failure. */
typedef bool saved_state_send_fn(void *user, const struct writer *body);

/* Encodes `state` as any number of RESTART_STATE bodies, with times relative to `now_ms`. Returns
 * false if `send` does. */
[[nodiscard]] bool saved_state_encode(const struct saved_state *state, uint64_t now_ms,
                                      saved_state_send_fn *send, void *user);

/* Adds the records of one body to `state`. Skips those that are unknown or invalid, or for which
 * there is no memory: the state is optional, and must not fail a takeover. */
void saved_state_decode(struct saved_state *state, struct cursor body, uint64_t now_ms);
