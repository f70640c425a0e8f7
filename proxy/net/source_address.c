#include "net/source_address.h"

#include "base/clock.h"
#include "base/file.h"
#include "net/sock_diag.h"
#include "net/socket.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

/* Each thread caches the kernel's responses, which cost more than a connection. */
constexpr int INTERFACE_CACHE_MS = 1000;
constexpr int LISTENER_CACHE_MS = 100;
constexpr size_t LISTENER_CACHE_SIZE = 16;

/* Between non-loopback addresses, connect() does not reuse a port in TIME_WAIT, which would limit a
 * server to 470 connections a second. It does reuse a port that was bound explicitly. So above a
 * low rate, sockets cycle through the ports beyond the default ip_local_port_range. Binding within
 * that range would exclude the ports from connect() in other processes. */
constexpr int TIME_WAIT_S = 60;
constexpr unsigned EPHEMERAL_PORTS_PER_TIME_WAIT = 1024;
constexpr unsigned EXPLICIT_PORT_MIN = 61000;
constexpr unsigned EXPLICIT_PORT_COUNT = UINT16_MAX + 1 - EXPLICIT_PORT_MIN;
constexpr int EXPLICIT_PORT_ATTEMPTS = 3;

bool client_is_on_localhost(const struct ip_port *client)
{
    struct address address = address_from_ip(client->ip, client->ip_len, 0);
    return client->ip_len == 0 || address_is_localhost(&address);
}

static struct address replace_port(const struct address *address, uint16_t port)
{
    struct ip_port ip_port = address_to_ip_port(address);
    return address_from_ip(ip_port.ip, ip_port.ip_len, port);
}

/* An IPv6 link-local source would bind the socket to its interface. */
static bool is_usable_source(const struct address *source, int family)
{
    return source->any.sa_family == family && !address_is_loopback(source) &&
           !address_is_unspecified(source) &&
           (family == AF_INET || !IN6_IS_ADDR_LINKLOCAL(&source->v6.sin6_addr));
}

/* Sets *out to the first usable address, or to unknown. Returns false and sets errno on failure. */
static bool scan_interfaces(int family, struct address *out)
{
    struct ifaddrs *interfaces = nullptr;
    if (getifaddrs(&interfaces) != 0)
        return false;
    *out = (struct address){};
    for (const struct ifaddrs *entry = interfaces; entry != nullptr; entry = entry->ifa_next) {
        if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != family ||
            (entry->ifa_flags & IFF_UP) == 0)
            continue;
        struct address candidate = {.any.sa_family = (sa_family_t)family};
        memcpy(&candidate, entry->ifa_addr, address_get_len(&candidate));
        if (is_usable_source(&candidate, family)) {
            *out = candidate;
            break;
        }
    }
    freeifaddrs(interfaces);
    return true;
}

/* Returns nullptr and sets errno if there is none. The result is valid until the next call. */
static const struct address *find_interface_address(int family)
{
    static thread_local struct interface_cache_entry {
        struct address address;
        uint64_t expiry_ms;
    } cache[2];
    struct interface_cache_entry *entry = &cache[family == AF_INET6];
    uint64_t now_ms = clock_now_ms();
    if (now_ms >= entry->expiry_ms) {
        if (!scan_interfaces(family, &entry->address))
            return nullptr;
        entry->expiry_ms = now_ms + INTERFACE_CACHE_MS;
    }
    if (entry->address.any.sa_family == family)
        return &entry->address;
    errno = SOURCE_ADDRESS_MISSING;
    return nullptr;
}

/* True if one wildcard listener accepts the connections to both addresses. */
static bool has_same_listener(const struct address *loopback, const struct address *external)
{
    static thread_local struct listener_cache_entry {
        struct address loopback, external;
        bool is_same;
        uint64_t expiry_ms;
    } cache[LISTENER_CACHE_SIZE];
    struct listener_cache_entry *entry =
        &cache[address_hash(HASH_SEED, external) % LISTENER_CACHE_SIZE];
    uint64_t now_ms = clock_now_ms();
    if (now_ms < entry->expiry_ms && address_equal(&entry->loopback, loopback) &&
        address_equal(&entry->external, external))
        return entry->is_same;

    enum sock_diag_listener listener = sock_diag_query_listener(loopback);
    if (listener == SOCK_DIAG_WILDCARD)
        listener = sock_diag_query_listener(external);
    /* A server that is about to start must not get its first connections on loopback. */
    if (listener == SOCK_DIAG_NO_LISTENER)
        return false;
    *entry = (struct listener_cache_entry){.loopback = *loopback,
                                           .external = *external,
                                           .is_same = listener == SOCK_DIAG_WILDCARD,
                                           .expiry_ms = now_ms + LISTENER_CACHE_MS};
    return entry->is_same;
}

