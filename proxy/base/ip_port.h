/* base/ip_port.h: an IP address and a port, for layers that do not use sockets.
 * A value type; zeroed means unknown. */
#pragma once
#include "base/util.h"

#include <string.h>

struct ip_port {
    uint16_t port;
    uint8_t ip_len; /* 4, 16, or 0 if unknown */
    uint8_t ip[16]; /* in network order */
};

/* Returns an unknown address unless `len` is 4 or 16. */
static inline struct ip_port ip_port_from_bytes(const uint8_t *ip, size_t len, uint16_t port)
{
    struct ip_port out = {};
    if (len != 4 && len != 16)
        return out;
    out = (struct ip_port){.port = port, .ip_len = (uint8_t)len};
    if (len == 4) /* a constant length is one instruction */
        memcpy(out.ip, ip, 4);
    else
        memcpy(out.ip, ip, 16);
    return out;
}

/* Two unknown addresses are equal. */
static inline bool ip_port_equal(const struct ip_port *a, const struct ip_port *b)
{
    return a->port == b->port && a->ip_len == b->ip_len && memcmp(a->ip, b->ip, a->ip_len) == 0;
}
