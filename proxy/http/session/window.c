#include "http/session/window.h"

#include <nghttp2/nghttp2.h>

constexpr uint32_t CONNECTION_WINDOW = KIB(512);

/* A window that limits its peer is multiplied by this, so it reaches H2_WINDOW_MAX in two steps. */
constexpr uint32_t GROWTH_FACTOR = 16;

/* One window grows to at most the available memory divided by this. HTTP/2 cannot revoke one
 * stream's credit, so the first calls must leave enough for later ones. */
constexpr size_t AVAILABLE_MEMORY_DIVISOR = 32;

void h2_connection_window_init(struct h2_connection_window *window, struct h2_frame_writer *writer,
                               struct h2_memory *memory)
{
    bool is_large = h2_memory_has_space(memory, H2_MEMORY_NEW_LARGE_WINDOWS, CONNECTION_WINDOW);
    *window = (struct h2_connection_window){
        .writer = writer,
        .memory = memory,
        .initial_size = is_large ? H2_WINDOW_MAX : H2_WINDOW_MIN,
        .acked_initial_size = H2_DEFAULT_WINDOW,
        .unacked_change_count = 1,
        .shared_credit = is_large ? CONNECTION_WINDOW : H2_PREFACE_CREDIT,
    };
    window->unacked_changes[0].settings_number = 1;
    window->unacked_changes[0].size = window->initial_size;
}

void h2_connection_window_open(struct h2_connection_window *window)
{
    h2_frame_writer_put_window_update(window->writer, 0, CONNECTION_WINDOW - H2_DEFAULT_WINDOW);
}

bool h2_connection_window_receive(struct h2_connection_window *window, size_t len)
{
    window->unreturned_bytes += (uint32_t)len;
    return window->unreturned_bytes <= CONNECTION_WINDOW;
}

static bool has_large_windows(const struct h2_connection_window *window)
{
    return window->initial_size == H2_WINDOW_MAX;
}

static void set_initial_size(struct h2_connection_window *window, uint32_t size)
{
    struct h2_setting setting = {NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, size};
    h2_frame_writer_put_settings(window->writer, &setting, 1);
    window->initial_size = size;
    window->unacked_changes[window->unacked_change_count].settings_number =
        window->writer->settings_count;
    window->unacked_changes[window->unacked_change_count++].size = size;
    window->shared_credit = CONNECTION_WINDOW;
}

static bool adapt_to_memory(struct h2_connection_window *window)
{
    if (has_large_windows(window)) {
        if (h2_memory_has_space(window->memory, H2_MEMORY_BULK, 0))
            return false;
        set_initial_size(window, H2_WINDOW_MIN);
        return true;
    }
    if (window->has_demand && window->unacked_change_count == 0 &&
        h2_memory_has_space(window->memory, H2_MEMORY_LARGE_WINDOWS, CONNECTION_WINDOW))
        set_initial_size(window, H2_WINDOW_MAX);
    window->has_demand = false;
    return false;
}

/* SETTINGS precedes WINDOW_UPDATE. So the peer can use only the connection credit that it already
 * has under the previous size. */
bool h2_connection_window_update(struct h2_connection_window *window)
{
    bool has_shrunk = adapt_to_memory(window);
    if (window->unreturned_bytes >= CONNECTION_WINDOW / 4) {
        h2_frame_writer_put_window_update(window->writer, 0, window->unreturned_bytes);
        window->unreturned_bytes = 0;
    }
    return has_shrunk;
}

void h2_connection_window_on_settings_ack(struct h2_connection_window *window, uint64_t ack_count)
{
    if (window->unacked_change_count == 0 ||
        window->unacked_changes[0].settings_number != ack_count)
        return;
    window->acked_initial_size = window->unacked_changes[0].size;
    window->unacked_changes[0] = window->unacked_changes[1];
    window->unacked_change_count--;
    if (window->unacked_change_count == 0 && !has_large_windows(window))
        window->shared_credit = 0;
}

size_t h2_connection_window_get_reserved_bytes(const struct h2_connection_window *window,
                                               size_t stream_count)
{
    return stream_count > 0 || window->shared_credit > H2_PREFACE_CREDIT ? window->shared_credit
                                                                         : 0;
}

