/* Acts as the peer of an RC transport (the DUT) in either role, on the verbs double. The DUT must
 * deliver every message that is valid under docs/protocol.md unchanged, and fail on any other. For
 * all inputs, it must send within its credits and write within the granted buffer. */
#include "../verbs/double/double.h"
#include "../verbs/double/fake_blocking_pool.h"
#include "echo_params.h"
#include "fuzz.h"
#include "rdma/driver.h"
#include "script.h"
#include "support/transport_owner.h"

#include <event2/event.h>

constexpr int HEADER_SIZE = 36;
constexpr int SLOTS = 8;
constexpr size_t SLOT_SIZE = KIB(8);
constexpr int RESERVED_SLOTS = 4;
constexpr int PROBE_MAX_BYTES = 4352;
constexpr int PROBES_MAX = 4;
constexpr size_t BUFFER_MIN = KIB(256);
constexpr size_t BUFFER_MAX = MIB(1); /* the largest write buffer that the fuzzer requests */
constexpr size_t BODY_MAX = BUFFER_MAX / 4 + 1;

enum model_message_type {
    DATA = 1,
    BULK,
    PROBE,
    STATUS,
    REQUEST,
    GRANT,
    RELEASE,
    BULK_PROBE,
    TYPE_END
};

struct model_header {
    uint8_t type;
    struct transport_status status;
    uint32_t len, returned[2], position;
    uint64_t offset;
};

/* One credit class in one direction. Index 0 is for payload, and 1 for header-only messages. */
struct model_credit {
    uint32_t used, returned;
};

struct model_buffer {
    enum {
        BUFFER_NONE,
        BUFFER_REQUESTED,
        BUFFER_GRANTED
    } state;
    uint64_t address;
    uint32_t key, size;
};

static const uint32_t probe_lengths[PROBES_MAX] = {0, 8, 400, PROBE_MAX_BYTES};
static const uint32_t windows[2] = {SLOTS, RESERVED_SLOTS};

static struct {
    struct transport_owner owner; /* owns the DUT */
    struct aead *tx_aead, *rx_aead;
    size_t tag_size;
    bool is_validated;
    size_t next_probe; /* the index of the next probe or echo to send */
    uint64_t dut_seed;
    uint8_t dut_probe[PROBE_MAX_BYTES]; /* each of the DUT's probes is a prefix of its last */
    struct model_credit to_dut[2], from_dut[2];
    struct model_buffer dut_buffer, peer_buffer;
    uint64_t dut_sent_bytes;
} peer;

static size_t get_credit_class(const struct model_header *header)
{
    return header->type > PROBE && header->type != BULK_PROBE;
}

static bool is_write_notification(const struct model_header *header)
{
    return header->type == BULK || header->type == BULK_PROBE;
}

static void encode_header(const struct model_header *header, uint8_t *buffer)
{
    struct writer out = writer_from_buffer(buffer, HEADER_SIZE);
    writer_put_u8(&out, header->type);
    writer_put_u8(&out, peer.tx_aead != nullptr && aead_get_key_phase(peer.tx_aead));
    writer_put_u8(&out, header->status.ping);
    writer_put_u8(&out, header->status.pong);
    writer_put_u32(&out, header->len);
    writer_put_u64(&out, header->status.acked);
    writer_put_u64(&out, header->offset);
    writer_put_u32(&out, header->returned[0]);
    writer_put_u32(&out, header->returned[1]);
    writer_put_u32(&out, header->position);
}

static struct model_header decode_header(struct cursor in)
{
    struct model_header header = {.type = cursor_read_u8(&in)};
    cursor_read_bytes(&in, 3);
    header.len = cursor_read_u32(&in);
    cursor_read_bytes(&in, 8);
    header.offset = cursor_read_u64(&in);
    header.returned[0] = cursor_read_u32(&in);
    header.returned[1] = cursor_read_u32(&in);
    header.position = cursor_read_u32(&in);
    fuzz_require(!in.failed);
    return header;
}

