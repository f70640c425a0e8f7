#include "peer/link_runner.h"

#include "base/clock.h"
#include "base/random.h"
#include "net/socket.h"
#include "transport/tcp.h"

#include <errno.h>
#include <stdlib.h>

constexpr int TICKS_PER_TASK = 64;
constexpr int RESETS_PER_TASK = 16;

/* Dormant links wake in batches, since waking an idle core dominates the cost of a heartbeat. */
constexpr int TICKS_PER_WAKEUP = 5;

/* A retired link is reported among the dialers, whose serials are below this value. */
constexpr uint64_t RETIRED_SERIAL_BASE = UINT64_C(1) << 63;

static struct link_runner *runner_from_node(struct list *node)
{
    return container_of(node, struct link_runner, node);
}

static bool is_responder(const struct link_runner *runner)
{
    return runner->role == RUNNER_RESPONDER;
}

static void link_runner_free(struct link_runner *runner)
{
    list_remove(&runner->node);
    list_remove(&runner->tick_node);
    list_remove(&runner->activity_node);
    list_remove(&runner->health_subscriber.node);
    handshake_permit_cancel(&runner->permit);
    if (runner->role == RUNNER_INITIATOR)
        runner->events->on_closed(runner->user);
    link_free(runner->link);
    auth_state_deinit(&runner->auth);
    loop_cancel_task(&runner->flush_task);
    loop_cancel_task(&runner->destroy_task);
    loop_cancel_task(&runner->drain_task);
    budget_release(runner->set->setup.settings->links, 1);
    free(runner);
}

static void run_destroy_task(struct loop_task *task)
{
    struct link_runner *runner = container_of(task, struct link_runner, destroy_task);
    if (mux_get_state(link_get_mux(runner->link))->stream_count <= RESETS_PER_TASK) {
        link_runner_free(runner);
        return;
    }
    link_reset_streams(runner->link, RESETS_PER_TASK);
    loop_queue_background_task(runner->set->setup.loop, task);
}

static void run_drain_task(struct loop_task *task)
{
    mux_start_drain(link_get_mux(container_of(task, struct link_runner, drain_task)->link));
}

/* A setup that timed out, here or at the peer, is not a valid sample of the setup time. */
static void release_permit(struct link_runner *runner)
{
    uint32_t limit_ms = runner->set->link_settings.failover_ms;
    if (clock_now_ms() - runner->setup_started_ms < limit_ms - limit_ms / 8)
        handshake_permit_complete(&runner->permit);
    else
        handshake_permit_cancel(&runner->permit);
}

static void leave_dormant_state(struct link_runner *runner)
{
    struct link_runner_set *set = runner->set;
    if (runner->first_missed_tick == 0)
        return;
    uint32_t missed_ticks = (uint32_t)(set->tick_count + 1 - runner->first_missed_tick);
    runner->first_missed_tick = 0;
    list_remove(&runner->activity_node);
    list_append(&set->active, &runner->activity_node);
    link_apply_missed_ticks(runner->link, missed_ticks);
    auth_state_record_dormancy(&runner->auth,
                               (uint64_t)missed_ticks * link_get_tick_ms(&set->link_settings));
}

static void enter_dormant_state(struct link_runner *runner)
{
    struct link_runner_set *set = runner->set;
    if (runner->first_missed_tick != 0)
        return;
    runner->first_missed_tick = set->tick_count + 1;
    list_remove(&runner->activity_node);
    size_t slot = runner->serial % link_get_dormant_ticks(&set->link_settings);
    list_append(&set->dormant[slot - slot % TICKS_PER_WAKEUP], &runner->activity_node);
}

static bool can_become_dormant(const struct link_runner *runner)
{
    return link_can_be_dormant(runner->link) && runner->role != RUNNER_RETIRED &&
           !runner->set->is_replaced && runner->auth.phase == AUTH_VALID &&
           !link_has_successor(runner->link);
}

static void run_flush_task(struct loop_task *task)
{
    struct link_runner *runner = container_of(task, struct link_runner, flush_task);
    if (link_flush(runner->link) == LINK_CLOSED) {
        loop_queue_background_task(runner->set->setup.loop, &runner->destroy_task);
        return;
    }
    if (runner->permit.limiter != nullptr && !link_is_setting_up(runner->link))
        release_permit(runner);
    if (can_become_dormant(runner))
        enter_dormant_state(runner);
    else
        leave_dormant_state(runner);
}

