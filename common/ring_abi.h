/* common/ring_abi.h: the ABI between the proxy and the preloaded library: the addresses of the
 * control sockets, their messages, and the shared memory. docs/rings.md explains the protocol.
 *
 * "Up" is from the application to the proxy, and "down" is the reverse. All numbers are in host
 * byte order. Any change other than a new request kind or reason needs a new RING_VERSION. */
#pragma once
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

constexpr int RING_VERSION = 1;

constexpr int RING_INDEX_COUNT = 4096; /* connections on rings per process */
constexpr int RING_NOTIFIERS_MAX = 64; /* notifiers per process, one for each worker */
constexpr int RING_WAITERS_MAX = 256;  /* waiters per notifier */

/* A full ring below RING_SIZE_BLOCKING does not block its writer: it closes with RING_TOO_SMALL,
 * and the next attach gets a larger one. */
constexpr size_t RING_SIZE_COMPACT = (size_t)2 << 10; /* only with RING_ACCEPTS_COMPACT */
constexpr size_t RING_SIZE_MIN = (size_t)16 << 10;
constexpr size_t RING_SIZE_BLOCKING = (size_t)256 << 10;
constexpr size_t RING_SIZE_MAX = (size_t)1 << 20;

/* Why a connection uses its socket and not rings. */
enum ring_reason : uint32_t {
    RING_NOT_REQUESTED, /* no library, or too little traffic so far */
    RING_UNIX_SOCKET,
    RING_OFF,
    RING_NO_MEMORY,
    RING_LIMIT,
    RING_IDLE,
    RING_TOO_SMALL,
    RING_STALLED,
    RING_UNINTERCEPTED_WRITE,
    RING_APPLICATION, /* the application made a call that the library cannot emulate */
    RING_CLOSING,
    RING_CORRUPT,
    RING_REASON_COUNT
};

/* The library's explanation of RING_APPLICATION. */
enum ring_cause : uint16_t {
    RING_CAUSE_UNSPECIFIED,
    RING_CAUSE_FORKED,
    RING_CAUSE_PASSED,
    RING_CAUSE_INHERITED,
    RING_CAUSE_COUNT
};

/* Control sockets: abstract Unix sockets, one for each kind and port. */

enum ring_control_kind {
    RING_CONTROL_ROUTE,   /* the port that the application connected to */
    RING_CONTROL_SERVICE, /* the port that it accepted on */
    RING_CONTROL_CAPTURE  /* the port that it is about to connect to */
};

/* A proxy with too many ports for a control socket each serves all captures on this one. */
constexpr uint16_t RING_CAPTURE_OVERFLOW_PORT = 0;

constexpr int RING_IPPROTO_MPTCP = 262; /* which older headers lack */

/* Proxies in one network namespace may share a port. Each binds the first free instance. */
constexpr int RING_CONTROL_INSTANCES = 4;

static inline socklen_t ring_control_get_address(enum ring_control_kind kind, uint16_t port,
                                                 unsigned instance_index, struct sockaddr_un *out)
{
    static const char *const names[] = {"route", "service", "capture"};
    *out = (struct sockaddr_un){.sun_family = AF_UNIX};
    int len = snprintf(out->sun_path + 1, sizeof out->sun_path - 1, "sidelane/%s/%u/%u",
                       names[kind], port, instance_index);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)len);
}

/* A control connection carries one request and its reply. Every request but RING_ADD_WAITER passes
 * the application's socket. */
enum ring_request_kind : uint32_t {
    RING_ATTACH = 1, /* returns the descriptors of enum ring_reply_fd */
    RING_ADD_WAITER, /* returns the read end of a pipe */
    RING_EVICT,      /* permanently closes the rings that another process has for this socket */
    RING_CONNECT,    /* connects the socket to the route that captures `destination` */
    RING_REPORT      /* gives the `cause` for which a busy socket does not request rings */
};

enum ring_request_flag : uint16_t {
    RING_ACCEPTS_COMPACT = 1,
    RING_ACCEPTS_HELD_CONNECT = 2, /* see proxy/ring/ring_rendezvous.h */
    RING_IS_CONNECTING = 4         /* see preload/socket/early_connect.h; needs no reply */
};

struct ring_address {
    uint8_t ip[16];
    uint16_t ip_len, port;
};

/* Returns the length of the common prefix of two IP addresses of `len` bytes. */
static inline unsigned ring_count_common_bits(const uint8_t *a, const uint8_t *b, size_t len)
{
    for (size_t i = 0; i < len; i++)
        if (a[i] != b[i])
            return 8 * (unsigned)i + (unsigned)__builtin_clz((unsigned)(a[i] ^ b[i]) << 24);
    return 8 * (unsigned)len;
}

/* The proxy fails a held connect() with a reset during the handshake. If its SYN has this maximum
 * segment size, the cause is not a refusal but an unreachable peer. */
constexpr int RING_UNREACHABLE_MSS = 88;

/* What applies to a range of addresses when no proxy replies. */
enum ring_capture_mode : uint32_t {
    RING_CAPTURE_UNKNOWN,
    RING_CAPTURE_REQUIRED,
    RING_CAPTURE_OPTIONAL, /* its route has fallback = direct */
    RING_CAPTURE_NONE      /* no route captures any of it */
};