static struct model_buffer buffer_from_grant(const struct model_header *grant)
{
    return (struct model_buffer){.state = grant->len > 0 ? BUFFER_GRANTED : BUFFER_NONE,
                                 .address = grant->offset,
                                 .key = grant->position,
                                 .size = grant->len};
}

/* The sender of `header` writes to `remote`, and grants `local`. */
static void track_buffers(const struct model_header *header, struct model_buffer *remote,
                          struct model_buffer *local)
{
    if (header->type == REQUEST)
        remote->state = BUFFER_REQUESTED;
    else if (header->type == RELEASE)
        remote->state = BUFFER_NONE;
    else if (header->type == GRANT)
        *local = buffer_from_grant(header);
}

static void on_sent(const struct ibv_send_wr *request, const uint8_t *bytes, size_t len)
{
    if (request->opcode == IBV_WR_RDMA_WRITE) {
        const struct model_buffer *buffer = &peer.peer_buffer;
        fuzz_require(buffer->state == BUFFER_GRANTED && request->wr.rdma.rkey == buffer->key);
        fuzz_require(len <= buffer->size / 4 &&
                     request->wr.rdma.remote_addr - buffer->address <= buffer->size - len);
        return;
    }
    struct model_header header = decode_header(cursor_from_bytes(bytes, len));
    struct model_credit *credit = &peer.from_dut[get_credit_class(&header)];
    credit->used++;
    fuzz_require(len <= SLOT_SIZE &&
                 credit->used - credit->returned <= windows[get_credit_class(&header)]);
    for (size_t i = 0; i < 2; i++) {
        fuzz_require(header.returned[i] <= peer.to_dut[i].used);
        peer.to_dut[i].returned = header.returned[i];
    }
    track_buffers(&header, &peer.peer_buffer, &peer.dut_buffer);
    if (header.type != PROBE || !peer.owner.setup.is_initiator)
        return;
    fuzz_require(header.len <= PROBE_MAX_BYTES);
    peer.dut_seed = header.offset;
    memcpy(peer.dut_probe, bytes + HEADER_SIZE, header.len);
    if (peer.rx_aead != nullptr)
        fuzz_require(aead_decrypt(peer.rx_aead, false, (struct iovec){(void *)bytes, HEADER_SIZE},
                                  bytes + HEADER_SIZE, header.len, peer.dut_probe));
}

static void run_until_idle(void)
{
    for (int iterations = 0;; iterations++) {
        fuzz_require(iterations < 1000);
        size_t progress = fake_get_progress();
        bool made_progress = fake_run_step();
        bool is_idle = run_loop_iteration(peer.owner.setup.loop);
        if (is_idle && !made_progress && fake_get_progress() == progress && !fake_pool_has_tasks())
            return;
    }
}

static size_t get_body_len(const struct model_header *header)
{
    return get_credit_class(header) == 0 ? header->len : 0;
}

static bool is_body_in_bounds(const struct model_header *header)
{
    const struct model_buffer *buffer = &peer.dut_buffer;
    size_t size = get_body_len(header) + peer.tag_size;
    if (is_write_notification(header))
        return buffer->state == BUFFER_GRANTED && size <= buffer->size / 4 &&
               header->position <= buffer->size - size;
    return header->type >= DATA && header->type < TYPE_END && size <= SLOT_SIZE - HEADER_SIZE;
}

static bool is_valid_message(const struct model_header *header)
{
    const struct model_credit *credit = &peer.to_dut[get_credit_class(header)];
    if (credit->used - credit->returned >= windows[get_credit_class(header)])
        return false;
    for (size_t i = 0; i < 2; i++)
        if (header->returned[i] < peer.from_dut[i].returned ||
            header->returned[i] > peer.from_dut[i].used)
            return false;
    if (header->type == PROBE)
        return !peer.is_validated && header->len == probe_lengths[peer.next_probe];
    if (header->type == BULK_PROBE)
        return true; /* is_body_in_bounds() requires a granted buffer */
    if (header->type == REQUEST)
        return peer.is_validated && peer.dut_buffer.state == BUFFER_NONE;
    if (header->type == GRANT)
        return peer.peer_buffer.state == BUFFER_REQUESTED &&
               (header->len == 0 || header->len >= BUFFER_MIN);
    return header->type == RELEASE ? peer.dut_buffer.state == BUFFER_GRANTED : peer.is_validated;
}

