/* Acts as the peer of a UD transport (the DUT) in either role, on the verbs double. The DUT must
 * process every packet that is valid under docs/protocol.md, and drop and count any other. For all
 * inputs, it must send the correct bytes and stay within the window. */
#include "../verbs/double/fake_blocking_pool.h"
#include "../verbs/worker.h"
#include "crypto/aead.h"
#include "echo_params.h"
#include "fuzz.h"
#include "mux/mux.h"
#include "rdma/common/probe.h"
#include "rdma/common/qp_params.h"
#include "rdma/ud/ud_packet.h"
#include "script.h"
#include "support/transport_owner.h"

constexpr int BODY_MAX = 4096;
constexpr int SHORT_PROBE_BYTES = 8;
constexpr int REPLAY_WINDOW = 64;
constexpr size_t REPLAY_BYTES = KIB(128);
constexpr int STORED_PACKETS = 4;
constexpr int ACK_DELAY_MS = 20; /* the maximum in docs/protocol.md */
constexpr int TIMEOUT_MAX_MS = 500;
constexpr uint64_t BLACK_HOLE_TIMEOUT_NS = 5'000'000'000;

struct model_segment {
    bool present;
    uint64_t offset;
    size_t len;
    uint8_t body[BODY_MAX];
};

/* A packet that is stored, so that it can be delivered late or twice. */
struct stored_packet {
    size_t len; /* of `wire`; 0 for none */
    uint8_t plaintext[UD_PACKET_HEADER_SIZE + BODY_MAX], wire[UD_PACKET_HEADER_SIZE + BODY_MAX];
    bool is_tampered;
};

static struct {
    struct verbs_worker worker;
    struct transport_owner owner; /* owns the DUT */
    struct packet_aead tx_aead, rx_aead;
    size_t mtu, tag_size;
    uint64_t flow_id, last_number;
    uint32_t last_segment;

    /* The model of the DUT's receive state. */
    uint64_t largest_packet, seen[REPLAY_WINDOW], dropped;
    uint32_t next_segment;
    struct transport_status status;
    uint16_t generation;
    bool has_previous_key, short_echoed, long_echoed, is_validated;

    /* The model of the DUT's send state, from the packets that it sent. */
    uint64_t dut_last_packet, dut_seed, dut_offset, dut_offsets[UD_WINDOW_SEGMENTS];
    uint64_t dut_end_offsets[UD_WINDOW_SEGMENTS], dut_acked_offset;
    uint32_t dut_first_segment, dut_next_segment, dut_ack_next_segment;
} peer;

static struct model_segment out_of_order[UD_WINDOW_SEGMENTS];
static struct stored_packet stored_packets[STORED_PACKETS];

static size_t get_max_body_bytes(void)
{
    return peer.mtu - UD_PACKET_HEADER_SIZE - peer.tag_size;
}

/* Checks of the DUT's packets */

static void check_ack(const struct ud_ack *ack)
{
    fuzz_require(ack->largest_packet <= peer.largest_packet &&
                 ack->next_segment <= peer.next_segment);
    for (uint32_t bit = 0; bit < UD_WINDOW_SEGMENTS; bit++) {
        uint32_t number = ack->next_segment + 1 + bit;
        if ((ack->sack_bitmap >> bit & 1) != 0)
            fuzz_require(number < peer.next_segment ||
                         out_of_order[number % UD_WINDOW_SEGMENTS].present);
    }
}

static void check_segment(const struct ud_packet *packet, const uint8_t *body, size_t len)
{
    uint64_t *offset = &peer.dut_offsets[packet->segment % UD_WINDOW_SEGMENTS];
    fuzz_require(packet->segment <= peer.dut_next_segment);
    fuzz_require(packet->segment - peer.dut_first_segment < UD_WINDOW_SEGMENTS);
    if (packet->segment == peer.dut_next_segment) {
        peer.dut_next_segment++;
        *offset = packet->offset;
        peer.dut_end_offsets[packet->segment % UD_WINDOW_SEGMENTS] = packet->offset + len;
    }
    fuzz_require(len > 0 && packet->offset == *offset && sequence_matches(0, *offset, body, len));
}

