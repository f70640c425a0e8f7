#include "ring/ring_conn.h"

#include "base/clock.h"
#include "base/random.h"
#include "net/address.h"
#include "net/socket.h"
#include "ring/ring_session.h"
#include "stream/socket_conn.h"

#include <event2/event.h>
#include <stdlib.h>

/* Each ring pair is one mapping, and vm.max_map_count is often 65,530. */
constexpr int PAIRS_MAX = 16384;

constexpr int SIZE_GROWTH_FACTOR = 4;

/* The first rings hold at least this fraction of the socket's traffic in its busier direction. */
constexpr int INITIAL_SIZE_DIVISOR = 8;

/* Once rings use this fraction of max_buffered, connections start with RING_SIZE_COMPACT. */
constexpr int COMPACT_THRESHOLD_DIVISOR = 8;

/* A program with many busy connections needs longer to serve each one, so the stall timeout grows
 * by one tick for this many of a worker's connections that have requested rings. */
constexpr int CONNS_PER_STALL_TICK = 64;

/* The `reason` of a connection that is using rings. */
constexpr enum ring_reason ON_RINGS = RING_REASON_COUNT;

struct ring_conn_set {
    struct loop *loop;
    struct ring_budgets *budgets;
    struct ring_notifier_set notifiers;
    bool enabled;
    size_t requester_count; /* connections whose `size` is set */
    struct list with_session;
    struct event *tick_timer; /* runs while `with_session` is not empty */
    /* TCP connections, by the address of the side that called connect(). */
    struct hash_table by_initiator;
    uint64_t hash_seed; /* random, since clients choose their addresses */
    struct log_limit log_limit;
};

/* An operation on the socket that waits until the residual bytes have been written to it. */
enum ring_conn_deferred_op : uint8_t {
    DEFERRED_NONE,
    DEFERRED_SHUTDOWN,
    DEFERRED_FINAL_SHUTDOWN,
    DEFERRED_CLOSE /* the connection has no owner any more */
};

struct ring_conn {
    struct local_conn base;
    struct ring_session *session;
    struct local_conn *socket;
    struct ring_conn_set *set;
    struct account *account;
    struct hash_node initiator_node; /* inserted unless `port` is 0 */
    struct list session_node;
    int fd;
    uint32_t size;           /* of its current or next rings; 0 before the first attach */
    uint16_t port;           /* of the initiator; 0 for a Unix socket */
    enum ring_reason reason; /* why it uses its socket, or ON_RINGS */
    enum ring_cause cause;
    enum ring_conn_deferred_op deferred_op;
    bool rings_disabled, is_outbound;
};

static struct ring_conn *get_self(struct local_conn *conn)
{
    return container_of(conn, struct ring_conn, base);
}

void ring_budgets_init(struct ring_budgets *budgets, struct budget *buffered)
{
    /* Rings get only a part, so that they never prevent stream windows from growing. */
    *budgets = (struct ring_budgets){.buffered = buffered,
                                     .bytes.limit = buffered->limit / 4 * 3,
                                     .large_bytes.limit = buffered->limit / 2,
                                     .pairs.limit = PAIRS_MAX};
}

static size_t get_large_bytes(size_t size)
{
    return size > RING_SIZE_COMPACT ? ring_get_memory_size(size) : 0;
}

static bool acquire_budgets(struct ring_budgets *budgets, size_t size)
{
    struct budget *required[] = {&budgets->pairs, &budgets->large_bytes, &budgets->bytes,
                                 budgets->buffered};
    size_t amounts[] = {1, get_large_bytes(size), ring_get_memory_size(size),
                        ring_get_memory_size(size)};
    size_t headrooms[] = {0, 0, 0, mux_window_get_http2_share(budgets->buffered)};
    size_t acquired = 0;
    while (acquired < COUNT_OF(required) &&
           budget_acquire_with_headroom(required[acquired], amounts[acquired], headrooms[acquired]))
        acquired++;
    if (acquired == COUNT_OF(required))
        return true;
    while (acquired-- > 0)
        budget_release(required[acquired], amounts[acquired]);
    return false;
}

/* A ring of RING_SIZE_MAX holds all that a link has in flight, which avoids queueing. It is only an
 * optimization, so it must leave half of the budget for smaller rings. */
