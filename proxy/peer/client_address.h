/* peer/client_address.h: translates the client address that a peer reports into one that is valid
 * on this host. A remote client at 127.0.0.1 or on a Unix socket must not appear to be local. */
#pragma once
#include "net/source_address.h"

struct client_origin {
    bool shares_loopback; /* localhost is the same host for both sides */
    /* Replaces the peer's local addresses. Unknown if the peer connected to a Unix socket. */
    struct ip_port substitute_address;
    struct ip_port arrival_ip; /* as in struct caller */
};

/* `peer` and `local` are the ends of the link's connection. `same_netns` is true if the peer runs
 * in our network namespace. */
struct client_origin client_origin_from_peer(const struct address *peer,
                                             const struct address *local, bool same_netns);

/* Returns a local caller only if the client `reported` is on our own loopback. */
struct caller client_origin_get_caller(const struct client_origin *origin,
                                       const struct ip_port *reported);

/* `reported` is the address in the peer's OPEN frame, and may be unknown. */
struct ip_port client_address_translate(const struct client_origin *origin,
                                        const struct ip_port *reported);
