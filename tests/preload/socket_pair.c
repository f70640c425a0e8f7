#include "socket_pair.h"

#include <fcntl.h>
#include <linux/tcp.h>
#include <netdb.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/time.h>

constexpr size_t CHUNK_BYTES = 32 * KIB;

/* These exceed the library's attach threshold and its first backoff. */
constexpr int ATTACH_ROUND_TRIPS = 20;
constexpr int ATTACH_BACKOFF_US = 280000;

/* Larger than any ring that can still grow. */
constexpr size_t LARGE_WRITE_BYTES = 100 * KIB;

static struct addrinfo *resolve_address(const char *address)
{
    char host[64];
    const char *port = strrchr(address, ':');
    int bracket = address[0] == '[';
    snprintf(host, sizeof host, "%.*s", (int)(port - address) - 2 * bracket, address + bracket);
    struct addrinfo hints = {.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
    struct addrinfo *result = nullptr;
    REQUIRE(getaddrinfo(host, port + 1, &hints, &result) == 0);
    return result;
}

int get_backend_listener(void)
{
    static int listener = -1;
    if (listener >= 0)
        return listener;
    struct addrinfo *address = resolve_address(config.backend);
    listener = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    set_option(listener, SOL_SOCKET, SO_REUSEADDR, 1);
    /* NOLINTNEXTLINE(clang-analyzer-unix.StdCLibraryFunctions): a failed call fails the test */
    REQUIRE(bind(listener, address->ai_addr, address->ai_addrlen) == 0);
    REQUIRE(listen(listener, 128) == 0);
    freeaddrinfo(address);
    return listener;
}

int connect_to_route(void)
{
    struct addrinfo *address = resolve_address(config.route);
    int fd = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    /* NOLINTNEXTLINE(clang-analyzer-unix.StdCLibraryFunctions): a failed call fails the test */
    REQUIRE(connect(fd, address->ai_addr, address->ai_addrlen) == 0);
    freeaddrinfo(address);
    return fd;
}

struct socket_pair open_tracked_pair(void)
{
    int listener = get_backend_listener();
    int connected = connect_to_route();
    int accepted = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    set_option(connected, IPPROTO_TCP, TCP_NODELAY, 1);
    set_option(accepted, IPPROTO_TCP, TCP_NODELAY, 1);
    return config.local_accepts ? (struct socket_pair){.local = accepted, .remote = connected}
                                : (struct socket_pair){.local = connected, .remote = accepted};
}

struct socket_pair open_pair(void)
{
    struct socket_pair pair = open_tracked_pair();
    REQUIRE(close(dup(pair.remote)) == 0); /* dup() disables rings */
    return pair;
}

struct socket_pair open_attached_pair(void)
{
    struct socket_pair pair = open_pair();
    attach_rings(&pair);
    return pair;
}

struct socket_pair open_large_ring_pair(void)
{
    struct socket_pair pair = open_pair();
    uint64_t before = 0;
    do {
        for (int i = 0; i < ATTACH_ROUND_TRIPS; i++)
            run_round_trip(&pair);
        before = get_socket_bytes(pair.local);
        write_pattern(pair.local, 0, LARGE_WRITE_BYTES);
        expect_pattern(pair.remote, 0, LARGE_WRITE_BYTES);
    } while (config.has_library && get_socket_bytes(pair.local) != before);
    attach_rings(&pair);
    return pair;
}

void close_pair(const struct socket_pair *pair)
{
    REQUIRE(close(pair->local) == 0);
    REQUIRE(close(pair->remote) == 0);
}

void allow_ring_stall(void)
{
    log_line("may stall");
}

uint64_t get_socket_bytes(int fd)
{
    struct tcp_info info = {};
    socklen_t len = sizeof info;
    REQUIRE(getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &len) == 0);
    return info.tcpi_bytes_sent - info.tcpi_bytes_retrans + info.tcpi_notsent_bytes +
           info.tcpi_bytes_received;
}

void run_round_trip(const struct socket_pair *pair)
{
    write_text(pair->local, "?");
    expect_text(pair->remote, "?");
    write_text(pair->remote, "!");
    expect_text(pair->local, "!");
}

void attach_rings(struct socket_pair *pair)
{
    for (int trips = 0;; trips++) {
        pair->baseline_bytes = get_socket_bytes(pair->local);
        run_round_trip(pair);
        if (config.has_library ? get_socket_bytes(pair->local) == pair->baseline_bytes
                               : trips == ATTACH_ROUND_TRIPS)
            break;
        if (trips > ATTACH_ROUND_TRIPS)
            sleep_us(1000);
    }
    log_line("attached");
}

void expect_no_socket_traffic(const struct socket_pair *pair)
{
    bool on_rings = get_socket_bytes(pair->local) == pair->baseline_bytes;
    EXPECT_TRUE(on_rings == config.has_library);
}

void expect_on_rings(const struct socket_pair *pair)
{
    run_round_trip(pair);
    expect_no_socket_traffic(pair);
}

