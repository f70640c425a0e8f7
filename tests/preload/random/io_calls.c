#include "io_calls.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>
#include <sys/uio.h>

constexpr int VECTOR_COUNT = 4;
constexpr size_t PIPE_BYTES = 4 * KIB;

struct vectors {
    struct iovec parts[VECTOR_COUNT];
};

/* The second part is always empty, and the first and third are if `len` is small. */
static struct vectors split_buffer(uint8_t *buffer, size_t len)
{
    size_t first = len / 7;
    size_t second = len / 2;
    return (struct vectors){{{buffer, first},
                             {buffer, 0},
                             {buffer + first, second - first},
                             {buffer + second, len - second}}};
}

static void close_preserving_errno(int fd)
{
    int saved_errno = errno;
    REQUIRE(close(fd) == 0);
    errno = saved_errno;
}

static ssize_t call_write(int fd, uint8_t *buffer, size_t len, int)
{
    return write(fd, buffer, len);
}

static ssize_t call_writev(int fd, uint8_t *buffer, size_t len, int)
{
    struct vectors vectors = split_buffer(buffer, len);
    return writev(fd, vectors.parts, VECTOR_COUNT);
}

static ssize_t call_send(int fd, uint8_t *buffer, size_t len, int flags)
{
    return send(fd, buffer, len, flags);
}

static ssize_t call_sendto(int fd, uint8_t *buffer, size_t len, int flags)
{
    return sendto(fd, buffer, len, flags, nullptr, 0);
}

static ssize_t call_sendmsg(int fd, uint8_t *buffer, size_t len, int flags)
{
    struct vectors vectors = split_buffer(buffer, len);
    return sendmsg(fd, &(struct msghdr){.msg_iov = vectors.parts, .msg_iovlen = VECTOR_COUNT},
                   flags);
}

static ssize_t call_sendmmsg(int fd, uint8_t *buffer, size_t len, int flags)
{
    struct iovec parts[] = {{buffer, len - len / 2}, {buffer + len - len / 2, len / 2}};
    struct mmsghdr messages[] = {{.msg_hdr = {.msg_iov = &parts[0], .msg_iovlen = 1}},
                                 {.msg_hdr = {.msg_iov = &parts[1], .msg_iovlen = 1}}};
    int count = sendmmsg(fd, messages, len > 1 ? 2 : 1, flags);
    return count < 0 ? -1 : (ssize_t)messages[0].msg_len + (count > 1 ? messages[1].msg_len : 0);
}

/* An odd `len` passes the offset as an argument, and an even one uses the file position. */
static ssize_t call_sendfile(int fd, uint8_t *buffer, size_t len, int)
{
    int file = memfd_create("payload", MFD_CLOEXEC);
    off_t offset = 0;
    REQUIRE(pwrite(file, buffer, len, 0) == (ssize_t)len);
    ssize_t result = sendfile(fd, file, len % 2 != 0 ? &offset : nullptr, len);
    REQUIRE(offset + lseek(file, 0, SEEK_CUR) == max(result, 0));
    close_preserving_errno(file);
    return result;
}

static ssize_t splice_to_socket(int fd, uint8_t *buffer, size_t len, int)
{
    int ends[2];
    len = min(len, PIPE_BYTES);
    REQUIRE(pipe2(ends, O_CLOEXEC) == 0 && write(ends[1], buffer, len) == (ssize_t)len);
    ssize_t result = splice(ends[0], nullptr, fd, nullptr, len, 0);
    close_preserving_errno(ends[0]);
    close_preserving_errno(ends[1]);
    return result;
}

static ssize_t write_by_syscall(int fd, uint8_t *buffer, size_t len, int)
{
    return syscall(SYS_write, fd, buffer, len);
}

static ssize_t call_read(int fd, uint8_t *buffer, size_t len, int)
{
    return read(fd, buffer, len);
}

static ssize_t call_readv(int fd, uint8_t *buffer, size_t len, int)
{
    struct vectors vectors = split_buffer(buffer, len);
    return readv(fd, vectors.parts, VECTOR_COUNT);
}

static ssize_t call_recv(int fd, uint8_t *buffer, size_t len, int flags)
{
    return recv(fd, buffer, len, flags);
}

static ssize_t call_recvfrom(int fd, uint8_t *buffer, size_t len, int flags)
{
    struct sockaddr_storage address;
    socklen_t address_len = sizeof address;
    ssize_t result = recvfrom(fd, buffer, len, flags, (struct sockaddr *)&address, &address_len);
    REQUIRE(result < 0 || address_len == 0);
    return result;
}

