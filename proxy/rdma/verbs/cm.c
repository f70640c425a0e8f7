#include "rdma/verbs/cm.h"

#include "base/random.h"
#include "event/syscall_timer.h"

#include <errno.h>
#include <event2/util.h>
#include <rdma/rdma_cma.h>
#include <stdlib.h>

constexpr int RESOLVE_TIMEOUT_MS = 2000;
constexpr int BACKLOG = 4;

/* Soft-iWARP connects synchronously in rdma_connect(), which takes minutes on a filtered port. */
constexpr int CONNECT_TIMEOUT_MS = 950;

struct rdma_cm {
    struct rdma_event_channel *channel;
    struct rdma_cm_id *listener, *id;
    uint32_t qp_number;
    uint8_t token[QP_PARAMS_TOKEN_SIZE];
    bool is_established;
};

void cm_free(struct rdma_cm *cm)
{
    if (cm == nullptr)
        return;
    if (cm->id != nullptr)
        rdma_destroy_id(cm->id);
    if (cm->listener != nullptr)
        rdma_destroy_id(cm->listener);
    if (cm->channel != nullptr)
        rdma_destroy_event_channel(cm->channel);
    free(cm);
}

static bool open_channel(struct rdma_cm *cm, struct rdma_cm_id **id, struct error *err)
{
    cm->channel = rdma_create_event_channel();
    if (cm->channel == nullptr) {
        error_set(err, errno, "/dev/infiniband/rdma_cm may not be opened");
        error_add_hint(err,
                       "iWARP needs it: modprobe rdma_ucm, and grant it like the uverbs device");
        return false;
    }
    (void)evutil_make_socket_nonblocking(cm->channel->fd);
    if (rdma_create_id(cm->channel, id, nullptr, RDMA_PS_TCP) != 0)
        return error_set(err, errno, "cannot use the connection manager");
    return true;
}

static struct rdma_cm *cm_new(bool is_listener, uint32_t qp_number, struct error *err)
{
    struct rdma_cm *cm = calloc(1, sizeof *cm);
    if (cm == nullptr) {
        error_set(err, ENOMEM, "cannot use the connection manager");
        return nullptr;
    }
    cm->qp_number = qp_number;
    if (open_channel(cm, is_listener ? &cm->listener : &cm->id, err))
        return cm;
    cm_free(cm);
    return nullptr;
}

bool cm_is_address_on_port(const struct rdma_port *port, struct error *err)
{
    struct address local_ip = rdma_address_get_ip(&port->address, 0);
    struct rdma_cm *cm = cm_new(false, 0, err);
    if (cm == nullptr)
        return false;
    bool is_on_port = rdma_bind_addr(cm->id, &local_ip.any) == 0 && cm->id->verbs != nullptr &&
                      cm->id->port_num == port->number &&
                      strcmp(cm->id->verbs->device->name, port->device_name) == 0;
    cm_free(cm);
    return is_on_port;
}

/* Failure is ignored: a device that cannot set the DSCP can still connect. */
static void set_traffic_class(struct rdma_cm_id *id, uint8_t dscp)
{
    uint8_t tos = (uint8_t)(dscp << 2);
    if (tos != 0)
        (void)rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &tos, sizeof tos);
}

struct rdma_cm *cm_listen(struct qp_params *local, uint8_t dscp, struct error *err)
{
    struct address local_ip = rdma_address_get_ip(&local->address, 0);
    struct rdma_cm *cm = cm_new(true, local->qp_number, err);
    if (cm == nullptr)
        return nullptr;
    set_traffic_class(cm->listener, dscp);
    if (rdma_bind_addr(cm->listener, &local_ip.any) != 0 ||
        rdma_listen(cm->listener, BACKLOG) != 0) {
        error_set(err, errno, "cannot listen for iWARP on %s", address_format(&local_ip).text);
        cm_free(cm);
        return nullptr;
    }
    random_fill_bytes(cm->token, sizeof cm->token);
    memcpy(local->token, cm->token, sizeof cm->token);
    local->listener_port = be16toh(rdma_get_src_port(cm->listener));
    return cm;
}

