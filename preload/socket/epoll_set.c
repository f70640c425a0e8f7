#include "socket/epoll_set.h"

#include "base/lock.h"
#include "base/memory.h"
#include "base/real.h"

#include <sys/eventfd.h>

constexpr int BITMAP_WORDS = RING_INDEX_COUNT / 64;

/* The waiter pipes are edge-triggered, so they need draining only often enough not to fill. */
constexpr int ARMINGS_PER_DRAIN = 256;

enum epoll_set_state : uint8_t {
    SET_UNTRACKED,
    SET_TRACKED,
    SET_INHERITED, /* shared with the parent; not modified unless this process uses it */
    SET_DISABLED
};

struct epoll_set {
    _Atomic enum epoll_set_state state;
    _Atomic uint32_t generation; /* incremented when the descriptor number is reused */
    _Atomic uint32_t last_disabled_generation;
    struct spinlock lock;
    int fd;
    unsigned blocked_threads, arm_count, wait_count;
    struct internal_fd wakeup_fd; /* an eventfd, for events that another thread has collected */
    uint64_t notifier_mask;       /* bit N is set if waiters[N] is valid */
    unsigned ring_count;          /* the items of this generation that watch a ring */
    struct app_waiter *waiters[RING_NOTIFIERS_MAX];
    /* A two-level bitmap of the rings that may have events. Scans resume at `next_ring_index`, for
     * fairness. */
    uint32_t next_ring_index;
    uint64_t pending_summary, pending[BITMAP_WORDS];
};

static struct fd_table sets;
static struct epoll_item *_Atomic user_space_items[RING_INDEX_COUNT];

/* The library's own entries in a kernel set have addresses within this array as epoll_data, which
 * no application uses. The index is that of a notifier, or TAG_IGNORED. */
static const char internal_tags[RING_NOTIFIERS_MAX + 1];
constexpr int TAG_IGNORED = RING_NOTIFIERS_MAX;

static bool add_tagged(const struct epoll_set *set, int fd, uint32_t events, unsigned tag)
{
    struct epoll_event event = {.events = events, .data.u64 = (uintptr_t)&internal_tags[tag]};
    return REAL(epoll_ctl)(set->fd, EPOLL_CTL_ADD, fd, &event) == 0;
}

static void remove_from_kernel(const struct epoll_set *set, int fd)
{
    REAL(epoll_ctl)(set->fd, EPOLL_CTL_DEL, fd, nullptr);
}

static void remove_waiter(struct epoll_set *set, unsigned notifier_index)
{
    SCOPED_CALL_GUARD;
    struct app_waiter *waiter = set->waiters[notifier_index];
    remove_from_kernel(set, internal_fd_get(&waiter->pipe));
    REAL(fcntl)(internal_fd_get(&waiter->pipe), F_SETFL, 0);
    set->notifier_mask &= ~(UINT64_C(1) << notifier_index);
    app_notifier_release_waiter(waiter);
}

static void close_internal_fds(struct epoll_set *set)
{
    while (set->notifier_mask != 0)
        remove_waiter(set, (unsigned)__builtin_ctzll(set->notifier_mask));
    internal_fd_close(&set->wakeup_fd);
}

static void reset_set(struct epoll_set *set, enum epoll_set_state state)
{
    SCOPED_CALL_GUARD;
    SCOPED_LOCK(&set->lock);
    if (epoll_set_is_disabled(set))
        set->last_disabled_generation = set->generation;
    close_internal_fds(set);
    memset(set->pending, 0, sizeof set->pending);
    set->pending_summary = 0;
    set->blocked_threads = 0;
    set->ring_count = 0;
    set->generation++;
    set->state = state;
}

void epoll_set_add(int fd)
{
    struct epoll_set *set = fd_table_get_or_create(&sets, fd, sizeof *set);
    if (set == nullptr)
        return;
    set->fd = fd;
    reset_set(set, SET_TRACKED);
}

struct epoll_set *epoll_set_find(int fd)
{
    struct epoll_set *set = fd_table_find(&sets, fd, sizeof *set);
    return set != nullptr && set->state != SET_UNTRACKED ? set : nullptr;
}

void epoll_set_remove(int fd)
{
    struct epoll_set *set = epoll_set_find(fd);
    if (set != nullptr)
        reset_set(set, SET_UNTRACKED);
}

