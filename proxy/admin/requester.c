#include "admin/requester.h"

#include "base/cleanup.h"
#include "net/proc_tcp.h"
#include "net/socket.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum socket_search {
    SOCKET_FOUND,
    SOCKET_ABSENT,
    SOCKET_SEARCH_FAILED /* errno is set */
};

/* `path` is the /proc/PID/fd of a process. */
static enum socket_search find_socket(const char *path, uint32_t inode)
{
    char expected[32];
    char target[sizeof expected];
    ssize_t expected_len = snprintf(expected, sizeof expected, "socket:[%u]", inode);
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *directory = fd >= 0 ? fdopendir(fd) : nullptr;
    if (directory == nullptr)
        return SOCKET_SEARCH_FAILED;
    int directory_fd = move_fd(&fd); /* closedir() closes it */
    const struct dirent *entry = nullptr;
    for (errno = 0; (entry = readdir(directory)) != nullptr; errno = 0)
        if (readlinkat(directory_fd, entry->d_name, target, sizeof target) == expected_len &&
            memcmp(target, expected, (size_t)expected_len) == 0)
            break;
    int error_code = errno;
    closedir(directory);
    errno = error_code;
    if (entry != nullptr)
        return SOCKET_FOUND;
    return error_code == 0 ? SOCKET_ABSENT : SOCKET_SEARCH_FAILED;
}

static bool reject_forwarded(struct error *err)
{
    return error_set(err, 0, "the proxy itself has forwarded this request");
}

/* Recording each backend socket instead would cost every stream a system call. */
static bool check_not_forwarded(uint32_t inode, const pid_t *predecessors, size_t predecessor_count,
                                struct error *err)
{
    enum socket_search result = find_socket("/proc/self/fd", inode);
    if (result == SOCKET_SEARCH_FAILED)
        return error_set(err, errno, "cannot read /proc/self/fd");
    for (size_t i = 0; i < predecessor_count && result != SOCKET_FOUND; i++) {
        char path[32];
        snprintf(path, sizeof path, "/proc/%d/fd", (int)predecessors[i]);
        result = find_socket(path, inode);
    }
    return result != SOCKET_FOUND || reject_forwarded(err);
}

static bool query_open_socket(int fd, struct sock_diag_peer *out, struct error *err)
{
    if (!sock_diag_query_peer(fd, out) && !proc_tcp_query_peer(fd, out))
        return error_set(err, 0, "neither sock_diag nor /proc/net/tcp has the client's socket");
    return !out->is_closed || error_set(err, 0, "the client has closed its socket");
}

static bool identify_tcp_client(int fd, const pid_t *predecessors, size_t predecessor_count,
                                struct requester *out, struct error *err)
{
    struct sock_diag_peer client;
    if (!query_open_socket(fd, &client, err))
        return false;
    out->uid = client.uid;
    /* The search misses a socket that a worker closes meanwhile, so query again after it. */
    return client.uid != geteuid() ||
           (check_not_forwarded(client.inode, predecessors, predecessor_count, err) &&
            query_open_socket(fd, &client, err));
}

static bool identify_unix_client(int fd, const pid_t *predecessors, size_t predecessor_count,
                                 struct requester *out, struct error *err)
{
    struct ucred client;
    socklen_t len = sizeof client;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &client, &len) != 0)
        return error_set(err, errno, "cannot read SO_PEERCRED");
    out->uid = client.uid;
    out->pid = client.pid;
    /* Every process of another PID namespace has the pid 0 here. */
    for (size_t i = 0; i < predecessor_count && client.pid != 0; i++)
        if (client.pid == predecessors[i])
            return reject_forwarded(err);
    return client.pid != getpid() || reject_forwarded(err);
}

bool requester_identify(int fd, const pid_t *predecessors, size_t predecessor_count,
                        struct requester *out, struct error *err)
{
    *out = (struct requester){.source = socket_get_remote_address(fd)};
    if (!address_is_localhost(&out->source))
        return error_set(err, 0, "the client is not on 127.0.0.1, ::1 or a Unix socket");
    return out->source.any.sa_family == AF_UNIX
               ? identify_unix_client(fd, predecessors, predecessor_count, out, err)
               : identify_tcp_client(fd, predecessors, predecessor_count, out, err);
}

bool requester_is_privileged(const struct requester *requester)
{
    return requester->uid == 0 || requester->uid == geteuid();
}

struct address_text requester_format(const struct requester *requester)
{
    struct address_text out;
    if (requester->source.any.sa_family == AF_UNIX)
        snprintf(out.text, sizeof out.text, "user %u, process %d", requester->uid,
                 (int)requester->pid);
    else
        snprintf(out.text, sizeof out.text, "user %u from %.64s", requester->uid,
                 address_format(&requester->source).text);
    return out;
}
