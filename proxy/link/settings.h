/* link/settings.h: the settings and dependencies that the links of one worker share. Every pointer
 * is borrowed for the lifetime of those links. */
#pragma once
#include "mux/mux.h"
#include "transport/transport.h"

/* The feature bits that every hello must set: 0 to 3, 5, 6 and 8 (docs/protocol.md). */
constexpr uint64_t LINK_FEATURES_REQUIRED = 0x16f;

/* The responder sends LAST_STREAM before CLOSE. */
constexpr uint64_t LINK_FEATURE_LAST_STREAM = UINT64_C(1) << 10;

/* All feature bits that this release supports. */
constexpr uint64_t LINK_FEATURES = LINK_FEATURES_REQUIRED | LINK_FEATURE_LAST_STREAM |
                                   MUX_FEATURE_PROBES | TRANSPORT_FEATURE_DATAGRAMS |
                                   MUX_FEATURE_SMALL_WINDOWS;

struct link_settings {
    struct transport_order transports;
    struct transport_driver *drivers[TRANSPORT_PATH_COUNT]; /* none for the control connection */
    struct loop *loop;                                      /* only passed on to transports */
    uint64_t features;                                      /* the bits that our hellos set */
    uint32_t failover_ms, resume_ms, max_probation_ms;
    size_t stream_window_bytes, replay_bytes;
    uint64_t rekey_bytes;
    struct budget *window_reserve, *window_budget;

    /* Used only to measure round trips. Must return more than 0. */
    uint64_t (*get_time_us)(void *user);
    /* Returns a random value near `ms`, so that links do not retry at the same time. */
    uint32_t (*add_jitter)(void *user, uint32_t ms);
    void *user;
};

constexpr uint32_t LINK_SHORT_OUTAGE_MS = 15000;
constexpr uint32_t LINK_HEARTBEATS_PER_TIMEOUT = 4;
constexpr uint32_t LINK_TICK_MAX_MS = 100;
constexpr uint32_t LINK_HEARTBEATS_PER_KEEPALIVE = 10;
constexpr uint32_t LINK_DORMANT_TICKS_MAX = 75;

static inline uint32_t link_get_heartbeat_ms(const struct link_settings *settings)
{
    return min(settings->failover_ms, settings->resume_ms) / LINK_HEARTBEATS_PER_TIMEOUT;
}

/* Returns how long an outage may last before it ends new streams, and a link that has no others. */
static inline uint32_t link_get_short_outage_ms(const struct link_settings *settings)
{
    return min(max(LINK_SHORT_OUTAGE_MS, settings->failover_ms), settings->resume_ms);
}

/* A link counts ticks instead of reading a clock, so that a stall of this process (a CPU quota, a
 * debugger) does not expire the peer's timeouts. */
static inline uint32_t link_get_tick_ms(const struct link_settings *settings)
{
    return min(LINK_TICK_MAX_MS, link_get_heartbeat_ms(settings));
}

/* Returns the number of ticks between the keepalives of a dormant link. */
static inline uint32_t link_get_dormant_ticks(const struct link_settings *settings)
{
    return min(LINK_HEARTBEATS_PER_KEEPALIVE * link_get_heartbeat_ms(settings) /
                   link_get_tick_ms(settings),
               LINK_DORMANT_TICKS_MAX);
}
