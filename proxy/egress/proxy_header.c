#include "egress/proxy_header.h"

enum : uint8_t {
    VERSION_2_LOCAL = 0x20,
    VERSION_2_PROXY = 0x21,
    UNSPECIFIED = 0x00,
    TCP_OVER_IPV4 = 0x11,
    TCP_OVER_IPV6 = 0x21,
};

static const char signature[] = "\r\n\r\n\0\r\nQUIT\n";

void proxy_header_write_local(struct writer *out)
{
    writer_put_bytes(out, signature, sizeof signature - 1);
    writer_put_u8(out, VERSION_2_LOCAL);
    writer_put_u8(out, UNSPECIFIED);
    writer_put_u16(out, 0);
}

void proxy_header_write(struct writer *out, const struct ip_port *source,
                        const struct ip_port *destination)
{
    static const uint8_t no_address[sizeof destination->ip];
    size_t len = source->ip_len;

    writer_put_bytes(out, signature, sizeof signature - 1);
    writer_put_u8(out, VERSION_2_PROXY);
    writer_put_u8(out, len == 0 ? UNSPECIFIED : len == 4 ? TCP_OVER_IPV4 : TCP_OVER_IPV6);
    writer_put_u16(out, len > 0 ? (uint16_t)(2 * len + 4) : 0);
    if (len == 0)
        return;
    writer_put_bytes(out, source->ip, len);
    writer_put_bytes(out, destination->ip_len == len ? destination->ip : no_address, len);
    writer_put_u16(out, source->port);
    writer_put_u16(out, destination->port);
}
