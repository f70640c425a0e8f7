#include "net/address.h"

#include "base/string_util.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define UNIX_PREFIX "unix:"
constexpr char ABSTRACT_PREFIX = '@';
#define DIGITS "0123456789"

static bool parse_path(const char *path, struct endpoint *out, struct error *err)
{
    size_t max_len = sizeof((struct sockaddr_un){}).sun_path - 1;
    if (*path == '\0')
        return error_set(err, 0, "the path after 'unix:' is missing");
    if (path[0] == ABSTRACT_PREFIX && path[1] == '\0')
        return error_set(err, 0, "the name after 'unix:@' is missing");
    if (strlen(path) > max_len)
        return error_set(err, 0, "a Unix socket's path may have at most %zu bytes", max_len);
    out->kind = ENDPOINT_UNIX;
    string_copy(out->host, sizeof out->host, path);
    return true;
}

static bool parse_port(const char *text, struct endpoint *out, struct error *err)
{
    unsigned long port = strtoul(text, nullptr, 10);
    if (text[strspn(text, DIGITS)] != '\0' || port < 1 || port > UINT16_MAX)
        return error_set(err, 0, "the port must be a number from 1 to 65535, not '%s'", text);
    out->port = (uint16_t)port;
    return true;
}

static bool parse_ip(int family, struct endpoint *out, struct error *err)
{
    struct in6_addr ip;
    if (inet_pton(family, out->host, &ip) != 1)
        return error_set(err, 0, "'%s' is not an IPv%d address", out->host,
                         family == AF_INET ? 4 : 6);
    inet_ntop(family, &ip, out->host, sizeof out->host);
    out->kind = ENDPOINT_IP;
    return true;
}

static bool parse_host(struct endpoint *out, struct error *err)
{
    if (strchr(out->host, ':') != nullptr)
        return error_set(err, 0, "expected host:port, [v6]:port or unix:PATH");
    if (out->host[strspn(out->host, DIGITS ".")] == '\0')
        return parse_ip(AF_INET, out, err);

    for (char *c = out->host; *c != '\0'; c++) {
        bool empty_label = *c == '.' && (c == out->host || c[-1] == '.');
        if (empty_label || (!isalnum((unsigned char)*c) && strchr("-._", *c) == nullptr))
            return error_set(err, 0, "'%s' is not a host name", out->host);
        *c = (char)tolower((unsigned char)*c);
    }
    out->kind = ENDPOINT_NAME;
    return true;
}

bool endpoint_parse(const char *text, struct endpoint *out, struct error *err)
{
    *out = (struct endpoint){};
    if (strncasecmp(text, UNIX_PREFIX, strlen(UNIX_PREFIX)) == 0)
        return parse_path(text + strlen(UNIX_PREFIX), out, err);

    const char *colon = strrchr(text, ':');
    if (text[0] != '\0' && text[strspn(text, DIGITS)] == '\0')
        return error_set(err, 0, "the host is missing; write 127.0.0.1:%s", text);
    if (colon == nullptr || strchr(colon, ']') != nullptr)
        return error_set(err, 0, "the port is missing; expected host:port, [v6]:port or unix:PATH");
    size_t len = (size_t)(colon - text);
    if (len == 0)
        return error_set(err, 0, "the host is missing; write 127.0.0.1%s or 0.0.0.0%s", colon,
                         colon);
    if (len >= sizeof out->host)
        return error_set(err, 0, "a host name may have at most %zu bytes", sizeof out->host - 1);

    bool bracketed = len >= 2 && text[0] == '[' && text[len - 1] == ']';
    memcpy(out->host, bracketed ? text + 1 : text, bracketed ? len - 2 : len);
    int bracketed_family =
        strchr(out->host, '.') != nullptr && strchr(out->host, ':') == nullptr ? AF_INET : AF_INET6;
    return (bracketed ? parse_ip(bracketed_family, out, err) : parse_host(out, err)) &&
           parse_port(colon + 1, out, err);
}

struct address_text endpoint_format(const struct endpoint *endpoint)
{
    struct address_text out = {""};
    if (endpoint->kind == ENDPOINT_UNIX)
        snprintf(out.text, sizeof out.text, UNIX_PREFIX "%s", endpoint->host);
    else if (endpoint->kind != ENDPOINT_NONE)
        snprintf(out.text, sizeof out.text, strchr(endpoint->host, ':') ? "[%s]:%u" : "%s:%u",
                 endpoint->host, endpoint->port);
    return out;
}

bool endpoint_equal(const struct endpoint *a, const struct endpoint *b)
{
    return a->kind == b->kind && a->port == b->port && strcmp(a->host, b->host) == 0;
}