static bool has_budget_for_max_size(const struct ring_budgets *budgets)
{
    size_t free_bytes =
        min(budget_get_available(&budgets->bytes), budget_get_available(budgets->buffered));
    return min(free_bytes, budget_get_available(&budgets->large_bytes)) >=
           budgets->large_bytes.limit / 2 + ring_get_memory_size(RING_SIZE_MAX);
}

static void release_budgets(struct ring_budgets *budgets, size_t size)
{
    budget_release(&budgets->pairs, 1);
    budget_release(&budgets->large_bytes, get_large_bytes(size));
    budget_release(&budgets->bytes, ring_get_memory_size(size));
    budget_release(budgets->buffered, ring_get_memory_size(size));
}

static uint32_t get_next_size(uint32_t size)
{
    return (uint32_t)max(RING_SIZE_MIN, min((size_t)SIZE_GROWTH_FACTOR * size, RING_SIZE_MAX));
}

static void on_rings_closed(void *user, enum ring_reason reason, enum ring_cause cause)
{
    struct ring_conn *self = user;
    struct account_stats *stats = &self->account->stats;
    stats->ring_streams--;
    stats->ring_exits[reason]++;
    stats->socket_streams[reason]++;
    self->reason = reason;
    self->cause = cause;
    if (reason != RING_UNINTERCEPTED_WRITE && reason != RING_CORRUPT)
        return;
    self->rings_disabled = true;
    log_limited(&self->set->log_limit, "%s %s: %s", self->account->kind, self->account->name,
                reason == RING_CORRUPT
                    ? "an application has corrupted its rings, so its connection is reset"
                    : "an application writes to its socket with a call that the library does not "
                      "intercept, which may reset the connection; run it without the library");
}

static void free_session(struct ring_conn *self)
{
    ring_session_free(self->session);
    self->session = nullptr;
    list_remove(&self->session_node);
    release_budgets(self->set->budgets, self->size);
    if (self->reason == RING_TOO_SMALL)
        self->size = get_next_size(self->size);
    else if (self->reason == RING_IDLE)
        self->size = RING_SIZE_COMPACT;
}

static void destroy_conn(struct ring_conn *self, bool graceful)
{
    if (self->session != nullptr)
        free_session(self);
    if (self->deferred_op == DEFERRED_CLOSE)
        self->account->context->active_count--;
    self->socket->ops->close(self->socket, graceful);
    self->set->requester_count -= self->size != 0;
    if (self->port != 0)
        hash_table_remove(&self->set->by_initiator, &self->initiator_node);
    self->account->stats.socket_streams[self->reason]--;
    account_unref(self->account);
    free(self);
}

/* Does nothing while residual bytes remain. May free `self`. */
static void run_deferred_op(struct ring_conn *self)
{
    if (self->session != nullptr && ring_session_get_residual_bytes(self->session) > 0)
        return;
    bool failed = self->session != nullptr && ring_session_has_failed(self->session);
    if (self->deferred_op == DEFERRED_CLOSE) {
        destroy_conn(self, !failed);
        return;
    }
    if (self->deferred_op != DEFERRED_NONE && !failed)
        local_conn_shutdown_write(self->socket, self->deferred_op == DEFERRED_FINAL_SHUTDOWN);
    self->deferred_op = DEFERRED_NONE;
    if (self->session != nullptr && ring_session_is_drained(self->session))
        free_session(self);
}

static void on_session_ready(void *user, unsigned readiness)
{
    struct ring_conn *self = user;
    bool has_owner = self->deferred_op != DEFERRED_CLOSE;
    if (self->reason != ON_RINGS)
        run_deferred_op(self);
    if (has_owner)
        self->base.on_ready(self->base.user, readiness);
}

static void on_socket_ready(void *user, unsigned readiness)
{
    struct ring_conn *self = user;
    if (self->session != nullptr)
        ring_session_on_socket_ready(self->session, readiness);
    else
        self->base.on_ready(self->base.user, readiness);
}

static bool ring_conn_start(struct local_conn *conn)
{
    return local_conn_start(get_self(conn)->socket, on_socket_ready, get_self(conn));
}

static struct io_result ring_conn_read(struct local_conn *conn, uint8_t *buffer, size_t len)
{
    struct ring_conn *self = get_self(conn);
    if (self->session == nullptr)
        return local_conn_read(self->socket, buffer, len);
    struct io_result io = ring_session_read(self->session, buffer, len);
    if (self->reason != ON_RINGS)
        run_deferred_op(self);
    return io;
}

