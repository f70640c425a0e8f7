/* config/capture_rules.h: the rules that keep a captured address from reaching the server of
 * another address or port. A service has the same backends whichever port was dialled. */
#pragma once
#include "config/config.h"

bool capture_has_multiple_addresses(const struct address_range *range);

/* True if a local client reaches `listen` itself at `address`. A route may list that in `capture`,
 * and it is then not the address of a server. */
bool capture_is_listener_address(const struct endpoint *listen, const struct address *address);

/* Fails if `route` captures several ports, unless each address is served by its own peer. */
[[nodiscard]] bool capture_rules_check_ports(const struct config_route *route, struct error *err);

/* Fails if one fixed fallback would replace several servers. */
[[nodiscard]] bool capture_rules_check_fallback(const struct config_route *route,
                                                struct error *err);

/* Fails if two ports of one address lead to the same service of the same peers. It then sets
 * *invalid to the later route, or to nullptr when out of memory. */
[[nodiscard]] bool capture_rules_check_overlaps(const struct config *config,
                                                const struct config_route **invalid,
                                                struct error *err);
