#include "admin/admin.h"

#include "admin/admin_limits.h"
#include "admin/metrics.h"
#include "admin/reply.h"
#include "admin/requester.h"
#include "base/string_util.h"

#include <errno.h>
#include <event2/http.h>
#include <stdlib.h>
#include <unistd.h>

constexpr int HTTP_FORBIDDEN = 403;
constexpr char CONTENT_TYPE_JSON[] = "application/json";
constexpr char CONTENT_TYPE_METRICS[] = "text/plain; version=0.0.4; charset=utf-8";

struct admin {
    struct evhttp *http;
    struct admin_hooks hooks;
    struct evhttp_bound_socket *bound_socket;
    struct link_numbers link_numbers;
    struct drain_waiters drain_waiters;
};

enum snapshot_format {
    SNAPSHOT_JSON,
    SNAPSHOT_TABLE,
    SNAPSHOT_METRICS
};

/* evhttp keeps `http` valid until the reply is sent, even if the client disconnects. */
struct snapshot_request {
    struct admin *admin;
    struct evhttp_request *http;
    enum snapshot_format format;
    struct snapshot snapshot;
};

struct streams_request {
    struct evhttp_request *http;
    struct stream_query query;
    struct stream_page page;
    struct error reset_text; /* this and `reset` are for /streams/end */
    struct mux_reset reset;
};

static void send_collect_error(struct evhttp_request *request, const struct error *err)
{
    reply_send_error(request, err->code == ENOMEM ? HTTP_INTERNAL : HTTP_SERVUNAVAIL, err);
}

static void free_snapshot_request(struct snapshot_request *request)
{
    snapshot_deinit(&request->snapshot);
    free(request);
}

static void on_snapshot_collected(void *user)
{
    struct snapshot_request *request = user;
    struct buffer text = {.failed = request->snapshot.failed};
    const char *content_type = CONTENT_TYPE_TEXT;
    if (request->format == SNAPSHOT_JSON) {
        content_type = CONTENT_TYPE_JSON;
        snapshot_print_json(&request->snapshot, &text);
    } else if (request->format == SNAPSHOT_METRICS) {
        content_type = CONTENT_TYPE_METRICS;
        metrics_print(&request->snapshot, &request->admin->link_numbers, &text);
    } else {
        snapshot_print_table(&request->snapshot, &text);
    }
    reply_send_buffer(request->http, content_type, &text);
    free_snapshot_request(request);
}

static void serve_snapshot(struct admin *admin, struct evhttp_request *http,
                           enum snapshot_format format)
{
    struct snapshot_request *request = malloc(sizeof *request);
    if (request == nullptr) {
        reply_send_out_of_memory(http);
        return;
    }
    *request = (struct snapshot_request){.admin = admin, .http = http, .format = format};
    struct error err;
    if (admin->hooks.collect_snapshot(admin->hooks.user, &request->snapshot, on_snapshot_collected,
                                      request, &err))
        return;
    send_collect_error(http, &err);
    free_snapshot_request(request);
}

static bool identify_requester(const struct admin *admin, struct evhttp_request *request,
                               struct requester *out, struct error *err)
{
    struct buffer pids = {};
    admin->hooks.append_predecessor_pids(admin->hooks.user, &pids);
    if (pids.failed)
        error_set(err, ENOMEM, "cannot identify the client");
    bool is_local =
        !pids.failed && requester_identify(reply_get_fd(request), (const void *)pids.data,
                                           pids.len / sizeof(pid_t), out, err);
    buffer_free(&pids);
    return is_local;
}

/* Requires a POST from root or the proxy's user on this host, and sets *requester. If it returns
 * false, it has sent the error reply. */
