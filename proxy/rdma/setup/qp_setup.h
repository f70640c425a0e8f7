/* rdma/setup/qp_setup.h: the connection setup that RC and UD transports share. It selects a port,
 * exchanges queue pair parameters with the peer, reports failures to the transport's owner, and
 * records the result in the port history. Call only from the worker.
 *
 *   initiator:  start ─▶ on_port ─▶ publish_params ─▶ handle_answer ─▶ on_connected
 *   responder:  start ─▶ on_port ─▶ on_connected ─▶ publish_params
 */
#pragma once
#include "rdma/common/qp_params.h"
#include "rdma/setup/device_manager.h"

constexpr char MTU_FAILURE_TEXT[] =
    "short messages arrive and long ones do not, so check the network's MTU";

struct qp_setup;

struct qp_setup_args {
    struct device_manager *device_manager;
    struct transport *transport;
    const struct qp_params *offer; /* nullptr on the initiator; copied */
    /* The transport may use the queue pair from now on. Not called once it has failed. */
    void (*on_connected)(struct transport *transport);
};

/* `setup->port` and `setup->local` are set. `port.device` is borrowed for the call. */
typedef void qp_setup_port_fn(struct qp_setup *setup);

/* It outlives its transport, so that blocking tasks can read `port`, `local` and `remote`. */
struct qp_setup {
    struct device_manager *device_manager;
    struct transport *transport; /* valid until qp_setup_deinit() */
    qp_setup_port_fn *on_port;
    void (*on_connected)(struct transport *transport);
    struct port_request request;
    bool is_initiator, has_port, is_awaiting_answer;
    bool has_result;            /* the port history is not updated again. Set it to skip that */
    bool has_only_short_echoes; /* the transport sets it while probes indicate too large an MTU */
    struct rdma_port port;
    struct qp_params local, remote;
    uint32_t inline_bytes; /* of the queue pair, for the device report */
};

/* If this returns true, either `on_port` runs later or the transport fails. */
[[nodiscard]] bool qp_setup_start(struct qp_setup *setup, const struct qp_setup_args *args,
                                  qp_setup_port_fn *on_port, struct error *err);

/* Call while the transport is being destroyed. Unless a result was recorded or the close is
 * graceful, this lowers the MTU for the next attempt or records a failure of the port. */
void qp_setup_deinit(struct qp_setup *setup);

/* Passes `setup->local` to the transport's owner, as the offer or the answer. */
void qp_setup_publish_params(struct qp_setup *setup);

/* Sets `setup->remote`. Fails if `answer` is unexpected, malformed or for another fabric. */
[[nodiscard]] bool qp_setup_handle_answer(struct qp_setup *setup, struct cursor answer,
                                          struct error *err);

void qp_setup_notify_connected(struct qp_setup *setup);

/* Records in the port history that the path works. Only the first call has an effect. */
void qp_setup_record_success(struct qp_setup *setup);

/* Fails the transport with `text`, prefixed by the port's name. `code` is an errno value or 0. */
void qp_setup_fail_transport(const struct qp_setup *setup, enum transport_failure failure, int code,
                             const char *text);

static inline void qp_setup_report_error(const struct qp_setup *setup, const struct error *err)
{
    qp_setup_fail_transport(setup, TRANSPORT_LOST, 0, err->text);
}

/* Both require `local` and `remote`. */
struct qp_negotiated_params qp_setup_negotiate_params(const struct qp_setup *setup);
void qp_setup_fill_report(const struct qp_setup *setup, struct transport_device_report *out);
