/* tests/preload/unintercepted_calls.c: system calls that bypass the library, and transitions
 * between rings and socket. */
#include "wait_methods.h"

#include <poll.h>
#include <sys/syscall.h>

CASE(unintercepted_read_receives_data)
{
    allow_ring_stall();
    struct socket_pair pair = open_attached_pair();
    char received[8] = "";
    write_text(pair.remote, "hello");
    EXPECT_RESULT(call_unintercepted(SYS_read, pair.local, received, sizeof received), 5);
    EXPECT_TRUE(strcmp(received, "hello") == 0);
    run_round_trip(&pair);
}

CASE(unintercepted_write_with_empty_ring_keeps_order)
{
    struct socket_pair pair = open_attached_pair();
    EXPECT_RESULT(call_unintercepted(SYS_write, pair.local, "direct", 6), 6);
    expect_text(pair.remote, "direct");
    expect_on_socket(&pair);
}

constexpr int MIXED_LEN = 12;

/* Byte N bypasses the library if bit N of `unintercepted_mask` is set. */
static void write_mixed(int fd, unsigned unintercepted_mask)
{
    char bytes[MIXED_LEN];
    pattern_fill(bytes, 0, sizeof bytes);
    for (size_t i = 0; i < sizeof bytes; i++) {
        long sent = (unintercepted_mask >> i & 1) != 0
                        ? call_unintercepted(SYS_write, fd, &bytes[i], 1)
                        : write(fd, &bytes[i], 1);
        if (sent != 1)
            return;
    }
}

CASE(mixed_writes_arrive_in_order_or_end_in_a_reset)
{
    for (unsigned iteration = 1; iteration <= 60; iteration++) {
        struct socket_pair pair = open_attached_pair();
        char received[MIXED_LEN + 1];
        size_t total = 0;
        ssize_t len = 0;
        write_mixed(pair.local, iteration * 2654435761U >> 12);
        if (iteration % 2 == 0)
            shutdown(pair.local, SHUT_WR);
        while (total < MIXED_LEN &&
               (len = read(pair.remote, received + total, sizeof received - total)) > 0)
            total += (size_t)len;
        REQUIRE(pattern_matches(received, 0, total));
        REQUIRE(total == MIXED_LEN || (config.has_library && len < 0 && errno == ECONNRESET));
        close_pair(&pair);
    }
}

/* Each connection attaches and detaches until its rings reach their final size. dup() then disables
 * them. */
constexpr int CONNECTIONS = 25;
constexpr size_t STREAM_LEN = 1000 * KIB;
constexpr size_t BURST_MAX = 90 * KIB;

static atomic_int transition_count;

/* Most chunks are small, so the socket attaches. An occasional large one overflows its rings. */
static size_t choose_chunk_len(unsigned *seed, size_t remaining)
{
    size_t len = 1 + (size_t)rand_r(seed) % (rand_r(seed) % 24 == 0 ? BURST_MAX : 600);
    return len < remaining ? len : remaining;
}

static void write_chunks(int fd)
{
    static atomic_uint seeds;
    unsigned seed = seeds++;
    bool was_on_rings = false;
    for (size_t done = 0, len = 0; done < STREAM_LEN; done += len) {
        uint64_t before = get_socket_bytes(fd);
        len = choose_chunk_len(&seed, STREAM_LEN - done);
        write_pattern(fd, done, len);
        bool on_rings = get_socket_bytes(fd) == before;
        transition_count += on_rings != was_on_rings;
        was_on_rings = on_rings;
        if (on_rings && done > STREAM_LEN / 4 * 3 && seed % 16 == 0)
            REQUIRE(close(dup(fd)) == 0);
        if (seed % 8 == 0)
            sched_yield();
    }
    REQUIRE(shutdown(fd, SHUT_WR) == 0);
}

