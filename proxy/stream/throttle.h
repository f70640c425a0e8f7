/* stream/throttle.h: paces one direction of one stream by its account's rate limit. */
#pragma once
#include "stream/account.h"

/* Allocated on first use, so that a stream with no rate limit stores only a null pointer. */
struct throttle;

/* Returns how many of `requested` bytes may be transferred now, and creates *slot if needed. If it
 * returns 0 for a nonzero `requested`, `on_resume(user)` runs when the caller should retry. Request
 * only bytes that are pending, since reservations are served in order and delay other streams. */
size_t throttle_reserve(struct throttle **slot, struct account *account,
                        enum rate_direction direction, size_t requested,
                        void (*on_resume)(void *user), void *user);

/* Returns true while a reservation is waiting for the rate limit. Accepts nullptr. */
bool throttle_is_blocked(const struct throttle *throttle);

/* Records that `len` of the reserved bytes were transferred. Both accept nullptr. */
void throttle_consume(struct throttle *throttle, size_t len);
void throttle_free(struct throttle *throttle);
