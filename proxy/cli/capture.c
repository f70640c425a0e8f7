/* cli/capture.c: the capture command. It converts the routes' capture ranges to one nftables table
 * and runs the nft program on it, so that the proxy links no firewall library. */
#include "base/cleanup.h"
#include "cli/commands.h"
#include "config/config.h"
#include "server/nft_fingerprint.h"

#include <arpa/inet.h>
#include <errno.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

constexpr uint32_t IMAGE_UID = 65532; /* the proxy's user in the container image */
constexpr int LONGEST_PREFIX_BITS = 128;

/* Declaring the table first lets the deletion succeed when there is none. nft applies a script
 * as one transaction, so every connection sees either the old rules or the new ones. */
constexpr char DROP_TABLE[] = "table inet sidelane\ndelete table inet sidelane\n";

struct capture_request {
    const char *action, *path;
    uint32_t uid, gid;
    bool has_uid, has_gid;
};

/* `text` is the value of `option`, or nullptr if that is absent. */
static bool parse_id(const char *option, const char *id_kind, const char *text, uint32_t *out,
                     struct error *err)
{
    if (text == nullptr || parse_option_number(text, UINT32_MAX - 1, out))
        return true;
    return error_set(err, 0, "%s takes the numeric id of the proxy's %s, not '%s'", option, id_kind,
                     text);
}

static bool parse_request(const struct command_line *line, struct capture_request *out,
                          struct error *err)
{
    const char *uid = command_line_get_option(line, "uid");
    const char *gid = command_line_get_option(line, "gid");
    *out = (struct capture_request){.action = line->operand_count > 0 ? line->operands[0] : "",
                                    .path = line->operand_count > 1 ? line->operands[1] : nullptr,
                                    .uid = IMAGE_UID,
                                    .has_uid = uid != nullptr,
                                    .has_gid = gid != nullptr};
    bool is_remove = strcmp(out->action, "remove") == 0;
    if (!is_remove && strcmp(out->action, "install") != 0 && strcmp(out->action, "print") != 0)
        return error_set(err, 0, "expected install, remove or print");
    if (!is_remove && out->path == nullptr)
        return error_set(err, 0, "expected a file");
    return parse_id("--uid", "user", uid, &out->uid, err) &&
           parse_id("--gid", "group", gid, &out->gid, err);
}

static bool append_rule(struct buffer *out, const struct config_route *route,
                        const struct address_range *range, struct error *err)
{
    int family = range->base.any.sa_family;
    struct address target;
    if (!endpoint_get_connect_address(&route->listen, family, &target))
        return error_set(err, 0,
                         "route %s captures %s, which its listener %s cannot accept; listen on "
                         "%s:PORT, or on [::]:PORT for both families",
                         route->name, address_format(&range->base).text,
                         endpoint_format(&route->listen).text,
                         family == AF_INET ? "127.0.0.1" : "[::1]");

    const uint8_t *ip = nullptr;
    char text[INET6_ADDRSTRLEN];
    const char *protocol = family == AF_INET ? "ip" : "ip6";
    (void)address_get_ip(&range->base, &ip);
    buffer_printf(out, "\t\t%s daddr %s/%u tcp dport %u counter dnat %s to %s\n", protocol,
                  inet_ntop(family, ip, text, sizeof text), range->prefix_bits,
                  address_get_port(&range->base), protocol, address_format(&target).text);
    return true;
}

static bool append_rules_of_prefix(struct buffer *out, const struct config *config, unsigned bits,
                                   struct error *err)
{
    for (size_t r = 0; r < config->route_count; r++) {
        const struct config_route *route = &config->routes[r];
        for (size_t i = 0; i < route->captures.count; i++) {
            const struct address_range *range = &route->captures.items[i];
            if (range->prefix_bits != bits)
                continue;
            if (!append_rule(out, route, range, err))
                return false;
        }
    }
    return true;
}

static bool append_table(struct buffer *out, const struct config *config,
                         const struct capture_request *request, struct error *err)
{
    /* The priority precedes the NAT chains of kube-proxy and Docker, which use -100. */
    buffer_printf(out,
                  "table inet sidelane {\n\tchain capture {\n"
                  "\t\ttype nat hook output priority -110; policy accept;\n"
                  "\t\tmeta skuid %u ",
                  request->uid);
    if (request->has_gid)
        buffer_printf(out, "meta skgid %u ", request->gid);
    buffer_printf(out, "return\n");
    size_t len_without_rules = out->len;

    /* The first match wins, so emit the longest prefix first, as the router orders them. */
    for (int bits = LONGEST_PREFIX_BITS; bits >= 0; bits--)
        if (!append_rules_of_prefix(out, config, (unsigned)bits, err))
            return false;
    if (out->len == len_without_rules && !out->failed)
        return error_set(err, 0, "no route has a capture key");
    buffer_printf(out, "\t}\n");
    nft_fingerprint_append_chain(config, out);
    buffer_printf(out, "}\n");
    return true;
}

static bool is_captured(const struct config *config, const struct endpoint *endpoint)
{
    struct address address;
    if (!endpoint_to_address(endpoint, &address))
        return false;
    for (size_t r = 0; r < config->route_count; r++)
        for (size_t i = 0; i < config->routes[r].captures.count; i++)
            if (address_range_contains(&config->routes[r].captures.items[i], &address))
                return true;
    return false;
}

