#include "server/worker/worker.h"

#include "egress/fallback_pool.h"
#include "http/session/context.h"
#include "http/session/memory.h"
#include "stream/tcp_relay.h"

#include <errno.h>
#include <stdlib.h>

constexpr size_t QUEUED_HANDSHAKES_MAX = 1024;

static bool on_open(void *user, struct mux *mux, const char *identity, const struct caller *caller,
                    const struct mux_open_params *open, struct mux_reset *refusal)
{
    return egress_open_stream(((struct worker *)user)->egress, mux, identity, caller, open,
                              refusal);
}

static bool open_fallback(void *user, struct mux_stream *stream, const struct mux_open_params *open,
                          const struct endpoint *server, uint32_t timeout_ms)
{
    return fallback_pool_open_stream(((struct worker *)user)->fallbacks, stream, open, server,
                                     timeout_ms);
}

static bool init_thread(void *argument)
{
    struct worker *worker = argument;
    struct loop *loop = worker->context.loop;
    worker->rings = ring_conn_set_new(loop, &worker->process->ring_budgets);
    worker->http2.memory = h2_memory_new(&worker->process->windows, H2_MEMORY_RESERVE_BYTES);
    if (worker->rings == nullptr || worker->http2.memory == nullptr)
        return false;
    worker->peer_manager =
        peer_manager_new(loop, &worker->process->peer, worker->index, on_open, worker);
    if (worker->peer_manager == nullptr)
        return false;

    worker->fallbacks = fallback_pool_new(
        &worker->fallback_context, &worker->http2, &worker->peer_manager->resolver,
        worker->process->peer.stream_window_bytes, &worker->process->window_reserve,
        &worker->process->windows);
    worker->upstreams = (struct route_upstreams){
        .peers = worker->peer_manager, .open_fallback = open_fallback, .user = worker};
    worker->ingress = ingress_new(&worker->context, &worker->http2, worker->rings,
                                  worker->process->captures, &worker->upstreams);
    worker->egress = egress_new(&worker->context, &worker->http2, worker->rings,
                                &worker->peer_manager->resolver);
    return worker->fallbacks != nullptr && worker->ingress != nullptr && worker->egress != nullptr;
}

static bool deinit_thread(void *argument)
{
    static const struct mux_reset stopping = {.reason = MUX_DRAINING,
                                              .text = "the proxy is stopping"};
    struct worker *worker = argument;
    if (worker->peer_manager != nullptr) {
        peer_manager_stop(worker->peer_manager);
        ingress_free(worker->ingress);
        egress_free(worker->egress);
        tcp_relay_abort_all(&worker->context, &stopping);
        fallback_pool_free(worker->fallbacks);
        tcp_relay_abort_all(&worker->fallback_context, &stopping);
        peer_manager_free(worker->peer_manager);
    }
    h2_memory_free(worker->http2.memory);
    ring_conn_set_free(worker->rings);
    return true;
}

static void init_context(const struct worker *worker, struct worker_context *context,
                         struct budget *streams)
{
    *context = (struct worker_context){.loop = loop_thread_get_loop(worker->thread),
                                       .stream_budget = streams};
    stream_registry_init(&context->registry);
}

static void drain_peers(struct message *message)
{
    peer_manager_drain(container_of(message, struct worker, drain_peers_message)->peer_manager);
}

static void drain_clients(struct message *message)
{
    ingress_drain_clients(container_of(message, struct worker, drain_clients_message)->ingress);
}

struct worker *worker_start(struct process_state *process, unsigned index, struct error *err)
{
    error_set(err, ENOMEM, "cannot start a worker");
    struct worker *worker = calloc(1, sizeof *worker);
    if (worker == nullptr)
        return nullptr;
    worker->thread = loop_thread_start("sidelane-worker", process->idle_policy, err);
    if (worker->thread == nullptr) {
        free(worker);
        return nullptr;
    }
    message_init(&worker->drain_peers_message, drain_peers);
    message_init(&worker->drain_clients_message, drain_clients);
    worker->process = process;
    worker->index = index;
    worker->fallback_streams.limit = 2 * process->streams.limit; /* one may outlast its stream */
    init_context(worker, &worker->context, &process->streams);
    worker->http2 = (struct h2_context){.loop = worker->context.loop,
                                        .stream_budget = &process->streams,
                                        .header_limit_bytes = process->header_limit_bytes,
                                        .ping_interval_ms = process->http2_ping_ms};
    init_context(worker, &worker->fallback_context, &worker->fallback_streams);
    if (loop_thread_call(worker->thread, init_thread, worker))
        return worker;
    worker_stop(worker);
    return nullptr;
}

