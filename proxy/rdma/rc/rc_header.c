#include "rdma/rc/rc_header.h"

void rc_header_encode(const struct rc_header *header, uint8_t *out)
{
    struct writer writer = writer_from_buffer(out, RC_HEADER_SIZE);
    writer_put_u8(&writer, header->type);
    writer_put_u8(&writer, header->key_phase);
    writer_put_u8(&writer, header->status.ping);
    writer_put_u8(&writer, header->status.pong);
    writer_put_u32(&writer, header->len);
    writer_put_u64(&writer, header->status.acked);
    writer_put_u64(&writer, header->offset);
    writer_put_u32(&writer, header->slots_returned);
    writer_put_u32(&writer, header->reserved_returned);
    writer_put_u32(&writer, header->position);
}

bool rc_header_decode(struct cursor *in, struct rc_header *out)
{
    out->type = cursor_read_u8(in);
    out->key_phase = (cursor_read_u8(in) & 1) != 0;
    out->status.ping = cursor_read_u8(in);
    out->status.pong = cursor_read_u8(in);
    out->len = cursor_read_u32(in);
    out->status.acked = cursor_read_u64(in);
    out->offset = cursor_read_u64(in);
    out->slots_returned = cursor_read_u32(in);
    out->reserved_returned = cursor_read_u32(in);
    out->position = cursor_read_u32(in);
    return !in->failed && out->type >= RC_DATA && out->type < RC_TYPE_END;
}
