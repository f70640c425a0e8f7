/* cli/check.c: the check and reference commands. */
#include "cli/commands.h"
#include "config/capture_rules.h"
#include "server/worker/process_state.h"

#include <stdio.h>
#include <sys/stat.h>

/* A configuration is often checked on a host without its credentials, so an unreadable file is
 * only a warning. Invalid content is an error. */
static bool check_credentials(const struct config *config, const char *path)
{
    struct credentials *credentials = nullptr;
    struct error err;
    if (process_state_load_credentials(&config->proxy, &credentials, &err)) {
        credentials_free(credentials);
        return true;
    }
    if (err.code != 0)
        fprintf(stderr, "%s: warning: %s; sidelane run needs that file\n", path, err.text);
    else
        fprintf(stderr, "%s:%u: %s\n", path, config->credentials_line, err.text);
    return err.code != 0;
}

/* Warns if a captured range is balanced over several peers, or over a name that may resolve to
 * several. Single captured addresses usually belong to one service, whose peers are equivalent. */
static void warn_about_balanced_capture(const struct config_route *route, const char *path)
{
    const struct config_endpoints *peers = &route->peers;
    if (peers->count == 0 || (peers->count == 1 && peers->items[0].kind != ENDPOINT_NAME))
        return;
    for (size_t i = 0; i < route->captures.count; i++) {
        const struct address_range *range = &route->captures.items[i];
        if (!capture_has_multiple_addresses(range))
            continue;
        fprintf(stderr,
                "%s: warning: route %s balances the addresses of %s/%u that are not in peer over "
                "all its peers; if each is a server of its own, use peer_port instead of peer\n",
                path, route->name, endpoint_from_ip_address(&range->base).host, range->prefix_bits);
        return;
    }
}

static void warn_about_unix_server(const char *section, const char *name,
                                   const struct endpoint *server, const char *hint,
                                   const char *path)
{
    if (server->kind == ENDPOINT_UNIX)
        fprintf(stderr,
                "%s: warning: %s %s: %s sees every caller as local, so remote ones get whatever it "
                "grants to this proxy's user; %s\n",
                path, section, name, endpoint_format(server).text, hint);
}

static void warn_about_unix_backends(const struct config_service *service, const char *path)
{
    if (service->source_address == CONFIG_SOURCE_LOOPBACK)
        return;
    for (size_t i = 0; i < service->backends.count; i++)
        warn_about_unix_server(
            "service", service->name, &service->backends.items[i],
            "use a TCP backend, or set source_address = loopback if that is intended", path);
}

static void warn_about_open_route(const struct config_route *route, const char *path)
{
    if (endpoint_is_loopback(&route->listen))
        return;
    fprintf(stderr,
            "%s: warning: route %s listens on %s, so any host that can reach that address can "
            "use it with this proxy's credentials; listen on loopback unless that is intended\n",
            path, route->name, endpoint_format(&route->listen).text);
    warn_about_unix_server("route", route->name, &route->fallback.endpoint, "use a TCP fallback",
                           path);
}

/* Group access is no cause for a warning: it is how a file of root is shared with the proxy. */
static void warn_about_readable_secret(const char *key, const char *file, const char *path)
{
    struct stat info;
    if (file != nullptr && stat(file, &info) == 0 && (info.st_mode & S_IROTH) != 0)
        fprintf(stderr,
                "%s: warning: %s %s has mode %04o, so other users can read it; use chmod o-r\n",
                path, key, file, info.st_mode & ALLPERMS);
}

static void print_warnings(const struct config *config, const char *path)
{
    warn_about_readable_secret("secret_file", config->proxy.secret_file, path);
    warn_about_readable_secret("old_secret_file", config->proxy.old_secret_file, path);
    warn_about_readable_secret("key_file", config->proxy.key_file, path);
    for (size_t i = 0; i < config->route_count; i++) {
        warn_about_open_route(&config->routes[i], path);
        warn_about_balanced_capture(&config->routes[i], path);
    }
    for (size_t i = 0; i < config->service_count; i++)
        warn_about_unix_backends(&config->services[i], path);
}

int command_check(const struct command_line *line)
{
    const char *path = line->operands[0];
    struct error err;
    struct config *config = config_load(path, &err);
    if (config == nullptr) {
        fprintf(stderr, "%s\n", err.text);
        return EXIT_USAGE;
    }

    int status = EXIT_USAGE;
    if (check_credentials(config, path)) {
        print_warnings(config, path);
        struct buffer text = {};
        config_print(config, &text);
        status = write_output(&text);
    }
    config_free(config);
    return status;
}

int command_reference(const struct command_line *)
{
    struct buffer text = {};
    config_print_reference(&text);
    return write_output(&text);
}
