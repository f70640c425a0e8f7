#include "socket/capture.h"

#include "base/deadline.h"
#include "base/lock.h"
#include "base/memory.h"
#include "base/process.h"
#include "base/real.h"
#include "base/spare_fd.h"
#include "ring/ring_control_client.h"
#include "ring/sockaddr.h"
#include "socket/capture_ranges.h"
#include "socket/destination_record.h"
#include "socket/early_connect.h"
#include "socket/socket_options.h"

#include <errno.h>
#include <linux/tcp.h>
#include <sys/param.h>

/* Lifetimes of the negative cache entries, for a port and for an address. */
constexpr int NO_PROXY_CACHE_MS = 100;
constexpr int NOT_CAPTURED_CACHE_MS = 1000;

/* A silent proxy delays connect() for as long as the kernel waits for a silent server. The request
 * is repeated, so that signal handlers can run in between. */
constexpr int CONNECT_TIMEOUT_MS = 127000;
constexpr int REQUEST_TIMEOUT_MS = 1000;
constexpr int RETRY_DELAY_MS = 10;

/* For an address that the proxy has declined before, which goes directly if it is silent. */
constexpr int REFRESH_TIMEOUT_MS = 250;

/* A non-blocking connect() waits this long for a reply, and then starts early. Further ones wait
 * 1 ms, until the proxy replies again. */
constexpr int EARLY_CONNECT_TIMEOUT_MS = 20;
static atomic_bool is_proxy_silent;

constexpr int CONNECT_DIRECTLY = -1; /* in place of an errno value */

constexpr int CACHE_SIZE = 256;
constexpr int TIMESTAMP_BITS = 24;
constexpr uint64_t TIMESTAMP_MASK = (UINT64_C(1) << TIMESTAMP_BITS) - 1;

/* Lock-free, direct-mapped caches. An entry packs part of a hash with its insertion time in ms. The
 * first two are keyed by port, and the third by address and port. */
static _Atomic uint64_t no_proxy_cache[CACHE_SIZE], has_proxy_cache[CACHE_SIZE],
    not_captured_cache[CACHE_SIZE];

/* What getpeername() returns for a captured connection. */
struct virtual_peer_name {
    _Atomic uint64_t cookie; /* SO_COOKIE, which detects reuse of the descriptor number */
    union sockaddr_ip address;
    socklen_t len;
};

static struct fd_table peer_names;

/* FNV-1a. */
static uint64_t hash_bytes(const void *data, size_t len)
{
    uint64_t hash = 0xcbf29ce484222325;
    for (size_t i = 0; i < len; i++)
        hash = (hash ^ ((const uint8_t *)data)[i]) * 0x100000001b3;
    return hash;
}

static void cache_insert(_Atomic uint64_t *cache, uint64_t hash)
{
    cache[hash % CACHE_SIZE] = hash << TIMESTAMP_BITS | (clock_read_coarse_ms() & TIMESTAMP_MASK);
}

/* Returns UINT64_MAX if `hash` is not in `cache`. */
static uint64_t cache_get_age_ms(const _Atomic uint64_t *cache, uint64_t hash)
{
    uint64_t word = cache[hash % CACHE_SIZE];
    return (word & ~TIMESTAMP_MASK) == hash << TIMESTAMP_BITS
               ? (clock_read_coarse_ms() - word) & TIMESTAMP_MASK
               : UINT64_MAX;
}

/* An invalid entry cannot just expire: it would appear recent again when the timestamp wraps. */
static void cache_remove(_Atomic uint64_t *cache, uint64_t hash)
{
    if (cache_get_age_ms(cache, hash) != UINT64_MAX)
        cache[hash % CACHE_SIZE] = 0;
}

static void update_caches(enum ring_control_result control_result, uint64_t port_hash,
                          uint64_t hash)
{
    if (control_result == RING_CONTROL_NO_PROXY) {
        cache_insert(no_proxy_cache, port_hash);
        cache_remove(has_proxy_cache, port_hash);
    } else if (control_result != RING_CONTROL_NO_RESOURCES) {
        cache_insert(has_proxy_cache, port_hash);
        cache_remove(no_proxy_cache, port_hash);
    }
    if (control_result == RING_CONTROL_OK)
        cache_remove(not_captured_cache, hash);
}

