/* A fake link above one transport, which records all events. It fails the test if a callback
 * follows on_failed. */
#pragma once
#include "base/buffer.h"
#include "crypto/aead.h"
#include "event/loop.h"
#include "transport/transport.h"

enum encryption_mode {
    ENCRYPT_NOTHING,
    ENCRYPT_CONTROL, /* setup.secret is set, and setup.encrypt is false */
    ENCRYPT_ALL,
    ENCRYPTION_MODE_COUNT
};

struct transport_owner {
    struct transport_setup setup; /* the test creates `transport` from it */
    struct transport *transport;
    struct transport_counters counters;
    struct buffer transcript; /* the received messages */
    size_t writable_count;
    bool ready, failed;
    enum transport_failure failure;
    struct error err;
};

void transport_owner_start(struct transport_owner *owner, struct loop *loop, bool is_initiator,
                           enum encryption_mode mode);

/* Destroys the transport, if there is one. */
void transport_owner_stop(struct transport_owner *owner);

/* Returns the cipher that the peer would send with, or nullptr without a secret. The caller frees
 * it. */
struct aead *transport_owner_create_peer_aead(const struct transport_owner *owner);

/* Fails the test unless owner->transcript equals `expected`, and empties both. */
void transport_owner_assert_received(struct transport_owner *owner, struct buffer *expected);

void transcript_add_message(struct buffer *transcript, const struct transport_message *message);
void transcript_add_control(struct buffer *transcript, const void *message, size_t len);

/* Runs one iteration of `loop` without blocking. Returns true if the loop would now sleep. */
bool run_loop_iteration(struct loop *loop);
