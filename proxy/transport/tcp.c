#include "transport/tcp.h"

#include "crypto/aead.h"
#include "net/socket.h"

#include <errno.h>
#include <event2/event.h>
#include <stdlib.h>
#include <unistd.h>

constexpr size_t HEADER_SIZE = 24;
constexpr size_t PAYLOAD_MAX = KIB(128);
constexpr size_t RECORD_MAX = HEADER_SIZE + PAYLOAD_MAX + AEAD_TAG_SIZE;
constexpr size_t RECORDS_PER_WRITE = 4;

constexpr size_t INPUT_SIZE = 3 * RECORD_MAX;

/* Payload uses at most one record of the output buffer; the remainder is for control messages. */
constexpr size_t OUTPUT_SIZE = RECORD_MAX + KIB(64);

/* Without MSG_EOR, the kernel appends to its last segment up to this size despite
 * TCP_NOTSENT_LOWAT. */
constexpr size_t SEGMENT_MAX = KIB(64);

/* Each further PARTIAL_INPUT_BYTES of an incomplete record sets has_partial_input. Those bytes
 * cannot be authenticated yet, so a single one must not keep the link alive. */
constexpr size_t PARTIAL_INPUT_BYTES = KIB(1);

enum record_flag : uint8_t {
    RECORD_CONTROL = 1,
    RECORD_KEY_PHASE = 2
};

/* A thread's unused buffers of one size. A connection holds a buffer only while it contains data.
 */
struct tcp_buffer_pool {
    size_t buffer_size, count;
    uint8_t *buffers[4];
};

/* The data is at [start, end). `bytes` is nullptr while there is none. */
struct tcp_buffer {
    uint8_t *bytes;
    size_t start, end;
};

struct tcp_transport {
    struct transport transport;
    int fd;
    struct event *readable, *writable;
    struct loop_task flush_task;
    struct aead *tx_aead, *rx_aead;
    struct tcp_buffer in, out;
    size_t payload_max; /* of outgoing records */
    int send_flags;
    int write_error; /* reported only after the remaining input, which may contain a CLOSE message
                      */
    bool blocked;    /* the socket's send buffer is full */
};

static thread_local struct tcp_buffer_pool input_pool = {.buffer_size = INPUT_SIZE};
static thread_local struct tcp_buffer_pool output_pool = {.buffer_size = OUTPUT_SIZE};
static thread_local size_t transport_count; /* the last transport empties the pools */

/* Returns nullptr when out of memory. */
static uint8_t *pool_acquire(struct tcp_buffer_pool *pool)
{
    return pool->count > 0 ? pool->buffers[--pool->count] : malloc(pool->buffer_size);
}

/* Accepts nullptr. */
static void pool_release(struct tcp_buffer_pool *pool, uint8_t *bytes)
{
    if (bytes != nullptr && pool->count < COUNT_OF(pool->buffers))
        pool->buffers[pool->count++] = bytes;
    else
        free(bytes);
}

static bool pool_preallocate(struct tcp_buffer_pool *pool)
{
    pool_release(pool, pool_acquire(pool));
    return pool->count > 0;
}

static void pool_clear(struct tcp_buffer_pool *pool)
{
    while (pool->count > 0)
        free(pool_acquire(pool));
}

static struct tcp_transport *tcp_from_transport(struct transport *transport)
{
    return container_of(transport, struct tcp_transport, transport);
}

static void fail_transport(struct tcp_transport *tcp, enum transport_failure failure, int code,
                           const char *text)
{
    struct error err;
    error_set(&err, code, "%s", text);
    event_del(tcp->readable);
    event_del(tcp->writable);
    transport_fail(&tcp->transport, failure, &err);
}

static void compact_buffer(struct tcp_buffer *buffer)
{
    memmove(buffer->bytes, buffer->bytes + buffer->start, buffer->end - buffer->start);
    buffer->end -= buffer->start;
    buffer->start = 0;
}

static bool acquire_buffer(struct tcp_transport *tcp, struct tcp_buffer *buffer,
                           struct tcp_buffer_pool *pool)
{
    if (buffer->bytes == nullptr)
        buffer->bytes = pool_acquire(pool);
    if (buffer->bytes == nullptr)
        fail_transport(tcp, TRANSPORT_LOST, ENOMEM,
                       "cannot allocate a buffer for the TCP connection");
    return buffer->bytes != nullptr;
}

static void release_buffer_if_empty(struct tcp_buffer *buffer, struct tcp_buffer_pool *pool)
{
    if (buffer->start < buffer->end)
        return;
    pool_release(pool, buffer->bytes);
    *buffer = (struct tcp_buffer){};
}