void epoll_set_disable(int fd)
{
    struct epoll_set *set = epoll_set_find(fd);
    if (set != nullptr)
        set->state = SET_DISABLED;
}

bool epoll_set_is_disabled(const struct epoll_set *set)
{
    return set->state >= SET_INHERITED;
}

int epoll_sets_get_fd_limit(void)
{
    return sets.fd_limit;
}

void epoll_sets_close_internal_fds(void)
{
    SCOPED_CALL_GUARD;
    for (int fd = 0; fd < sets.fd_limit; fd++) {
        struct epoll_set *set = epoll_set_find(fd);
        if (set == nullptr)
            continue;
        SCOPED_LOCK(&set->lock);
        close_internal_fds(set);
    }
}

void epoll_sets_reset_after_fork(void)
{
    for (int fd = 0; fd < sets.fd_limit; fd++) {
        struct epoll_set *set = epoll_set_find(fd);
        if (set == nullptr)
            continue;
        set->lock.held = false;
        set->state = SET_INHERITED;
        set->notifier_mask = 0;
        internal_fd_close(&set->wakeup_fd);
    }
}

/* Items */

struct epoll_set *epoll_item_get_set(const struct epoll_item *item)
{
    struct epoll_set *set = item->set;
    return set != nullptr && set->generation == item->generation ? set : nullptr;
}

bool epoll_item_is_set_locked(const struct epoll_item *item)
{
    const struct epoll_set *set = item->set;
    return set != nullptr && set->lock.held;
}

bool epoll_item_is_in_untracked_set(const struct epoll_item *item)
{
    struct epoll_set *set = item->set;
    if (set == nullptr)
        return false;
    return epoll_item_get_set(item) != nullptr ? epoll_set_is_disabled(set)
                                               : item->generation <= set->last_disabled_generation;
}

static void mark_pending(struct epoll_set *set, uint32_t ring_index)
{
    set->pending[ring_index / 64] |= UINT64_C(1) << ring_index % 64;
    set->pending_summary |= UINT64_C(1) << ring_index / 64;
}

/* The caller holds the lock of `set`, which contains `item`. */
static void clear_item_ring(struct epoll_item *item, struct epoll_set *set)
{
    set->ring_count -= item->ring != nullptr && item->generation == set->generation;
    if (item->ring != nullptr && user_space_items[item->ring->ring_index] == item)
        atomic_store_explicit(&user_space_items[item->ring->ring_index], nullptr,
                              memory_order_relaxed);
    item->ring = nullptr;
}

void epoll_item_remove(struct epoll_item *item)
{
    struct epoll_set *set = item->set;
    if (set == nullptr)
        return;
    SCOPED_LOCK(&set->lock);
    clear_item_ring(item, set);
    atomic_store_explicit(&item->set, nullptr, memory_order_relaxed);
}

/* The caller holds the lock of `set`. */
static void init_item(struct epoll_item *item, struct epoll_set *set, int fd,
                      const struct epoll_event *event)
{
    item->generation = set->generation;
    item->fd = fd;
    item->event = *event;
    item->trigger = TRIGGER_INITIAL;
    atomic_store_explicit(&item->set, set, memory_order_release);
}

void epoll_item_record_kernel_state(struct epoll_item *item, struct epoll_set *set, int fd,
                                    const struct epoll_event *event)
{
    epoll_item_remove(item);
    if (event == nullptr)
        return;
    SCOPED_LOCK(&set->lock);
    init_item(item, set, fd, event);
}

static bool create_wakeup_fd(struct epoll_set *set)
{
    if (internal_fd_get(&set->wakeup_fd) >= 0)
        return true;
    if (!internal_fd_adopt(&set->wakeup_fd, REAL(eventfd)(0, EFD_CLOEXEC | EFD_NONBLOCK)))
        return false;
    if (add_tagged(set, internal_fd_get(&set->wakeup_fd), EPOLLIN | EPOLLET, TAG_IGNORED))
        return true;
    internal_fd_close(&set->wakeup_fd);
    return false;
}

