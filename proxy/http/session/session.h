/* http/session/session.h: one cleartext HTTP/2 connection to a client or a backend, on a
 * local_conn. "Peer" in this directory is that application. A session frees itself before on_closed
 * runs. Call only from its worker. */
#pragma once
#include "http/session/context.h"
#include "net/address.h"
#include "stream/local_conn.h"

struct h2_backend_monitor;
struct h2_keepalive;
struct h2_session;
struct h2_streams;

enum h2_close_reason {
    H2_CLOSE_NORMAL,   /* by h2_session_close(), or after a GOAWAY */
    H2_CLOSE_LOST,     /* the peer disconnected, or the connection failed */
    H2_CLOSE_NOT_HTTP2 /* the error's text names the client's protocol */
};

struct h2_session_events {
    /* Server role: must call h2_call_accept_request() or h2_session_send_response(). */
    void (*on_request)(void *user, const struct h2_request *request);
    /* Client role: SETTINGS or GOAWAY has arrived, a stream has closed, or is_silent has changed.
     * The first call is always for SETTINGS. */
    void (*on_change)(void *user);
    /* The session and its streams are already gone. `err` is nullptr for H2_CLOSE_NORMAL. */
    void (*on_closed)(void *user, enum h2_close_reason close_reason, const struct error *err);
};

/* All pointers are borrowed for the session's lifetime. */
struct h2_session_settings {
    enum h2_role role;
    struct h2_context *context;
    const struct address *peer_address;
    const struct address *original_dst; /* server role: the client's destination, or nullptr */
    const struct h2_session_events *events;
    void *user;
};

enum h2_session_phase {
    H2_SESSION_OPEN,
    H2_SESSION_EXHAUSTED, /* the backend has sent GOAWAY, or no stream id is left */
    H2_SESSION_CLOSING
};

/* What a pool needs to decide whether a session can accept another call. */
struct h2_session_load {
    enum h2_session_phase phase;
    size_t call_count, call_limit;
    size_t cancel_count; /* the total of calls that either side has reset with an error */
    bool is_silent;      /* the backend has not answered a probe in time, but still may */
};

/* Returns false if a new connection in `role` must be refused, for lack of memory. */
bool h2_session_can_admit(const struct h2_context *context, enum h2_role role);

/* Takes ownership of `conn`, even on failure. Returns nullptr when out of memory, or if `conn` is
 * nullptr. */
struct h2_session *h2_session_new(const struct h2_session_settings *settings,
                                  struct local_conn *conn);

/* Sends a headers-only response to `request`, which has no call. */
void h2_session_send_response(struct h2_session *session, const struct h2_request *request,
                              const struct buffer *headers);

/* Client role only. */
struct h2_session_load h2_session_get_load(const struct h2_session *session);

/* Sends GOAWAY, in two steps in the server role, and closes after the last call. Idempotent. */
void h2_session_drain(struct h2_session *session);

/* Closes immediately, and runs on_closed. Do not call it from the session's callbacks. */
void h2_session_close(struct h2_session *session);

const struct h2_session_settings *h2_session_get_settings(const struct h2_session *session);

/* Returns nullptr once the connection has been lost. */
const struct local_conn *h2_session_get_conn(const struct h2_session *session);

/* The inverse of h2_session_get_streams(). */
struct h2_session *h2_session_from_streams(struct h2_streams *streams);

struct h2_streams *h2_session_get_streams(struct h2_session *session);

/* For the server role and the client role, respectively. */
struct h2_keepalive *h2_session_get_keepalive(struct h2_session *session);
struct h2_backend_monitor *h2_session_get_backend_monitor(struct h2_session *session);
