/* net/address.h: configured addresses, which may be host names (endpoint), and socket addresses
 * (address). Both are value types. Nothing here resolves a name. */
#pragma once
#include "base/error.h"
#include "base/hash.h"
#include "base/ip_port.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>

constexpr int ADDRESS_TEXT_SIZE = 272;

/* Zeroed (AF_UNSPEC) means unknown. */
struct address {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
        struct sockaddr_un local;
    };
    uint8_t abstract_len; /* bytes of sun_path in an abstract name; 0 for any other address */
};

enum endpoint_kind {
    ENDPOINT_NONE,
    ENDPOINT_NAME,
    ENDPOINT_IP,
    ENDPOINT_UNIX
};

struct endpoint {
    enum endpoint_kind kind;
    uint16_t port;
    char host[254]; /* a lower-case name, an IP address in canonical form, a path or @NAME */
};

/* A range of IP addresses, and one port. */
struct address_range {
    struct address base;
    unsigned prefix_bits;
};

struct address_text {
    char text[ADDRESS_TEXT_SIZE];
};

/* Accepts host:port, [IP]:port of either family, unix:PATH or, for an abstract socket,
 * unix:@NAME. */
[[nodiscard]] bool endpoint_parse(const char *text, struct endpoint *out, struct error *err);
struct address_text endpoint_format(const struct endpoint *endpoint);
bool endpoint_equal(const struct endpoint *a, const struct endpoint *b);

/* True for a Unix socket that is not abstract. */
bool endpoint_is_file(const struct endpoint *endpoint);

/* True for 127/8, ::1, "localhost" and Unix sockets. */
bool endpoint_is_loopback(const struct endpoint *endpoint);

/* True if listeners on `a` and `b` would conflict. */
bool endpoint_overlaps(const struct endpoint *a, const struct endpoint *b);

/* Returns false for a host name, which must be resolved. */
[[nodiscard]] bool endpoint_to_address(const struct endpoint *endpoint, struct address *out);

/* The result's kind is ENDPOINT_NONE unless `address` is an IP address. */
struct endpoint endpoint_from_ip_address(const struct address *address);

/* Sets *out to the address at which a local client of `family` reaches a listener on `listen`.
 * Returns false if there is none: only [::] accepts both families. */
[[nodiscard]] bool endpoint_get_connect_address(const struct endpoint *listen, int family,
                                                struct address *out);

socklen_t address_get_len(const struct address *address);
uint16_t address_get_port(const struct address *address);
struct address_text address_format(const struct address *address);
bool address_equal(const struct address *a, const struct address *b);
bool address_is_loopback(const struct address *address);

/* True for 0.0.0.0, :: and ::ffff:0.0.0.0. */
bool address_is_unspecified(const struct address *address);

/* True only for 127.0.0.1, ::1 and Unix sockets. Service meshes forward connections from other
 * hosts with other loopback addresses as their source. */
bool address_is_localhost(const struct address *address);

/* Converts ::ffff:a.b.c.d, as a dual-stack listener reports it, to a.b.c.d. */
void address_unmap(struct address *address);

/* Points *bytes at the IP address, in network order. Returns 4, 16, or 0 for other families. */
size_t address_get_ip(const struct address *address, const uint8_t **bytes);

/* Returns an unknown address unless `len` is 4 or 16. */
struct address address_from_ip(const uint8_t *bytes, size_t len, uint16_t port);

/* Returns an unknown address unless `address` is an IP address. */
struct ip_port address_to_ip_port(const struct address *address);

bool address_range_contains(const struct address_range *range, const struct address *address);

/* Each extends `hash`, consistently with address_equal() or endpoint_equal(). */
uint64_t address_hash(uint64_t hash, const struct address *address);
uint64_t endpoint_hash(uint64_t hash, const struct endpoint *endpoint);

/* Extends `hash` by the range of `prefix_bits` that contains `address`. */
uint64_t address_range_hash(uint64_t hash, const struct address *address, unsigned prefix_bits);
