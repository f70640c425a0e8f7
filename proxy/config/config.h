/* config/config.h: a parsed and validated ini file. It is immutable, so any thread may read it. It
 * owns all its strings and arrays; an unset string is nullptr, an unset endpoint ENDPOINT_NONE.
 * Relative paths are kept as written. */
#pragma once
#include "balance/balancer.h"
#include "base/buffer.h"
#include "base/log.h"
#include "mux/stream.h"
#include "net/address.h"
#include "rdma/common/settings.h"
#include "transport/transport.h"

constexpr size_t CONFIG_MAX_BYTES = MIB(1);

/* Numbers, sizes (bytes) and times (microseconds) are uint64_t, and choices are unsigned, so that
 * the option table can store them by offset. This is the value of "auto". */
constexpr uint64_t CONFIG_AUTO = UINT64_MAX;

/* Converts a time of the configuration, whose range check keeps the result within 32 bits. */
static inline uint32_t config_us_to_ms(uint64_t time_us)
{
    return (uint32_t)(time_us / 1000);
}

enum config_backend_balance {
    CONFIG_BACKENDS_AUTO, /* one name sticks to a working address; a list uses round robin */
    CONFIG_BACKENDS_ROUND_ROBIN,
    CONFIG_BACKENDS_FIRST
};
enum config_source_address {
    CONFIG_SOURCE_AUTO,
    CONFIG_SOURCE_LOOPBACK
};
enum config_check_kind {
    CONFIG_CHECK_NONE,
    CONFIG_CHECK_TCP,
    CONFIG_CHECK_HTTP,
    CONFIG_CHECK_GRPC
};
enum config_poll {
    CONFIG_POLL_EVENTS,
    CONFIG_POLL_ADAPTIVE,
    CONFIG_POLL_SPIN,
    CONFIG_POLL_YIELD,
    CONFIG_POLL_AUTO
};

struct config_endpoints {
    struct endpoint *items;
    size_t count;
    uint32_t *weights; /* one for each item; only for peers */
};

/* At most one is set. */
struct config_fallback {
    struct endpoint endpoint;
    bool direct;
};

struct config_check {
    enum config_check_kind kind;
    char *request_target; /* a path, a gRPC service, or nullptr */
};

struct config_ranges {
    struct address_range *items;
    size_t count;
};

struct config_proxy {
    char *name; /* never nullptr; it and every other name have at most 255 bytes */
    struct endpoint listen, admin;
    bool remote_streams;
    struct transport_order transport;
    uint64_t workers; /* or CONFIG_AUTO */
    char *secret_file, *old_secret_file, *cert_file, *key_file, *ca_file;
    bool encrypt, allow_unauthenticated;
    uint64_t rekey_after_bytes;
    unsigned poll; /* enum config_poll */
    uint64_t spin_time_us;
    uint64_t failover_timeout_us, resume_timeout_us, drain_timeout_us, handshake_timeout_us;
    uint64_t tcp_keepalive_us; /* or CONFIG_AUTO */
    uint64_t dns_refresh_us, http2_ping_us;
    uint64_t max_probation_us;
    uint64_t replace_timeout_us; /* or 0 */
    uint64_t max_streams, max_links, max_handshakes, max_buffered_bytes;
    uint64_t max_pinned_bytes; /* or CONFIG_AUTO */
    uint64_t stream_window_bytes, link_buffer_bytes, max_header_bytes;
    char *shm_dir;
    bool rings;
    unsigned log_format, log_level; /* enum log_format, enum log_level */
    bool log_streams;
};

struct config_rdma {
    char *device;                   /* nullptr for auto */
    uint64_t port, gid_index, pkey; /* each may be CONFIG_AUTO */
    unsigned mtu_bytes;             /* 0 for auto */
    uint64_t dscp, service_level, ack_timeout_us, retries, slots, slot_bytes;
    bool bulk;
    unsigned queue_pairs; /* enum rdma_queue_pairs */
};

/* Both are 0 when unset. */
struct config_rate {
    uint64_t bytes_per_second, burst_bytes;
};

/* Routes that share a listener have one protocol and differ in what they match. */
struct config_route {
    char *name;
    uint64_t socket_mode;          /* or 0 */
    struct config_endpoints peers; /* empty if peer_port is set */
    uint64_t peer_port;            /* or 0 */
    uint64_t peer_idle_timeout_us;
    unsigned balance;  /* enum balancer_policy */
    unsigned protocol; /* enum mux_protocol */
    struct endpoint listen;
    struct config_fallback fallback;
    bool prefer_local, wait_for_backend;
    char *service;             /* never nullptr */
    const char *protocol_name; /* the synonym that the file uses; static */
    char *path_prefix, *authority;
    struct config_ranges captures;
    char *peer_identity; /* patterns, separated by single spaces */
    uint64_t connect_timeout_us;
    uint64_t idle_timeout_us; /* or 0 */
    struct config_rate rate;
};

struct config_service {
    char *name;
    struct config_endpoints backends;
    unsigned balance; /* enum config_backend_balance */
    struct config_check health_check;
    uint64_t health_interval_us, health_timeout_us;
    uint64_t max_streams, idle_timeout_us; /* each may be 0, for none */
    char *allow;                           /* patterns, separated by single spaces */
    unsigned source_address;               /* enum config_source_address */
    bool proxy_protocol;
    uint64_t connect_timeout_us;
    struct config_rate rate;
};

struct config {
    struct config_proxy proxy;
    struct config_rdma rdma;
    struct config_route *routes;
    struct config_service *services;
    size_t route_count, service_count;
    bool uses_variables;       /* a ${NAME} expanded to some text */
    unsigned credentials_line; /* of secret_file or cert_file, for errors in those files */
};

/* On failure both return nullptr with "FILE:LINE: cause" in `err`. They read the environment, but
 * do not bind, resolve names or open other files. config_parse() uses `path` only in messages. */
struct config *config_parse(const char *path, const void *text, size_t len, struct error *err);
struct config *config_load(const char *path, struct error *err);

/* Appends the file to `text`, which the caller frees even on failure. */
[[nodiscard]] bool config_read_file(const char *path, struct buffer *text, struct error *err);

/* Appends what config_print_capture_list() would for the file, or fails like config_load(). It
 * parses only the values that the list depends on, so other variables may be unset. */
[[nodiscard]] bool config_read_capture_list(const char *path, struct buffer *out,
                                            struct error *err);

/* Accepts nullptr. */
void config_free(struct config *config);

/* Returns false, naming the key in `err`, if `next` changes a key that needs a restart. */
[[nodiscard]] bool config_can_reload(const struct config *current, const struct config *next,
                                     struct error *err);

/* Appends canonical ini that parses back to the same configuration. */
void config_print(const struct config *config, struct buffer *out);

/* Appends the value of `key`, which must be a key of routes, or nothing if it is unset. */
void config_print_route_value(const struct config_route *route, const char *key,
                              struct buffer *out);

/* Appends the captured ranges for the library's SIDELANE_CAPTURE, one to a line. A leading `?`
 * marks a range whose route has `fallback = direct`. */
void config_print_capture_list(const struct config *config, struct buffer *out);

/* Appends the reference page, as Markdown. */
void config_print_reference(struct buffer *out);
