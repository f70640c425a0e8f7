/* peer/handshake/handshake.h: a link's TCP connection from connect() or accept(), through TLS, to
 * the exchange of hellos. One thread at a time; after on_done it may move to another thread. */
#pragma once
#include "crypto/tls.h"
#include "net/address.h"
#include "peer/handshake/hello.h"

struct handshake;

struct handshake_result {
    struct address address;
    struct identity identity;
    struct auth_record auth_record;         /* only with credentials */
    struct exporter_secret exporter_secret; /* only with credentials */
    struct hello hello;                     /* the peer's */
};

enum handshake_outcome {
    HANDSHAKE_DONE,   /* the peer's hello has arrived */
    HANDSHAKE_DENIED, /* failed because of either side's credentials */
    HANDSHAKE_FAILED
};

/* Runs once, never from within handshake_dial() or handshake_accept(). `err` is nullptr with
 * HANDSHAKE_DONE. The callee may free `handshake`. */
typedef void handshake_done_fn(void *user, struct handshake *handshake,
                               enum handshake_outcome outcome, const struct error *err);

struct handshake_setup {
    struct event_base *base;
    const struct peer_settings *settings;
    struct address address;
    handshake_done_fn *on_done;
    void *user;
    /* Responder, optional: the first byte has arrived, and handshake_proceed() must follow. */
    void (*on_first_byte)(void *user);

    /* The remaining members are for the initiator. */
    void (*on_response)(void *user); /* optional: bytes have arrived; must not free the handshake */
    const char *expected_identity;   /* borrowed patterns for identity_matches(), or nullptr */
    unsigned denial_count;           /* as in struct tls_offer */
    bool prefers_secret;             /* as in struct tls_offer */
};

/* Connects, authenticates, sends `hello` and reads the response. Returns nullptr on failure. */
struct handshake *handshake_dial(const struct handshake_setup *setup, const struct hello *hello,
                                 struct error *err);

/* Owns `fd`. Authenticates and reads the hello; call handshake_send_response() after on_done.
 * Returns nullptr when out of memory. */
struct handshake *handshake_accept(const struct handshake_setup *setup, int fd);

/* Starts authentication, unless the initiator has disconnected. Call after on_first_byte has
 * returned. on_done may run before this returns. */
void handshake_proceed(struct handshake *handshake);

/* Tells the initiator that we are overloaded, if `handshake` still waits for handshake_proceed().
 * With no response it would consider us unreachable, and could use its cleartext fallback. */
void handshake_send_busy(struct handshake *handshake);

/* Wraps a handshake that another process has completed; responses to it are discarded. Owns `fd`.
 * Returns nullptr when out of memory. */
struct handshake *handshake_adopt(const struct handshake_result *result, int fd);

const struct handshake_result *handshake_get_result(const struct handshake *handshake);

/* Initiator: true once the TCP connection is established. */
bool handshake_has_connected(const struct handshake *handshake);

/* Initiator: true once a hello or any TLS byte has arrived. */
bool handshake_has_response(const struct handshake *handshake);

/* Never blocks, since a hello always fits in the empty send buffer. */
[[nodiscard]] bool handshake_send_response(struct handshake *handshake, const struct hello *hello,
                                           struct error *err);

/* Sends a refusal and shuts down the write side. Ignores errors. */
void handshake_send_refusal(struct handshake *handshake, enum hello_status status,
                            const char *cause);

/* After on_done: moves the socket and state of a borrowed `handshake` into a new one that the
 * caller owns. Returns nullptr when out of memory. */
struct handshake *handshake_move(struct handshake *handshake);

/* Returns the socket, which the caller then owns. */
int handshake_detach_socket(struct handshake *handshake);

/* Accepts nullptr. */
void handshake_free(struct handshake *handshake);
