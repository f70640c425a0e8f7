#include "rdma/setup/qp_setup.h"

#include "base/clock.h"
#include "base/hash.h"
#include "base/string_util.h"

#include <arpa/inet.h>

static void on_request_done(struct port_request *request, const struct rdma_port *port,
                            const struct error *err)
{
    struct qp_setup *setup = container_of(request, struct qp_setup, request);
    if (port == nullptr) {
        qp_setup_report_error(setup, err);
        return;
    }
    setup->has_port = true;
    setup->port = *port;
    setup->local = qp_params_from_settings(&setup->device_manager->settings, port);
    setup->on_port(setup);
}

bool qp_setup_start(struct qp_setup *setup, const struct qp_setup_args *args,
                    qp_setup_port_fn *on_port, struct error *err)
{
    const struct qp_params *offer = args->offer;
    *setup = (struct qp_setup){
        .device_manager = args->device_manager,
        .transport = args->transport,
        .on_port = on_port,
        .on_connected = args->on_connected,
        .request = {.peer_key = args->transport->setup.peer_key, .on_done = on_request_done},
        .is_initiator = offer == nullptr,
    };
    if (offer != nullptr) {
        setup->remote = *offer;
        setup->request.offer = &setup->remote.address;
        setup->request.peer_key =
            hash_bytes(HASH_SEED, offer->address.gid, sizeof offer->address.gid);
    }
    return device_manager_request_port(setup->device_manager, &setup->request, err);
}

static void record_result(struct qp_setup *setup, enum port_result result)
{
    if (setup->has_port && !setup->has_result)
        port_history_record_result(&setup->device_manager->history, &setup->port,
                                   setup->request.peer_key, result, clock_now_ms());
    setup->has_result = true;
}

void qp_setup_record_success(struct qp_setup *setup)
{
    record_result(setup, PORT_RESULT_SUCCESS);
}

/* iWARP runs over TCP, which ignores the queue pair's MTU. */
static void halve_mtu(struct qp_setup *setup)
{
    unsigned mtu_bytes = qp_setup_negotiate_params(setup).mtu_bytes / 2;
    if (mtu_bytes < QP_PARAMS_MTU_MIN || setup->port.address.fabric == RDMA_IWARP)
        return;
    port_history_limit_mtu(&setup->device_manager->history, &setup->port, setup->request.peer_key,
                           mtu_bytes, clock_now_ms());
    setup->has_result = true;
}

void qp_setup_deinit(struct qp_setup *setup)
{
    list_remove(&setup->request.node);
    setup->has_result |= setup->transport->is_graceful_close;
    if (!setup->has_result && setup->has_only_short_echoes)
        halve_mtu(setup);
    record_result(setup, PORT_RESULT_FAILURE);
    setup->transport = nullptr;
}

void qp_setup_publish_params(struct qp_setup *setup)
{
    struct transport *transport = setup->transport;
    uint8_t buffer[TRANSPORT_OFFER_MAX];
    struct writer out = writer_from_buffer(buffer, sizeof buffer);
    setup->is_awaiting_answer = setup->is_initiator;
    if (transport->failed)
        return;
    qp_params_encode(&setup->local, &out);
    transport->setup.events->on_local_params(transport->setup.user, transport,
                                             cursor_from_bytes(buffer, out.len));
}

bool qp_setup_handle_answer(struct qp_setup *setup, struct cursor answer, struct error *err)
{
    struct qp_params remote;
    if (!setup->is_awaiting_answer)
        return error_set(err, 0, "the peer sent an RDMA answer while no offer was pending");
    if (!qp_params_decode(answer, &remote, err))
        return false;
    if (remote.address.fabric != setup->local.address.fabric)
        return error_set(err, 0, "the peer's answer is for %s, expected %s",
                         rdma_fabric_get_display_name(remote.address.fabric),
                         rdma_fabric_get_display_name(setup->local.address.fabric));
    setup->remote = remote;
    setup->is_awaiting_answer = false;
    return true;
}

void qp_setup_notify_connected(struct qp_setup *setup)
{
    if (!setup->transport->failed)
        setup->on_connected(setup->transport);
}

void qp_setup_fail_transport(const struct qp_setup *setup, enum transport_failure failure, int code,
                             const char *text)
{
    const struct rdma_port *port = &setup->port;
    struct error err;
    error_set(&err, code, "%s", text);
    if (setup->has_only_short_echoes)
        error_add_hint(&err, "%s", MTU_FAILURE_TEXT);
    if (setup->has_port && failure != TRANSPORT_NO_RESOURCES)
        error_set(&err, 0, "%s port %u: %s", port->device_name, port->number, err.text);
    transport_fail(setup->transport, failure, &err);
}

struct qp_negotiated_params qp_setup_negotiate_params(const struct qp_setup *setup)
{
    return setup->is_initiator ? qp_params_negotiate(&setup->local, &setup->remote)
                               : qp_params_negotiate(&setup->remote, &setup->local);
}

void qp_setup_fill_report(const struct qp_setup *setup, struct transport_device_report *out)
{
    const struct rdma_port *port = &setup->port;
    struct qp_negotiated_params negotiated = qp_setup_negotiate_params(setup);
    struct address ip = rdma_address_get_ip(&port->address, 0);
    const uint8_t *bytes = nullptr;
    *out = (struct transport_device_report){
        .fabric = rdma_fabric_get_name(port->address.fabric),
        .port = port->number,
        .gid_index = port->gid_index,
        .pkey = setup->local.pkey,
        .speed_mbit = port->speed_mbit,
        .mtu_bytes = negotiated.mtu_bytes,
        .dscp = negotiated.dscp,
        .service_level = negotiated.service_level,
        .inline_bytes = setup->inline_bytes,
        .model = port->device->info,
    };
    string_copy(out->device, sizeof out->device, port->device_name);
    (void)address_get_ip(&ip, &bytes);
    inet_ntop(ip.any.sa_family, bytes, out->gid, sizeof out->gid);
}
