/* preload/socket/epoll_set.h: emulates epoll for sockets on rings. Such a socket's item moves from
 * the kernel's set to user space, and the library reports its events. Thread-safe, but not for
 * reentrant calls. The epoll_item functions require the lock of the item's tracked socket. */
#pragma once
#include "ring/app_ring.h"

#include <sys/epoll.h>

struct epoll_set;

enum epoll_item_trigger : uint8_t {
    TRIGGER_INITIAL, /* just added or modified, so current readiness counts as an edge */
    TRIGGER_ON_EDGE, /* reported, so the next report needs a new edge */
    TRIGGER_DISARMED /* EPOLLONESHOT has fired */
};

/* A socket's registration in at most one epoll set. A zeroed item is in none. */
struct epoll_item {
    struct epoll_set *_Atomic set;
    uint32_t generation; /* of `set`, to detect reuse of its descriptor number */
    int fd;
    struct epoll_event event;
    struct app_ring *ring; /* set while the item is in user space */
    enum epoll_item_trigger trigger;
    uint64_t bytes_received; /* at the last report */
};

/* Start and stop tracking the epoll descriptor `fd`. Both preserve errno. */
void epoll_set_add(int fd);
void epoll_set_remove(int fd);

/* Marks `fd` as used in a way that cannot be intercepted. Lock-free. The caller, or else the next
 * call on the set, must move its items to the kernel and call epoll_set_remove(). */
void epoll_set_disable(int fd);

/* Returns nullptr if `fd` is not a tracked epoll set. */
struct epoll_set *epoll_set_find(int fd);

bool epoll_set_is_disabled(const struct epoll_set *set);
int epoll_sets_get_fd_limit(void);

/* Call it after every item has moved to the kernel. A set opens them again when it needs them. */
void epoll_sets_close_internal_fds(void);

/* Disables all sets in the child, because it shares the kernel's sets with its parent. */
void epoll_sets_reset_after_fork(void);

/* Returns nullptr if `item` is in no set, or its set was closed. */
struct epoll_set *epoll_item_get_set(const struct epoll_item *item);

/* Returns whether any thread holds the lock of the item's set. Needs no lock. */
bool epoll_item_is_set_locked(const struct epoll_item *item);

/* An item in a disabled set must stay in the kernel, so its socket cannot attach. */
bool epoll_item_is_in_untracked_set(const struct epoll_item *item);

/* Records a successful epoll_ctl(). `event` is nullptr for EPOLL_CTL_DEL. */
void epoll_item_record_kernel_state(struct epoll_item *item, struct epoll_set *set, int fd,
                                    const struct epoll_event *event);

/* Adds or modifies a user-space item, without changing the kernel's set. On failure `item` is
 * unchanged, and the caller must detach the rings. Preserves errno. */
[[nodiscard]] bool epoll_item_watch_ring(struct epoll_item *item, struct epoll_set *set, int fd,
                                         struct app_ring *ring, const struct epoll_event *event);

/* Removes `item` from the kernel's set and watches `ring` instead. An EPOLLONESHOT item starts
 * disarmed. Fails like epoll_item_watch_ring(). */
[[nodiscard]] bool epoll_item_move_to_user_space(struct epoll_item *item, struct app_ring *ring);

/* Adds a user-space item to the kernel's set again. Preserves errno. */
void epoll_item_move_to_kernel(struct epoll_item *item);

/* Clears `item`, without changing the kernel's set. */
void epoll_item_remove(struct epoll_item *item);

constexpr int EPOLL_CLOSED_MAX = 16;

/* The state of one epoll_wait() call. */
struct epoll_wait_state {
    struct epoll_set *set; /* nullptr if it is untracked or was closed */
    uint32_t generation;
    bool is_blocked, has_rings;
    bool deferred_to_kernel;          /* rings have events, but all capacity was reserved */
    int closed_fds[EPOLL_CLOSED_MAX]; /* sockets with closed rings, for the caller to detach */
    size_t closed_count;
};

struct epoll_wait_state epoll_wait_begin(struct epoll_set *set);

/* Writes up to `capacity` events of user-space items, and returns their count. It also undoes
 * epoll_wait_arm_wakeup(). With `reserve_for_kernel`, it leaves part of `capacity` unused. */
int epoll_wait_collect_events(struct epoll_wait_state *wait_state, struct epoll_event *events,
                              int capacity, bool reserve_for_kernel);

/* Requests a wakeup before blocking in the kernel. Returns false if events are already pending. */
bool epoll_wait_arm_wakeup(struct epoll_wait_state *wait_state);

/* Removes the library's own entries from the `count` kernel `events`, and returns the new count. */
int epoll_wait_filter_events(struct epoll_wait_state *wait_state, struct epoll_event *events,
                             int count);
