/* tests/preload/random/io_steps.c: reads, writes, socket options and shutdown(). */
#include "steps.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>

void step_write(struct endpoint *endpoint)
{
    size_t free_bytes = UNREAD_BYTES_MAX - get_unread_bytes(get_peer(endpoint));
    if (endpoint->is_shut_down) {
        struct transfer transfer = plan_transfer_without_data(endpoint, true);
        EXPECT_ERRNO(transfer_call_once(&transfer), EPIPE);
    } else if (free_bytes > 0) {
        write_bytes(endpoint, choose_size(free_bytes));
    }
}

void step_read(struct endpoint *endpoint)
{
    size_t unread_bytes = get_unread_bytes(endpoint);
    if (unread_bytes > 0)
        read_bytes(endpoint, is_one_in(2) ? unread_bytes : choose_size(unread_bytes));
}

void step_round_trips(struct endpoint *endpoint)
{
    for (size_t count = choose_size(8); count > 0; count--) {
        step_write(endpoint);
        endpoint = get_peer(endpoint);
        read_all_bytes(endpoint);
    }
}

void step_read_without_data(struct endpoint *endpoint)
{
    read_all_bytes(endpoint);
    if (get_peer(endpoint)->is_shut_down) {
        expect_end_of_file(endpoint);
        return;
    }
    struct transfer transfer = plan_transfer_without_data(endpoint, false);
    bool has_timeout = transfer_is_blocking(&transfer);
    if (has_timeout)
        set_timeout(transfer.fd, SO_RCVTIMEO, 1);
    EXPECT_ERRNO(transfer_call_once(&transfer), EAGAIN);
    if (has_timeout)
        set_timeout(transfer.fd, SO_RCVTIMEO, 0);
}

void step_write_nothing(struct endpoint *endpoint)
{
    if (!endpoint->is_shut_down)
        EXPECT_RESULT(send(choose_descriptor(endpoint), "", 0, 0), 0);
}

static int get_option(int fd, int level, int name)
{
    int value = -1;
    REQUIRE(getsockopt(fd, level, name, &value, &(socklen_t){sizeof value}) == 0);
    return value;
}

void step_write_corked(struct endpoint *endpoint)
{
    set_option(endpoint->fd, IPPROTO_TCP, TCP_CORK, 1);
    for (size_t count = choose_size(4); count > 0; count--)
        step_write(endpoint);
    EXPECT_RESULT(get_option(endpoint->fd, IPPROTO_TCP, TCP_CORK), 1);
    set_option(endpoint->fd, IPPROTO_TCP, TCP_CORK, 0);
}

void step_toggle_blocking(struct endpoint *endpoint)
{
    int fd = choose_descriptor(endpoint);
    endpoint->is_nonblocking = !endpoint->is_nonblocking;
    if (is_one_in(2))
        set_blocking(fd, !endpoint->is_nonblocking);
    else
        EXPECT_RESULT(ioctl(fd, FIONBIO, &(int){endpoint->is_nonblocking}), 0);
    EXPECT_RESULT((fcntl(endpoint->fd, F_GETFL) & O_NONBLOCK) != 0, endpoint->is_nonblocking);
}

void step_set_option(struct endpoint *endpoint)
{
    static const struct {
        const char *name;
        size_t weight;
        int level, option, value;
    } options[] = {
        {"SO_KEEPALIVE", 100, SOL_SOCKET, SO_KEEPALIVE, 1},
        {"SO_SNDBUF", 100, SOL_SOCKET, SO_SNDBUF, 200 * KIB},
        {"SO_RCVBUF", 100, SOL_SOCKET, SO_RCVBUF, 200 * KIB},
        {"SO_OOBINLINE", 100, SOL_SOCKET, SO_OOBINLINE, 1},
        {"TCP_NODELAY", 100, IPPROTO_TCP, TCP_NODELAY, 1},
        {"TCP_KEEPIDLE", 100, IPPROTO_TCP, TCP_KEEPIDLE, 77},
        {"SO_RCVLOWAT", 20, SOL_SOCKET, SO_RCVLOWAT, 1},
    };
    auto entry = CHOOSE_ENTRY(options);
    int fd = choose_descriptor(endpoint);
    set_option(fd, entry->level, entry->option, entry->value);
    log_line("  %s = %d", entry->name, get_option(fd, entry->level, entry->option));
    EXPECT_RESULT(get_option(fd, SOL_SOCKET, SO_ERROR), 0);
}

void step_shutdown(struct endpoint *endpoint)
{
    if (endpoint->is_shut_down)
        return;
    EXPECT_RESULT(shutdown(choose_descriptor(endpoint), SHUT_WR), 0);
    endpoint->is_shut_down = true;
    record_edge(get_peer(endpoint));
}
