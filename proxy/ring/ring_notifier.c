#include "ring/ring_notifier.h"

#include "net/fd_limit.h"
#include "net/memfd.h"

#include <event2/event.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

/* A busy worker stops polling a notifier after this many iterations with no event. */
constexpr int IDLE_ITERATIONS_MAX = 1024;

constexpr int PIPE_SIZE = 4096;
constexpr unsigned ALL_ROLES = (1U << RING_ROLE_COUNT) - 1;

struct ring_notifier {
    struct ring_notifier_set *set;
    struct ring_notifier_memory *memory;
    /* The application shares this eventfd's flags and could clear O_NONBLOCK. So the proxy never
     * reads or writes it, and only polls it edge-triggered. */
    int wakeup_fd;
    struct event *wakeup_event;
    struct list polled_node, wakeup_node;
    unsigned idle_iterations;
    struct ring_notifier_entry **entries;
    size_t entry_count;
    uint32_t waiter_count;
    uint64_t waiters_to_wake[RING_WAITERS_MAX / 64];
    int waiter_fds[RING_WAITERS_MAX];
};

static void start_polling(struct ring_notifier *notifier)
{
    atomic_store_explicit(&notifier->memory->worker.needs_wakeup, 0, memory_order_relaxed);
    notifier->idle_iterations = 0;
    if (list_is_empty(&notifier->polled_node))
        list_append(&notifier->set->polled, &notifier->polled_node);
}

/* Stops polling `notifier`. Returns false, and keeps polling, if an event is pending. */
static bool arm_wakeup(struct ring_notifier *notifier)
{
    notifier->memory->worker.needs_wakeup = 1;
    if (notifier->memory->worker.summary != 0) {
        start_polling(notifier);
        return false;
    }
    list_remove(&notifier->polled_node);
    return true;
}

static void on_wakeup(evutil_socket_t, short, void *user)
{
    start_polling(user);
}

static void mark_entry_ready(struct ring_notifier *notifier, size_t index)
{
    struct ring_notifier_entry *entry =
        index < notifier->entry_count ? notifier->entries[index] : nullptr;
    if (entry == nullptr)
        return;
    ring_load_head(entry->ring);
    if (list_is_empty(&entry->ready_node))
        list_append(&notifier->set->ready, &entry->ready_node);
}

static void scan_notifier(struct ring_notifier *notifier)
{
    struct ready_bitmap *bitmap = &notifier->memory->worker;
    uint64_t summary = ready_bitmap_pop_word(&bitmap->summary);
    notifier->idle_iterations = summary != 0 ? 0 : notifier->idle_iterations + 1;
    while (summary != 0) {
        size_t word = ring_pop_lowest_bit(&summary);
        for (uint64_t bits = ready_bitmap_pop_word(&bitmap->words[word]); bits != 0;)
            mark_entry_ready(notifier, word * 64 + ring_pop_lowest_bit(&bits));
    }
    if (notifier->idle_iterations >= IDLE_ITERATIONS_MAX)
        arm_wakeup(notifier);
}

/* A head that is loaded in one iteration is reported in the next. In between, the loop polls the
 * sockets, and so detects any earlier write that the library did not intercept. */
static bool poll_notifiers(struct loop_poller *poller)
{
    struct ring_notifier_set *set = container_of(poller, struct ring_notifier_set, poller);
    bool had_events = !list_is_empty(&set->ready);
    for (struct list *node; (node = list_pop(&set->ready)) != nullptr;) {
        struct ring_notifier_entry *entry =
            container_of(node, struct ring_notifier_entry, ready_node);
        entry->events->on_ready(entry);
    }
    list_for_each_safe (node, &set->polled)
        scan_notifier(container_of(node, struct ring_notifier, polled_node));
    if (list_is_empty(&set->ready))
        return had_events;
    loop_request_iteration(set->loop);
    loop_permit_yielding(set->loop);
    return true;
}

static bool arm_notifiers(struct loop_poller *poller)
{
    struct ring_notifier_set *set = container_of(poller, struct ring_notifier_set, poller);
    list_for_each_safe (node, &set->polled)
        if (!arm_wakeup(container_of(node, struct ring_notifier, polled_node)))
            return false;
    return true;
}

