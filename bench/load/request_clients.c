#include "base/clock.h"
#include "load.h"
#include "net/socket.h"

#include <err.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

constexpr int MAX_EVENTS = 256;

/* Well below any listener's backlog, because a dropped SYN delays a connection by a second. */
constexpr int MAX_CONNECTING = 64;

struct request_client {
    int fd; /* -1 between connections */
    uint64_t sent_at_ns;
    size_t echoed_bytes;
    uint8_t request[REQUEST_BYTES];
};

static void watch_socket(struct request_clients *clients, struct request_client *client,
                         int operation, uint32_t events)
{
    struct epoll_event event = {.events = events, .data.ptr = client};
    if (epoll_ctl(clients->epoll_fd, operation, client->fd, &event) != 0)
        err(1, "cannot watch descriptor %d with epoll", client->fd);
}

/* Returns false while the socket is still connecting. */
static bool send_request(const struct request_clients *clients, const struct request_client *client)
{
    if (send(client->fd, client->request, REQUEST_BYTES, MSG_NOSIGNAL) == REQUEST_BYTES)
        return true;
    /* NOLINTNEXTLINE(clang-analyzer-unix.Errno): a result that is not -1 fails in any case */
    if (errno != EAGAIN)
        err(1, "cannot send to %s", address_format(&clients->address).text);
    return false;
}

static void connect_client(struct request_clients *clients, struct request_client *client)
{
    client->fd = socket_connect(&clients->address);
    if (client->fd < 0)
        err(1, "cannot connect to %s", address_format(&clients->address).text);
    watch_socket(clients, client, EPOLL_CTL_ADD,
                 send_request(clients, client) ? EPOLLIN : EPOLLOUT);
}

/* Each request has different bytes, so a stale or misrouted reply fails verification. */
static void start_request(struct request_clients *clients, struct request_client *client,
                          uint64_t now_ns)
{
    memcpy(client->request, pattern_get_bytes(clients->request_count++ * REQUEST_BYTES),
           REQUEST_BYTES);
    client->request[0] = clients->mode;
    client->echoed_bytes = 0;
    client->sent_at_ns = now_ns;
    if (client->fd < 0)
        connect_client(clients, client);
    else if (!send_request(clients, client))
        watch_socket(clients, client, EPOLL_CTL_MOD, EPOLLOUT);
}

/* Returns true when the exchange is complete. The backend closes first, so TIME_WAIT stays on the
 * accepting side and a fast run does not exhaust the ephemeral ports. */
static bool read_reply(const struct request_clients *clients, struct request_client *client)
{
    uint8_t reply[REQUEST_BYTES + 1];
    size_t missing = REQUEST_BYTES - client->echoed_bytes;
    ssize_t len = recv(client->fd, reply, sizeof reply, 0);
    if (len < 0 && socket_would_block())
        return false;
    if (len < 0)
        err(1, "no reply from %s", address_format(&clients->address).text);
    if (len == 0 && (missing > 0 || clients->mode == MODE_ECHO))
        errx(1, "a connection ended early, with %zu reply bytes missing", missing);
    if (len == 0) {
        close(client->fd);
        client->fd = -1;
        return true;
    }
    if ((size_t)len > missing ||
        memcmp(reply, client->request + client->echoed_bytes, (size_t)len) != 0)
        errx(1, "wrong bytes in a reply");
    client->echoed_bytes += (size_t)len;
    return clients->mode == MODE_ECHO && client->echoed_bytes == REQUEST_BYTES;
}

/* Waits for events, and returns the number of clients that became idle. */
static size_t handle_events(struct request_clients *clients)
{
    struct epoll_event events[MAX_EVENTS];
    int ready = epoll_wait(clients->epoll_fd, events, MAX_EVENTS, REPLY_TIMEOUT_MS);
    if (ready == 0)
        errx(1, "no reply within %d ms", REPLY_TIMEOUT_MS);

    size_t idle = 0;
    for (int i = 0; i < ready; i++) {
        struct request_client *client = events[i].data.ptr;
        if (events[i].events & EPOLLOUT) {
            if (send_request(clients, client))
                watch_socket(clients, client, EPOLL_CTL_MOD, EPOLLIN);
        } else if (read_reply(clients, client)) {
            uint64_t now_ns = clock_now_ns();
            if (clients->deadline_ns != 0)
                histogram_add(&clients->latency_ns, now_ns - client->sent_at_ns);
            if (now_ns < clients->deadline_ns)
                start_request(clients, client, now_ns);
            else
                idle++;
        }
    }
    return idle;
}

void request_clients_connect(struct request_clients *clients)
{
    clients->clients = calloc(clients->count, sizeof *clients->clients);
    clients->epoll_fd = epoll_create1(0);
    if (clients->clients == nullptr || clients->epoll_fd < 0)
        err(1, "cannot set up %zu connections", clients->count);

    size_t started = 0;
    for (size_t completed = 0; completed < clients->count; completed += handle_events(clients)) {
        for (; started < min(clients->count, completed + MAX_CONNECTING); started++) {
            clients->clients[started].fd = -1;
            start_request(clients, &clients->clients[started], 0);
        }
    }
}

void request_clients_run(struct request_clients *clients, uint64_t deadline_ns)
{
    clients->deadline_ns = deadline_ns;
    for (size_t i = 0; i < clients->count; i++)
        start_request(clients, &clients->clients[i], clock_now_ns());
    /* Waiting for the last replies keeps a starved connection in the percentiles. */
    for (size_t idle = 0; idle < clients->count;)
        idle += handle_events(clients);
}
