#include "link/path_set.h"

#include <stdio.h>

constexpr uint32_t LOAD_DECAY_MS = 3200;

/* Returns the path whose primary is `primary`, or nullptr. */
static const struct path *find_substitute(const struct path_set *set, const struct path *primary)
{
    path_set_for_each (path, set)
        if (path != primary && path->properties->primary == primary->kind)
            return path;
    return nullptr;
}

static void append_to_order(struct path_set *set, const struct path *path, uint64_t features)
{
    const struct path *substitute = find_substitute(set, path);
    set->order.kinds[set->order.count++] = path->kind;
    if (substitute != nullptr && (substitute->properties->required_features & ~features) == 0)
        set->order.kinds[set->order.count++] = substitute->kind;
}

void path_set_init(struct path_set *set, const struct link_settings *settings, bool is_initiator,
                   const struct transport_order *peer_transports, bool same_host, uint64_t features)
{
    *set = (struct path_set){.settings = settings};
    for (enum transport_kind kind = 0; kind < TRANSPORT_PATH_COUNT; kind++) {
        struct path *path = &set->paths[kind];
        *path = (struct path){
            .settings = settings, .properties = transport_get_properties(kind), .kind = kind};
        if (path->properties->is_control)
            set->control = path;
    }

    const struct transport_order *order = is_initiator ? &settings->transports : peer_transports;
    for (size_t i = 0; i < order->count; i++) {
        struct path *path = &set->paths[order->kinds[i]];
        if (!transport_order_has(peer_transports, path->kind))
            owned_string_set(&path->reason, "not in the peer's transport list");
        else if (path->properties->shares_memory && !same_host)
            owned_string_set(&path->reason, "the peer is on another host");
        else if (transport_order_has(&settings->transports, path->kind))
            append_to_order(set, path, features);
    }
}

static void send_control(const struct path_set *set, enum control_type type,
                         const struct path *path, const void *body, size_t len)
{
    struct transport *transport = set->control->transport;
    if (transport == nullptr && (type == CONTROL_CLOSE || type == CONTROL_LAST_STREAM))
        transport = set->silent_connection;
    if (transport == nullptr)
        return;
    struct control_message message = {.type = type,
                                      .kind = path->kind,
                                      .attempt = path->attempt,
                                      .body = cursor_from_bytes(body, len)};
    uint8_t buffer[TRANSPORT_CONTROL_MAX];
    transport->ops->send_control(transport, buffer, control_message_encode(&message, buffer));
}

void path_set_send_last_stream(struct path_set *set, uint64_t stream_id)
{
    uint8_t body[sizeof stream_id];
    struct writer out = writer_from_buffer(body, sizeof body);
    writer_put_u64(&out, stream_id);
    send_control(set, CONTROL_LAST_STREAM, set->control, body, sizeof body);
}

void path_set_close_silent_connection(struct path_set *set)
{
    if (set->silent_connection != nullptr)
        set->silent_connection->ops->destroy(set->silent_connection);
    set->silent_connection = nullptr;
}

void path_set_deinit(struct path_set *set, const char *close_cause)
{
    if (close_cause != nullptr)
        send_control(set, CONTROL_CLOSE, set->control, close_cause, strlen(close_cause));
    path_set_close_silent_connection(set);
    path_set_for_each (path, set) {
        path_destroy_deferred_transport(path);
        if (path->transport != nullptr)
            path->transport->ops->destroy(path->transport);
        path->transport = nullptr;
        path->state = PATH_DOWN;
        owned_string_clear(&path->reason);
    }
    explicit_bzero(&set->secret, sizeof set->secret);
}

void path_set_send_notice(struct path_set *set, enum control_type type)
{
    send_control(set, type, set->control, "", 0);
}

static void close_path(struct path_set *set, struct path *path, const struct error *reason,
                       bool failed)
{
    set->on_down(set->setup.user, path, reason, failed);
    if (path->transport != nullptr)
        path->transport->is_graceful_close = !failed;
    path_mark_down(path, reason);
    if (path != set->control)
        return;
    /* The other paths may have failed for the same reason. */
    path_set_for_each (other, set)
        if (other->state == PATH_UP)
            path_send_ping(other);
}

static bool is_busy(const struct path_set *set)
{
    return set->setup.load_bytes >= TRANSPORT_BUSY_BYTES;
}

