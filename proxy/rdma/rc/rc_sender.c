#include "rdma/rc/rc_sender.h"

#include "crypto/aead.h"
#include "rdma/common/probe.h"

/* Send queue entries that only header-only messages may use. */
constexpr int RESERVED_SENDS = 4;

/* Several writes per window let the receiver process one while the next is in flight. But each
 * costs it a write to the local connection, or two across a frame boundary, so a write may be as
 * long as a frame. */
constexpr size_t WRITE_BYTES = KIB(64);
constexpr int WRITES_PER_WINDOW = 3;

/* Posting after this many copied or encrypted bytes overlaps the transfer with further copying. */
constexpr size_t POST_THRESHOLD_BYTES = KIB(48);

/* One message uses at most this fraction of the staging buffer. */
constexpr int STAGING_DIVISOR = 4;

bool rc_sender_init(struct rc_sender *sender, const struct rc_sender_params *params)
{
    const struct rc_qp_resources *resources = rc_qp_get_resources(params->rc_qp);
    const struct qp_setup *setup = rc_qp_get_setup(params->rc_qp);
    bool has_bulk = setup->local.bulk && setup->remote.bulk;
    *sender = (struct rc_sender){.params = *params,
                                 .send_queue = resources->pair->send_queue,
                                 .headers = resources->headers,
                                 .remote_slot_bytes = setup->remote.slot_bytes};
    struct rc_send_buffer_params buffer_params = {.rc_qp = params->rc_qp,
                                                  .replay = params->transport->setup.replay,
                                                  .is_zero_copy =
                                                      has_bulk && params->aead == nullptr,
                                                  .on_resized = params->on_resized,
                                                  .user = params->user};
    rc_send_buffer_init(&sender->send_buffer, &buffer_params);
    return rc_remote_buffer_init(&sender->remote_buffer, has_bulk, setup->remote.slots);
}

void rc_sender_deinit(struct rc_sender *sender)
{
    rc_remote_buffer_deinit(&sender->remote_buffer);
}

static size_t get_tag_size(const struct rc_sender *sender)
{
    return sender->params.aead != nullptr ? AEAD_TAG_SIZE : 0;
}

void rc_sender_post(struct rc_sender *sender)
{
    uint64_t *posted_count = &sender->params.transport->setup.counters->work_requests;
    if (sender->fault != nullptr)
        return;
    /* A failure may leave the chain partly sent. The link then replays from the peer's last ack. */
    sender->fault_code = send_queue_post(sender->send_queue, sender->is_urgent, posted_count);
    if (sender->fault_code != 0)
        sender->fault = "cannot post a send";
    sender->unposted_bytes = 0;
    sender->is_urgent = false;
}

static void add_work_request(struct rc_sender *sender, const struct mr_slice *bytes,
                             const struct send_target *target, uint64_t replay_offset)
{
    struct transport *transport = sender->params.transport;
    struct send_references references = {replay_offset, sender->send_buffer.allocator.head};
    transport->min_referenced_offset = min(transport->min_referenced_offset, replay_offset);
    send_queue_add(sender->send_queue, bytes, target, references);
}

/* Returns the header memory of the next work request, or of the one `skipped` entries later. */
static struct mr_slice get_header_slot(const struct rc_sender *sender, unsigned skipped, size_t len)
{
    const struct mr_slice *headers = &sender->headers;
    uint64_t offset = (send_queue_count_added(sender->send_queue) + skipped) * RC_QP_HEADER_STRIDE;
    return mr_slice_get_range(headers, (size_t)(offset & (headers->size - 1)), len);
}

/* Consumes a credit, and piggybacks the current status and credit returns. */
static void write_header(struct rc_sender *sender, struct rc_header *header, uint8_t *out)
{
    const struct rc_sender_params *params = &sender->params;
    sender->is_urgent |= rc_header_has_body(header) || rc_credit_has_payload_return(params->credit);
    rc_credit_consume(params->credit, header);
    if (rc_header_has_body(header))
        rc_remote_buffer_record_slot(&sender->remote_buffer, params->credit->payload.used);
    rc_write_target_record_credit_return(params->write_target);
    header->key_phase = params->aead != nullptr && aead_get_key_phase(params->aead);
    header->status = params->transport->status;
    params->transport->status_pending = false;
    rc_header_encode(header, out);
}

static void encrypt_or_copy(struct rc_sender *sender, uint8_t *header, const uint8_t *data,
                            size_t len, uint8_t *out)
{
    sender->unposted_bytes += len;
    if (sender->params.aead == nullptr) {
        if (len > 0)
            memcpy(out, data, len);
    } else if (!aead_encrypt(sender->params.aead, (struct iovec){header, RC_HEADER_SIZE}, data, len,
                             out)) {
        sender->fault = "cannot encrypt a message";
    }
}

