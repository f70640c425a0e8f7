#include "peer/client_address.h"

struct client_origin client_origin_from_peer(const struct address *peer,
                                             const struct address *local, bool same_netns)
{
    struct address unmapped = *peer;
    address_unmap(&unmapped);
    struct client_origin origin = {.shares_loopback = same_netns && address_is_localhost(&unmapped),
                                   .substitute_address = address_to_ip_port(&unmapped),
                                   .arrival_ip = address_to_ip_port(local)};
    origin.arrival_ip.port = 0;
    /* A tunnel or service mesh hides the peer's address, so use 0.0.0.0. */
    if (!origin.shares_loopback && address_is_loopback(&unmapped))
        origin.substitute_address = (struct ip_port){.ip_len = 4};
    return origin;
}

struct caller client_origin_get_caller(const struct client_origin *origin,
                                       const struct ip_port *reported)
{
    if (origin->shares_loopback && client_is_on_localhost(reported))
        return (struct caller){};
    return (struct caller){.is_remote = true, .arrival_ip = origin->arrival_ip};
}

static bool is_routable(const struct ip_port *reported)
{
    struct address address = address_from_ip(reported->ip, reported->ip_len, 0);
    return reported->ip_len > 0 && !address_is_unspecified(&address) &&
           !address_is_loopback(&address);
}

struct ip_port client_address_translate(const struct client_origin *origin,
                                        const struct ip_port *reported)
{
    if (origin->shares_loopback ? reported->ip_len > 0 : is_routable(reported))
        return *reported;
    return ip_port_from_bytes(origin->substitute_address.ip, origin->substitute_address.ip_len,
                              reported->port);
}