static void on_sent(const struct ibv_send_wr *request, const uint8_t *bytes, size_t len)
{
    uint8_t copy[BODY_MAX];
    uint8_t *body = copy + UD_PACKET_HEADER_SIZE;
    struct ud_packet packet;
    fuzz_require(request->opcode == IBV_WR_SEND && len <= peer.mtu);
    struct cursor in = cursor_from_bytes(memcpy(copy, bytes, len), len);
    fuzz_require(ud_packet_decode(&in, &packet) && in.remaining >= peer.tag_size);
    fuzz_require(packet.number == ++peer.dut_last_packet); /* it is the nonce */
    size_t body_len = in.remaining - peer.tag_size;
    if (peer.tag_size > 0)
        fuzz_require(packet_aead_decrypt(&peer.rx_aead, packet.key_generation, packet.number,
                                         (struct iovec){copy, UD_PACKET_HEADER_SIZE}, body,
                                         body_len));
    check_ack(&packet.ack);
    peer.dut_ack_next_segment = packet.ack.next_segment;
    if (packet.type == UD_PACKET_DATA)
        check_segment(&packet, body, body_len);
    else if (packet.type == UD_PACKET_PROBE)
        peer.dut_seed = packet.offset;
}

static void run_until_idle(void)
{
    for (int iterations = 0;; iterations++) {
        fuzz_require(iterations < 1000);
        size_t progress = fake_get_progress();
        bool made_progress = fake_run_step();
        bool is_idle = verbs_worker_run_iteration(&peer.worker);
        if (is_idle && !made_progress && fake_get_progress() == progress && !fake_pool_has_tasks())
            return;
    }
}

static void flush_dut(void)
{
    struct transport *transport = peer.owner.transport;
    transport->ops->flush(transport);
    run_until_idle();
    for (uint32_t number = peer.dut_first_segment; number != peer.dut_next_segment; number++)
        fuzz_require(transport->min_referenced_offset <=
                     peer.dut_offsets[number % UD_WINDOW_SEGMENTS]);
    fuzz_require(peer.dut_first_segment != peer.dut_next_segment ||
                 transport->min_referenced_offset == UINT64_MAX);
}

/* The expected effect of a packet on the DUT */

static bool is_valid_packet(const struct ud_packet *packet, size_t len)
{
    if (packet->number == 0 || packet->type < UD_PACKET_DATA || packet->type > UD_PACKET_PROBE ||
        (packet->type == UD_PACKET_STATUS) != (len == 0) || len > get_max_body_bytes())
        return false;
    if (packet->number <= peer.largest_packet)
        return peer.largest_packet - packet->number < REPLAY_WINDOW &&
               peer.seen[packet->number % REPLAY_WINDOW] != packet->number;
    return packet->ack.largest_packet <= peer.dut_last_packet &&
           packet->ack.next_segment >= peer.dut_first_segment &&
           packet->ack.next_segment <= peer.dut_next_segment;
}

static bool select_key(uint16_t generation)
{
    int distance = generation - peer.generation;
    if (peer.tag_size == 0 || distance == 0)
        return true;
    if (distance < 0 || distance > PACKET_AEAD_MAX_GENERATION_GAP)
        return distance == -1 && peer.has_previous_key;
    peer.generation = generation;
    peer.has_previous_key = distance == 1;
    return true;
}

static void expect_message(struct buffer *transcript, uint64_t offset, const uint8_t *data,
                           size_t len)
{
    transcript_add_message(transcript,
                           &(struct transport_message){
                               .status = peer.status, .offset = offset, .data = data, .len = len});
}

static void expect_segments(struct buffer *transcript, const struct ud_packet *packet,
                            const uint8_t *body, size_t len)
{
    struct model_segment *segment = &out_of_order[packet->segment % UD_WINDOW_SEGMENTS];
    if (packet->segment - peer.next_segment < UD_WINDOW_SEGMENTS && !segment->present) {
        segment->present = true;
        segment->offset = packet->offset;
        segment->len = len;
        memcpy(segment->body, body, len);
    }
    if (packet->segment != peer.next_segment)
        expect_message(transcript, 0, body, 0);
    for (; (segment = &out_of_order[peer.next_segment % UD_WINDOW_SEGMENTS])->present;
         peer.next_segment++) {
        expect_message(transcript, segment->offset, segment->body, segment->len);
        segment->present = false;
    }
}

