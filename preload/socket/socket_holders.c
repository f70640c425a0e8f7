#include "socket/socket_holders.h"

#include "base/deadline.h"
#include "base/lock.h"
#include "base/process.h"
#include "base/real.h"
#include "base/sock_diag.h"

#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <linux/unix_diag.h>
#include <sys/stat.h>
#include <sys/syscall.h>

/* A record is a read lock on one byte. From the top, its offset consists of a set bit, the kind,
 * the id, a nonce, a clear bit that keeps locks from merging, and the `accepted` flag. */
constexpr off_t RECORDS_START = (off_t)1 << 62;
constexpr int KIND_SHIFT = 58;
constexpr int ID_SHIFT = 26;
constexpr int NONCE_SHIFT = 2;
constexpr off_t ID_RANGE = (off_t)1 << ID_SHIFT;

/* The kinds of records beside those of enum recipient_kind. */
constexpr unsigned KIND_UNKNOWN_HOLDER = 0;
constexpr unsigned KIND_HOLDER = RECIPIENT_UNIX_SOCKET + 1;
constexpr unsigned KIND_VFORK_PARENT = KIND_HOLDER + 1;

/* A recipient without the library never redeems its token. Without a limit, a listener that such
 * programs inherit would accumulate locks, which cost kernel memory and a linear search. */
constexpr int PENDING_TOKENS_MAX = 16;

static off_t get_offset(unsigned kind, uint32_t id)
{
    return RECORDS_START | (off_t)kind << KIND_SHIFT | (off_t)id << ID_SHIFT;
}

static off_t get_process_offset(unsigned kind)
{
    return get_offset(kind, (uint32_t)process.pid);
}

static bool set_lock(int fd, int command, short type, off_t offset)
{
    SCOPED_CALL_GUARD;
    return REAL(fcntl)(fd, command,
                       &(struct flock){.l_type = type, .l_start = offset, .l_len = 1}) == 0;
}

static bool add_record(int fd, off_t offset)
{
    return set_lock(fd, F_OFD_SETLK, F_RDLCK, offset);
}

static bool add_holder(int fd)
{
    return set_lock(fd, F_SETLK, F_RDLCK, get_process_offset(KIND_HOLDER));
}

static bool replace_token_with_holder(int fd, off_t token)
{
    return add_holder(fd) && set_lock(fd, F_OFD_SETLK, F_UNLCK, token);
}

/* Returns the offset of a lock in the range, 0 if there is none, or -1 on failure. F_GETLK ignores
 * this process's holder lock, and F_OFD_GETLK ignores tokens. A `len` of 0 has no end. */
static off_t find_lock(int fd, int command, off_t offset, off_t len)
{
    SCOPED_CALL_GUARD;
    struct flock lock = {.l_type = F_WRLCK, .l_start = offset, .l_len = len};
    if (REAL(fcntl)(fd, command, &lock) != 0)
        return -1;
    if (lock.l_type == F_UNLCK)
        return 0;
    return lock.l_start >= offset ? lock.l_start : -1;
}

struct socket_recipient socket_recipient_for_receive(int unix_fd)
{
    SCOPED_CALL_GUARD;
    struct stat info = {};
    REAL(syscall)(SYS_fstat, unix_fd, &info); /* glibc exports fstat() only since 2.33 */
    return (struct socket_recipient){.kind = RECIPIENT_UNIX_SOCKET, .id = (uint32_t)info.st_ino};
}

struct socket_recipient socket_recipient_for_send(int unix_fd)
{
    SCOPED_CALL_GUARD;
    struct {
        struct nlmsghdr header;
        struct unix_diag_req body;
    } request = {.header = {.nlmsg_len = sizeof request,
                            .nlmsg_type = SOCK_DIAG_BY_FAMILY,
                            .nlmsg_flags = NLM_F_REQUEST},
                 .body = {.sdiag_family = AF_UNIX,
                          .udiag_ino = socket_recipient_for_receive(unix_fd).id,
                          .udiag_show = UDIAG_SHOW_PEER,
                          .udiag_cookie = {UINT32_MAX, UINT32_MAX}}};
    struct {
        struct nlmsghdr header;
        struct unix_diag_msg body;
        struct nlattr attribute;
        uint32_t peer_inode;
    } response = {};
    bool has_peer = sock_diag_query(&request.header, &response.header, sizeof response) &&
                    response.attribute.nla_type == UNIX_DIAG_PEER;
    return (struct socket_recipient){.kind = RECIPIENT_UNIX_SOCKET,
                                     .id = has_peer ? response.peer_inode : 0};
}

