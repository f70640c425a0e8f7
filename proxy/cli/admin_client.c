/* cli/admin_client.c: the commands that call a running proxy's admin port. */
#include "admin/stream_query.h"
#include "base/cleanup.h"
#include "cli/commands.h"
#include "net/address.h"

#include <ctype.h>
#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

constexpr char DEFAULT_ADMIN[] = "127.0.0.1:9471";
constexpr int TIMEOUT_SECONDS = 5;
constexpr uint32_t DELAY_MAX_SECONDS = 3600;
constexpr size_t REPLY_MAX = MIB(64);
constexpr char CLEAR_SCREEN[] = "\033[H\033[2J";

static bool set_socket_timeouts(int fd)
{
    struct timeval timeout = {.tv_sec = TIMEOUT_SECONDS};
    if (setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout) != 0)
        return false;
    return setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout) == 0;
}

/* Returns -1 and sets errno on failure. */
static int connect_to(const struct sockaddr *address, socklen_t len)
{
    AUTO_CLOSE int fd = socket(address->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd >= 0 && set_socket_timeouts(fd) && connect(fd, address, len) == 0)
        return move_fd(&fd);
    if (errno == EINPROGRESS)
        errno = ETIMEDOUT;
    return -1;
}

static int open_connection(const struct endpoint *admin)
{
    struct address address;
    if (endpoint_to_address(admin, &address))
        return connect_to(&address.any, address_get_len(&address));

    struct addrinfo *found = nullptr;
    char port[8];
    int fd = -1;
    snprintf(port, sizeof port, "%u", admin->port);
    if (getaddrinfo(admin->host, port, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found) !=
        0) {
        errno = ENXIO;
        return -1;
    }
    for (const struct addrinfo *candidate = found; candidate != nullptr && fd < 0;
         candidate = candidate->ai_next)
        fd = connect_to(candidate->ai_addr, candidate->ai_addrlen);
    freeaddrinfo(found);
    return fd;
}

/* Uses HTTP/1.0, so that EOF delimits the reply. evhttp's client cannot use a Unix socket. */
static bool send_request(const struct endpoint *admin, const char *request, struct buffer *reply,
                         struct error *err)
{
    AUTO_CLOSE int fd = open_connection(admin);
    ssize_t received =
        fd >= 0 ? dprintf(fd, "%s HTTP/1.0\r\nContent-Length: 0\r\n\r\n", request) : -1;
    char block[4096];
    while (received > 0 && reply->len < REPLY_MAX) {
        received = read(fd, block, sizeof block);
        if (received > 0)
            buffer_append(reply, block, (size_t)received);
    }
    if (received == 0)
        return true;
    error_set(err, errno == EAGAIN ? ETIMEDOUT : errno, "cannot reach %s",
              endpoint_format(admin).text);
    error_add_hint(err, "is the proxy running, with that address as admin in [proxy]?");
    return false;
}

/* Prints `prefix` and the body of a 200 response, or else an error. Returns the exit status. */
static int print_response(const struct endpoint *admin, const char *request, const char *prefix)
{
    struct buffer reply = {};
    struct buffer text = {};
    struct error err;
    bool ok = send_request(admin, request, &reply, &err);
    const char *head = buffer_get_string(&reply);
    const char *body = strstr(head, "\r\n\r\n");
    if (ok && (body == nullptr || strncmp(head, "HTTP/1.", 7) != 0))
        ok = error_set(&err, 0, "%s is not a sidelane admin port", endpoint_format(admin).text);
    else if (ok && strncmp(head + 8, " 200", 4) != 0)
        ok = error_set(&err, 0, "%s returned%.4s: %.*s", endpoint_format(admin).text, head + 8,
                       (int)strcspn(body + 4, "\r\n\033"), body + 4);
    if (ok)
        buffer_printf(&text, "%s%s", prefix, body + 4);
    else
        fprintf(stderr, "sidelane: %s\n", err.text);
    buffer_free(&reply);
    return ok ? write_output(&text) : EXIT_FAILED;
}

static bool parse_admin_address(const struct command_line *line, struct endpoint *out,
                                struct error *err)
{
    return endpoint_parse(line->operand_count > 0 ? line->operands[0] : DEFAULT_ADMIN, out, err);
}

int command_status(const struct command_line *line)
{
    bool watch = command_line_get_option(line, "watch") != nullptr;
    bool json = command_line_get_option(line, "json") != nullptr;
    struct endpoint admin;
    struct error err;
    if (!parse_admin_address(line, &admin, &err))
        return report_usage_error(line, err.text);

    const char *request = json ? "GET /status" : "GET /status?format=table";
    const char *prefix = watch && !json && isatty(STDOUT_FILENO) ? CLEAR_SCREEN : "";
    int status = print_response(&admin, request, prefix);
    /* After one successful response, --watch continues across restarts of the proxy. */
    while (watch && status == EXIT_OK) {
        if (sleep(1) != 0)
            break;
        print_response(&admin, request, json || prefix[0] != '\0' ? prefix : "\n");
        status = ferror(stdout) ? EXIT_FAILED : EXIT_OK;
    }
    return status;
}

/* Converts the option "min-age" with the value "5m" to "&min_age=5m". */
static void append_parameter(struct buffer *query, const char *name, const char *value)
{
    buffer_printf(query, "&");
    for (const char *c = name; *c != '\0'; c++)
        buffer_printf(query, "%c", *c == '-' ? '_' : *c);
    buffer_printf(query, "=");
    for (const uint8_t *c = (const uint8_t *)value; *c != '\0'; c++)
        buffer_printf(query, isalnum(*c) ? "%c" : "%%%02X", *c);
}

static void format_streams_request(const struct command_line *line, struct buffer *out)
{
    buffer_printf(out, "%s?format=%s",
                  command_line_get_option(line, "end") != nullptr ? "POST /streams/end"
                                                                  : "GET /streams",
                  command_line_get_option(line, "json") != nullptr ? "json" : "table");
    for (size_t i = 0; i < line->option_count; i++) {
        const char *name = line->options[i].name;
        if (strcmp(name, "json") != 0)
            append_parameter(out, strcmp(name, "end") == 0 ? "id" : name, line->options[i].value);
    }
}

int command_streams(const struct command_line *line)
{
    struct endpoint admin;
    struct error err;
    if (!parse_admin_address(line, &admin, &err))
        return report_usage_error(line, err.text);

    struct buffer request = {};
    format_streams_request(line, &request);
    const char *text = buffer_get_string(&request);
    struct stream_query validated;
    int status = EXIT_FAILED;
    if (request.failed)
        fprintf(stderr, "sidelane: out of memory\n");
    else if (stream_query_parse(strchr(text, '?') + 1, &validated, &err))
        status = print_response(&admin, text, "");
    else
        status = report_usage_error(line, err.text);
    buffer_free(&request);
    return status;
}

int command_drain(const struct command_line *line)
{
    const char *delay = command_line_get_option(line, "after");
    uint32_t delay_seconds = 0;
    if (delay != nullptr && !parse_option_number(delay, DELAY_MAX_SECONDS, &delay_seconds))
        return report_usage_error(line, "--after takes 0 to 3600 seconds");
    struct endpoint admin;
    struct error err;
    if (!parse_admin_address(line, &admin, &err))
        return report_usage_error(line, err.text);
    sleep(delay_seconds);
    return print_response(&admin, "POST /drain", "");
}
