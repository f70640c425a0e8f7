/* peer/dialer_set.h: the dialers of one worker, one for each address and expected identity. Call
 * only from that worker. */
#pragma once
#include "peer/dialer.h"

/* Borrows `runner_set`. */
void dialer_set_init(struct dialer_set *set, struct link_runner_set *runner_set);

/* Call every link_get_tick_ms(). */
void dialer_set_tick(struct dialer_set *set);

/* Cancels all dials permanently. */
void dialer_set_stop(struct dialer_set *set);

/* Appends a struct link_report to `reports` for each dialer that is not hidden. */
void dialer_set_append_reports(struct dialer_set *set, struct buffer *reports);

/* Returns a new reference to the dialer for `address` and `identity`, which it creates if needed;
 * nullptr when out of memory. `identity` is patterns for identity_matches(), or nullptr. */
struct dialer *dialer_acquire(struct dialer_set *set, const struct address *address,
                              const char *identity);
