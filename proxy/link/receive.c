/* link/receive.c: a link's handlers for the events of its transports. */
#include "link/internal.h"

#include "base/hash.h"

/* Returns nullptr if the link is closing, or if `transport` is closed and awaits its destruction.
 */
static struct path *find_path(struct link *link, const struct transport *transport)
{
    struct path *path = &link->path_set.paths[transport->kind];
    return path->transport == transport && !link_is_closing(link) ? path : nullptr;
}

static void close_for_protocol_error(struct link *link, const struct error *err)
{
    link_close(link, "protocol error: %s", err->text);
}

static void on_local_params(void *user, struct transport *transport, struct cursor params)
{
    struct link *link = user;
    struct path *path = find_path(link, transport);
    if (path != nullptr)
        path_set_send_params(&link->path_set, path, params);
}

static void on_ready(void *user, struct transport *transport)
{
    struct path *path = find_path(user, transport);
    if (path == nullptr)
        return;
    path_mark_up(path);
    path_send_ping(path);
    link_schedule_path_selection(user);
}

static bool deliver_to_mux(struct link *link, const struct path *path,
                           const struct transport_message *message, struct error *err)
{
    if (!mux_handle_ack(link->mux, message->status.acked, err))
        return false;
    if (message->len == 0)
        return true;
    if (!transport_order_has(&link->path_set.order, path->kind))
        return error_set(err, 0, "received payload over %s, which was not negotiated",
                         path->properties->name);
    link->counters.bytes_received += message->len;
    return mux_receive(link->mux, message->offset, message->data, message->len, err);
}

static void on_message(void *user, struct transport *transport,
                       const struct transport_message *message)
{
    struct link *link = user;
    struct path *path = find_path(link, transport);
    if (path == nullptr) {
        if (transport == link->path_set.silent_connection)
            link_record_silent_connection_input(link);
        return;
    }
    if (path->state != PATH_UP) {
        path_mark_up(path);
        link_schedule_path_selection(link);
    }
    link->silent_ms = 0;
    path_handle_status(path, &message->status);
    link_schedule_flush(link);

    struct error err;
    if (!deliver_to_mux(link, path, message, &err))
        close_for_protocol_error(link, &err);
}

static void handle_close(struct link *link, const struct control_message *message)
{
    char cause[ERROR_TEXT_SIZE];
    struct error err;
    control_message_get_cause(message, cause);
    if (!mux_process_backlog(link->mux, &err))
        close_for_protocol_error(link, &err);
    link_close(link, "closed by the peer: %s", cause);
    link->phase = LINK_PHASE_CLOSED_BY_PEER;
}

static void handle_last_stream(struct link *link, struct control_message *message)
{
    uint64_t stream_id = cursor_read_u64(&message->body);
    if (message->body.failed || !link->is_initiator)
        link_close(link, "protocol error: LAST_STREAM is truncated, or from the initiator");
    else
        mux_handle_last_stream(link->mux, stream_id);
}

static void on_control(void *user, struct transport *transport, struct cursor bytes)
{
    struct link *link = user;
    struct control_message message = control_message_decode(bytes);
    struct error err;
    if (link_is_closing(link))
        return;
    link_schedule_flush(link);
    if (message.type == CONTROL_CLOSE)
        handle_close(link, &message);
    else if (message.type == CONTROL_LAST_STREAM &&
             (link->features & LINK_FEATURE_LAST_STREAM) != 0)
        handle_last_stream(link, &message);
    else if (transport == link->path_set.silent_connection)
        return; /* the other messages concern a connection that is no longer in use */
    else if (message.type == CONTROL_REAUTH)
        link_handle_reauth(link);
    else if (message.type == CONTROL_REPLACED && link->is_initiator)
        link->has_successor = true;
    else if (!path_set_handle_message(&link->path_set, &message, &err))
        close_for_protocol_error(link, &err);
}

static void on_writable(void *user, struct transport *)
{
    struct link *link = user;
    link->active.may_fit_more = true;
    link_schedule_flush(link);
}

static void on_failed(void *user, struct transport *transport, enum transport_failure failure,
                      const struct error *err)
{
    struct link *link = user;
    struct path *path = find_path(link, transport);
    if (failure == TRANSPORT_RESET &&
        (path != nullptr || transport == link->path_set.silent_connection))
        link_record_reset(link, path != nullptr && path->state == PATH_UP);
    if (path == nullptr)
        return;
    if (failure == TRANSPORT_PROTOCOL_ERROR)
        close_for_protocol_error(link, err);
    else if (failure == TRANSPORT_NO_RESOURCES)
        path_set_release_path(&link->path_set, path, err);
    else
        path_set_fail_path(&link->path_set, path, err);
}

struct transport_setup link_get_transport_setup(struct link *link,
                                                const struct exporter_secret *secret)
{
    static const struct transport_events events = {
        .on_local_params = on_local_params,
        .on_ready = on_ready,
        .on_message = on_message,
        .on_control = on_control,
        .on_writable = on_writable,
        .on_failed = on_failed,
    };
    return (struct transport_setup){
        .loop = link->settings->loop,
        .events = &events,
        .user = link,
        .counters = &link->counters.transport,
        .replay = link->replay,
        .is_initiator = link->is_initiator,
        .features = link->features,
        .peer_key = hash_string(HASH_SEED, link->peer->address),
        .secret = secret,
        .encrypt = link->encrypt,
        .rekey_bytes = link->settings->rekey_bytes,
    };
}
