#include "rdma/ud/ud_transport.h"

#include "base/clock.h"
#include "base/random.h"
#include "crypto/aead.h"
#include "event/loop.h"
#include "rdma/common/probe.h"
#include "rdma/ud/ud_flow.h"
#include "rdma/ud/ud_rx.h"
#include "rdma/ud/ud_tx.h"

#include <errno.h>
#include <event2/event.h>
#include <stdlib.h>

constexpr int SHORT_PROBE_BYTES = 8;

/* The peer's link acks at least this often, so a larger gap means that its status was lost. */
constexpr size_t MAX_UNACKED_BYTES = KIB(16);

constexpr int IDLE_TIMEOUT_US = 200000;

/* A ping is retransmitted, or a few losses would cause a failover. The interval is long so as
 * not to add load to a peer that is slow to answer many links. */
constexpr int PING_RETRY_INTERVAL_US = 200000;

/* With fewer timeouts, a missing echo of the long probe may be ordinary packet loss. */
constexpr int MTU_FAILURE_TIMEOUTS = 3;

enum ud_transport_state {
    UD_SETTING_UP,
    UD_PROBING, /* initiator only: until a short probe and an MTU-sized one are echoed */
    UD_VALIDATED
};

struct ud_transport {
    struct transport transport;
    enum ud_transport_state state;
    struct ud_flow *flow;
    struct qp_setup *qp_setup;
    struct packet_aead tx_aead, rx_aead;
    size_t max_body_bytes;
    struct ud_rx rx;
    struct ud_tx tx;
    struct transport_status remote_status; /* from the newest packet */
    bool should_request_ack;               /* in the next packet */
    uint8_t last_ping;                     /* the last one flushed */
    uint64_t probe_seed;
    bool short_echoed, long_echoed;

    /* The timer is rescheduled only to an earlier time. If it fires too early, it is set again. */
    struct event *timer;
    uint64_t timer_deadline_us;     /* or 0 */
    uint64_t last_ack_eliciting_us; /* when the last packet that requires a response was sent */
    uint64_t ack_deadline_us;       /* of the delayed ack, or 0 */
};

static struct ud_transport *ud_from_transport(struct transport *transport)
{
    return container_of(transport, struct ud_transport, transport);
}

static void fail_transport(struct ud_transport *ud, const char *text)
{
    qp_setup_fail_transport(ud->qp_setup, TRANSPORT_LOST, 0, text);
}

static size_t get_tag_size(const struct ud_transport *ud)
{
    return ud->tx_aead.current != nullptr ? AEAD_TAG_SIZE : 0;
}

/* Sending */

/* The caller sets `packet.number`. The current status and ack are piggybacked. */
static void send_packet(struct ud_transport *ud, uint8_t *buffer, struct ud_packet packet,
                        const uint8_t *body, size_t len)
{
    struct transport *transport = &ud->transport;
    packet.flow_id = ud->qp_setup->remote.flow_id;
    packet.requests_ack |= ud->should_request_ack;
    packet.key_generation = ud->tx_aead.generation;
    packet.status = transport->status;
    packet.ack = ud->rx.ack;
    ud_packet_encode(&packet, buffer);
    transport->status_pending = ud->should_request_ack = false;
    ud->ack_deadline_us = 0;
    ud_rx_record_ack_sent(&ud->rx);

    struct iovec header = {buffer, UD_PACKET_HEADER_SIZE};
    uint8_t *out = buffer + UD_PACKET_HEADER_SIZE;
    if (ud->tx_aead.current == nullptr) {
        memcpy(out, body, len);
    } else if (!packet_aead_encrypt(&ud->tx_aead, packet.number, header, body, len, out)) {
        fail_transport(ud, "cannot encrypt a message");
        return;
    }
    ud_flow_send_packet(ud->flow, UD_PACKET_HEADER_SIZE + len + get_tag_size(ud));
}

/* Sends a packet that is never retransmitted. Drops it if the send queue is full. */
static void send_unreliable_packet(struct ud_transport *ud, struct ud_packet packet,
                                   const uint8_t *body, size_t len)
{
    uint8_t *buffer = ud_flow_reserve_packet(ud->flow);
    if (buffer == nullptr || ud->transport.failed)
        return;
    packet.number = ud_tx_record_packet(&ud->tx, nullptr, 0);
    send_packet(ud, buffer, packet, body, len);
}