static uint32_t get_size(const struct h2_stream_window *window,
                         const struct h2_connection_window *connection)
{
    return connection->initial_size + window->growth;
}

/* Returns false if `len` exceeds the credit under any initial size that the peer may have applied.
 */
static bool use_credit(struct h2_stream_window *window,
                       const struct h2_connection_window *connection, size_t len)
{
    uint32_t initial_size = connection->acked_initial_size;
    for (size_t i = 0; i < connection->unacked_change_count; i++)
        initial_size = max(initial_size, connection->unacked_changes[i].size);
    if (len > 0 && (int64_t)len > (int64_t)initial_size + window->credit_offset)
        return false;
    window->credit_offset -= (int32_t)len;
    return true;
}

bool h2_stream_window_receive(struct h2_stream_window *window,
                              struct h2_connection_window *connection, size_t len)
{
    if (!use_credit(window, connection, len))
        return false;
    uint32_t size = get_size(window, connection);
    uint32_t buffered_bytes = window->buffered_bytes + (uint32_t)len;
    if (!has_large_windows(connection) && buffered_bytes > size) {
        uint32_t excess = min(buffered_bytes - size, (uint32_t)len);
        if (excess > connection->shared_credit)
            return false;
        connection->shared_credit -= excess;
    }
    window->buffered_bytes = buffered_bytes;
    if (buffered_bytes + window->unreturned_bytes >= size - size / 4)
        window->limits_peer = true;
    return true;
}

/* While the buffered data fills the whole window, an update would not let the peer send. */
static bool is_update_due(const struct h2_stream_window *window,
                          const struct h2_connection_window *connection)
{
    uint32_t size = get_size(window, connection);
    return window->unreturned_bytes >= size / 2 && window->buffered_bytes < size;
}

/* Raises the peer's credit to the free space in the window. */
static void send_update(struct h2_stream_window *window,
                        const struct h2_connection_window *connection, int32_t id)
{
    int32_t increment =
        (int32_t)window->growth - (int32_t)window->buffered_bytes - window->credit_offset;
    if (increment > 0) {
        h2_frame_writer_put_window_update(connection->writer, id, (uint32_t)increment);
        window->credit_offset += increment;
    }
    window->unreturned_bytes = 0;
}

/* A window shrinks only by consumed bytes that are not granted again. */
static void resize_window(struct h2_stream_window *window, struct h2_connection_window *connection)
{
    uint32_t size = get_size(window, connection);
    bool is_too_small = window->limits_peer && window->buffered_bytes <= size / 4;
    size_t available_bytes = h2_memory_get_available(connection->memory, H2_MEMORY_WINDOW_GROWTH);
    uint32_t growth_max = (uint32_t)min(available_bytes / AVAILABLE_MEMORY_DIVISOR,
                                        H2_WINDOW_MAX - connection->initial_size);
    if (window->growth / 2 > growth_max)
        window->growth -= min(window->unreturned_bytes, window->growth - growth_max);
    else if (is_too_small)
        window->growth = max(window->growth, min(GROWTH_FACTOR * size, growth_max));
    if (is_too_small) {
        window->limits_peer = false;
        connection->has_demand = true;
    }
}

void h2_stream_window_consume(struct h2_stream_window *window,
                              struct h2_connection_window *connection, int32_t id, size_t len)
{
    uint32_t consumed_bytes = (uint32_t)min(len, window->buffered_bytes);
    window->buffered_bytes -= consumed_bytes;
    window->unreturned_bytes += consumed_bytes;
    if (!is_update_due(window, connection))
        return;
    if (!has_large_windows(connection) || window->growth > 0)
        resize_window(window, connection);
    send_update(window, connection, id);
}

bool h2_stream_window_replenish(struct h2_stream_window *window,
                                const struct h2_connection_window *connection, int32_t id,
                                size_t padding_len)
{
    if (!use_credit(window, connection, padding_len))
        return false;
    window->unreturned_bytes += (uint32_t)padding_len;
    if (is_update_due(window, connection))
        send_update(window, connection, id);
    return true;
}
