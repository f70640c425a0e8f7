#include "transport/shm.h"

#include "base/cleanup.h"
#include "base/clock.h"
#include "event/syscall_timer.h"
#include "net/memfd.h"
#include "transport/shm_bootstrap.h"

#include <errno.h>
#include <event2/event.h>
#include <stdckdint.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

constexpr uint32_t QUEUE_DEPTH = 256;
constexpr size_t CACHE_LINE = 64;
constexpr size_t MIN_PAGE_SIZE = 4096;
constexpr size_t PEER_FILE_MAX = UINT32_MAX; /* the range of shm_descriptor.position */
constexpr uint8_t FIELD_TOKEN = 1;
constexpr unsigned WRITE_TIMEOUT_MS = 250;
constexpr unsigned DISARM_AFTER_MS = 100;

/* After this many loop iterations or ticks without input, the transport stops polling and waits for
 * its eventfd. A loop that spins iterates at no cost, so it uses only the tick limit. */
constexpr unsigned POLL_IDLE_ITERATIONS_MAX = 64;
constexpr unsigned POLL_IDLE_TICKS_MAX = 10;

/* The next three structs are in shared memory, in host byte order. The peer can modify any of their
 * bytes at any time. */

/* One message. */
struct shm_descriptor {
    uint64_t acked, offset;
    uint32_t position, len; /* of the payload in the sender's replay memory */
    uint8_t ping, pong;
    uint8_t log_generation; /* how many times the sender has replaced its replay memory */
    uint8_t unused[5];
};

/* The counters of a single-producer, single-consumer queue of descriptors. */
struct shm_queue {
    alignas(CACHE_LINE) _Atomic uint32_t produced;
    _Atomic uint32_t producer_waits; /* the queue is full */
    alignas(CACHE_LINE) _Atomic uint32_t consumed;
    alignas(CACHE_LINE) _Atomic uint32_t consumer_sleeps; /* it waits for its eventfd */
};

/* Index 0 is the direction from the initiator. The counters have their own page, which is the only
 * one that an idle link keeps resident. */
struct shm_layout {
    struct shm_queue queues[2];
    alignas(MIN_PAGE_SIZE) struct shm_descriptor descriptors[2][QUEUE_DEPTH];
};

static_assert(sizeof(struct shm_descriptor) == 32 &&
              offsetof(struct shm_descriptor, log_generation) == 26);
static_assert(sizeof(struct shm_queue) == 192 && offsetof(struct shm_queue, consumed) == 64);
static_assert(sizeof(struct shm_layout) == 20480 &&
              offsetof(struct shm_layout, descriptors) == 4096);

/* The file descriptors that the responder passes. The initiator passes only its replay memory. */
enum shm_fd_index {
    FD_REPLAY_LOG,
    FD_QUEUES,
    FD_INITIATOR_WAKEUP,
    FD_RESPONDER_WAKEUP,
    FD_COUNT
};

struct shm_transport {
    struct transport transport;
    struct shm_bootstrap bootstrap;
    int socket; /* passes new replay memory; its end of file reveals the peer's exit */
    int wakeup_fd, peer_wakeup_fd;
    struct event *socket_event, *wakeup_event;
    struct shm_driver *driver;
    struct loop_poller poller;
    unsigned idle_iterations, idle_ticks;
    struct shm_layout *shared;
    struct shm_queue *in, *out;
    struct shm_descriptor *in_descriptors, *out_descriptors;
    uint32_t produced, consumed; /* private copies, which the peer cannot corrupt */
    uint32_t published, trimmed; /* the value of `produced` at the last flush and the last trim */
    uint8_t log_generation, peer_log_generation;
    bool blocked;
    uint8_t *peer_replay;
    size_t peer_replay_size;
};

struct shm_driver {
    struct transport_driver driver;
    char *directory;
    size_t transport_count;
    struct syscall_timer *write_timer; /* this and disarm_event exist while there are transports */
    struct event *disarm_event;
    bool is_timer_armed;
};

