#include "peer/dialer.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/random.h"
#include "base/string_util.h"

#include <errno.h>
#include <event2/event.h>
#include <stdlib.h>

constexpr uint32_t REDIAL_MIN_MS = 25;
constexpr uint32_t REDIAL_MAX_MS = 800;
constexpr uint32_t RESUME_MAX_MS = 200; /* lower, since streams are waiting */
constexpr unsigned BACKOFF_EXPONENT_MAX = 8;

/* A connection that lasts this long resets the backoff. */
constexpr int STABLE_CONNECTION_MS = 2000;

static const struct link_runner_set_setup *get_setup(const struct dialer *dialer)
{
    return &dialer->set->runner_set->setup;
}

/* Reachability */

bool dialer_has_had_link(const struct dialer *dialer)
{
    return dialer->runner != nullptr || dialer->disconnect_sequence != 0;
}

size_t dialer_count_streams(const struct dialer *dialer)
{
    const struct link *link = dialer_get_link(dialer);
    return link != nullptr ? mux_get_state(link_get_mux(link))->stream_count : 0;
}

static bool is_draining(const struct dialer *dialer)
{
    return dialer->runner != nullptr &&
           mux_get_state(link_get_mux(dialer_get_link(dialer)))->draining;
}

static bool is_connect_overdue(const struct dialer *dialer)
{
    return dialer->handshake != nullptr && !handshake_has_connected(dialer->handshake) &&
           clock_now_ms() - dialer->dial_started_ms >= DIALER_CONNECT_GRACE_MS;
}

/* Once a replaced peer drains, the reachability of its successor applies. */
static const struct dialer *get_effective_dialer(const struct dialer *dialer)
{
    return dialer->successor_dialer != nullptr && is_draining(dialer) ? dialer->successor_dialer
                                                                      : dialer;
}

bool dialer_is_refused(const struct dialer *dialer)
{
    return get_effective_dialer(dialer)->reachability == PEER_REFUSING;
}

bool dialer_is_unreachable(const struct dialer *dialer)
{
    dialer = get_effective_dialer(dialer);
    const struct link *link = dialer_get_link(dialer);
    if (dialer_is_refused(dialer))
        return false;
    if (is_draining(dialer))
        return !link_has_successor(link);
    if (link != nullptr && (link_is_usable(link) || link_is_connected(link)))
        return false;
    return dialer->reachability == PEER_UNREACHABLE || is_connect_overdue(dialer);
}

bool dialer_is_in_connect_grace(const struct dialer *dialer)
{
    return dialer->reachability == PEER_NO_FAILURE && !is_draining(dialer) &&
           clock_now_ms() < dialer->grace_deadline_ms;
}

static void set_reachability(struct dialer *dialer, enum peer_reachability reachability)
{
    if ((reachability == PEER_UNREACHABLE) != (dialer->reachability == PEER_UNREACHABLE))
        loop_defer_task(get_setup(dialer)->loop, get_setup(dialer)->on_change);
    dialer->reachability = reachability;
}

static void set_local(struct dialer *dialer, bool is_local)
{
    dialer->set->locality_version += is_local != dialer->is_local;
    dialer->is_local = is_local;
}

/* A local shortage, such as of links or descriptors, leaves the reachability unchanged. */
static enum peer_reachability reachability_from_failure(const struct dialer *dialer,
                                                        enum handshake_outcome outcome, int code)
{
    const struct handshake *handshake = dialer->handshake;
    if (code == ENOMEM || code == ENOBUFS)
        return dialer->reachability;
    if (handshake == nullptr) {
        bool is_remote = code == ECONNREFUSED || code == ENETUNREACH || code == EHOSTUNREACH ||
                         code == EAFNOSUPPORT || code == EPERM || code == EACCES;
        return is_remote ? PEER_UNREACHABLE : dialer->reachability;
    }
    /* Any response counts, since a TLS error missing from a list would enable the fallback. */
    if (outcome == HANDSHAKE_DENIED || handshake_has_response(handshake))
        return PEER_REFUSING;
    /* A peer that has refused us may also close the connection or time out. */
    bool is_still_refusing =
        dialer->reachability == PEER_REFUSING && handshake_has_connected(handshake);
    return is_still_refusing ? PEER_REFUSING : PEER_UNREACHABLE;
}

