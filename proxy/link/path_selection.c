/* link/path_selection.c: chooses the active path, and counts and logs failovers. */
#include "link/internal.h"

#include <string.h>

/* How long a new link waits for a preferred transport before it starts on another. */
constexpr uint32_t BEST_PATH_WAIT_MS = 1000;

static void deactivate_path(struct link *link, enum path_switch_reason reason)
{
    link->switch_reason = reason;
    if (reason == PATH_SWITCH_NONE) {
        link->counters.failovers++;
        path_record_failure(link->active.path);
    }
    link->active.path = nullptr;
    link_enter_phase(link, LINK_PHASE_AWAITING_NEXT_PATH);
}

void link_on_path_down(void *user, const struct path *path, const struct error *reason, bool failed)
{
    struct link *link = user;
    const char *name = path->properties->name;
    bool is_control = path == link->path_set.control;
    bool is_reauth = is_control ? link_record_disconnect(link) : false;
    if (is_reauth)
        link_log(link, LOG_LEVEL_DEBUG, "%s closed for re-authentication: %s", name, reason->text);
    else if (failed && path->state == PATH_UP)
        link_log(link, LOG_LEVEL_WARNING, "%s failed: %s", name, reason->text);
    else if (strcmp(owned_string_get(&path->reason), reason->text) != 0)
        link_log(link, LOG_LEVEL_INFO, "%s is not available: %s", name, reason->text);

    if (path == link->active.path && is_reauth)
        deactivate_path(link, PATH_SWITCH_REAUTH);
    else if (path == link->active.path)
        deactivate_path(link, failed ? PATH_SWITCH_NONE : PATH_SWITCH_NO_RESOURCES);
    link_schedule_path_selection(link);
    if (is_control)
        link->events->on_disconnect(link->user);
}

static void record_path_switch(struct link *link, const struct path *path)
{
    const struct path_set *set = &link->path_set;
    const struct path *previous = link->active.last_path;
    const char *verb = "up on";
    if (link->switch_reason == PATH_SWITCH_NO_RESOURCES ||
        (link->active.path != nullptr && path_is_substitute(link->active.path))) {
        verb = "moved to";
    } else if (previous != nullptr) {
        bool is_return = path_set_get_rank(set, path) <= path_set_get_rank(set, previous);
        link->counters.returns += is_return;
        verb = is_return ? "returned to" : "failed over to";
    }
    char reason[2 * ERROR_TEXT_SIZE];
    path_set_format_reason(set, path, reason, sizeof reason);
    if (reason[0] != '\0')
        link_log(link, LOG_LEVEL_INFO, "%s %s (%s)", verb, path->properties->name, reason);
    else
        link_log(link, LOG_LEVEL_INFO, "%s %s", verb, path->properties->name);
}

static void activate_path(struct link *link, struct path *path)
{
    const struct path_set *set = &link->path_set;
    /* During re-authentication, moving to a lower-ranked path and back is not worth a report. */
    bool is_interim = link->switch_reason == PATH_SWITCH_REAUTH &&
                      path_set_get_rank(set, path) >= path_set_get_rank(set, set->control);
    if (!is_interim)
        record_path_switch(link, path);
    /* While the link is on a temporary path, the reason also explains the next switch. */
    bool is_temporary = link->switch_reason == PATH_SWITCH_NO_RESOURCES
                            ? path == set->control
                            : is_interim && path != set->control;
    if (!is_temporary)
        link->switch_reason = PATH_SWITCH_NONE;
    link_enter_phase(link, LINK_PHASE_ACTIVE);
    link->no_path_ms = link->idle.idle_ms = 0;
    active_path_switch(&link->active, path, link->mux);
}

void link_select_path(struct link *link)
{
    path_set_send_offers(&link->path_set);
    link->selection_pending = false;
    link->events->on_change(link->user);
    if (link->phase == LINK_PHASE_AWAITING_BEST_PATH) {
        bool may_wait =
            link->age_ms < min(BEST_PATH_WAIT_MS, link_get_heartbeat_ms(link->settings));
        if (may_wait && path_set_expects_better(&link->path_set))
            return;
        link_enter_phase(link, LINK_PHASE_AWAITING_FIRST_PATH);
    }
    struct path *best = path_set_find_best(&link->path_set);
    if (best != nullptr && best != link->active.path)
        activate_path(link, best);
}

/* The responder cannot ping a path before it receives a message on it, and its timeouts may be
 * shorter than our heartbeat interval. The ping waits for the active path's first pong, so that the
 * responder does not start on the control connection. */
static void send_initial_ping(struct link *link)
{
    struct path *control = link->path_set.control;
    const struct path *active = link->active.path;
    if (link->phase != LINK_PHASE_AWAITING_BEST_PATH && control->state == PATH_UP &&
        control->rtt_us == 0 && control->ping_sent_us == 0 &&
        (active == nullptr || active->rtt_us != 0))
        path_send_ping(control);
}

/* `sidelane doctor` tries shm by itself with every peer on its host, even across network
 * namespaces. Any other initiator that lists only shm logs the warning itself. */
static bool has_initiator_chosen_only_shm(const struct link *link)
{
    const struct path_set *set = &link->path_set;
    return !set->setup.is_initiator && set->order.count == 1 &&
           set->paths[set->order.kinds[0]].properties->shares_memory &&
           transport_order_has(&link->settings->transports, set->control->kind);
}

static void warn_of_no_path(struct link *link)
{
    char reason[2 * ERROR_TEXT_SIZE];
    if (link->has_warned_of_no_path || link->age_ms < BEST_PATH_WAIT_MS)
        return;
    path_set_format_reason(&link->path_set, nullptr, reason, sizeof reason);
    link->has_warned_of_no_path = reason[0] != '\0';
    if (link->has_warned_of_no_path)
        link_log(link, has_initiator_chosen_only_shm(link) ? LOG_LEVEL_INFO : LOG_LEVEL_WARNING,
                 "no usable transport: %s", reason);
}

void link_tick_path_selection(struct link *link)
{
    if (link->phase == LINK_PHASE_AWAITING_BEST_PATH)
        link_select_path(link);
    else
        path_set_send_offers(&link->path_set);
    send_initial_ping(link);

    if (link->phase == LINK_PHASE_ACTIVE) {
        active_path_tick(&link->active, link->mux);
        path_set_release_lower_ranked(&link->path_set, link->active.path);
        /* A better path may have completed its probation. */
        if (path_set_find_best(&link->path_set) != link->active.path)
            link_schedule_path_selection(link);
    } else if (link->phase == LINK_PHASE_AWAITING_NEXT_PATH) {
        link->no_path_ms += link_get_tick_ms(link->settings);
    } else {
        warn_of_no_path(link);
    }
}

bool link_lacks_data_path(const struct link *link)
{
    return link->active.path == nullptr && link->phase != LINK_PHASE_AWAITING_BEST_PATH &&
           link->path_set.control->state == PATH_UP;
}

bool link_is_setting_up(const struct link *link)
{
    path_set_for_each (path, &link->path_set)
        if (path_is_connecting(path) &&
            (path != link->path_set.control || link->active.last_path == nullptr))
            return true;
    return false;
}