struct ring_request {
    uint32_t version, kind;
    uint32_t ring_index;
    uint32_t notifier_count;
    /* All notifiers of the process; for RING_ADD_WAITER, the one to add to. */
    uint64_t notifier_ids[RING_NOTIFIERS_MAX];
    struct ring_address destination;
    uint16_t flags, cause; /* of enum ring_request_flag, and an enum ring_cause */
};

enum ring_status : uint32_t {
    RING_GRANTED,
    RING_NOT_FOUND,
    RING_RETRY_NOW,
    RING_RETRY_LATER,
    RING_DENIED
};

/* After a reply with a new notifier, the connection stays open for the notifier's lifetime. */
struct ring_reply {
    uint32_t version, status;
    uint64_t notifier_id;
    uint64_t socket_prefix_bytes; /* to read from the socket before the down ring */
    uint64_t written_bytes;       /* the total that the application has written to the socket */
    union {
        struct {
            uint32_t size, waiter_index;
        };
        struct { /* for RING_CONNECT: a range that contains `destination` */
            uint16_t prefix_bits;
            uint16_t rendezvous_port; /* or 0 unless the connect() is held */
            uint32_t capture_mode;
        };
    };
    int32_t error;              /* the errno value of connect() */
    struct ring_address target; /* the address that was passed to connect() */
};

/* The last two are passed only for a new notifier. */
enum ring_reply_fd {
    RING_FD_RINGS,    /* a memfd */
    RING_FD_NOTIFIER, /* a memfd */
    RING_FD_WAKEUP,   /* an eventfd that wakes the worker */
    RING_FD_COUNT
};

/* Notifiers: the readiness state that one process shares with one worker. */

constexpr int RING_CACHE_LINE_SIZE = 64;

/* The ring indexes that have pending events, for one consumer. Every bit pattern is valid. */
struct ready_bitmap {
    /* Set by the consumer before it sleeps. The producer that clears it must wake the consumer. */
    alignas(RING_CACHE_LINE_SIZE) _Atomic uint32_t needs_wakeup;
    _Atomic uint64_t summary; /* one bit for each element of `words` */
    _Atomic uint64_t words[RING_INDEX_COUNT / 64];
};

struct ring_notifier_memory {
    struct ready_bitmap worker;
    struct ready_bitmap waiters[RING_WAITERS_MAX];
};

static inline void ready_bitmap_set_bit(_Atomic uint64_t *word, unsigned bit)
{
    if ((*word & UINT64_C(1) << bit) == 0)
        *word |= UINT64_C(1) << bit;
}

static inline void ready_bitmap_mark(struct ready_bitmap *bitmap, uint32_t ring_index)
{
    ready_bitmap_set_bit(&bitmap->words[ring_index / 64], ring_index % 64);
    ready_bitmap_set_bit(&bitmap->summary, ring_index / 64);
}

/* Reads and clears `word`. Pop the summary before the words that it covers. */
static inline uint64_t ready_bitmap_pop_word(_Atomic uint64_t *word)
{
    return *word == 0 ? 0 : atomic_exchange(word, 0);
}

/* Clears the lowest set bit of *bits, and returns its index. */
static inline unsigned ring_pop_lowest_bit(uint64_t *bits)
{
    unsigned bit = (unsigned)__builtin_ctzll(*bits);
    *bits &= *bits - 1;
    return bit;
}

/* Returns true if the caller must wake the consumer. */
static inline bool ready_bitmap_claim_wakeup(struct ready_bitmap *bitmap)
{
    return bitmap->needs_wakeup != 0 && atomic_exchange(&bitmap->needs_wakeup, 0) != 0;
}

/* Ring memory: a header, then the up ring, then the down ring. */

constexpr int RING_HEADER_SIZE = 4096;

/* Either side may set this in `up_head` and `down_tail`. The library advances those two only by
 * compare-and-swap, so both sides then agree on how many bytes the rings have transferred. */
constexpr uint64_t RING_CLOSED = UINT64_C(1) << 63;

enum ring_role {
    RING_EPOLL,
    RING_READER,
    RING_WRITER,
    RING_ROLE_COUNT
};

/* The byte at stream offset N is at index (N - base) % size. The producer sets `base` to the head
 * whenever its ring is empty, so that small messages reuse the same cache lines. */
struct ring_header {
    /* Written by the library. */
    alignas(RING_CACHE_LINE_SIZE) _Atomic uint64_t up_head;
    _Atomic uint64_t up_base, down_tail;
    _Atomic uint32_t waiters[RING_ROLE_COUNT]; /* a waiter index plus 1, or 0 */
    _Atomic uint32_t library_write_blocked;
    _Atomic uint32_t reason;    /* an enum ring_reason, from the side that closes first */
    _Atomic uint32_t activated; /* set before the rings are first used */
    _Atomic uint32_t cause;     /* an enum ring_cause, set before the library closes the rings */