static bool is_covered_by_wildcard(const struct endpoint *wildcard, const struct endpoint *other)
{
    return strcmp(wildcard->host, "::") == 0 ||
           (strcmp(wildcard->host, "0.0.0.0") == 0 && strchr(other->host, ':') == nullptr) ||
           (strcmp(wildcard->host, "localhost") == 0 && strcmp(other->host, "127.0.0.1") == 0);
}

bool endpoint_overlaps(const struct endpoint *a, const struct endpoint *b)
{
    if (a->kind == ENDPOINT_NONE || a->port != b->port)
        return false;
    return endpoint_equal(a, b) ||
           (a->port != 0 && (is_covered_by_wildcard(a, b) || is_covered_by_wildcard(b, a)));
}

bool endpoint_is_file(const struct endpoint *endpoint)
{
    return endpoint->kind == ENDPOINT_UNIX && endpoint->host[0] != ABSTRACT_PREFIX;
}

bool endpoint_is_loopback(const struct endpoint *endpoint)
{
    struct address address;
    if (endpoint_to_address(endpoint, &address))
        return address_is_loopback(&address);
    return strcmp(endpoint->host, "localhost") == 0;
}

bool endpoint_to_address(const struct endpoint *endpoint, struct address *out)
{
    uint8_t ip[16];
    memset(out, 0, sizeof *out);
    if (endpoint->kind == ENDPOINT_UNIX) {
        out->local.sun_family = AF_UNIX;
        string_copy(out->local.sun_path, sizeof out->local.sun_path, endpoint->host);
        if (!endpoint_is_file(endpoint)) {
            out->abstract_len = (uint8_t)strlen(out->local.sun_path);
            out->local.sun_path[0] = '\0';
        }
    } else if (inet_pton(AF_INET, endpoint->host, ip) == 1) {
        *out = address_from_ip(ip, 4, endpoint->port);
    } else if (inet_pton(AF_INET6, endpoint->host, ip) == 1) {
        *out = address_from_ip(ip, 16, endpoint->port);
    }
    return out->any.sa_family != AF_UNSPEC;
}

bool endpoint_get_connect_address(const struct endpoint *listen, int family, struct address *out)
{
    bool v4 = family == AF_INET;
    struct endpoint target = *listen;
    if (strcmp(listen->host, "::") == 0 || (v4 && strcmp(listen->host, "0.0.0.0") == 0) ||
        (v4 && strcmp(listen->host, "localhost") == 0))
        string_copy(target.host, sizeof target.host, v4 ? "127.0.0.1" : "::1");
    return endpoint_to_address(&target, out) && out->any.sa_family == family;
}

socklen_t address_get_len(const struct address *address)
{
    if (address->any.sa_family == AF_INET)
        return sizeof address->v4;
    if (address->any.sa_family == AF_UNIX && address->abstract_len > 0)
        return (socklen_t)offsetof(struct sockaddr_un, sun_path) + address->abstract_len;
    return address->any.sa_family == AF_INET6 ? sizeof address->v6 : sizeof address->local;
}

struct endpoint endpoint_from_ip_address(const struct address *address)
{
    struct endpoint endpoint = {.kind = ENDPOINT_IP, .port = address_get_port(address)};
    const uint8_t *ip = nullptr;
    if (address_get_ip(address, &ip) == 0)
        return (struct endpoint){.kind = ENDPOINT_NONE};
    inet_ntop(address->any.sa_family, ip, endpoint.host, sizeof endpoint.host);
    return endpoint;
}

uint16_t address_get_port(const struct address *address)
{
    if (address->any.sa_family == AF_INET)
        return ntohs(address->v4.sin_port);
    return address->any.sa_family == AF_INET6 ? ntohs(address->v6.sin6_port) : 0;
}

size_t address_get_ip(const struct address *address, const uint8_t **bytes)
{
    bool v4 = address->any.sa_family == AF_INET;
    *bytes = v4 ? (const uint8_t *)&address->v4.sin_addr : address->v6.sin6_addr.s6_addr;
    return v4 ? 4 : address->any.sa_family == AF_INET6 ? 16 : 0;
}

struct address address_from_ip(const uint8_t *bytes, size_t len, uint16_t port)
{
    struct address out;
    memset(&out, 0, sizeof out);
    if (len == 4) {
        out.v4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(port)};
        memcpy(&out.v4.sin_addr, bytes, len);
    } else if (len == 16) {
        out.v6 = (struct sockaddr_in6){.sin6_family = AF_INET6, .sin6_port = htons(port)};
        memcpy(&out.v6.sin6_addr, bytes, len);
    }
    return out;
}