static void on_wake(void *user)
{
    struct link_runner *runner = user;
    loop_defer_task(runner->set->setup.loop, &runner->flush_task);
}

static void on_change(void *user)
{
    const struct link_runner_set_setup *setup = &((struct link_runner *)user)->set->setup;
    loop_defer_task(setup->loop, setup->on_change);
}

static void on_disconnect(void *user)
{
    struct link_runner *runner = user;
    if (runner->role == RUNNER_INITIATOR)
        runner->events->on_disconnect(runner->user);
}

static void on_reauth_request(void *user)
{
    auth_state_handle_reauth_request(&((struct link_runner *)user)->auth);
}

static bool on_open(void *user, const struct mux_open_params *open, struct mux_reset *refusal)
{
    const struct link_runner *runner = user;
    const struct link_runner_set_setup *setup = &runner->set->setup;
    struct mux_open_params translated = *open;
    translated.source = client_address_translate(&runner->origin, &open->source);
    struct caller caller = client_origin_get_caller(&runner->origin, &open->source);
    return setup->on_open(setup->user, link_get_mux(runner->link), link_get_identity(runner->link),
                          &caller, &translated, refusal);
}

static struct link *create_link(struct link_runner *runner, const struct handshake_result *peer,
                                struct error *err)
{
    static const struct link_events events = {
        .on_wake = on_wake,
        .on_change = on_change,
        .on_disconnect = on_disconnect,
        .on_reauth_request = on_reauth_request,
        .on_open = on_open,
    };
    const struct peer_settings *settings = runner->set->setup.settings;
    struct address_text address = address_format(&peer->address);
    struct link_setup setup = {
        .settings = &runner->set->link_settings,
        .events = &events,
        .user = runner,
        .is_initiator = !is_responder(runner),
        .encrypt = settings->credentials != nullptr && (settings->encrypt || peer->hello.encrypt),
        .same_host = peer_id_equal(&settings->host, &peer->hello.host),
        .peer_name = peer->hello.name,
        .peer_address = address.text,
        .peer_identity = &peer->identity,
        .peer_transports = peer->hello.transports,
        .peer_features = peer->hello.features,
    };
    return link_new(&setup, err);
}

static bool set_link_limit_error(const struct budget *links, struct error *err)
{
    return error_set(err, 0, "the limit of %zu links is reached (max_links)", links->limit);
}

bool link_runner_set_can_add_link(const struct link_runner_set *set, struct error *err)
{
    const struct budget *links = set->setup.settings->links;
    return budget_get_available(links) > 0 || set_link_limit_error(links, err);
}

struct link_runner *link_runner_new(struct link_runner_set *set,
                                    const struct handshake_result *peer,
                                    const struct link_runner_events *events, void *user,
                                    struct error *err)
{
    struct budget *links = set->setup.settings->links;
    if (!budget_acquire(links, 1)) {
        set_link_limit_error(links, err);
        return nullptr;
    }
    struct link_runner *runner = malloc(sizeof *runner);
    if (runner == nullptr) {
        budget_release(links, 1);
        error_set(err, ENOMEM, "cannot create a link");
        return nullptr;
    }
    *runner = (struct link_runner){
        .set = set,
        .role = events != nullptr ? RUNNER_INITIATOR : RUNNER_RESPONDER,
        .events = events,
        .user = user,
        .serial = ++set->last_serial,
        .id = peer->hello.link,
        .peer_incarnation = peer->hello.incarnation,
        .peer_worker = peer->hello.worker,
    };
    list_init(&runner->tick_node);
    list_init(&runner->health_subscriber.node);
    loop_task_init(&runner->flush_task, run_flush_task);
    loop_task_init(&runner->destroy_task, run_destroy_task);
    loop_task_init(&runner->drain_task, run_drain_task);
    runner->link = create_link(runner, peer, err);
    if (runner->link == nullptr) {
        budget_release(links, 1);
        free(runner);
        return nullptr;
    }
    auth_state_init(&runner->auth, set->setup.settings, runner->link, !is_responder(runner),
                    &peer->auth_record);
    list_append(&set->all, &runner->node);
    list_append(&set->active, &runner->activity_node);
    runner->setup_started_ms = clock_now_ms();
    if (is_responder(runner) && set->setup.settings->accept_limiter != nullptr)
        runner->permit = handshake_limiter_acquire_permit(set->setup.settings->accept_limiter);
    return runner;
}

