/* tests/preload/socket_pair.h: both sockets of a connection through the proxies. TCP_INFO shows
 * which path the data takes, because a socket's byte counters do not advance while it is on rings.
 * Any failure exits the process. */
#pragma once
#include "case.h"

#include <sys/socket.h>

constexpr size_t KIB = 1024;

struct socket_pair {
    int local;               /* the socket under test */
    int remote;              /* has rings disabled, except after open_tracked_pair() */
    uint64_t baseline_bytes; /* get_socket_bytes(local) at the time of attaching */
};

/* Both sockets are blocking and have FD_CLOEXEC. */
struct socket_pair open_pair(void);
struct socket_pair open_tracked_pair(void);
struct socket_pair open_attached_pair(void);
/* The rings no longer grow, so a write can block on them. */
struct socket_pair open_large_ring_pair(void);
void close_pair(const struct socket_pair *pair);

/* Returns the listener on config.backend, which it creates on first use. */
int get_backend_listener(void);
int connect_to_route(void);

/* These four exchange data, so they need a connection with no data in flight. */
void run_round_trip(const struct socket_pair *pair);
/* Runs round trips until the local socket is on rings, or a fixed number without the library. */
void attach_rings(struct socket_pair *pair);
/* Runs a round trip, and then expect_no_socket_traffic(). */
void expect_on_rings(const struct socket_pair *pair);
/* Checks that the local socket does not attach, even when busy. */
void expect_on_socket(const struct socket_pair *pair);

/* With the library, checks that no byte has crossed the local socket since attach_rings(). */
void expect_no_socket_traffic(const struct socket_pair *pair);

/* Tells the test runner that this case may cause the proxy to close rings as stalled. */
void allow_ring_stall(void);

/* Returns the bytes written to and received by the kernel socket `fd`. */
uint64_t get_socket_bytes(int fd);

/* These four block until done, even if `fd` is non-blocking. */
void write_text(int fd, const char *text);
void expect_text(int fd, const char *text);
void write_pattern(int fd, size_t offset, size_t len);
void expect_pattern(int fd, size_t offset, size_t len);

/* Each pattern byte depends on its offset, which exposes loss, duplication and reordering. */
void pattern_fill(void *buffer, size_t offset, size_t len);
bool pattern_matches(const void *data, size_t offset, size_t len);

/* Writes `text` to the remote socket, and waits until all of it is readable on the local one. */
void deliver_text(const struct socket_pair *pair, const char *text);

/* Writes the pattern to the local socket until all buffers are full. Returns the byte count. */
size_t fill_send_path(const struct socket_pair *pair);

void set_blocking(int fd, bool blocking);
void set_option(int fd, int level, int name, int value);
void set_timeout(int fd, int name, long ms);
void close_with_reset(int fd);

/* Returns a file with `len` bytes of the pattern, positioned at offset 0. */
int create_pattern_file(size_t len);