static struct shm_transport *shm_from_transport(struct transport *transport)
{
    return container_of(transport, struct shm_transport, transport);
}

static void fail_transport(struct shm_transport *shm, enum transport_failure failure,
                           const char *text)
{
    struct error err;
    error_set(&err, 0, "%s", text);
    transport_fail(&shm->transport, failure, &err);
}

static void on_disarm_timeout(evutil_socket_t, short, void *user)
{
    struct shm_driver *driver = user;
    syscall_timer_stop(driver->write_timer);
    driver->is_timer_armed = false;
}

/* The peer shares the eventfd, so it can clear O_NONBLOCK and saturate the counter, and an eventfd
 * has no MSG_DONTWAIT. So a timer interrupts a write that blocks. The timer is armed once for many
 * writes, and the loop disarms it before it expires. */
static void wake_peer(struct shm_transport *shm)
{
    struct shm_driver *driver = shm->driver;
    if (!shm->out->consumer_sleeps || shm->transport.failed ||
        atomic_exchange(&shm->out->consumer_sleeps, 0) == 0)
        return;
    if (!driver->is_timer_armed) {
        struct timeval delay = timeval_from_ms(DISARM_AFTER_MS);
        syscall_timer_start_after(driver->write_timer, WRITE_TIMEOUT_MS);
        driver->is_timer_armed = evtimer_add(driver->disarm_event, &delay) == 0;
    }
    bool timed_out = eventfd_write(shm->peer_wakeup_fd, 1) != 0 && errno == EINTR;
    if (!driver->is_timer_armed)
        syscall_timer_stop(driver->write_timer);
    if (timed_out)
        fail_transport(shm, TRANSPORT_PROTOCOL_ERROR, "a write to the peer's eventfd blocked");
}

static bool has_free_descriptor(const struct shm_transport *shm)
{
    return shm->produced - shm->out->consumed < QUEUE_DEPTH;
}

static void start_polling(struct shm_transport *shm)
{
    shm->idle_iterations = shm->idle_ticks = 0;
    if (list_is_empty(&shm->poller.node) && shm->peer_replay != nullptr)
        loop_add_poller(shm->transport.setup.loop, &shm->poller);
}

static bool produce_descriptor(struct shm_transport *shm, uint64_t offset, size_t position,
                               size_t len)
{
    struct transport *transport = &shm->transport;
    if (transport->failed || shm->blocked)
        return false;
    if (!has_free_descriptor(shm)) {
        shm->blocked = true;
        shm->out->producer_waits = 1;
        transport->setup.counters->credit_stalls++;
        start_polling(shm);
        return false;
    }
    shm->out_descriptors[shm->produced++ % QUEUE_DEPTH] = (struct shm_descriptor){
        .acked = transport->status.acked,
        .offset = offset,
        .position = (uint32_t)position,
        .len = (uint32_t)len,
        .ping = transport->status.ping,
        .pong = transport->status.pong,
        .log_generation = shm->log_generation,
    };
    transport->status_pending = false;
    return true;
}

/* Sets no min_referenced_offset: replay memory is reused only after the peer has acknowledged it,
 * and the peer then drops any descriptor of those offsets as a duplicate. */
static size_t shm_send(struct transport *transport, uint64_t offset, const uint8_t *data,
                       size_t len)
{
    size_t position = (size_t)(data - transport->setup.replay.memory);
    return produce_descriptor(shm_from_transport(transport), offset, position, len) ? len : 0;
}

static void shm_flush(struct transport *transport)
{
    struct shm_transport *shm = shm_from_transport(transport);
    if (transport->status_pending)
        produce_descriptor(shm, 0, 0, 0);
    if (shm->published == shm->produced)
        return;
    shm->out->produced = shm->published = shm->produced;
    wake_peer(shm);
}

/* Receives and maps the peer's next replay memory. A queued descriptor that points into the
 * previous one is already acknowledged, so its payload is never read. */
