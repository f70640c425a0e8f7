/* transport/transport.h: the interface between a link and whatever carries its bytes. Call only
 * from the link's worker.
 *
 * A transport delivers messages in order, or fails. It knows nothing of streams, and leaves
 * failover to the link. Each implementation embeds struct transport, and has a row of properties.
 */
#pragma once
#include "base/budget.h"
#include "base/cursor.h"
#include "base/error.h"
#include "transport/replay_memory.h"

/* The values are part of the wire protocol. */
enum transport_kind : uint8_t {
    TRANSPORT_TCP,
    TRANSPORT_RDMA,
    TRANSPORT_SHM,
    TRANSPORT_KIND_COUNT, /* of the kinds that a configuration or a hello can list */

    TRANSPORT_DATAGRAM = TRANSPORT_KIND_COUNT, /* RDMA UD, the substitute for an RC queue pair */
    TRANSPORT_PATH_COUNT
};

/* The hello's feature bit for TRANSPORT_DATAGRAM and the control message RELEASE. */
constexpr uint64_t TRANSPORT_FEATURE_DATAGRAMS = UINT64_C(1) << 7;

/* A link with at least this load_bytes is busy, and may preempt another link's resources. */
constexpr size_t TRANSPORT_BUSY_BYTES = KIB(128);

constexpr size_t TRANSPORT_CONTROL_MAX = 2048; /* bytes of one control message */
constexpr size_t TRANSPORT_OFFER_MAX = 1024;   /* bytes of the parameters in an offer or answer */

/* What a link needs to know about one kind of transport, even before an instance exists. */
struct transport_properties {
    const char *name;
    /* Normally the kind itself. Otherwise this kind is a substitute: it is enabled together with
     * `primary`, is reported as `primary`, and is used only while `primary` lacks resources. */
    enum transport_kind primary;
    /* It is the link's control connection: a handshake creates it instead of a driver, and it
     * implements send_control. Exactly one kind has this property. */
    bool is_control;
    /* The peer maps the replay log. So the peer must be on this host, payload is not encrypted, and
     * the transport fails only with the peer's process. */
    bool shares_memory;
    /* A ping's round trip excludes copying, encryption and scheduling delay. So a replay log that
     * fills up also grows to hold replay_growth_ms of throughput, up to replay_growth_max_bytes. */
    uint32_t replay_growth_ms;
    size_t replay_growth_max_bytes;
    uint64_t required_features; /* the bits that both hellos must set to enable a substitute */
};

struct transport_order {
    enum transport_kind kinds[TRANSPORT_PATH_COUNT]; /* most preferred first */
    size_t count;
};

/* TRANSPORT_PROTOCOL_ERROR closes the link; the others close only the transport. */
enum transport_failure {
    TRANSPORT_LOST,          /* an I/O error, or a graceful close */
    TRANSPORT_RESET,         /* the connection was reset, as when the peer's process is killed */
    TRANSPORT_NO_RESOURCES,  /* its resources are unavailable, or were preempted by a busier link */
    TRANSPORT_AUTH_FAILED,   /* a message failed authentication, so it may not be the peer's */
    TRANSPORT_PROTOCOL_ERROR /* the peer violated the protocol */
};

/* Part of every message. Each value is cumulative, so only the latest matters. */
struct transport_status {
    uint64_t acked; /* the sender has received every byte below this offset */
    uint8_t ping;   /* incremented to request a reply */
    uint8_t pong;   /* the last ping that the sender received on this transport */
};

struct transport_message {
    struct transport_status status;
    uint64_t offset;     /* of `data` in the link's byte sequence; undefined if `len` is 0 */
    const uint8_t *data; /* borrowed for the call; the peer may be able to modify it meanwhile */
    size_t len;
};