static bool install_waiter(struct epoll_set *set, struct app_waiter *waiter)
{
    unsigned notifier_index = app_notifier_get_index(waiter->notifier);
    int pipe = internal_fd_get(&waiter->pipe);
    if (set->state != SET_TRACKED || (set->notifier_mask >> notifier_index & 1) != 0 ||
        !create_wakeup_fd(set) || !add_tagged(set, pipe, EPOLLIN | EPOLLET, notifier_index))
        return false;
    REAL(fcntl)(pipe, F_SETFL, O_NONBLOCK);
    set->waiters[notifier_index] = waiter;
    set->notifier_mask |= UINT64_C(1) << notifier_index;
    return true;
}

/* Releases the lock of `set` temporarily, since acquiring a waiter may send a request. */
static void add_waiter(struct epoll_set *set, struct app_notifier *notifier)
{
    SCOPED_CALL_GUARD;
    spinlock_release(&set->lock);
    struct app_waiter *waiter = app_notifier_acquire_waiter(notifier);
    spinlock_acquire(&set->lock);
    if (waiter != nullptr && !install_waiter(set, waiter))
        app_notifier_release_waiter(waiter);
}

/* Requests a wakeup from each worker. Returns true if events are already pending, since those may
 * cause no wakeup. */
static bool arm_wakeups(struct epoll_set *set)
{
    bool has_pending_events = set->pending_summary != 0;
    bool drain = ++set->arm_count % ARMINGS_PER_DRAIN == 0;
    for (uint64_t notifier_mask = set->notifier_mask; notifier_mask != 0;) {
        struct app_waiter *waiter = set->waiters[ring_pop_lowest_bit(&notifier_mask)];
        if (drain)
            app_waiter_drain_pipe(waiter);
        waiter->bitmap->needs_wakeup = 1;
        has_pending_events |= waiter->bitmap->summary != 0;
    }
    return has_pending_events;
}

/* The caller may have added events or consumed a wakeup, so this re-arms for blocked threads. */
static void unlock_set(struct epoll_set *set)
{
    if (set->blocked_threads > 0 && set->notifier_mask != 0 && arm_wakeups(set)) {
        SCOPED_CALL_GUARD;
        eventfd_write(internal_fd_get(&set->wakeup_fd), 1);
    }
    spinlock_release(&set->lock);
}

static bool watch_ring(struct epoll_item *item, struct epoll_set *set, int fd,
                       struct app_ring *ring, const struct epoll_event *event,
                       enum epoll_item_trigger trigger)
{
    unsigned notifier_index = app_notifier_get_index(ring->notifier);
    if (item->set != set)
        epoll_item_remove(item);
    spinlock_acquire(&set->lock);
    if ((set->notifier_mask >> notifier_index & 1) == 0)
        add_waiter(set, ring->notifier);
    bool can_watch = (set->notifier_mask >> notifier_index & 1) != 0 && set->state == SET_TRACKED;
    if (can_watch) {
        set->ring_count += item->ring == nullptr || item->generation != set->generation;
        init_item(item, set, fd, event);
        item->trigger = trigger;
        item->ring = ring;
        atomic_store_explicit(&user_space_items[ring->ring_index], item, memory_order_release);
        app_ring_register_waiter(ring, RING_EPOLL, set->waiters[notifier_index]);
        if (app_ring_poll_events(ring, event->events) != 0 || app_ring_is_closed(ring))
            mark_pending(set, ring->ring_index);
    }
    unlock_set(set);
    return can_watch;
}

bool epoll_item_watch_ring(struct epoll_item *item, struct epoll_set *set, int fd,
                           struct app_ring *ring, const struct epoll_event *event)
{
    return watch_ring(item, set, fd, ring, event, TRIGGER_INITIAL);
}

bool epoll_item_move_to_user_space(struct epoll_item *item, struct app_ring *ring)
{
    struct epoll_set *set = epoll_item_get_set(item);
    if (set == nullptr)
        return !epoll_item_is_in_untracked_set(item);
    struct epoll_event event = item->event;
    enum epoll_item_trigger trigger =
        (event.events & EPOLLONESHOT) != 0 ? TRIGGER_DISARMED : TRIGGER_INITIAL;
    if (!watch_ring(item, set, item->fd, ring, &event, trigger))
        return false;
    remove_from_kernel(set, item->fd);
    return true;
}