static struct iovec ring_conn_peek(struct local_conn *conn)
{
    struct ring_conn *self = get_self(conn);
    return self->session != nullptr ? ring_session_peek(self->session) : (struct iovec){};
}

static enum io_status ring_conn_consume(struct local_conn *conn, size_t len)
{
    return ring_session_consume(get_self(conn)->session, len);
}

static struct io_result ring_conn_write(struct local_conn *conn, const struct iovec *iov,
                                        size_t count)
{
    struct ring_conn *self = get_self(conn);
    return self->session != nullptr ? ring_session_write(self->session, iov, count)
                                    : local_conn_write(self->socket, iov, count);
}

static size_t ring_conn_get_unread_bytes(struct local_conn *conn)
{
    struct ring_conn *self = get_self(conn);
    return self->session != nullptr ? ring_session_get_unread_bytes(self->session)
                                    : local_conn_get_unread_bytes(self->socket);
}

static void disable_and_close_rings(struct ring_conn *self)
{
    self->rings_disabled = true;
    if (self->session != nullptr)
        ring_session_close(self->session, RING_CLOSING);
}

/* Called only before a reset, which would discard ring data, so this moves it to the socket. */
static size_t ring_conn_get_undelivered_bytes(struct local_conn *conn)
{
    struct ring_conn *self = get_self(conn);
    disable_and_close_rings(self);
    return local_conn_get_undelivered_bytes(self->socket) +
           (self->session != nullptr ? ring_session_get_residual_bytes(self->session) : 0);
}

static int ring_conn_pop_error(struct local_conn *conn)
{
    struct ring_conn *self = get_self(conn);
    return self->session != nullptr ? ring_session_pop_error(self->session)
                                    : local_conn_pop_error(self->socket);
}

static bool ring_conn_is_peer_closed(struct local_conn *conn)
{
    return local_conn_is_peer_closed(get_self(conn)->socket);
}

static void ring_conn_shutdown_write(struct local_conn *conn, bool is_final)
{
    struct ring_conn *self = get_self(conn);
    disable_and_close_rings(self);
    self->deferred_op = is_final ? DEFERRED_FINAL_SHUTDOWN : DEFERRED_SHUTDOWN;
    run_deferred_op(self);
}

static void ring_conn_close(struct local_conn *conn, bool graceful)
{
    struct ring_conn *self = get_self(conn);
    if (!graceful && self->deferred_op != DEFERRED_FINAL_SHUTDOWN) {
        destroy_conn(self, false);
        return;
    }
    disable_and_close_rings(self);
    self->deferred_op = DEFERRED_CLOSE;
    self->account->context->active_count++;
    run_deferred_op(self);
}

static struct local_conn_info ring_conn_get_info(const struct local_conn *conn)
{
    const struct ring_conn *self = container_of(conn, struct ring_conn, base);
    bool uses_rings = self->reason == ON_RINGS;
    return (struct local_conn_info){
        .uses_rings = uses_rings,
        .socket_reason =
            uses_rings ? nullptr : ring_reason_get_description(self->reason, self->cause),
        .has_requested_rings =
            self->reason != RING_NOT_REQUESTED && self->reason != RING_UNIX_SOCKET,
        .source_port = self->is_outbound ? self->port : 0};
}

struct local_conn *ring_conn_new(struct ring_conn_set *set, struct account *account, int fd,
                                 const struct address *client)
{
    static const struct local_conn_ops ops = {
        .start = ring_conn_start,
        .read = ring_conn_read,
        .peek = ring_conn_peek,
        .consume = ring_conn_consume,
        .write = ring_conn_write,
        .get_unread_bytes = ring_conn_get_unread_bytes,
        .get_undelivered_bytes = ring_conn_get_undelivered_bytes,
        .pop_error = ring_conn_pop_error,
        .is_peer_closed = ring_conn_is_peer_closed,
        .shutdown_write = ring_conn_shutdown_write,
        .close = ring_conn_close,
        .get_info = ring_conn_get_info,
    };
    struct local_conn *socket =
        socket_conn_new(account->context->loop, fd, account->context->liveness);
    if (socket != nullptr && client == nullptr)
        socket_conn_defer_nodelay(socket);
    if (socket == nullptr || set == nullptr)
        return socket;
    struct ring_conn *self = malloc(sizeof *self);
    if (self == nullptr) {
        local_conn_abort(socket);
        return nullptr;
    }
    struct address initiator = client != nullptr ? *client : socket_get_local_address(fd);
    *self = (struct ring_conn){
        .base.ops = &ops,
        .socket = socket,
        .set = set,
        .account = account_ref(account),
        .fd = fd,
        .is_outbound = client == nullptr,
        .port = address_get_port(&initiator),
        .reason = address_get_port(&initiator) != 0 ? RING_NOT_REQUESTED : RING_UNIX_SOCKET,
    };
    account->stats.socket_streams[self->reason]++;
    list_init(&self->session_node);
    if (self->port != 0)
        hash_table_insert(&set->by_initiator, &self->initiator_node,
                          address_hash(set->hash_seed, &initiator));
    return &self->base;
}

