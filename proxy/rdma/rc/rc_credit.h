/* rdma/rc/rc_credit.h: credit-based flow control for receive slots, which prevents RNR errors. A
 * credit is the right to send one message. All counts are cumulative, and wrap. */
#pragma once
#include "rdma/rc/rc_header.h"

struct rc_credit_class {
    uint32_t remote_slots, local_slots;
    uint32_t used;       /* messages sent */
    uint32_t returned;   /* credits that the peer has returned */
    uint32_t received;   /* messages received */
    uint32_t freed;      /* local slots that were posted again */
    uint32_t advertised; /* credits returned to the peer */
};

/* Messages with a body use `payload` credits, and header-only messages use `reserved` ones. */
struct rc_credit {
    struct rc_credit_class payload, reserved;
};

void rc_credit_init(struct rc_credit *credit, uint32_t local_slots, uint32_t remote_slots);

static inline bool rc_credit_can_send_body(const struct rc_credit *credit)
{
    return credit->payload.used - credit->payload.returned < credit->payload.remote_slots;
}

bool rc_credit_can_send_header_only(const struct rc_credit *credit);

/* Consumes a credit, which must be available, for `header`, and sets its credit returns. */
void rc_credit_consume(struct rc_credit *credit, struct rc_header *header);

/* Returns false if the peer sent `header` without a credit, or returns more than were used. */
[[nodiscard]] bool rc_credit_handle_header(struct rc_credit *credit,
                                           const struct rc_header *header);

/* Records that the slots of all received messages are posted again. */
void rc_credit_record_repost(struct rc_credit *credit);

/* Returns whether the next message will return payload credits. */
static inline bool rc_credit_has_payload_return(const struct rc_credit *credit)
{
    return credit->payload.freed != credit->payload.advertised;
}

/* Returns whether enough credits are unreturned to justify a header-only message. */
bool rc_credit_needs_update(const struct rc_credit *credit);