enum message_corruption {
    CORRUPT_NOTHING,
    CORRUPT_SHORTEN,
    CORRUPT_LENGTHEN,
    CORRUPT_FLIP_BIT, /* any bit if encrypted, and otherwise one in a probe's body */
    CORRUPT_COUNT
};

/* Returns whether `corruption` was applied. */
static bool transmit_message(const struct model_header *header, const uint8_t *plaintext,
                             enum message_corruption corruption, size_t index)
{
    static uint8_t message[HEADER_SIZE + BODY_MAX + AEAD_TAG_SIZE];
    uint8_t *body = message + HEADER_SIZE;
    size_t body_len = min(get_body_len(header), BODY_MAX);
    encode_header(header, message);
    memcpy(body, plaintext, body_len);
    if (peer.tx_aead != nullptr)
        fuzz_require(
            aead_encrypt(peer.tx_aead, (struct iovec){message, HEADER_SIZE}, body, body_len, body));

    size_t len = min(HEADER_SIZE + body_len + peer.tag_size, SLOT_SIZE);
    if (is_write_notification(header)) {
        if (is_body_in_bounds(header))
            fake_inject_write(peer.dut_buffer.key, peer.dut_buffer.address + header->position, body,
                              body_len + peer.tag_size);
        len = HEADER_SIZE;
    }
    bool is_corrupted = true;
    if (corruption == CORRUPT_SHORTEN)
        len -= 1 + index % (len - 1);
    else if (corruption == CORRUPT_LENGTHEN && len < SLOT_SIZE)
        len++;
    else if (corruption == CORRUPT_FLIP_BIT && peer.tx_aead != nullptr)
        message[index % len] ^= 1;
    else
        is_corrupted = false;
    fake_inject_send(message, len);
    return is_corrupted;
}

/* Returns false if the body is a probe that the DUT must reject as corrupt. */
static bool make_body(const struct model_header *header, bool flip, size_t index,
                      uint8_t *plaintext, size_t len)
{
    bool echo = header->type == PROBE && peer.owner.setup.is_initiator && len <= PROBE_MAX_BYTES;
    if (echo) {
        memcpy(plaintext, peer.dut_probe, len);
    } else if (header->type == BULK_PROBE) {
        for (size_t i = 0; i < len; i++)
            plaintext[i] = (uint8_t)((header->offset >> i % 8 * 8) + i / 8 + i / 2048);
    } else {
        sequence_write(index, 0, plaintext, len);
        return true;
    }
    if (!flip || len == 0)
        return echo || len == PROBE_MAX_BYTES;
    plaintext[index % len] ^= 1;
    return false;
}

static void record_accepted(const struct model_header *header)
{
    peer.next_probe += header->type == PROBE;
    peer.is_validated = peer.next_probe == PROBES_MAX;
    peer.to_dut[get_credit_class(header)].used++;
    for (size_t i = 0; i < 2; i++)
        peer.from_dut[i].returned = header->returned[i];
    track_buffers(header, &peer.dut_buffer, &peer.peer_buffer);
}