static bool is_encrypted(const struct tcp_transport *tcp, uint8_t flags)
{
    return tcp->tx_aead != nullptr &&
           (tcp->transport.setup.encrypt || (flags & RECORD_CONTROL) != 0);
}

static void encode_header(struct tcp_transport *tcp, uint8_t *buffer, uint8_t flags,
                          uint64_t offset, size_t len)
{
    const struct transport_status *status = &tcp->transport.status;
    struct writer out = writer_from_buffer(buffer, HEADER_SIZE);
    writer_put_u8(&out, flags);
    writer_put_u8(&out, status->ping);
    writer_put_u8(&out, status->pong);
    writer_put_u8(&out, 0);
    writer_put_u32(&out, (uint32_t)len);
    writer_put_u64(&out, status->acked);
    writer_put_u64(&out, offset);
    if ((flags & RECORD_CONTROL) == 0)
        tcp->transport.status_pending = false;
}

/* Returns how many of the `total` bytes were written. After an error it discards them all. */
static size_t write_vectors(struct tcp_transport *tcp, struct iovec *vectors, size_t count,
                            size_t total)
{
    if (tcp->write_error != 0)
        return total;
    struct msghdr message = {.msg_iov = vectors, .msg_iovlen = count};
    ssize_t written = sendmsg(tcp->fd, &message, tcp->send_flags);
    if (written < 0 && !socket_would_block()) {
        tcp->write_error = errno;
        return total;
    }
    if (written < (ssize_t)total) {
        tcp->blocked = true;
        event_add(tcp->writable, nullptr);
    }
    return written < 0 ? 0 : (size_t)written;
}

static void write_output(struct tcp_transport *tcp)
{
    struct tcp_buffer *out = &tcp->out;
    if (out->start == out->end || tcp->blocked)
        return;
    struct iovec pending = {out->bytes + out->start, out->end - out->start};
    out->start += write_vectors(tcp, &pending, 1, pending.iov_len);
    release_buffer_if_empty(out, &output_pool);
}

static void append_record(struct tcp_transport *tcp, uint8_t flags, uint64_t offset,
                          const uint8_t *data, size_t len)
{
    bool encrypted = is_encrypted(tcp, flags);
    size_t size = HEADER_SIZE + len + (encrypted ? AEAD_TAG_SIZE : 0);
    if (!acquire_buffer(tcp, &tcp->out, &output_pool))
        return;
    if (tcp->out.end + size > OUTPUT_SIZE)
        compact_buffer(&tcp->out);
    if (tcp->out.end + size > OUTPUT_SIZE) {
        fail_transport(tcp, TRANSPORT_LOST, 0, "the peer does not read its TCP connection");
        return;
    }
    uint8_t *buffer = tcp->out.bytes + tcp->out.end;
    flags |= encrypted && aead_get_key_phase(tcp->tx_aead) ? RECORD_KEY_PHASE : 0;
    encode_header(tcp, buffer, flags, offset, len);

    struct iovec header = {buffer, HEADER_SIZE};
    if (encrypted && !aead_encrypt(tcp->tx_aead, header, data, len, buffer + HEADER_SIZE)) {
        fail_transport(tcp, TRANSPORT_LOST, 0, "cannot encrypt a message");
        return;
    }
    if (!encrypted && len > 0)
        memcpy(buffer + HEADER_SIZE, data, len);
    tcp->out.end += size;
}

static size_t send_encrypted(struct tcp_transport *tcp, uint64_t offset, const uint8_t *data,
                             size_t len)
{
    size_t accepted = 0;
    while (accepted < len && !tcp->blocked && !tcp->transport.failed) {
        size_t step = min(len - accepted, tcp->payload_max);
        append_record(tcp, 0, offset + accepted, data + accepted, step);
        write_output(tcp);
        accepted += step;
    }
    return accepted;
}

/* Writes directly from the replay log. Only the remainder of a partly written record is copied. */
static size_t send_plaintext(struct tcp_transport *tcp, uint64_t offset, const uint8_t *data,
                             size_t len)
{
    uint8_t headers[RECORDS_PER_WRITE][HEADER_SIZE];
    struct iovec vectors[2 * RECORDS_PER_WRITE];
    size_t count = 0;
    size_t total = 0;
    for (size_t start = 0; start < len && count < COUNT_OF(vectors); start += tcp->payload_max) {
        size_t step = min(len - start, tcp->payload_max);
        encode_header(tcp, headers[count / 2], 0, offset + start, step);
        vectors[count] = (struct iovec){headers[count / 2], HEADER_SIZE};
        vectors[count + 1] = (struct iovec){(void *)(data + start), step};
        count += 2;
        total += HEADER_SIZE + step;
    }

    size_t written = write_vectors(tcp, vectors, count, total);
    size_t accepted = 0;
    /* Even vectors are headers and odd ones payload. The first record is always accepted, and a
     * later one only if the socket took part of it. */
    for (size_t i = 0; i < count && (i == 0 || i % 2 == 1 || written > 0); i++) {
        size_t skip = min(written, vectors[i].iov_len);
        size_t remaining = vectors[i].iov_len - skip;
        if (remaining > 0)
            memcpy(tcp->out.bytes + tcp->out.end, (uint8_t *)vectors[i].iov_base + skip, remaining);
        tcp->out.end += remaining;
        written -= skip;
        accepted += i % 2 == 1 ? vectors[i].iov_len : 0;
    }
    return accepted;
}