static bool add_first_record(struct socket_holders *holders, int fd)
{
    if (holders->has_records)
        return true;
    /* A vfork() child cannot take a process-associated lock for its parent. */
    holders->has_parent_token = process_is_vfork_child();
    holders->has_records = holders->has_parent_token
                               ? add_record(fd, get_process_offset(KIND_VFORK_PARENT))
                               : add_holder(fd);
    return holders->has_records;
}

/* All tokens have one owner, and the kernel reports an owner's locks in ascending order. */
static bool has_token_capacity(int fd, enum recipient_kind kind)
{
    off_t start = get_offset(kind, 0);
    off_t end = get_offset(kind + 1, 0);
    for (int count = 0; count < PENDING_TOKENS_MAX; count++) {
        off_t token = find_lock(fd, F_GETLK, start, end - start);
        if (token <= 0)
            return token == 0;
        start = token + 1;
    }
    return false;
}

bool socket_holders_add_token(struct socket_holders *holders, int fd,
                              struct socket_recipient recipient, bool accepted)
{
    if (holders->is_unknown || recipient.id == 0 ||
        (holders->has_records && !has_token_capacity(fd, recipient.kind)) ||
        !add_first_record(holders, fd))
        return false;
    off_t token = get_offset(recipient.kind, recipient.id) | accepted;
    /* A process may try several programs, but runs only one. Other transfers can overlap, and each
     * needs a token of its own. */
    if (recipient.kind != RECIPIENT_EXECUTED)
        token |= (off_t)(clock_read_ns(CLOCK_MONOTONIC) % (ID_RANGE >> NONCE_SHIFT)) << NONCE_SHIFT;
    if (recipient.kind != RECIPIENT_EXECUTED && find_lock(fd, F_GETLK, token, 1) != 0)
        return false;
    if (recipient.kind == RECIPIENT_FORKED)
        holders->fork_token = token;
    return add_record(fd, token);
}

bool socket_holders_redeem_token(int fd, struct socket_recipient recipient, bool *accepted)
{
    off_t token = find_lock(fd, F_GETLK, get_offset(recipient.kind, recipient.id), ID_RANGE);
    if (token <= 0)
        return false;
    /* One holder's lock cannot stand for two descriptors, since closing either would end it. */
    if (recipient.kind == RECIPIENT_UNIX_SOCKET &&
        (find_lock(fd, F_OFD_GETLK, get_process_offset(KIND_HOLDER), 1) != 0 ||
         find_lock(fd, F_GETLK, get_process_offset(KIND_VFORK_PARENT), 1) != 0))
        return false;
    *accepted = (token & 1) != 0;
    return replace_token_with_holder(fd, token);
}

void socket_holders_mark_unknown(struct socket_holders *holders, int fd)
{
    if (!atomic_exchange(&holders->is_unknown, true) && holders->has_records)
        add_record(fd, get_offset(KIND_UNKNOWN_HOLDER, 0));
}

static void redeem_parent_token(struct socket_holders *holders, int fd)
{
    if (holders->has_parent_token &&
        replace_token_with_holder(fd, get_process_offset(KIND_VFORK_PARENT)))
        holders->has_parent_token = false;
}

bool socket_holders_is_exclusive(struct socket_holders *holders, int fd)
{
    redeem_parent_token(holders, fd);
    return !holders->is_unknown && find_lock(fd, F_GETLK, RECORDS_START, 0) == 0;
}

void socket_holders_prepare_close(struct socket_holders *holders, int fd)
{
    redeem_parent_token(holders, fd);
}

void socket_holders_reset_after_fork(struct socket_holders *holders, int fd)
{
    if (holders->is_unknown || holders->fork_token == 0)
        return;
    holders->has_parent_token = false;
    if (!replace_token_with_holder(fd, holders->fork_token))
        socket_holders_mark_unknown(holders, fd);
}
