/* balance/saved_targets.h: the ejections and the sticky target of one route or service, keyed by
 * address, so that a hot restart can pass them to another process. It merges the balancers of all
 * workers, since the new process distributes its connections differently. Not thread-safe. */
#pragma once
#include "balance/balancer.h"
#include "balance/outlier_stats.h"
#include "net/address_map.h"

struct saved_ejection {
    struct address_entry entry;
    struct ejection ejection;
    char name[OUTLIER_NAME_SIZE]; /* as in struct outlier */
};

/* Must not move. */
struct saved_targets {
    uint64_t settings_hash;        /* of the settings whose change discards the ejections */
    struct address sticky_address; /* or unknown */
    struct address_map ejections;  /* of struct saved_ejection */
};

/* Returns the address of the balancer's target with this `user`. */
typedef const struct address *target_address_fn(const void *user);

void saved_targets_init(struct saved_targets *saved);
void saved_targets_deinit(struct saved_targets *saved);

static inline bool saved_targets_is_empty(const struct saved_targets *saved)
{
    return saved->sticky_address.any.sa_family == AF_UNSPEC &&
           address_map_get_count(&saved->ejections) == 0;
}

/* Merges in one worker's `balancer`. When out of memory, some ejections are omitted. */
void saved_targets_add_balancer(struct saved_targets *saved, const struct balancer *balancer,
                                target_address_fn *get_address, uint64_t now_ms);

/* Copies the names of the ejected targets from `outliers`. */
void saved_targets_add_names(struct saved_targets *saved, const struct outlier_stats *outliers);

/* Each applies to the targets that `balancer` has now, and ignores other addresses. */
void saved_targets_restore_sticky(const struct saved_targets *saved, struct balancer *balancer,
                                  target_address_fn *get_address);
void saved_targets_restore_ejections(const struct saved_targets *saved, struct balancer *balancer,
                                     target_address_fn *get_address,
                                     struct outlier_stats *outliers);
