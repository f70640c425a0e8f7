#include "ingress/h2_server.h"

#include "http/call.h"
#include "http/session/grpc.h"
#include "http/session/memory.h"
#include "ingress/error_response.h"

#include <stdlib.h>

constexpr int DRAINS_PER_TASK = 8;

struct h2_server {
    struct worker_context *context;
    struct h2_context *http2;
    struct list clients;
    struct list drain_pending;
    struct loop_task drain_task;
};

struct h2_server_client {
    struct h2_session *session;
    struct list node, drain_node;
    struct h2_server *server;
    struct router *router;
    struct address source, destination;
};

/* Stored in the call's user data. */
struct h2_server_call {
    struct route_attempt attempt;
    bool grpc;
};

static void on_call_done(struct h2_call *call)
{
    struct h2_server_call *server_call = h2_call_get_user_data(call);
    route_attempt_finish(&server_call->attempt, h2_call_get_outcome(call));
}

static void on_call_failure(struct h2_call *call, const struct mux_reset *reset,
                            bool response_started, struct buffer *header_list)
{
    const struct h2_server_call *server_call = h2_call_get_user_data(call);
    error_response_append(header_list, h2_call_get_info(call)->account->name, reset,
                          server_call->grpc, response_started);
}

static void reject_request(struct h2_server_client *client, const struct h2_request *request,
                           struct account *account, const struct mux_reset *rejection)
{
    struct buffer header_list = {};
    error_response_append(&header_list, account->name, rejection, request->validator.grpc, false);
    struct h2_header_list response;
    h2_header_list_parse(&response, cursor_from_bytes(header_list.data, header_list.len));
    h2_grpc_count_status(account, &response);
    h2_session_send_response(client->session, request, &header_list);
    buffer_free(&header_list);
}

static void start_call(struct h2_server_client *client, struct route *route,
                       const struct h2_request *request)
{
    static const struct h2_call_events events = {.on_failure = on_call_failure,
                                                 .on_done = on_call_done};
    struct mux_reset rejection;
    struct h2_call *call = h2_call_new(client->server->http2, H2_ROLE_SERVER, route->account,
                                       &events, sizeof(struct h2_server_call), &rejection);
    if (call == nullptr) {
        reject_request(client, request, route->account, &rejection);
        return;
    }
    struct h2_server_call *server_call = h2_call_get_user_data(call);
    route_attempt_init(&server_call->attempt);
    server_call->grpc = request->validator.grpc;
    if (h2_call_accept_request(call, client->session, request))
        route_dispatch_stream(route, h2_call_get_stream(call), h2_call_get_info(call),
                              &client->source, &client->destination, &server_call->attempt);
}

static void on_request(void *user, const struct h2_request *request)
{
    struct h2_server_client *client = user;
    struct cursor path = h2_header_list_get_value(request->headers, H2_NAME_PATH);
    struct cursor authority = h2_header_list_get_value(request->headers, H2_NAME_AUTHORITY);
    if (authority.remaining == 0)
        authority = h2_header_list_get_value(request->headers, H2_NAME_HOST);
    struct route *route = router_match_route(client->router, &client->destination, authority, path);
    if (route != nullptr && request->failure == nullptr) {
        start_call(client, route, request);
        return;
    }

    struct error cause;
    error_set(&cause, 0, "no route for %.*s%.*s", (int)min(authority.remaining, 100),
              authority.next, (int)min(path.remaining, 200), path.next);
    struct mux_reset no_route = {.reason = MUX_NO_ROUTE, .text = cause.text};
    const struct mux_reset *rejection = request->failure != nullptr ? request->failure : &no_route;
    struct account *account = route != nullptr ? route->account : client->router->unrouted;
    account_record_reset(account, rejection);
    reject_request(client, request, account, rejection);
}

static void on_closed(void *user, enum h2_close_reason close_reason, const struct error *err)
{
    struct h2_server_client *client = user;
    const struct router *router = client->router;
    if (close_reason == H2_CLOSE_NOT_HTTP2)
        log_limited(&client->server->http2->log_limit,
                    "route %s: the client at %s speaks %s, not cleartext HTTP/2; to carry that, "
                    "use protocol = tcp",
                    router->table.routes[0]->account->name, address_format(&client->source).text,
                    err->text);
    else if (close_reason == H2_CLOSE_LOST)
        log_debug("client %s: %s", address_format(&client->source).text, err->text);
    client->server->context->active_count--;
    list_remove(&client->node);
    list_remove(&client->drain_node);
    router_unref(client->router);
    free(client);
}

static void drain_batch(struct loop_task *task)
{
    struct h2_server *server = container_of(task, struct h2_server, drain_task);
    for (size_t i = 0; i < DRAINS_PER_TASK && !list_is_empty(&server->drain_pending); i++)
        h2_session_drain(
            /* NOLINTNEXTLINE(clang-analyzer-core.NullPointerArithm): the list is not empty */
            container_of(list_pop(&server->drain_pending), struct h2_server_client, drain_node)
                ->session);
    if (!list_is_empty(&server->drain_pending))
        loop_queue_background_task(server->context->loop, task);
}

struct h2_server *h2_server_new(struct worker_context *context, struct h2_context *http2)
{
    struct h2_server *server = calloc(1, sizeof *server);
    if (server == nullptr)
        return nullptr;
    server->context = context;
    server->http2 = http2;
    list_init(&server->clients);
    list_init(&server->drain_pending);
    loop_task_init(&server->drain_task, drain_batch);
    return server;
}

void h2_server_free(struct h2_server *server)
{
    if (server == nullptr)
        return;
    list_for_each_safe (node, &server->clients)
        h2_session_close(container_of(node, struct h2_server_client, node)->session);
    loop_cancel_task(&server->drain_task);
    free(server);
}

void h2_server_add_client(struct h2_server *server, struct local_conn *conn, struct router *router,
                          const struct address *source, const struct address *destination)
{
    static const struct h2_session_events events = {.on_request = on_request,
                                                    .on_closed = on_closed};
    if (!h2_session_can_admit(server->http2, H2_ROLE_SERVER)) {
        local_conn_abort(conn);
        account_record_reset(router->table.routes[0]->account, &h2_memory_exhausted);
        return;
    }
    struct h2_server_client *client = malloc(sizeof *client);
    if (client == nullptr) {
        local_conn_abort(conn);
        account_record_reset(router->unrouted, &mux_out_of_memory);
        return;
    }
    *client =
        (struct h2_server_client){.server = server, .source = *source, .destination = *destination};
    list_init(&client->drain_node);
    struct h2_session_settings settings = {.role = H2_ROLE_SERVER,
                                           .context = server->http2,
                                           .peer_address = &client->source,
                                           .original_dst = &client->destination,
                                           .events = &events,
                                           .user = client};
    client->session = h2_session_new(&settings, conn);
    if (client->session == nullptr) {
        free(client);
        account_record_reset(router->unrouted, &mux_out_of_memory);
        return;
    }
    client->router = router_ref(router);
    list_append(&server->clients, &client->node);
    server->context->active_count++;
}

void h2_server_drain(struct h2_server *server, const struct router *router)
{
    list_for_each (node, &server->clients) {
        struct h2_server_client *client = container_of(node, struct h2_server_client, node);
        if ((router == nullptr || client->router == router) && list_is_empty(&client->drain_node))
            list_append(&server->drain_pending, &client->drain_node);
    }
    loop_queue_background_task(server->context->loop, &server->drain_task);
}
