/* tests/preload/random/descriptor_steps.c: opens, duplicates, passes and closes sockets. */
#include "steps.h"
#include "wait_methods.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>

/* Exceeds the library's attach threshold. */
constexpr size_t WARM_UP_ROUND_TRIPS = 10;

void open_connection(struct endpoint *endpoint)
{
    struct socket_pair pair = open_tracked_pair();
    struct endpoint *first = &model->endpoints[get_index(endpoint) & ~(size_t)1];
    for (size_t i = 0; i < 2; i++) {
        first[i] = (struct endpoint){.fd = i == 0 ? pair.local : pair.remote,
                                     .duplicate_fd = -1,
                                     .sequence_id = choose_below(1 << 30)};
        if (is_one_in(4))
            REQUIRE(fcntl(first[i].fd, F_SETFD, 0) == 0);
    }
    /* With fewer round trips, the sockets attach during a later step. */
    size_t count = is_one_in(4) ? choose_below(WARM_UP_ROUND_TRIPS) : WARM_UP_ROUND_TRIPS;
    log_line("  sockets %zu and %zu open with %zu round trips", get_index(first),
             get_index(first) + 1, count);
    while (count-- > 0)
        run_round_trip(&pair);
}

static void close_directly(int fd)
{
    EXPECT_RESULT(close(fd), 0);
}

static void close_by_syscall(int fd)
{
    EXPECT_RESULT(syscall(SYS_close, fd), 0);
}

static void close_by_dlsym(int fd)
{
    EXPECT_RESULT(((typeof(&close))find_libc_symbol("close"))(fd), 0);
}

static void close_by_range(int fd)
{
    EXPECT_RESULT(syscall(SYS_close_range, fd, fd, 0), 0);
}

static void close_by_stdio(int fd)
{
    FILE *stream = fdopen(fd, "r+");
    REQUIRE(stream != nullptr && fclose(stream) == 0);
}

static void close_by_dup2(int fd)
{
    REQUIRE(dup2(STDIN_FILENO, fd) == fd && close(fd) == 0);
}

/* The last reference to the socket is that of a child, which exits without using it. */
static void close_by_child_exit(int fd)
{
    int ends[2];
    REQUIRE(pipe2(ends, O_CLOEXEC) == 0);
    pid_t child = fork_child();
    if (child == 0) {
        expect_text(ends[0], "!");
        _exit(0);
    }
    close_directly(fd);
    write_text(ends[1], "!");
    EXPECT_RESULT(wait_for_child(child), 0);
    REQUIRE(close(ends[0]) == 0 && close(ends[1]) == 0);
}

/* Also checks that a write to the next file with that number reaches the file. */
static void close_descriptor(int fd)
{
    static const struct {
        const char *name;
        size_t weight;
        void (*close)(int fd);
    } methods[] = {
        {"close", 100, close_directly},
        {"SYS_close", 20, close_by_syscall},
        {"dlsym_close", 20, close_by_dlsym},
        {"close_range", 20, close_by_range},
        {"fclose", 20, close_by_stdio},
        {"close_by_dup2", 20, close_by_dup2},
        {"close_by_child_exit", 20, close_by_child_exit},
    };
    auto method = CHOOSE_ENTRY(methods);
    log_line("  with %s", method->name);
    method->close(fd);
    int file = memfd_create("reuse", MFD_CLOEXEC);
    EXPECT_RESULT(write(file, "file", 4), 4);
    EXPECT_RESULT(lseek(file, 0, SEEK_CUR), 4);
    REQUIRE(close(file) == 0);
}

void close_duplicate(struct endpoint *endpoint)
{
    if (endpoint->duplicate_fd >= 0)
        close_descriptor(endpoint->duplicate_fd);
    endpoint->duplicate_fd = -1;
}

void close_endpoint(struct endpoint *endpoint)
{
    log_line("  socket %zu closes after sending %zu bytes and receiving %zu", get_index(endpoint),
             endpoint->sent_bytes, endpoint->received_bytes);
    close_duplicate(endpoint);
    close_descriptor(endpoint->fd);
}

/* A reset may discard bytes in flight, so the peer reads all of its bytes before one. */
void close_connection(struct endpoint *endpoint)
{
    struct endpoint *peer = get_peer(endpoint);
    bool sends_reset = !endpoint->is_shut_down && !peer->is_shut_down && is_one_in(2);
    read_all_bytes(sends_reset ? peer : endpoint);
    if (sends_reset && !should_choose("close_with_unread_bytes", 67)) {
        log_line("  with zero linger");
        const struct linger reset = {.l_onoff = 1};
        REQUIRE(setsockopt(endpoint->fd, SOL_SOCKET, SO_LINGER, &reset, sizeof reset) == 0);
    } else if (sends_reset) {
        log_line("  with unread bytes");
        write_bytes(peer, get_unread_bytes(endpoint) == 0 ? choose_size(KIB) : 0);
        EXPECT_RESULT(poll_events(endpoint->fd, POLLIN, -1), POLLIN);
    }
    close_endpoint(endpoint);
    read_all_bytes(peer);
    if (sends_reset)
        expect_reset(peer);
    else
        expect_end_of_file(peer);
    close_endpoint(peer);
}

void step_reconnect(struct endpoint *endpoint)
{
    close_connection(endpoint);
    open_connection(endpoint);
}

static int duplicate_by_fcntl(int fd)
{
    return fcntl(fd, F_DUPFD_CLOEXEC, 50);
}

static int duplicate_by_dup3(int fd)
{
    return dup3(fd, memfd_create("replaced", MFD_CLOEXEC), O_CLOEXEC);
}

static int duplicate_by_passing(int fd)
{
    int ends[2];
    char byte = 0;
    alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof fd)] = {};
    struct iovec part = {&byte, 1};
    struct msghdr message = {.msg_iov = &part,
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof control};
    struct cmsghdr *header = (struct cmsghdr *)control;
    *header = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(header), &fd, sizeof fd);
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0);
    REQUIRE(sendmsg(ends[0], &message, 0) == 1);
    REQUIRE(recvmsg(ends[1], &message, MSG_CMSG_CLOEXEC) == 1);
    REQUIRE(close(ends[0]) == 0 && close(ends[1]) == 0);
    memcpy(&fd, CMSG_DATA(header), sizeof fd);
    return fd;
}

static int duplicate_descriptor(int fd)
{
    static const struct {
        const char *name;
        size_t weight;
        int (*duplicate)(int fd);
    } methods[] = {
        {"dup", 50, dup},
        {"dup3", 50, duplicate_by_dup3},
        {"F_DUPFD_CLOEXEC", 50, duplicate_by_fcntl},
        {"SCM_RIGHTS", 100, duplicate_by_passing},
    };
    auto method = CHOOSE_ENTRY(methods);
    log_line("  with %s", method->name);
    int duplicate = method->duplicate(fd);
    REQUIRE(duplicate >= 0);
    return duplicate;
}

void step_duplicate(struct endpoint *endpoint)
{
    close_duplicate(endpoint);
    endpoint->duplicate_fd = duplicate_descriptor(endpoint->fd);
    if (is_one_in(2))
        return;
    log_line("  the duplicate replaces the original");
    remove_epoll_item(endpoint);
    close_descriptor(endpoint->fd);
    endpoint->fd = endpoint->duplicate_fd;
    endpoint->duplicate_fd = -1;
}

void step_duplicate_and_close(struct endpoint *endpoint)
{
    close_directly(duplicate_descriptor(endpoint->fd));
}
