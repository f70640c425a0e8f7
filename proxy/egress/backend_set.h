/* egress/backend_set.h: the backends of one service, and load balancing among them. Its settings
 * are immutable: a reload creates a new set. Call only from its worker. */
#pragma once
#include "balance/saved_targets.h"
#include "config/config.h"
#include "egress/backend_health.h"
#include "egress/backend_names.h"
#include "stream/account.h"

/* One address. */
struct backend {
    uint64_t id; /* unique within its set */
    struct address address;
    const struct endpoint *endpoint; /* that resolved to `address`; valid as long as the set */
    enum backend_health health;
};

struct backend_set;

/* Returns a set with one reference, or nullptr when out of memory. References `account`. */
struct backend_set *backend_set_new(struct resolver *resolver, struct account *account,
                                    const struct config_service *config);
struct backend_set *backend_set_ref(struct backend_set *set);

/* Accepts nullptr. */
void backend_set_unref(struct backend_set *set);

bool backend_set_has_settings(const struct backend_set *set, const struct config_service *config);
bool backend_set_uses_proxy_protocol(const struct backend_set *set);

/* Sets the health of an address, which need not be a backend yet. An unhealthy backend is never
 * picked, and an unchecked one only if no healthy one is available. When out of memory, the address
 * stays unchecked. */
void backend_set_update_health(struct backend_set *set, const struct backend_health_change *change);

/* Copies the health of every address from `previous`. */
void backend_set_inherit_health(struct backend_set *set, const struct backend_set *previous);

/* For a hot restart. The first merges the ejections and the sticky address into `saved`. The second
 * applies them, if the backends and how they are chosen and dialled are unchanged. */
void backend_set_save_targets(const struct backend_set *set, struct saved_targets *saved);
void backend_set_restore_targets(struct backend_set *set, const struct saved_targets *saved);

/* The backends that one stream has tried. Embedded by its owner, which keeps `set` alive. */
struct backend_selection {
    struct backend_set *set;
    struct loop_task resume;
    struct list node; /* while it waits for a DNS result */
    struct balancer_attempts attempts;
    size_t attempt_count; /* can exceed the capacity of `attempts` */
    uint64_t deadline_ms, selected_ms;
};

enum backend_selection_status {
    BACKEND_SELECTED,
    BACKEND_RESOLVING, /* a lookup is in progress: pick again when `resume` runs */
    BACKEND_NONE
};

/* connect_timeout starts at `now_ms`. Pair with backend_selection_deinit(). */
void backend_selection_init(struct backend_selection *selection, struct backend_set *set,
                            uint64_t now_ms, void (*resume)(struct loop_task *task));
void backend_selection_deinit(struct backend_selection *selection);

/* Picks a backend that `selection` has not tried, unless connect_timeout has expired. *out is valid
 * until the next pick from the same set. */
enum backend_selection_status backend_selection_pick_next(struct backend_selection *selection,
                                                          uint64_t now_ms,
                                                          const struct backend **out);

/* Returns true if there are more healthy backends than `selection` has picked. */
bool backend_selection_has_untried(const struct backend_selection *selection);

/* Returns the picked backend's share of connect_timeout, which leaves time to try the others. */
uint32_t backend_selection_get_timeout_ms(const struct backend_selection *selection,
                                          uint64_t now_ms);

/* Records the `outcome` of the last picked backend. Does nothing before the first pick. */
void backend_selection_record_outcome(const struct backend_selection *selection,
                                      enum outcome outcome);

/* Returns the reset for a first pick that gave BACKEND_NONE. Its text points into `text`. */
struct mux_reset backend_selection_make_refusal(const struct backend_selection *selection,
                                                struct error *text);

/* Returns the reset for a dial that failed with `error_code`. Its text points into `text`. */
struct mux_reset backend_make_dial_refusal(const struct endpoint *endpoint, int error_code,
                                           struct error *text);

/* Returns the outcome, for outlier ejection, of a dial that failed after `waited_ms`. */
enum outcome backend_classify_dial_error(int error_code, uint64_t waited_ms);
