/* tests/preload/random/model.h: the state that plain sockets must have after each step of a random
 * sequence. It is in shared memory, so a child process or a new
 * program can continue the sequence. Any failure exits the process. */
#pragma once
#include "socket_pair.h"
#include "support/prng.h"

#include <stdatomic.h>

constexpr size_t STEP_COUNT = 600;
constexpr size_t ENDPOINT_COUNT = 8;

/* A write that has no concurrent reader must fit in the buffers of plain sockets. */
constexpr size_t UNREAD_BYTES_MAX = 48 * KIB;

/* One socket of a connection. */
struct endpoint {
    int fd;
    int duplicate_fd; /* -1 if there is none */
    uint64_t sequence_id;
    atomic_size_t sent_bytes, received_bytes;
    size_t arrived_bytes; /* the stream offset up to which FIONREAD has reported data */
    bool is_nonblocking;
    bool is_shut_down;     /* for writing */
    uint32_t epoll_events; /* of its item in `model->epoll_set`, or 0 if it has none */
    bool is_armed;         /* whether that item must report the socket if it is readable */
};

struct model {
    struct prng prng; /* only the main thread of one process at a time uses it */
    size_t step_count;
    size_t idle_step; /* the step at which all connections reach the idle timeout, or 0 */
    struct endpoint endpoints[ENDPOINT_COUNT]; /* 2n is connected to 2n + 1 */
    int epoll_set;
    int pause_fd; /* to the process that suspends the proxy */
    bool has_signal_timer;
    atomic_bool has_parent_closed;

    /* These do depend on timing, and influence no choice. */
    atomic_size_t write_count, ring_write_count;
    uint64_t step_start_ms;
    bool had_slow_step;
};

extern struct model *model;

void model_create(uint64_t seed);
/* Maps the model that the previous program of this process, or its parent, created. */
void model_inherit(void);

size_t choose_below(size_t count);
size_t choose_size(size_t max_bytes);
bool is_one_in(size_t count);

/* Returns true with a probability of `weight` percent, unless PRELOAD_SKIP lists `name`. */
bool should_choose(const char *name, size_t weight);

/* Returns a pointer to a random entry of `table`, whose entries have a `name` and a `weight`. */
#define CHOOSE_ENTRY(table)                                                                        \
    ({                                                                                             \
        typeof(&(table)[0]) entry_ = nullptr;                                                      \
        do                                                                                         \
            entry_ = &(table)[choose_below(COUNT_OF(table))];                                      \
        while (!should_choose(entry_->name, entry_->weight));                                      \
        entry_;                                                                                    \
    })

size_t get_index(const struct endpoint *endpoint);
struct endpoint *get_peer(const struct endpoint *endpoint);

/* Returns the socket's descriptor, or its duplicate. */
int choose_descriptor(const struct endpoint *endpoint);

/* Includes the bytes that are still in flight. */
size_t get_unread_bytes(const struct endpoint *endpoint);

/* Returns whether the socket is readable once everything in flight has arrived. */
bool will_be_readable(const struct endpoint *endpoint);
bool has_arrived_bytes(const struct endpoint *endpoint);

/* Records that bytes or a FIN are sent to `endpoint`, which triggers an edge. */
void record_edge(struct endpoint *endpoint);

void record_step_start(void);

/* The one accepted difference: once the library's wait for a paused proxy has timed out, bytes that
 * were readable on closed rings are unreadable until the proxy resends them on the socket. Returns
 * whether any step has been slow enough for that. */
bool may_resend_late(void);