void epoll_item_move_to_kernel(struct epoll_item *item)
{
    struct epoll_set *set = item->set;
    if (item->ring == nullptr || set->state == SET_INHERITED)
        return;
    SCOPED_CALL_GUARD;
    SCOPED_LOCK(&set->lock);
    clear_item_ring(item, set);
    /* The kernel cannot add a disarmed item: it always reports EPOLLERR and EPOLLHUP. The tag lets
     * epoll_wait_filter_events() drop that report. */
    if (epoll_item_get_set(item) != nullptr && item->trigger == TRIGGER_DISARMED)
        add_tagged(set, item->fd, EPOLLONESHOT, TAG_IGNORED);
    else if (epoll_item_get_set(item) != nullptr)
        REAL(epoll_ctl)(set->fd, EPOLL_CTL_ADD, item->fd, &item->event);
}

/* Waiting */

struct epoll_wait_state epoll_wait_begin(struct epoll_set *set)
{
    return (struct epoll_wait_state){.set = set,
                                     .generation = set != nullptr ? set->generation : 0};
}

/* Returns false, without the lock, if the set was closed after the wait began. */
static bool lock_set(struct epoll_wait_state *wait_state)
{
    if (wait_state->set == nullptr)
        return false;
    spinlock_acquire(&wait_state->set->lock);
    if (wait_state->set->generation == wait_state->generation)
        return true;
    spinlock_release(&wait_state->set->lock);
    *wait_state = epoll_wait_begin(nullptr);
    return false;
}

static void drain_bitmap(struct epoll_set *set, struct ready_bitmap *bitmap)
{
    uint64_t summary = ready_bitmap_pop_word(&bitmap->summary);
    set->pending_summary |= summary;
    while (summary != 0) {
        unsigned word = ring_pop_lowest_bit(&summary);
        set->pending[word] |= ready_bitmap_pop_word(&bitmap->words[word]);
    }
}

static void collect_notifications(struct epoll_set *set)
{
    for (uint64_t notifier_mask = set->notifier_mask; notifier_mask != 0;) {
        unsigned notifier_index = ring_pop_lowest_bit(&notifier_mask);
        struct app_waiter *waiter = set->waiters[notifier_index];
        if (set->blocked_threads == 0 && waiter->bitmap->needs_wakeup != 0)
            atomic_store_explicit(&waiter->bitmap->needs_wakeup, 0, memory_order_relaxed);
        drain_bitmap(set, waiter->bitmap);
        if (!app_notifier_is_dead(waiter->notifier))
            continue;
        for (uint32_t ring_index = 0; ring_index < RING_INDEX_COUNT; ring_index++)
            mark_pending(set, ring_index);
        remove_waiter(set, notifier_index);
    }
}

static uint32_t poll_item(struct epoll_item *item)
{
    struct app_ring *ring = item->ring;
    uint32_t requested = item->event.events;
    if (item->trigger == TRIGGER_DISARMED)
        return 0;
    uint64_t bytes_received = app_ring_get_bytes_received(ring);
    uint32_t events = app_ring_poll_events(ring, requested);
    if ((requested & (EPOLLET | EPOLLONESHOT)) == 0 || events == 0)
        return events;

    bool writable = (events & (EPOLLOUT | EPOLLWRNORM)) != 0;
    bool became_writable =
        writable && ring->write_blocked && atomic_exchange(&ring->write_blocked, false);
    bool has_new_bytes =
        (events & (EPOLLIN | EPOLLRDNORM)) != 0 && bytes_received != item->bytes_received;
    if (item->trigger != TRIGGER_INITIAL && !became_writable && !has_new_bytes)
        return 0;
    item->bytes_received = bytes_received;
    item->trigger = (requested & EPOLLONESHOT) != 0 ? TRIGGER_DISARMED : TRIGGER_ON_EDGE;
    return events;
}

/* Returns the number of events written to `out`, 0 or 1. */
static int report_ring(struct epoll_wait_state *wait_state, uint32_t ring_index,
                       struct epoll_event *out)
{
    struct epoll_set *set = wait_state->set;
    struct epoll_item *item = user_space_items[ring_index];
    if (item == nullptr || item->set != set || epoll_item_get_set(item) == nullptr ||
        item->ring == nullptr)
        return 0;
    if (!app_ring_is_mapped(item->ring) || app_ring_is_closed(item->ring)) {
        if (wait_state->closed_count < EPOLL_CLOSED_MAX)
            wait_state->closed_fds[wait_state->closed_count++] = item->fd;
        else
            mark_pending(set, ring_index);
        return 0;
    }
    uint32_t events = poll_item(item);
    if (events == 0)
        return 0;
    if ((item->event.events & (EPOLLET | EPOLLONESHOT)) == 0)
        mark_pending(set, ring_index);
    *out = (struct epoll_event){.events = events, .data = item->event.data};
    return 1;
}

