#include "socket/socket_options.h"

#include "base/lock.h"
#include "base/real.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

/* Older headers lack SO_TIMESTAMP_NEW and SO_TIMESTAMPNS_NEW. */
constexpr int OPTION_TIMESTAMP_NEW = 63;
constexpr int OPTION_TIMESTAMPNS_NEW = 64;

static const struct kernel_only_option {
    int level, name;
    int default_value;
} kernel_only_options[] = {
    {.level = SOL_SOCKET, .name = SO_RCVLOWAT, .default_value = 1},
    {.level = SOL_SOCKET, .name = SO_PEEK_OFF, .default_value = -1},
    {.level = SOL_SOCKET, .name = SO_TIMESTAMP},
    {.level = SOL_SOCKET, .name = SO_TIMESTAMPNS},
    {.level = SOL_SOCKET, .name = SO_TIMESTAMPING},
    {.level = SOL_SOCKET, .name = OPTION_TIMESTAMP_NEW},
    {.level = SOL_SOCKET, .name = OPTION_TIMESTAMPNS_NEW},
    {.level = IPPROTO_TCP, .name = TCP_REPAIR},
    /* Kernel TLS, whose encryption the rings would bypass. The value is a string. */
    {.level = IPPROTO_TCP, .name = TCP_ULP},
};

constexpr size_t KERNEL_ONLY_OPTION_COUNT =
    sizeof kernel_only_options / sizeof *kernel_only_options;

/* Returns `default_value` if getsockopt() fails. */
static int read_option(int fd, int level, int name, int default_value)
{
    int value = default_value;
    socklen_t len = sizeof value;
    SCOPED_CALL_GUARD;
    REAL(getsockopt)(fd, level, name, &value, &len);
    return value;
}

static void set_cork(int fd, int value)
{
    SCOPED_CALL_GUARD;
    REAL(setsockopt)(fd, IPPROTO_TCP, TCP_CORK, &value, sizeof value);
}

bool socket_is_tcp(int fd)
{
    return read_option(fd, SOL_SOCKET, SO_PROTOCOL, 0) == IPPROTO_TCP;
}

bool socket_option_requires_kernel(int level, int name)
{
    for (size_t i = 0; i < KERNEL_ONLY_OPTION_COUNT; i++)
        if (kernel_only_options[i].level == level && kernel_only_options[i].name == name)
            return true;
    return false;
}

bool socket_options_allow_rings(int fd)
{
    if (!socket_is_tcp(fd) || (REAL(fcntl)(fd, F_GETFL) & O_ASYNC) != 0)
        return false;
    for (size_t i = 0; i < KERNEL_ONLY_OPTION_COUNT; i++) {
        struct kernel_only_option option = kernel_only_options[i];
        if (read_option(fd, option.level, option.name, option.default_value) !=
            option.default_value)
            return false;
    }
    return true;
}

void socket_options_read_inq(struct socket_options *options, int fd)
{
    options->reports_unread_bytes = read_option(fd, IPPROTO_TCP, OPTION_TCP_INQ, 0) != 0;
}

void socket_options_on_attach(struct socket_options *options, int fd)
{
    *options = (struct socket_options){.corked = read_option(fd, IPPROTO_TCP, TCP_CORK, 0) != 0};
    socket_options_read_inq(options, fd);
    /* This also flushes data held by MSG_MORE, which the proxy must read before the up ring. */
    set_cork(fd, 0);
}

void socket_options_on_detach(struct socket_options *options, int fd)
{
    if (options->corked)
        set_cork(fd, 1);
    options->corked = false;
}

static struct timespec read_timeout(int fd, int name)
{
    struct timeval value = {};
    socklen_t len = sizeof value;
    REAL(getsockopt)(fd, SOL_SOCKET, name, &value, &len);
    return (struct timespec){.tv_sec = value.tv_sec, .tv_nsec = value.tv_usec * 1000};
}

bool socket_options_is_blocking(struct socket_options *options, int fd)
{
    if (!options->is_cached) {
        SCOPED_CALL_GUARD;
        options->nonblocking = (REAL(fcntl)(fd, F_GETFL) & O_NONBLOCK) != 0;
        if (!options->nonblocking) {
            options->receive_timeout = read_timeout(fd, SO_RCVTIMEO);
            options->send_timeout = read_timeout(fd, SO_SNDTIMEO);
        }
        options->is_cached = true;
    }
    return !options->nonblocking;
}

const struct timespec *socket_options_get_timeout(const struct socket_options *options,
                                                  bool writing)
{
    const struct timespec *timeout = writing ? &options->send_timeout : &options->receive_timeout;
    return timeout->tv_sec != 0 || timeout->tv_nsec != 0 ? timeout : nullptr;
}