bool link_runner_matches_peer(const struct link_runner *runner, const struct handshake_result *peer)
{
    return peer_id_equal(&runner->peer_incarnation, &peer->hello.incarnation) &&
           strcmp(link_get_identity(runner->link), peer->identity.names) == 0 &&
           sha256_digest_equal(&runner->auth.record.local_names, &peer->auth_record.local_names);
}

void link_runner_attach_connection(struct link_runner *runner, struct handshake *handshake)
{
    const struct handshake_result *peer = handshake_get_result(handshake);
    const struct peer_settings *settings = runner->set->setup.settings;
    const struct exporter_secret *exporter_secret =
        settings->credentials != nullptr ? &peer->exporter_secret : nullptr;
    struct transport_setup setup = link_get_transport_setup(runner->link, exporter_secret);
    struct error err;
    int fd = handshake_detach_socket(handshake);
    struct address local = socket_get_local_address(fd);
    struct transport *tcp = tcp_transport_new(&setup, fd, &err);
    if (tcp == nullptr) {
        link_close(runner->link, "%s", err.text);
        return;
    }
    runner->origin = client_origin_from_peer(&peer->address, &local,
                                             hello_has_same_netns(&peer->hello, settings));
    auth_state_record_handshake(&runner->auth, &peer->auth_record);
    link_attach_connection(runner->link, tcp, exporter_secret, address_format(&peer->address).text);
}

void link_runner_retire(struct link_runner *runner)
{
    runner->role = RUNNER_RETIRED;
    runner->serial += RETIRED_SERIAL_BASE;
    link_retire(runner->link);
    leave_dormant_state(runner);
}

void link_runner_fill_response(const struct link_runner *runner, struct hello *out)
{
    const struct link_runner_set_setup *setup = &runner->set->setup;
    hello_init(out, setup->settings);
    out->link = runner->id;
    out->worker = setup->settings->epoch << HELLO_WORKER_BITS | setup->worker;
}

void link_runner_accept_connection(struct link_runner *runner, struct handshake *handshake)
{
    struct hello hello;
    struct error err;
    link_runner_fill_response(runner, &hello);
    runner->generation = handshake_get_result(handshake)->hello.generation;
    if (handshake_send_response(handshake, &hello, &err))
        link_runner_attach_connection(runner, handshake);
    else if (runner->generation == 0)
        link_close(runner->link, "%s", err.text);
}

static uint64_t get_time_us(void *)
{
    return clock_now_us();
}

static uint32_t add_jitter(void *, uint32_t ms)
{
    return random_add_jitter(ms);
}

static void tick_retired(struct link_runner *runner)
{
    if (!link_is_connected(runner->link) && !link_is_usable(runner->link))
        link_close(runner->link, "its TCP connection is lost, and it cannot be resumed");
    if (mux_get_state(link_get_mux(runner->link))->stream_count == 0 &&
        link_check_drained(runner->link))
        link_close(runner->link, "a new link has replaced it");
}

static void tick_auth(struct link_runner *runner, uint64_t now_ms)
{
    if (auth_state_tick(&runner->auth, now_ms))
        runner->events->on_reauth_needed(runner->user);
}

/* Announces the successor, gives the peer handshake_timeout to link to it, and then drains. */
static void tick_replaced(struct link_runner *runner, uint64_t now_ms)
{
    struct mux *mux = link_get_mux(runner->link);
    if (!link_has_successor(runner->link))
        link_announce_successor(runner->link);
    runner->replaced_for_ms += link_get_tick_ms(&runner->set->link_settings);
    if (runner->replaced_for_ms > runner->set->setup.settings->handshake_ms)
        mux_start_drain(mux);
    if (!mux_get_state(mux)->draining)
        tick_auth(runner, now_ms);
    else if (mux_get_state(mux)->stream_count == 0 && link_check_drained(runner->link))
        link_close(runner->link, "%s has been replaced", runner->set->setup.settings->name);
}

/* A deferred task, not a background task, so that a busy worker barely delays its heartbeats. */
static void run_tick_task(struct loop_task *task)
{
    struct link_runner_set *set = container_of(task, struct link_runner_set, tick_task);
    uint64_t now_ms = clock_now_ms();
    /* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): container_of() */
    for (size_t i = 0; i < TICKS_PER_TASK && !list_is_empty(&set->pending_ticks); i++) {
        struct link_runner *runner =
            container_of(list_pop(&set->pending_ticks), struct link_runner, tick_node);
        link_tick(runner->link);
        if (runner->role == RUNNER_RETIRED)
            tick_retired(runner);
        else if (set->is_replaced && is_responder(runner))
            tick_replaced(runner, now_ms);
        else
            tick_auth(runner, now_ms);
        if (runner->role == RUNNER_INITIATOR)
            runner->events->on_tick(runner->user);
    }
    if (!list_is_empty(&set->pending_ticks))
        loop_defer_task(set->setup.loop, task);
}