static void send_message(const struct model_header *header, enum message_corruption corruption,
                         size_t index)
{
    static uint8_t plaintext[BODY_MAX];
    struct transport_owner *owner = &peer.owner;
    size_t len = min(get_body_len(header), BODY_MAX);
    bool is_valid = is_valid_message(header);
    bool is_intact = make_body(header, corruption == CORRUPT_FLIP_BIT && peer.tx_aead == nullptr,
                               index, plaintext, len);
    bool is_well_formed = is_body_in_bounds(header);
    is_well_formed &= !transmit_message(header, plaintext, corruption, index);

    /* An error that a device could have caused is TRANSPORT_LOST, which keeps the link open. */
    enum transport_failure failure = TRANSPORT_PROTOCOL_ERROR;
    if (!is_well_formed && peer.tx_aead != nullptr)
        failure = TRANSPORT_AUTH_FAILED;
    else if (!peer.is_validated || (is_well_formed && is_valid))
        failure = TRANSPORT_LOST;

    struct buffer expected = {};
    bool accepted = is_well_formed && is_valid && is_intact;
    struct transport_message message = {.status = header->status,
                                        .offset = header->offset,
                                        .data = plaintext,
                                        .len = header->type == BULK_PROBE ? 0 : len};
    if (accepted && header->type != PROBE)
        transcript_add_message(&expected, &message);
    if (accepted)
        record_accepted(header);
    run_until_idle();
    transport_owner_assert_received(owner, &expected);
    fuzz_require(owner->failed == !accepted);
    fuzz_require(accepted || owner->failure == failure);
    fuzz_require(owner->ready == (peer.is_validated && owner->setup.is_initiator));
}

/* Returns `requested_type` if the protocol state allows it, and otherwise a valid substitute. */
static uint8_t get_valid_type(uint8_t requested_type)
{
    if (!peer.is_validated)
        return PROBE;
    if (requested_type == GRANT && peer.peer_buffer.state == BUFFER_REQUESTED)
        return GRANT;
    if ((requested_type == BULK || requested_type == BULK_PROBE || requested_type == RELEASE) &&
        peer.dut_buffer.state == BUFFER_GRANTED)
        return requested_type;
    if ((requested_type == BULK || requested_type == REQUEST) &&
        peer.dut_buffer.state == BUFFER_NONE)
        return REQUEST;
    return requested_type == STATUS ? STATUS : DATA;
}

static void choose_lengths(struct model_header *header, struct cursor *script)
{
    size_t len = script_read_size(script, 20);
    size_t excess = script_should_inject_fault(script);
    if (header->type == BULK_PROBE)
        len = PROBE_MAX_BYTES - excess;
    if (is_write_notification(header) && peer.dut_buffer.state == BUFFER_GRANTED) {
        size_t max_len = peer.dut_buffer.size / 4 - peer.tag_size;
        size_t position = script_read_size(script, 21);
        len = excess && position % 4 == 0 ? max_len + 1 : min(len, max_len);
        size_t last = peer.dut_buffer.size - len - peer.tag_size;
        header->position = (uint32_t)(excess && len <= max_len ? last + 1 : min(position, last));
    } else if (header->type == REQUEST) {
        len = min(len * 64, BUFFER_MAX);
    } else if (header->type == GRANT) {
        len = len < 4 ? 0 : BUFFER_MIN - excess + (len % 2 == 0 ? 0 : len * 2000);
    } else if (header->type == PROBE && !peer.is_validated) {
        len = excess ? len % SLOT_SIZE : probe_lengths[peer.next_probe];
        header->offset = peer.dut_seed;
    } else {
        len = min(len, SLOT_SIZE - HEADER_SIZE - peer.tag_size + excess);
    }
    header->len = (uint32_t)len;
}

static void send_from_script(struct cursor *script, uint8_t requested_type)
{
    struct model_header header;
    uint8_t filler = cursor_read_u8(script);
    sequence_write(filler, 0, (uint8_t *)&header, sizeof header);
    header.type =
        script_should_inject_fault(script) ? requested_type : get_valid_type(requested_type);
    choose_lengths(&header, script);
    for (size_t i = 0; i < 2; i++)
        header.returned[i] = filler % 4 == 0 ? peer.from_dut[i].returned : peer.from_dut[i].used;

    enum message_corruption corruption = CORRUPT_NOTHING;
    if (script_should_inject_fault(script)) {
        corruption = script_read_choice(script, CORRUPT_COUNT);
        if (corruption == CORRUPT_NOTHING)
            header.returned[filler % 2] += (uint32_t)script_read_delta(script);
    }
    send_message(&header, corruption, cursor_read_u16(script));
}

