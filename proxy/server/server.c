#include "server/server.h"

#include "admin/admin.h"
#include "base/cleanup.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/resource_limits.h"
#include "net/fd_limit.h"
#include "peer/handshake/acceptor.h"
#include "server/heap_trimmer.h"
#include "server/reloader.h"
#include "server/restart/handover.h"
#include "server/restart/service_manager.h"
#include "server/restart/takeover.h"
#include "server/worker/worker_reload.h"
#include "server/worker/worker_report.h"

#include <errno.h>
#include <event2/event.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/signalfd.h>
#include <unistd.h>

constexpr int POLL_INTERVAL_MS = 500;
constexpr int STOP_CHECK_INTERVAL_MS = 20;
constexpr size_t FD_TABLE_PREALLOCATE_MAX = 131072; /* 1 MiB of kernel memory */
constexpr size_t IDLE_STREAM_BYTES = KIB(1);

/* How long /drained waits for a peer that does not acknowledge the drain. */
constexpr int DRAIN_ACK_TIMEOUT_MS = 5000;
constexpr int DRAIN_CHECK_INTERVAL_MS = 20;

/* An HTTP/2 client that reconnects during shutdown has up to this long to start its calls. */
constexpr int CLIENT_DRAIN_INTERVAL_MS = 1000;

/* A replaced process runs at least this long, to serve accepted admin requests and handshakes. */
constexpr int LINGER_MS = 500;
constexpr int FINISH_CHECK_INTERVAL_MS = 100;

/* A server passes through these in order. */
enum server_state {
    SERVER_SERVING,
    SERVER_DRAINING, /* peers open no more streams here */
    SERVER_STOPPING  /* also waiting for open streams to finish, up to drain_timeout */
};

/* Polls every worker for a condition, such as that the process can exit without losing data. */
struct worker_check {
    struct worker_task task;
    struct event *timer;
    bool is_pending, all_passed;
};

struct server {
    enum server_state state;
    struct config *initial_config; /* until the worker pool owns it */
    struct event_base *base;
    struct process_state process;
    struct worker_pool workers;
    struct reloader reloader;
    struct heap_trimmer heap_trimmer;
    struct acceptor *acceptor;
    struct admin *admin;
    struct takeover takeover;
    struct predecessor_set predecessors;
    struct handover *handover; /* nullptr if this process cannot be replaced */
    int signal_fd;
    struct event *signal_event, *poll_timer;
    struct worker_check drain_check;              /* until peers have acknowledged the drain */
    struct worker_check stop_check, finish_check; /* after a signal; after being replaced */
    uint64_t draining_since_ms, stopping_since_ms, clients_drained_at_ms;
    uint64_t replaced_at_ms, replace_timeout_us;
};

static bool is_draining(void *user)
{
    return ((struct server *)user)->state != SERVER_SERVING;
}

static void start_draining(void *user)
{
    struct server *server = user;
    if (server->state != SERVER_SERVING)
        return;
    server->state = SERVER_DRAINING;
    log_info("draining: peers open no more streams here");
    worker_pool_for_each(&server->workers, worker_drain_peers);
    struct timeval interval = timeval_from_ms(DRAIN_CHECK_INTERVAL_MS);
    server->draining_since_ms = clock_now_ms();
    event_add(server->drain_check.timer, &interval);
    admin_set_drain_phase(server->admin, DRAIN_STARTED);
}

static bool allows_remote_streams(void *user)
{
    return ((struct server *)user)->workers.config->proxy.remote_streams;
}

static void append_predecessor_pids(void *user, struct buffer *pids)
{
    list_for_each (node, &((struct server *)user)->predecessors.running)
        buffer_append(pids, &container_of(node, struct predecessor, node)->pid, sizeof(pid_t));
}