/* Counts one connection. A race between threads only makes the count inexact. */
static bool should_bind_explicit_port(void)
{
    static atomic_uint current_period, connection_count;
    unsigned period = clock_coarse_s() / TIME_WAIT_S;
    if (current_period != period) {
        current_period = period;
        connection_count = 0;
    }
    return connection_count++ >= EPHEMERAL_PORTS_PER_TIME_WAIT;
}

/* The explicit ports that are not in ip_local_reserved_ports, which bind() itself ignores. */
static uint16_t explicit_ports[EXPLICIT_PORT_COUNT];
static unsigned explicit_port_count;

/* `list` has the sysctl's format, such as "8080,61613-61616". */
static void mark_reserved_ports(const char *list, bool is_reserved[EXPLICIT_PORT_COUNT])
{
    char *end = nullptr;
    do {
        unsigned long first = strtoul(list, &end, 10);
        unsigned long last = *end == '-' ? strtoul(end + 1, &end, 10) : first;
        for (unsigned long port = max(first, EXPLICIT_PORT_MIN); port <= min(last, UINT16_MAX);
             port++)
            is_reserved[port - EXPLICIT_PORT_MIN] = true;
        list = end + 1;
    } while (*end == ',');
}

static void init_explicit_ports(void)
{
    bool is_reserved[EXPLICIT_PORT_COUNT] = {};
    struct buffer list = {};
    struct error ignored;
    if (file_read("/proc/sys/net/ipv4/ip_local_reserved_ports", MIB(1), &list, &ignored))
        mark_reserved_ports(buffer_get_string(&list), is_reserved);
    buffer_free(&list);
    for (unsigned i = 0; i < EXPLICIT_PORT_COUNT; i++)
        if (!is_reserved[i])
            explicit_ports[explicit_port_count++] = (uint16_t)(EXPLICIT_PORT_MIN + i);
}

/* Returns 0 if every explicit port is reserved. */
static uint16_t pick_explicit_port(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    static atomic_uint port_index;
    pthread_once(&once, init_explicit_ports);
    return explicit_port_count > 0 ? explicit_ports[port_index++ % explicit_port_count] : 0;
}

static int connect_to_own_address(const struct address *address)
{
    int attempt_count = should_bind_explicit_port() ? EXPLICIT_PORT_ATTEMPTS : 0;
    for (int i = 0; i < attempt_count; i++) {
        struct address source = replace_port(address, pick_explicit_port());
        int fd = socket_connect_for_streams(address, &source);
        if (fd >= 0 || (errno != EADDRINUSE && errno != EADDRNOTAVAIL))
            return fd;
    }
    /* Binding fails if the address is no longer local, so the connection never leaves the host. */
    struct address source = replace_port(address, 0);
    return socket_connect_for_streams(address, &source);
}

/* Some servers, such as RabbitMQ, test the destination of a connection instead of its source. */
static int connect_from(const struct address *source, const struct address *loopback,
                        struct address *destination)
{
    *destination = replace_port(source, address_get_port(loopback));
    if (has_same_listener(loopback, destination))
        return connect_to_own_address(destination);
    *destination = *loopback;
    return socket_connect_for_streams(loopback, source);
}

/* Returns false unless connect() to `address` reaches a loopback IP address, which is then *out. */
static bool get_loopback_destination(const struct address *address, struct address *out)
{
    static const uint8_t ipv4_localhost[] = {127, 0, 0, 1};
    *out = *address;
    address_unmap(out);
    if (address_is_unspecified(out)) {
        uint16_t port = address_get_port(out);
        *out = out->any.sa_family == AF_INET
                   ? address_from_ip(ipv4_localhost, sizeof ipv4_localhost, port)
                   : address_from_ip(in6addr_loopback.s6_addr, sizeof in6addr_loopback, port);
    }
    return out->any.sa_family != AF_UNIX && address_is_loopback(out);
}

int source_address_connect(struct address *address, const struct caller *caller)
{
    struct address loopback;
    if (!caller->is_remote || !get_loopback_destination(address, &loopback))
        return socket_connect_for_streams(address, nullptr);

    int family = loopback.any.sa_family;
    struct address arrival = address_from_ip(caller->arrival_ip.ip, caller->arrival_ip.ip_len, 0);
    if (is_usable_source(&arrival, family)) {
        int fd = connect_from(&arrival, &loopback, address);
        if (fd >= 0 || errno != EADDRNOTAVAIL)
            return fd;
    }
    const struct address *source = find_interface_address(family);
    return source != nullptr ? connect_from(source, &loopback, address) : -1;
}