static size_t tcp_send(struct transport *transport, uint64_t offset, const uint8_t *data,
                       size_t len)
{
    struct tcp_transport *tcp = tcp_from_transport(transport);
    if (transport->failed)
        return 0;
    write_output(tcp);
    if (is_encrypted(tcp, 0))
        return send_encrypted(tcp, offset, data, len);
    if (!acquire_buffer(tcp, &tcp->out, &output_pool))
        return 0;
    size_t accepted = 0;
    while (accepted < len && !tcp->blocked)
        accepted += send_plaintext(tcp, offset + accepted, data + accepted, len - accepted);
    release_buffer_if_empty(&tcp->out, &output_pool);
    return accepted;
}

static void tcp_flush(struct transport *transport)
{
    struct tcp_transport *tcp = tcp_from_transport(transport);
    if (!transport->failed && transport->status_pending && !tcp->blocked)
        append_record(tcp, 0, 0, nullptr, 0);
    if (!transport->failed)
        write_output(tcp);
}

static void on_flush_task(struct loop_task *task)
{
    tcp_flush(&container_of(task, struct tcp_transport, flush_task)->transport);
}

static void tcp_send_control(struct transport *transport, const void *message, size_t len)
{
    if (transport->failed)
        return;
    append_record(tcp_from_transport(transport), RECORD_CONTROL, 0, message, len);
    loop_defer_task(transport->setup.loop, &tcp_from_transport(transport)->flush_task);
}

static void on_writable(evutil_socket_t, short, void *user)
{
    struct tcp_transport *tcp = user;
    struct transport *transport = &tcp->transport;
    tcp->blocked = false;
    tcp_flush(transport);
    if (!transport->failed && !tcp->blocked)
        transport->setup.events->on_writable(transport->setup.user, transport);
}

/* Returns false if the next record is incomplete, or the transport has failed. */
static bool handle_record(struct tcp_transport *tcp)
{
    uint8_t *record = tcp->in.bytes + tcp->in.start;
    struct cursor in = cursor_from_bytes(record, tcp->in.end - tcp->in.start);
    struct transport_message message = {.data = record + HEADER_SIZE};
    uint8_t flags = cursor_read_u8(&in);
    message.status.ping = cursor_read_u8(&in);
    message.status.pong = cursor_read_u8(&in);
    (void)cursor_read_u8(&in);
    message.len = cursor_read_u32(&in);
    message.status.acked = cursor_read_u64(&in);
    message.offset = cursor_read_u64(&in);
    if (in.failed)
        return false;

    /* An invalid encrypted record may come from an attacker, so it closes only the connection. */
    bool encrypted = is_encrypted(tcp, flags);
    if (message.len > ((flags & RECORD_CONTROL) != 0 ? TRANSPORT_CONTROL_MAX : PAYLOAD_MAX)) {
        fail_transport(tcp, encrypted ? TRANSPORT_AUTH_FAILED : TRANSPORT_PROTOCOL_ERROR, 0,
                       "a TCP record is too long");
        return false;
    }
    size_t body_len = message.len + (encrypted ? AEAD_TAG_SIZE : 0);
    if (in.remaining < body_len)
        return false;
    if (encrypted && !aead_decrypt(tcp->rx_aead, (flags & RECORD_KEY_PHASE) != 0,
                                   (struct iovec){record, HEADER_SIZE}, message.data, message.len,
                                   record + HEADER_SIZE)) {
        fail_transport(tcp, TRANSPORT_AUTH_FAILED, 0, "a TCP record failed authentication");
        return false;
    }

    tcp->in.start += HEADER_SIZE + body_len;
    struct transport *transport = &tcp->transport;
    if ((flags & RECORD_CONTROL) != 0)
        transport->setup.events->on_control(transport->setup.user, transport,
                                            cursor_from_bytes(message.data, message.len));
    else
        transport->setup.events->on_message(transport->setup.user, transport, &message);
    return !transport->failed;
}

