/* Fuzzes header lists from a peer: the fields that parse must re-encode to the same bytes. */
#include "fuzz.h"
#include "http/session/grpc.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct cursor in = cursor_from_bytes(data, size);
    struct buffer list = {};
    struct h2_header header;
    while (h2_headers_read_field(&in, &header)) {
        size_t start = list.len;
        h2_headers_append(&list, &header);
        fuzz_require(list.len == size - in.remaining && list.data[start] == (data[start] & 1));
        fuzz_require(memcmp(list.data + start + 1, data + start + 1, list.len - start - 1) == 0);
    }
    fuzz_require(in.failed || list.len == size);
    struct h2_header_list summary;
    fuzz_require(h2_header_list_parse(&summary, cursor_from_bytes(data, size)) == !in.failed);
    fuzz_require(summary.size == h2_headers_get_size(cursor_from_bytes(data, size)));
    fuzz_require(h2_header_list_get_number(&summary, H2_NAME_STATUS) <= 999);
    fuzz_require(size > 0 || !h2_grpc_has_invalid_binary_field(&summary));
    buffer_free(&list);
    return 0;
}