/* Whether a peer at an address of the route's ranges would be dialled on a captured port. */
static bool captures_peer_port(const struct config *config, const struct config_route *route)
{
    for (size_t i = 0; route->peer_port != 0 && i < route->captures.count; i++) {
        struct endpoint peer = endpoint_from_ip_address(&route->captures.items[i].base);
        peer.port = (uint16_t)route->peer_port;
        if (is_captured(config, &peer))
            return true;
    }
    return false;
}

/* Returns a backend or peer in a captured range, or nullptr. */
static const struct endpoint *find_captured_target(const struct config *config)
{
    for (size_t s = 0; s < config->service_count; s++)
        for (size_t i = 0; i < config->services[s].backends.count; i++)
            if (is_captured(config, &config->services[s].backends.items[i]))
                return &config->services[s].backends.items[i];
    for (size_t r = 0; r < config->route_count; r++)
        for (size_t i = 0; i < config->routes[r].peers.count; i++)
            if (is_captured(config, &config->routes[r].peers.items[i]))
                return &config->routes[r].peers.items[i];
    return nullptr;
}

/* The rules identify the proxy's own connections only by uid. Require --uid wherever a wrong
 * default would redirect them back to the proxy. */
static bool check_no_loop(const struct config *config, const struct capture_request *request,
                          struct error *err)
{
    if (request->has_uid)
        return true;
    for (size_t r = 0; r < config->route_count; r++)
        if (captures_peer_port(config, &config->routes[r]))
            return error_set(err, 0,
                             "the peer_port of route %s is itself captured; name the proxy's user "
                             "with --uid, so that its connections do not loop",
                             config->routes[r].name);
    const struct endpoint *target = find_captured_target(config);
    if (target == nullptr)
        return true;
    return error_set(err, 0,
                     "the proxy itself dials %s, which is captured; name the proxy's user with "
                     "--uid, so that its connections do not loop",
                     endpoint_format(target).text);
}

/* The proxy detects a fallback that connects to itself, so a wrong uid only disables the fallback.
 */
static void warn_about_fallbacks(const struct config *config, const struct capture_request *request)
{
    for (size_t r = 0; !request->has_uid && r < config->route_count; r++) {
        const struct config_route *route = &config->routes[r];
        if (!route->fallback.direct && !is_captured(config, &route->fallback.endpoint))
            continue;
        fprintf(stderr,
                "%s: warning: route %s falls back to an address that is captured, which works only "
                "if the proxy runs as user %u; name another with --uid\n",
                request->path, route->name, request->uid);
        return;
    }
}

/* Prints errors in request->path to stderr. */
static bool append_file_rules(struct buffer *out, const struct capture_request *request)
{
    struct error err = {};
    struct config *config = config_load(request->path, &err);
    if (config == nullptr) {
        fprintf(stderr, "%s\n", err.text);
        return false;
    }
    bool ok = check_no_loop(config, request, &err);
    if (ok)
        ok = append_table(out, config, request, &err);
    if (ok)
        warn_about_fallbacks(config, request);
    else
        fprintf(stderr, "%s: %s\n", request->path, err.text);
    config_free(config);
    return ok;
}

static bool run_nft(int script_fd, struct error *err)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", script_fd);
    char *arguments[] = {"nft", "-f", path, nullptr};
    pid_t child = 0;
    int code = posix_spawnp(&child, arguments[0], nullptr, nullptr, arguments, environ);
    if (code != 0) {
        error_set(err, code, "cannot run nft");
        error_add_hint(err, "install nftables, and have its directory in PATH");
        return false;
    }

    int status = 0;
    if (waitpid(child, &status, 0) < 0)
        return error_set(err, errno, "cannot wait for nft");
    if (status == 0)
        return true;
    return error_set(err, 0,
                     "nft failed, and no rule has changed; capture needs "
                     "CAP_NET_ADMIN and a kernel with nftables NAT");
}

static bool apply_script(const struct buffer *script, struct error *err)
{
    AUTO_CLOSE int fd = memfd_create("sidelane.nft", 0); /* no MFD_CLOEXEC: nft reads it */
    if (fd < 0 || script->failed || write(fd, script->data, script->len) != (ssize_t)script->len)
        return error_set(err, errno, "cannot write the rules to a memfd");
    return run_nft(fd, err);
}

static int execute_request(const struct capture_request *request, struct buffer *script)
{
    /* Removal does not read the file, so that it works even if the file is invalid or missing. */
    if (strcmp(request->action, "remove") != 0 && !append_file_rules(script, request))
        return EXIT_USAGE;
    if (strcmp(request->action, "print") == 0)
        return write_output(script);
    struct error err;
    if (apply_script(script, &err))
        return EXIT_OK;
    fprintf(stderr, "sidelane capture: %s\n", err.text);
    return EXIT_FAILED;
}

int command_capture(const struct command_line *line)
{
    struct capture_request request;
    struct error err;
    if (!parse_request(line, &request, &err))
        return report_usage_error(line, err.text);

    struct buffer script = {};
    buffer_append(&script, DROP_TABLE, strlen(DROP_TABLE));
    int status = execute_request(&request, &script);
    buffer_free(&script);
    return status;
}
