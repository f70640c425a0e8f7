#include "rdma/rc/rc_transport.h"

#include "base/random.h"
#include "crypto/aead.h"
#include "rdma/common/probe.h"
#include "rdma/rc/rc_sender.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

/* One probe for each way in which a device handles a message, since a provider may corrupt only one
 * of them: without a body, inline, in one packet, and in several packets. */
static const uint32_t probe_lengths[] = {0, 8, 400, RDMA_PROBE_MAX_BYTES};

/* A shorter message is the last of its sender's batch, so it does not start coalescing. */
constexpr size_t COALESCE_MIN_BYTES = KIB(4);

enum rc_transport_state {
    RC_SETTING_UP,
    RC_PROBING,
    RC_VALIDATED
};

struct rc_transport {
    struct transport transport;
    enum rc_transport_state state;
    struct rc_qp *rc_qp;
    struct qp_setup *qp_setup; /* part of `rc_qp` */
    struct rx_coalescer *coalescer;
    struct aead *tx_aead, *rx_aead; /* nullptr for plaintext */
    uint64_t acked_offset;          /* from the peer's last message */

    /* Valid from RC_PROBING on. */
    uint64_t probe_seed;
    size_t probe_count; /* probes received, or on the initiator their echoes */
    struct rc_credit credit;
    struct rc_write_target write_target;
    struct rc_sender sender;
};

struct rc_message {
    struct rc_header header;
    const uint8_t *body; /* in the receive slot or in the write buffer */
    size_t len;
};

static struct rc_transport *rc_from_transport(struct transport *transport)
{
    return container_of(transport, struct rc_transport, transport);
}

/* Failure */

static void fail_transport(struct rc_transport *rc, int code, const char *text)
{
    qp_setup_fail_transport(rc->qp_setup, TRANSPORT_LOST, code, text);
}

/* Before validation, the device is a more likely cause than the peer, so the link survives. */
PRINTF_LIKE(3, 4)
static void reject_message(struct rc_transport *rc, enum transport_failure failure,
                           const char *format, ...)
{
    char text[ERROR_TEXT_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);

    struct error err;
    error_set(&err, 0, "%s", text);
    if (rc->state != RC_VALIDATED) {
        rc->qp_setup->has_only_short_echoes = false;
        failure = failure == TRANSPORT_AUTH_FAILED ? failure : TRANSPORT_LOST;
        error_add_hint(&err,
                       "a device may be corrupting messages: update rdma-core and the firmware");
    }
    qp_setup_fail_transport(rc->qp_setup, failure, 0, err.text);
}

static void on_fault(void *user, const char *reason)
{
    struct rc_transport *rc = user;
    if (rc->transport.failed)
        return;
    rc->transport.setup.counters->qp_errors++;
    fail_transport(rc, 0, reason);
}

/* Sending */

static void check_sender(struct rc_transport *rc)
{
    const struct rc_sender *sender = &rc->sender;
    if (sender->fault != nullptr)
        fail_transport(rc, sender->fault_code, sender->fault);
}

static void notify_writable(void *user)
{
    struct rc_transport *rc = user;
    if (!rc->transport.failed && rc->state == RC_VALIDATED)
        rc->transport.setup.events->on_writable(rc->transport.setup.user, &rc->transport);
}

static size_t send_payload(struct transport *transport, uint64_t offset, const uint8_t *data,
                           size_t len)
{
    struct rc_transport *rc = rc_from_transport(transport);
    if (transport->failed)
        return 0;
    size_t sent_bytes = rc_sender_send_payload(&rc->sender, offset, data, len);
    check_sender(rc);
    return sent_bytes;
}

static void flush_transport(struct transport *transport)
{
    struct rc_transport *rc = rc_from_transport(transport);
    if (transport->failed || rc->state == RC_SETTING_UP)
        return;
    if (rc->state == RC_VALIDATED)
        rc_sender_send_pending(&rc->sender);
    rc_sender_post(&rc->sender);
    check_sender(rc);
}

static size_t fit_replay_capacity(struct transport *transport, size_t requested_bytes)
{
    struct rc_transport *rc = rc_from_transport(transport);
    if (transport->failed || rc->state != RC_VALIDATED)
        return REPLAY_MEMORY_MIN;
    rc_send_buffer_resize(&rc->sender.send_buffer, requested_bytes);
    return rc_send_buffer_get_size(&rc->sender.send_buffer);
}

