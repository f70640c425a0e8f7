#include "transfer.h"

#include "wait_methods.h"

/* Bounds the duration of a large transfer. */
constexpr size_t CALL_COUNT_MAX = 64;

struct flag_choice {
    const char *name;
    size_t weight;
    int flags;
};

static const struct flag_choice write_flags[] = {
    {.name = "0", .weight = 100},
    {.name = "MSG_DONTWAIT", .weight = 100, .flags = MSG_DONTWAIT},
    {.name = "MSG_NOSIGNAL", .weight = 50, .flags = MSG_NOSIGNAL},
    {.name = "MSG_MORE", .weight = 50, .flags = MSG_MORE},
    {.name = "MSG_EOR", .weight = 20, .flags = MSG_EOR},
    {.name = "MSG_DONTROUTE", .weight = 1, .flags = MSG_DONTROUTE},
};

static const struct flag_choice read_flags[] = {
    {.name = "0", .weight = 100},
    {.name = "MSG_DONTWAIT", .weight = 100, .flags = MSG_DONTWAIT},
    {.name = "MSG_WAITALL", .weight = 70, .flags = MSG_WAITALL},
    {.name = "MSG_WAITALL|MSG_DONTWAIT", .weight = 20, .flags = MSG_WAITALL | MSG_DONTWAIT},
    {.name = "MSG_PEEK", .weight = 50, .flags = MSG_PEEK},
    {.name = "MSG_PEEK|MSG_DONTWAIT", .weight = 30, .flags = MSG_PEEK | MSG_DONTWAIT},
    {.name = "MSG_PEEK|MSG_WAITALL", .weight = 2, .flags = MSG_PEEK | MSG_WAITALL},
    {.name = "MSG_TRUNC", .weight = 2, .flags = MSG_TRUNC},
};

static struct transfer plan_transfer(struct endpoint *endpoint, size_t total_bytes, bool is_write)
{
    struct transfer transfer = {
        .endpoint = endpoint, .is_write = is_write, .total_bytes = total_bytes};
    transfer.fd = choose_descriptor(endpoint);
    transfer.call_bytes_max =
        is_one_in(3) ? max(choose_size(total_bytes), total_bytes / CALL_COUNT_MAX) : total_bytes;
    transfer.variant = is_write ? choose_write_variant() : choose_read_variant();
    transfer.wait_call = choose_wait_call();
    const struct flag_choice *choice = &write_flags[0];
    if (transfer.variant->has_flags)
        choice = is_write ? CHOOSE_ENTRY(write_flags) : CHOOSE_ENTRY(read_flags);
    transfer.flags = choice->flags;
    /* Such a call waits until the receive buffer holds all of its bytes. */
    if (transfer.flags == (MSG_PEEK | MSG_WAITALL) && total_bytes > UNREAD_BYTES_MAX)
        transfer.flags = MSG_PEEK;
    log_line("  socket %zu: %s of %zu bytes, %zu per call, flags %s, %s, waits with %s",
             get_index(endpoint), transfer.variant->name, total_bytes, transfer.call_bytes_max,
             choice->name, transfer_is_blocking(&transfer) ? "blocking" : "non-blocking",
             transfer.wait_call->name);
    return transfer;
}

struct transfer plan_write(struct endpoint *endpoint, size_t total_bytes)
{
    record_edge(get_peer(endpoint));
    return plan_transfer(endpoint, total_bytes, true);
}

struct transfer plan_read(struct endpoint *endpoint, size_t total_bytes)
{
    return plan_transfer(endpoint, total_bytes, false);
}

struct transfer plan_transfer_without_data(struct endpoint *endpoint, bool is_write)
{
    return plan_transfer(endpoint, 1, is_write);
}

bool transfer_is_blocking(const struct transfer *transfer)
{
    return !transfer->endpoint->is_nonblocking && (transfer->flags & MSG_DONTWAIT) == 0;
}

ssize_t transfer_call_once(const struct transfer *transfer)
{
    uint8_t byte = 0;
    return transfer->variant->call(transfer->fd, &byte, 1, transfer->flags);
}

static ssize_t call_variant(const struct transfer *transfer, uint8_t *buffer, size_t len, int flags)
{
    errno = ERRNO_UNTOUCHED;
    ssize_t result = transfer->variant->call(transfer->fd, buffer, len, flags);
    if (result < 0) {
        REQUIRE((errno == EAGAIN && !transfer_is_blocking(transfer)) ||
                (errno == EINTR && model->has_signal_timer));
        return result;
    }
    REQUIRE(errno == ERRNO_UNTOUCHED);
    REQUIRE(result > 0 && (size_t)result <= len);
    bool must_complete = transfer_is_blocking(transfer) && !transfer->variant->uses_pipe &&
                         !model->has_signal_timer &&
                         (transfer->is_write || (flags & MSG_WAITALL) != 0);
    REQUIRE(!must_complete || (size_t)result == len);
    return result;
}