    /* Written by the proxy. */
    alignas(RING_CACHE_LINE_SIZE) _Atomic uint64_t down_head;
    _Atomic uint64_t down_base, up_tail;
    _Atomic uint32_t proxy_write_blocked;
    _Atomic uint32_t
        flushed; /* after a close, the socket has accepted what it can of the down ring */
};

/* Other releases depend on these layouts. */
#define RING_ASSERT_OFFSET(tag, member, offset)                                                    \
    static_assert(offsetof(struct tag, member) == (offset))

static_assert(sizeof(struct ring_address) == 20);
RING_ASSERT_OFFSET(ring_address, ip_len, 16);
RING_ASSERT_OFFSET(ring_address, port, 18);

static_assert(sizeof(struct ring_request) == 552);
RING_ASSERT_OFFSET(ring_request, kind, 4);
RING_ASSERT_OFFSET(ring_request, ring_index, 8);
RING_ASSERT_OFFSET(ring_request, notifier_count, 12);
RING_ASSERT_OFFSET(ring_request, notifier_ids, 16);
RING_ASSERT_OFFSET(ring_request, destination, 528);
RING_ASSERT_OFFSET(ring_request, flags, 548);
RING_ASSERT_OFFSET(ring_request, cause, 550);

static_assert(sizeof(struct ring_reply) == 64);
RING_ASSERT_OFFSET(ring_reply, status, 4);
RING_ASSERT_OFFSET(ring_reply, notifier_id, 8);
RING_ASSERT_OFFSET(ring_reply, socket_prefix_bytes, 16);
RING_ASSERT_OFFSET(ring_reply, written_bytes, 24);
RING_ASSERT_OFFSET(ring_reply, size, 32);
RING_ASSERT_OFFSET(ring_reply, waiter_index, 36);
RING_ASSERT_OFFSET(ring_reply, error, 40);
RING_ASSERT_OFFSET(ring_reply, target, 44);

static_assert(sizeof(struct ready_bitmap) == 576);
RING_ASSERT_OFFSET(ready_bitmap, summary, 8);
RING_ASSERT_OFFSET(ready_bitmap, words, 16);

static_assert(sizeof(struct ring_notifier_memory) == 148032);
RING_ASSERT_OFFSET(ring_notifier_memory, waiters, 576);

static_assert(sizeof(struct ring_header) == 128);
RING_ASSERT_OFFSET(ring_header, up_base, 8);
RING_ASSERT_OFFSET(ring_header, down_tail, 16);
RING_ASSERT_OFFSET(ring_header, waiters, 24);
RING_ASSERT_OFFSET(ring_header, library_write_blocked, 36);
RING_ASSERT_OFFSET(ring_header, reason, 40);
RING_ASSERT_OFFSET(ring_header, activated, 44);
RING_ASSERT_OFFSET(ring_header, cause, 48);
RING_ASSERT_OFFSET(ring_header, down_head, 64);
RING_ASSERT_OFFSET(ring_header, down_base, 72);
RING_ASSERT_OFFSET(ring_header, up_tail, 80);
RING_ASSERT_OFFSET(ring_header, proxy_write_blocked, 88);
RING_ASSERT_OFFSET(ring_header, flushed, 92);

static inline size_t ring_get_memory_size(size_t size)
{
    return RING_HEADER_SIZE + 2 * size;
}

/* A blocked writer is woken once this is true. */
static inline bool ring_is_below_low_watermark(uint64_t used, size_t size)
{
    return used <= size / 2;
}

static inline void ring_header_set_reason(struct ring_header *header, enum ring_reason reason)
{
    uint32_t unset = 0;
    atomic_compare_exchange_strong(&header->reason, &unset, reason);
}

/* Above 2 KiB, glibc copies with an instruction that is 25 times slower on AMD processors when the
 * page offset of `to` is a few bytes above that of `from`. That is the usual case for a copy from
 * the start of a ring to just after a frame header, so such copies are split. */
static inline void ring_copy(uint8_t *to, const uint8_t *from, size_t len)
{
    size_t step =
        (((uintptr_t)to - (uintptr_t)from - 1) & 4095) < RING_CACHE_LINE_SIZE - 1 ? 2048 : len;
    for (; len > step; to += step, from += step, len -= step)
        memmove(to, from, step); /* the compiler would inline memcpy() */
    memmove(to, from, len);
}

/* `size` is a power of two, and `len` is at most `size`. `position` is taken modulo `size`. */
static inline void ring_copy_in(uint8_t *ring, size_t size, uint64_t position, const void *data,
                                size_t len)
{
    size_t offset = position & (size - 1);
    size_t first_len = len < size - offset ? len : size - offset;
    ring_copy(ring + offset, data, first_len);
    if (first_len < len)
        ring_copy(ring, (const uint8_t *)data + first_len, len - first_len);
}

static inline void ring_copy_out(const uint8_t *ring, size_t size, uint64_t position, void *out,
                                 size_t len)
{
    size_t offset = position & (size - 1);
    size_t first_len = len < size - offset ? len : size - offset;
    ring_copy(out, ring + offset, first_len);
    if (first_len < len)
        ring_copy((uint8_t *)out + first_len, ring, len - first_len);
}