static bool collect_snapshot(void *user, struct snapshot *out, report_done_fn *on_done,
                             void *request, struct error *err)
{
    struct server *server = user;
    predecessor_set_fill_report(&server->predecessors, out);
    out->draining = is_draining(user);
    out->dropped_log_lines = log_get_dropped_count();
    if (server->process.peer.has_certificate) {
        struct validity validity = credentials_get_validity(server->process.peer.credentials);
        out->certificate_expiry = validity.not_after > 0 ? (uint64_t)validity.not_after : 0;
        out->certificate_overdue = time(nullptr) >= validity.renew_by;
    }
    out->reloads[SNAPSHOT_RELOAD_OK] = server->reloader.success_count;
    out->reloads[SNAPSHOT_RELOAD_FAILED] = server->reloader.failure_count;
    return worker_pool_collect_snapshot(&server->workers, out, on_done, request, err);
}

static bool collect_streams(void *user, struct stream_page *page, report_done_fn *on_done,
                            void *request, struct error *err)
{
    struct server *server = user;
    predecessor_set_list_streams(&server->predecessors, page);
    return worker_pool_collect_streams(&server->workers, page, on_done, request, err);
}

static void submit_worker_check(struct server *server, struct worker_check *check)
{
    if (check->is_pending)
        return;
    check->is_pending = check->all_passed = true;
    worker_pool_submit_task(&server->workers, &check->task);
}

static bool run_drain_check(struct worker_task *task, struct worker *worker)
{
    container_of(task, struct worker_check, task)->all_passed &=
        peer_manager_is_drain_acknowledged(worker->peer_manager);
    return false;
}

static void finish_drain_check(struct server *server)
{
    event_del(server->drain_check.timer);
    admin_set_drain_phase(server->admin, DRAIN_ACKNOWLEDGED);
}

static void on_drain_check_done(struct worker_task *task)
{
    struct server *server = container_of(task, struct server, drain_check.task);
    server->drain_check.is_pending = false;
    bool has_timed_out = !evtimer_pending(server->drain_check.timer, nullptr);
    if (server->drain_check.all_passed && !has_timed_out)
        finish_drain_check(server);
}

static void on_drain_timer(evutil_socket_t, short, void *user)
{
    struct server *server = user;
    if (clock_now_ms() - server->draining_since_ms < DRAIN_ACK_TIMEOUT_MS)
        submit_worker_check(server, &server->drain_check);
    else
        finish_drain_check(server);
}

static bool run_finish_check(struct worker_task *task, struct worker *worker)
{
    container_of(task, struct worker_check, task)->all_passed &= worker_check_finished(worker);
    return false;
}

static bool run_stop_check(struct worker_task *task, struct worker *worker)
{
    worker_abort_closed_streams(worker);
    return run_finish_check(task, worker);
}

static void on_stop_check_done(struct worker_task *task)
{
    struct server *server = container_of(task, struct server, stop_check.task);
    server->stop_check.is_pending = false;
    if (!server->stop_check.all_passed) {
        if (clock_now_ms() - server->stopping_since_ms <
            server->workers.config->proxy.drain_timeout_us / 1000)
            return;
        log_warning("drain_timeout has passed: resetting %zu streams",
                    budget_get_used(&server->process.streams));
    }
    event_base_loopbreak(server->base);
}

static void on_stop_timer(evutil_socket_t, short, void *user)
{
    struct server *server = user;
    uint64_t now_ms = clock_now_ms();
    if (now_ms - server->clients_drained_at_ms >= CLIENT_DRAIN_INTERVAL_MS) {
        server->clients_drained_at_ms = now_ms;
        worker_pool_for_each(&server->workers, worker_drain_clients);
    }
    submit_worker_check(server, &server->stop_check);
}

static void begin_stopping(struct server *server)
{
    struct timeval interval = timeval_from_ms(STOP_CHECK_INTERVAL_MS);
    log_info("stopping once open streams have finished");
    start_draining(server);
    server->state = SERVER_STOPPING;
    server->stopping_since_ms = clock_now_ms();
    event_add(server->stop_check.timer, &interval);
}

