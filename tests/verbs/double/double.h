/* A test double for libibverbs that is stricter than any device. When linked into a test, it
 * replaces the library's functions and getifaddrs(). Any API misuse fails the test immediately.
 *
 * It simulates two hosts. The verbs functions are thread-safe, but a test may access `fake` only
 * while no other thread calls them. */
#pragma once
#include "device_models.h"
#include "support/check.h"
#include "support/prng.h"

constexpr int FAKE_HOSTS = 2;
constexpr int FAKE_DEVICES = 4;
constexpr int FAKE_GIDS = 8; /* entries at higher indexes are empty */
constexpr int FAKE_PKEYS = 4;
constexpr int FAKE_VECTORS = 8;

/* The port of a faulty device still reports IBV_PORT_ACTIVE. */
enum fake_fault {
    FAKE_NO_FAULT,
    FAKE_DROPS_PACKETS,
    FAKE_FAILS_ARP, /* both as the source and as the target of a request */
    FAKE_REFUSES_QUEUE_PAIRS
};

struct fake_gid {
    union ibv_gid gid; /* all zero for an empty entry */
    enum ibv_gid_type type;
    bool foreign; /* its interface is in another network namespace */
};

struct fake_device {
    struct ibv_device device;
    struct fake_host *host;
    struct device_model model;
    struct ibv_port_attr port;
    struct fake_gid gids[FAKE_GIDS];
    uint16_t pkeys[FAKE_PKEYS];
    enum fake_fault fault;

    size_t queue_pairs, completion_queues, address_handles; /* counts of live objects */
    uint64_t wire_free_at_ns; /* when the port finishes transmitting its queued messages */
};

struct fake_host {
    struct fake_device devices[FAKE_DEVICES];
    int device_count;
    size_t lock_limit_bytes; /* RLIMIT_MEMLOCK */
    uint64_t now_ns;         /* virtual time, which the test advances */

    size_t pinned_bytes, max_pinned_bytes, pin_failures, regions;
    size_t wakeups;        /* events raised on its completion channels */
    unsigned vectors_used; /* bit N is set if a CQ was created with comp_vector N */
    struct ibv_qp_attr last_init_attr, last_rtr_attr, last_rts_attr;
};

/* A UD datagram in flight. It does not own `bytes`. */
struct fake_datagram {
    uint32_t qp_number, queue_key;
    const uint8_t *bytes;
    size_t len;
};

/* The data path calls, which never sleep. */
enum fake_call {
    FAKE_POST_SEND,
    FAKE_POST_RECEIVE,
    FAKE_POLL,
    FAKE_ARM,
    FAKE_READ_EVENT,
    FAKE_CALL_COUNT
};

struct fake_verbs {
    struct prng prng;
    struct fake_host hosts[FAKE_HOSTS];
    struct fake_host *current_host; /* for ibv_get_device_list() and getifaddrs() */

    size_t calls, failing_call; /* call number `failing_call` fails; the first is number 1 */
    size_t network_mtu;         /* longer packets are dropped; 0 for no limit */
    bool hold_send_completions;
    bool lose_next_send;        /* it is retransmitted on a later send, or on the ACK timeout */
    unsigned spurious_rnr_naks; /* the number of RNR NAKs that the next send gets */

    /* Optional hooks. */
    /* May modify each message after it is copied to its receive buffer. */
    void (*tamper)(uint8_t *message, size_t len);
    /* Receives every send work request and its payload instead of the destination queue pair. */
    void (*external_peer)(const struct ibv_send_wr *request, const uint8_t *bytes, size_t len);
    /* Receives each routable datagram, which arrives only through fake_deliver_datagram(). */
    void (*intercept)(const struct fake_datagram *datagram);
    /* Simulates ARP resolution on RoCE, and may block. Returns false for a timeout. */
    bool (*resolve)(void);
    /* Runs before each data path call. `requests` is the number of work requests to be posted. */
    void (*on_call)(enum fake_call call, size_t requests);

    /* If `gbit_per_s` is 0, fake_run_step() delivers messages with random timing. Otherwise
     * fake_deliver_next_arrival() delivers them at their computed arrival times. */
    struct {
        unsigned gbit_per_s;
        uint64_t delay_ns; /* one-way */
    } wire;

    size_t live_objects;
    size_t idle_polls; /* the `calls` that polled an empty CQ while the fabric was idle */
    size_t opens, gid_queries;
    size_t posts, sends, writes, inline_sends;
    size_t overruns;                /* datagrams dropped because no receive was posted */
    size_t strictly_ordered_writes; /* to regions without IBV_ACCESS_RELAXED_ORDERING */
    size_t sleeps_on_worker;
    const char *first_sleep_on_worker; /* a function name */
};

extern struct fake_verbs fake;

/* While a thread has this set, its calls that can sleep are counted in `sleeps_on_worker`. */
extern thread_local bool fake_on_worker;

/* Set while the thread is inside the double, whose copies stand for the device's DMA. */
extern thread_local bool fake_in_call;

/* Reinitializes `fake` with `device_count` 100 Gbit/s devices per host. On RoCE, fakeN of host H
 * has its usable GID, 10.0.N.H+1, at index 3. On InfiniBand its LID is 10 * (H + 1) + N. */
void fake_reset(uint64_t seed, const struct device_model *model, int device_count);
struct fake_gid *fake_set_gid(struct fake_device *device, int index, enum ibv_gid_type type,
                              const char *ip);

/* Returns a counter that increases with every call except an idle poll. */
static inline size_t fake_get_progress(void)
{
    return fake.calls - fake.idle_polls;
}

/* Delivers a random number of messages and completions. Returns false if none was pending. */
bool fake_run_step(void);

/* Returns the arrival time of the next message or acknowledgement, or UINT64_MAX. */
uint64_t fake_get_next_arrival_ns(void);
void fake_deliver_next_arrival(void);

/* For tests that set `external_peer`: deliver a SEND or RDMA WRITE to the only queue pair. */
void fake_inject_send(const uint8_t *message, size_t len);
void fake_inject_write(uint32_t key, uint64_t address, const uint8_t *bytes, size_t len);

/* Drops `datagram` unless its queue pair exists, has its Q_Key and has a receive posted. */
void fake_deliver_datagram(const struct fake_datagram *datagram);

/* Moves every queue pair to the error state. Without `flush`, only the first outstanding request
 * completes, as on some real devices. */
void fake_fail_queue_pairs(bool flush);
/* Makes the existing queue pairs stop sending, without reporting an error. */
void fake_stall_queue_pairs(void);
void fake_raise_event(struct fake_device *device, enum ibv_event_type type);

/* Simulates a firmware reset: all open contexts of `device` fail, and new ones can be opened. */
void fake_reset_device(struct fake_device *device);