static enum rc_block_reason send_in_slot(struct rc_sender *sender, struct rc_header *header,
                                         const uint8_t *body)
{
    struct rc_send_buffer *send_buffer = &sender->send_buffer;
    size_t size = RC_HEADER_SIZE + header->len + get_tag_size(sender);
    struct fifo_allocation allocation;
    if (!fifo_allocator_find(&send_buffer->allocator, size, &allocation))
        return RC_BLOCKED_ON_DEVICE;
    struct mr_slice message = rc_send_buffer_commit_staging(send_buffer, &allocation, size);
    write_header(sender, header, message.memory);
    encrypt_or_copy(sender, message.memory, body, header->len, message.memory + RC_HEADER_SIZE);
    add_work_request(sender, &message, nullptr, UINT64_MAX);
    return RC_NOT_BLOCKED;
}

static enum rc_block_reason send_by_write(struct rc_sender *sender, struct rc_header *header,
                                          const uint8_t *body)
{
    struct rc_send_buffer *send_buffer = &sender->send_buffer;
    struct rc_remote_buffer *remote_buffer = &sender->remote_buffer;
    size_t size = header->len + get_tag_size(sender);
    struct fifo_allocation remote_allocation;
    struct fifo_allocation staging_allocation = {};
    struct mr_slice bytes = {};
    bool is_zero_copy = rc_send_buffer_find_zero_copy(send_buffer, body, size, &bytes);
    if (!fifo_allocator_find(&remote_buffer->allocator, size, &remote_allocation))
        return RC_BLOCKED_ON_PEER;
    if (!is_zero_copy && !fifo_allocator_find(&send_buffer->allocator, size, &staging_allocation))
        return RC_BLOCKED_ON_DEVICE;

    struct mr_slice notification = get_header_slot(sender, 1, RC_HEADER_SIZE);
    rc_remote_buffer_commit(remote_buffer, &remote_allocation);
    header->position = (uint32_t)remote_allocation.position;
    write_header(sender, header, notification.memory);
    if (!is_zero_copy) {
        bytes = rc_send_buffer_commit_staging(send_buffer, &staging_allocation, size);
        encrypt_or_copy(sender, notification.memory, body, header->len, bytes.memory);
    }
    add_work_request(
        sender, &bytes,
        &(struct send_target){.address = remote_buffer->address + remote_allocation.position,
                              .key = remote_buffer->rkey},
        is_zero_copy ? header->offset : UINT64_MAX);
    add_work_request(sender, &notification, nullptr, UINT64_MAX);
    if (header->type == RC_BULK)
        sender->params.transport->setup.counters->bulk_bytes += header->len;
    return RC_NOT_BLOCKED;
}

static enum rc_block_reason try_to_send(struct rc_sender *sender, struct rc_header *header,
                                        const uint8_t *body)
{
    bool is_write = rc_header_is_write_notification(header);
    if (!rc_credit_can_send_body(sender->params.credit))
        return RC_BLOCKED_ON_PEER;
    if (send_queue_count_free(sender->send_queue) <= RESERVED_SENDS + (unsigned)is_write)
        return RC_BLOCKED_ON_DEVICE;
    return is_write ? send_by_write(sender, header, body) : send_in_slot(sender, header, body);
}

bool rc_sender_send_message(struct rc_sender *sender, struct rc_header header, const uint8_t *body)
{
    if (sender->fault != nullptr)
        return false;
    enum rc_block_reason block_reason = try_to_send(sender, &header, body);
    if (block_reason != RC_NOT_BLOCKED && sender->block_reason == RC_NOT_BLOCKED)
        sender->params.transport->setup.counters->credit_stalls++;
    sender->block_reason = block_reason;
    if (sender->unposted_bytes >= POST_THRESHOLD_BYTES)
        rc_sender_post(sender);
    return block_reason == RC_NOT_BLOCKED;
}

static size_t get_slot_capacity(const struct rc_sender *sender)
{
    size_t staging_bytes = sender->send_buffer.staging.size / STAGING_DIVISOR;
    return min(sender->remote_slot_bytes, staging_bytes) - RC_HEADER_SIZE - get_tag_size(sender);
}

/* Splits `len` evenly, so that a frame just above the limit does not end in a tiny write. */
static size_t get_write_len(const struct rc_sender *sender, const uint8_t *data, size_t len)
{
    const struct rc_send_buffer *send_buffer = &sender->send_buffer;
    size_t max_len = max(WRITE_BYTES, rc_send_buffer_get_size(send_buffer) / WRITES_PER_WINDOW);
    max_len = min(max_len, sender->remote_buffer.allocator.size / RC_WRITE_BUFFER_DIVISOR);
    if (!rc_send_buffer_find_zero_copy(send_buffer, data, min(len, max_len), &(struct mr_slice){}))
        max_len = min(max_len, send_buffer->staging.size / STAGING_DIVISOR);
    max_len -= get_tag_size(sender);
    size_t write_count = (len + max_len - 1) / max_len;
    return (len + write_count - 1) / write_count;
}