static ssize_t call_recvmsg(int fd, uint8_t *buffer, size_t len, int flags)
{
    struct vectors vectors = split_buffer(buffer, len);
    char control[64];
    struct msghdr message = {.msg_iov = vectors.parts,
                             .msg_iovlen = VECTOR_COUNT,
                             .msg_control = control,
                             .msg_controllen = sizeof control,
                             .msg_flags = -1};
    ssize_t result = recvmsg(fd, &message, flags);
    REQUIRE(result < 0 || (message.msg_controllen == 0 && message.msg_flags == 0));
    return result;
}

static ssize_t call_recvmmsg(int fd, uint8_t *buffer, size_t len, int flags)
{
    struct iovec part = {buffer, len};
    struct mmsghdr message = {.msg_hdr = {.msg_iov = &part, .msg_iovlen = 1}};
    return recvmmsg(fd, &message, 1, flags, nullptr) < 0 ? -1 : (ssize_t)message.msg_len;
}

static ssize_t splice_from_socket(int fd, uint8_t *buffer, size_t len, int)
{
    int ends[2];
    REQUIRE(pipe2(ends, O_CLOEXEC) == 0);
    ssize_t result = splice(fd, nullptr, ends[1], nullptr, len, 0);
    REQUIRE(result <= 0 || read(ends[0], buffer, len) == result);
    close_preserving_errno(ends[0]);
    close_preserving_errno(ends[1]);
    return result;
}

static ssize_t read_by_syscall(int fd, uint8_t *buffer, size_t len, int)
{
    return syscall(SYS_read, fd, buffer, len);
}

void *find_libc_symbol(const char *name)
{
    int saved_errno = errno;
    void *symbol = dlsym(dlopen("libc.so.6", RTLD_NOW), name);
    REQUIRE(symbol != nullptr);
    errno = saved_errno;
    return symbol;
}

static ssize_t write_by_dlsym(int fd, uint8_t *buffer, size_t len, int)
{
    return ((typeof(&write))find_libc_symbol("write"))(fd, buffer, len);
}

static ssize_t read_by_dlsym(int fd, uint8_t *buffer, size_t len, int)
{
    return ((typeof(&read))find_libc_symbol("read"))(fd, buffer, len);
}

#ifdef __GLIBC__
static ssize_t call_pwritev2(int fd, uint8_t *buffer, size_t len, int)
{
    struct vectors vectors = split_buffer(buffer, len);
    return pwritev2(fd, vectors.parts, VECTOR_COUNT, -1, 0);
}

static ssize_t call_preadv2(int fd, uint8_t *buffer, size_t len, int)
{
    struct vectors vectors = split_buffer(buffer, len);
    return preadv2(fd, vectors.parts, VECTOR_COUNT, -1, 0);
}
#endif

/* A variant that takes a socket off its rings has a low weight, so that most calls use rings. */
static const struct io_variant write_variants[] = {
    {.name = "write", .weight = 100, .call = call_write},
    {.name = "writev", .weight = 100, .call = call_writev},
    {.name = "send", .weight = 100, .call = call_send, .has_flags = true},
    {.name = "sendto", .weight = 100, .call = call_sendto, .has_flags = true},
    {.name = "sendmsg", .weight = 100, .call = call_sendmsg, .has_flags = true},
    {.name = "sendfile", .weight = 50, .call = call_sendfile},
    {.name = "sendmmsg", .weight = 2, .call = call_sendmmsg, .has_flags = true},
    {.name = "splice", .weight = 2, .call = splice_to_socket, .uses_pipe = true},
    {.name = "SYS_write", .weight = 2, .call = write_by_syscall},
    {.name = "dlsym_write", .weight = 20, .call = write_by_dlsym},
#ifdef __GLIBC__
    {.name = "pwritev2", .weight = 2, .call = call_pwritev2},
#endif
};

static const struct io_variant read_variants[] = {
    {.name = "read", .weight = 100, .call = call_read},
    {.name = "readv", .weight = 100, .call = call_readv},
    {.name = "recv", .weight = 100, .call = call_recv, .has_flags = true},
    {.name = "recvfrom", .weight = 100, .call = call_recvfrom, .has_flags = true},
    {.name = "recvmsg", .weight = 100, .call = call_recvmsg, .has_flags = true},
    {.name = "recvmmsg", .weight = 2, .call = call_recvmmsg, .has_flags = true},
    {.name = "splice", .weight = 2, .call = splice_from_socket, .uses_pipe = true},
    {.name = "SYS_read", .weight = 2, .call = read_by_syscall},
    {.name = "dlsym_read", .weight = 20, .call = read_by_dlsym},
#ifdef __GLIBC__
    {.name = "preadv2", .weight = 2, .call = call_preadv2},
#endif
};

const struct io_variant *choose_write_variant(void)
{
    return CHOOSE_ENTRY(write_variants);
}

const struct io_variant *choose_read_variant(void)
{
    return CHOOSE_ENTRY(read_variants);
}