static void expect_packet(struct buffer *transcript, const struct ud_packet *packet,
                          const uint8_t *body, size_t len)
{
    if (!peer.is_validated && packet->type != UD_PACKET_PROBE)
        return;
    peer.seen[packet->number % REPLAY_WINDOW] = packet->number;
    if (packet->number > peer.largest_packet) {
        peer.largest_packet = packet->number;
        peer.status = packet->status;
        for (; peer.dut_first_segment != packet->ack.next_segment; peer.dut_first_segment++)
            peer.dut_acked_offset =
                peer.dut_end_offsets[peer.dut_first_segment % UD_WINDOW_SEGMENTS];
    }
    if (packet->type == UD_PACKET_DATA) {
        expect_segments(transcript, packet, body, len);
    } else if (packet->type == UD_PACKET_STATUS) {
        expect_message(transcript, 0, body, 0);
    } else if (!peer.is_validated && rdma_probe_is_intact(peer.dut_seed, body, len)) {
        peer.short_echoed |= len == SHORT_PROBE_BYTES;
        peer.long_echoed |= len == get_max_body_bytes();
        peer.is_validated = peer.short_echoed && peer.long_echoed;
    }
}

static bool is_accepted(const struct stored_packet *stored, struct ud_packet *packet,
                        size_t *body_len)
{
    if (stored->is_tampered || stored->len < UD_PACKET_HEADER_SIZE + peer.tag_size)
        return false;
    struct cursor in = cursor_from_bytes(stored->plaintext, UD_PACKET_HEADER_SIZE);
    bool decoded = ud_packet_decode(&in, packet);
    *body_len = stored->len - UD_PACKET_HEADER_SIZE - peer.tag_size;
    bool is_valid = is_valid_packet(packet, *body_len);
    fuzz_require(decoded || !is_valid);
    return is_valid ? select_key(packet->key_generation) : false;
}

static void deliver_packet(const struct stored_packet *stored)
{
    struct transport_owner *owner = &peer.owner;
    struct buffer expected = {};
    struct ud_packet packet;
    size_t body_len = 0;
    if (ud_packet_peek_flow_id(stored->wire, stored->len) == peer.flow_id) {
        if (is_accepted(stored, &packet, &body_len))
            expect_packet(&expected, &packet, stored->plaintext + UD_PACKET_HEADER_SIZE, body_len);
        else
            peer.dropped++;
    }
    fake_inject_send(stored->wire, stored->len);
    run_until_idle();
    if (owner->failed) { /* allowed only if the acks keep reporting one segment as lost */
        fuzz_require(fake.current_host->now_ns >= BLACK_HOLE_TIMEOUT_NS &&
                     strstr(owner->err.text, "MTU") != nullptr);
        buffer_free(&expected);
        return;
    }
    transport_owner_assert_received(owner, &expected);
    fuzz_require(owner->counters.dropped_packets == peer.dropped);
    fuzz_require(owner->ready == (peer.is_validated && owner->setup.is_initiator));
    flush_dut();
}

/* Packet generation */

static struct ud_packet make_packet(struct cursor *script)
{
    uint8_t filler = cursor_read_u8(script);
    uint32_t unacknowledged = peer.dut_next_segment - peer.dut_first_segment;
    struct ud_packet packet = {
        .flow_id = peer.flow_id,
        .type = filler % 4 == 0 ? UD_PACKET_STATUS : UD_PACKET_DATA,
        .requests_ack = (filler & 4) != 0,
        .status = {.acked = (uint64_t)filler << 8, .ping = filler, .pong = filler / 64},
        .ack = {.largest_packet =
                    peer.dut_last_packet - min(script_read_size(script, 3), peer.dut_last_packet),
                .next_segment = peer.dut_first_segment +
                                (uint32_t)min(script_read_size(script, 6), unacknowledged),
                .sack_bitmap = (uint64_t)cursor_read_u8(script) << filler % 57},
        .segment = (filler & 8) != 0 ? peer.next_segment : ++peer.last_segment,
        .offset = filler};
    packet.number = peer.last_number += 1 + (filler < 240 ? 0 : script_read_size(script, 6));
    if (filler % 32 == 1)
        packet.segment = peer.last_segment =
            peer.next_segment + (uint32_t)script_read_size(script, 6) - 1;
    if (!peer.is_validated || filler == 2)
        packet.type = filler < 224 ? UD_PACKET_PROBE : packet.type;
    return packet;
}

