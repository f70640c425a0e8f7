/* stream/idle_timer.h: enforces an account's idle_timeout on one stream. */
#pragma once
#include "stream/account.h"

struct stream_idle_timer;

/* The reset for a stream whose timer has expired. */
extern const struct mux_reset stream_idle_reset;

/* Sets *out to the timer, or to nullptr if the account has no idle_timeout. `on_idle` runs once,
 * between 1 and 1.25 timeouts after the last byte. Borrows `info`. Returns false when out of
 * memory. */
[[nodiscard]] bool stream_idle_timer_start(const struct stream_info *info,
                                           void (*on_idle)(void *user), void *user,
                                           struct stream_idle_timer **out);

/* Accepts nullptr. */
void stream_idle_timer_free(struct stream_idle_timer *timer);
