#include "net/socket.h"

#include "base/cleanup.h"
#include "net/fd_limit.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/sockios.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

/* SO_ORIGINAL_DST and IP6T_SO_ORIGINAL_DST, whose headers clash with the C library's. */
constexpr int ORIGINAL_DESTINATION = 80;

/* IP_LOCAL_PORT_RANGE, which older headers lack. */
constexpr int LOCAL_PORT_RANGE = 51;

/* With fewer open descriptors, setting that option costs more time than it saves. */
constexpr int PORT_RANGE_MIN_FD = 1024;

/* For self_connect_matches(): by local port, the latest connecting descriptor plus one, or 0. */
static _Atomic int fd_by_port[UINT16_MAX + 1];
static atomic_bool is_tracking_connects;

static void set_option(int fd, int level, int option, int value)
{
    (void)setsockopt(fd, level, option, &value, sizeof value);
}

static int open_socket(const struct address *address)
{
    int fd = socket(address->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd >= 0)
        socket_set_oob_inline(fd);
    return fd;
}

/* Prefers the first IPv4 address, since every client of "localhost" tries that one. */
static bool resolve_listen_address(const struct endpoint *endpoint, struct address *out,
                                   struct error *err)
{
    char port[8];
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM};
    struct addrinfo *found = nullptr;
    snprintf(port, sizeof port, "%u", endpoint->port);
    int status = getaddrinfo(endpoint->host, port, &hints, &found);
    if (status != 0)
        return error_set(err, 0, "cannot resolve %s: %s", endpoint->host, gai_strerror(status));

    const struct addrinfo *best = found;
    for (const struct addrinfo *entry = found; entry != nullptr; entry = entry->ai_next)
        if (entry->ai_family == AF_INET && best->ai_family != AF_INET)
            best = entry;
    if (best != nullptr)
        memcpy(out, best->ai_addr, min(best->ai_addrlen, sizeof *out));
    freeaddrinfo(found);
    return true;
}

static void remove_stale_socket(const struct address *address)
{
    struct stat info;
    if (lstat(address->local.sun_path, &info) != 0 || !S_ISSOCK(info.st_mode))
        return;
    int probe_fd = socket_connect(address);
    if (probe_fd >= 0)
        close(probe_fd);
    else if (errno == ECONNREFUSED)
        unlink(address->local.sun_path);
}

static int fail_listen(const struct endpoint *endpoint, int fd, struct error *err)
{
    int error_code = errno;
    cleanup_close_fd(&fd);
    error_set(err, error_code, "cannot listen on %s", endpoint_format(endpoint).text);
    return -1;
}

static int bind_socket(const struct endpoint *endpoint, bool reuse_port, struct error *err)
{
    struct address address;
    bool is_literal = endpoint_to_address(endpoint, &address);
    if (!is_literal && !resolve_listen_address(endpoint, &address, err))
        return -1;
    int fd = open_socket(&address);
    if (fd < 0)
        return fail_listen(endpoint, fd, err);
    if (endpoint_is_file(endpoint))
        remove_stale_socket(&address);
    if (endpoint->kind != ENDPOINT_UNIX) {
        socket_set_nodelay(fd);
        set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
        set_option(fd, SOL_SOCKET, SO_REUSEPORT, reuse_port);
    }
    return bind(fd, &address.any, address_get_len(&address)) == 0 ? fd
                                                                  : fail_listen(endpoint, fd, err);
}

int socket_bind_reuse_port(const struct endpoint *endpoint, struct error *err)
{
    return bind_socket(endpoint, true, err);
}

static int start_listening(const struct endpoint *endpoint, int fd, struct error *err)
{
    /* The kernel caps the backlog at net.core.somaxconn. */
    return listen(fd, INT32_MAX) == 0 ? fd : fail_listen(endpoint, fd, err);
}

int socket_listen(const struct endpoint *endpoint, bool reuse_port, struct error *err)
{
    int fd = bind_socket(endpoint, reuse_port, err);
    return fd >= 0 ? start_listening(endpoint, fd, err) : -1;
}

int socket_listen_for_clients(const struct endpoint *endpoint, bool reuse_port, mode_t mode,
                              struct error *err)
{
    int fd = bind_socket(endpoint, reuse_port, err);
    if (fd < 0)
        return -1;
    if (mode != 0 && !socket_set_file_mode(endpoint, mode, err)) {
        close(fd);
        return -1;
    }
    socket_set_reset_on_close(fd, true);
    return start_listening(endpoint, fd, err);
}

bool socket_set_file_mode(const struct endpoint *endpoint, mode_t mode, struct error *err)
{
    /* Another user with write access to the directory could have substituted a symbolic link. */
    if (fchmodat(AT_FDCWD, endpoint->host, mode, AT_SYMLINK_NOFOLLOW) == 0)
        return true;
    return error_set(err, errno, "cannot set the mode of %s", endpoint->host);
}

void socket_remove_file(const struct endpoint *endpoint)
{
    if (endpoint_is_file(endpoint))
        unlink(endpoint->host);
}

