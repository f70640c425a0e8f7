/* http/session/window.h: the receive windows of one HTTP/2 connection. Memory backs all the credit
 * that they grant, so a stalled call never has to be reset. Private to http/.
 *
 * With large windows, a stream starts at H2_WINDOW_MAX. That much cannot be reserved for each call,
 * but the connection window bounds what the peer may send on all of them together, and that shared
 * credit is reserved instead. Data is charged to its call as it arrives.
 *
 * When memory runs short, SETTINGS changes the connection to small windows, before any more shared
 * credit is granted. A stream then starts at H2_WINDOW_MIN, which is part of its call's fixed
 * reservation, and grows while memory allows. In both modes the connection window is replenished
 * on arrival, so a stalled stream never blocks another. */
#pragma once
#include "http/session/frame_writer.h"
#include "http/session/memory.h"

constexpr uint32_t H2_WINDOW_MIN = KIB(1);
constexpr uint32_t H2_WINDOW_MAX = KIB(128);

/* What a client may send before it has seen SETTINGS. */
constexpr uint32_t H2_PREFACE_CREDIT = H2_DEFAULT_WINDOW;

/* Only window.c writes the members of these two structs. */
struct h2_connection_window {
    struct h2_frame_writer *writer;
    struct h2_memory *memory;
    uint32_t initial_size, acked_initial_size; /* SETTINGS_INITIAL_WINDOW_SIZE */
    /* Windows become large only when all changes are acked, so at most two are not. */
    struct {
        uint64_t settings_number; /* counts the SETTINGS frames sent, from 1 */
        uint32_t size;
    } unacked_changes[2];
    uint32_t unacked_change_count;
    uint32_t unreturned_bytes; /* of the connection's own window */
    uint32_t shared_credit;    /* what the peer may still send beyond the streams' reserved sizes */
    bool has_demand;           /* a small window has limited the peer */
};

/* Starts zeroed. Its size is the connection's initial_size plus `growth`. */
struct h2_stream_window {
    uint32_t growth;
    int32_t credit_offset;     /* the peer's credit, minus the initial size that it has applied */
    uint32_t buffered_bytes;   /* received and not consumed */
    uint32_t unreturned_bytes; /* consumed, and not granted again yet */
    bool limits_peer;
};

/* Borrows both pointers. The caller's first SETTINGS must have window->initial_size. */
void h2_connection_window_init(struct h2_connection_window *window, struct h2_frame_writer *writer,
                               struct h2_memory *memory);

/* Sends the connection's first WINDOW_UPDATE. */
void h2_connection_window_open(struct h2_connection_window *window);

/* Counts a whole DATA frame. Returns false if it exceeds the connection's window. */
[[nodiscard]] bool h2_connection_window_receive(struct h2_connection_window *window, size_t len);

/* Changes between large and small windows as memory requires, then replenishes the connection's
 * window. Returns true if it changed to small ones: then call h2_stream_window_replenish() for
 * each. */
[[nodiscard]] bool h2_connection_window_update(struct h2_connection_window *window);

/* `ack_count` includes this ack. */
void h2_connection_window_on_settings_ack(struct h2_connection_window *window, uint64_t ack_count);

/* Returns the bytes to charge for the shared credit of a connection with `stream_count` streams.
 * Without a stream no data is kept, so H2_PREFACE_CREDIT is charged only with the first. */
size_t h2_connection_window_get_reserved_bytes(const struct h2_connection_window *window,
                                               size_t stream_count);

/* Returns false if the peer has exceeded its credit, also by ignoring SETTINGS that it has not
 * acked. */
[[nodiscard]] bool h2_stream_window_receive(struct h2_stream_window *window,
                                            struct h2_connection_window *connection, size_t len);

/* Records that `len` received bytes have left memory. May resize the window of stream `id`, and
 * send WINDOW_UPDATE; the caller then charges h2_stream_window_get_reserved_bytes(). */
void h2_stream_window_consume(struct h2_stream_window *window,
                              struct h2_connection_window *connection, int32_t id, size_t len);

/* Sends WINDOW_UPDATE if one is due, with no resizing. `padding_len` is newly received padding;
 * returns false if that exceeds the peer's credit. */
bool h2_stream_window_replenish(struct h2_stream_window *window,
                                const struct h2_connection_window *connection, int32_t id,
                                size_t padding_len);

static inline size_t h2_stream_window_get_reserved_bytes(const struct h2_stream_window *window)
{
    return H2_WINDOW_MIN + window->growth;
}
