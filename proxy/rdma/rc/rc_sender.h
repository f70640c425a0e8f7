/* rdma/rc/rc_sender.h: the send path of an RC transport. It converts payload and status updates to
 * work requests, within the limits of the peer's credits and of local memory. */
#pragma once
#include "rdma/rc/rc_credit.h"
#include "rdma/rc/rc_send_buffer.h"
#include "rdma/rc/rc_write_buffer.h"

/* Why the last message with a body could not be sent. */
enum rc_block_reason {
    RC_NOT_BLOCKED,
    RC_BLOCKED_ON_PEER,  /* no credit, or no space in the remote buffer */
    RC_BLOCKED_ON_DEVICE /* no send queue entry or staging space until a send completes */
};

/* The pointers are borrowed. */
struct rc_sender_params {
    struct transport *transport; /* for its status, counters and `min_referenced_offset` */
    struct rc_qp *rc_qp;
    struct rc_credit *credit;
    struct rc_write_target *write_target;
    struct aead *aead;              /* or nullptr for plaintext */
    uint64_t probe_seed;            /* for the first write to each remote buffer */
    void (*on_resized)(void *user); /* the send buffer's size has changed */
    void *user;
};

struct rc_sender {
    struct rc_sender_params params;
    struct send_queue *send_queue;
    struct mr_slice headers;
    uint32_t remote_slot_bytes;
    struct rc_send_buffer send_buffer;
    struct rc_remote_buffer remote_buffer;
    enum rc_block_reason block_reason;
    size_t unposted_bytes; /* copied or encrypted since the last post */
    bool is_urgent;        /* the peer may be waiting for an unposted message */
    const char *fault;     /* once it is set, nothing more is sent */
    int fault_code;        /* an errno value, or 0 */
};

/* `params->rc_qp` must be connected. Returns false when out of memory. */
[[nodiscard]] bool rc_sender_init(struct rc_sender *sender, const struct rc_sender_params *params);

/* Accepts a zeroed `sender`. */
void rc_sender_deinit(struct rc_sender *sender);

/* `data` is in the replay log, at `offset` in the link's byte sequence. Returns how many bytes were
 * queued. */
size_t rc_sender_send_payload(struct rc_sender *sender, uint64_t offset, const uint8_t *data,
                              size_t len);

/* Queues one message with a body. Returns false, and queues nothing, if the sender is blocked. */
bool rc_sender_send_message(struct rc_sender *sender, struct rc_header header, const uint8_t *body);

/* Queues the pending header-only messages for which there are credits. */
void rc_sender_send_pending(struct rc_sender *sender);

/* Posts the queued work requests. The caller must check `fault` afterwards. */
void rc_sender_post(struct rc_sender *sender);

void rc_sender_on_tick(struct rc_sender *sender);

/* Both return whether the transport has become writable. */
bool rc_sender_handle_credit_return(struct rc_sender *sender);
bool rc_sender_handle_completion(struct rc_sender *sender, uint32_t wr_number);

/* Returns whether progress depends on a send completion. The peer has acked `acked_offset`. */
bool rc_sender_needs_completion(const struct rc_sender *sender, uint64_t acked_offset);