void worker_stop(struct worker *worker)
{
    loop_thread_stop(worker->thread, deinit_thread, worker);
    free(worker);
}

struct queued_handshake {
    struct message message;
    struct worker *worker;
    struct handshake *handshake;
    struct handshake_permit permit;
};

static void accept_peer(struct message *message)
{
    struct queued_handshake *queued = container_of(message, struct queued_handshake, message);
    peer_manager_accept_link(queued->worker->peer_manager, queued->handshake);
    queued->worker->queued_handshake_count--;
    handshake_permit_cancel(&queued->permit);
    handshake_free(queued->handshake);
    free(queued);
}

static void refuse_peer(struct worker *worker, struct handshake *handshake, const char *cause)
{
    worker->process->handshake_failures++;
    log_limited(&worker->refusal_log_limit, "worker %u refused a link from %s: %s", worker->index,
                address_format(&handshake_get_result(handshake)->address).text, cause);
    handshake_send_refusal(handshake, HELLO_REFUSED, cause);
}

void worker_accept_peer(struct worker *worker, struct handshake *handshake)
{
    if (worker->queued_handshake_count >= QUEUED_HANDSHAKES_MAX) {
        refuse_peer(worker, handshake, "too many handshakes are waiting for the worker");
        return;
    }
    struct queued_handshake *queued = malloc(sizeof *queued);
    struct handshake *moved = queued != nullptr ? handshake_move(handshake) : nullptr;
    if (moved == nullptr) {
        refuse_peer(worker, handshake, "out of memory");
        free(queued);
        return;
    }
    *queued = (struct queued_handshake){.worker = worker, .handshake = moved};
    /* A new link counts against the limiter while it is queued, or the acceptor would outrun it. */
    if (handshake_get_result(moved)->hello.generation == 0)
        queued->permit = handshake_limiter_acquire_permit(&worker->process->handshake_limiter);
    worker->queued_handshake_count++;
    message_init(&queued->message, accept_peer);
    loop_thread_post(worker->thread, &queued->message);
}

void worker_drain_peers(struct worker *worker)
{
    loop_thread_post(worker->thread, &worker->drain_peers_message);
}

void worker_drain_clients(struct worker *worker)
{
    loop_thread_post(worker->thread, &worker->drain_clients_message);
}

struct worker_health_request {
    struct worker *worker;
    const struct health_update *update; /* nullptr once applied */
};

/* Returns true while peers remain to be notified. */
static bool apply_health_batch(void *argument)
{
    struct worker_health_request *request = argument;
    const struct health_update *update = request->update;
    struct health_publisher *publisher = &request->worker->peer_manager->health_publisher;
    if (update != nullptr) {
        struct backend_set *backends =
            egress_find_backends(request->worker->egress, update->service);
        for (size_t i = 0; backends != nullptr && i < update->change_count; i++)
            backend_set_update_health(backends, &update->changes[i]);
        health_publisher_set_status(publisher, update->service, update->all_unhealthy);
        request->update = nullptr;
    }
    return health_publisher_notify_batch(publisher);
}

void worker_apply_health_update(struct worker *worker, const struct health_update *update)
{
    struct worker_health_request request = {.worker = worker, .update = update};
    while (loop_thread_call(worker->thread, apply_health_batch, &request))
        continue;
}

void worker_set_options(struct worker *worker, const struct worker_config *config)
{
    worker->context.log_streams = config->log_streams;
    worker->context.liveness = config->liveness;
    worker->fallback_context.liveness = config->liveness;
    ring_conn_set_enable(worker->rings, config->rings);
}

void worker_abort_closed_streams(struct worker *worker)
{
    tcp_relay_abort_closed(&worker->context);
    tcp_relay_abort_closed(&worker->fallback_context);
}

bool worker_check_finished(struct worker *worker)
{
    if (worker->context.active_count > 0 || worker->fallback_context.active_count > 0)
        return false;
    return peer_manager_check_drained(worker->peer_manager);
}
