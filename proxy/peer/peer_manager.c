#include "peer/peer_manager.h"

#include "base/clock.h"
#include "transport/shm.h"

#include <event2/event.h>
#include <stdlib.h>

static void on_tick(evutil_socket_t, short, void *user)
{
    struct peer_manager *manager = user;
    link_runner_set_tick(&manager->runner_set);
    dialer_set_tick(&manager->dialer_set);
    peer_source_set_tick(&manager->sources);
}

static void notify_watches(struct loop_task *task)
{
    struct peer_manager *manager = container_of(task, struct peer_manager, notify_task);
    struct list pending;
    list_init(&pending);
    list_splice(&pending, &manager->watches);
    for (struct list *node; (node = list_pop(&pending)) != nullptr;) {
        struct peer_watch *watch = container_of(node, struct peer_watch, node);
        watch->on_change(watch->user);
    }
}

struct peer_manager *peer_manager_new(struct loop *loop, const struct peer_settings *settings,
                                      unsigned worker, link_runner_open_fn *on_open, void *user)
{
    struct peer_manager *manager = calloc(1, sizeof *manager);
    if (manager == nullptr)
        return nullptr;
    manager->settings = settings;
    manager->drivers[TRANSPORT_SHM] = shm_driver_new(settings->shm_directory);
    manager->drivers[TRANSPORT_RDMA] = rdma_driver_new(loop, &settings->rdma, settings->qp_quota);
    if (manager->drivers[TRANSPORT_RDMA] != nullptr)
        manager->drivers[TRANSPORT_DATAGRAM] =
            rdma_driver_get_ud_driver(manager->drivers[TRANSPORT_RDMA]);
    health_publisher_init(&manager->health_publisher);
    list_init(&manager->watches);
    loop_task_init(&manager->notify_task, notify_watches);
    resolver_init(&manager->resolver, loop->base, settings->dns_refresh_ms);
    struct link_runner_set_setup setup = {.loop = loop,
                                          .settings = settings,
                                          .worker = worker,
                                          .drivers = manager->drivers,
                                          .on_change = &manager->notify_task,
                                          .on_open = on_open,
                                          .user = user};
    link_runner_set_init(&manager->runner_set, &setup);
    dialer_set_init(&manager->dialer_set, &manager->runner_set);
    peer_source_set_init(&manager->sources, &manager->resolver, &manager->dialer_set);

    struct timeval interval = timeval_from_ms(link_get_tick_ms(&manager->runner_set.link_settings));
    manager->tick_timer = event_new(loop->base, -1, EV_PERSIST, on_tick, manager);
    if (manager->tick_timer != nullptr && event_add(manager->tick_timer, &interval) == 0 &&
        manager->drivers[TRANSPORT_SHM] != nullptr && manager->drivers[TRANSPORT_RDMA] != nullptr)
        return manager;
    peer_manager_free(manager);
    return nullptr;
}

void peer_manager_stop(struct peer_manager *manager)
{
    dialer_set_stop(&manager->dialer_set);
    link_runner_set_stop(&manager->runner_set);
}

void peer_manager_free(struct peer_manager *manager)
{
    loop_cancel_task(&manager->notify_task);
    health_publisher_deinit(&manager->health_publisher);
    if (manager->tick_timer != nullptr)
        event_free(manager->tick_timer);
    for (size_t kind = 0; kind < TRANSPORT_KIND_COUNT; kind++)
        if (manager->drivers[kind] != nullptr)
            manager->drivers[kind]->destroy(manager->drivers[kind]);
    free(manager);
}

bool peer_manager_can_add_link(const struct peer_manager *manager)
{
    return budget_get_available(manager->settings->links) > 0;
}

static void refuse_link(struct peer_manager *manager, struct handshake *handshake,
                        enum hello_status status, const char *cause)
{
    const struct handshake_result *peer = handshake_get_result(handshake);
    log_limited(&manager->refusal_log_limit, "refused a link from %s (%s): %s", peer->hello.name,
                address_format(&peer->address).text, cause);
    handshake_send_refusal(handshake, status, cause);
}

static void accept_new_link(struct peer_manager *manager, struct handshake *handshake)
{
    struct error err;
    struct link_runner *runner = link_runner_new(
        &manager->runner_set, handshake_get_result(handshake), nullptr, nullptr, &err);
    if (runner == nullptr) {
        refuse_link(manager, handshake, HELLO_REFUSED, err.text);
        return;
    }
    struct mux *mux = link_get_mux(runner->link);
    health_publisher_subscribe(&manager->health_publisher, &runner->health_subscriber, mux);
    if (manager->is_draining)
        mux_start_drain(mux);
    link_runner_accept_connection(runner, handshake);
}

/* A different process or identity learns only that the link is unknown. */
void peer_manager_evaluate_resume(const struct peer_manager *manager,
                                  const struct handshake_result *peer, struct hello *response)
{
    const struct link_runner *runner = link_runner_set_find_resumable(&manager->runner_set, peer);
    if (runner == nullptr)
        hello_init_refusal(response, HELLO_UNKNOWN_LINK, "it resumes a link that is unknown here");
    else if (peer->hello.generation <= runner->generation)
        hello_init_refusal(response, HELLO_REFUSED, "a later connection has resumed the link");
    else
        link_runner_fill_response(runner, response);
}

void peer_manager_accept_link(struct peer_manager *manager, struct handshake *handshake)
{
    const struct handshake_result *peer = handshake_get_result(handshake);
    if (peer->hello.generation == 0) {
        accept_new_link(manager, handshake);
        return;
    }
    struct hello response;
    peer_manager_evaluate_resume(manager, peer, &response);
    if (response.status == HELLO_ACCEPTED)
        link_runner_accept_connection(link_runner_set_find_resumable(&manager->runner_set, peer),
                                      handshake);
    else
        refuse_link(manager, handshake, response.status, response.refusal);
}

void peer_manager_enter_replaced_state(struct peer_manager *manager)
{
    link_runner_set_enter_replaced_state(&manager->runner_set);
}

void peer_manager_drain(struct peer_manager *manager)
{
    manager->is_draining = true;
    link_runner_set_drain(&manager->runner_set);
}

bool peer_manager_is_drain_acknowledged(const struct peer_manager *manager)
{
    list_for_each (node, &manager->runner_set.all) {
        const struct link_runner *runner = container_of(node, struct link_runner, node);
        if (runner->role == RUNNER_RESPONDER && link_get_close_cause(runner->link) == nullptr &&
            !mux_get_state(link_get_mux(runner->link))->drained)
            return false;
    }
    return true;
}

bool peer_manager_check_drained(struct peer_manager *manager)
{
    return link_runner_set_check_drained(&manager->runner_set);
}

void peer_manager_append_reports(struct peer_manager *manager, struct buffer *reports)
{
    peer_source_set_hide_unused_family(&manager->sources);
    dialer_set_append_reports(&manager->dialer_set, reports);
    link_runner_set_append_reports(&manager->runner_set, reports);
}