static void send_pending_segments(struct ud_transport *ud, uint64_t now_us)
{
    struct ud_tx *tx = &ud->tx;
    for (const struct ud_segment *segment; (segment = ud_tx_peek_segment(tx)) != nullptr;) {
        uint8_t *buffer = ud_flow_reserve_packet(ud->flow);
        if (buffer == nullptr || ud->transport.failed)
            return;
        struct ud_packet packet = {.type = UD_PACKET_DATA,
                                   .number = ud_tx_record_packet(tx, segment, now_us),
                                   .segment = segment->number,
                                   .offset = segment->offset};
        packet.requests_ack = segment->transmit_count > 1 || !ud_tx_is_writable(tx) ||
                              tx->in_flight_count == tx->congestion.cwnd / 2;
        ud->last_ack_eliciting_us = now_us;
        send_packet(ud, buffer, packet, segment->data, segment->len);
    }
}

static void send_probes(struct ud_transport *ud, uint64_t now_us)
{
    const size_t lengths[] = {SHORT_PROBE_BYTES, ud->max_body_bytes};
    uint8_t body[RDMA_PROBE_MAX_BYTES];
    rdma_probe_fill_body(ud->probe_seed, body, ud->max_body_bytes);
    for (size_t i = 0; i < COUNT_OF(lengths); i++)
        send_unreliable_packet(
            ud, (struct ud_packet){.type = UD_PACKET_PROBE, .offset = ud->probe_seed}, body,
            lengths[i]);
    ud->last_ack_eliciting_us = now_us;
}

static bool is_awaiting_response(const struct ud_transport *ud)
{
    const struct ud_tx *tx = &ud->tx;
    return ud->state == UD_PROBING || tx->in_flight_count > 0 ||
           tx->acked_offset - min(ud->remote_status.acked, tx->acked_offset) >= MAX_UNACKED_BYTES;
}

static uint64_t get_response_deadline_us(const struct ud_transport *ud)
{
    if (is_awaiting_response(ud))
        return ud->last_ack_eliciting_us + congestion_get_rto_us(&ud->tx.congestion);
    return ud->last_ping != ud->remote_status.pong
               ? ud->last_ack_eliciting_us + PING_RETRY_INTERVAL_US
               : UINT64_MAX;
}

static void set_timer(struct ud_transport *ud, uint64_t now_us)
{
    uint64_t deadline_us = get_response_deadline_us(ud);
    if (ud->ack_deadline_us > now_us) /* an overdue ack waits for on_writable() instead */
        deadline_us = min(deadline_us, ud->ack_deadline_us);
    if (deadline_us == UINT64_MAX && ud->timer_deadline_us != 0 && ud->tx.segments == nullptr) {
        evtimer_del(ud->timer); /* a keepalive must not cost an idle link a second wakeup */
        ud->timer_deadline_us = 0;
    }
    if (deadline_us == UINT64_MAX ||
        (ud->timer_deadline_us != 0 && ud->timer_deadline_us <= deadline_us))
        return;
    struct timeval timeout = timeval_from_us(max(deadline_us, now_us) - now_us);
    ud->timer_deadline_us = deadline_us;
    if (evtimer_add(ud->timer, &timeout) != 0)
        fail_transport(ud, "cannot set a timer");
}

static bool should_send_status(struct ud_transport *ud, uint64_t now_us)
{
    if (ud->rx.ack_state == UD_ACK_DELAYED && ud->ack_deadline_us == 0)
        ud->ack_deadline_us = now_us + CONGESTION_MAX_ACK_DELAY_US;
    return ud->transport.status_pending || ud->should_request_ack ||
           ud->rx.ack_state == UD_ACK_IMMEDIATE || ud_tx_needs_tail_probe(&ud->tx) ||
           (ud->ack_deadline_us != 0 && ud->ack_deadline_us <= now_us);
}

