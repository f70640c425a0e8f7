#include "support/transport_owner.h"

#include "support/allocations.h"
#include "support/check.h"

#include <event2/event.h>

constexpr size_t REKEY_BYTES = KIB(20);

static void append_to_transcript(struct buffer *transcript, const uint64_t header[6],
                                 const void *data, size_t len)
{
    allocations_set_paused(true);
    buffer_append(transcript, header, 6 * sizeof *header);
    buffer_append(transcript, data, len);
    allocations_set_paused(false);
}

void transcript_add_message(struct buffer *transcript, const struct transport_message *message)
{
    const struct transport_status *status = &message->status;
    uint64_t offset = message->len > 0 ? message->offset : 0;
    const uint64_t header[6] = {'m',           message->len, offset,
                                status->acked, status->ping, status->pong};
    append_to_transcript(transcript, header, message->data, message->len);
}

void transcript_add_control(struct buffer *transcript, const void *message, size_t len)
{
    const uint64_t header[6] = {'c', len};
    append_to_transcript(transcript, header, message, len);
}

static struct transport_owner *get_live_owner(void *user)
{
    struct transport_owner *owner = user;
    assert_false(owner->failed);
    return owner;
}

static void on_ready(void *user, struct transport *)
{
    assert_false(get_live_owner(user)->ready);
    get_live_owner(user)->ready = true;
}

static void on_message(void *user, struct transport *, const struct transport_message *message)
{
    transcript_add_message(&get_live_owner(user)->transcript, message);
}

static void on_control(void *user, struct transport *, struct cursor message)
{
    transcript_add_control(&get_live_owner(user)->transcript, message.next, message.remaining);
}

static void on_writable(void *user, struct transport *)
{
    get_live_owner(user)->writable_count++;
}

static void on_failed(void *user, struct transport *, enum transport_failure failure,
                      const struct error *err)
{
    struct transport_owner *owner = get_live_owner(user);
    owner->failed = true;
    owner->failure = failure;
    owner->err = *err;
}

void transport_owner_start(struct transport_owner *owner, struct loop *loop, bool is_initiator,
                           enum encryption_mode mode)
{
    static const struct exporter_secret secret = {{1, 2, 3}};
    static const struct transport_events events = {
        .on_ready = on_ready,
        .on_message = on_message,
        .on_control = on_control,
        .on_writable = on_writable,
        .on_failed = on_failed,
    };
    *owner =
        (struct transport_owner){.setup = {.loop = loop,
                                           .events = &events,
                                           .user = owner,
                                           .counters = &owner->counters,
                                           .is_initiator = is_initiator,
                                           .secret = mode != ENCRYPT_NOTHING ? &secret : nullptr,
                                           .encrypt = mode == ENCRYPT_ALL,
                                           .rekey_bytes = REKEY_BYTES}};
    assert_true(replay_memory_map(&owner->setup.replay, MIB(1), true, &owner->err));
}

void transport_owner_stop(struct transport_owner *owner)
{
    if (owner->transport != nullptr)
        owner->transport->ops->destroy(owner->transport);
    owner->transport = nullptr;
    replay_memory_unref(&owner->setup.replay);
    buffer_free(&owner->transcript);
}

struct aead *transport_owner_create_peer_aead(const struct transport_owner *owner)
{
    static uint64_t rekeys;
    const struct transport_setup *setup = &owner->setup;
    if (setup->secret == nullptr)
        return nullptr;
    struct error err;
    struct aead *aead =
        aead_new(setup->secret, setup->attempt, !setup->is_initiator, REKEY_BYTES, &rekeys, &err);
    assert_non_null(aead);
    return aead;
}

void transport_owner_assert_received(struct transport_owner *owner, struct buffer *expected)
{
    assert_int_equal(owner->transcript.len, expected->len);
    assert_true(expected->len == 0 ||
                memcmp(owner->transcript.data, expected->data, expected->len) == 0);
    buffer_free(&owner->transcript);
    buffer_free(expected);
}

bool run_loop_iteration(struct loop *loop)
{
    event_base_loop(loop->base, EVLOOP_ONCE | EVLOOP_NONBLOCK);
    return loop_finish_iteration(loop);
}
