#include "ring/ring_capture.h"

#include "base/cleanup.h"
#include "base/clock.h"
#include "base/hash.h"
#include "base/list.h"
#include "base/log.h"
#include "net/socket.h"
#include "ring/ring_rendezvous.h"
#include "ring/ring_socket_info.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdlib.h>

/* The kernel retries a connect() to a listener with a full backlog for this long. */
constexpr int PENDING_TIMEOUT_MS = 130000;
constexpr int PENDING_MAX = 65536;

/* A connection that has not been accepted yet. */
struct pending_capture {
    struct hash_node source_node;
    struct list age_node;
    struct ip_port source, destination;
    uint64_t created_ms;
};

struct ring_captures {
    pthread_mutex_t mutex;
    struct ring_capture_rule *rules;
    size_t rule_count;
    struct list by_age;
    struct hash_table by_source;
    struct ring_rendezvous rendezvous[RING_RENDEZVOUS_COUNT];
    struct hash_table held_by_source;
    struct log_limit log_limit;
};

static void free_pending(struct ring_captures *captures, struct pending_capture *pending)
{
    hash_table_remove(&captures->by_source, &pending->source_node);
    list_remove(&pending->age_node);
    free(pending);
}

static void expire_pending(struct ring_captures *captures, uint64_t now_ms)
{
    list_for_each_safe (node, &captures->by_age) {
        struct pending_capture *oldest = container_of(node, struct pending_capture, age_node);
        if (now_ms - oldest->created_ms < PENDING_TIMEOUT_MS &&
            captures->by_source.count < PENDING_MAX)
            return;
        free_pending(captures, oldest);
    }
}

static uint64_t hash_source(const struct ip_port *source)
{
    return hash_bytes(hash_number(HASH_SEED, source->port), source->ip, source->ip_len);
}

static struct pending_capture *find_pending(struct ring_captures *captures,
                                            const struct ip_port *source)
{
    hash_for_each (node, &captures->by_source, hash_source(source)) {
        struct pending_capture *pending = container_of(node, struct pending_capture, source_node);
        if (ip_port_equal(&pending->source, source))
            return pending;
    }
    return nullptr;
}

static const struct ring_capture_rule *find_rule(const struct ring_captures *captures,
                                                 const struct address *destination)
{
    const struct ring_capture_rule *best = nullptr;
    for (size_t i = 0; i < captures->rule_count; i++) {
        const struct ring_capture_rule *rule = &captures->rules[i];
        if (address_range_contains(&rule->range, destination) &&
            (best == nullptr || rule->range.prefix_bits > best->range.prefix_bits))
            best = rule;
    }
    return best;
}

/* Returns the length of the shortest prefix of `destination` that overlaps no rule. */
static unsigned get_free_prefix_bits(const struct ring_captures *captures,
                                     const struct address *destination)
{
    struct ip_port key = address_to_ip_port(destination);
    unsigned prefix_bits = 0;
    for (size_t i = 0; i < captures->rule_count; i++) {
        struct ip_port base = address_to_ip_port(&captures->rules[i].range.base);
        if (base.port == key.port && base.ip_len == key.ip_len)
            prefix_bits = max(prefix_bits, ring_count_common_bits(base.ip, key.ip, key.ip_len) + 1);
    }
    return prefix_bits;
}

static int get_socket_option(int fd, int name)
{
    int value = 0;
    socklen_t len = sizeof value;
    (void)getsockopt(fd, SOL_SOCKET, name, &value, &len);
    return value;
}

/* An IPv6 socket uses an IPv4 address in its mapped form. */
static struct address convert_for_socket(int fd, const struct address *address)
{
    if (address->any.sa_family != AF_INET || get_socket_option(fd, SO_DOMAIN) != AF_INET6)
        return *address;
    uint8_t ip[16] = {[10] = 0xff, [11] = 0xff};
    memcpy(ip + 12, &address->v4.sin_addr, 4);
    return address_from_ip(ip, sizeof ip, address_get_port(address));
}

/* Gives an unbound `fd` the source address of a direct connection, which programs advertise to
 * other hosts. It stays unbound if there is no route to `destination`. */
