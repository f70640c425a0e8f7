/* stream/account.h: accounting for the streams of one route or service in one worker: counters,
 * limits and rate-limited logging. An account is reference-counted, so that its streams can outlive
 * a reload. Call only from that worker, except for the stream_limit functions. */
#pragma once
#include "balance/outlier_stats.h"
#include "base/budget.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/rate_limit.h"
#include "common/ring_abi.h"
#include "event/loop.h"
#include "mux/stream.h"
#include "net/liveness.h"
#include "stream/stream_registry.h"

constexpr int ACCOUNT_GRPC_CODES = 17;
constexpr int ACCOUNT_OPEN_BUCKETS = 10;

/* Upper bounds of all but the last bucket of open_buckets. */
extern const uint64_t account_open_bounds_us[ACCOUNT_OPEN_BUCKETS - 1];

/* Every member is a uint64_t, because account_stats_add() sums the struct as an array. */
struct account_stats {
    uint64_t streams, streams_total;
    uint64_t bytes_in, bytes_out; /* payload read from and written to local connections */
    uint64_t resets[MUX_REASON_COUNT];
    uint64_t retries, fallbacks;
    uint64_t fallback_streams; /* the part of `streams` that is on the fallback */
    uint64_t open_buckets[ACCOUNT_OPEN_BUCKETS], open_sum_us; /* buckets are not cumulative */
    uint64_t grpc_codes[ACCOUNT_GRPC_CODES];
    /* These count local connections, each of which may carry many HTTP/2 calls. */
    uint64_t ring_streams, socket_streams[RING_REASON_COUNT], ring_exits[RING_REASON_COUNT];
    uint64_t ring_bytes;
};

/* Accepts nullptr for `addend`. */
void account_stats_add(struct account_stats *sum, const struct account_stats *addend);
uint64_t account_stats_count_resets(const struct account_stats *stats);

/* A service's max_streams, counted over all workers. Reference-counted and thread-safe. */
struct stream_limit;

/* Returns one reference, or nullptr when out of memory. */
struct stream_limit *stream_limit_new(size_t max_streams);

/* Both accept nullptr. */
struct stream_limit *stream_limit_ref(struct stream_limit *limit);
void stream_limit_unref(struct stream_limit *limit);

/* The state that all accounts of one worker share. */
struct worker_context {
    struct loop *loop;
    struct budget *stream_budget; /* the process's max_streams */
    bool log_streams;
    size_t active_count; /* streams and client connections that a shutdown waits for */
    struct stream_registry registry;
    struct liveness_settings liveness; /* of local connections */
};

struct account {
    struct worker_context *context;
    const char *kind; /* "route" or "service"; "ingress" or "egress" for unmatched streams */
    char name[MUX_NAME_SIZE];
    struct account_stats stats;
    /* Each of these two is a reference or nullptr, and a reload may replace it. */
    struct rate_limit *rate_limit;
    struct stream_limit *stream_limit;
    uint32_t idle_timeout_ms; /* applies to new streams; 0 disables it */
    struct outlier_stats outliers;
    struct log_limit reset_log_limits[MUX_REASON_COUNT], ejection_log_limit, fallback_log_limit;
    unsigned ref_count;
};

/* Borrows `context` and `kind`. Returns one reference, or nullptr when out of memory. */
struct account *account_new(struct worker_context *context, const char *kind, const char *name);
struct account *account_ref(struct account *account);
void account_unref(struct account *account);

/* Takes its own reference to `rate`, which may be nullptr. */
void account_set_rate(struct account *account, struct rate_limit *rate);

/* Takes its own reference to `limit`, which may be nullptr, and adds the open streams to it. */
void account_set_limit(struct account *account, struct stream_limit *limit);

/* Counts `sample` for the peer or backend at `address`, and logs an ejection or readmission in
 * `decision`. `name` is empty for a backend. */
void account_record_ejection_sample(struct account *account, const struct address *address,
                                    const char *name, const struct ejection_sample *sample,
                                    struct ejection_decision decision);

/* Records how long a stream took to reach its backend. */
void account_record_open_latency(struct account *account, uint64_t latency_us);

/* Counts `reset`, and logs it unless an application caused it. For a stream that has a
 * stream_info, use stream_info_record_failure(). */
void account_record_reset(struct account *account, const struct mux_reset *reset);

/* `stats` must be the member of an account. */
static inline const struct outlier_stats *
account_get_outliers_from_stats(const struct account_stats *stats)
{
    return &container_of(stats, struct account, stats)->outliers;
}

struct stream_io_state;
struct stream_info;

/* The admin operations that each kind of stream (TCP relay, HTTP/2 call) implements. */
struct stream_info_ops {
    void (*get_io_state)(const struct stream_info *info, struct stream_io_state *state);
    /* Resets both sides immediately, and frees the stream. */
    void (*abort)(struct stream_info *info, const struct mux_reset *reset);
};

enum stream_sender : uint8_t {
    STREAM_SENDER_NONE,
    STREAM_SENDER_LOCAL,
    STREAM_SENDER_REMOTE
};

/* One stream's counters. Every idle stream embeds one, so keep it small. */
struct stream_info {
    struct list node; /* in the stream_registry */
    const struct stream_info_ops *ops;
    struct account *account;
    uint64_t started_us;
    uint64_t bytes_in, bytes_out;
    struct interned_address *address; /* the backend or the original destination; or nullptr */
    enum mux_reason reset_reason;     /* valid if `failed` */
    uint32_t last_activity_s;         /* clock_coarse_s() at the last payload byte */
    struct ip_port client;
    uint16_t source_port; /* as in struct local_conn_info */
    enum stream_sender last_sender;
    bool failed : 1, uses_fallback : 1;
};

/* Admits a stream to `account`. Returns false if the process or the service is at max_streams;
 * `rejection` then has the reason, and has been counted. */
[[nodiscard]] bool stream_info_init(struct stream_info *info, struct account *account,
                                    const struct stream_info_ops *ops, struct mux_reset *rejection);

/* Call exactly once after each successful stream_info_init(). */
void stream_info_deinit(struct stream_info *info);

/* These values only appear in reports. */
void stream_info_set_client(struct stream_info *info, struct ip_port client);
void stream_info_set_address(struct stream_info *info, const struct address *address);

/* Adds the stream to its account's `fallback_streams`, or removes it. Idempotent. */
void stream_info_set_uses_fallback(struct stream_info *info, bool uses_fallback);

/* Counts and logs only the first `reset` of a stream. */
void stream_info_record_failure(struct stream_info *info, const struct mux_reset *reset);

static inline void stream_info_record_activity(struct stream_info *info, enum stream_sender sender,
                                               size_t len)
{
    if (len == 0)
        return;
    info->last_sender = sender;
    info->last_activity_s = clock_coarse_s();
}

static inline void stream_info_add_bytes_in(struct stream_info *info, size_t len)
{
    stream_info_record_activity(info, STREAM_SENDER_LOCAL, len);
    info->bytes_in += len;
    info->account->stats.bytes_in += len;
}

static inline void stream_info_add_bytes_out(struct stream_info *info, size_t len)
{
    stream_info_record_activity(info, STREAM_SENDER_REMOTE, len);
    info->bytes_out += len;
    info->account->stats.bytes_out += len;
}
