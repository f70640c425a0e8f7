#include "egress/h2_subpool.h"

#include "base/clock.h"
#include "egress/dial.h"
#include "egress/proxy_header.h"
#include "http/session/memory.h"
#include "ring/ring_conn.h"

#include <errno.h>
#include <event2/event.h>
#include <stdlib.h>

/* A backend defends against a flood of resets by closing the connection, with all its calls. These
 * two limits keep the resets on one connection far below that threshold. */
constexpr size_t CALLS_PER_CONNECTION = 256;
constexpr size_t CANCELS_PER_CONNECTION = 100;

constexpr int IDLE_TIMEOUT_MS = 30000;
constexpr int CLOSE_TIMEOUT_MS = 30000; /* for a backend that does not read up to our GOAWAY */
constexpr size_t CALLS_PER_TASK = 256;

enum h2_pool_connection_state {
    CONNECTION_DIALING,
    CONNECTION_WAIT_SETTINGS,
    CONNECTION_NEW, /* has its SETTINGS, but has never been able to accept a call */
    CONNECTION_IN_USE,
    CONNECTION_IDLE,
    CONNECTION_RETIRED /* accepts no more calls */
};

struct h2_pool_connection {
    struct list node;
    struct list state_node; /* in its subpool's `available` or `idle`, or in neither */
    struct h2_subpool *subpool;
    struct loop_task dial_task, update_task;
    enum h2_pool_connection_state state;
    struct dial *dial;          /* in CONNECTION_DIALING */
    struct h2_session *session; /* in all later states */
    struct ip_port destination; /* for the PROXY header */
    uint64_t dial_started_ms;
    uint32_t connect_timeout_ms; /* applies to the dial, and again to the backend's SETTINGS */
    struct event *timer;         /* the SETTINGS timeout, then the idle and close timeouts */
};

static struct loop *get_loop(const struct h2_subpool *subpool)
{
    return subpool->config->account->context->loop;
}

void h2_subpool_schedule_maintenance(struct h2_subpool *subpool)
{
    loop_defer_task(get_loop(subpool), &subpool->maintain_task);
}

static bool has_waiting_calls(const struct h2_subpool *subpool)
{
    return !list_is_empty(&subpool->waiting) || !list_is_empty(&subpool->waiting_exclusive);
}

void h2_pool_call_refuse(struct h2_pool_call *call, enum mux_reason reason, const char *text)
{
    h2_call_fail(call->call, &(struct mux_reset){.reason = reason, .refused = true, .text = text});
}

static void fail_waiting_calls(struct h2_subpool *subpool, const struct mux_reset *reset,
                               enum outcome outcome)
{
    subpool->failure.outcome = outcome;
    subpool->failure.reason = reset->reason;
    error_set(&subpool->failure.cause, 0, "%s", reset->text);
    list_splice(&subpool->failed, &subpool->waiting);
    list_splice(&subpool->failed, &subpool->waiting_exclusive);
    h2_subpool_schedule_maintenance(subpool);
}

static void fail_calls_for_connection(const struct h2_pool_connection *conn,
                                      const char *failure_reason)
{
    struct h2_subpool *subpool = conn->subpool;
    uint64_t waited_ms = clock_now_ms() - conn->dial_started_ms;
    struct error cause;
    error_set(&cause, 0, "the backend %s %s", endpoint_format(subpool->endpoint).text,
              failure_reason);
    fail_waiting_calls(subpool, &(struct mux_reset){.reason = MUX_BACKEND_DOWN, .text = cause.text},
                       outcome_from_refusal(waited_ms));
}

/* Returns the limit on concurrent calls, or 0 if `conn` must get no more. */
static size_t get_call_limit(const struct h2_pool_connection *conn,
                             const struct h2_session_load *load)
{
    if (conn->state == CONNECTION_RETIRED || load->phase != H2_SESSION_OPEN ||
        load->cancel_count >= CANCELS_PER_CONNECTION)
        return 0;
    return min(CALLS_PER_CONNECTION, load->call_limit);
}

static void start_timer(struct h2_pool_connection *conn, uint64_t timeout_ms)
{
    struct timeval timeout = timeval_from_ms(timeout_ms);
    evtimer_add(conn->timer, &timeout);
}

static void move_to_list(struct h2_pool_connection *conn, struct list *list)
{
    list_remove(&conn->state_node);
    list_append(list, &conn->state_node);
}

static void schedule_update(struct h2_pool_connection *conn)
{
    loop_defer_task(get_loop(conn->subpool), &conn->update_task);
}

static void retire_connection(struct h2_pool_connection *conn)
{
    conn->state = CONNECTION_RETIRED;
    list_remove(&conn->state_node);
    schedule_update(conn);
}

