#include "socket/socket_transfer.h"

#include "base/process.h"
#include "base/real.h"
#include "socket/descriptor.h"
#include "socket/tracked_socket.h"

#include <dirent.h>
#include <sys/syscall.h>

/* A position among the SCM_RIGHTS descriptors of `message`. The other fields start zeroed. */
struct rights_cursor {
    const struct msghdr *message;
    struct cmsghdr *header;
    size_t offset;
};

static bool has_more_rights(const struct rights_cursor *cursor)
{
    const struct cmsghdr *header = cursor->header;
    const char *end = (const char *)cursor->message->msg_control + cursor->message->msg_controllen;
    return header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_RIGHTS &&
           header->cmsg_len <= (size_t)(end - (const char *)header) &&
           CMSG_LEN(cursor->offset) + sizeof(int) <= header->cmsg_len;
}

/* Returns false after the last descriptor. */
static bool read_next_fd(struct rights_cursor *cursor, int *fd)
{
    if (cursor->header == nullptr && cursor->message->msg_control != nullptr)
        cursor->header = CMSG_FIRSTHDR(cursor->message);
    while (cursor->header != nullptr && !has_more_rights(cursor)) {
        cursor->header = CMSG_NXTHDR((struct msghdr *)cursor->message, cursor->header);
        cursor->offset = 0;
    }
    if (cursor->header == nullptr)
        return false;
    memcpy(fd, (const char *)cursor->header + CMSG_LEN(cursor->offset), sizeof *fd);
    cursor->offset += sizeof *fd;
    return true;
}

void socket_transfer_prepare_send(int unix_fd, const struct msghdr *message)
{
    struct rights_cursor cursor = {.message = message};
    struct socket_recipient recipient = {.kind = RECIPIENT_UNIX_SOCKET};
    for (int fd = -1; read_next_fd(&cursor, &fd);) {
        tracked_sockets_disable_epoll_set(fd);
        if (recipient.id == 0 && tracked_socket_is_active(fd))
            recipient = socket_recipient_for_send(unix_fd);
        tracked_socket_prepare_transfer(fd, recipient);
    }
}

static void log_unknown_holders(int fd)
{
    process_log_debug("descriptor %d stays on its socket: the library cannot tell which other "
                      "processes have it open",
                      fd);
}

void socket_transfer_record_receive(int unix_fd, const struct msghdr *message, int flags)
{
    struct rights_cursor cursor = {.message = message};
    for (int fd = -1; read_next_fd(&cursor, &fd);) {
        if (!descriptor_prepare_tracking(fd) || !socket_is_tcp(fd))
            continue;
        if ((flags & MSG_PEEK) == 0 &&
            tracked_socket_add_transferred(fd, socket_recipient_for_receive(unix_fd)))
            continue;
        socket_holders_mark_unknown(&(struct socket_holders){.has_records = true}, fd);
        log_unknown_holders(fd);
    }
}

static void transfer_inheritable_sockets(enum recipient_kind kind)
{
    SCOPED_CALL_GUARD;
    for (int fd = 0; fd < tracked_sockets_get_fd_limit(); fd++)
        if (tracked_socket_is_active(fd) && REAL(fcntl)(fd, F_GETFD) == 0)
            tracked_socket_prepare_transfer(
                fd, (struct socket_recipient){.kind = kind, .id = (uint32_t)getpid()});
}

void socket_transfer_prepare_exec(void)
{
    transfer_inheritable_sockets(RECIPIENT_EXECUTED);
}

void socket_transfer_prepare_spawn(void)
{
    transfer_inheritable_sockets(RECIPIENT_SPAWNED);
}

/* `name` is that of an entry in /proc/self/fd. */
static void record_inherited_fd(const char *name)
{
    int fd = 0;
    for (; *name >= '0' && *name <= '9'; name++)
        fd = fd * 10 + (*name - '0');
    if (fd <= STDERR_FILENO || !socket_is_tcp(fd) || !descriptor_prepare_tracking(fd))
        return;
    struct socket_recipient executed = {.kind = RECIPIENT_EXECUTED, .id = (uint32_t)process.pid};
    struct socket_recipient spawned = {.kind = RECIPIENT_SPAWNED, .id = (uint32_t)getppid()};
    if (!tracked_socket_add_transferred(fd, executed) &&
        !tracked_socket_add_transferred(fd, spawned))
        log_unknown_holders(fd);
}

/* opendir() would allocate. */
void socket_transfer_record_inherited(void)
{
    SCOPED_CALL_GUARD;
    int directory = (int)REAL(syscall)(SYS_openat, AT_FDCWD, "/proc/self/fd", O_RDONLY | O_CLOEXEC);
    if (directory < 0)
        return;
    alignas(struct dirent) char entries[4096];
    for (long len; (len = REAL(syscall)(SYS_getdents64, directory, entries, sizeof entries)) > 0;) {
        for (long offset = 0; offset < len;) {
            const struct dirent *entry = (const struct dirent *)(entries + offset);
            record_inherited_fd(entry->d_name);
            offset += entry->d_reclen;
        }
    }
    REAL(close)(directory);
}