void dialer_fill_report(const struct dialer *dialer, struct link_report *out)
{
    if (dialer->runner != nullptr) {
        link_fill_report(dialer_get_link(dialer), out);
    } else {
        *out = (struct link_report){.is_initiator = true, .state = LINK_CONNECTING};
        string_copy(out->address, sizeof out->address, address_format(&dialer->address).text);
        string_copy(out->peer, sizeof out->peer, owned_string_get(&dialer->peer_name));
    }
    out->worker = get_setup(dialer)->worker;
    out->serial = dialer->serial;
    if (out->state == LINK_UP && dialer->ref_count == 0)
        out->state = LINK_DRAINING;
    if (!out->has_transport && !owned_string_is_empty(&dialer->reason))
        string_copy(out->reason, sizeof out->reason, owned_string_get(&dialer->reason));
    link_counters_add(&out->counters, &dialer->counters);
}

/* Dialing */

void dialer_cancel_dial(struct dialer *dialer)
{
    handshake_free(dialer->handshake);
    dialer->handshake = nullptr;
    handshake_permit_cancel(&dialer->permit);
    if (dialer->redial_timer != nullptr)
        evtimer_del(dialer->redial_timer);
    dial_request_cancel(&dialer->request);
}

void dialer_free_if_unused(struct dialer *dialer)
{
    if (dialer->ref_count > 0 || dialer->runner != nullptr || dialer->successor_dialer != nullptr)
        return;
    list_remove(&dialer->node);
    list_remove(&dialer->tick_node);
    hash_table_remove(&dialer->set->by_address, &dialer->address_node);
    dialer_cancel_dial(dialer);
    if (dialer->redial_timer != nullptr)
        event_free(dialer->redial_timer);
    owned_string_clear(&dialer->reason);
    owned_string_clear(&dialer->peer_name);
    free(dialer->identity);
    free(dialer);
}

/* A peer that has long been unreachable must not delay the dials to others. */
static bool is_resume_urgent(const struct dialer *dialer)
{
    return dialer->runner != nullptr && !link_is_in_long_outage(dialer_get_link(dialer));
}

static void on_redial_timer(evutil_socket_t, short, void *user)
{
    struct dialer *dialer = user;
    enum dial_priority priority = DIAL_PRIORITY_RETRY;
    if (dialer_count_streams(dialer) > 0 && is_resume_urgent(dialer))
        priority = DIAL_PRIORITY_OPEN_STREAMS;
    else if (dialer->reachability == PEER_NO_FAILURE)
        priority = DIAL_PRIORITY_FIRST_ATTEMPT;
    dial_queue_push(&dialer->set->queue, &dialer->request, priority);
}

static void schedule_redial(struct dialer *dialer)
{
    uint32_t delay_ms = min(REDIAL_MIN_MS << dialer->failure_count,
                            is_resume_urgent(dialer) ? RESUME_MAX_MS : REDIAL_MAX_MS);
    struct timeval delay =
        timeval_from_ms(dialer->failure_count == 0 ? 0 : random_add_jitter(delay_ms));
    dialer->failure_count = min(dialer->failure_count + 1, BACKOFF_EXPONENT_MAX);
    dialer_cancel_dial(dialer);
    if (dialer->set->is_stopped)
        return;
    if (evtimer_add(dialer->redial_timer, &delay) != 0)
        on_redial_timer(-1, EV_TIMEOUT, dialer);
}