static void read_chunks(int fd)
{
    unsigned seed = (unsigned)fd;
    for (size_t done = 0, len = 0; done < STREAM_LEN; done += len) {
        len = choose_chunk_len(&seed, STREAM_LEN - done);
        expect_pattern(fd, done, len);
    }
    REQUIRE(poll_events(fd, POLLIN, -1) > 0 && read(fd, &(char){}, 1) == 0);
}

static long write_local(struct socket_pair *pair)
{
    write_chunks(pair->local);
    return 0;
}

static long read_local(struct socket_pair *pair)
{
    read_chunks(pair->local);
    return 0;
}

CASE(full_duplex_transitions_lose_no_data)
{
    allow_ring_stall();
    for (int i = 0; i < CONNECTIONS; i++) {
        struct socket_pair sides[2] = {open_tracked_pair()};
        struct test_thread threads[2][2];
        sides[1] = (struct socket_pair){.local = sides[0].remote, .remote = sides[0].local};
        attach_rings(&sides[0]);
        for (size_t side = 0; side < 2; side++) {
            set_blocking(sides[side].local, i % 2 == 0);
            thread_start(&threads[side][0], write_local, &sides[side]);
            thread_start(&threads[side][1], read_local, &sides[side]);
        }
        for (size_t index = 0; index < 4; index++)
            thread_join(&threads[index / 2][index % 2]);
        close_pair(&sides[0]);
    }
    EXPECT_TRUE(config.has_library ? transition_count >= 4 * CONNECTIONS : transition_count == 0);
}

/* Echoes until end of file. It reads and writes only after epoll reports readiness. */
static void echo_edge_triggered(int fd)
{
    static char buffer[BURST_MAX];
    size_t start = 0;
    size_t end = 0;
    int set = create_epoll_set(fd, EPOLLIN | EPOLLOUT | EPOLLET);
    set_blocking(fd, false);
    for (long ready = 0;;) {
        long needed = start < end ? EPOLLOUT : EPOLLIN;
        while ((ready & needed) == 0) {
            struct epoll_event events[2] = {};
            REQUIRE(epoll_wait(set, events, 2, -1) > 0);
            ready |= events[0].events | events[1].events;
        }
        ssize_t len =
            start < end ? write(fd, buffer + start, end - start) : read(fd, buffer, sizeof buffer);
        REQUIRE(len >= 0 || errno == EAGAIN);
        if (len == 0)
            break;
        if (len < 0) {
            ready &= ~needed;
        } else if (needed == EPOLLOUT) {
            start += (size_t)len;
        } else {
            start = 0;
            end = (size_t)len;
        }
    }
    REQUIRE(close(set) == 0 && close(fd) == 0);
}

static long echo_local(struct socket_pair *pair)
{
    echo_edge_triggered(pair->local);
    return 0;
}

constexpr int ECHO_CONNECTIONS = 6;

/* The small requests make the socket attach, and the large ones overflow its rings. */
CASE(transitions_lose_no_epoll_edge)
{
    int transitions = 0;
    unsigned seed = 1;
    allow_ring_stall();
    for (int i = 0; i < ECHO_CONNECTIONS; i++) {
        struct socket_pair pair = open_attached_pair();
        struct test_thread server;
        bool was_on_rings = config.has_library;
        thread_start(&server, echo_local, &pair);
        for (size_t request = 1, done = 0; request <= 90; request++) {
            size_t len = request % 25 == 0 ? BURST_MAX : 1 + (size_t)rand_r(&seed) % 600;
            uint64_t before = get_socket_bytes(pair.local);
            write_pattern(pair.remote, done, len);
            expect_pattern(pair.remote, done, len);
            done += len;
            bool on_rings = get_socket_bytes(pair.local) == before;
            transitions += on_rings != was_on_rings;
            was_on_rings = on_rings;
        }
        REQUIRE(close(pair.remote) == 0);
        thread_join(&server);
    }
    EXPECT_TRUE(config.has_library ? transitions >= ECHO_CONNECTIONS : transitions == 0);
}