struct rdma_cm *cm_dial(const struct qp_params *local, const struct qp_params *remote, uint8_t dscp,
                        struct error *err)
{
    struct address local_ip = rdma_address_get_ip(&local->address, 0);
    struct address peer = rdma_address_get_ip(&remote->address, remote->listener_port);
    struct rdma_cm *cm = cm_new(false, local->qp_number, err);
    if (cm == nullptr)
        return nullptr;
    memcpy(cm->token, remote->token, sizeof cm->token);
    set_traffic_class(cm->id, dscp);
    if (rdma_resolve_addr(cm->id, &local_ip.any, &peer.any, RESOLVE_TIMEOUT_MS) == 0)
        return cm;
    error_set(err, errno, "cannot resolve the peer's address %s", address_format(&peer).text);
    cm_free(cm);
    return nullptr;
}

int cm_get_fd(const struct rdma_cm *cm)
{
    return cm->channel->fd;
}

static bool connect_to_peer(struct rdma_cm *cm, struct error *err)
{
    struct rdma_conn_param parameters = {
        .private_data = cm->token, .private_data_len = sizeof cm->token, .qp_num = cm->qp_number};
    struct syscall_timer *timer = syscall_timer_new();
    if (timer == nullptr)
        return error_set(err, errno, "cannot connect to the peer");
    syscall_timer_start_after(timer, CONNECT_TIMEOUT_MS);
    int cause = rdma_connect(cm->id, &parameters) == 0 ? 0 : errno;
    syscall_timer_free(timer);
    if (cause == 0)
        return true;
    error_set(err, cause == EINTR ? ETIMEDOUT : cause, "cannot connect to the peer");
    error_add_hint(err, "iWARP needs TCP to any port of the peer's RDMA address");
    return false;
}

/* A request without the token is rejected, and does not fail the attempt. */
static bool handle_connect_request(struct rdma_cm *cm, struct rdma_cm_id *request_id,
                                   bool has_token, struct error *err)
{
    if (!has_token || cm->id != nullptr) {
        rdma_reject(request_id, nullptr, 0);
        rdma_destroy_id(request_id);
        return true;
    }
    cm->id = request_id;
    if (rdma_accept(request_id, &(struct rdma_conn_param){.qp_num = cm->qp_number}) != 0)
        return error_set(err, errno, "cannot accept the peer");
    return true;
}

static bool handle_event(struct rdma_cm *cm, const struct rdma_cm_event *event, bool has_token,
                         struct error *err)
{
    switch (event->event) {
    case RDMA_CM_EVENT_ADDR_RESOLVED:
        if (rdma_resolve_route(cm->id, RESOLVE_TIMEOUT_MS) != 0)
            return error_set(err, errno, "cannot find a route to the peer");
        return true;
    case RDMA_CM_EVENT_ROUTE_RESOLVED:
        return connect_to_peer(cm, err);
    case RDMA_CM_EVENT_CONNECT_REQUEST:
        return handle_connect_request(cm, event->id, has_token, err);
    case RDMA_CM_EVENT_ESTABLISHED:
        cm->is_established = true;
        if (cm->listener != nullptr)
            rdma_destroy_id(cm->listener);
        cm->listener = nullptr;
        return true;
    case RDMA_CM_EVENT_DISCONNECTED:
        return error_set(err, 0, "the iWARP connection was closed");
    case RDMA_CM_EVENT_ADDR_CHANGE:
    case RDMA_CM_EVENT_TIMEWAIT_EXIT:
        return true;
    default:
        return error_set(err, event->status < 0 ? -event->status : 0, "cannot reach the peer (%s)",
                         rdma_event_str(event->event));
    }
}

/* Handling one event per call keeps a flood of requests from occupying a thread. The event is
 * acknowledged first, because rdma_destroy_id() waits for that. */
bool cm_process_event(struct rdma_cm *cm, struct error *err)
{
    struct rdma_cm_event *event = nullptr;
    if (rdma_get_cm_event(cm->channel, &event) != 0) {
        if (errno == EAGAIN || errno == EINTR)
            return true;
        return error_set(err, errno, "cannot read from the connection manager");
    }
    const struct rdma_conn_param *parameters = &event->param.conn;
    bool has_token = event->event == RDMA_CM_EVENT_CONNECT_REQUEST &&
                     parameters->private_data_len >= sizeof cm->token &&
                     memcmp(parameters->private_data, cm->token, sizeof cm->token) == 0;
    struct rdma_cm_event copy = *event;
    rdma_ack_cm_event(event);
    return handle_event(cm, &copy, has_token, err);
}

bool cm_is_established(const struct rdma_cm *cm)
{
    return cm->is_established;
}