static void finish_batch(struct ud_transport *ud, uint64_t now_us)
{
    struct transport *transport = &ud->transport;
    if (ud->last_ping != transport->status.ping) {
        ud->last_ping = transport->status.ping;
        ud->last_ack_eliciting_us = now_us;
    }
    send_pending_segments(ud, now_us);
    if (ud->state == UD_VALIDATED && should_send_status(ud, now_us))
        send_unreliable_packet(ud, (struct ud_packet){.type = UD_PACKET_STATUS},
                               (const uint8_t *)"", 0);
    ud_flow_post_sends(ud->flow);
    if (!transport->failed)
        set_timer(ud, now_us);
}

static size_t send_payload(struct transport *transport, uint64_t offset, const uint8_t *data,
                           size_t len)
{
    struct ud_transport *ud = ud_from_transport(transport);
    struct ud_tx *tx = &ud->tx;
    uint64_t now_us = clock_now_us();
    size_t sent_bytes = 0;
    send_pending_segments(ud, now_us);
    while (sent_bytes < len && ud_tx_is_writable(tx) && !transport->failed) {
        size_t segment_len = min(len - sent_bytes, ud->max_body_bytes);
        if (!ud_tx_add_segment(tx, offset + sent_bytes, data + sent_bytes, segment_len)) {
            fail_transport(ud, "out of memory");
            break;
        }
        transport->min_referenced_offset =
            min(transport->min_referenced_offset, offset + sent_bytes);
        sent_bytes += segment_len;
        send_pending_segments(ud, now_us);
    }
    transport->setup.counters->credit_stalls += sent_bytes > 0 && sent_bytes < len;
    return sent_bytes;
}

static void flush_transport(struct transport *transport)
{
    struct ud_transport *ud = ud_from_transport(transport);
    if (ud->state == UD_SETTING_UP)
        return;
    if (transport->failed) /* the flow is not freed until its queued sends have completed */
        ud_flow_post_sends(ud->flow);
    else
        finish_batch(ud, clock_now_us());
}

static void on_timer(evutil_socket_t, short, void *user)
{
    struct ud_transport *ud = user;
    uint64_t now_us = clock_now_us();
    ud->timer_deadline_us = 0;
    if (ud->transport.failed)
        return;
    if (get_response_deadline_us(ud) <= now_us) {
        ud->transport.setup.counters->retransmits += !ud_tx_is_empty(&ud->tx);
        if (is_awaiting_response(ud))
            ud_tx_on_timeout(&ud->tx);
        ud->last_ack_eliciting_us = now_us;
        if (ud->state == UD_PROBING)
            send_probes(ud, now_us);
        else
            ud->should_request_ack = true;
    }
    finish_batch(ud, now_us);
}

static void on_writable(struct transport *transport)
{
    if (transport->failed || ud_from_transport(transport)->state != UD_VALIDATED)
        return;
    flush_transport(transport); /* a responder's link does not flush before its first message */
    if (!transport->failed)
        transport->setup.events->on_writable(transport->setup.user, transport);
}

static size_t fit_replay_capacity(struct transport *, size_t)
{
    return REPLAY_MEMORY_MIN;
}

static void on_tick(struct transport *transport)
{
    struct ud_transport *ud = ud_from_transport(transport);
    if (ud->tx.segments != nullptr && clock_now_us() - ud->last_ack_eliciting_us >= IDLE_TIMEOUT_US)
        ud_tx_trim(&ud->tx);
}

/* Receiving */

/* On success, `in` covers the plaintext body. */
static bool decode_and_authenticate(struct ud_transport *ud, uint8_t *bytes, struct cursor *in,
                                    struct ud_packet *packet)
{
    if (!ud_packet_decode(in, packet) || in->remaining < get_tag_size(ud))
        return false;
    in->remaining -= get_tag_size(ud);
    bool has_body = packet->type != UD_PACKET_STATUS;
    if (has_body != (in->remaining > 0) || in->remaining > ud->max_body_bytes ||
        !ud_rx_is_new_packet(&ud->rx, packet->number))
        return false;
    if (packet->number > ud->rx.ack.largest_packet && !ud_tx_is_valid_ack(&ud->tx, &packet->ack))
        return false;
    if (ud->rx_aead.current == nullptr)
        return true;
    return packet_aead_decrypt(&ud->rx_aead, packet->key_generation, packet->number,
                               (struct iovec){bytes, UD_PACKET_HEADER_SIZE},
                               bytes + UD_PACKET_HEADER_SIZE, in->remaining);
}

