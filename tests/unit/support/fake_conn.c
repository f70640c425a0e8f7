#include "support/fake_conn.h"

#include "support/allocations.h"
#include "support/check.h"

static struct fake_conn *fake_from_base(struct local_conn *conn)
{
    struct fake_conn *fake = container_of(conn, struct fake_conn, base);
    assert_int_equal(fake->close_state, FAKE_OPEN);
    return fake;
}

static bool fake_start(struct local_conn *conn)
{
    return fake_from_base(conn) != nullptr;
}

static int fake_pop_error(struct local_conn *conn)
{
    struct fake_conn *fake = fake_from_base(conn);
    int error = fake->error;
    fake->error = 0;
    fake->input_eof |= error != 0;
    return error;
}

static struct io_result fake_read(struct local_conn *conn, uint8_t *buffer, size_t len)
{
    struct fake_conn *fake = fake_from_base(conn);
    assert_true(len > 0);
    size_t received = queue_pull(&fake->input, buffer, len);
    if (received > 0)
        return (struct io_result){.len = received, .status = IO_PROGRESS};
    if (fake->error != 0)
        return (struct io_result){.status = IO_ERROR, .error = fake_pop_error(conn)};
    return (struct io_result){.status = fake->input_eof ? IO_EOF : IO_WOULD_BLOCK};
}

static struct io_result fake_write(struct local_conn *conn, const struct iovec *iov, size_t count)
{
    struct fake_conn *fake = fake_from_base(conn);
    assert_false(fake->write_shut_down);
    if (fake->error != 0)
        return (struct io_result){.status = IO_ERROR, .error = fake_pop_error(conn)};
    size_t written = 0;
    allocations_set_paused(true);
    for (size_t i = 0; i < count; i++) {
        size_t len = min(iov[i].iov_len, fake->write_capacity);
        buffer_append(&fake->output, iov[i].iov_base, len);
        fake->write_capacity -= len;
        written += len;
    }
    allocations_set_paused(false);
    return (struct io_result){.len = written, .status = written > 0 ? IO_PROGRESS : IO_WOULD_BLOCK};
}

static size_t fake_get_unread_bytes(struct local_conn *conn)
{
    return fake_from_base(conn)->input.len;
}

static size_t fake_get_undelivered_bytes(struct local_conn *conn)
{
    return fake_from_base(conn)->undelivered_bytes;
}

static bool fake_is_peer_closed(struct local_conn *conn)
{
    return fake_from_base(conn)->peer_closed;
}

static void fake_shutdown_write(struct local_conn *conn, bool is_final)
{
    struct fake_conn *fake = fake_from_base(conn);
    fake->write_shut_down = true;
    fake->shutdown_is_final = is_final;
}

static void fake_close(struct local_conn *conn, bool graceful)
{
    struct fake_conn *fake = fake_from_base(conn);
    fake->close_state = graceful || fake->shutdown_is_final ? FAKE_CLOSED : FAKE_ABORTED;
}

void fake_conn_init(struct fake_conn *fake)
{
    static const struct local_conn_ops ops = {
        .start = fake_start,
        .read = fake_read,
        .write = fake_write,
        .get_unread_bytes = fake_get_unread_bytes,
        .get_undelivered_bytes = fake_get_undelivered_bytes,
        .pop_error = fake_pop_error,
        .is_peer_closed = fake_is_peer_closed,
        .shutdown_write = fake_shutdown_write,
        .close = fake_close,
    };
    *fake = (struct fake_conn){.base.ops = &ops, .write_capacity = SIZE_MAX};
}

void fake_conn_deinit(struct fake_conn *fake)
{
    queue_clear(&fake->input);
    buffer_free(&fake->output);
}

void fake_conn_notify(struct fake_conn *fake, unsigned readiness)
{
    if (fake->close_state == FAKE_OPEN && fake->base.on_ready != nullptr)
        fake->base.on_ready(fake->base.user, readiness);
}

void fake_conn_push_input(struct fake_conn *fake, const void *data, size_t len)
{
    allocations_set_paused(true);
    assert_true(queue_push(&fake->input, data, len));
    allocations_set_paused(false);
    fake_conn_notify(fake, LOCAL_READABLE);
}
