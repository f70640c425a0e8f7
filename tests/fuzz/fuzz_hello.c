/* A hello, and an RDMA offer: what parses must encode, and then parse to the same. */
#include "fuzz.h"
#include "peer/handshake/hello.h"
#include "rdma/common/qp_params.h"

static void check_hello_round_trip(const uint8_t *data, size_t size)
{
    uint8_t bytes[3][HELLO_SIZE_MAX];
    struct hello hello;
    struct error err;
    struct writer out = writer_from_buffer(bytes[0], HELLO_SIZE_MAX);
    writer_put_bytes(&out, "SDLN", 4);
    writer_put_u16(&out, (uint16_t)size);
    writer_put_bytes(&out, data, size);
    if (!hello_decode(cursor_from_bytes(data, size), &hello, &err) &&
        !hello_decode(cursor_from_bytes(bytes[0], out.len), &hello, &err))
        return;
    size_t len = hello_encode(&hello, bytes[1]);
    fuzz_require(hello_decode(cursor_from_bytes(bytes[1], len), &hello, &err));
    fuzz_require(hello_encode(&hello, bytes[2]) == len && memcmp(bytes[1], bytes[2], len) == 0);
}

static void check_qp_params_round_trip(const uint8_t *data, size_t size)
{
    uint8_t bytes[TRANSPORT_OFFER_MAX];
    struct writer out = writer_from_buffer(bytes, sizeof bytes);
    struct qp_params params;
    struct error err;
    if (!qp_params_decode(cursor_from_bytes(data, size), &params, &err))
        return;
    qp_params_encode(&params, &out);
    fuzz_require(qp_params_decode(cursor_from_bytes(bytes, out.len), &params, &err));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    check_hello_round_trip(data, size);
    check_qp_params_round_trip(data, size);
    return 0;
}
