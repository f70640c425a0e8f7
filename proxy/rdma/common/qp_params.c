#include "rdma/common/qp_params.h"

#include "base/random.h"

constexpr uint32_t PSN_MASK = 0xffffff;
constexpr uint64_t ACK_TIMEOUT_UNIT_NS = 4096;
constexpr int SUBNET_PREFIX_SIZE = 8;

enum qp_params_field : uint8_t {
    FIELD_ADDRESS = 1,
    FIELD_QUEUE_PAIR,
    FIELD_SLOTS,
    FIELD_TRAFFIC,
    FIELD_BULK,
    FIELD_PARTITION,
    FIELD_LISTENER,
    FIELD_FLOW
};

struct qp_params qp_params_from_settings(const struct rdma_settings *settings,
                                         const struct rdma_port *port)
{
    struct qp_params params = {
        .address = port->address,
        .mtu_bytes = port->mtu_bytes,
        .slots = settings->slots,
        .slot_bytes = (uint32_t)settings->slot_bytes,
        .dscp = (uint8_t)settings->dscp,
        .service_level = (uint8_t)settings->service_level,
        .ack_timeout = 1, /* 0 would disable the timeout */
        .retries = (uint8_t)settings->retries,
        .bulk = settings->bulk,
        .needs_grh = port->needs_grh,
    };
    while (ACK_TIMEOUT_UNIT_NS << params.ack_timeout < settings->ack_timeout_us * 1000)
        params.ack_timeout++;
    random_fill_bytes(&params.initial_psn, sizeof params.initial_psn);
    params.initial_psn &= PSN_MASK;
    return params;
}

struct qp_negotiated_params qp_params_negotiate(const struct qp_params *offer,
                                                const struct qp_params *answer)
{
    bool is_routed = memcmp(offer->address.gid, answer->address.gid, SUBNET_PREFIX_SIZE) != 0;
    return (struct qp_negotiated_params){
        .mtu_bytes = min(offer->mtu_bytes, answer->mtu_bytes),
        .dscp = offer->dscp != 0 ? offer->dscp : answer->dscp,
        .service_level = offer->service_level != 0 ? offer->service_level : answer->service_level,
        .ack_timeout = (uint8_t)max(offer->ack_timeout, answer->ack_timeout),
        .retries = (uint8_t)max(offer->retries, answer->retries),
        .uses_grh = offer->address.fabric != RDMA_INFINIBAND || offer->needs_grh ||
                    answer->needs_grh || is_routed,
    };
}

void qp_params_encode(const struct qp_params *params, struct writer *out)
{
    uint8_t buffer[32];
    struct writer value = writer_from_buffer(buffer, sizeof buffer);
    writer_put_u8(&value, params->address.fabric);
    writer_put_u16(&value, params->address.lid);
    writer_put_bytes(&value, params->address.gid, sizeof params->address.gid);
    writer_put_u16(&value, (uint16_t)params->mtu_bytes);
    writer_put_field(out, FIELD_ADDRESS, buffer, value.len);

    const uint8_t traffic[] = {params->dscp, params->service_level, params->ack_timeout,
                               params->retries};
    writer_put_uint_field(out, FIELD_QUEUE_PAIR,
                          (uint64_t)params->qp_number << 32 | params->initial_psn, 8);
    writer_put_uint_field(out, FIELD_SLOTS, (uint64_t)params->slots << 32 | params->slot_bytes, 8);
    writer_put_field(out, FIELD_TRAFFIC, traffic, sizeof traffic);
    writer_put_uint_field(out, FIELD_BULK, params->bulk, 1);
    writer_put_uint_field(out, FIELD_PARTITION,
                          (uint64_t)params->needs_grh << 32 | (uint64_t)params->pkey << 16 |
                              params->fallback_pkey,
                          5);
    value = writer_from_buffer(buffer, sizeof buffer);
    if (params->listener_port != 0) {
        writer_put_u16(&value, params->listener_port);
        writer_put_bytes(&value, params->token, sizeof params->token);
        writer_put_field(out, FIELD_LISTENER, buffer, value.len);
    } else if (params->flow_id != 0) {
        writer_put_u32(&value, params->qkey);
        writer_put_u64(&value, params->flow_id);
        writer_put_field(out, FIELD_FLOW, buffer, value.len);
    }
}

static void decode_field(uint8_t tag, struct cursor *value, struct qp_params *out)
{
    switch (tag) {
    case FIELD_ADDRESS:
        out->address.fabric = cursor_read_u8(value);
        out->address.lid = cursor_read_u16(value);
        cursor_copy_bytes(value, out->address.gid, sizeof out->address.gid);
        out->mtu_bytes = cursor_read_u16(value);
        break;
    case FIELD_QUEUE_PAIR:
        out->qp_number = cursor_read_u32(value);
        out->initial_psn = cursor_read_u32(value);
        break;
    case FIELD_SLOTS:
        out->slots = cursor_read_u32(value);
        out->slot_bytes = cursor_read_u32(value);
        break;
    case FIELD_TRAFFIC:
        out->dscp = cursor_read_u8(value);
        out->service_level = cursor_read_u8(value);
        out->ack_timeout = cursor_read_u8(value);
        out->retries = cursor_read_u8(value);
        break;
    case FIELD_BULK:
        out->bulk = cursor_read_u8(value) != 0;
        break;
    case FIELD_PARTITION:
        out->needs_grh = cursor_read_u8(value) != 0;
        out->pkey = cursor_read_u16(value);
        out->fallback_pkey = cursor_read_u16(value);
        break;
    case FIELD_LISTENER:
        out->listener_port = cursor_read_u16(value);
        cursor_copy_bytes(value, out->token, sizeof out->token);
        break;
    case FIELD_FLOW:
        out->qkey = cursor_read_u32(value);
        out->flow_id = cursor_read_u64(value);
        break;
    default:
        break;
    }
}

static bool are_params_in_range(const struct qp_params *params)
{
    return params->address.fabric < RDMA_FABRIC_COUNT && params->mtu_bytes >= QP_PARAMS_MTU_MIN &&
           params->mtu_bytes <= 4096 && __builtin_popcount(params->mtu_bytes) == 1 &&
           params->qp_number > 0 && (params->qp_number | params->initial_psn) >> 24 == 0 &&
           params->slots >= QP_PARAMS_SLOTS_MIN && params->slots <= QP_PARAMS_SLOTS_MAX &&
           params->slot_bytes >= QP_PARAMS_SLOT_BYTES_MIN &&
           params->slot_bytes <= QP_PARAMS_SLOT_BYTES_MAX && params->dscp < 64 &&
           params->service_level < 16 && params->ack_timeout < 32 && params->retries < 8 &&
           params->qkey >> 31 == 0;
}

bool qp_params_decode(struct cursor in, struct qp_params *out, struct error *err)
{
    *out = (struct qp_params){};
    uint8_t tag = 0;
    struct cursor value = {};
    while (!value.failed && cursor_read_field(&in, &tag, &value))
        decode_field(tag, &value, out);
    if (in.failed || value.failed || !are_params_in_range(out))
        return error_set(err, 0, "the peer's RDMA parameters are malformed");
    return true;
}