static bool map_next_log(struct shm_transport *shm)
{
    AUTO_CLOSE int fd = -1;
    size_t size = 0;
    if (!shm_bootstrap_receive_fds(shm->socket, &shm->bootstrap.token, &fd, 1))
        return false;
    uint8_t *memory = memfd_map_sealed(fd, PROT_READ, &size, PEER_FILE_MAX);
    if (memory == nullptr)
        return false;
    munmap(shm->peer_replay, shm->peer_replay_size);
    shm->peer_replay = memory;
    shm->peer_replay_size = size;
    shm->peer_log_generation++;
    return true;
}

static void deliver_descriptor(struct shm_transport *shm,
                               const volatile struct shm_descriptor *shared_descriptor)
{
    struct transport *transport = &shm->transport;
    struct shm_descriptor descriptor = *shared_descriptor;
    /* The peer sends a generation's memfd before any descriptor that refers to it. */
    while ((int8_t)(descriptor.log_generation - shm->peer_log_generation) > 0) {
        if (!map_next_log(shm)) {
            fail_transport(shm, TRANSPORT_LOST, "cannot map the peer's shared memory");
            return;
        }
    }
    uint32_t end = 0;
    if (ckd_add(&end, descriptor.position, descriptor.len) || end > shm->peer_replay_size) {
        struct error err;
        error_set(&err, 0,
                  "a descriptor of %u bytes at %u exceeds the peer's %zu bytes of shared memory",
                  descriptor.len, descriptor.position, shm->peer_replay_size);
        transport_fail(transport, TRANSPORT_PROTOCOL_ERROR, &err);
        return;
    }
    struct transport_message message = {
        .status = {.acked = descriptor.acked, .ping = descriptor.ping, .pong = descriptor.pong},
        .offset = descriptor.offset,
        .data = shm->peer_replay + descriptor.position,
        .len = descriptor.len,
    };
    transport->setup.events->on_message(transport->setup.user, transport, &message);
}

static bool consume_descriptors(struct shm_transport *shm)
{
    uint32_t produced = shm->in->produced;
    if (produced == shm->consumed)
        return false;
    if (produced - shm->consumed > QUEUE_DEPTH)
        fail_transport(shm, TRANSPORT_PROTOCOL_ERROR, "the peer overran the shared queue");
    while (shm->consumed != produced && !shm->transport.failed)
        deliver_descriptor(shm, &shm->in_descriptors[shm->consumed++ % QUEUE_DEPTH]);
    shm->in->consumed = shm->consumed;
    if (shm->in->producer_waits)
        wake_peer(shm);
    return true;
}

static bool process_queues(struct shm_transport *shm)
{
    struct transport *transport = &shm->transport;
    if (transport->failed)
        return false;
    if (atomic_load_explicit(&shm->in->consumer_sleeps, memory_order_relaxed))
        atomic_store_explicit(&shm->in->consumer_sleeps, 0, memory_order_relaxed);
    bool has_consumed = consume_descriptors(shm);
    if (transport->failed || !shm->blocked || !has_free_descriptor(shm))
        return has_consumed;
    shm->blocked = false;
    shm->out->producer_waits = 0;
    shm_flush(transport);
    if (!transport->failed)
        transport->setup.events->on_writable(transport->setup.user, transport);
    return true;
}

/* No wakeup is lost: the consumer stores consumer_sleeps and then loads `produced`, and the
 * producer does the reverse, so at least one sees the other's store. */
static bool shm_arm(struct loop_poller *poller)
{
    struct shm_transport *shm = container_of(poller, struct shm_transport, poller);
    /* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): container_of() */
    shm->in->consumer_sleeps = 1;
    return shm->transport.failed ||
           (shm->in->produced == shm->consumed && !(shm->blocked && has_free_descriptor(shm)));
}

static void stop_polling(struct shm_transport *shm)
{
    if (!shm->blocked && shm_arm(&shm->poller))
        list_remove(&shm->poller.node);
}

