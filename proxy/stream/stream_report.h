/* stream/stream_report.h: a snapshot of one stream, for /streams and log_streams. Taking one makes
 * no system call and has no side effect. Call only from the stream's worker. */
#pragma once
#include "stream/account.h"
#include "stream/local_conn.h"

constexpr int STREAM_ID_TEXT_SIZE = 17;

/* What a stream waits for. Each name begins with the component that must act, for filtering. */
enum stream_wait {
    STREAM_WAIT_LINK_UP,
    STREAM_WAIT_LINK_RESUME,
    STREAM_WAIT_LINK_CAPACITY,
    STREAM_WAIT_RETRY,
    STREAM_WAIT_RATE_LIMIT,
    STREAM_WAIT_BACKEND_CONNECT,
    STREAM_WAIT_BACKEND_READ,
    STREAM_WAIT_BACKEND_SEND,
    STREAM_WAIT_BACKEND_CLOSE,
    STREAM_WAIT_CLIENT_READ,
    STREAM_WAIT_CLIENT_SEND,
    STREAM_WAIT_CLIENT_CLOSE,
    STREAM_WAIT_BOTH_READ,
    STREAM_WAIT_EITHER_SEND,
    STREAM_WAIT_COUNT
};

const char *stream_wait_get_name(enum stream_wait wait);

/* Returns a phrase that completes "it waits for". */
const char *stream_wait_get_description(enum stream_wait wait);

/* Filled in by stream_info_ops.get_io_state. Pointers are valid until the stream's next event. */
struct stream_io_state {
    const struct mux_stream *stream;
    const struct peer_info *peer;  /* or nullptr */
    const struct local_conn *conn; /* or nullptr */
    bool unconnected;              /* the local connection is not established yet */
    bool throttled;
    bool local_blocked, remote_blocked; /* data is queued that this side has not read */
    bool local_eof, remote_eof;         /* this side will send no more */

    /* HTTP/2 calls only. */
    const char *protocol, *method, *trace_id; /* the last two may be nullptr */
    int status;                               /* -1 until it is known */
};

/* A string that is unknown or does not apply is nullptr. */
struct stream_report {
    uint64_t global_id, started_us, bytes_in, bytes_out;
    uint32_t idle_s;
    const char *kind, *name, *protocol;
    const char *peer, *peer_address, *identity;
    const char *fallback; /* the server that is used directly, without a peer */
    const char *method, *trace_id;
    const char *local_transport; /* "ring" or "socket" */
    const char *socket_reason;   /* why the connection is on its socket */
    const char *reset_reason;
    struct address client, original_dst, backend;
    uint16_t source_port; /* of our connection to the backend, or 0 */
    int status;           /* of a call, or -1 */
    enum stream_wait wait;
    bool has_requested_rings;
};

/* The strings in `report` are valid until the stream's next event. */
void stream_report_init(struct stream_report *report, const struct stream_info *info);

struct stream_id_text {
    char text[STREAM_ID_TEXT_SIZE];
};

struct stream_id_text stream_format_global_id(uint64_t global_id);

/* Logs the stream if log_streams is enabled. Call before any part of the stream is freed. */
void stream_report_log_close(const struct stream_info *info);