static uint64_t get_socket_cookie(int fd)
{
    uint64_t cookie = 0;
    socklen_t len = sizeof cookie;
    REAL(getsockopt)(fd, SOL_SOCKET, SO_COOKIE, &cookie, &len);
    return cookie;
}

/* Unlike rings, capture includes MPTCP. */
static bool is_stream_socket(int fd)
{
    int protocol = 0;
    socklen_t len = sizeof protocol;
    SCOPED_CALL_GUARD;
    REAL(getsockopt)(fd, SOL_SOCKET, SO_PROTOCOL, &protocol, &len);
    return protocol == IPPROTO_TCP || protocol == RING_IPPROTO_MPTCP;
}

struct connect_request {
    struct ring_control_call call;
    enum ring_control_result result;
    bool is_blocking; /* the socket's own mode */
};

static int send_connect_request(void *argument)
{
    struct connect_request *request = argument;
    const uint16_t ports[] = {request->call.request.destination.port, RING_CAPTURE_OVERFLOW_PORT};
    request->result = RING_CONTROL_NO_PROXY;
    for (size_t i = 0; i < 2 && request->result == RING_CONTROL_NO_PROXY; i++) {
        request->call.target =
            (struct ring_control_target){.kind = RING_CONTROL_CAPTURE, .port = ports[i]};
        request->result = ring_control_send_request(&request->call);
        ring_control_close_call(&request->call);
    }
    return 0;
}

static bool is_out_of_descriptors(int fd)
{
    int copy = REAL(fcntl)(fd, F_DUPFD_CLOEXEC, 0);
    if (copy >= 0)
        REAL(close)(copy);
    return copy < 0;
}

/* The proxy calls connect() on the socket, which is non-blocking during the request. */
static void request_connect(struct connect_request *request)
{
    SCOPED_CALL_GUARD;
    int fd = request->call.socket_fd;
    int flags = REAL(fcntl)(fd, F_GETFL);
    request->is_blocking = (flags & O_NONBLOCK) == 0;
    if (request->is_blocking)
        REAL(fcntl)(fd, F_SETFL, flags | O_NONBLOCK);
    send_connect_request(request);
    if (request->result == RING_CONTROL_NO_RESOURCES && is_out_of_descriptors(fd))
        spare_fd_run(send_connect_request, request, fd);
    if (request->is_blocking)
        REAL(fcntl)(fd, F_SETFL, flags);
}

static bool can_connect_early(int fd, const struct ring_address *destination)
{
    SCOPED_CALL_GUARD;
    return capture_ranges_get_rendezvous_port(destination) != 0 &&
           (REAL(fcntl)(fd, F_GETFL) & O_NONBLOCK) != 0 && socket_is_tcp(fd);
}

/* Replaces the result of a request that has timed out, unless the proxy has gone. */
static void connect_early(struct connect_request *request, int family)
{
    SCOPED_CALL_GUARD;
    struct ring_control_call *call = &request->call;
    const struct ring_address *destination = &call->request.destination;
    int error = early_connect_start(call->socket_fd, family, destination,
                                    capture_ranges_get_rendezvous_port(destination));
    if (error == EINPROGRESS) {
        call->request.flags |= RING_IS_CONNECTING;
        call->timeout_ms = 1;
        request_connect(request);
        if (request->result < RING_CONTROL_TIMED_OUT)
            early_connect_cancel(call->socket_fd, destination);
        if (request->result != RING_CONTROL_TIMED_OUT)
            return;
    }
    /* EALREADY may mean that the proxy has served the first request just as it timed out. */
    request->result = RING_CONTROL_OK;
    call->reply = (struct ring_reply){.error = error == EALREADY ? EINPROGRESS : error};
}

static void repeat_request(struct connect_request *request)
{
    request->call.timeout_ms = REQUEST_TIMEOUT_MS;
    uint64_t deadline_ms = clock_read_coarse_ms() + CONNECT_TIMEOUT_MS;
    while (request->result == RING_CONTROL_TIMED_OUT && clock_read_coarse_ms() < deadline_ms) {
        REAL(poll)(nullptr, 0, RETRY_DELAY_MS);
        request_connect(request);
        /* The proxy may have served an earlier request just as it timed out. */
        if (request->call.reply.error == EALREADY)
            request->call.reply.error = EINPROGRESS;
    }
}