static bool shm_poll(struct loop_poller *poller)
{
    struct shm_transport *shm = container_of(poller, struct shm_transport, poller);
    if (process_queues(shm)) {
        shm->idle_iterations = shm->idle_ticks = 0;
        return true;
    }
    if (!loop_is_spinning(shm->transport.setup.loop) &&
        ++shm->idle_iterations >= POLL_IDLE_ITERATIONS_MAX)
        stop_polling(shm);
    return false;
}

static void shm_tick(struct transport *transport)
{
    struct shm_transport *shm = shm_from_transport(transport);
    if (!list_is_empty(&shm->poller.node) && ++shm->idle_ticks >= POLL_IDLE_TICKS_MAX)
        stop_polling(shm);
}

/* Frees the pages that hold only outgoing descriptors, once the peer has consumed them all. */
static void shm_trim(struct transport *transport)
{
    struct shm_transport *shm = shm_from_transport(transport);
    if (transport->failed)
        return;
    stop_polling(shm);
    if (shm->trimmed == shm->produced || shm->out->consumed != shm->produced)
        return;
    shm->trimmed = shm->produced;
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    uint8_t *shared = (uint8_t *)shm->shared;
    size_t start = (size_t)((uint8_t *)shm->out_descriptors - shared);
    size_t end = start + QUEUE_DEPTH * sizeof(struct shm_descriptor);
    size_t first_page = (start + page - 1) / page;
    size_t end_page = end / page;
    if (first_page < end_page)
        madvise(shared + first_page * page, (end_page - first_page) * page, MADV_REMOVE);
}

static void shm_on_replay_discarded(struct transport *transport)
{
    struct shm_transport *shm = shm_from_transport(transport);
    shm->log_generation++;
    if (!shm_bootstrap_send_fds(shm->socket, &shm->bootstrap.token, &transport->setup.replay.fd, 1))
        fail_transport(shm, TRANSPORT_LOST, "cannot pass shared memory to the peer");
}

/* The event is edge-triggered, so the eventfd's counter is never read. */
static void on_wakeup(evutil_socket_t, short, void *user)
{
    struct shm_transport *shm = user;
    atomic_store_explicit(&shm->in->consumer_sleeps, 0, memory_order_relaxed);
    start_polling(shm);
}

static void set_queue_pointers(struct shm_transport *shm, struct shm_layout *shared)
{
    size_t out_index = shm->transport.setup.is_initiator ? 0 : 1;
    shm->shared = shared;
    shm->out = &shared->queues[out_index];
    shm->in = &shared->queues[1 - out_index];
    shm->out_descriptors = shared->descriptors[out_index];
    shm->in_descriptors = shared->descriptors[1 - out_index];
}

static bool start_receiving(struct shm_transport *shm, int replay_fd)
{
    struct loop *loop = shm->transport.setup.loop;
    shm->peer_replay =
        memfd_map_sealed(replay_fd, PROT_READ, &shm->peer_replay_size, PEER_FILE_MAX);
    shm->wakeup_event =
        event_new(loop->base, shm->wakeup_fd, EV_READ | EV_ET | EV_PERSIST, on_wakeup, shm);
    if (shm->peer_replay == nullptr || shm->wakeup_event == nullptr ||
        event_add(shm->wakeup_event, nullptr) != 0)
        return false;
    start_polling(shm);
    return true;
}

static void on_socket_readable(evutil_socket_t fd, short, void *user)
{
    struct shm_transport *shm = user;
    AUTO_CLOSE int replay_fd = -1;
    if (shm->peer_replay != nullptr) {
        if (map_next_log(shm))
            return;
        process_queues(shm); /* delivers what the peer sent before it closed */
        fail_transport(shm, TRANSPORT_LOST, "the peer closed the shared memory");
    } else if (!shm_bootstrap_receive_fds(fd, &shm->bootstrap.token, &replay_fd, 1) ||
               !start_receiving(shm, replay_fd)) {
        fail_transport(shm, TRANSPORT_LOST, "cannot map the peer's shared memory");
    }
    if (shm->transport.failed)
        event_del(shm->socket_event);
}