static void handle_dial_failure(struct dialer *dialer, enum handshake_outcome outcome,
                                const struct error *err)
{
    set_reachability(dialer, reachability_from_failure(dialer, outcome, err->code));
    if (outcome == HANDSHAKE_DENIED)
        ++*get_setup(dialer)->settings->handshake_failures;
    /* Selects the next credentials to offer: during a rotation the peer may lack the new secret. */
    dialer->denial_count = outcome == HANDSHAKE_DENIED ? dialer->denial_count + 1 : 0;
    if (dialer->runner != nullptr)
        link_record_redial_failure(dialer_get_link(dialer), err->code == ECONNREFUSED);
    if (strcmp(owned_string_get(&dialer->reason), err->text) != 0)
        log_warning("peer %s: %s", address_format(&dialer->address).text, err->text);
    owned_string_set(&dialer->reason, err->text);
    if (dialer->runner != nullptr && link_is_connected(dialer_get_link(dialer)))
        dialer_cancel_dial(dialer); /* on_reauth_needed() triggers the next attempt */
    else
        schedule_redial(dialer);
}

/* A handshake in progress may be the one that has replaced the connection, so it continues. */
static void on_disconnect(void *user)
{
    struct dialer *dialer = user;
    dialer->grace_deadline_ms = clock_now_ms() + DIALER_CONNECT_GRACE_MS;
    if (dialer->handshake == nullptr)
        schedule_redial(dialer);
}

static void on_reauth_needed(void *user)
{
    struct dialer *dialer = user;
    if (dialer->handshake == nullptr && !dial_request_is_queued(&dialer->request) &&
        link_is_connected(dialer_get_link(dialer)))
        schedule_redial(dialer);
}

static void request_tick(void *user)
{
    struct dialer *dialer = user;
    if (list_is_empty(&dialer->tick_node))
        list_append(&dialer->set->pending_ticks, &dialer->tick_node);
}

static void on_link_closed(void *user)
{
    struct dialer *dialer = user;
    struct link_report report;
    dialer_fill_report(dialer, &report);
    dialer->counters = report.counters;
    owned_string_set(&dialer->reason, link_get_close_cause(dialer_get_link(dialer)));
    owned_string_set(&dialer->peer_name, report.peer);
    if (dialer_is_unreachable(dialer))
        set_reachability(dialer, PEER_UNREACHABLE);
    dialer->runner = nullptr;
    dialer->disconnect_sequence = ++dialer->set->disconnect_sequence;
    dialer->has_counted_drain = false;
    schedule_redial(dialer);
    dialer_free_if_unused(dialer);
}

static bool set_refusal_error(const struct hello *response, struct error *err)
{
    return error_set(err, 0, "the peer refuses the link: %s", response->refusal);
}

static bool start_link(struct dialer *dialer, struct handshake *handshake, struct error *err)
{
    static const struct link_runner_events events = {.on_disconnect = on_disconnect,
                                                     .on_reauth_needed = on_reauth_needed,
                                                     .on_tick = request_tick,
                                                     .on_closed = on_link_closed};
    const struct handshake_result *peer = handshake_get_result(handshake);
    if (peer->hello.status != HELLO_ACCEPTED)
        return set_refusal_error(&peer->hello, err);
    dialer->runner = link_runner_new(dialer->set->runner_set, peer, &events, dialer, err);
    if (dialer->runner == nullptr)
        return false;
    dialer->runner->permit = dialer->permit;
    dialer->permit = (struct handshake_permit){};
    if (dialer->reachability == PEER_NO_FAILURE) /* allows time to set up the best path */
        dialer->grace_deadline_ms = clock_now_ms() + DIALER_CONNECT_GRACE_MS;
    set_local(dialer, peer_id_equal(&get_setup(dialer)->settings->host, &peer->hello.host));
    link_runner_attach_connection(dialer->runner, handshake);
    return true;
}

/* The link works but cannot re-authenticate: a certificate has new names, or the address leads to
 * several proxies. Its streams finish on it, and new streams get a new link. */
static void replace_link(struct dialer *dialer)
{
    struct link_report report;
    dialer_fill_report(dialer, &report);
    dialer->counters = report.counters;
    log_info("peer %s: the link cannot be resumed, so new streams use a new link", report.address);
    dialer->grace_deadline_ms = clock_now_ms() + DIALER_CONNECT_GRACE_MS;
    set_reachability(dialer, PEER_NO_FAILURE);
    link_runner_retire(dialer->runner);
    dialer->runner = nullptr;
    schedule_redial(dialer);
    dialer_free_if_unused(dialer);
}