static bool peer_supports_release(const struct path_set *set)
{
    return (set->setup.features & TRANSPORT_FEATURE_DATAGRAMS) != 0;
}

static void release_path(struct path_set *set, struct path *path, const struct error *reason)
{
    close_path(set, path, reason, false);
    send_control(set, peer_supports_release(set) ? CONTROL_RELEASE : CONTROL_DOWN, path,
                 reason->text, strlen(reason->text));
}

void path_set_release_path(struct path_set *set, struct path *path, const struct error *reason)
{
    release_path(set, path, reason);
    path_schedule_shortage_retry(path, PATH_SHORTAGE_LOCAL, is_busy(set));
}

void path_set_fail_path(struct path_set *set, struct path *path, const struct error *reason)
{
    close_path(set, path, reason, true);
    if (path != set->control)
        send_control(set, CONTROL_DOWN, path, reason->text, strlen(reason->text));
}

/* At most one offer is unsent, because offers must be sent in the order of their attempts. */
static struct path *find_unsent_offer(struct path_set *set)
{
    path_set_for_each (path, set)
        if (path->state == PATH_AWAITING_OFFER)
            return path;
    return nullptr;
}

void path_set_attach_connection(struct path_set *set, struct transport *transport,
                                const struct exporter_secret *secret)
{
    path_set_close_silent_connection(set);
    if (set->control->transport != nullptr)
        close_path(set, set->control,
                   &(struct error){.text = "the peer replaced the TCP connection"}, true);
    /* An unsent offer has keys from the previous connection's secret. */
    struct path *unsent = find_unsent_offer(set);
    if (unsent != nullptr)
        close_path(set, unsent, &(struct error){.text = "the TCP connection was replaced"}, false);
    if (secret != nullptr)
        set->secret = *secret;
    set->setup.secret = secret != nullptr ? &set->secret : nullptr;
    path_install_transport(set->control, transport,
                           set->setup.is_initiator ? PATH_UP : PATH_VALIDATING);
}

/* On a retry the initiator sends no RELEASE, because the peer already knows of the shortage. */
static bool defer_if_full(struct path_set *set, struct path *path)
{
    struct transport_driver *driver = set->settings->drivers[path->kind];
    bool is_retry = path->retry.shortage != PATH_SHORTAGE_NONE;
    struct error reason;
    if (driver->is_full == nullptr || !driver->is_full(driver, &set->setup, is_retry, &reason))
        return false;
    if (is_retry && set->setup.is_initiator)
        path_schedule_shortage_retry(path, PATH_SHORTAGE_LOCAL, is_busy(set));
    else
        path_set_release_path(set, path, &reason);
    return true;
}

/* Creates the transport of attempt set->last_attempt. `offer` is the peer's, or nullptr on the
 * initiator. */
static void begin_attempt(struct path_set *set, struct path *path, const struct cursor *offer)
{
    struct transport_driver *driver = set->settings->drivers[path->kind];
    struct transport_setup setup = set->setup;
    uint8_t buffer[TRANSPORT_OFFER_MAX];
    struct writer out = writer_from_buffer(buffer, sizeof buffer);
    struct error err;

    path->attempt = setup.attempt = set->last_attempt;
    path_destroy_deferred_transport(path); /* frees its pinned memory for the new transport */
    if (defer_if_full(set, path))
        return;
    struct transport *transport = offer == nullptr
                                      ? driver->offer(driver, &setup, &out, &err)
                                      : driver->answer(driver, &setup, *offer, &out, &err);
    if (transport == nullptr) {
        path_set_fail_path(set, path, &err);
        return;
    }
    path_install_transport(path, transport,
                           offer == nullptr ? PATH_AWAITING_OFFER : PATH_VALIDATING);
    if (!driver->has_async_params)
        path_set_send_params(set, path, cursor_from_bytes(buffer, out.len));
}

void path_set_send_params(struct path_set *set, struct path *path, struct cursor params)
{
    bool is_offer = set->setup.is_initiator;
    if (is_offer)
        path->state = PATH_AWAITING_ANSWER;
    send_control(set, is_offer ? CONTROL_OFFER : CONTROL_ANSWER, path, params.next,
                 params.remaining);
}

static bool is_needed(const struct path_set *set, const struct path *path)
{
    return !path_is_substitute(path) ||
           set->paths[path->properties->primary].retry.shortage != PATH_SHORTAGE_NONE;
}

