/* link/outage.c: decides how long a link waits for a peer that it cannot reach. Established streams
 * wait for resume_timeout, unless there is evidence that the peer's process has died. Nothing else
 * outlasts a short outage. */
#include "link/internal.h"

/* Bounds the work of one tick. */
constexpr size_t RESETS_PER_TICK = 512;

/* The silent connection is read until its input pauses for a tick, since CLOSE may follow. */
constexpr unsigned SILENT_CONNECTION_CLOSE_TICKS = 2;

/* A connection that was not up may have been abandoned by a live initiator, which then needs time
 * to notice that the network is back. */
void link_record_reset(struct link *link, bool was_up)
{
    link->connection.reset =
        (struct reset_evidence){.grace_ms = was_up ? link->settings->failover_ms
                                                   : link_get_short_outage_ms(link->settings)};
}

/* An initiator that still sends on it may not have noticed the outage; a close makes it redial. */
void link_record_silent_connection_input(struct link *link)
{
    link->silent_ms = 0;
    if (!link->is_initiator)
        link->connection.ticks_until_close = SILENT_CONNECTION_CLOSE_TICKS;
}

static void tick_silent_connection(struct link *link)
{
    const struct transport *transport = link->path_set.silent_connection;
    unsigned *ticks_until_close = &link->connection.ticks_until_close;
    if (transport != nullptr && (transport->failed || *ticks_until_close == 1))
        path_set_close_silent_connection(&link->path_set);
    if (*ticks_until_close > 0)
        --*ticks_until_close;
}

static void tick_reset_evidence(struct link *link)
{
    struct reset_evidence *reset = &link->connection.reset;
    uint32_t tick_ms = link_get_tick_ms(link->settings);
    if (reset->grace_ms == 0)
        return;
    reset->age_ms += tick_ms;
    reset->port_closed_ms = reset->is_port_closed ? reset->port_closed_ms + tick_ms : 0;
    /* Input on another path, long after the reset, proves that a middlebox sent it. */
    if (reset->age_ms > link->silent_ms + link->settings->failover_ms)
        *reset = (struct reset_evidence){};
}

/* A reset would end a direct connection too, but here it may come from a middlebox that is
 * restarting. That gets a grace period, unless a shared-memory path, which crosses no middlebox,
 * failed too. The initiator's period is the shorter one, so that it never resumes a link that the
 * responder has just closed. */
static bool is_peer_dead(const struct link *link)
{
    const struct reset_evidence *reset = &link->connection.reset;
    if (reset->grace_ms == 0)
        return false;
    bool lost_shared_memory = false;
    path_set_for_each (path, &link->path_set) {
        if (path->state == PATH_UP)
            return false;
        lost_shared_memory |= path->properties->shares_memory && path->was_up;
    }
    if (!link->is_initiator)
        return reset->age_ms >=
               (lost_shared_memory ? link->settings->failover_ms : reset->grace_ms);
    return reset->is_port_closed &&
           (lost_shared_memory || reset->port_closed_ms >= link->settings->failover_ms / 3 * 2);
}

static uint32_t get_outage_ms(const struct link *link)
{
    return max(link->silent_ms, link->no_path_ms);
}

bool link_is_in_long_outage(const struct link *link)
{
    return get_outage_ms(link) > link_get_short_outage_ms(link->settings);
}

/* `rule` names the limit that `timeout_ms` comes from. */
static struct error format_timeout_error(const struct link *link, uint32_t timeout_ms,
                                         const char *rule)
{
    struct error cause;
    char reason[ERROR_TEXT_SIZE];
    path_set_format_reason(&link->path_set, nullptr, reason, sizeof reason);
    if (link->no_path_ms > timeout_ms)
        error_set(&cause, 0, "no transport for %u ms (%s): %s", timeout_ms, rule, reason);
    else
        error_set(&cause, 0, "the peer has been silent for %u ms (%s)", timeout_ms, rule);
    return cause;
}

/* A stream whose OPEN frame is unacknowledged is not retried, since the peer may have it. */
static void handle_long_outage(struct link *link)
{
    uint32_t timeout_ms = link_get_short_outage_ms(link->settings);
    if (mux_has_unacked_open(link->mux)) {
        struct error cause = format_timeout_error(link, timeout_ms, "the stream is new");
        error_set(&cause, 0, "the link to %s is down: %s", link->peer->name, cause.text);
        mux_reset_unacked_streams(link->mux, RESETS_PER_TICK, cause.text);
    }
    if (!mux_has_streams_to_resume(link->mux))
        link_close(link, "%s", format_timeout_error(link, timeout_ms, "no open streams").text);
}

void link_tick_outage(struct link *link)
{
    uint32_t resume_ms = link->settings->resume_ms;
    struct path *active = link->active.path;
    /* A call is accepted only with its response, so until then only the ack shows that it has
     * arrived. Repeating an outstanding ping on every tick would add to any congestion. */
    if (active != nullptr && active->ping_sent_us == 0 && mux_has_unacked_open(link->mux))
        path_send_ping(active);
    tick_silent_connection(link);
    tick_reset_evidence(link);

    if (is_peer_dead(link))
        link_close(link, "the peer is gone");
    else if (get_outage_ms(link) > resume_ms)
        link_close(link, "%s", format_timeout_error(link, resume_ms, "resume_timeout").text);
    else if (link_is_in_long_outage(link))
        handle_long_outage(link);
}
