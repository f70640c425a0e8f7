#include "health/health_probe.h"

#include "base/clock.h"
#include "egress/dial.h"
#include "egress/proxy_header.h"
#include "http/health_call.h"
#include "net/socket.h"
#include "stream/socket_conn.h"

#include <errno.h>
#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

/* Bounds the cost of an unterminated line or body. Each read is a few KiB. */
constexpr int READS_MAX = 256;

struct health_probe {
    struct health_probe_params params;
    struct event *timer;
    struct loop_task report_task;
    bool has_result;
    enum health_probe_result result;
    struct error failure_reason;

    /* Which of these are set depends on the probe's kind and progress. */
    struct dial *dial;
    struct bufferevent *conn; /* reads an HTTP response, and discards all input after a result */
    unsigned read_count;
    bool is_in_interim_response;
    struct h2_session *session;
    struct h2_health_call *call;
};

static struct loop *get_loop(const struct health_probe *probe)
{
    return probe->params.context->loop;
}

/* Only the first result counts. */
static void set_result(struct health_probe *probe, enum health_probe_result result, int code,
                       const char *failure_reason)
{
    if (probe->has_result)
        return;
    probe->has_result = true;
    probe->result = result;
    error_set(&probe->failure_reason, code, "%s", failure_reason);
    loop_defer_task(get_loop(probe), &probe->report_task);
}

static void record_success(struct health_probe *probe)
{
    set_result(probe, HEALTH_PROBE_PASSED, 0, "");
}

static void record_out_of_memory(struct health_probe *probe)
{
    set_result(probe, HEALTH_PROBE_INCONCLUSIVE, ENOMEM, "cannot send the probe");
}

static void close_conn(struct health_probe *probe)
{
    if (probe->conn != nullptr)
        bufferevent_free(probe->conn);
    probe->conn = nullptr;
}

static void report_result(struct loop_task *task)
{
    struct health_probe *probe = container_of(task, struct health_probe, report_task);
    evtimer_del(probe->timer);
    dial_cancel(probe->dial);
    if (probe->session != nullptr)
        h2_session_drain(probe->session);
    probe->params.on_done(probe->params.user, probe->result, probe->failure_reason.text);
}

static void on_timeout(evutil_socket_t, short, void *user)
{
    set_result(user, HEALTH_PROBE_FAILED, 0, "no response within health_timeout");
    close_conn(user);
}

static struct address_text get_authority(const struct health_probe *probe)
{
    const struct endpoint *endpoint = probe->params.endpoint;
    return endpoint->kind == ENDPOINT_UNIX ? (struct address_text){"localhost"}
                                           : endpoint_format(endpoint);
}

/* HTTP */

/* Returns the status code, or 0 if `line` is not a status line. */
static int parse_status_line(const char *line)
{
    if (fnmatch("HTTP/1.[01] [1-5][0-9][0-9]*", line, 0) != 0)
        return 0;
    return (int)min(strtoull(line + strlen("HTTP/1.1 "), nullptr, 10), INT_MAX);
}

static void fail_as_not_http(struct health_probe *probe)
{
    set_result(probe, HEALTH_PROBE_FAILED, 0, "the response is not HTTP/1");
}

static void handle_response_line(struct health_probe *probe, const char *line)
{
    if (probe->is_in_interim_response) {
        probe->is_in_interim_response = line[0] != '\0';
        return;
    }
    int status = parse_status_line(line);
    struct error failure_reason;
    error_set(&failure_reason, 0, "the response has HTTP status %d", status);
    if (status == 0)
        fail_as_not_http(probe);
    else if (status < 200)
        probe->is_in_interim_response = true;
    else if (status < 400)
        record_success(probe);
    else
        set_result(probe, HEALTH_PROBE_FAILED, 0, failure_reason.text);
}

/* Discards all input once there is a result, since unread input causes a reset. */
static void on_input(struct bufferevent *conn, void *user)
{
    struct health_probe *probe = user;
    struct evbuffer *input = bufferevent_get_input(conn);
    while (!probe->has_result) {
        char *line = evbuffer_readln(input, nullptr, EVBUFFER_EOL_CRLF);
        if (line == nullptr)
            break;
        handle_response_line(probe, line);
        free(line);
    }
    if (probe->has_result)
        evbuffer_drain(input, evbuffer_get_length(input));
    probe->read_count++;
    if (probe->read_count < READS_MAX)
        return;
    fail_as_not_http(probe);
    close_conn(probe);
}

static void on_close(struct bufferevent *, short, void *user)
{
    fail_as_not_http(user);
    close_conn(user);
}

/* Takes ownership of `fd`. */
static bool start_reading(struct health_probe *probe, int fd)
{
    probe->conn = bufferevent_socket_new(get_loop(probe)->base, fd, BEV_OPT_CLOSE_ON_FREE);
    if (probe->conn == nullptr) {
        close(fd);
        return false;
    }
    bufferevent_setcb(probe->conn, on_input, nullptr, on_close, probe);
    return bufferevent_enable(probe->conn, EV_READ) == 0;
}