void path_set_send_offers(struct path_set *set)
{
    if (!set->setup.is_initiator || set->control->state != PATH_UP)
        return;
    for (size_t i = 0; i < set->order.count; i++) {
        struct path *path = &set->paths[set->order.kinds[i]];
        if (path == set->control)
            continue;
        if (path_should_retry(path, is_busy(set)) && is_needed(set, path) &&
            find_unsent_offer(set) == nullptr) {
            set->last_attempt++;
            begin_attempt(set, path, nullptr);
        }
        bool is_first_attempt = path->failures == 0 && path->retry.shortage == PATH_SHORTAGE_NONE;
        if (path_is_stable(path) || (path_is_connecting(path) && is_first_attempt))
            return;
    }
}

static bool handle_offer(struct path_set *set, struct path *path,
                         const struct control_message *offer, struct error *err)
{
    if (set->setup.is_initiator)
        return error_set(err, 0, "the responder sent an OFFER");
    /* A repeated attempt number would reuse a key and its nonces. */
    if (offer->attempt <= set->last_attempt)
        return error_set(err, 0, "OFFER has attempt %u, expected more than %u", offer->attempt,
                         set->last_attempt);
    set->last_attempt = offer->attempt;
    if (path->transport != nullptr) /* no DOWN is sent: the peer has already replaced it */
        close_path(set, path, &(struct error){.text = "the peer sent a new OFFER"}, true);
    begin_attempt(set, path, &offer->body);
    return true;
}

static void handle_answer(struct path_set *set, struct path *path,
                          const struct control_message *answer)
{
    struct error err;
    if (answer->attempt != path->attempt || path->state != PATH_AWAITING_ANSWER)
        return;
    path->state = PATH_VALIDATING;
    if (!path->transport->ops->connect(path->transport, answer->body, &err))
        path_set_fail_path(set, path, &err);
}

static bool report_malformed(const struct control_message *message, struct error *err)
{
    return error_set(err, 0, "malformed control message of type %u for transport %u", message->type,
                     message->kind);
}

static bool handle_down(struct path_set *set, struct path *path, const struct control_message *down,
                        struct error *err)
{
    char cause[ERROR_TEXT_SIZE];
    if (!control_message_get_cause(down, cause))
        return report_malformed(down, err);
    struct error reason;
    error_set(&reason, 0, "at the peer: %s", cause);
    /* A higher attempt than path->attempt is not stale: it failed before it could be offered. */
    if (down->attempt < path->attempt ||
        (down->attempt == path->attempt && path->state == PATH_DOWN))
        return true;
    close_path(set, path, &reason, down->type == CONTROL_DOWN);
    if (down->type == CONTROL_RELEASE && find_substitute(set, path) != nullptr)
        path_schedule_shortage_retry(path, PATH_SHORTAGE_REMOTE, is_busy(set));
    return true;
}

bool path_set_handle_message(struct path_set *set, const struct control_message *message,
                             struct error *err)
{
    bool is_release = message->type == CONTROL_RELEASE && peer_supports_release(set);
    if (message->type > CONTROL_CLOSE && !is_release) /* unknown types are skipped */
        return true;
    if (message->body.failed || message->kind == set->control->kind ||
        !transport_order_has(&set->order, message->kind))
        return report_malformed(message, err);

    struct path *path = &set->paths[message->kind];
    if (message->type == CONTROL_OFFER)
        return handle_offer(set, path, message, err);
    if (message->type == CONTROL_DOWN || is_release)
        return handle_down(set, path, message, err);
    if (message->type == CONTROL_ANSWER)
        handle_answer(set, path, message);
    return true;
}

static uint64_t get_decayed_load(const struct path_set *set)
{
    return set->setup.load_bytes * (LOAD_DECAY_MS - link_get_tick_ms(set->settings)) /
           LOAD_DECAY_MS;
}

void path_set_apply_missed_ticks(struct path_set *set, uint32_t tick_count)
{
    for (uint32_t i = 0; i < tick_count && set->setup.load_bytes > 0; i++)
        set->setup.load_bytes = get_decayed_load(set);
    path_set_for_each (path, set)
        path_advance_time(path, tick_count * link_get_tick_ms(set->settings));
}