static void bind_direct_source(int fd, const struct address *destination)
{
    struct address local = socket_get_local_address(fd);
    if (!address_is_unspecified(&local) || address_get_port(&local) != 0)
        return;
    AUTO_CLOSE int probe_fd = socket(destination->any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (probe_fd < 0 || connect(probe_fd, &destination->any, address_get_len(destination)) != 0)
        return;
    local = socket_get_local_address(probe_fd);
    struct ip_port source = address_to_ip_port(&local);
    local = address_from_ip(source.ip, source.ip_len, 0);
    local = convert_for_socket(fd, &local);
    if (setsockopt(fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, &(int){1}, sizeof(int)) != 0 ||
        bind(fd, &local.any, address_get_len(&local)) != 0)
        log_debug("cannot bind a captured socket to %s: errno %d", address_format(&local).text,
                  errno);
}

/* Returns 0 or an errno value. */
static int connect_socket(int fd, const struct address *target)
{
    /* With this option and a cookie, connect() would send no SYN. */
    (void)setsockopt(fd, IPPROTO_TCP, TCP_FASTOPEN_CONNECT, &(int){0}, sizeof(int));
    struct address address = convert_for_socket(fd, target);
    if (connect(fd, &address.any, address_get_len(&address)) == 0)
        return 0;
    return errno == EINTR ? EINPROGRESS : errno; /* the socket may have become blocking again */
}

static void insert_pending(struct ring_captures *captures, struct pending_capture *pending)
{
    struct pending_capture *stale = find_pending(captures, &pending->source);
    if (stale != nullptr)
        free_pending(captures, stale);
    hash_table_insert(&captures->by_source, &pending->source_node, hash_source(&pending->source));
    list_append(&captures->by_age, &pending->age_node);
}

static int connect_and_record(struct ring_captures *captures, int fd,
                              const struct address *destination, const struct address *target)
{
    uint64_t now_ms = clock_now_ms();
    expire_pending(captures, now_ms);
    struct pending_capture *pending = malloc(sizeof *pending);
    int error = pending != nullptr ? connect_socket(fd, target) : ENOMEM;
    if (error != EINPROGRESS) {
        free(pending);
        return error;
    }
    struct address source = socket_get_local_address(fd);
    *pending = (struct pending_capture){.source = address_to_ip_port(&source),
                                        .destination = address_to_ip_port(destination),
                                        .created_ms = now_ms};
    insert_pending(captures, pending);
    return error;
}

static void insert_held(struct ring_captures *captures, struct ring_held_connect *held)
{
    uint64_t hash = address_hash(HASH_SEED, &held->source);
    hash_for_each (node, &captures->held_by_source, hash) {
        struct ring_held_connect *other = container_of(node, struct ring_held_connect, source_node);
        other->is_superseded |= address_equal(&other->source, &held->source);
    }
    hash_table_insert(&captures->held_by_source, &held->source_node, hash);
}

/* Returns nullptr when out of descriptors or memory. */
static struct ring_held_connect *create_held(struct ring_captures *captures,
                                             const struct address *rendezvous)
{
    AUTO_CLOSE int fd = ring_rendezvous_create_socket(rendezvous);
    struct ring_held_connect *held = fd >= 0 ? malloc(sizeof *held) : nullptr;
    if (held != nullptr)
        *held = (struct ring_held_connect){.captures = captures, .fd = move_fd(&fd)};
    return held;
}

/* Sets *held_out only after EINPROGRESS. Like the next function, it returns an errno value or 0. */
static int connect_to_route(struct ring_captures *captures, const struct ring_capture_rule *rule,
                            int fd, const struct address *destination, struct address *target,
                            struct ring_held_connect **held_out)
{
    if (!endpoint_get_connect_address(&rule->listen, destination->any.sa_family, target)) {
        log_limited(&captures->log_limit,
                    "%s is captured, but the listener %s does not support its address family",
                    address_format(destination).text, endpoint_format(&rule->listen).text);
        return ENETUNREACH;
    }
    bind_direct_source(fd, destination);
    const struct ring_rendezvous *rendezvous =
        &captures->rendezvous[destination->any.sa_family == AF_INET6];
    /* In a simultaneous open, Linux loses the first byte that an MPTCP socket receives. */
    bool can_hold = rule->holds_connect && held_out != nullptr && ring_socket_is_tcp(fd) &&
                    ring_rendezvous_can_hold(rendezvous, fd);
    struct ring_held_connect *held =
        can_hold ? create_held(captures, &rendezvous->address) : nullptr;
    if (held == nullptr) /* when descriptors run out, clients wait in the listener's backlog */
        return connect_and_record(captures, fd, destination, target);

    *target = rendezvous->address;
    int error = connect_socket(fd, target);
    if (error == EINPROGRESS) {
        *held_out = held;
    } else {
        close(held->fd);
        free(held);
    }
    return error;
}

/* Takes over a connect() that the library has started. After a hot restart, its rendezvous is that
 * of the previous process. */
static int adopt_early_connect(struct ring_captures *captures, int fd, struct address *target,
                               struct ring_held_connect **held_out)
{
    if (ring_rendezvous_adopt(fd, target))
        *held_out = create_held(captures, target);
    if (*held_out != nullptr)
        return EINPROGRESS;
    (void)shutdown(fd, SHUT_RDWR);
    return ECONNREFUSED;
}

/* The proxy's loopback addresses mean nothing to a socket of another network namespace. */
static bool can_capture_socket(int fd, int control_fd)
{
    int protocol = get_socket_option(fd, SO_PROTOCOL);
    return (protocol == IPPROTO_TCP || protocol == RING_IPPROTO_MPTCP) &&
           get_socket_option(fd, SO_TYPE) == SOCK_STREAM &&
           ring_socket_get_netns_cookie(fd) == ring_socket_get_netns_cookie(control_fd);
}

/* The source port is known only after connect(). The mutex is held across it, so a worker that
 * accepts the connection waits until it has been recorded. */
struct ring_reply ring_captures_connect(struct ring_captures *captures,
                                        const struct ring_request *request, int control_fd, int fd,
                                        struct ring_held_connect **held)
{
    const struct ring_address *dialled = &request->destination;
    struct address destination = address_from_ip(dialled->ip, dialled->ip_len, dialled->port);
    *held = nullptr;
    if (!can_capture_socket(fd, control_fd))
        return (struct ring_reply){.status = RING_NOT_FOUND};
    LOCK_GUARD(&captures->mutex);
    const struct ring_capture_rule *rule = find_rule(captures, &destination);
    if (rule == nullptr)
        return (struct ring_reply){.status = RING_NOT_FOUND,
                                   .prefix_bits =
                                       (uint16_t)get_free_prefix_bits(captures, &destination),
                                   .capture_mode = RING_CAPTURE_NONE};
    struct address target = {};
    bool may_hold = (request->flags & RING_ACCEPTS_HELD_CONNECT) != 0;
    int error = (request->flags & RING_IS_CONNECTING) != 0
                    ? adopt_early_connect(captures, fd, &target, held)
                    : connect_to_route(captures, rule, fd, &destination, &target,
                                       may_hold ? held : nullptr);
    if (*held != nullptr) {
        (*held)->listen = rule->listen;
        (*held)->source = socket_get_local_address(fd);
        (*held)->destination = destination;
        insert_held(captures, *held);
    }
    struct ip_port ip_port = address_to_ip_port(&target);
    struct ring_reply reply = {.status = RING_GRANTED,
                               .prefix_bits = (uint16_t)rule->range.prefix_bits,
                               .rendezvous_port = *held != nullptr ? ip_port.port : 0,
                               .capture_mode = rule->allows_direct ? RING_CAPTURE_OPTIONAL
                                                                   : RING_CAPTURE_REQUIRED,
                               .error = error,
                               .target = {.ip_len = ip_port.ip_len, .port = ip_port.port}};
    memcpy(reply.target.ip, ip_port.ip, sizeof ip_port.ip);
    return reply;
}

static void on_held_message(struct message *message)
{
    struct ring_held_connect *held = container_of(message, struct ring_held_connect, message);
    held->on_receive(held->user, held);
}

void ring_held_connect_post(struct ring_held_connect *held, struct loop_thread *thread,
                            ring_held_connect_fn *on_receive, void *user)
{
    held->on_receive = on_receive;
    held->user = user;
    message_init(&held->message, on_held_message);
    loop_thread_post(thread, &held->message);
}

/* The mutex keeps another socket from dialling with the same source until the handshake is over. */
static int finish_held(struct ring_held_connect *held, bool is_accepted, bool is_unreachable)
{
    LOCK_GUARD(&held->captures->mutex);
    hash_table_remove(&held->captures->held_by_source, &held->source_node);
    AUTO_CLOSE int fd = held->fd;
    bool is_connected = false;
    if (!held->is_superseded && is_accepted)
        is_connected = ring_rendezvous_accept(fd, &held->source);
    else if (!held->is_superseded)
        ring_rendezvous_refuse(move_fd(&fd), &held->source, is_unreachable);
    free(held);
    return is_connected ? move_fd(&fd) : -1;
}

int ring_held_connect_accept(struct ring_held_connect *held)
{
    return finish_held(held, true, false);
}

void ring_held_connect_refuse(struct ring_held_connect *held, bool is_unreachable)
{
    finish_held(held, false, is_unreachable);
}

uint16_t ring_captures_get_rendezvous_port(struct ring_captures *captures, size_t index)
{
    LOCK_GUARD(&captures->mutex);
    const struct ring_rendezvous *rendezvous = &captures->rendezvous[index];
    return rendezvous->listener_fd >= 0 ? address_get_port(&rendezvous->address) : 0;
}

bool ring_captures_pop_destination(struct ring_captures *captures, const struct address *source,
                                   struct address *destination)
{
    struct ip_port key = address_to_ip_port(source);
    LOCK_GUARD(&captures->mutex);
    expire_pending(captures, clock_now_ms());
    struct pending_capture *pending = find_pending(captures, &key);
    if (pending == nullptr)
        return false;
    const struct ip_port *original = &pending->destination;
    *destination = address_from_ip(original->ip, original->ip_len, original->port);
    free_pending(captures, pending);
    return true;
}

void ring_captures_export(struct ring_captures *captures, struct buffer *out)
{
    uint64_t now_ms = clock_now_ms();
    LOCK_GUARD(&captures->mutex);
    list_for_each (node, &captures->by_age) {
        const struct pending_capture *pending =
            container_of(node, struct pending_capture, age_node);
        if (pending->created_ms + PENDING_TIMEOUT_MS <= now_ms)
            continue;
        struct ring_capture capture = {.source = pending->source,
                                       .destination = pending->destination};
        buffer_append(out, &capture, sizeof capture);
    }
}

bool ring_captures_import(struct ring_captures *captures, const struct ring_capture *capture)
{
    struct pending_capture *pending = malloc(sizeof *pending);
    if (pending == nullptr)
        return false;
    *pending = (struct pending_capture){.source = capture->source,
                                        .destination = capture->destination,
                                        .created_ms = clock_now_ms()};
    LOCK_GUARD(&captures->mutex);
    insert_pending(captures, pending);
    return true;
}

static void open_rendezvous(struct ring_captures *captures, int family)
{
    struct ring_rendezvous *rendezvous = &captures->rendezvous[family == AF_INET6];
    if (rendezvous->listener_fd < 0)
        ring_rendezvous_open(rendezvous, family);
}

bool ring_captures_set_rules(struct ring_captures *captures, const struct ring_capture_rule *rules,
                             size_t count)
{
    struct ring_capture_rule *copy = calloc(count + 1, sizeof *copy);
    if (copy == nullptr)
        return false;
    bool holds_v4 = false;
    bool holds_v6 = false;
    for (size_t i = 0; i < count; i++) {
        copy[i] = rules[i];
        holds_v4 |= rules[i].holds_connect && rules[i].range.base.any.sa_family == AF_INET;
        holds_v6 |= rules[i].holds_connect && rules[i].range.base.any.sa_family == AF_INET6;
    }
    LOCK_GUARD(&captures->mutex);
    if (holds_v4)
        open_rendezvous(captures, AF_INET);
    if (holds_v6)
        open_rendezvous(captures, AF_INET6);
    free(captures->rules);
    captures->rules = copy;
    captures->rule_count = count;
    return true;
}

struct ring_captures *ring_captures_new(void)
{
    struct ring_captures *captures = calloc(1, sizeof *captures);
    if (captures == nullptr)
        return nullptr;
    pthread_mutex_init(&captures->mutex, nullptr);
    list_init(&captures->by_age);
    for (size_t i = 0; i < RING_RENDEZVOUS_COUNT; i++)
        captures->rendezvous[i].listener_fd = -1;
    return captures;
}

void ring_captures_free(struct ring_captures *captures)
{
    if (captures == nullptr)
        return;
    list_for_each_safe (node, &captures->by_age)
        free_pending(captures, container_of(node, struct pending_capture, age_node));
    for (size_t i = 0; i < RING_RENDEZVOUS_COUNT; i++)
        ring_rendezvous_close(&captures->rendezvous[i]);
    pthread_mutex_destroy(&captures->mutex);
    free(captures->rules);
    free(captures);
}