static void free_connection(struct h2_pool_connection *conn)
{
    struct h2_subpool *subpool = conn->subpool;
    loop_cancel_task(&conn->dial_task);
    dial_cancel(conn->dial);
    if (conn->timer != nullptr)
        event_free(conn->timer);
    loop_cancel_task(&conn->update_task);
    list_remove(&conn->node);
    list_remove(&conn->state_node);
    if (subpool->pending_connection == conn)
        subpool->pending_connection = nullptr;
    h2_subpool_schedule_maintenance(subpool);
    free(conn);
}

static void assign_waiting_calls(struct h2_subpool *subpool, struct list *calls);

/* After its load has changed: moves the connection to the matching list, or drains it. */
static void update_connection(struct loop_task *task)
{
    struct h2_pool_connection *conn = container_of(task, struct h2_pool_connection, update_task);
    struct h2_subpool *subpool = conn->subpool;
    struct h2_session_load load = h2_session_get_load(conn->session);
    size_t limit = get_call_limit(conn, &load);
    bool is_new = subpool->pending_connection == conn;
    if (is_new)
        subpool->pending_connection = nullptr;
    if (has_waiting_calls(subpool) || subpool->config->retired)
        h2_subpool_schedule_maintenance(subpool);

    if (load.call_count > 0) {
        /* Insert at the front, so that newer connections can become idle and close. */
        if (load.call_count < limit && list_is_empty(&conn->state_node))
            move_to_list(conn, subpool->available.next);
    } else if (limit == 0) {
        if (conn->state == CONNECTION_NEW) /* a new connection would fail in the same way */
            fail_calls_for_connection(conn, "accepts no calls");
        conn->state = CONNECTION_RETIRED;
        list_remove(&conn->state_node);
        start_timer(conn, CLOSE_TIMEOUT_MS);
        h2_session_drain(conn->session);
    } else if (conn->state != CONNECTION_IDLE) {
        conn->state = CONNECTION_IDLE;
        move_to_list(conn, &subpool->idle);
        start_timer(conn, IDLE_TIMEOUT_MS);
    } else if (list_is_empty(&conn->state_node)) {
        move_to_list(conn, &subpool->idle);
    }
    if (load.is_silent)
        list_remove(&conn->state_node);
    /* Assign now: if the connection closed before being used, the calls would redial forever. */
    if (is_new)
        assign_waiting_calls(subpool, list_is_empty(&subpool->waiting) ? &subpool->waiting_exclusive
                                                                       : &subpool->waiting);
}

static void on_change(void *user)
{
    struct h2_pool_connection *conn = user;
    if (conn->state == CONNECTION_WAIT_SETTINGS)
        conn->state = CONNECTION_NEW;
    schedule_update(conn);
}

static void on_closed(void *user, enum h2_close_reason, const struct error *)
{
    struct h2_pool_connection *conn = user;
    if (conn->state == CONNECTION_WAIT_SETTINGS)
        fail_calls_for_connection(conn, "does not respond in cleartext HTTP/2");
    else if (conn->state == CONNECTION_NEW)
        fail_calls_for_connection(conn, "accepts no calls");
    free_connection(conn);
}

static bool try_send_call(struct h2_pool_connection *conn, struct h2_pool_call *call);

/* A new connection was accepted and is silent too, so the backend has paused. A call with no other
 * backend to try then waits for it on an established connection, as it would directly. */
static void use_silent_connections(struct h2_subpool *subpool)
{
    list_for_each (conn_node, &subpool->connections) {
        struct h2_pool_connection *conn = container_of(conn_node, struct h2_pool_connection, node);
        if (conn->session == nullptr || !h2_session_get_load(conn->session).is_silent)
            continue;
        list_for_each_safe (node, &subpool->waiting) {
            struct h2_pool_call *call = container_of(node, struct h2_pool_call, node);
            if (!backend_selection_has_untried(&call->selection) && !try_send_call(conn, call))
                break;
        }
        list_remove(&conn->state_node);
    }
}

static void on_timer(evutil_socket_t, short, void *user)
{
    struct h2_pool_connection *conn = user;
    if (conn->state == CONNECTION_WAIT_SETTINGS) {
        use_silent_connections(conn->subpool);
        h2_session_close(conn->session);
    } else if (conn->state == CONNECTION_IDLE) {
        retire_connection(conn);
    } else if (conn->state == CONNECTION_RETIRED &&
               h2_session_get_load(conn->session).call_count == 0) {
        h2_session_close(conn->session);
    } else {
        /* While its write is blocked, a session does not report that a cancelled call has ended. */
        schedule_update(conn);
        start_timer(conn, IDLE_TIMEOUT_MS);
    }
}