static bool watch_socket(struct shm_transport *shm)
{
    shm->socket_event = event_new(shm->transport.setup.loop->base, shm->socket,
                                  EV_READ | EV_PERSIST, on_socket_readable, shm);
    return shm->socket_event != nullptr && event_add(shm->socket_event, nullptr) == 0;
}

/* Initiator. Takes ownership of `fds`. */
static bool import_responder_fds(struct shm_transport *shm, const int fds[FD_COUNT])
{
    AUTO_CLOSE int replay_fd = fds[FD_REPLAY_LOG];
    AUTO_CLOSE int queues_fd = fds[FD_QUEUES];
    shm->wakeup_fd = fds[FD_INITIATOR_WAKEUP];
    shm->peer_wakeup_fd = fds[FD_RESPONDER_WAKEUP];
    size_t size = sizeof *shm->shared;
    void *shared = memfd_map_sealed(queues_fd, PROT_READ | PROT_WRITE, &size, PEER_FILE_MAX);
    if (shared == nullptr)
        return false;
    set_queue_pointers(shm, shared);
    return start_receiving(shm, replay_fd) && watch_socket(shm) &&
           shm_bootstrap_send_fds(shm->socket, &shm->bootstrap.token,
                                  &shm->transport.setup.replay.fd, 1);
}

static bool shm_connect(struct transport *transport, struct cursor, struct error *err)
{
    struct shm_transport *shm = shm_from_transport(transport);
    int fds[FD_COUNT];
    shm->socket = shm_bootstrap_accept(&shm->bootstrap, fds, FD_COUNT, err);
    shm_bootstrap_close(&shm->bootstrap);
    if (shm->socket < 0)
        return false;
    if (!import_responder_fds(shm, fds))
        return error_set(err, 0, "cannot map the peer's shared memory");
    transport->setup.events->on_ready(transport->setup.user, transport);
    return true;
}

static void shm_destroy(struct transport *transport)
{
    struct shm_transport *shm = shm_from_transport(transport);
    list_remove(&shm->poller.node);
    shm_bootstrap_close(&shm->bootstrap);
    if (shm->socket_event != nullptr)
        event_free(shm->socket_event);
    if (shm->wakeup_event != nullptr)
        event_free(shm->wakeup_event);
    struct shm_driver *driver = shm->driver;
    if (--driver->transport_count == 0) {
        if (driver->disarm_event != nullptr)
            event_free(driver->disarm_event);
        syscall_timer_free(driver->write_timer);
        *driver = (struct shm_driver){.driver = driver->driver, .directory = driver->directory};
    }
    const int fds[] = {shm->socket, shm->wakeup_fd, shm->peer_wakeup_fd};
    for (size_t i = 0; i < COUNT_OF(fds); i++)
        if (fds[i] >= 0)
            close(fds[i]);
    if (shm->shared != nullptr)
        munmap(shm->shared, sizeof *shm->shared);
    if (shm->peer_replay != nullptr)
        munmap(shm->peer_replay, shm->peer_replay_size);
    free(shm);
}

static struct shm_transport *shm_new(struct transport_driver *driver,
                                     const struct transport_setup *setup, struct error *err)
{
    static const struct transport_ops ops = {
        .connect = shm_connect,
        .send = shm_send,
        .flush = shm_flush,
        .fit_replay_capacity = transport_fit_unpinned_replay,
        .tick = shm_tick,
        .trim = shm_trim,
        .on_replay_discarded = shm_on_replay_discarded,
        .destroy = shm_destroy,
    };
    struct shm_transport *shm = setup->replay.fd >= 0 ? calloc(1, sizeof *shm) : nullptr;
    if (shm == nullptr) {
        error_set(err, ENOMEM, "cannot set up shared memory");
        return nullptr;
    }
    transport_init(&shm->transport, &ops, TRANSPORT_SHM, setup);
    shm->socket = shm->wakeup_fd = shm->peer_wakeup_fd = -1;
    shm->bootstrap.listeners[0] = shm->bootstrap.listeners[1] = -1;
    shm->poller = (struct loop_poller){.poll = shm_poll, .arm = shm_arm};
    list_init(&shm->poller.node);
    shm->driver = container_of(driver, struct shm_driver, driver);
    if (shm->driver->transport_count++ == 0) {
        shm->driver->write_timer = syscall_timer_new();
        shm->driver->disarm_event = evtimer_new(setup->loop->base, on_disarm_timeout, shm->driver);
    }
    if (shm->driver->write_timer != nullptr && shm->driver->disarm_event != nullptr)
        return shm;
    error_set(err, errno, "cannot set up shared memory");
    shm_destroy(&shm->transport);
    return nullptr;
}

