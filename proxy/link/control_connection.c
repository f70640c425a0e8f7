/* link/control_connection.c: replaces a link's TCP connection, and classifies its close as part of
 * re-authentication or as a failure. The link's owner decides when to authenticate again, and makes
 * the new connection. */
#include "link/internal.h"

#include "base/string_util.h"

void link_attach_connection(struct link *link, struct transport *transport,
                            const struct exporter_secret *secret, const char *peer_address)
{
    struct control_connection *connection = &link->connection;
    if (connection->reauth == LINK_REAUTH_EXPECTED)
        connection->reauth = LINK_REAUTH_CLOSING;
    path_set_attach_connection(&link->path_set, transport, secret);
    string_copy(link->peer->address, sizeof link->peer->address, peer_address);
    link->silent_ms = link->idle.idle_ms = 0;
    if (connection->has_connected) {
        link->counters.resumes++;
        link_log(link, LOG_LEVEL_INFO, "%s on a new TCP connection",
                 connection->reauth == LINK_REAUTH_NONE ? "resumed" : "authenticated again");
    }
    *connection = (struct control_connection){.has_connected = true};
    if (link->has_successor && !link->is_initiator)
        path_set_send_notice(&link->path_set, CONTROL_REPLACED);
    link_schedule_path_selection(link);
}

bool link_is_connected(const struct link *link)
{
    return link->path_set.control->state != PATH_DOWN;
}

uint32_t link_get_connected_ms(const struct link *link)
{
    return link->path_set.control->up_ms;
}

void link_request_reauth(struct link *link)
{
    if (link_is_closing(link) || !link_is_connected(link))
        return;
    /* The responder closes the old connection as it sends its hello on the new one, and the
     * initiator may see either first. */
    link->connection.reauth = link->is_initiator ? LINK_REAUTH_CLOSING : LINK_REAUTH_EXPECTED;
    path_set_send_notice(&link->path_set, CONTROL_REAUTH);
    link_schedule_flush(link);
}

void link_handle_reauth(struct link *link)
{
    if (link->is_initiator)
        link->events->on_reauth_request(link->user);
    else
        link->connection.reauth = LINK_REAUTH_EXPECTED;
}

bool link_record_disconnect(struct link *link)
{
    bool is_expected = link->connection.reauth == LINK_REAUTH_CLOSING;
    link->connection.reauth = is_expected ? LINK_REAUTH_RECONNECTING : LINK_REAUTH_NONE;
    return is_expected;
}

void link_record_redial_failure(struct link *link, bool port_closed)
{
    struct control_connection *connection = &link->connection;
    const struct path *control = link->path_set.control;
    /* The close was expected for re-authentication, but the redial failed, so report it now. */
    if (connection->reauth == LINK_REAUTH_RECONNECTING) {
        link_log(link, LOG_LEVEL_WARNING, "%s failed: %s", control->properties->name,
                 owned_string_get(&control->reason));
        if (link->switch_reason == PATH_SWITCH_REAUTH) {
            link->counters.failovers++;
            link->switch_reason = PATH_SWITCH_NONE;
        }
    }
    connection->reauth = LINK_REAUTH_NONE;
    connection->reset.is_port_closed = port_closed;
}

void link_announce_successor(struct link *link)
{
    link->has_successor = true;
    path_set_send_notice(&link->path_set, CONTROL_REPLACED);
    link_schedule_flush(link);
}

bool link_has_successor(const struct link *link)
{
    return link->has_successor;
}