static bool has_replace_timeout_passed(const struct server *server)
{
    return server->replace_timeout_us > 0 &&
           clock_now_ms() - server->replaced_at_ms >= server->replace_timeout_us / 1000;
}

static void on_finish_check_done(struct worker_task *task)
{
    struct server *server = container_of(task, struct server, finish_check.task);
    server->finish_check.is_pending = false;
    if (server->finish_check.all_passed)
        log_info("exiting: the last stream has finished");
    else if (has_replace_timeout_passed(server))
        log_warning("replace_timeout has passed: resetting %zu streams",
                    budget_get_used(&server->process.streams));
    else
        return;
    event_base_loopbreak(server->base);
}

static void on_finish_timer(evutil_socket_t, short, void *user)
{
    struct server *server = user;
    if (clock_now_ms() - server->replaced_at_ms >= LINGER_MS || has_replace_timeout_passed(server))
        submit_worker_check(server, &server->finish_check);
}

static void on_replaced(void *user, pid_t pid, uint64_t timeout_us)
{
    struct server *server = user;
    struct timeval interval = timeval_from_ms(FINISH_CHECK_INTERVAL_MS);
    service_manager_notify_main_pid(pid);
    worker_pool_enter_replaced_state(&server->workers);
    acceptor_close_listener(server->acceptor);
    admin_close_port(server->admin);
    reloader_schedule_reload(&server->reloader);
    server->replaced_at_ms = clock_now_ms();
    server->replace_timeout_us = timeout_us;
    event_add(server->finish_check.timer, &interval);
    log_info("replaced by process %d; streams still open here: %zu", (int)pid,
             budget_get_used(&server->process.streams));
}

static void start_successor(const struct server *server)
{
    struct error err;
    if (server->workers.is_replaced)
        log_warning("ignoring SIGUSR2: this process has been replaced already");
    else if (!service_manager_start_successor(server->reloader.path, &err))
        log_error("SIGUSR2 has not replaced this process: %s", err.text);
}

static void on_signal(evutil_socket_t fd, short, void *user)
{
    struct server *server = user;
    struct signalfd_siginfo signal;
    if (read(fd, &signal, sizeof signal) != sizeof signal)
        return;
    if (signal.ssi_signo == SIGHUP && handover_is_in_progress(server->handover))
        reloader_schedule_reload(&server->reloader);
    else if (signal.ssi_signo == SIGHUP)
        reloader_reload_now(&server->reloader);
    else if (signal.ssi_signo == SIGUSR2)
        start_successor(server);
    else if (server->state != SERVER_STOPPING)
        begin_stopping(server);
    else if (signal.ssi_signo == SIGINT)
        event_base_loopbreak(server->base);
}

static void on_poll_timer(evutil_socket_t, short, void *user)
{
    fd_limit_refresh();
    struct server *server = user;
    const struct process_state *process = &server->process;
    service_manager_reap_launcher();
    if (!handover_is_in_progress(server->handover))
        reloader_poll(&server->reloader);
    heap_trimmer_poll(&server->heap_trimmer,
                      budget_get_used(&process->windows) +
                          budget_get_used(&process->window_reserve) +
                          budget_get_used(&process->streams) * IDLE_STREAM_BYTES);
}

static void on_peer(void *user, struct handshake *handshake)
{
    predecessor_set_accept_peer(user, handshake);
}

static void on_libevent_message(int, const char *message)
{
    log_debug("libevent: %s", message);
}

/* Call before the workers start, so that they inherit the mask. */
static bool block_signals(struct server *server, struct error *err)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGHUP);
    sigaddset(&set, SIGINT);
    sigaddset(&set, SIGTERM);
    sigaddset(&set, SIGUSR2);
    pthread_sigmask(SIG_BLOCK, &set, nullptr);
    server->signal_fd = signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK);
    return server->signal_fd >= 0 || error_set(err, errno, "cannot create a signalfd");
}