static struct h2_session *start_session(struct h2_pool_connection *conn, int fd)
{
    static const struct h2_session_events events = {.on_change = on_change, .on_closed = on_closed};
    const struct h2_subpool_config *config = conn->subpool->config;
    struct h2_session_settings settings = {.role = H2_ROLE_CLIENT,
                                           .context = config->http2,
                                           .peer_address = &conn->subpool->address,
                                           .events = &events,
                                           .user = conn};
    return h2_session_new(&settings, ring_conn_new(config->rings, config->account, fd, nullptr));
}

static void on_dial_done(void *user, int fd, int cause)
{
    struct h2_pool_connection *conn = user;
    struct h2_subpool *subpool = conn->subpool;
    if (fd >= 0)
        conn->session = start_session(conn, fd);
    if (conn->session != nullptr) {
        conn->state = CONNECTION_WAIT_SETTINGS;
        start_timer(conn, conn->connect_timeout_ms);
        return;
    }
    struct error text;
    cause = fd >= 0 ? ENOMEM : cause;
    struct mux_reset rejection = backend_make_dial_refusal(subpool->endpoint, cause, &text);
    fail_waiting_calls(subpool, &rejection,
                       backend_classify_dial_error(cause, clock_now_ms() - conn->dial_started_ms));
    free_connection(conn);
}

static void start_dial(struct loop_task *task)
{
    struct h2_pool_connection *conn = container_of(task, struct h2_pool_connection, dial_task);
    struct h2_subpool *subpool = conn->subpool;
    uint8_t buffer[PROXY_HEADER_MAX];
    struct writer header = writer_from_buffer(buffer, sizeof buffer);
    if (subpool->config->uses_proxy_protocol)
        proxy_header_write(&header, &subpool->key.source, &conn->destination);
    struct dial_params params = {.address = &subpool->address,
                                 .caller = subpool->key.caller,
                                 .header = cursor_from_bytes(buffer, header.len),
                                 .timeout_ms = conn->connect_timeout_ms};
    conn->dial_started_ms = clock_now_ms();
    dial_start(get_loop(subpool)->base, &params, on_dial_done, conn, &conn->dial);
}

static void open_connection(const struct h2_pool_call *call)
{
    struct h2_subpool *subpool = call->subpool;
    if (!h2_session_can_admit(subpool->config->http2, H2_ROLE_CLIENT)) {
        fail_waiting_calls(subpool, &h2_memory_exhausted, OUTCOME_NONE);
        return;
    }
    struct h2_pool_connection *conn = calloc(1, sizeof *conn);
    if (conn != nullptr)
        conn->timer = evtimer_new(get_loop(subpool)->base, on_timer, conn);
    if (conn == nullptr || conn->timer == nullptr) {
        free(conn);
        fail_waiting_calls(subpool, &mux_out_of_memory, OUTCOME_NONE);
        return;
    }
    conn->subpool = subpool;
    conn->destination = call->destination;
    conn->connect_timeout_ms = backend_selection_get_timeout_ms(&call->selection, clock_now_ms());
    list_init(&conn->state_node);
    loop_task_init(&conn->update_task, update_connection);
    loop_task_init(&conn->dial_task, start_dial);
    list_append(&subpool->connections, &conn->node);
    subpool->pending_connection = conn;
    loop_run_or_queue_task(get_loop(subpool), &conn->dial_task);
}

/* Returns true if `call` was dequeued, and possibly freed. Otherwise `conn` is full, and has
 * been removed from its list. */
static bool try_send_call(struct h2_pool_connection *conn, struct h2_pool_call *call)
{
    struct account *account = call->subpool->config->account;
    struct h2_session_load load = h2_session_get_load(conn->session);
    if (load.call_count >= get_call_limit(conn, &load)) {
        list_remove(&conn->state_node);
        if (conn->state == CONNECTION_IDLE)
            retire_connection(conn);
        return false;
    }
    list_remove(&call->node);
    if (!h2_call_send_request(call->call, conn->session)) {
        h2_pool_call_refuse(call, mux_out_of_memory.reason, mux_out_of_memory.text);
        return true;
    }
    if (call->needs_exclusive) {
        retire_connection(conn);
    } else if (conn->state == CONNECTION_IDLE) {
        conn->state = CONNECTION_IN_USE;
        move_to_list(conn, &call->subpool->available);
    }
    if (call->attempt_count == 0)
        account_record_open_latency(account,
                                    clock_now_us() - h2_call_get_info(call->call)->started_us);
    call->attempt_count++;
    return true;
}