/* Owned by the link, so they accumulate across transports. */
struct transport_counters {
    uint64_t credit_stalls; /* times that payload waited for the transport's own flow control */
    uint64_t qp_errors;
    uint64_t work_requests; /* posted to a send queue */
    uint64_t bulk_bytes;    /* sent by RDMA WRITE */
    uint64_t rekeys;
    uint64_t retransmits;     /* datagrams that were presumed lost */
    uint64_t dropped_packets; /* invalid or duplicate datagrams */
};

struct device_info {
    unsigned vendor_id, part_id;
    char firmware[32], provider[16], provider_version[16];
};

/* The device that a transport uses. It may be passed between threads. */
struct transport_device_report {
    const char *fabric; /* "roce", "infiniband" or "iwarp"; nullptr if there is no device */
    char device[64], gid[46];
    unsigned port, gid_index, pkey;
    unsigned speed_mbit, mtu_bytes, dscp, service_level, inline_bytes;
    struct device_info model;
};

struct transport;

/* Inside these callbacks the owner must not call the transport's send, flush or destroy; it defers
 * them to the end of the loop iteration. Cursors and messages are borrowed for the call. */
struct transport_events {
    /* Delivers the offer or answer of a driver with has_async_params. */
    void (*on_local_params)(void *user, struct transport *transport, struct cursor params);
    /* Initiator: connect has validated the path. The responder learns that from the first message,
     * and sends nothing before it. */
    void (*on_ready)(void *user, struct transport *transport);
    void (*on_message)(void *user, struct transport *transport,
                       const struct transport_message *message);
    /* Delivers a message from the peer's send_control. May call send_control. */
    void (*on_control)(void *user, struct transport *transport, struct cursor message);
    /* A short send may be retried, min_referenced_offset has risen, or fit_replay_capacity may
     * return more. */
    void (*on_writable)(void *user, struct transport *transport);
    /* Runs at most once, possibly from inside send or flush. Afterwards no callback runs, and every
     * operation but destroy does nothing. */
    void (*on_failed)(void *user, struct transport *transport, enum transport_failure failure,
                      const struct error *err);
};

struct loop;
struct aead;
struct exporter_secret;

/* The parameters of a new transport, which makes a shallow copy. */
struct transport_setup {
    struct loop *loop;
    const struct transport_events *events;
    void *user;
    struct transport_counters *counters;
    struct replay_memory replay;
    bool is_initiator;
    uint64_t features;   /* the bits that both hellos set */
    uint64_t peer_key;   /* initiator: equal for all links to one peer */
    uint64_t load_bytes; /* the initial value of transport.load_bytes */
    uint32_t attempt;    /* unique for `secret`; 0 for the control connection */
    /* nullptr without credentials. Valid only during the call that creates the transport. */
    const struct exporter_secret *secret;
    bool encrypt; /* encrypt the payload; requires `secret` */
    uint64_t rekey_bytes;
};

struct transport_ops {
    /* Sends bytes of the replay log, and returns how many it accepted. If that is fewer than `len`,
     * on_writable follows. `offset` may jump in either direction between calls. */
    size_t (*send)(struct transport *transport, uint64_t offset, const uint8_t *data, size_t len);
    /* Ends a batch of sends. If status_pending is set, also sends a message without payload, now or
     * as soon as possible; payload that waits for credit does not delay it. */
    void (*flush)(struct transport *transport);
    /* Returns how much of the replay memory the link should use: about `requested_bytes`, and at
     * least REPLAY_MEMORY_MIN. Called at least once a tick while the transport is up, with 0 unless
     * it is active. Bytes beyond the result must still be sent correctly, if more slowly. */
    size_t (*fit_replay_capacity)(struct transport *transport, size_t requested_bytes);
    /* A device may briefly continue to send from the replay log. That is harmless: only
     * acknowledged bytes are overwritten, and the peer drops those as duplicates. */
    void (*destroy)(struct transport *transport);