static int report_word(struct epoll_wait_state *wait_state, unsigned word, uint64_t mask,
                       struct epoll_event *events, int capacity)
{
    struct epoll_set *set = wait_state->set;
    int count = 0;
    for (uint64_t bits = set->pending[word] & mask; bits != 0 && count < capacity;) {
        unsigned bit = ring_pop_lowest_bit(&bits);
        set->pending[word] &= ~(UINT64_C(1) << bit);
        count += report_ring(wait_state, word * 64 + bit, &events[count]);
        if (count == capacity)
            set->next_ring_index = (word * 64 + bit + 1) % RING_INDEX_COUNT;
    }
    if (set->pending[word] == 0)
        set->pending_summary &= ~(UINT64_C(1) << word);
    return count;
}

/* Scans circularly from `next_ring_index`. */
static int report_pending(struct epoll_wait_state *wait_state, struct epoll_event *events,
                          int capacity)
{
    struct epoll_set *set = wait_state->set;
    unsigned first = set->next_ring_index / 64;
    uint64_t upper = UINT64_MAX << set->next_ring_index % 64;
    uint64_t others = set->pending_summary & ~(UINT64_C(1) << first);
    others = first == 0 ? others : others >> first | others << (64 - first);

    int count = report_word(wait_state, first, upper, events, capacity);
    while (others != 0 && count < capacity)
        count += report_word(wait_state, (first + ring_pop_lowest_bit(&others)) % BITMAP_WORDS,
                             UINT64_MAX, events + count, capacity - count);
    return count + report_word(wait_state, first, ~upper, events + count, capacity - count);
}

int epoll_wait_collect_events(struct epoll_wait_state *wait_state, struct epoll_event *events,
                              int capacity, bool reserve_for_kernel)
{
    wait_state->closed_count = 0;
    wait_state->deferred_to_kernel = false;
    if (!lock_set(wait_state))
        return 0;
    struct epoll_set *set = wait_state->set;
    set->blocked_threads -= wait_state->is_blocked;
    wait_state->is_blocked = false;
    /* Reserves a quarter of the array. A smaller array gives up one element on every other call. */
    if (reserve_for_kernel)
        capacity -= capacity >= 4 ? capacity / 4 : (int)(++set->wait_count % 2);

    collect_notifications(set);
    int count = set->pending_summary != 0 ? report_pending(wait_state, events, capacity) : 0;
    wait_state->has_rings = set->notifier_mask != 0 && set->ring_count > 0;
    wait_state->deferred_to_kernel = capacity == 0 && set->pending_summary != 0;
    unlock_set(set);
    return count;
}

bool epoll_wait_arm_wakeup(struct epoll_wait_state *wait_state)
{
    if (!lock_set(wait_state))
        return true;
    wait_state->is_blocked = !arm_wakeups(wait_state->set);
    wait_state->set->blocked_threads += wait_state->is_blocked;
    spinlock_release(&wait_state->set->lock);
    return wait_state->is_blocked;
}

static void handle_hangup(struct epoll_wait_state *wait_state, unsigned notifier_index)
{
    if (!lock_set(wait_state))
        return;
    if ((wait_state->set->notifier_mask >> notifier_index & 1) != 0)
        app_notifier_mark_dead(wait_state->set->waiters[notifier_index]->notifier);
    spinlock_release(&wait_state->set->lock);
}

int epoll_wait_filter_events(struct epoll_wait_state *wait_state, struct epoll_event *events,
                             int count)
{
    int kept = 0;
    for (int i = 0; i < count; i++) {
        uint64_t tag = events[i].data.u64 - (uintptr_t)internal_tags;
        if (tag >= sizeof internal_tags)
            events[kept++] = events[i];
        else if (tag != TAG_IGNORED && (events[i].events & EPOLLHUP) != 0)
            handle_hangup(wait_state, (unsigned)tag);
    }
    return kept;
}