void link_runner_set_init(struct link_runner_set *set, const struct link_runner_set_setup *setup)
{
    const struct peer_settings *settings = setup->settings;
    *set = (struct link_runner_set){.setup = *setup};
    set->link_settings = (struct link_settings){
        .transports = settings->transports,
        .loop = setup->loop,
        .features = settings->features,
        .failover_ms = settings->failover_ms,
        .resume_ms = settings->resume_ms,
        .max_probation_ms = settings->max_probation_ms,
        .stream_window_bytes = settings->stream_window_bytes,
        .replay_bytes = settings->link_buffer_bytes,
        .rekey_bytes = settings->rekey_bytes,
        .window_reserve = settings->window_reserve,
        .window_budget = settings->windows,
        .get_time_us = get_time_us,
        .add_jitter = add_jitter,
    };
    for (size_t kind = 0; kind < TRANSPORT_PATH_COUNT; kind++)
        set->link_settings.drivers[kind] = setup->drivers[kind];
    list_init(&set->all);
    list_init(&set->active);
    list_init(&set->pending_ticks);
    for (size_t i = 0; i < COUNT_OF(set->dormant); i++)
        list_init(&set->dormant[i]);
    loop_task_init(&set->tick_task, run_tick_task);
}

void link_runner_set_tick(struct link_runner_set *set)
{
    struct list *slot =
        &set->dormant[set->tick_count % link_get_dormant_ticks(&set->link_settings)];
    list_for_each_safe (node, slot) {
        struct link_runner *runner = container_of(node, struct link_runner, activity_node);
        leave_dormant_state(runner);
        link_send_keepalive(runner->link);
    }
    set->tick_count++;
    list_for_each (node, &set->active) {
        struct link_runner *runner = container_of(node, struct link_runner, activity_node);
        if (list_is_empty(&runner->tick_node))
            list_append(&set->pending_ticks, &runner->tick_node);
    }
    run_tick_task(&set->tick_task);
}

void link_runner_set_stop(struct link_runner_set *set)
{
    loop_cancel_task(&set->tick_task);
    /* Close all before freeing any, so that no stream is retried on another link. */
    list_for_each (node, &set->all)
        link_close(runner_from_node(node)->link, "%s is stopping", set->setup.settings->name);
    list_for_each_safe (node, &set->all)
        link_runner_free(runner_from_node(node));
}

void link_runner_set_drain(struct link_runner_set *set)
{
    list_for_each (node, &set->all)
        if (is_responder(runner_from_node(node)))
            loop_run_or_queue_task(set->setup.loop, &runner_from_node(node)->drain_task);
}

void link_runner_set_enter_replaced_state(struct link_runner_set *set)
{
    set->is_replaced = true;
    list_for_each (node, &set->all)
        leave_dormant_state(runner_from_node(node));
}

bool link_runner_set_check_drained(struct link_runner_set *set)
{
    list_for_each (node, &set->all)
        if (set->is_replaced && is_responder(runner_from_node(node)))
            return false;
    bool is_drained = true;
    list_for_each (node, &set->all) {
        struct link_runner *runner = runner_from_node(node);
        is_drained &= list_is_empty(&runner->drain_task.node) && link_check_drained(runner->link);
    }
    return is_drained;
}

void link_runner_set_append_reports(const struct link_runner_set *set, struct buffer *reports)
{
    list_for_each (node, &set->all) {
        struct link_report report;
        if (runner_from_node(node)->role == RUNNER_INITIATOR)
            continue;
        link_fill_report(runner_from_node(node)->link, &report);
        report.worker = set->setup.worker;
        report.serial = runner_from_node(node)->serial;
        buffer_append(reports, &report, sizeof report);
    }
}

struct link_runner *link_runner_set_find_resumable(const struct link_runner_set *set,
                                                   const struct handshake_result *peer)
{
    list_for_each (node, &set->all) {
        struct link_runner *runner = runner_from_node(node);
        if (is_responder(runner) && link_get_close_cause(runner->link) == nullptr &&
            peer_id_equal(&runner->id, &peer->hello.link) && link_runner_matches_peer(runner, peer))
            return runner;
    }
    return nullptr;
}
