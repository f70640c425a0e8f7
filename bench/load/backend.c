#include "load.h"
#include "net/socket.h"

#include <err.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

constexpr int MAX_EVENTS = 256;

struct backend_connection {
    int fd;
    enum load_mode mode; /* 0 until the first byte arrives */
    size_t echoed_bytes;
};

static void close_connection(struct backend_connection *connection)
{
    close(connection->fd);
    free(connection);
}

static void *send_pattern(void *argument)
{
    struct backend_connection *connection = argument;
    uint64_t offset = 0;
    ssize_t sent = 0;
    while ((sent = send(connection->fd, pattern_get_bytes(offset), PATTERN_SPAN_BYTES,
                        MSG_NOSIGNAL)) > 0)
        offset += (uint64_t)sent;
    close_connection(connection);
    return nullptr;
}

/* Sends from a separate thread, so that it adds no latency to concurrent small requests. */
static void start_bulk(int epoll_fd, struct backend_connection *connection)
{
    pthread_t thread;
    if (epoll_ctl(epoll_fd, EPOLL_CTL_DEL, connection->fd, nullptr) != 0 ||
        fcntl(connection->fd, F_SETFL, 0) != 0 ||
        pthread_create(&thread, nullptr, send_pattern, connection) != 0)
        errx(1, "cannot start a bulk stream");
    pthread_detach(thread);
}

/* Returns false if the connection is finished. One request always fits in the send buffer. */
static bool echo_bytes(struct backend_connection *connection, const uint8_t *bytes, size_t len)
{
    connection->echoed_bytes += len;
    return send(connection->fd, bytes, len, MSG_NOSIGNAL) == (ssize_t)len &&
           (connection->mode == MODE_ECHO || connection->echoed_bytes < REQUEST_BYTES);
}

static void read_request(int epoll_fd, struct backend_connection *connection)
{
    uint8_t bytes[REQUEST_BYTES];
    ssize_t len = recv(connection->fd, bytes, sizeof bytes, 0);
    if (len < 0 && socket_would_block())
        return;
    if (len > 0 && connection->mode == 0)
        connection->mode = bytes[0];
    if (len > 0 && connection->mode == MODE_BULK)
        start_bulk(epoll_fd, connection);
    else if (len <= 0 || !echo_bytes(connection, bytes, (size_t)len))
        close_connection(connection);
}

static void watch_socket(int epoll_fd, int fd, struct backend_connection *connection)
{
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = connection};
    if (epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fd, &event) != 0)
        err(1, "cannot add descriptor %d to the epoll set", fd);
}

static void accept_all(int epoll_fd, int listener)
{
    int fd = -1;
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): the epoll set holds the pointer */
    while ((fd = accept4(listener, nullptr, nullptr, SOCK_NONBLOCK)) >= 0) {
        struct backend_connection *connection = calloc(1, sizeof *connection);
        if (connection == nullptr)
            err(1, "cannot allocate a connection");
        connection->fd = fd;
        watch_socket(epoll_fd, fd, connection);
    }
    if (!socket_would_block())
        err(1, "cannot accept");
}

[[noreturn]] void backend_serve(const struct endpoint *endpoint)
{
    struct error error;
    int listener = socket_listen(endpoint, false, &error);
    if (listener < 0)
        errx(1, "%s", error.text);
    int epoll_fd = epoll_create1(0);
    watch_socket(epoll_fd, listener, nullptr);
    for (;;) {
        struct epoll_event events[MAX_EVENTS];
        int ready = epoll_wait(epoll_fd, events, MAX_EVENTS, -1);
        for (int i = 0; i < ready; i++) {
            if (events[i].data.ptr == nullptr)
                accept_all(epoll_fd, listener);
            else
                read_request(epoll_fd, events[i].data.ptr);
        }
    }
}