void expect_on_socket(const struct socket_pair *pair)
{
    run_round_trip(pair);
    uint64_t before = get_socket_bytes(pair->local);
    if (config.has_library)
        sleep_us(ATTACH_BACKOFF_US);
    for (int i = 0; i < ATTACH_ROUND_TRIPS; i++)
        run_round_trip(pair);
    EXPECT_RESULT(get_socket_bytes(pair->local) - before, 2 * ATTACH_ROUND_TRIPS);
}

static size_t handle_io_result(ssize_t result, int fd, short event)
{
    REQUIRE(result > 0 || (result < 0 && (errno == EAGAIN || errno == EINTR)));
    if (result < 0 && errno == EAGAIN)
        poll(&(struct pollfd){.fd = fd, .events = event}, 1, -1);
    return result > 0 ? (size_t)result : 0;
}

static void write_all(int fd, const char *data, size_t len)
{
    for (size_t done = 0; done < len;)
        done += handle_io_result(write(fd, data + done, len - done), fd, POLLOUT);
}

static void read_all(int fd, char *buffer, size_t len)
{
    for (size_t done = 0; done < len;)
        done += handle_io_result(read(fd, buffer + done, len - done), fd, POLLIN);
}

void write_text(int fd, const char *text)
{
    write_all(fd, text, strlen(text));
}

void expect_text(int fd, const char *text)
{
    char received[64] = "";
    REQUIRE(strlen(text) < sizeof received);
    read_all(fd, received, strlen(text));
    REQUIRE(strcmp(received, text) == 0);
}

static uint8_t get_pattern_byte(size_t offset)
{
    return (uint8_t)((offset * 0x9e3779b97f4a7c15 >> 56) + (offset >> 11));
}

void pattern_fill(void *buffer, size_t offset, size_t len)
{
    for (size_t i = 0; i < len; i++)
        ((uint8_t *)buffer)[i] = get_pattern_byte(offset + i);
}

bool pattern_matches(const void *data, size_t offset, size_t len)
{
    for (size_t i = 0; i < len; i++)
        if (((const uint8_t *)data)[i] != get_pattern_byte(offset + i))
            return false;
    return true;
}

void write_pattern(int fd, size_t offset, size_t len)
{
    char chunk[LARGE_WRITE_BYTES];
    for (size_t chunk_len = 0; len > 0; offset += chunk_len, len -= chunk_len) {
        chunk_len = len < sizeof chunk ? len : sizeof chunk;
        pattern_fill(chunk, offset, chunk_len);
        write_all(fd, chunk, chunk_len);
    }
}

void expect_pattern(int fd, size_t offset, size_t len)
{
    char chunk[CHUNK_BYTES];
    for (size_t chunk_len = 0; len > 0; offset += chunk_len, len -= chunk_len) {
        chunk_len = len < sizeof chunk ? len : sizeof chunk;
        read_all(fd, chunk, chunk_len);
        REQUIRE(pattern_matches(chunk, offset, chunk_len));
    }
}

static size_t get_unread_bytes(int fd)
{
    int bytes = 0;
    REQUIRE(ioctl(fd, FIONREAD, &bytes) == 0);
    return (size_t)bytes;
}

void deliver_text(const struct socket_pair *pair, const char *text)
{
    size_t before = get_unread_bytes(pair->local);
    write_text(pair->remote, text);
    while (get_unread_bytes(pair->local) < before + strlen(text))
        sleep_us(100);
}

size_t fill_send_path(const struct socket_pair *pair)
{
    char chunk[CHUNK_BYTES];
    struct pollfd writable = {.fd = pair->local, .events = POLLOUT};
    for (size_t total = 0;;) {
        pattern_fill(chunk, total, sizeof chunk);
        ssize_t sent = send(pair->local, chunk, sizeof chunk, MSG_DONTWAIT);
        REQUIRE(sent > 0 || errno == EAGAIN);
        if (sent > 0)
            total += (size_t)sent;
        else if (poll(&writable, 1, 30) == 0)
            return total;
    }
}

void set_blocking(int fd, bool blocking)
{
    REQUIRE(fcntl(fd, F_SETFL, blocking ? 0 : O_NONBLOCK) == 0);
}

void set_option(int fd, int level, int name, int value)
{
    REQUIRE(setsockopt(fd, level, name, &value, sizeof value) == 0);
}

void set_timeout(int fd, int name, long ms)
{
    struct timeval time = {.tv_sec = ms / 1000, .tv_usec = ms % 1000 * 1000};
    REQUIRE(setsockopt(fd, SOL_SOCKET, name, &time, sizeof time) == 0);
}

void close_with_reset(int fd)
{
    const struct linger reset = {.l_onoff = 1};
    REQUIRE(setsockopt(fd, SOL_SOCKET, SO_LINGER, &reset, sizeof reset) == 0);
    REQUIRE(close(fd) == 0);
}

int create_pattern_file(size_t len)
{
    int file = memfd_create("pattern", MFD_CLOEXEC);
    write_pattern(file, 0, len);
    REQUIRE(lseek(file, 0, SEEK_SET) == 0);
    return file;
}