    /* Required if a driver creates the transport. Initiator: handles the peer's `answer`. on_ready
     * or on_failed follows, unless the peer is unreachable; the owner has a timeout for that. */
    bool (*connect)(struct transport *transport, struct cursor answer, struct error *err);
    /* Required with is_control. Copies at most TRANSPORT_CONTROL_MAX bytes, and sends them by the
     * end of the loop iteration. The transport fails if too many remain unread. */
    void (*send_control)(struct transport *transport, const void *message, size_t len);

    /* The remaining operations may be nullptr, and are called only while the transport is up. */

    /* Limits the bytes that are queued on this host, and the size of a message, to about
     * `burst_bytes`. A transport whose network is never slow does not need it. */
    void (*limit_burst)(struct transport *transport, size_t burst_bytes);
    /* Called on each tick of the link; a dormant link has few. */
    void (*tick)(struct transport *transport);
    /* The link is idle: frees the memory that traffic has made resident. */
    void (*trim)(struct transport *transport);
    /* Called after replay_memory_discard_pages(). */
    void (*on_replay_discarded)(struct transport *transport);
    void (*fill_device_report)(const struct transport *transport,
                               struct transport_device_report *out);
};

struct transport {
    const struct transport_ops *ops;
    enum transport_kind kind;
    struct transport_setup setup;

    /* Set by the owner. */
    struct transport_status status;
    uint64_t load_bytes;    /* the link's traffic, with an exponential decay of about 3 s */
    bool status_pending;    /* the transport clears it when it sends any message */
    bool is_graceful_close; /* set before destroy: the close is no evidence against the route */

    /* Set by the transport. */
    bool failed;
    bool has_partial_input; /* a message is still arriving, so the peer is alive; the owner clears
                               it */
    uint64_t min_referenced_offset; /* the lowest offset that it may still read, or UINT64_MAX */
};

/* Creates the transports of one kind for one worker. An offer and its answer are sequences of
 * tagged fields. Both functions return nullptr on failure, and run no callback before they return.
 */
struct transport_driver {
    bool has_async_params; /* `offer` and `answer` write nothing; on_local_params follows */
    /* Initiator: creates a transport, and writes its parameters to `offer`. */
    struct transport *(*offer)(struct transport_driver *driver, const struct transport_setup *setup,
                               struct writer *offer, struct error *err);
    /* Responder: creates a transport that is ready to receive, and writes its parameters to
     * `answer`. */
    struct transport *(*answer)(struct transport_driver *driver,
                                const struct transport_setup *setup, struct cursor offer,
                                struct writer *answer, struct error *err);
    /* Returns true, and sets `err`, if a new transport would fail with TRANSPORT_NO_RESOURCES.
     * `is_retry` if the link's last attempt lacked resources too. May be nullptr. */
    bool (*is_full)(struct transport_driver *driver, const struct transport_setup *setup,
                    bool is_retry, struct error *err);
    /* All of its transports must have been destroyed. */
    void (*destroy)(struct transport_driver *driver);
};

const struct transport_properties *transport_get_properties(enum transport_kind kind);
const char *transport_kind_get_name(enum transport_kind kind);
bool transport_order_has(const struct transport_order *order, enum transport_kind kind);

/* For implementations */

void transport_init(struct transport *transport, const struct transport_ops *ops,
                    enum transport_kind kind, const struct transport_setup *setup);

/* Calls on_failed, unless the transport has failed already. */
void transport_fail(struct transport *transport, enum transport_failure failure,
                    const struct error *err);

/* A fit_replay_capacity for a transport that pins no memory. Its minimum lets the sender and the
 * receiver work at the same time. */
size_t transport_fit_unpinned_replay(struct transport *transport, size_t requested_bytes);

/* Derives the ciphers of both directions. The caller frees both, also on failure. */
[[nodiscard]] bool transport_create_aeads(const struct transport_setup *setup,
                                          struct aead **tx_aead, struct aead **rx_aead,
                                          struct error *err);