/* Selects RDMA WRITE if `len` exceeds one slot and the remote buffer is ready. */
static struct rc_header make_payload_header(const struct rc_sender *sender, uint64_t offset,
                                            const uint8_t *data, size_t len)
{
    bool is_bulk =
        len > get_slot_capacity(sender) && sender->remote_buffer.state == RC_REMOTE_BUFFER_READY;
    len = is_bulk ? get_write_len(sender, data, len) : min(len, get_slot_capacity(sender));
    return (struct rc_header){
        .type = is_bulk ? RC_BULK : RC_DATA, .len = (uint32_t)len, .offset = offset};
}

/* The receiver checks this write, so a device that corrupts writes never delivers payload. */
static void send_write_probe(struct rc_sender *sender)
{
    uint8_t body[RDMA_PROBE_MAX_BYTES];
    uint64_t seed = sender->params.probe_seed;
    rdma_probe_fill_body(seed, body, sizeof body);
    rc_sender_send_message(
        sender, (struct rc_header){.type = RC_BULK_PROBE, .len = sizeof body, .offset = seed},
        body);
}

size_t rc_sender_send_payload(struct rc_sender *sender, uint64_t offset, const uint8_t *data,
                              size_t len)
{
    size_t sent_bytes = 0;
    if (sender->remote_buffer.state == RC_REMOTE_BUFFER_PROBE_PENDING)
        send_write_probe(sender);
    while (sent_bytes < len) {
        struct rc_header header =
            make_payload_header(sender, offset + sent_bytes, data + sent_bytes, len - sent_bytes);
        if (!rc_sender_send_message(sender, header, data + sent_bytes))
            break;
        sent_bytes += header.len;
    }
    if (len > get_slot_capacity(sender))
        rc_remote_buffer_record_demand(&sender->remote_buffer, sent_bytes, sent_bytes < len,
                                       rc_send_buffer_get_size(&sender->send_buffer));
    return sent_bytes;
}

static bool has_pending_header_only(const struct rc_sender *sender)
{
    const struct rc_sender_params *params = &sender->params;
    return params->transport->status_pending ||
           rc_write_target_has_pending_message(params->write_target) ||
           rc_remote_buffer_has_pending_message(&sender->remote_buffer) ||
           rc_credit_needs_update(params->credit);
}

static void send_header_only(struct rc_sender *sender)
{
    struct rc_header header = {.type = RC_STATUS};
    struct mr_slice message = get_header_slot(sender, 0, RC_HEADER_SIZE + get_tag_size(sender));
    if (!rc_write_target_pop_grant(sender->params.write_target, &header))
        rc_remote_buffer_pop_message(&sender->remote_buffer, &header);
    write_header(sender, &header, message.memory);
    encrypt_or_copy(sender, message.memory, nullptr, 0, message.memory + RC_HEADER_SIZE);
    add_work_request(sender, &message, nullptr, UINT64_MAX);
}

void rc_sender_send_pending(struct rc_sender *sender)
{
    while (has_pending_header_only(sender) && sender->fault == nullptr &&
           send_queue_count_free(sender->send_queue) > 0 &&
           rc_credit_can_send_header_only(sender->params.credit))
        send_header_only(sender);
}

void rc_sender_on_tick(struct rc_sender *sender)
{
    rc_send_buffer_on_tick(&sender->send_buffer);
    rc_remote_buffer_on_tick(&sender->remote_buffer, rc_send_buffer_get_size(&sender->send_buffer));
}

bool rc_sender_handle_credit_return(struct rc_sender *sender)
{
    rc_remote_buffer_handle_credit_return(&sender->remote_buffer,
                                          sender->params.credit->payload.returned);
    if (sender->block_reason != RC_BLOCKED_ON_PEER)
        return false;
    sender->block_reason = RC_NOT_BLOCKED;
    return true;
}

bool rc_sender_handle_completion(struct rc_sender *sender, uint32_t wr_number)
{
    struct transport *transport = sender->params.transport;
    bool was_full = send_queue_count_free(sender->send_queue) == 0;
    struct send_references remaining = send_queue_complete(sender->send_queue, wr_number);
    bool freed_replay = remaining.replay_offset != transport->min_referenced_offset;
    transport->min_referenced_offset = remaining.replay_offset;
    rc_send_buffer_handle_completion(&sender->send_buffer, remaining.staging_mark);
    if (sender->block_reason != RC_BLOCKED_ON_DEVICE)
        return was_full || freed_replay;
    sender->block_reason = RC_NOT_BLOCKED;
    return true;
}

bool rc_sender_needs_completion(const struct rc_sender *sender, uint64_t acked_offset)
{
    return sender->block_reason == RC_BLOCKED_ON_DEVICE ||
           send_queue_count_free(sender->send_queue) == 0 ||
           sender->params.transport->min_referenced_offset < acked_offset ||
           sender->send_buffer.previous != nullptr;
}