static void on_tick(struct transport *transport)
{
    struct rc_transport *rc = rc_from_transport(transport);
    if (transport->failed || rc->state != RC_VALIDATED)
        return;
    rc_qp_set_load(rc->rc_qp, transport->load_bytes);
    rc_sender_on_tick(&rc->sender);
}

static void on_send_completion(void *user, uint32_t wr_number)
{
    struct rc_transport *rc = user;
    if (rc_sender_handle_completion(&rc->sender, wr_number))
        notify_writable(rc);
}

static bool needs_send_completion(void *user)
{
    const struct rc_transport *rc = user;
    return !rc->transport.failed && rc_sender_needs_completion(&rc->sender, rc->acked_offset);
}

/* Sends a status as a tail probe: any later packet reveals the gap to the peer's device. */
static void on_tail_loss_timeout(void *user)
{
    struct rc_transport *rc = user;
    if (rc->state != RC_VALIDATED)
        return;
    rc->transport.status_pending = true;
    notify_writable(rc);
}

/* Receiving */

static void deliver_to_owner(struct rc_transport *rc, const struct transport_message *message)
{
    struct transport *transport = &rc->transport;
    if (!transport->failed)
        transport->setup.events->on_message(transport->setup.user, transport, message);
}

static void deliver_coalesced(struct rc_transport *rc)
{
    if (rc->coalescer->coalesced.len == 0)
        return;
    struct transport_message coalesced = rc->coalescer->coalesced;
    rc->coalescer->coalesced.len = 0;
    deliver_to_owner(rc, &coalesced);
}

/* Returns false if `message` is not contiguous with the coalesced bytes, or does not fit. */
static bool coalesce_message(struct rx_coalescer *coalescer,
                             const struct transport_message *message)
{
    struct transport_message *coalesced = &coalescer->coalesced;
    if (coalesced->len == 0)
        *coalesced =
            (struct transport_message){.offset = message->offset, .data = coalescer->buffer};
    if (message->offset != coalesced->offset + coalesced->len ||
        message->len > sizeof coalescer->buffer - coalesced->len)
        return false;
    memcpy(coalescer->buffer + coalesced->len, message->data, message->len);
    coalesced->len += message->len;
    coalesced->status = message->status;
    return true;
}

/* `has_more` means that another message of the same batch follows. */
static void deliver_message(struct rc_transport *rc, const struct rc_message *message,
                            bool has_more)
{
    const struct rc_header *header = &message->header;
    bool has_payload = header->type == RC_DATA || header->type == RC_BULK;
    struct transport_message out = {.status = header->status,
                                    .offset = header->offset,
                                    .data = message->body,
                                    .len = has_payload ? message->len : 0};
    bool should_coalesce =
        (has_more && out.len >= COALESCE_MIN_BYTES) || rc->coalescer->coalesced.len > 0;
    rc->acked_offset = header->status.acked;
    if (header->type == RC_DATA && should_coalesce && coalesce_message(rc->coalescer, &out))
        return;
    deliver_coalesced(rc);
    deliver_to_owner(rc, &out);
}

static bool is_expected_probe(const struct rc_transport *rc, const struct rc_message *message)
{
    if (rc->state != RC_PROBING || message->len != probe_lengths[rc->probe_count])
        return false;
    return !rc->transport.setup.is_initiator ||
           (message->header.offset == rc->probe_seed &&
            rdma_probe_is_intact(rc->probe_seed, message->body, message->len));
}

static void send_probe(struct rc_transport *rc, uint64_t seed, const uint8_t *body, uint32_t len)
{
    rc_sender_send_message(&rc->sender,
                           (struct rc_header){.type = RC_PROBE, .len = len, .offset = seed}, body);
}

static void handle_probe(struct rc_transport *rc, const struct rc_message *message)
{
    struct transport *transport = &rc->transport;
    if (!is_expected_probe(rc, message)) {
        reject_message(rc, TRANSPORT_PROTOCOL_ERROR,
                       "a probe of %zu bytes is unexpected or corrupt", message->len);
        return;
    }
    if (++rc->probe_count == COUNT_OF(probe_lengths))
        rc->state = RC_VALIDATED;
    if (!transport->setup.is_initiator) {
        send_probe(rc, message->header.offset, message->body, message->header.len);
        return;
    }
    rc->qp_setup->has_only_short_echoes = rc->state == RC_PROBING && rc->probe_count > 1;
    if (rc->state == RC_VALIDATED) {
        qp_setup_record_success(rc->qp_setup);
        transport->setup.events->on_ready(transport->setup.user, transport);
    }
}