/* Returns false if the resume should be retried. */
static bool resume_link(struct dialer *dialer, struct handshake *handshake, struct error *err)
{
    const struct handshake_result *peer = handshake_get_result(handshake);
    struct link *link = dialer_get_link(dialer);
    if (peer->hello.status == HELLO_REFUSED)
        return set_refusal_error(&peer->hello, err);
    if (peer->hello.status == HELLO_UNKNOWN_LINK)
        link_close(link, "the peer has restarted, or has closed the link");
    else if (!link_runner_matches_peer(dialer->runner, peer))
        link_close(link, "a different peer responds at its address");
    else if (link_get_close_cause(link) == nullptr)
        link_runner_attach_connection(dialer->runner, handshake);
    return true;
}

static void on_handshake(void *user, struct handshake *handshake, enum handshake_outcome outcome,
                         const struct error *failure)
{
    struct dialer *dialer = user;
    if (outcome != HANDSHAKE_DONE) {
        handle_dial_failure(dialer, outcome, failure);
        return;
    }
    dialer->denial_count = 0;
    if (handshake_get_result(handshake)->hello.status == HELLO_UNKNOWN_LINK &&
        dialer->runner != nullptr && link_is_connected(dialer->runner->link)) {
        replace_link(dialer);
        return;
    }
    struct error err;
    bool ok = dialer->runner == nullptr ? start_link(dialer, handshake, &err)
                                        : resume_link(dialer, handshake, &err);
    if (!ok) {
        handle_dial_failure(dialer, HANDSHAKE_FAILED, &err);
        return;
    }
    owned_string_clear(&dialer->reason);
    set_reachability(dialer, PEER_NO_FAILURE);
    handshake_permit_complete(&dialer->permit);
    dialer_cancel_dial(dialer);
}

static void on_response(void *user)
{
    handshake_permit_record_response(&((struct dialer *)user)->permit);
}

static bool start_handshake(struct dialer *dialer, struct error *err)
{
    const struct link_runner_set_setup *worker = get_setup(dialer);
    struct hello hello;
    hello_init(&hello, worker->settings);
    struct link_runner *runner = dialer->runner;
    if (runner != nullptr) {
        hello.link = runner->id;
        hello.worker = runner->peer_worker;
        hello.generation = ++runner->generation;
    } else if (link_runner_set_can_add_link(dialer->set->runner_set, err)) {
        random_fill_bytes(&hello.link, sizeof hello.link);
    } else {
        return false;
    }

    struct handshake_setup setup = {.base = worker->loop->base,
                                    .settings = worker->settings,
                                    .address = dialer->address,
                                    .on_done = on_handshake,
                                    .on_response = on_response,
                                    .user = dialer,
                                    .expected_identity = dialer->identity,
                                    .denial_count = dialer->denial_count};
    setup.prefers_secret = runner != nullptr && auth_record_uses_secret(&runner->auth.record);
    dialer->dial_started_ms = clock_now_ms();
    dialer->handshake = handshake_dial(&setup, &hello, err);
    return dialer->handshake != nullptr;
}

void dialer_start_dial(struct dial_request *request, struct handshake_permit permit)
{
    struct dialer *dialer = container_of(request, struct dialer, request);
    struct error err;
    dialer->permit = permit;
    if (!start_handshake(dialer, &err))
        handle_dial_failure(dialer, HANDSHAKE_FAILED, &err);
}

