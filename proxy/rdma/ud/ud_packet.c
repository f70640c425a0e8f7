#include "rdma/ud/ud_packet.h"

constexpr int FLAG_ACK_REQUEST = 1;

void ud_packet_encode(const struct ud_packet *packet, uint8_t out[UD_PACKET_HEADER_SIZE])
{
    struct writer writer = writer_from_buffer(out, UD_PACKET_HEADER_SIZE);
    writer_put_u64(&writer, packet->flow_id);
    writer_put_u64(&writer, packet->number);
    writer_put_u8(&writer, packet->type);
    writer_put_u8(&writer, packet->requests_ack ? FLAG_ACK_REQUEST : 0);
    writer_put_u16(&writer, packet->key_generation);
    writer_put_u8(&writer, packet->status.ping);
    writer_put_u8(&writer, packet->status.pong);
    writer_put_u64(&writer, packet->status.acked);
    writer_put_u64(&writer, packet->ack.largest_packet);
    writer_put_u32(&writer, packet->ack.next_segment);
    writer_put_u64(&writer, packet->ack.sack_bitmap);
    writer_put_u32(&writer, packet->segment);
    writer_put_u64(&writer, packet->offset);
}

bool ud_packet_decode(struct cursor *in, struct ud_packet *out)
{
    out->flow_id = cursor_read_u64(in);
    out->number = cursor_read_u64(in);
    out->type = cursor_read_u8(in);
    out->requests_ack = (cursor_read_u8(in) & FLAG_ACK_REQUEST) != 0;
    out->key_generation = cursor_read_u16(in);
    out->status.ping = cursor_read_u8(in);
    out->status.pong = cursor_read_u8(in);
    out->status.acked = cursor_read_u64(in);
    out->ack.largest_packet = cursor_read_u64(in);
    out->ack.next_segment = cursor_read_u32(in);
    out->ack.sack_bitmap = cursor_read_u64(in);
    out->segment = cursor_read_u32(in);
    out->offset = cursor_read_u64(in);
    return !in->failed && out->number > 0 && out->type >= UD_PACKET_DATA &&
           out->type < UD_PACKET_TYPE_END;
}