static bool create_events(struct server *server, struct error *err)
{
    server->base = event_base_new();
    if (server->base == nullptr)
        return error_set(err, errno, "cannot start the event loop");

    server->signal_event =
        event_new(server->base, server->signal_fd, EV_READ | EV_PERSIST, on_signal, server);
    server->poll_timer = event_new(server->base, -1, EV_PERSIST, on_poll_timer, server);
    server->drain_check = (struct worker_check){
        .task = {.run_batch = run_drain_check, .on_done = on_drain_check_done},
        .timer = event_new(server->base, -1, EV_PERSIST, on_drain_timer, server)};
    server->stop_check = (struct worker_check){
        .task = {.run_batch = run_stop_check, .on_done = on_stop_check_done},
        .timer = event_new(server->base, -1, EV_PERSIST, on_stop_timer, server)};
    server->finish_check = (struct worker_check){
        .task = {.run_batch = run_finish_check, .on_done = on_finish_check_done},
        .timer = event_new(server->base, -1, EV_PERSIST, on_finish_timer, server)};

    struct timeval interval = timeval_from_ms(POLL_INTERVAL_MS);
    if (server->signal_event == nullptr || server->poll_timer == nullptr ||
        server->drain_check.timer == nullptr || server->stop_check.timer == nullptr ||
        server->finish_check.timer == nullptr || event_add(server->signal_event, nullptr) != 0 ||
        event_add(server->poll_timer, &interval) != 0)
        return error_set(err, ENOMEM, "cannot start the event loop");
    return true;
}

/* Returns -1 on failure. */
static int open_socket(struct server *server, enum socket_role role,
                       const struct endpoint *endpoint, struct error *err)
{
    const struct socket_group *group =
        socket_registry_open_group(&server->workers.sockets, role, endpoint, 0, 1, err);
    return group != nullptr ? group->fds[0] : -1;
}

static bool open_peer_port(struct server *server, const struct config_proxy *proxy,
                           struct error *err)
{
    if (proxy->listen.kind == ENDPOINT_NONE)
        return true;
    int fd = open_socket(server, SOCKET_ROLE_PEER, &proxy->listen, err);
    if (fd < 0)
        return false;
    server->acceptor = acceptor_new(server->base, fd, &server->process.peer, proxy->max_handshakes,
                                    on_peer, &server->predecessors, err);
    return server->acceptor != nullptr;
}

static bool open_admin_port(struct server *server, const struct config_proxy *proxy,
                            struct error *err)
{
    if (proxy->admin.kind == ENDPOINT_NONE)
        return true;
    struct admin_hooks hooks = {.user = server,
                                .is_draining = is_draining,
                                .start_draining = start_draining,
                                .allows_remote_streams = allows_remote_streams,
                                .append_predecessor_pids = append_predecessor_pids,
                                .collect_snapshot = collect_snapshot,
                                .collect_streams = collect_streams};
    int fd = open_socket(server, SOCKET_ROLE_ADMIN, &proxy->admin, err);
    if (fd < 0)
        return false;
    server->admin = admin_new(server->base, fd, &hooks, err);
    return server->admin != nullptr;
}

static void open_restart_socket(struct server *server)
{
    struct error err;
    struct handover_params params = {.base = server->base,
                                     .path = server->reloader.path,
                                     .workers = &server->workers,
                                     .predecessors = &server->predecessors,
                                     .on_replaced = on_replaced,
                                     .user = server};
    server->handover = handover_new(&params, &err);
    if (server->handover == nullptr)
        log_warning("this process cannot be replaced: %s", err.text);
}

static bool on_before_first_commit(void *user, struct error *err)
{
    struct server *server = user;
    return reloader_publish_captures(&server->reloader, server->initial_config, err) &&
           takeover_confirm(&server->takeover, server->replace_timeout_us, err);
}