static void handle_echo(struct ud_transport *ud, const struct cursor *body)
{
    struct transport *transport = &ud->transport;
    if (ud->state != UD_PROBING ||
        !rdma_probe_is_intact(ud->probe_seed, body->next, body->remaining))
        return;
    ud->short_echoed |= body->remaining == SHORT_PROBE_BYTES;
    ud->long_echoed |= body->remaining == ud->max_body_bytes;
    if (!ud->short_echoed || !ud->long_echoed)
        return;
    ud->state = UD_VALIDATED;
    congestion_init(&ud->tx.congestion);
    qp_setup_record_success(ud->qp_setup);
    transport->setup.events->on_ready(transport->setup.user, transport);
}

static void handle_probe(struct ud_transport *ud, const struct ud_packet *packet,
                         const struct cursor *body)
{
    if (ud->transport.setup.is_initiator) {
        handle_echo(ud, body);
        return;
    }
    send_unreliable_packet(ud,
                           (struct ud_packet){.type = UD_PACKET_PROBE, .offset = packet->offset},
                           body->next, body->remaining);
    ud_flow_post_sends(ud->flow);
}

static void handle_newest_packet(struct ud_transport *ud, const struct ud_packet *packet)
{
    struct transport *transport = &ud->transport;
    struct ud_tx *tx = &ud->tx;
    ud->remote_status = packet->status;
    if (packet->number > ud->rx.ack.largest_packet + 1)
        ud_tx_enable_tail_probes(tx); /* a loss in one direction predicts losses in the other */
    if (ud_tx_is_empty(tx))
        return;
    uint64_t now_us = clock_now_us();
    unsigned pending_count = tx->pending_count;
    if (!ud_tx_handle_ack(tx, &packet->ack, now_us))
        return;
    transport->setup.counters->retransmits +=
        tx->pending_count > pending_count ? tx->pending_count - pending_count : 0;
    transport->min_referenced_offset = ud_tx_get_min_referenced_offset(tx);
    if (ud_tx_has_mtu_black_hole(tx, now_us))
        fail_transport(ud, MTU_FAILURE_TEXT);
}

static void deliver_to_owner(struct ud_transport *ud, uint64_t offset, const uint8_t *data,
                             size_t len)
{
    struct transport *transport = &ud->transport;
    struct transport_message message = {
        .status = ud->remote_status, .offset = offset, .data = data, .len = len};
    if (!transport->failed)
        transport->setup.events->on_message(transport->setup.user, transport, &message);
}

/* Every packet is delivered, with no payload if it is out of order, so that the link flushes and
 * any pending ack is sent. */
static void on_packet(struct transport *transport, uint8_t *bytes, size_t len)
{
    struct ud_transport *ud = ud_from_transport(transport);
    struct cursor body = cursor_from_bytes(bytes, len);
    struct ud_packet packet;
    if (transport->failed || ud->state == UD_SETTING_UP)
        return;
    if (!decode_and_authenticate(ud, bytes, &body, &packet)) {
        transport->setup.counters->dropped_packets++;
        return;
    }
    if (ud->state == UD_PROBING && packet.type != UD_PACKET_PROBE)
        return;
    if (packet.number > ud->rx.ack.largest_packet)
        handle_newest_packet(ud, &packet);
    bool is_in_order = ud_rx_handle_packet(&ud->rx, &packet, body.next, body.remaining);
    if (packet.type == UD_PACKET_PROBE) {
        handle_probe(ud, &packet, &body);
        return;
    }
    qp_setup_record_success(ud->qp_setup); /* the initiator sends this only after our echoes */
    deliver_to_owner(ud, packet.offset, body.next, is_in_order ? body.remaining : 0);
    for (struct out_of_order_segment *segment;
         is_in_order && (segment = ud_rx_pop_segment(&ud->rx)) != nullptr;) {
        deliver_to_owner(ud, segment->offset, segment->data, segment->len);
        free(segment);
    }
}