static void handle_path_timeout(struct path_set *set, struct path *path, const struct error *reason)
{
    path_set_fail_path(set, path, reason);
    if (path != set->control)
        return;
    set->silent_connection = path->closed_transport;
    path->closed_transport = nullptr;
}

void path_set_tick(struct path_set *set, const struct path *active, uint64_t transferred_bytes)
{
    struct error err;
    set->setup.load_bytes = get_decayed_load(set) + transferred_bytes - set->transferred_at_tick;
    set->transferred_at_tick = transferred_bytes;
    path_set_for_each (path, set) {
        if (!path_tick(path, set->setup.load_bytes, &err))
            handle_path_timeout(set, path, &err);
        else if (path != active && path->state == PATH_UP) /* so that it unpins the replay log */
            path->transport->ops->fit_replay_capacity(path->transport, 0);
    }
}

void path_set_release_lower_ranked(struct path_set *set, const struct path *active)
{
    if (!set->setup.is_initiator || active == set->control || active->rtt_us == 0)
        return;
    size_t active_rank = path_set_get_rank(set, active);
    for (size_t i = 0; i < set->order.count; i++) {
        struct path *path = &set->paths[set->order.kinds[i]];
        if (i > active_rank && path != set->control && path->state != PATH_DOWN)
            release_path(set, path, &(struct error){.text = "a better transport is up"});
    }
}

uint64_t path_set_destroy_deferred_transports(struct path_set *set)
{
    uint64_t min_referenced_offset = UINT64_MAX;
    path_set_for_each (path, set) {
        path_destroy_deferred_transport(path);
        if (path->transport != nullptr)
            min_referenced_offset =
                min(min_referenced_offset, path->transport->min_referenced_offset);
    }
    return min_referenced_offset;
}

struct path *path_set_find_best(struct path_set *set)
{
    struct path *on_probation = nullptr;
    for (size_t i = 0; i < set->order.count; i++) {
        struct path *path = &set->paths[set->order.kinds[i]];
        if (path_is_stable(path))
            return path;
        if (path->state == PATH_UP && on_probation == nullptr)
            on_probation = path;
    }
    return on_probation;
}

bool path_set_expects_better(const struct path_set *set)
{
    for (size_t i = 0; i < set->order.count; i++) {
        enum path_state state = set->paths[set->order.kinds[i]].state;
        if (state != PATH_DOWN)
            return state != PATH_UP;
    }
    return false;
}

size_t path_set_get_rank(const struct path_set *set, const struct path *path)
{
    size_t rank = 0;
    while (rank < set->order.count && set->order.kinds[rank] != path->kind)
        rank++;
    return rank;
}

/* Two normal conditions are not reported: a peer on another host, while another path is active; and
 * a shortage, while the substitute's first attempt is in progress. */
static bool should_report_path(const struct path_set *set, const struct path *path,
                               const struct path *active)
{
    if (path_is_stable(path) || owned_string_is_empty(&path->reason) || !is_needed(set, path))
        return false;
    if (path->properties->shares_memory && !transport_order_has(&set->order, path->kind))
        return active == nullptr;
    const struct path *substitute = find_substitute(set, path);
    return active != nullptr || substitute == nullptr || substitute->failures > 0 ||
           !path_is_connecting(substitute);
}

/* Returns false if `path` is `active`. */
static bool append_path_reason(const struct path_set *set, const struct path *path,
                               const struct path *active, char *out, size_t size)
{
    size_t len = strlen(out);
    if (path != active && should_report_path(set, path, active))
        snprintf(out + len, size - len, "%s%s: %s%s", len > 0 ? "; " : "", path->properties->name,
                 path->state == PATH_UP ? "on probation, last failure: " : "",
                 owned_string_get(&path->reason));
    return path != active;
}

void path_set_format_reason(const struct path_set *set, const struct path *active, char *out,
                            size_t size)
{
    const struct transport_order *listed = &set->settings->transports;
    out[0] = '\0';
    for (size_t i = 0; i < listed->count; i++) {
        const struct path *path = &set->paths[listed->kinds[i]];
        const struct path *substitute = find_substitute(set, path);
        if (!append_path_reason(set, path, active, out, size))
            return;
        if (substitute != nullptr && !append_path_reason(set, substitute, active, out, size))
            return;
    }
    if (out[0] == '\0' && set->order.count == 0)
        snprintf(out, size, "the two transport lists have nothing in common");
}
