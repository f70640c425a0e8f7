/* net/source_address.h: connects to a server on loopback so that a remote caller does not appear as
 * localhost, to which many servers grant privileges. Any thread. */
#pragma once
#include "net/address.h"

#include <errno.h>

/* The errno value if the host has only loopback addresses of a family. connect() never sets it. */
constexpr int SOURCE_ADDRESS_MISSING = ENODATA;

/* The client on whose behalf a connection is made. A value type; zeroed means local. */
struct caller {
    bool is_remote;
    struct ip_port arrival_ip; /* our address that a remote caller reached, or unknown; port 0 */
};

/* True for a route's client at 127.0.0.1 or ::1, or with no address, as on a Unix socket. */
bool client_is_on_localhost(const struct ip_port *client);

/* As socket_connect_for_streams(). If `caller` is remote and *address is loopback or unspecified,
 * the source is its `arrival_ip`, or else another non-loopback address of this host. That is also
 * the destination if it reaches the same listener. Sets *address to the destination used. */
int source_address_connect(struct address *address, const struct caller *caller);