/* Returns false if the write buffer's state does not allow `header`. */
static bool handle_buffer_control(struct rc_transport *rc, const struct rc_header *header)
{
    switch (header->type) {
    case RC_BUFFER_REQUEST:
        return rc_write_target_handle_request(&rc->write_target, header->len);
    case RC_BUFFER_GRANT:
        return rc_remote_buffer_handle_grant(&rc->sender.remote_buffer, header);
    case RC_BUFFER_RELEASE:
        return rc_write_target_handle_release(&rc->write_target);
    default:
        return true;
    }
}

static bool is_corrupt_write_probe(const struct rc_message *message)
{
    return message->header.type == RC_BULK_PROBE &&
           (message->len != RDMA_PROBE_MAX_BYTES ||
            !rdma_probe_is_intact(message->header.offset, message->body, message->len));
}

static bool handle_credit(struct rc_transport *rc, const struct rc_header *header)
{
    bool returns_credit = header->slots_returned != rc->credit.payload.returned;
    if (!rc_credit_handle_header(&rc->credit, header))
        return false;
    if (returns_credit && rc_sender_handle_credit_return(&rc->sender))
        notify_writable(rc);
    return true;
}

static void handle_message(struct rc_transport *rc, const struct rc_message *message, bool has_more)
{
    const struct rc_header *header = &message->header;
    if (!handle_credit(rc, header)) {
        reject_message(rc, TRANSPORT_PROTOCOL_ERROR,
                       "the peer sent a message without a credit, or returned unused credits");
    } else if (header->type == RC_PROBE) {
        handle_probe(rc, message);
    } else if (rc->state != RC_VALIDATED || !handle_buffer_control(rc, header)) {
        reject_message(rc, TRANSPORT_PROTOCOL_ERROR, "an RC message of type %u is unexpected",
                       header->type);
    } else if (is_corrupt_write_probe(message)) {
        fail_transport(rc, 0,
                       "a one-sided write was corrupted; set bulk = off in [rdma], and update "
                       "rdma-core and the firmware");
    } else {
        qp_setup_record_success(rc->qp_setup); /* the initiator sends this only after our echoes */
        deliver_message(rc, message, has_more);
    }
}

/* Decodes the `len` bytes in `slot`, and decrypts the body in place. Returns false if the message
 * is malformed or fails authentication. */
static bool decode_message(struct rc_transport *rc, uint8_t *slot, size_t len,
                           struct rc_message *out)
{
    struct cursor in = cursor_from_bytes(slot, len);
    if (!rc_header_decode(&in, &out->header))
        return false;
    out->len = rc_header_has_body(&out->header) ? out->header.len : 0;
    size_t size = out->len + (rc->rx_aead != nullptr ? AEAD_TAG_SIZE : 0);
    bool is_write = rc_header_is_write_notification(&out->header);
    if (in.remaining != (is_write ? 0 : size))
        return false;
    uint8_t *body = is_write ? rc_write_target_read(&rc->write_target, out->header.position, size)
                             : slot + RC_HEADER_SIZE;
    out->body = body;
    if (body == nullptr)
        return false;
    return rc->rx_aead == nullptr ||
           aead_decrypt(rc->rx_aead, out->header.key_phase, (struct iovec){slot, RC_HEADER_SIZE},
                        body, out->len, body);
}

/* Returns the length of the message's body. */
static size_t handle_recv_completion(struct rc_transport *rc, const struct queue_pair *pair,
                                     const struct recv_completion *completion, bool has_more)
{
    struct rc_message message = {};
    if (decode_message(rc, queue_pair_get_recv_slot(pair, completion->slot),
                       min(completion->len, pair->slot_bytes), &message))
        handle_message(rc, &message, has_more);
    else if (rc->rx_aead != nullptr) /* then any host on the fabric may have sent it */
        reject_message(rc, TRANSPORT_AUTH_FAILED, "a message failed authentication");
    else
        reject_message(rc, TRANSPORT_PROTOCOL_ERROR, "an RC message of %u bytes is malformed",
                       completion->len);
    return message.len;
}

