/* http/session/memory.h: accounts for the memory of one worker's HTTP/2 calls and connections.
 *
 * Each call has a fixed reservation, which max_streams bounds. Everything else is charged to the
 * worker's reserve, which TCP cannot take, and then to max_buffered. Nothing is evicted: callers
 * check for space before they grant credit or admit something new. */
#pragma once
#include "base/budget.h"
#include "mux/stream.h"

constexpr size_t H2_MEMORY_RESERVE_BYTES = MIB(24);

/* The part of a call's fixed reservation that holds header lists and a retry copy. */
constexpr size_t H2_CALL_HEADER_BYTES = KIB(1);

/* What an idle connection may use, mostly for its HPACK tables. */
constexpr size_t H2_CONNECTION_BYTES = KIB(32);

/* The second is for a call that no backend has seen, and lets the route try another peer. */
extern const struct mux_reset h2_memory_exhausted, h2_memory_refusal;

struct h2_memory;

/* Each value is the percentage of the capacity up to which that purpose may fill it, so that what
 * matters less leaves space for what matters more. */
enum h2_memory_purpose {
    H2_MEMORY_NEW_LARGE_WINDOWS = 6,   /* for a connection that has shown no demand yet */
    H2_MEMORY_LARGE_WINDOWS = 20,      /* see window.h */
    H2_MEMORY_CACHES = 25,             /* buffers and free blocks that are kept for reuse */
    H2_MEMORY_BULK = 45,               /* large write batches, retry copies, large windows in use */
    H2_MEMORY_WINDOW_GROWTH = 75,      /* of single calls */
    H2_MEMORY_REQUEST_HEADERS = 80,    /* of a new call, above H2_CALL_HEADER_BYTES */
    H2_MEMORY_CLIENT_CONNECTION = 88,  /* a new one */
    H2_MEMORY_BACKEND_CONNECTION = 94, /* a new one */
    H2_MEMORY_ESTABLISHED = 100, /* what flow control cannot hold back, such as request trailers */
    /* Only the header lists of responses exceed the capacity, so that their calls do not fail. */
    H2_MEMORY_NEW_CALL = 110,
    H2_MEMORY_RESPONSE_HEADERS = 200 /* beyond this, backends are not read */
};

/* Borrows `budget`. Returns nullptr when out of memory. */
struct h2_memory *h2_memory_new(struct budget *budget, size_t reserve_bytes);

/* Every charge must be zero. Accepts nullptr. */
void h2_memory_free(struct h2_memory *memory);

/* Returns how many more bytes may be charged for `purpose`. */
size_t h2_memory_get_available(const struct h2_memory *memory, enum h2_memory_purpose purpose);

/* Returns true if `bytes` more may be charged for `purpose`. `bytes` may be 0. */
bool h2_memory_has_space(const struct h2_memory *memory, enum h2_memory_purpose purpose,
                         size_t bytes);

/* Returns true if a header list of `len` bytes may be kept. A small one always may, unless it
 * starts a call. */
bool h2_memory_can_hold_headers(const struct h2_memory *memory, enum h2_memory_purpose purpose,
                                size_t len);

/* Changes one owner's charge from *charged_bytes to `bytes`, and stores that. It cannot fail. The
 * charge starts at zero, and must be set to zero before the owner is freed. */
void h2_memory_set_charge(struct h2_memory *memory, size_t *charged_bytes, size_t bytes);