static void start_tick_timer(struct ring_conn_set *set)
{
    struct timeval interval = timeval_from_ms(RING_TICK_MS);
    if (!list_is_empty(&set->with_session) && !evtimer_pending(set->tick_timer, nullptr))
        evtimer_add(set->tick_timer, &interval);
}

static void on_tick(evutil_socket_t, short, void *user)
{
    struct ring_conn_set *set = user;
    size_t stall_timeout_ticks = 1 + set->requester_count / CONNS_PER_STALL_TICK;
    list_for_each (node, &set->with_session)
        ring_session_on_tick(container_of(node, struct ring_conn, session_node)->session,
                             (unsigned)stall_timeout_ticks);
    start_tick_timer(set);
}

static struct ring_conn *find_by_initiator(struct ring_conn_set *set,
                                           const struct ring_socket_info *info,
                                           const struct address *initiator)
{
    hash_for_each (node, &set->by_initiator, address_hash(set->hash_seed, initiator)) {
        struct ring_conn *self = container_of(node, struct ring_conn, initiator_node);
        if (ring_socket_info_matches_fd(info, self->fd))
            return self;
    }
    return nullptr;
}

static struct ring_conn *find_conn(struct ring_conn_set *set, const struct ring_socket_info *info)
{
    struct ring_conn *client_conn = find_by_initiator(set, info, &info->local);
    return client_conn != nullptr ? client_conn : find_by_initiator(set, info, &info->remote);
}

static uint32_t get_initial_size(const struct ring_socket_info *info)
{
    uint32_t size = RING_SIZE_COMPACT;
    while (size < RING_SIZE_MAX &&
           size < max(info->written_bytes, info->read_bytes) / INITIAL_SIZE_DIVISOR)
        size = get_next_size(size);
    return size;
}

/* `required` is the smallest size that the connection's traffic permits. */
static uint32_t choose_size(const struct ring_budgets *budgets, uint32_t required,
                            bool accepts_compact)
{
    if (required >= RING_SIZE_BLOCKING)
        return has_budget_for_max_size(budgets) ? RING_SIZE_MAX : RING_SIZE_BLOCKING;
    bool is_memory_scarce =
        budget_get_used(&budgets->bytes) >= budgets->buffered->limit / COMPACT_THRESHOLD_DIVISOR;
    return accepts_compact && is_memory_scarce ? required : (uint32_t)max(required, RING_SIZE_MIN);
}

static void set_socket_reason(struct ring_conn *self, enum ring_reason reason)
{
    self->account->stats.socket_streams[self->reason]--;
    self->account->stats.socket_streams[reason]++;
    self->reason = reason;
}

/* Returns ON_RINGS, or the reason for the failure. */
static enum ring_reason start_session(struct ring_conn_set *set, struct ring_conn *self,
                                      struct ring_attachment *attachment,
                                      uint64_t socket_prefix_bytes)
{
    static const struct ring_session_events events = {.on_closed = on_rings_closed,
                                                      .on_ready = on_session_ready};
    int *reply_fds = attachment->reply_fds;
    if (attachment->notifier == nullptr && attachment->may_create_notifier)
        attachment->notifier = ring_notifier_new(&set->notifiers, &reply_fds[RING_FD_NOTIFIER],
                                                 &reply_fds[RING_FD_WAKEUP]);
    if (attachment->notifier == nullptr)
        return RING_LIMIT;
    struct ring_session_params params = {.events = &events,
                                         .user = self,
                                         .loop = set->loop,
                                         .socket = self->socket,
                                         .socket_fd = self->fd,
                                         .socket_prefix_bytes = socket_prefix_bytes,
                                         .byte_counter = &self->account->stats.ring_bytes,
                                         .notifier = attachment->notifier,
                                         .ring_index = attachment->ring_index,
                                         .size = self->size};
    self->session = ring_session_new(&params, &reply_fds[RING_FD_RINGS]);
    return self->session != nullptr ? ON_RINGS : RING_LIMIT;
}