static void mark_waiters(struct ring_notifier_entry *entry, unsigned roles)
{
    struct ring_notifier *notifier = entry->notifier;
    for (unsigned role = 0; role < RING_ROLE_COUNT; role++) {
        uint32_t waiter = (roles >> role & 1) != 0 ? entry->ring->header->waiters[role] - 1 : ~0U;
        if (waiter >= notifier->waiter_count)
            continue;
        if (role == RING_EPOLL)
            ready_bitmap_mark(&notifier->memory->waiters[waiter], entry->ring_index);
        notifier->waiters_to_wake[waiter / 64] |= UINT64_C(1) << waiter % 64;
        if (list_is_empty(&notifier->wakeup_node))
            list_append(&notifier->set->wakeup_pending, &notifier->wakeup_node);
    }
}

static void wake_waiters(struct ring_notifier *notifier)
{
    for (size_t word = 0; word < COUNT_OF(notifier->waiters_to_wake); word++) {
        while (notifier->waiters_to_wake[word] != 0) {
            size_t waiter = word * 64 + ring_pop_lowest_bit(&notifier->waiters_to_wake[word]);
            /* Ignore errors: a full pipe is already readable, and a closed one has no reader. */
            if (ready_bitmap_claim_wakeup(&notifier->memory->waiters[waiter]))
                (void)!write(notifier->waiter_fds[waiter], "", 1);
        }
    }
}

static void flush_notifications(struct loop_task *task)
{
    struct ring_notifier_set *set = container_of(task, struct ring_notifier_set, notify_task);
    /* A waiter registers and then checks the ring; the proxy has written the ring and now checks
     * for waiters. One barrier covers all writes of this iteration. */
    __sync_synchronize();
    loop_permit_yielding(set->loop);
    for (struct list *node; (node = list_pop(&set->notify_pending)) != nullptr;) {
        struct ring_notifier_entry *entry =
            container_of(node, struct ring_notifier_entry, notify_node);
        mark_waiters(entry, entry->pending_roles);
        entry->pending_roles = 0;
    }
    for (struct list *node; (node = list_pop(&set->wakeup_pending)) != nullptr;)
        wake_waiters(container_of(node, struct ring_notifier, wakeup_node));
}

void ring_notifier_set_init(struct ring_notifier_set *set, struct loop *loop)
{
    *set = (struct ring_notifier_set){.loop = loop,
                                      .poller = {.poll = poll_notifiers, .arm = arm_notifiers}};
    list_init(&set->polled);
    list_init(&set->wakeup_pending);
    list_init(&set->ready);
    list_init(&set->notify_pending);
    loop_task_init(&set->notify_task, flush_notifications);
    loop_add_poller(loop, &set->poller);
}

void ring_notifier_set_deinit(struct ring_notifier_set *set)
{
    list_remove(&set->poller.node);
    loop_cancel_task(&set->notify_task);
}

static bool create_wakeup_event(struct ring_notifier *notifier)
{
    notifier->wakeup_fd = fd_limit_enforce(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), FD_CLASS_STREAM);
    if (notifier->wakeup_fd < 0)
        return false;
    notifier->wakeup_event = event_new(notifier->set->loop->base, notifier->wakeup_fd,
                                       EV_READ | EV_ET | EV_PERSIST, on_wakeup, notifier);
    return notifier->wakeup_event != nullptr && event_add(notifier->wakeup_event, nullptr) == 0;
}

struct ring_notifier *ring_notifier_new(struct ring_notifier_set *set, int *memory_fd,
                                        int *wakeup_fd)
{
    struct ring_notifier *notifier = calloc(1, sizeof *notifier);
    if (notifier == nullptr)
        return nullptr;
    notifier->set = set;
    list_init(&notifier->polled_node);
    list_init(&notifier->wakeup_node);
    void *memory = nullptr;
    *wakeup_fd =
        create_wakeup_event(notifier) ? fcntl(notifier->wakeup_fd, F_DUPFD_CLOEXEC, 0) : -1;
    *memory_fd = *wakeup_fd >= 0 ? memfd_create_sealed("sidelane-notifier",
                                                       sizeof *notifier->memory, 0, &memory)
                                 : -1;
    notifier->memory = memory;
    if (*memory_fd >= 0) {
        notifier->memory->worker.needs_wakeup = 1;
        return notifier;
    }
    if (*wakeup_fd >= 0)
        close(*wakeup_fd);
    *wakeup_fd = -1;
    ring_notifier_free(notifier);
    return nullptr;
}