static bool authorize_mutation(const struct admin *admin, struct evhttp_request *request,
                               const char *action, struct requester *requester)
{
    struct error err;
    if (!identify_requester(admin, request, requester, &err)) {
        error_set(&err, 0, "%s is accepted from loopback only: %s", action, err.text);
        reply_send_error(request, HTTP_FORBIDDEN, &err);
        return false;
    }
    if (!requester_is_privileged(requester)) {
        error_set(&err, 0, "%s needs root or the proxy's user (%u), not user %u", action, geteuid(),
                  requester->uid);
        reply_send_error(request, HTTP_FORBIDDEN, &err);
        return false;
    }
    if (evhttp_request_get_command(request) != EVHTTP_REQ_POST) {
        reply_send_text(request, HTTP_BADMETHOD, "use POST\n");
        return false;
    }
    return true;
}

static void serve_drain(struct admin *admin, struct evhttp_request *request)
{
    struct requester requester;
    if (!authorize_mutation(admin, request, "drain", &requester))
        return;
    admin->hooks.start_draining(admin->hooks.user);
    reply_send_text(request, HTTP_OK, "draining\n");
}

/* If it returns nullptr, it has sent the error reply. */
static struct streams_request *create_streams_request(struct evhttp_request *http)
{
    struct streams_request *request = calloc(1, sizeof *request);
    if (request == nullptr) {
        reply_send_out_of_memory(http);
        return nullptr;
    }
    struct error err;
    request->http = http;
    if (stream_query_parse(evhttp_uri_get_query(evhttp_request_get_evhttp_uri(http)),
                           &request->query, &err))
        return request;
    reply_send_error(http, HTTP_BADREQUEST, &err);
    free(request);
    return nullptr;
}

static void free_streams_request(struct streams_request *request)
{
    stream_page_deinit(&request->page);
    free(request);
}

static void collect_streams(struct admin *admin, struct streams_request *request,
                            report_done_fn *on_done)
{
    struct error err;
    if (admin->hooks.collect_streams(admin->hooks.user, &request->page, on_done, request, &err))
        return;
    send_collect_error(request->http, &err);
    free_streams_request(request);
}

static void on_streams_listed(void *user)
{
    struct streams_request *request = user;
    struct buffer text = {.failed = request->page.failed};
    if (request->query.table)
        stream_page_print_table(&request->page, &text);
    else
        stream_page_print_json(&request->page, &text);
    reply_send_buffer(request->http, request->query.table ? CONTENT_TYPE_TEXT : CONTENT_TYPE_JSON,
                      &text);
    free_streams_request(request);
}

static void serve_streams(struct admin *admin, struct evhttp_request *http)
{
    struct requester requester;
    struct error err;
    if (!admin->hooks.allows_remote_streams(admin->hooks.user) &&
        !identify_requester(admin, http, &requester, &err)) {
        error_set(&err, 0, "without remote_streams = on, /streams is served to loopback only: %s",
                  err.text);
        reply_send_error(http, HTTP_FORBIDDEN, &err);
        return;
    }
    struct streams_request *request = create_streams_request(http);
    if (request == nullptr)
        return;
    stream_page_init(&request->page, &request->query, nullptr);
    collect_streams(admin, request, on_streams_listed);
}

static void on_stream_reset(void *user)
{
    struct streams_request *request = user;
    struct error err;
    if (request->page.match_count > 0) {
        log_warning("admin port: %s", request->reset_text.text);
        reply_send_text(request->http, HTTP_OK, "ended\n");
    } else if (request->page.incomplete) {
        reply_send_text(
            request->http, HTTP_SERVUNAVAIL,
            "a replaced process did not respond; if it has that stream, it may still reset it\n");
    } else {
        error_set(&err, 0, "no open stream has the id %s",
                  stream_format_global_id(request->query.global_id).text);
        reply_send_error(request->http, HTTP_NOTFOUND, &err);
    }
    free_streams_request(request);
}