struct ip_port address_to_ip_port(const struct address *address)
{
    const uint8_t *ip = nullptr;
    size_t len = address_get_ip(address, &ip);
    return ip_port_from_bytes(ip, len, address_get_port(address));
}

struct address_text address_format(const struct address *address)
{
    struct endpoint endpoint = endpoint_from_ip_address(address);
    if (address->any.sa_family == AF_UNIX) {
        endpoint.kind = ENDPOINT_UNIX;
        memcpy(endpoint.host, address->local.sun_path, sizeof address->local.sun_path);
        if (address->abstract_len > 0)
            endpoint.host[0] = ABSTRACT_PREFIX;
    }
    if (endpoint.kind == ENDPOINT_NONE)
        return (struct address_text){"unknown"};
    return endpoint_format(&endpoint);
}

static bool is_same_unix_name(const struct address *a, const struct address *b)
{
    if (a->abstract_len == 0 && b->abstract_len == 0)
        return strncmp(a->local.sun_path, b->local.sun_path, sizeof a->local.sun_path) == 0;
    return a->abstract_len == b->abstract_len &&
           memcmp(a->local.sun_path, b->local.sun_path, a->abstract_len) == 0;
}

bool address_equal(const struct address *a, const struct address *b)
{
    if (a->any.sa_family == AF_UNIX && b->any.sa_family == AF_UNIX)
        return is_same_unix_name(a, b);
    struct address_range host_range = {.base = *a, .prefix_bits = 128};
    return address_range_contains(&host_range, b);
}

void address_unmap(struct address *address)
{
    if (address->any.sa_family == AF_INET6 && IN6_IS_ADDR_V4MAPPED(&address->v6.sin6_addr))
        *address =
            address_from_ip(address->v6.sin6_addr.s6_addr + 12, 4, address_get_port(address));
}

bool address_is_loopback(const struct address *address)
{
    struct address unmapped = *address;
    address_unmap(&unmapped);
    if (unmapped.any.sa_family == AF_INET)
        return ntohl(unmapped.v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
    if (unmapped.any.sa_family == AF_INET6)
        return IN6_IS_ADDR_LOOPBACK(&unmapped.v6.sin6_addr);
    return unmapped.any.sa_family == AF_UNIX;
}

bool address_is_unspecified(const struct address *address)
{
    struct address unmapped = *address;
    address_unmap(&unmapped);
    if (unmapped.any.sa_family == AF_INET)
        return unmapped.v4.sin_addr.s_addr == htonl(INADDR_ANY);
    return unmapped.any.sa_family == AF_INET6 && IN6_IS_ADDR_UNSPECIFIED(&unmapped.v6.sin6_addr);
}

bool address_is_localhost(const struct address *address)
{
    struct address unmapped = *address;
    address_unmap(&unmapped);
    if (unmapped.any.sa_family == AF_INET)
        return ntohl(unmapped.v4.sin_addr.s_addr) == INADDR_LOOPBACK;
    return address_is_loopback(&unmapped);
}

bool address_range_contains(const struct address_range *range, const struct address *address)
{
    const uint8_t *base = nullptr;
    const uint8_t *ip = nullptr;
    size_t len = address_get_ip(&range->base, &base);
    if (len == 0 || address_get_ip(address, &ip) != len ||
        address_get_port(address) != address_get_port(&range->base))
        return false;

    size_t bits = min(range->prefix_bits, 8 * len);
    if (memcmp(base, ip, bits / 8) != 0)
        return false;
    return bits % 8 == 0 || (base[bits / 8] ^ ip[bits / 8]) >> (8 - bits % 8) == 0;
}

uint64_t address_hash(uint64_t hash, const struct address *address)
{
    if (address->any.sa_family != AF_UNIX)
        return address_range_hash(hash, address, 128);
    const char *path = address->local.sun_path;
    size_t len = address->abstract_len;
    return hash_bytes(hash, path, len > 0 ? len : strnlen(path, sizeof address->local.sun_path));
}

uint64_t endpoint_hash(uint64_t hash, const struct endpoint *endpoint)
{
    return hash_number(hash_string(hash, endpoint->host), endpoint->port);
}

uint64_t address_range_hash(uint64_t hash, const struct address *address, unsigned prefix_bits)
{
    const uint8_t *ip = nullptr;
    size_t bits = min(prefix_bits, 8 * address_get_ip(address, &ip));
    hash = hash_bytes(hash_number(hash, prefix_bits), ip, bits / 8);
    if (bits % 8 != 0)
        hash = hash_number(hash, (unsigned)ip[bits / 8] >> (8 - bits % 8));
    return hash_number(hash, address_get_port(address));
}