static void read_input(struct tcp_transport *tcp)
{
    struct tcp_buffer *in = &tcp->in;
    ssize_t received = recv(tcp->fd, in->bytes + in->end, INPUT_SIZE - in->end, 0);
    if (received < 0 && socket_would_block())
        return;
    if (received <= 0) {
        int code = received < 0 ? errno : tcp->write_error;
        code = code == EPIPE ? 0 : code;
        fail_transport(tcp, code == ECONNRESET ? TRANSPORT_RESET : TRANSPORT_LOST, code,
                       code == 0 ? "the peer closed the TCP connection" : "TCP connection lost");
        return;
    }
    in->end += (size_t)received;
    while (handle_record(tcp))
        continue;
    size_t partial_len = in->end - in->start;
    tcp->transport.has_partial_input |=
        partial_len >= PARTIAL_INPUT_BYTES && partial_len % PARTIAL_INPUT_BYTES < (size_t)received;
    if (INPUT_SIZE - in->start < RECORD_MAX)
        compact_buffer(in);
}

static void on_readable(evutil_socket_t, short, void *user)
{
    struct tcp_transport *tcp = user;
    if (!acquire_buffer(tcp, &tcp->in, &input_pool))
        return;
    read_input(tcp);
    release_buffer_if_empty(&tcp->in, &input_pool);
}

static void tcp_limit_burst(struct transport *transport, size_t burst_bytes)
{
    struct tcp_transport *tcp = tcp_from_transport(transport);
    tcp->payload_max = min(2 * burst_bytes, PAYLOAD_MAX);
    tcp->send_flags = MSG_NOSIGNAL | (burst_bytes < SEGMENT_MAX ? MSG_EOR : 0);
    socket_set_notsent_lowat(tcp->fd, burst_bytes);
}

static void tcp_destroy(struct transport *transport)
{
    struct tcp_transport *tcp = tcp_from_transport(transport);
    if (tcp->out.end > tcp->out.start)
        (void)send(tcp->fd, tcp->out.bytes + tcp->out.start, tcp->out.end - tcp->out.start,
                   MSG_NOSIGNAL);
    loop_cancel_task(&tcp->flush_task);
    if (tcp->readable != nullptr)
        event_free(tcp->readable);
    if (tcp->writable != nullptr)
        event_free(tcp->writable);
    /* Send the FIN first, because close() with unread input sends a reset. */
    socket_set_reset_on_close(tcp->fd, false);
    shutdown(tcp->fd, SHUT_WR);
    close(tcp->fd);
    aead_free(tcp->tx_aead);
    aead_free(tcp->rx_aead);
    pool_release(&input_pool, tcp->in.bytes);
    pool_release(&output_pool, tcp->out.bytes);
    if (--transport_count == 0) {
        pool_clear(&input_pool);
        pool_clear(&output_pool);
    }
    free(tcp);
}

static bool start_transport(struct tcp_transport *tcp, const struct transport_setup *setup,
                            struct error *err)
{
    struct event_base *base = setup->loop->base;
    bool has_buffers =
        transport_count++ > 0 || (pool_preallocate(&input_pool) && pool_preallocate(&output_pool));
    tcp->readable = event_new(base, tcp->fd, EV_READ | EV_PERSIST, on_readable, tcp);
    tcp->writable = event_new(base, tcp->fd, EV_WRITE, on_writable, tcp);
    if (!has_buffers || tcp->readable == nullptr || tcp->writable == nullptr ||
        event_add(tcp->readable, nullptr) != 0)
        return error_set(err, ENOMEM, "cannot set up the TCP connection");
    if (setup->secret == nullptr)
        return true;
    return transport_create_aeads(setup, &tcp->tx_aead, &tcp->rx_aead, err);
}

struct transport *tcp_transport_new(const struct transport_setup *setup, int fd, struct error *err)
{
    static const struct transport_ops ops = {
        .send = tcp_send,
        .flush = tcp_flush,
        .send_control = tcp_send_control,
        .fit_replay_capacity = transport_fit_unpinned_replay,
        .limit_burst = tcp_limit_burst,
        .destroy = tcp_destroy,
    };
    struct tcp_transport *tcp = calloc(1, sizeof *tcp);
    if (tcp == nullptr) {
        close(fd);
        error_set(err, ENOMEM, "cannot set up the TCP connection");
        return nullptr;
    }
    transport_init(&tcp->transport, &ops, TRANSPORT_TCP, setup);
    loop_task_init(&tcp->flush_task, on_flush_task);
    tcp->fd = fd;
    tcp->payload_max = PAYLOAD_MAX;
    tcp->send_flags = MSG_NOSIGNAL;
    socket_set_reset_on_close(fd, true);
    if (start_transport(tcp, setup, err))
        return &tcp->transport;
    tcp_destroy(&tcp->transport);
    return nullptr;
}