static void record_peer_name(int fd, const struct ring_address *destination, int family)
{
    destination_record_write(fd, destination);
    struct virtual_peer_name *name = fd_table_get_or_create(&peer_names, fd, sizeof *name);
    if (name == nullptr)
        return;
    name->len = sockaddr_encode(destination, family, &name->address);
    name->cookie = get_socket_cookie(fd);
}

/* A socket whose captured connect() has failed may connect directly next. */
static void remove_peer_name(int fd)
{
    struct virtual_peer_name *name = fd_table_find(&peer_names, fd, sizeof *name);
    if (name == nullptr || name->cookie == 0 || !process.active)
        return;
    name->cookie = 0;
    destination_record_remove(fd);
}

/* Returns the errno value for a captured socket that has been reset. */
static int get_reset_error(int fd)
{
    struct tcp_info info = {};
    socklen_t len = sizeof info;
    SCOPED_CALL_GUARD;
    /* The acknowledged bytes include the SYN. */
    if (REAL(getsockopt)(fd, IPPROTO_TCP, TCP_INFO, &info, &len) != 0 || info.tcpi_bytes_acked > 0)
        return ECONNRESET;
    return info.tcpi_snd_mss <= RING_UNREACHABLE_MSS ? EHOSTUNREACH : ECONNREFUSED;
}

/* Returns 0 or an errno value. */
static int finish_connect(const struct connect_request *request, int family, bool may_block)
{
    const struct ring_control_call *call = &request->call;
    int error = call->reply.error;
    if (error == 0 || error == EINPROGRESS)
        record_peer_name(call->socket_fd, &call->request.destination, family);
    if (request->is_blocking && may_block && (error == EINPROGRESS || error == EALREADY)) {
        /* A second connect() blocks until the first one completes. */
        union sockaddr_ip target;
        socklen_t target_len = sockaddr_encode(&call->reply.target, family, &target);
        int first_error = error;
        error = REAL(connect)(call->socket_fd, &target.any, target_len) == 0 ? 0 : errno;
        if (error == EALREADY) /* SO_SNDTIMEO has expired */
            error = first_error;
    }
    return error == ECONNRESET ? get_reset_error(call->socket_fd) : error;
}

/* Returns 0, an errno value, or CONNECT_DIRECTLY. */
static int connect_through_proxy(int fd, const struct ring_address *destination, int family,
                                 bool may_block)
{
    bool is_required = capture_ranges_get_mode(destination) == RING_CAPTURE_REQUIRED;
    /* Under a seccomp filter, the system calls of a request could kill the application. */
    if (!process.active)
        return is_required && is_stream_socket(fd) ? EACCES : CONNECT_DIRECTLY;
    uint64_t port_hash = hash_bytes(&destination->port, sizeof destination->port);
    uint64_t hash = hash_bytes(destination, sizeof *destination);
    uint64_t age_ms = is_required ? UINT64_MAX : cache_get_age_ms(not_captured_cache, hash);
    if ((!is_required && cache_get_age_ms(no_proxy_cache, port_hash) < NO_PROXY_CACHE_MS) ||
        age_ms < NOT_CAPTURED_CACHE_MS || !is_stream_socket(fd))
        return CONNECT_DIRECTLY;

    bool was_direct = age_ms != UINT64_MAX;
    struct connect_request request = {
        .call = {.request = {.kind = RING_CONNECT,
                             .destination = *destination,
                             .flags = RING_ACCEPTS_HELD_CONNECT},
                 .socket_fd = fd,
                 .timeout_ms = was_direct ? REFRESH_TIMEOUT_MS : REQUEST_TIMEOUT_MS}};
    bool may_start_early = !was_direct && can_connect_early(fd, destination);
    if (may_start_early)
        request.call.timeout_ms = is_proxy_silent ? 1 : EARLY_CONNECT_TIMEOUT_MS;
    request_connect(&request);
    is_proxy_silent = request.result == RING_CONTROL_TIMED_OUT;
    if (may_start_early && request.result == RING_CONTROL_TIMED_OUT)
        connect_early(&request, family);
    else if (!was_direct)
        repeat_request(&request);

    const struct ring_reply *reply = &request.call.reply;
    if (request.result == RING_CONTROL_OK || request.result == RING_CONTROL_NOT_FOUND)
        capture_ranges_learn(destination, reply, request.call.instance_mask);
    update_caches(request.result, port_hash, hash);
    if (request.result == RING_CONTROL_OK)
        return finish_connect(&request, family, may_block);
    if (request.result == RING_CONTROL_TIMED_OUT && !was_direct)
        return ETIMEDOUT;
    if (request.result == RING_CONTROL_NO_RESOURCES && !was_direct &&
        cache_get_age_ms(has_proxy_cache, port_hash) != UINT64_MAX)
        return ENOBUFS;
    if (capture_ranges_get_mode(destination) == RING_CAPTURE_REQUIRED) {
        process_log_debug("descriptor %d is refused: its destination on port %u is captured, but "
                          "no proxy in its network namespace takes it",
                          fd, destination->port);
        return ECONNREFUSED;
    }
    /* A reply without a mode applies only to this socket. */
    if (request.result == RING_CONTROL_TIMED_OUT || reply->capture_mode == RING_CAPTURE_NONE)
        cache_insert(not_captured_cache, hash);
    return CONNECT_DIRECTLY;
}