/* The peer port and the admin port accept no connection until the main loop runs. */
static bool open_ports(struct server *server, bool replace, struct error *err)
{
    struct config *config = server->initial_config;
    if (replace && !takeover_begin(&server->takeover, server->reloader.path, config, err))
        return false;
    if (!open_peer_port(server, &config->proxy, err) ||
        !open_admin_port(server, &config->proxy, err))
        return false;
    server->replace_timeout_us = config->proxy.replace_timeout_us;
    struct commit_hook hook = {.before_commit = on_before_first_commit, .user = server};
    bool is_applied = worker_pool_apply_config(&server->workers, config, &hook, err);
    server->initial_config = nullptr;
    if (!is_applied)
        return false;
    open_restart_socket(server);
    service_manager_release_parent();
    takeover_finish(&server->takeover);
    predecessor_set_watch(&server->predecessors, server->base);
    return true;
}

bool server_run(struct server *server, bool replace, struct error *err)
{
    struct config *config = server->initial_config;
    log_configure(config->proxy.log_level, config->proxy.log_format);
    event_set_log_callback(on_libevent_message);
    fd_limit_refresh();
    fd_limit_expand_table(
        min(config->proxy.max_streams + config->proxy.max_links, FD_TABLE_PREALLOCATE_MAX));
    int code = log_sink_start();
    if (code != 0)
        return error_set(err, code, "cannot start the log thread");
    if (!block_signals(server, err) || !create_events(server, err) ||
        !worker_pool_start(&server->workers, server->base, err) ||
        !open_ports(server, replace, err))
        return false;
    log_info("sidelane %s is ready as %s: routes %zu, services %zu, workers %u", SIDELANE_VERSION,
             config->proxy.name, config->route_count, config->service_count, server->workers.count);
    service_manager_notify_ready();
    return event_base_dispatch(server->base) == 0 || error_set(err, 0, "the event loop has failed");
}

struct server *server_new(const char *path, struct error *err)
{
    heap_trimmer_configure_malloc();
    struct server *server = malloc(sizeof *server);
    if (server == nullptr) {
        error_set(err, ENOMEM, "%s:1: cannot allocate the server", path);
        return nullptr;
    }
    *server = (struct server){.state = SERVER_SERVING,
                              .reloader = {.path = path, .workers = &server->workers},
                              .takeover = {.workers = &server->workers,
                                           .predecessors = &server->predecessors,
                                           .ipc_fd = -1},
                              .signal_fd = -1};
    worker_pool_init(&server->workers, &server->process);
    predecessor_set_init(&server->predecessors, &server->workers);
    resource_limits_raise(); /* before max_pinned = auto reads the limit */
    struct config *config = server->initial_config = reloader_load_config(&server->reloader, err);
    if (config != nullptr && process_state_init(&server->process, config, path, err))
        return server;
    server_free(server);
    return nullptr;
}

void server_free(struct server *server)
{
    if (server == nullptr)
        return;
    worker_pool_finish_tasks(&server->workers); /* their callbacks use the objects below */
    takeover_close(&server->takeover);
    handover_free(server->handover);
    predecessor_set_deinit(&server->predecessors);
    acceptor_free(server->acceptor);
    worker_pool_stop(&server->workers);
    admin_free(server->admin);
    struct event *events[] = {server->signal_event, server->poll_timer, server->drain_check.timer,
                              server->stop_check.timer, server->finish_check.timer};
    for (size_t i = 0; i < COUNT_OF(events); i++)
        if (events[i] != nullptr)
            event_free(events[i]);
    if (server->base != nullptr)
        event_base_free(server->base);
    cleanup_close_fd(&server->signal_fd);
    reloader_deinit(&server->reloader);
    process_state_deinit(&server->process);
    config_free(server->initial_config);
    free(server);
}