bool socket_is_self_connected(int fd, const struct address *address)
{
    if (address->any.sa_family == AF_UNIX)
        return false;
    struct address local = socket_get_local_address(fd);
    if (address_get_port(&local) != address_get_port(address))
        return false;
    /* A connection within this host is already established, so it has a remote address. */
    struct address remote = socket_get_remote_address(fd);
    if (!address_equal(&local, address) && !address_equal(&local, &remote))
        return false;
    socket_set_reset_on_close(fd, true); /* TIME_WAIT would keep the port in use */
    return true;
}

void socket_set_nodelay(int fd)
{
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
}

static bool start_connecting(int fd, const struct address *address)
{
    return fd >= 0 &&
           (connect(fd, &address->any, address_get_len(address)) == 0 || errno == EINPROGRESS);
}

int socket_connect(const struct address *address)
{
    AUTO_CLOSE int fd = open_socket(address);
    if (!start_connecting(fd, address))
        return -1;
    if (socket_is_self_connected(fd, address)) {
        errno = ECONNREFUSED;
        return -1;
    }
    socket_set_nodelay(fd);
    return move_fd(&fd);
}

/* connect() tries every even port before any odd one, which takes milliseconds once the even ones
 * are in use. Since Linux 6.8 a socket with its own port range uses both. The kernel clamps this
 * range to the system's. */
static void widen_port_range(int fd)
{
    uint32_t range = (uint32_t)UINT16_MAX << 16;
    (void)setsockopt(fd, IPPROTO_IP, LOCAL_PORT_RANGE, &range, sizeof range);
}

/* Both options let connections to different destinations share a port. */
static bool bind_source(int fd, const struct address *source)
{
    if (address_get_port(source) == 0)
        set_option(fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);
    else
        set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    return bind(fd, &source->any, address_get_len(source)) == 0;
}

int socket_connect_for_streams(const struct address *address, const struct address *source)
{
    AUTO_CLOSE int fd = fd_limit_enforce(open_socket(address), FD_CLASS_STREAM);
    if (fd >= PORT_RANGE_MIN_FD && address->any.sa_family != AF_UNIX)
        widen_port_range(fd);
    if (fd >= 0 && source != nullptr && !bind_source(fd, source))
        return -1;
    if (!start_connecting(fd, address))
        return -1;
    if (is_tracking_connects) {
        struct address local = socket_get_local_address(fd);
        if (address_get_port(&local) != 0)
            fd_by_port[address_get_port(&local)] = fd + 1;
    }
    return move_fd(&fd);
}

void self_connect_enable_tracking(void)
{
    is_tracking_connects = true;
}

/* The descriptor may have been closed and reused, but then its addresses do not match. */
bool self_connect_matches(const struct address *source, const struct address *destination)
{
    int fd = fd_by_port[address_get_port(source)] - 1;
    if (fd < 0)
        return false;
    struct address local = socket_get_local_address(fd);
    struct address remote = socket_get_remote_address(fd);
    return address_equal(&local, source) && address_equal(&remote, destination);
}

struct address socket_get_local_address(int fd)
{
    struct address found = {};
    socklen_t len = sizeof found;
    (void)getsockname(fd, &found.any, &len);
    address_unmap(&found);
    return found;
}

struct address socket_get_remote_address(int fd)
{
    struct address found = {};
    socklen_t len = sizeof found;
    (void)getpeername(fd, &found.any, &len);
    address_unmap(&found);
    return found;
}

struct address socket_get_original_dst(int fd, const struct address *source)
{
    struct address found = {};
    socklen_t len = sizeof found;
    int level = source->any.sa_family == AF_INET ? IPPROTO_IP : IPPROTO_IPV6;
    (void)getsockopt(fd, level, ORIGINAL_DESTINATION, &found, &len);
    return found;
}

int socket_get_error(int fd)
{
    int error_code = 0;
    socklen_t len = sizeof error_code;
    return getsockopt(fd, SOL_SOCKET, SO_ERROR, &error_code, &len) == 0 ? error_code : errno;
}

void socket_set_reset_on_close(int fd, bool enabled)
{
    struct linger linger = {.l_onoff = enabled, .l_linger = 0};
    (void)setsockopt(fd, SOL_SOCKET, SO_LINGER, &linger, sizeof linger);
}

void socket_set_oob_inline(int fd)
{
    set_option(fd, SOL_SOCKET, SO_OOBINLINE, 1);
}

size_t socket_get_unacked_bytes(int fd)
{
    /* After a reset SIOCOUTQ keeps its value, though nothing more can be delivered. */
    struct tcp_info info;
    socklen_t len = sizeof info;
    int bytes = 0;
    if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &len) != 0 || info.tcpi_state == TCP_CLOSE ||
        ioctl(fd, SIOCOUTQ, &bytes) != 0)
        return 0;
    return (size_t)bytes;
}

void socket_set_notsent_lowat(int fd, size_t bytes)
{
    set_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, (int)min(bytes, INT32_MAX));
}

bool socket_would_block(void)
{
    return errno == EAGAIN || errno == EINTR;
}