static ssize_t write_once(const struct transfer *transfer, uint8_t *buffer, size_t remaining_bytes)
{
    struct endpoint *endpoint = transfer->endpoint;
    size_t len = min(remaining_bytes, transfer->call_bytes_max);
    /* MSG_MORE on the last call would delay its bytes by 200 ms. */
    int flags = len == remaining_bytes ? transfer->flags & ~MSG_MORE : transfer->flags;
    sequence_write(endpoint->sequence_id, endpoint->sent_bytes, buffer, len);
    uint64_t socket_bytes = get_socket_bytes(transfer->fd);
    ssize_t result = call_variant(transfer, buffer, len, flags);
    if (result > 0) {
        endpoint->sent_bytes += (size_t)result;
        model->write_count++;
        model->ring_write_count += get_socket_bytes(transfer->fd) == socket_bytes;
    }
    return result;
}

static void verify_payload(const struct endpoint *endpoint, uint8_t *buffer, size_t len)
{
    REQUIRE(
        sequence_matches(get_peer(endpoint)->sequence_id, endpoint->received_bytes, buffer, len));
    memset(buffer, 0, len);
}

/* After MSG_PEEK, it consumes the same bytes with a second call. */
static ssize_t read_once(const struct transfer *transfer, uint8_t *buffer, size_t remaining_bytes)
{
    struct endpoint *endpoint = transfer->endpoint;
    size_t len = min(remaining_bytes, transfer->call_bytes_max);
    ssize_t result = call_variant(transfer, buffer, len + transfer->spare_bytes, transfer->flags);
    if (result < 0) {
        REQUIRE(errno == EINTR || !has_arrived_bytes(endpoint) || may_resend_late());
        return result;
    }
    REQUIRE((size_t)result <= remaining_bytes);
    if ((transfer->flags & MSG_TRUNC) == 0)
        verify_payload(endpoint, buffer, (size_t)result);
    if ((transfer->flags & MSG_PEEK) != 0) {
        ssize_t peeked_bytes = result;
        result = call_variant(transfer, buffer, (size_t)result, transfer->flags & ~MSG_PEEK);
        REQUIRE(result == peeked_bytes || model->has_signal_timer || may_resend_late());
        if (result < 0)
            return result;
        verify_payload(endpoint, buffer, (size_t)result);
    }
    endpoint->received_bytes += (size_t)result;
    return result;
}

void transfer_run(const struct transfer *transfer)
{
    uint8_t *buffer = calloc(1, transfer->call_bytes_max + transfer->spare_bytes);
    REQUIRE(buffer != nullptr);
    struct waiter waiter = {
        .event = transfer->is_write ? POLLOUT : POLLIN, .fd_count = 1, .fds = {transfer->fd}};
    bool is_readable = false;
    for (size_t remaining_bytes = transfer->total_bytes; remaining_bytes > 0;) {
        ssize_t result = transfer->is_write ? write_once(transfer, buffer, remaining_bytes)
                                            : read_once(transfer, buffer, remaining_bytes);
        if (result > 0) {
            remaining_bytes -= (size_t)result;
            is_readable = false;
        } else if (errno == EAGAIN) {
            REQUIRE(!is_readable || may_resend_late());
            if (waiter.call == nullptr) {
                waiter.call = transfer->wait_call;
                waiter_init(&waiter);
            }
            int ready = waiter_wait(&waiter, -1);
            REQUIRE(ready == 1 || (ready < 0 && errno == EINTR && model->has_signal_timer));
            is_readable = ready == 1 && !transfer->is_write;
        }
    }
    if (waiter.call != nullptr)
        waiter_deinit(&waiter);
    free(buffer);
}

void write_bytes(struct endpoint *endpoint, size_t total_bytes)
{
    if (total_bytes == 0)
        return;
    struct transfer transfer = plan_write(endpoint, total_bytes);
    transfer_run(&transfer);
}

void read_bytes(struct endpoint *endpoint, size_t total_bytes)
{
    if (total_bytes == 0)
        return;
    struct transfer transfer = plan_read(endpoint, total_bytes);
    if (total_bytes == get_unread_bytes(endpoint) && (transfer.flags & MSG_WAITALL) == 0)
        transfer.spare_bytes = choose_size(4 * KIB) - 1;
    transfer_run(&transfer);
}

void read_all_bytes(struct endpoint *endpoint)
{
    read_bytes(endpoint, get_unread_bytes(endpoint));
}

static ssize_t read_end_of_stream(struct endpoint *endpoint)
{
    struct transfer transfer = plan_transfer_without_data(endpoint, false);
    if (!transfer_is_blocking(&transfer))
        REQUIRE(poll_events(transfer.fd, POLLIN, -1) > 0);
    return transfer_call_once(&transfer);
}

void expect_end_of_file(struct endpoint *endpoint)
{
    EXPECT_RESULT(read_end_of_stream(endpoint), 0);
}

void expect_reset(struct endpoint *endpoint)
{
    ssize_t result = read_end_of_stream(endpoint);
    /* A close() sends a FIN if its unread bytes are in flight again. */
    if (result != 0 || !may_resend_late()) {
        REQUIRE(result == -1 && errno == ECONNRESET);
        REQUIRE(write(endpoint->fd, "?", 1) == -1 && errno == EPIPE);
    }
    log_line("  reset");
}
