/* Feeds valid and corrupted records, split at any offset, to a tcp transport. It must deliver the
 * same messages, and fail in the same way, as a reference parser of docs/protocol.md on the whole
 * input. */
#include "fuzz.h"
#include "script.h"
#include "support/prng.h"
#include "support/transport_owner.h"
#include "transport/tcp.h"

#include <event2/event.h>
#include <sys/socket.h>
#include <unistd.h>

constexpr int HEADER_SIZE = 24;
constexpr size_t PAYLOAD_MAX = KIB(128);
constexpr int FLAG_CONTROL = 1;
constexpr int FLAG_KEY_PHASE = 2;

/* Large enough to make the transport compact its input buffer. */
constexpr size_t WIRE_SIZE = KIB(640);
constexpr int SPLIT_COUNT = 12;

static uint8_t wire_bytes[WIRE_SIZE];

static bool is_encrypted(enum encryption_mode mode, uint8_t flags)
{
    return mode == ENCRYPT_ALL || (mode == ENCRYPT_CONTROL && (flags & FLAG_CONTROL) != 0);
}

static void write_record(struct writer *wire, struct cursor *script, enum encryption_mode mode,
                         struct aead *aead)
{
    uint8_t flags = cursor_read_u8(script);
    bool control = (flags & FLAG_CONTROL) != 0;
    bool encrypted = is_encrypted(mode, flags);
    size_t len = script_read_size(script, control ? 11 : 17);
    len = min(len,
              (control ? TRANSPORT_CONTROL_MAX : PAYLOAD_MAX) + script_should_inject_fault(script));
    uint8_t *record =
        writer_reserve_bytes(wire, HEADER_SIZE + len + (encrypted ? AEAD_TAG_SIZE : 0));
    if (record == nullptr)
        return;

    uint8_t *payload = record + HEADER_SIZE;
    sequence_write(cursor_read_u8(script), 0, record, HEADER_SIZE + len);
    record[0] = encrypted ? (flags & (uint8_t)~FLAG_KEY_PHASE) |
                                (aead_get_key_phase(aead) ? FLAG_KEY_PHASE : 0)
                          : flags;
    struct writer length = writer_from_buffer(record + 4, 4);
    writer_put_u32(&length, (uint32_t)len);
    if (encrypted)
        fuzz_require(
            aead_encrypt(aead, (struct iovec){record, HEADER_SIZE}, payload, len, payload));
}

static size_t write_wire(struct cursor *script, enum encryption_mode mode, struct aead *aead)
{
    struct writer wire = writer_from_buffer(wire_bytes, sizeof wire_bytes);
    while (script_has_input(script) && !wire.failed) {
        if (!script_should_inject_fault(script)) {
            write_record(&wire, script, mode, aead);
            continue;
        }
        /* Changes a byte at `back` from the end, truncates there, or appends arbitrary bytes. */
        size_t back = min(script_read_size(script, 17), wire.len);
        size_t len = min(cursor_read_u8(script), script->remaining);
        if (len % 3 == 0 && back > 0)
            wire_bytes[wire.len - back] ^= cursor_read_u8(script);
        else if (len % 3 == 1)
            wire.len -= back;
        else if (!script->failed)
            writer_put_bytes(&wire, cursor_read_bytes(script, len), len);
    }
    return wire.len;
}

/* The reference parser. Returns the expected failure, which is TRANSPORT_LOST at the end of the
 * input. */
static enum transport_failure read_wire(struct cursor in, enum encryption_mode mode,
                                        struct aead *aead, struct buffer *transcript)
{
    static uint8_t plaintext[PAYLOAD_MAX];
    while (in.remaining >= HEADER_SIZE) {
        struct iovec header = {(void *)in.next, HEADER_SIZE};
        struct transport_message message;
        uint8_t flags = cursor_read_u8(&in);
        message.status.ping = cursor_read_u8(&in);
        message.status.pong = cursor_read_u8(&in);
        cursor_read_bytes(&in, 1);
        message.len = cursor_read_u32(&in);
        message.status.acked = cursor_read_u64(&in);
        message.offset = cursor_read_u64(&in);

        bool control = (flags & FLAG_CONTROL) != 0;
        bool encrypted = is_encrypted(mode, flags);
        if (message.len > (control ? TRANSPORT_CONTROL_MAX : PAYLOAD_MAX))
            return encrypted ? TRANSPORT_AUTH_FAILED : TRANSPORT_PROTOCOL_ERROR;
        message.data = cursor_read_bytes(&in, message.len + (encrypted ? AEAD_TAG_SIZE : 0));
        if (in.failed)
            break;
        if (encrypted) {
            bool phase = (flags & FLAG_KEY_PHASE) != 0;
            if (!aead_decrypt(aead, phase, header, message.data, message.len, plaintext))
                return TRANSPORT_AUTH_FAILED;
            message.data = plaintext;
        }
        if (control)
            transcript_add_control(transcript, message.data, message.len);
        else
            transcript_add_message(transcript, &message);
    }
    return TRANSPORT_LOST;
}

static void feed_transport(struct transport_owner *owner, int fd, size_t len,
                           const size_t write_sizes[SPLIT_COUNT])
{
    for (size_t position = 0, writes = 0; position < len && !owner->failed; writes++) {
        size_t step =
            writes < SPLIT_COUNT ? min(write_sizes[writes], len - position) : len - position;
        ssize_t done = send(fd, wire_bytes + position, step, 0);
        position += done > 0 ? (size_t)done : 0;
        run_loop_iteration(owner->setup.loop);
    }
    shutdown(fd, SHUT_WR);
    for (int iterations = 0; !owner->failed; iterations++) {
        fuzz_require(iterations < 10);
        run_loop_iteration(owner->setup.loop);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static struct loop loop;
    if (loop.base == nullptr)
        loop_init(&loop, event_base_new(), 0);
    struct cursor script = cursor_from_bytes(data, size);
    enum encryption_mode mode = script_read_choice(&script, ENCRYPTION_MODE_COUNT);
    struct prng prng = {cursor_read_u16(&script)};
    size_t write_sizes[SPLIT_COUNT];
    for (size_t i = 0; i < SPLIT_COUNT; i++)
        write_sizes[i] = prng_next_size(&prng, KIB(128));

    int fds[2];
    struct transport_owner owner;
    fuzz_require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds) == 0);
    transport_owner_start(&owner, &loop, false, mode);
    owner.transport = tcp_transport_new(&owner.setup, fds[0], &owner.err);
    fuzz_require(owner.transport != nullptr);

    struct aead *tx_aead = transport_owner_create_peer_aead(&owner);
    struct aead *rx_aead = transport_owner_create_peer_aead(&owner);
    struct buffer expected = {};
    size_t len = write_wire(&script, mode, tx_aead);
    enum transport_failure failure =
        read_wire(cursor_from_bytes(wire_bytes, len), mode, rx_aead, &expected);
    feed_transport(&owner, fds[1], len, write_sizes);
    transport_owner_assert_received(&owner, &expected);
    fuzz_require(owner.failure == failure);

    aead_free(tx_aead);
    aead_free(rx_aead);
    transport_owner_stop(&owner);
    close(fds[1]);
    return 0;
}