struct dialer *dialer_new(struct dialer_set *set, const struct address *address,
                          const char *identity, uint64_t hash)
{
    struct dialer *dialer = calloc(1, sizeof *dialer);
    if (dialer == nullptr)
        return nullptr;
    dialer->set = set;
    dialer->id = dialer->serial = ++set->last_id;
    dialer->address = *address;
    dialer->identity = identity != nullptr ? strdup(identity) : nullptr;
    dialer->redial_timer = evtimer_new(get_setup(dialer)->loop->base, on_redial_timer, dialer);
    dial_request_init(&dialer->request);
    list_init(&dialer->tick_node);
    list_append(&set->all, &dialer->node);
    hash_table_insert(&set->by_address, &dialer->address_node, hash);
    if (dialer->redial_timer == nullptr || !string_equal(dialer->identity, identity)) {
        dialer_free_if_unused(dialer);
        return nullptr;
    }
    dialer->ref_count = 1;
    dialer->grace_deadline_ms = clock_now_ms() + DIALER_CONNECT_GRACE_MS;
    schedule_redial(dialer);
    return dialer;
}

void dialer_unref(struct dialer *dialer)
{
    dialer->ref_count--;
    request_tick(dialer);
    dialer_free_if_unused(dialer);
}

/* Moving to the peer's successor after a hot restart */

static void start_successor_dialer(struct dialer *dialer)
{
    dialer->successor_dialer =
        dialer_new(dialer->set, &dialer->address, dialer->identity, dialer->address_node.hash);
    if (dialer->successor_dialer == nullptr)
        return;
    dialer->successor_dialer->is_successor_dialer = true;
    log_info("peer %s: a new process has replaced it, so new streams move to a new link",
             address_format(&dialer->address).text);
}

/* Gives `dialer` the link of `source`, and resets its dial state. */
static void adopt_link(struct dialer *dialer, const struct dialer *source)
{
    dialer_cancel_dial(dialer);
    dialer->runner = source->runner;
    dialer->serial = source->serial;
    dialer->counters = source->counters;
    owned_string_clear(&dialer->reason);
    dialer->failure_count = dialer->denial_count = 0;
    dialer->reachability = PEER_NO_FAILURE;
    dialer->has_counted_drain = false;
    if (dialer->runner == nullptr)
        return;
    dialer->runner->user = dialer;
    if (!link_is_connected(dialer_get_link(dialer)))
        schedule_redial(dialer);
}

/* successor_dialer gets the previous link, and resumes it until its last stream has closed. */
static void swap_links(struct dialer *dialer)
{
    struct dialer previous = *dialer;
    adopt_link(dialer, dialer->successor_dialer);
    set_local(dialer, dialer->successor_dialer->is_local);
    adopt_link(dialer->successor_dialer, &previous);
    loop_defer_task(get_setup(dialer)->loop, get_setup(dialer)->on_change);
}

static void track_successor(struct dialer *dialer)
{
    const struct link *link = dialer_get_link(dialer);
    bool must_move = dialer->ref_count > 0 && link != nullptr && link_has_successor(link);
    struct dialer *successor_dialer = dialer->successor_dialer;
    if (successor_dialer == nullptr) {
        if (must_move && !dialer->is_successor_dialer)
            start_successor_dialer(dialer);
        return;
    }
    const struct link *next = dialer_get_link(successor_dialer);
    if (must_move && (next == nullptr || !link_is_usable(next)))
        return;
    if (must_move)
        swap_links(dialer);
    dialer->successor_dialer = nullptr;
    dialer_unref(successor_dialer);
}

static void check_link(struct dialer *dialer)
{
    struct link *link = dialer_get_link(dialer);
    if (link == nullptr)
        return;
    if (is_draining(dialer) && !dialer->has_counted_drain) {
        dialer->disconnect_sequence = ++dialer->set->disconnect_sequence;
        dialer->has_counted_drain = true;
    }
    if (link_get_connected_ms(link) >= STABLE_CONNECTION_MS)
        dialer->failure_count = 0;
    if (dialer->ref_count == 0 && dialer_count_streams(dialer) == 0 && link_check_drained(link))
        link_close(link, "no route uses it any more");
}

void dialer_tick(struct dialer *dialer)
{
    track_successor(dialer);
    check_link(dialer);
    if (dialer->ref_count == 0 || dialer->successor_dialer != nullptr)
        request_tick(dialer);
    dialer_free_if_unused(dialer);
}