static size_t choose_body_len(struct cursor *script, const struct ud_packet *packet)
{
    size_t len = script_read_size(script, 12);
    if (script_should_inject_fault(script))
        return min(len, BODY_MAX - UD_PACKET_HEADER_SIZE - peer.tag_size);
    if (packet->type == UD_PACKET_PROBE)
        return peer.short_echoed ? get_max_body_bytes() : SHORT_PROBE_BYTES;
    return packet->type == UD_PACKET_STATUS ? 0 : min(len + 1, get_max_body_bytes());
}

static void encrypt_packet(struct stored_packet *stored, size_t len)
{
    struct cursor in = cursor_from_bytes(stored->plaintext, UD_PACKET_HEADER_SIZE);
    struct ud_packet packet;
    if (ud_packet_decode(&in, &packet) && packet.key_generation != peer.tx_aead.generation) {
        packet.key_generation = peer.tx_aead.generation;
        ud_packet_encode(&packet, stored->plaintext);
    }
    memcpy(stored->wire, stored->plaintext, UD_PACKET_HEADER_SIZE + len);
    stored->len = UD_PACKET_HEADER_SIZE + len + peer.tag_size;
    stored->is_tampered = false;
    if (peer.tag_size > 0)
        fuzz_require(packet_aead_encrypt(
            &peer.tx_aead, packet.number, (struct iovec){stored->wire, UD_PACKET_HEADER_SIZE},
            stored->plaintext + UD_PACKET_HEADER_SIZE, len, stored->wire + UD_PACKET_HEADER_SIZE));
}

/* A fault before encryption models a faulty peer; one after it models tampering in transit. */
static void generate_packet(struct cursor *script, struct stored_packet *stored)
{
    struct ud_packet packet = make_packet(script);
    size_t len = choose_body_len(script, &packet);
    ud_packet_encode(&packet, stored->plaintext);
    rdma_probe_fill_body(packet.type == UD_PACKET_PROBE ? peer.dut_seed : packet.number,
                         stored->plaintext + UD_PACKET_HEADER_SIZE, len);
    while (script_should_inject_fault(script)) {
        size_t index = script_read_choice(script, UD_PACKET_HEADER_SIZE + 1);
        stored->plaintext[index] ^= cursor_read_u8(script);
    }
    encrypt_packet(stored, len);
    if (!script_should_inject_fault(script))
        return;
    size_t index = cursor_read_u16(script) % stored->len;
    stored->is_tampered = peer.tag_size > 0;
    if (stored->is_tampered && script_read_choice(script, 2) == 0)
        stored->wire[index] ^= (uint8_t)(1 + script_read_choice(script, 255));
    else
        stored->len = index;
}

/* Advances the key generation by `count`, as if all packets under those keys were lost. */
static void skip_keys(size_t count)
{
    static uint8_t lost[KIB(20) + AEAD_TAG_SIZE];
    while (peer.tag_size > 0 && count-- > 0)
        fuzz_require(
            packet_aead_encrypt(&peer.tx_aead, 0, (struct iovec){lost, 1}, lost, KIB(20), lost));
}

/* Other steps */

static void send_from_dut(struct cursor *script)
{
    struct transport *transport = peer.owner.transport;
    const uint8_t *memory = transport->setup.replay.memory;
    if (script_should_inject_fault(script) || peer.dut_offset == REPLAY_BYTES) /* a rewind */
        peer.dut_offset /= 2;
    size_t len = min(1 + script_read_size(script, 16), REPLAY_BYTES - peer.dut_offset);
    peer.dut_offset +=
        transport->ops->send(transport, peer.dut_offset, memory + peer.dut_offset, len);
    transport->status.ping += script_should_inject_fault(script);
    flush_dut();
}

/* Checks that the DUT sends its delayed ack, and requests an overdue status. */
static void wait_ms(uint64_t ms)
{
    uint64_t number = peer.dut_last_packet;
    fake.current_host->now_ns += ms * 1000000;
    run_until_idle();
    fuzz_require(ms < ACK_DELAY_MS || peer.dut_ack_next_segment == peer.next_segment);
    if (ms >= TIMEOUT_MAX_MS && peer.dut_acked_offset >= MUX_ACK_BYTES &&
        peer.dut_acked_offset - MUX_ACK_BYTES >= peer.status.acked)
        fuzz_require(peer.dut_last_packet > number);
}