/* Returns as connect_through_proxy(). Sets errno to a positive result, and else preserves it. */
static int try_capture(int fd, const struct sockaddr *address, socklen_t len, bool may_block)
{
    struct ring_address destination;
    if (!sockaddr_decode(address, len, &destination))
        return CONNECT_DIRECTLY;
    int saved_errno = errno;
    capture_ranges_init(); /* another library's constructor may run before this one's */
    if (process.active)
        capture_ranges_refresh();
    int error = connect_through_proxy(fd, &destination, address->sa_family, may_block);
    if (error == CONNECT_DIRECTLY)
        remove_peer_name(fd);
    errno = error > 0 ? error : saved_errno;
    return error;
}

[[gnu::constructor]] static void init_capture(void)
{
    capture_ranges_init();
}

bool capture_has_required_ranges(void)
{
    capture_ranges_init();
    return capture_ranges_has_required();
}

bool capture_connect(int fd, const struct sockaddr *address, socklen_t len, int *result)
{
    int error = try_capture(fd, address, len, true);
    *result = error == 0 ? 0 : -1;
    return error != CONNECT_DIRECTLY;
}

/* The call behaves as it does in the kernel when there is no Fast Open cookie. */
bool capture_prepare_fast_open(int fd, const struct sockaddr *address, socklen_t len, int *flags)
{
    int error = try_capture(fd, address, len, (*flags & MSG_DONTWAIT) == 0);
    if (error == 0)
        *flags &= ~MSG_FASTOPEN;
    return error <= 0;
}

static const struct virtual_peer_name *find_peer_name(int fd)
{
    const struct virtual_peer_name *peer_name = fd_table_find(&peer_names, fd, sizeof *peer_name);
    return peer_name != nullptr && peer_name->cookie != 0 ? peer_name : nullptr;
}

void capture_override_peer_name(int fd, struct sockaddr *address, socklen_t capacity)
{
    const struct virtual_peer_name *peer_name = find_peer_name(fd);
    struct ring_address destination;
    if (peer_name != nullptr && peer_name->cookie == get_socket_cookie(fd)) {
        memcpy(address, &peer_name->address, MIN(capacity, peer_name->len));
    } else if (process.active && capacity > sizeof address->sa_family &&
               address->sa_family != AF_UNIX && destination_record_read(fd, &destination)) {
        union sockaddr_ip name;
        socklen_t len = sockaddr_encode(&destination, address->sa_family, &name);
        memcpy(address, &name, MIN(capacity, len));
    }
}

int capture_translate_error(int fd, int error)
{
    const struct virtual_peer_name *peer_name = error == ECONNRESET ? find_peer_name(fd) : nullptr;
    return peer_name != nullptr && peer_name->cookie == get_socket_cookie(fd) ? get_reset_error(fd)
                                                                              : error;
}

void capture_copy_peer_name(int fd, int copy)
{
    const struct virtual_peer_name *original = find_peer_name(fd);
    if (original == nullptr || process_is_vfork_child())
        return;
    struct virtual_peer_name *name = fd_table_get_or_create(&peer_names, copy, sizeof *name);
    if (name == nullptr)
        return;
    name->address = original->address;
    name->len = original->len;
    name->cookie = original->cookie;
}