static void serve_stream_reset(struct admin *admin, struct evhttp_request *http)
{
    struct requester requester;
    if (!authorize_mutation(admin, http, "ending a stream", &requester))
        return;
    struct streams_request *request = create_streams_request(http);
    if (request == nullptr)
        return;
    if (request->query.global_id == 0) {
        reply_send_text(http, HTTP_BADREQUEST, "the parameter id is required\n");
        free_streams_request(request);
        return;
    }
    error_set(&request->reset_text, 0, "stream %s was ended by %s",
              stream_format_global_id(request->query.global_id).text,
              requester_format(&requester).text);
    request->reset = stream_page_make_reset(request->reset_text.text);
    stream_page_init(&request->page, &request->query, &request->reset);
    collect_streams(admin, request, on_stream_reset);
}

static void on_request(struct evhttp_request *request, void *user)
{
    struct admin *admin = user;
    const struct evhttp_uri *uri = evhttp_request_get_evhttp_uri(request);
    const char *path = evhttp_uri_get_path(uri);
    bool draining = admin->hooks.is_draining(admin->hooks.user);
    if (string_equal(path, "/drain"))
        serve_drain(admin, request);
    else if (string_equal(path, "/streams/end"))
        serve_stream_reset(admin, request);
    else if (evhttp_request_get_command(request) == EVHTTP_REQ_POST)
        reply_send_text(request, HTTP_BADMETHOD, "use GET\n");
    else if (string_equal(path, "/healthz"))
        reply_send_text(request, HTTP_OK, "ok\n");
    else if (string_equal(path, "/readyz"))
        reply_send_text(request, draining ? HTTP_SERVUNAVAIL : HTTP_OK,
                        draining ? "draining\n" : "ready\n");
    else if (string_equal(path, "/drained"))
        drain_waiters_add(&admin->drain_waiters, request);
    else if (string_equal(path, "/status"))
        serve_snapshot(admin, request,
                       string_equal(evhttp_uri_get_query(uri), "format=table") ? SNAPSHOT_TABLE
                                                                               : SNAPSHOT_JSON);
    else if (string_equal(path, "/streams"))
        serve_streams(admin, request);
    else if (string_equal(path, "/metrics"))
        serve_snapshot(admin, request, SNAPSHOT_METRICS);
    else
        reply_send_text(
            request, HTTP_NOTFOUND,
            "unknown path; use /healthz, /readyz, /drained, /status, /streams or /metrics\n");
}

static bool start_http_server(struct admin *admin, struct event_base *base, int fd)
{
    admin->http = evhttp_new(base);
    admin->bound_socket =
        admin->http != nullptr ? evhttp_accept_socket_with_handle(admin->http, fd) : nullptr;
    if (admin->bound_socket == nullptr) {
        close(fd);
        return false;
    }
    evhttp_set_allowed_methods(admin->http, EVHTTP_REQ_GET | EVHTTP_REQ_HEAD | EVHTTP_REQ_POST);
    evhttp_set_gencb(admin->http, on_request, admin);
    return admin_limits_init(admin->http, admin->bound_socket);
}

struct admin *admin_new(struct event_base *base, int fd, const struct admin_hooks *hooks,
                        struct error *err)
{
    error_set(err, ENOMEM, "cannot serve the admin port");
    struct admin *admin = calloc(1, sizeof *admin);
    if (admin == nullptr) {
        close(fd);
        return nullptr;
    }
    admin->hooks = *hooks;
    drain_waiters_init(&admin->drain_waiters, base);
    if (start_http_server(admin, base, fd))
        return admin;
    admin_free(admin);
    return nullptr;
}

void admin_set_drain_phase(struct admin *admin, enum drain_phase phase)
{
    if (admin != nullptr)
        drain_waiters_set_phase(&admin->drain_waiters, phase);
}

void admin_close_port(struct admin *admin)
{
    if (admin == nullptr)
        return;
    admin_limits_cancel_backoff();
    evhttp_del_accept_socket(admin->http, admin->bound_socket);
}

void admin_free(struct admin *admin)
{
    if (admin == nullptr)
        return;
    drain_waiters_deinit(&admin->drain_waiters);
    if (admin->http != nullptr)
        evhttp_free(admin->http);
    admin_limits_deinit();
    link_numbers_deinit(&admin->link_numbers);
    free(admin);
}