static enum ring_status attach_rings(struct ring_conn_set *set, struct ring_conn *self,
                                     struct ring_attachment *attachment)
{
    const struct ring_socket_info *info = attachment->socket_info;
    if (self->session != nullptr) { /* the library has closed rings that are still open here */
        ring_session_close(self->session, RING_APPLICATION);
        return RING_RETRY_NOW;
    }
    uint64_t written = 0;
    uint64_t read = socket_conn_get_bytes_read(self->socket);
    if (self->rings_disabled)
        return RING_DENIED;
    if (!info->established || !ring_socket_get_written_bytes(self->fd, &written) ||
        written < info->read_bytes || info->written_bytes < read)
        return RING_RETRY_LATER;

    self->set->requester_count += self->size == 0;
    self->size = choose_size(set->budgets, self->size != 0 ? self->size : get_initial_size(info),
                             attachment->accepts_compact);
    enum ring_reason reason = set->enabled ? RING_NO_MEMORY : RING_OFF;
    if (set->enabled && acquire_budgets(set->budgets, self->size)) {
        reason = start_session(set, self, attachment, info->written_bytes - read);
        if (self->session == nullptr)
            release_budgets(set->budgets, self->size);
    }
    if (reason != ON_RINGS) {
        set_socket_reason(self, reason);
        return RING_RETRY_LATER;
    }
    self->account->stats.socket_streams[self->reason]--;
    self->reason = ON_RINGS;
    self->account->stats.ring_streams++;
    list_append(&set->with_session, &self->session_node);
    start_tick_timer(set);
    attachment->reply->size = self->size;
    attachment->reply->socket_prefix_bytes = written - info->read_bytes;
    attachment->reply->written_bytes = info->written_bytes;
    return RING_GRANTED;
}

bool ring_conn_set_attach(struct ring_conn_set *set, struct ring_attachment *attachment)
{
    struct ring_conn *self = find_conn(set, attachment->socket_info);
    if (self != nullptr)
        attachment->reply->status = attach_rings(set, self, attachment);
    return self != nullptr;
}

bool ring_conn_set_detach(struct ring_conn_set *set, const struct ring_socket_info *info,
                          bool disable_rings)
{
    struct ring_conn *self = find_conn(set, info);
    if (self == nullptr)
        return false;
    self->rings_disabled |= disable_rings;
    if (self->session != nullptr)
        ring_session_close(self->session, RING_APPLICATION);
    return true;
}

bool ring_conn_set_record_cause(struct ring_conn_set *set, const struct ring_socket_info *info,
                                enum ring_cause cause)
{
    struct ring_conn *self = find_conn(set, info);
    if (self != nullptr && self->session == nullptr && self->reason != RING_CLOSING) {
        set_socket_reason(self, RING_APPLICATION);
        self->cause = cause;
    }
    return self != nullptr;
}

void ring_conn_set_enable(struct ring_conn_set *set, bool enabled)
{
    set->enabled = enabled;
    list_for_each (node, &set->with_session)
        if (!enabled)
            ring_session_close(container_of(node, struct ring_conn, session_node)->session,
                               RING_OFF);
}

struct ring_conn_set *ring_conn_set_new(struct loop *loop, struct ring_budgets *budgets)
{
    struct ring_conn_set *set = calloc(1, sizeof *set);
    if (set == nullptr)
        return nullptr;
    set->tick_timer = evtimer_new(loop->base, on_tick, set);
    if (set->tick_timer == nullptr) {
        free(set);
        return nullptr;
    }
    set->loop = loop;
    set->budgets = budgets;
    list_init(&set->with_session);
    random_fill_bytes(&set->hash_seed, sizeof set->hash_seed);
    ring_notifier_set_init(&set->notifiers, loop);
    return set;
}

void ring_conn_set_free(struct ring_conn_set *set)
{
    if (set == nullptr)
        return;
    list_for_each_safe (node, &set->with_session)
        destroy_conn(container_of(node, struct ring_conn, session_node), false);
    ring_notifier_set_deinit(&set->notifiers);
    event_free(set->tick_timer);
    free(set);
}