/* Setup and teardown */

static void on_connected(struct transport *transport)
{
    struct ud_transport *ud = ud_from_transport(transport);
    ud->max_body_bytes = qp_setup_negotiate_params(ud->qp_setup).mtu_bytes - UD_PACKET_HEADER_SIZE -
                         get_tag_size(ud);
    if (!transport->setup.is_initiator) {
        ud->state = UD_VALIDATED;
        return;
    }
    uint64_t now_us = clock_now_us();
    ud->state = UD_PROBING;
    random_fill_bytes(&ud->probe_seed, sizeof ud->probe_seed);
    send_probes(ud, now_us);
    finish_batch(ud, now_us);
}

static bool handle_answer(struct transport *transport, struct cursor answer, struct error *err)
{
    return ud_flow_connect(ud_from_transport(transport)->flow, answer, err);
}

static void fill_device_report(const struct transport *transport,
                               struct transport_device_report *out)
{
    qp_setup_fill_report(container_of(transport, struct ud_transport, transport)->qp_setup, out);
}

static void destroy_transport(struct transport *transport)
{
    struct ud_transport *ud = ud_from_transport(transport);
    if (ud->state == UD_PROBING && ud->short_echoed &&
        ud->tx.congestion.consecutive_timeouts >= MTU_FAILURE_TIMEOUTS)
        ud->qp_setup->has_only_short_echoes = true;
    if (ud->flow != nullptr)
        ud_flow_close(ud->flow);
    if (ud->timer != nullptr)
        event_free(ud->timer);
    ud_rx_deinit(&ud->rx);
    ud_tx_deinit(&ud->tx);
    packet_aead_deinit(&ud->tx_aead);
    packet_aead_deinit(&ud->rx_aead);
    free(ud);
}

static bool init_aeads_and_timer(struct ud_transport *ud, const struct transport_setup *setup,
                                 struct error *err)
{
    struct aead *tx_aead = nullptr;
    struct aead *rx_aead = nullptr;
    bool has_keys = !setup->encrypt || transport_create_aeads(setup, &tx_aead, &rx_aead, err);
    packet_aead_init(&ud->tx_aead, tx_aead);
    packet_aead_init(&ud->rx_aead, rx_aead);
    ud->timer = evtimer_new(setup->loop->base, on_timer, ud);
    if (ud->timer == nullptr)
        return error_set(err, ENOMEM, "cannot create a timer");
    return has_keys;
}

struct transport *ud_transport_new(struct ud_worker_state *worker_state,
                                   const struct transport_setup *setup,
                                   const struct qp_params *offer, struct error *err)
{
    static const struct transport_ops ops = {
        .connect = handle_answer,
        .send = send_payload,
        .flush = flush_transport,
        .fit_replay_capacity = fit_replay_capacity,
        .tick = on_tick,
        .fill_device_report = fill_device_report,
        .destroy = destroy_transport,
    };
    static const struct ud_flow_events events = {.on_packet = on_packet,
                                                 .on_writable = on_writable};
    struct ud_transport *ud = calloc(1, sizeof *ud);
    if (ud == nullptr) {
        error_set(err, ENOMEM, "cannot allocate a UD transport");
        return nullptr;
    }
    transport_init(&ud->transport, &ops, TRANSPORT_DATAGRAM, setup);
    ud_rx_init(&ud->rx, &worker_state->reorder_budget);
    ud_tx_init(&ud->tx);
    struct qp_setup_args args = {.device_manager = worker_state->device_manager,
                                 .transport = &ud->transport,
                                 .offer = offer,
                                 .on_connected = on_connected};
    if (init_aeads_and_timer(ud, setup, err))
        ud->flow = ud_flow_open(worker_state->qp_set, &args, &events, err);
    if (ud->flow == nullptr) {
        destroy_transport(&ud->transport);
        return nullptr;
    }
    ud->qp_setup = ud_flow_get_setup(ud->flow);
    return &ud->transport;
}
