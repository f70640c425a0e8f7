#include "rdma/rc/rc_credit.h"

#include "rdma/common/qp_params.h"

/* Must exceed 1, or the two sides would exchange credit updates forever. */
constexpr int RESERVED_RETURN_THRESHOLD = 2;

static uint32_t count_unadvertised(const struct rc_credit_class *class)
{
    return class->freed - class->advertised;
}

static struct rc_credit_class *get_credit_class(struct rc_credit *credit,
                                                const struct rc_header *header)
{
    return rc_header_has_body(header) ? &credit->payload : &credit->reserved;
}

void rc_credit_init(struct rc_credit *credit, uint32_t local_slots, uint32_t remote_slots)
{
    *credit = (struct rc_credit){
        .payload = {.remote_slots = remote_slots, .local_slots = local_slots},
        .reserved = {.remote_slots = RC_RESERVED_SLOTS, .local_slots = RC_RESERVED_SLOTS},
    };
}

/* The last reserved credit is only for a message that returns one, which prevents a deadlock. */
bool rc_credit_can_send_header_only(const struct rc_credit *credit)
{
    const struct rc_credit_class *class = &credit->reserved;
    uint32_t available = class->remote_slots - (class->used - class->returned);
    return available > (count_unadvertised(class) > 0 ? 0U : 1U);
}

void rc_credit_consume(struct rc_credit *credit, struct rc_header *header)
{
    get_credit_class(credit, header)->used++;
    header->slots_returned = credit->payload.advertised = credit->payload.freed;
    header->reserved_returned = credit->reserved.advertised = credit->reserved.freed;
}

static bool is_valid_return(const struct rc_credit_class *class, uint32_t returned)
{
    return returned - class->returned <= class->used - class->returned;
}

bool rc_credit_handle_header(struct rc_credit *credit, const struct rc_header *header)
{
    struct rc_credit_class *class = get_credit_class(credit, header);
    if (class->received - class->advertised == class->local_slots ||
        !is_valid_return(&credit->payload, header->slots_returned) ||
        !is_valid_return(&credit->reserved, header->reserved_returned))
        return false;
    class->received++;
    credit->payload.returned = header->slots_returned;
    credit->reserved.returned = header->reserved_returned;
    return true;
}

void rc_credit_record_repost(struct rc_credit *credit)
{
    credit->payload.freed = credit->payload.received;
    credit->reserved.freed = credit->reserved.received;
}

bool rc_credit_needs_update(const struct rc_credit *credit)
{
    return count_unadvertised(&credit->payload) >= credit->payload.local_slots / 2 ||
           count_unadvertised(&credit->reserved) >= RESERVED_RETURN_THRESHOLD;
}