static void flush_dut(void)
{
    peer.owner.transport->ops->flush(peer.owner.transport);
    run_until_idle();
}

static void tick_dut(size_t requested_bytes)
{
    struct transport *transport = peer.owner.transport;
    transport->ops->tick(transport);
    transport->ops->fit_replay_capacity(transport, requested_bytes);
}

/* With enough payload, the DUT requests a write buffer and writes to it. */
static void send_from_dut(struct cursor *script)
{
    struct transport *transport = peer.owner.transport;
    size_t len = KIB(1) * script_read_size(script, 7);
    size_t rounds = script_read_choice(script, 12);
    for (size_t round = 1; round <= rounds && !peer.owner.failed; round++) {
        for (size_t i = 0; i < 3; i++) {
            peer.dut_sent_bytes += transport->ops->send(transport, peer.dut_sent_bytes,
                                                        transport->setup.replay.memory, len);
        }
        if (round % 4 == 0)
            tick_dut(2 * REPLAY_MEMORY_MIN);
        flush_dut();
        send_from_script(script, GRANT);
    }
}

static void run_step(struct cursor *script)
{
    unsigned step = script_read_choice(script, 8);
    if (step < 6 || !peer.is_validated) {
        send_from_script(script, (uint8_t)script_read_choice(script, TYPE_END + 1));
    } else if (step == 6) {
        size_t requested_bytes = script_read_size(script, 19);
        for (size_t ticks = 1 + script_read_choice(script, 2) * 20; ticks > 0; ticks--)
            tick_dut(requested_bytes);
    } else {
        send_from_dut(script);
    }
    /* Without a flush the DUT returns no credits, so the fuzzer can exhaust them. */
    if (step > 0)
        flush_dut();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const struct rdma_settings settings = {.gid_index = -1,
                                                  .ack_timeout_us = 100000,
                                                  .slots = SLOTS,
                                                  .slot_bytes = SLOT_SIZE,
                                                  .bulk = true};
    static struct loop loop;
    if (loop.base == nullptr)
        loop_init(&loop, event_base_new(), 0);
    struct cursor script = cursor_from_bytes(data, size);
    unsigned mode = cursor_read_u8(&script);
    struct budget pin_budget = {.limit = (mode & 4) != 0 ? MIB(1) : MIB(16)};

    memset(&peer, 0, sizeof peer);
    fake_reset(mode, &model_rxe, 1);
    fake.external_peer = on_sent;
    transport_owner_start(&peer.owner, &loop, mode & 1,
                          (mode & 2) != 0 ? ENCRYPT_ALL : ENCRYPT_NOTHING);
    peer.tx_aead = transport_owner_create_peer_aead(&peer.owner);
    peer.rx_aead = transport_owner_create_peer_aead(
        &(struct transport_owner){.setup = {.secret = peer.owner.setup.secret,
                                            .is_initiator = !peer.owner.setup.is_initiator}});
    peer.tag_size = peer.tx_aead != nullptr ? AEAD_TAG_SIZE : 0;
    struct qp_quota quota;
    qp_quota_init(&quota, &pin_budget);
    struct transport_driver *driver = rdma_driver_new(&loop, &settings, &quota);
    echo_connect(&peer.owner, driver, run_until_idle);
    while (script_has_input(&script) && !peer.owner.failed)
        run_step(&script);

    transport_owner_stop(&peer.owner);
    driver->destroy(driver);
    aead_free(peer.tx_aead);
    aead_free(peer.rx_aead);
    fuzz_require(budget_get_used(&pin_budget) == 0 && fake.live_objects == 0);
    return 0;
}
