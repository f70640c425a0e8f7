/* egress/proxy_header.h: version 2 of the PROXY protocol's header. */
#pragma once
#include "base/cursor.h"
#include "base/ip_port.h"

constexpr int PROXY_HEADER_MAX = 52;

/* A backend treats a header with no addresses as a local connection. So a known `source` is always
 * written, and a `destination` of another address family is written as zeros. */
void proxy_header_write(struct writer *out, const struct ip_port *source,
                        const struct ip_port *destination);

/* Writes the LOCAL command, for the proxy's own health checks. */
void proxy_header_write_local(struct writer *out);
