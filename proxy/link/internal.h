/* link/internal.h: the state that the files of link/ share. */
#pragma once
#include "base/log.h"
#include "link/active_path.h"
#include "link/link.h"
#include "link/path_set.h"

enum link_phase {
    LINK_PHASE_AWAITING_BEST_PATH,  /* initiator only; it sends nothing but control messages */
    LINK_PHASE_AWAITING_FIRST_PATH, /* the first path that is up becomes active */
    LINK_PHASE_ACTIVE,
    LINK_PHASE_AWAITING_NEXT_PATH,
    LINK_PHASE_CLOSING,       /* by link_close(); link_free() sends CLOSE */
    LINK_PHASE_CLOSED_BY_PEER /* CLOSE was received */
};

/* Why the link left its active path, if the path did not fail. Such a switch is not a failover. */
enum path_switch_reason {
    PATH_SWITCH_NONE,
    PATH_SWITCH_REAUTH,      /* the control connection was active, and a handshake replaces it */
    PATH_SWITCH_NO_RESOURCES /* the path was released, and the link is on no better one yet */
};

/* Re-authentication replaces a working control connection, so its close is not a failure. */
enum link_reauth_phase {
    LINK_REAUTH_NONE,
    LINK_REAUTH_EXPECTED,    /* responder: only a replacement of the connection is expected */
    LINK_REAUTH_CLOSING,     /* any close of the connection is expected */
    LINK_REAUTH_RECONNECTING /* the connection is closed, and its replacement has not arrived */
};

/* Evidence that the peer's process has died: the control connection was reset. */
struct reset_evidence {
    uint32_t grace_ms; /* how long a responder waits for a resume; 0 if there was no reset */
    uint32_t age_ms, port_closed_ms;
    bool is_port_closed; /* the last redial was refused */
};

struct control_connection {
    struct reset_evidence reset;
    enum link_reauth_phase reauth;
    unsigned ticks_until_close; /* of path_set.silent_connection; 0 keeps it open */
    bool has_connected;
};

struct link_idle {
    uint32_t idle_ms;            /* since bytes were transferred or a path changed; saturates */
    uint64_t transferred_bytes;  /* at the last tick */
    uint64_t written_at_discard; /* when the replay log's pages were last discarded */
};

struct link {
    const struct link_settings *settings;
    const struct link_events *events;
    void *user;
    enum link_phase phase;
    bool flush_pending, selection_pending;
    struct mux *mux;
    struct active_path active;
    struct link_counters counters;

    uint32_t age_ms;
    uint32_t silent_ms;  /* since the last input on any path */
    uint32_t no_path_ms; /* in LINK_PHASE_AWAITING_NEXT_PATH */
    uint32_t since_window_check_ms;
    struct link_idle idle;
    struct control_connection connection;
    enum path_switch_reason switch_reason;
    uint64_t stalls_reported; /* mux_state.window_stalls at link_retire() */
    struct path_set path_set;
    struct replay_memory replay;

    bool is_initiator, encrypt;
    uint64_t features;
    struct peer_info *peer;
    const char *suspend_cause; /* nullptr unless the link is suspended */
    bool has_successor, has_warned_of_no_path, is_retired;
    struct owned_string close_cause;
};

static inline bool link_is_closing(const struct link *link)
{
    return link->phase == LINK_PHASE_CLOSING || link->phase == LINK_PHASE_CLOSED_BY_PEER;
}

static inline void link_schedule_flush(struct link *link)
{
    if (link->flush_pending)
        return;
    link->flush_pending = true;
    link->events->on_wake(link->user);
}

static inline void link_schedule_path_selection(struct link *link)
{
    link->selection_pending = true;
    link_schedule_flush(link);
}

/* phase.c */

/* Prefixes the message with the link's direction and peer. */
PRINTF_LIKE(3, 4)
void link_log(const struct link *link, enum log_level level, const char *format, ...);

/* A closing link stays in its phase. */
void link_enter_phase(struct link *link, enum link_phase phase);

/* control_connection.c */

/* Handles the peer's REAUTH message. */
void link_handle_reauth(struct link *link);

/* Records that the control connection closed. Returns true if the close was expected, as part of
 * re-authentication, and so must not count as a failure. */
bool link_record_disconnect(struct link *link);

/* outage.c */

/* Records a reset of the control connection. `was_up` if the peer was responding on it. */
void link_record_reset(struct link *link, bool was_up);

/* Records a message on path_set.silent_connection. */
void link_record_silent_connection_input(struct link *link);

/* Call last in each tick. May reset new streams, and close the link. */
void link_tick_outage(struct link *link);

/* path_selection.c */

/* Activates the best path that is up. Must not be called from a transport's callback. */
void link_select_path(struct link *link);
void link_tick_path_selection(struct link *link);
path_set_down_fn link_on_path_down;

/* dormancy.c */

/* Call on each tick in LINK_PHASE_ACTIVE. Frees the memory of an idle link. */
void link_tick_idle(struct link *link);