/* Takes ownership of `fd`, once the probe has a result. Sends a FIN and reads until the server's,
 * since input that is unread or arrives after close(), such as a greeting, causes a reset. */
static void close_gracefully(struct health_probe *probe, int fd)
{
    shutdown(fd, SHUT_WR);
    (void)start_reading(probe, fd);
}

/* Takes ownership of `fd`. evhttp's client cannot use a Unix socket, and does not distinguish local
 * descriptor exhaustion from a failure of the server. */
static bool send_http_request(struct health_probe *probe, int fd)
{
    return start_reading(probe, fd) &&
           evbuffer_add_printf(
               bufferevent_get_output(probe->conn),
               "GET %s HTTP/1.1\r\nHost: %s\r\nUser-Agent: sidelane/" SIDELANE_VERSION
               "\r\nConnection: close\r\n\r\n",
               probe->params.settings->request_target, get_authority(probe).text) >= 0;
}

/* gRPC */

static void on_grpc_response(void *user, const char *failure_reason)
{
    if (failure_reason == nullptr)
        record_success(user);
    else
        set_result(user, HEALTH_PROBE_FAILED, 0, failure_reason);
}

static void on_session_change(void *)
{
}

static void on_session_closed(void *user, enum h2_close_reason, const struct error *)
{
    ((struct health_probe *)user)->session = nullptr;
}

static bool send_grpc_request(struct health_probe *probe, int fd)
{
    static const struct h2_session_events events = {.on_change = on_session_change,
                                                    .on_closed = on_session_closed};
    struct h2_session_settings settings = {.role = H2_ROLE_CLIENT,
                                           .context = probe->params.context,
                                           .peer_address = probe->params.address,
                                           .events = &events,
                                           .user = probe};
    socket_set_nodelay(fd);
    probe->session = h2_session_new(
        &settings, socket_conn_new(get_loop(probe), fd, (struct liveness_settings){}));
    if (probe->session == nullptr)
        return false;
    probe->call =
        h2_health_call_new(probe->session, get_authority(probe).text,
                           probe->params.settings->request_target, on_grpc_response, probe);
    return probe->call != nullptr;
}

static void on_connected(void *user, int fd, int cause)
{
    struct health_probe *probe = user;
    if (fd < 0) {
        set_result(probe,
                   dial_is_local_error(cause) ? HEALTH_PROBE_INCONCLUSIVE : HEALTH_PROBE_FAILED,
                   cause, "cannot connect");
        return;
    }
    socket_set_reset_on_close(fd, false); /* many servers log an error on a reset */
    if (probe->params.settings->kind == CONFIG_CHECK_TCP) {
        record_success(probe);
        close_gracefully(probe, fd);
    } else {
        bool sent = probe->params.settings->kind == CONFIG_CHECK_HTTP
                        ? send_http_request(probe, fd)
                        : send_grpc_request(probe, fd);
        if (!sent)
            record_out_of_memory(probe);
    }
}

static void start_connect(struct health_probe *probe)
{
    const struct health_probe_settings *settings = probe->params.settings;
    uint8_t buffer[PROXY_HEADER_MAX];
    struct writer header = writer_from_buffer(buffer, sizeof buffer);
    if (settings->proxy_protocol)
        proxy_header_write_local(&header);
    struct dial_params dial = {.address = probe->params.address,
                               .header = cursor_from_bytes(buffer, header.len),
                               .timeout_ms = settings->timeout_ms};
    dial_start(get_loop(probe)->base, &dial, on_connected, probe, &probe->dial);
}

struct health_probe *health_probe_start(const struct health_probe_params *params)
{
    struct health_probe *probe = malloc(sizeof *probe);
    if (probe == nullptr)
        return nullptr;
    *probe = (struct health_probe){.params = *params};
    loop_task_init(&probe->report_task, report_result);
    probe->timer = evtimer_new(get_loop(probe)->base, on_timeout, probe);
    struct timeval timeout = timeval_from_ms(params->settings->timeout_ms);
    if (probe->timer == nullptr || evtimer_add(probe->timer, &timeout) != 0) {
        health_probe_free(probe);
        return nullptr;
    }
    start_connect(probe);
    return probe;
}

void health_probe_free(struct health_probe *probe)
{
    if (probe == nullptr)
        return;
    dial_cancel(probe->dial);
    if (probe->session != nullptr)
        h2_session_close(probe->session);
    close_conn(probe);
    h2_health_call_free(probe->call);
    if (probe->timer != nullptr)
        event_free(probe->timer);
    loop_cancel_task(&probe->report_task);
    free(probe);
}