static void advance_time(struct cursor *script)
{
    for (unsigned times = 1 + script_read_choice(script, 4); times > 0; times--)
        wait_ms(script_read_size(script, 9));
    peer.owner.transport->ops->tick(peer.owner.transport);
}

static void run_step(struct cursor *script)
{
    uint8_t step = cursor_read_u8(script);
    struct stored_packet *stored = &stored_packets[step / 16 % STORED_PACKETS];
    step %= 16;
    if (step < 10) {
        generate_packet(script, stored);
        if (step < 8)
            deliver_packet(stored);
    } else if (step < 12) {
        deliver_packet(stored);
    } else if (step < 14 && peer.is_validated) {
        send_from_dut(script);
    } else if (step < 15) {
        advance_time(script);
    } else {
        skip_keys(script_should_inject_fault(script) ? PACKET_AEAD_MAX_GENERATION_GAP : 1);
    }
}

/* Acks every segment, but leaves the link-level `status.acked` at 0. */
static void acknowledge_all(void)
{
    struct ud_packet packet = {
        .flow_id = peer.flow_id,
        .number = ++peer.last_number,
        .type = UD_PACKET_STATUS,
        .status.pong = peer.owner.transport->status.ping,
        .ack = {.largest_packet = peer.dut_last_packet, .next_segment = peer.dut_next_segment}};
    ud_packet_encode(&packet, stored_packets->plaintext);
    encrypt_packet(stored_packets, 0);
    deliver_packet(stored_packets);
    if (!peer.owner.failed)
        wait_ms(TIMEOUT_MAX_MS);
}

static void connect_dut(struct transport_driver *driver)
{
    struct qp_params params;
    struct cursor encoded = echo_connect(&peer.owner, driver, run_until_idle);
    fuzz_require(qp_params_decode(encoded, &params, &peer.owner.err));
    peer.flow_id = params.flow_id;
}

static void start_run(unsigned mode)
{
    struct transport_owner *owner = &peer.owner;
    memset(&peer, 0, sizeof peer);
    for (size_t i = 0; i < UD_WINDOW_SEGMENTS; i++)
        out_of_order[i].present = false;
    for (size_t i = 0; i < STORED_PACKETS; i++)
        stored_packets[i].len = 0;
    fake_reset(mode, &model_rxe, 1);
    fake.external_peer = on_sent;
    verbs_worker_start(&peer.worker, &fake.hosts[0]);
    peer.worker.pinned.limit = KIB(512);
    peer.mtu = peer.worker.settings.mtu_bytes = (mode & 4) != 0 ? 4096 : QP_PARAMS_MTU_MIN;

    transport_owner_start(owner, &peer.worker.loop, mode & 1,
                          (mode & 2) != 0 ? ENCRYPT_ALL : ENCRYPT_NOTHING);
    sequence_write(0, 0, owner->setup.replay.memory, REPLAY_BYTES);
    struct transport_owner opposite = {
        .setup = {.secret = owner->setup.secret, .is_initiator = !owner->setup.is_initiator}};
    packet_aead_init(&peer.tx_aead, transport_owner_create_peer_aead(owner));
    packet_aead_init(&peer.rx_aead, transport_owner_create_peer_aead(&opposite));
    peer.tag_size = owner->setup.encrypt ? AEAD_TAG_SIZE : 0;
    peer.is_validated = !owner->setup.is_initiator;
    connect_dut(rdma_driver_get_ud_driver(verbs_worker_get_driver(&peer.worker)));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct cursor script = cursor_from_bytes(data, size);
    start_run(cursor_read_u8(&script));
    while (script_has_input(&script) && !peer.owner.failed)
        run_step(&script);
    if (!peer.owner.failed)
        acknowledge_all();
    transport_owner_stop(&peer.owner);
    verbs_worker_stop(&peer.worker);
    packet_aead_deinit(&peer.tx_aead);
    packet_aead_deinit(&peer.rx_aead);
    fuzz_require(fake.live_objects == 0);
    return 0;
}