static void unregister_ring(struct ring_notifier_entry *entry)
{
    if (entry == nullptr)
        return;
    entry->events->on_unregistered(entry);
    ring_notifier_entry_unregister(entry);
}

void ring_notifier_free(struct ring_notifier *notifier)
{
    for (size_t i = 0; i < notifier->entry_count; i++)
        unregister_ring(notifier->entries[i]);
    list_remove(&notifier->polled_node);
    list_remove(&notifier->wakeup_node);
    for (uint32_t i = 0; i < notifier->waiter_count; i++)
        close(notifier->waiter_fds[i]);
    if (notifier->wakeup_event != nullptr)
        event_free(notifier->wakeup_event);
    if (notifier->wakeup_fd >= 0)
        close(notifier->wakeup_fd);
    if (notifier->memory != nullptr)
        munmap(notifier->memory, sizeof *notifier->memory);
    free(notifier->entries);
    free(notifier);
}

/* The application never gets the pipe's write end, so it cannot make that blocking. */
int ring_notifier_add_waiter(struct ring_notifier *notifier, uint32_t *waiter_index)
{
    int pipe_fds[2];
    if (notifier->waiter_count == RING_WAITERS_MAX || pipe2(pipe_fds, O_CLOEXEC | O_NONBLOCK) != 0)
        return -1;
    if (fd_limit_enforce(pipe_fds[1], FD_CLASS_STREAM) < 0) {
        close(pipe_fds[0]);
        return -1;
    }
    (void)fcntl(pipe_fds[0], F_SETFL, 0);
    (void)fcntl(pipe_fds[1], F_SETPIPE_SZ, PIPE_SIZE);
    *waiter_index = notifier->waiter_count++;
    notifier->waiter_fds[*waiter_index] = pipe_fds[1];
    return pipe_fds[0];
}

static bool grow_entries(struct ring_notifier *notifier, size_t count)
{
    if (count <= notifier->entry_count)
        return true;
    count = min(max(count, 2 * notifier->entry_count), RING_INDEX_COUNT);
    struct ring_notifier_entry **entries =
        realloc(notifier->entries, count * sizeof(struct ring_notifier_entry *));
    if (entries == nullptr)
        return false;
    for (; notifier->entry_count < count; notifier->entry_count++)
        entries[notifier->entry_count] = nullptr;
    notifier->entries = entries;
    return true;
}

bool ring_notifier_entry_register(struct ring_notifier_entry *entry, struct ring_notifier *notifier,
                                  uint32_t index, struct ring *ring,
                                  const struct ring_notifier_entry_events *events)
{
    if (!grow_entries(notifier, (size_t)index + 1))
        return false;
    /* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): the count bounds the index */
    unregister_ring(notifier->entries[index]);
    *entry = (struct ring_notifier_entry){
        .events = events, .ring = ring, .notifier = notifier, .ring_index = index};
    list_init(&entry->ready_node);
    list_init(&entry->notify_node);
    notifier->entries[index] = entry;
    return true;
}

void ring_notifier_entry_unregister(struct ring_notifier_entry *entry)
{
    struct ring_notifier *notifier = entry->notifier;
    if (notifier == nullptr)
        return;
    mark_waiters(entry, ALL_ROLES);
    loop_defer_task(notifier->set->loop, &notifier->set->notify_task);
    list_remove(&entry->ready_node);
    list_remove(&entry->notify_node);
    notifier->entries[entry->ring_index] = nullptr;
    entry->notifier = nullptr;
}

void ring_notifier_entry_notify(struct ring_notifier_entry *entry, enum ring_role role)
{
    struct ring_notifier_set *set = entry->notifier->set;
    if (entry->pending_roles == 0)
        list_append(&set->notify_pending, &entry->notify_node);
    entry->pending_roles |= 1U << role | 1U << RING_EPOLL;
    loop_defer_task(set->loop, &set->notify_task);
}

void ring_notifier_entry_mark_ready(struct ring_notifier_entry *entry)
{
    ready_bitmap_mark(&entry->notifier->memory->worker, entry->ring_index);
    start_polling(entry->notifier);
}
