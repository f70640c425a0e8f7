#include "server/nft_fingerprint.h"

#include "base/cleanup.h"

#include <endian.h>
#include <inttypes.h>

static uint64_t hash_listener(const struct config_route *route)
{
    return hash_number(hash_string(HASH_SEED, "sidelane"), route->listen.port);
}

static uint64_t hash_rule(const struct config_route *route, const struct address_range *range)
{
    uint64_t hash = hash_string(hash_listener(route), route->listen.host);
    return hash_string(hash_number(hash, range->prefix_bits), address_format(&range->base).text);
}

/* Independent of the order of the rules. */
static uint64_t hash_all_rules(const struct config *config)
{
    uint64_t sum = 0;
    for (size_t r = 0; r < config->route_count; r++)
        for (size_t i = 0; i < config->routes[r].captures.count; i++) {
            uint64_t hash = hash_rule(&config->routes[r], &config->routes[r].captures.items[i]);
            sum += hash_bytes(HASH_SEED, &hash, sizeof hash);
        }
    return sum;
}

void nft_fingerprint_append_chain(const struct config *config, struct buffer *out)
{
    /* A NAT chain would see only the first datagram of a flow. */
    buffer_printf(out,
                  "\tchain fingerprint {\n"
                  "\t\ttype filter hook output priority -110; policy accept;\n"
                  "\t\tudp length 16 ip daddr 127.0.0.1 @th,64,64 { 0x%016" PRIx64,
                  hash_all_rules(config));
    for (size_t r = 0; r < config->route_count; r++) {
        const struct config_route *route = &config->routes[r];
        if (route->captures.count > 0)
            buffer_printf(out, ", 0x%016" PRIx64, hash_listener(route));
        for (size_t i = 0; i < route->captures.count; i++)
            buffer_printf(out, ", 0x%016" PRIx64, hash_rule(route, &route->captures.items[i]));
    }
    buffer_printf(out, " } drop\n\t}\n");
}

/* Returns a UDP socket that is connected to itself, or -1. */
static int open_probe_socket(void)
{
    struct address address = {.v4 = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}}};
    socklen_t len = sizeof address.v4;
    AUTO_CLOSE int fd = socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0 || bind(fd, &address.any, len) != 0 || getsockname(fd, &address.any, &len) != 0 ||
        connect(fd, &address.any, len) != 0)
        return -1;
    return move_fd(&fd);
}

static bool is_installed(int probe_fd, uint64_t hash)
{
    uint64_t payload = htobe64(hash);
    return send(probe_fd, &payload, sizeof payload, 0) < 0 && errno == EPERM;
}

static bool has_captures(const struct config *config)
{
    for (size_t r = 0; config != nullptr && r < config->route_count; r++)
        if (config->routes[r].captures.count > 0)
            return true;
    return false;
}

static bool has_installed_listener(int probe_fd, const struct config *config)
{
    for (size_t r = 0; config != nullptr && r < config->route_count; r++)
        if (config->routes[r].captures.count > 0 &&
            is_installed(probe_fd, hash_listener(&config->routes[r])))
            return true;
    return false;
}

static bool report_difference(int probe_fd, const struct config *config, struct error *err)
{
    for (size_t r = 0; r < config->route_count; r++) {
        const struct config_route *route = &config->routes[r];
        for (size_t i = 0; i < route->captures.count; i++) {
            const struct address_range *range = &route->captures.items[i];
            if (!is_installed(probe_fd, hash_rule(route, range)))
                return error_set(err, 0,
                                 "the nftables rules do not redirect %s/%u port %u to route %.60s, "
                                 "so programs without the library may bypass it",
                                 endpoint_from_ip_address(&range->base).host, range->prefix_bits,
                                 address_get_port(&range->base), route->name);
        }
    }
    return error_set(err, 0, "the nftables rules redirect ranges that no route captures");
}

bool nft_fingerprint_verify(const struct config *config, const struct config *previous,
                            struct error *err)
{
    if (!has_captures(config) && !has_captures(previous))
        return true;
    AUTO_CLOSE int fd = open_probe_socket();
    if (fd < 0 || is_installed(fd, hash_all_rules(config)) ||
        (!has_installed_listener(fd, config) && !has_installed_listener(fd, previous)))
        return true;
    report_difference(fd, config, err);
    error_add_hint(err, "run `sidelane capture %s`, or recreate the pod",
                   has_captures(config) ? "install" : "remove");
    return false;
}