static struct transport *shm_offer(struct transport_driver *driver,
                                   const struct transport_setup *setup, struct writer *offer,
                                   struct error *err)
{
    struct shm_transport *shm = shm_new(driver, setup, err);
    if (shm == nullptr)
        return nullptr;
    if (!shm_bootstrap_listen(&shm->bootstrap, shm->driver->directory, err)) {
        shm_destroy(&shm->transport);
        return nullptr;
    }
    writer_put_field(offer, FIELD_TOKEN, &shm->bootstrap.token, sizeof shm->bootstrap.token);
    return &shm->transport;
}

static bool parse_token(struct cursor offer, struct shm_bootstrap_token *out, struct error *err)
{
    uint8_t tag = 0;
    struct cursor value;
    while (cursor_read_field(&offer, &tag, &value)) {
        if (tag == FIELD_TOKEN && value.remaining == sizeof *out) {
            cursor_copy_bytes(&value, out, sizeof *out);
            return true;
        }
    }
    return error_set(err, 0, "the peer's shm OFFER has no valid token");
}

static bool connect_to_initiator(struct shm_transport *shm, struct error *err)
{
    void *shared = nullptr;
    AUTO_CLOSE int queues_fd =
        memfd_create_sealed("sidelane-queues", sizeof *shm->shared, 0, &shared);
    if (queues_fd < 0)
        return error_set(err, errno, "cannot set up shared memory");
    set_queue_pointers(shm, shared);
    shm->wakeup_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    shm->peer_wakeup_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (shm->wakeup_fd < 0 || shm->peer_wakeup_fd < 0)
        return error_set(err, errno, "cannot set up shared memory");

    const int fds[FD_COUNT] = {[FD_REPLAY_LOG] = shm->transport.setup.replay.fd,
                               [FD_QUEUES] = queues_fd,
                               [FD_INITIATOR_WAKEUP] = shm->peer_wakeup_fd,
                               [FD_RESPONDER_WAKEUP] = shm->wakeup_fd};
    shm->socket =
        shm_bootstrap_connect(&shm->bootstrap.token, shm->driver->directory, fds, FD_COUNT, err);
    if (shm->socket < 0)
        return false;
    if (!watch_socket(shm))
        return error_set(err, ENOMEM, "cannot set up shared memory");
    return true;
}

static struct transport *shm_answer(struct transport_driver *driver,
                                    const struct transport_setup *setup, struct cursor offer,
                                    struct writer *, struct error *err)
{
    struct shm_transport *shm = shm_new(driver, setup, err);
    if (shm == nullptr)
        return nullptr;
    if (parse_token(offer, &shm->bootstrap.token, err) && connect_to_initiator(shm, err))
        return &shm->transport;
    shm_destroy(&shm->transport);
    return nullptr;
}

static void driver_destroy(struct transport_driver *driver)
{
    struct shm_driver *self = container_of(driver, struct shm_driver, driver);
    free(self->directory);
    free(self);
}

struct transport_driver *shm_driver_new(const char *directory)
{
    struct shm_driver *self = calloc(1, sizeof *self);
    if (self == nullptr)
        return nullptr;
    self->driver = (struct transport_driver){
        .offer = shm_offer, .answer = shm_answer, .destroy = driver_destroy};
    self->directory = directory != nullptr ? strdup(directory) : nullptr;
    if (directory == nullptr || self->directory != nullptr)
        return &self->driver;
    free(self);
    return nullptr;
}