/* Credits are returned only for slots that have been posted again. */
static size_t on_recv_completions(void *user, const struct recv_completion *completions,
                                  size_t count, size_t *delivered_bytes)
{
    struct rc_transport *rc = user;
    struct transport *transport = &rc->transport;
    const struct queue_pair *pair = rc_qp_get_resources(rc->rc_qp)->pair;
    bool was_probing = rc->state == RC_PROBING;
    size_t handled = 0;
    if (rc->state == RC_SETTING_UP)
        fail_transport(rc, 0, "a message arrived before the queue pair was connected");
    for (; handled < count && *delivered_bytes < CQ_POLL_BUDGET_BYTES && !transport->failed;
         handled++)
        *delivered_bytes +=
            handle_recv_completion(rc, pair, &completions[handled], handled + 1 < count);
    deliver_coalesced(rc);
    if (transport->failed)
        return count;

    int code = queue_pair_post_receives(pair, completions, handled);
    if (code != 0) {
        fail_transport(rc, code, "cannot post a receive");
        return count;
    }
    rc_credit_record_repost(&rc->credit);
    if (was_probing) {
        rc_sender_post(&rc->sender);
        check_sender(rc);
    }
    return handled;
}

/* Setup and teardown */

static void on_connected(struct transport *transport)
{
    struct rc_transport *rc = rc_from_transport(transport);
    const struct qp_setup *setup = rc->qp_setup;
    random_fill_bytes(&rc->probe_seed, sizeof rc->probe_seed);
    rc_credit_init(&rc->credit, setup->local.slots, setup->remote.slots);
    rc->write_target = (struct rc_write_target){.rc_qp = rc->rc_qp,
                                                .is_enabled = setup->local.bulk,
                                                .is_encrypted = rc->rx_aead != nullptr,
                                                .on_grant_pending = notify_writable,
                                                .user = rc};
    struct rc_sender_params params = {.transport = transport,
                                      .rc_qp = rc->rc_qp,
                                      .credit = &rc->credit,
                                      .write_target = &rc->write_target,
                                      .aead = rc->tx_aead,
                                      .probe_seed = rc->probe_seed,
                                      .on_resized = notify_writable,
                                      .user = rc};
    if (!rc_sender_init(&rc->sender, &params)) {
        fail_transport(rc, ENOMEM, "cannot allocate the send state");
        return;
    }
    rc->state = RC_PROBING;
    if (!transport->setup.is_initiator)
        return;

    uint8_t body[RDMA_PROBE_MAX_BYTES];
    rdma_probe_fill_body(rc->probe_seed, body, sizeof body);
    for (size_t i = 0; i < COUNT_OF(probe_lengths); i++)
        send_probe(rc, rc->probe_seed, body, probe_lengths[i]);
    flush_transport(transport);
}

static bool handle_answer(struct transport *transport, struct cursor answer, struct error *err)
{
    return rc_qp_connect(rc_from_transport(transport)->rc_qp, answer, err);
}

static void fill_device_report(const struct transport *transport,
                               struct transport_device_report *out)
{
    qp_setup_fill_report(container_of(transport, struct rc_transport, transport)->qp_setup, out);
}

static void destroy_transport(struct transport *transport)
{
    struct rc_transport *rc = rc_from_transport(transport);
    if (rc->rc_qp != nullptr)
        rc_qp_close(rc->rc_qp);
    rc_write_target_deinit(&rc->write_target);
    rc_sender_deinit(&rc->sender);
    aead_free(rc->tx_aead);
    aead_free(rc->rx_aead);
    free(rc);
}

struct transport *rc_transport_new(struct device_manager *manager, struct rx_coalescer *coalescer,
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
    static const struct cq_member_events events = {
        .on_recv_completions = on_recv_completions,
        .on_send_completion = on_send_completion,
        .needs_send_completion = needs_send_completion,
        .on_tail_loss_timeout = on_tail_loss_timeout,
        .on_fault = on_fault,
    };
    struct rc_transport *rc = calloc(1, sizeof *rc);
    if (rc == nullptr) {
        error_set(err, ENOMEM, "cannot allocate an RC transport");
        return nullptr;
    }
    transport_init(&rc->transport, &ops, TRANSPORT_RDMA, setup);
    rc->coalescer = coalescer;
    struct qp_setup_args args = {.device_manager = manager,
                                 .transport = &rc->transport,
                                 .offer = offer,
                                 .on_connected = on_connected};
    if (!setup->encrypt || transport_create_aeads(setup, &rc->tx_aead, &rc->rx_aead, err))
        rc->rc_qp = rc_qp_open(&args, &events, rc, err);
    if (rc->rc_qp == nullptr) {
        destroy_transport(&rc->transport);
        return nullptr;
    }
    rc->qp_setup = rc_qp_get_setup(rc->rc_qp);
    return &rc->transport;
}