/* Prefers the most recently used idle connection, so that surplus ones time out. */
static bool assign_call(struct h2_pool_call *call)
{
    struct h2_subpool *subpool = call->subpool;
    while (!call->needs_exclusive && !list_is_empty(&subpool->available))
        if (try_send_call(
                container_of(subpool->available.next, struct h2_pool_connection, state_node), call))
            return true;
    while (!list_is_empty(&subpool->idle))
        if (try_send_call(container_of(subpool->idle.prev, struct h2_pool_connection, state_node),
                          call))
            return true;
    return false;
}

/* Calls are not sent before the backend's SETTINGS, since they could exceed its stream limit. */
static void assign_waiting_calls(struct h2_subpool *subpool, struct list *calls)
{
    for (unsigned count = 0; !list_is_empty(calls); count++) {
        struct h2_pool_call *call = container_of(calls->next, struct h2_pool_call, node);
        if (count == CALLS_PER_TASK) {
            h2_subpool_schedule_maintenance(subpool);
            return;
        }
        if (!assign_call(call)) {
            if (subpool->pending_connection == nullptr)
                open_connection(call);
            return;
        }
    }
}

static void report_failed_calls(struct h2_subpool *subpool, size_t max_count)
{
    for (size_t count = 0; count < max_count && !list_is_empty(&subpool->failed); count++) {
        struct h2_pool_call *call = container_of(subpool->failed.next, struct h2_pool_call, node);
        subpool->config->on_call_failed(call, subpool);
    }
    if (!list_is_empty(&subpool->failed))
        h2_subpool_schedule_maintenance(subpool);
}

static void maintain_subpool(struct loop_task *task)
{
    struct h2_subpool *subpool = container_of(task, struct h2_subpool, maintain_task);
    const struct h2_subpool_config *config = subpool->config;
    report_failed_calls(subpool, CALLS_PER_TASK);
    assign_waiting_calls(subpool, &subpool->waiting);
    assign_waiting_calls(subpool, &subpool->waiting_exclusive);
    while (config->retired && !has_waiting_calls(subpool) && !list_is_empty(&subpool->idle))
        retire_connection(container_of(subpool->idle.next, struct h2_pool_connection, state_node));
    if (subpool->call_count > 0)
        return;

    /* With the PROXY protocol a subpool serves one source address, which is unlikely to recur. */
    bool is_unneeded = config->retired || config->uses_proxy_protocol;
    if (is_unneeded && subpool->pending_connection != nullptr &&
        subpool->pending_connection->state == CONNECTION_DIALING)
        free_connection(subpool->pending_connection);
    if (list_is_empty(&subpool->connections))
        config->on_empty(subpool);
}

void h2_subpool_init(struct h2_subpool *subpool, struct h2_subpool_config *config,
                     const struct h2_subpool_key *key, const struct backend *backend)
{
    *subpool = (struct h2_subpool){
        .key = *key, .config = config, .address = backend->address, .endpoint = backend->endpoint};
    struct list *lists[] = {&subpool->waiting,     &subpool->waiting_exclusive, &subpool->failed,
                            &subpool->connections, &subpool->available,         &subpool->idle};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_init(lists[i]);
    loop_task_init(&subpool->maintain_task, maintain_subpool);
    /* This reports the subpool as empty if its first call fails immediately. */
    h2_subpool_schedule_maintenance(subpool);
}

void h2_subpool_deinit(struct h2_subpool *subpool)
{
    fail_waiting_calls(subpool,
                       &(struct mux_reset){.reason = MUX_DRAINING, .text = "the proxy is stopping"},
                       OUTCOME_NONE);
    report_failed_calls(subpool, SIZE_MAX);
    list_for_each_safe (node, &subpool->connections) {
        struct h2_pool_connection *conn = container_of(node, struct h2_pool_connection, node);
        if (conn->session != nullptr)
            h2_session_close(conn->session);
        else
            free_connection(conn);
    }
    loop_cancel_task(&subpool->maintain_task);
}

void h2_subpool_add_call(struct h2_subpool *subpool, struct h2_pool_call *call)
{
    call->subpool = subpool;
    subpool->call_count++;
    struct list *queue = call->needs_exclusive ? &subpool->waiting_exclusive : &subpool->waiting;

    /* A new call with none queued ahead of it need not wait for the end of the iteration. */
    if (call->attempt_count == 0 && list_is_empty(queue) && assign_call(call))
        return;
    list_append(queue, &call->node);
    h2_subpool_schedule_maintenance(subpool);
}

void h2_subpool_remove_call(struct h2_pool_call *call)
{
    struct h2_subpool *subpool = call->subpool;
    list_remove(&call->node);
    call->subpool = nullptr;
    if (subpool == nullptr)
        return;
    subpool->call_count--;
    if (subpool->call_count == 0 &&
        (subpool->pending_connection != nullptr || list_is_empty(&subpool->connections)))
        h2_subpool_schedule_maintenance(subpool);
}
