#include "mux/stream_pair.h"

#include "base/string_util.h"
#include "mux/internal.h"

#include <assert.h>
#include <stdlib.h>

constexpr size_t PAYLOAD_BYTES = KIB(128);

/* A flush ends after this many bytes or pairs, so that the worker's other sockets get to run. */
constexpr size_t BATCH_BYTES = KIB(256);
constexpr size_t BATCH_PAIRS = 256;

enum stream_pair_side {
    INITIATOR,
    RESPONDER,
    SIDE_COUNT
};

struct stream_pair {
    struct list node, ready_node;
    struct stream_pair_set *set;
    struct mux_stream *streams[SIDE_COUNT]; /* nullptr while that side is not attached */
    bool is_opened;                         /* on_open has run */
    bool is_accepted;
    enum mux_probe_message probe_message; /* the last one, until it is delivered */

    /* The arguments of on_open. */
    void *open_user;
    enum mux_protocol protocol;
    struct ip_port source, destination;

    /* The reset that one side has left for the other. */
    bool has_reset;
    struct mux_reset reset;
    struct owned_string reset_text;
};

struct stream_pair_set {
    struct stream_pair_settings settings;
    struct list pairs, ready_pairs;
    struct list grown_streams;            /* whose window exceeds MUX_MIN_WINDOW */
    struct mux_stream *requesting_stream; /* whose on_payload_request is running, with `request` */
    struct mux_payload_request request;
    bool has_result; /* `request` produced payload, whose type, length and flags are in `result` */
    struct frame result;
    uint8_t *buffer; /* for one payload; nullptr until the first open */
};

static enum stream_pair_side get_side(const struct mux_stream *stream)
{
    return stream->pair->streams[INITIATOR] == stream ? INITIATOR : RESPONDER;
}

static struct mux_stream *get_other_stream(const struct stream_pair *pair,
                                           enum stream_pair_side side)
{
    return pair->streams[side == INITIATOR ? RESPONDER : INITIATOR];
}

void stream_pair_schedule(struct stream_pair *pair)
{
    if (!list_is_empty(&pair->ready_node))
        return;
    list_append(&pair->set->ready_pairs, &pair->ready_node);
    pair->set->settings.on_wake(pair->set->settings.user);
}

/* Flow control */

static void update_send_limit(const struct mux_stream *receiver)
{
    struct mux_stream *sender = get_other_stream(receiver->pair, get_side(receiver));
    if (sender == nullptr)
        return;
    sender->send_limit = receiver->window.limit;
    if (sender->has_output)
        stream_pair_schedule(receiver->pair);
}

void stream_pair_grant_window(struct mux_stream *stream)
{
    struct stream_pair_set *set = stream->pair->set;
    mux_window_grant(&stream->window, set->settings.max_window);
    if (list_is_empty(&stream->node) && stream->window.size > MUX_MIN_WINDOW)
        list_append(&set->grown_streams, &stream->node);
    update_send_limit(stream);
}

static void shrink_window_if_idle(struct mux_stream *stream)
{
    struct mux_window *window = &stream->window;
    uint64_t limit = 0;
    if (!mux_window_check_idle(window))
        return;
    mux_window_trim(window, stream->received_fin);
    /* No data is ever in flight, so the sender's ack is implicit. */
    if (mux_window_request_shrink(window, &limit) && mux_window_handle_shrink_ack(window, limit))
        update_send_limit(stream);
}

void stream_pair_set_shrink_idle_windows(struct stream_pair_set *set)
{
    list_for_each_safe (node, &set->grown_streams) {
        struct mux_stream *stream = container_of(node, struct mux_stream, node);
        if (stream->window.size > MUX_MIN_WINDOW)
            shrink_window_if_idle(stream);
        else
            list_remove(node);
    }
}

/* Transferring payload */

void stream_pair_accept(struct stream_pair *pair)
{
    pair->is_accepted = true;
    stream_pair_schedule(pair);
}

static void start_granting(struct mux_stream *stream)
{
    mux_stream_mark_accepted(stream);
    if (mux_stream_needs_grant(stream))
        stream_pair_grant_window(stream);
}

void stream_pair_send_probe(struct mux_stream *stream, enum mux_probe_message message)
{
    stream->pair->probe_message = message;
    stream_pair_schedule(stream->pair);
}

static void deliver_probe(struct stream_pair *pair)
{
    enum mux_probe_message message = pair->probe_message;
    struct mux_stream *receiver =
        pair->streams[message == MUX_PROBE_REQUEST ? RESPONDER : INITIATOR];
    pair->probe_message = MUX_PROBE_NO_MESSAGE;
    if (message != MUX_PROBE_NO_MESSAGE && receiver != nullptr)
        mux_stream_deliver_probe(receiver, message);
}

static void deliver_accept(struct stream_pair *pair)
{
    struct mux_stream *initiator = pair->streams[INITIATOR];
    if (pair->is_accepted && initiator != nullptr && !initiator->accepted)
        start_granting(initiator);
}

static void deliver_payload(struct mux_stream *receiver, struct frame frame, const uint8_t *payload)
{
    bool fin = receiver->received_fin = (frame.flags & FRAME_FIN) != 0;
    if (frame.type == FRAME_HEADERS) {
        bool block_end = (frame.flags & FRAME_BLOCK_END) != 0;
        receiver->events->on_headers(receiver, payload, frame.len, block_end, fin);
        return;
    }
    [[maybe_unused]] bool fits_window =
        mux_window_receive(&receiver->window, frame.len, (frame.flags & FRAME_FLOW_BLOCKED) != 0);
    assert(fits_window);
    receiver->events->on_data(receiver, payload, frame.len, fin);
}

static void finish_request(struct stream_pair_set *set)
{
    struct mux_stream *stream = set->requesting_stream;
    const struct mux_payload_request *request = &set->request;
    set->requesting_stream = nullptr;
    bool wrote = mux_request_has_payload(request);
    stream->has_output |= request->has_more;
    if (request->has_more && (wrote || request->data_capacity > 0))
        stream_pair_schedule(stream->pair);
    if (!wrote)
        return;

    set->has_result = true;
    set->result = mux_stream_record_sent(stream, request);
    mux_stream_save_frame(stream, set->result, set->buffer);
    if (get_side(stream) == RESPONDER && !stream->accepted) {
        stream_pair_accept(stream->pair);
        start_granting(stream);
    }
}

/* Moves one payload from `side` to the other stream, and returns its length. */
static size_t transfer_payload(struct stream_pair *pair, enum stream_pair_side side)
{
    struct stream_pair_set *set = pair->set;
    struct mux_stream *sender = pair->streams[side];
    if (sender == nullptr || !sender->has_output || sender->sent_fin ||
        get_other_stream(pair, side) == nullptr)
        return 0;

    bool is_resending = sender->is_resending;
    sender->has_output = false;
    set->requesting_stream = sender;
    set->has_result = false;
    set->request = (struct mux_payload_request){
        .buffer = set->buffer,
        .capacity = PAYLOAD_BYTES,
        .data_capacity = min(PAYLOAD_BYTES, sender->send_limit - sender->sent)};
    if (is_resending)
        mux_stream_fill_from_copy(sender, &set->request);
    else
        sender->events->on_payload_request(sender, &set->request);
    if (set->requesting_stream != nullptr) /* otherwise the callback closed the stream */
        finish_request(set);

    deliver_accept(pair);
    struct mux_stream *receiver = get_other_stream(pair, side);
    if (!set->has_result || receiver == nullptr)
        return 0;
    deliver_payload(receiver, set->result, set->buffer);
    if (is_resending && pair->streams[side] != nullptr)
        mux_stream_finish_resend_if_done(sender);
    return set->result.len;
}

/* Opening and closing */

static void attach_side(struct stream_pair *pair, enum stream_pair_side side,
                        struct mux_stream *stream)
{
    /* A grant needs no round trip here, so both windows start small. */
    const struct stream_pair_settings *settings = &pair->set->settings;
    mux_window_set_budgets(&stream->window, settings->window_reserve, settings->window_budget,
                           pair->protocol == MUX_PROTOCOL_TCP);
    mux_stream_rewind(stream, MUX_MIN_WINDOW);
    pair->streams[side] = stream;
    stream->pair = pair;
    stream->is_paired = true;
    stream_pair_schedule(pair);
}

/* Returns the stream that was attached to `side`, or nullptr. */
static struct mux_stream *detach_side(struct stream_pair *pair, enum stream_pair_side side)
{
    struct mux_stream *stream = pair->streams[side];
    if (stream != nullptr) {
        pair->streams[side] = nullptr;
        stream->is_paired = false;
        stream->probe_state = MUX_PROBE_NONE;
        list_remove(&stream->node);
    }
    return stream;
}

bool stream_pair_open(struct stream_pair_set *set, struct mux_stream *stream,
                      const struct mux_open_params *open, void *open_user)
{
    assert(!mux_stream_is_attached(stream));
    if (set->buffer == nullptr)
        set->buffer = malloc(PAYLOAD_BYTES);
    struct stream_pair *pair = set->buffer != nullptr ? malloc(sizeof *pair) : nullptr;
    if (pair == nullptr)
        return false;
    *pair = (struct stream_pair){.set = set,
                                 .open_user = open_user,
                                 .protocol = open->protocol,
                                 .source = open->source,
                                 .destination = open->destination};
    list_append(&set->pairs, &pair->node);
    list_init(&pair->ready_node);
    attach_side(pair, INITIATOR, stream);
    return true;
}

void stream_pair_attach_responder(struct stream_pair *pair, struct mux_stream *stream)
{
    attach_side(pair, RESPONDER, stream);
}

static void store_reset(struct stream_pair *pair, const struct mux_reset *reset, bool refused)
{
    pair->has_reset = true;
    pair->reset = (struct mux_reset){.reason = reset->reason == MUX_LOCAL_RESET ? MUX_REMOTE_RESET
                                                                                : reset->reason,
                                     .code = reset->code,
                                     .refused = refused};
    if (reset->text != nullptr && reset->text[0] != '\0') {
        owned_string_set(&pair->reset_text, reset->text);
        pair->reset.text = owned_string_get(&pair->reset_text);
    }
}

static void open_responder(struct stream_pair *pair)
{
    struct mux_open_params open = {.protocol = pair->protocol,
                                   .source = pair->source,
                                   .destination = pair->destination,
                                   .pair = pair};
    struct mux_reset refusal = {};
    pair->is_opened = true;
    if (!pair->set->settings.on_open(pair->open_user, &open, &refusal) && !pair->has_reset)
        store_reset(pair, &refusal, true);
}

void stream_pair_close_stream(struct mux_stream *stream, const struct mux_reset *reset)
{
    struct stream_pair *pair = stream->pair;
    enum stream_pair_side side = get_side(stream);
    if (pair->set->requesting_stream == stream)
        finish_request(pair->set);
    if (!mux_stream_has_ended(stream) && !pair->has_reset)
        store_reset(pair, reset, reset->refused && side == RESPONDER && !stream->accepted);
    detach_side(pair, side);
    stream_pair_schedule(pair);
}

static void pair_free(struct stream_pair *pair)
{
    list_remove(&pair->node);
    list_remove(&pair->ready_node);
    owned_string_clear(&pair->reset_text);
    free(pair);
}

/* Returns the number of bytes transferred. Frees `pair` once both streams are detached. */
static size_t serve_pair(struct stream_pair *pair)
{
    if (!pair->is_opened)
        open_responder(pair);
    deliver_accept(pair);
    size_t len = transfer_payload(pair, INITIATOR);
    len += transfer_payload(pair, RESPONDER);
    deliver_probe(pair);
    deliver_accept(pair);
    for (enum stream_pair_side side = INITIATOR; pair->has_reset && side < SIDE_COUNT; side++) {
        struct mux_stream *stream = detach_side(pair, side);
        if (stream != nullptr)
            mux_stream_deliver_reset(stream, &pair->reset);
    }
    if (pair->streams[INITIATOR] == nullptr && pair->streams[RESPONDER] == nullptr)
        pair_free(pair);
    return len;
}

void stream_pair_set_flush(struct stream_pair_set *set)
{
    for (size_t served = 0, bytes = 0; served < BATCH_PAIRS && bytes < BATCH_BYTES; served++) {
        struct list *node = list_pop(&set->ready_pairs);
        if (node == nullptr)
            return;
        bytes += serve_pair(container_of(node, struct stream_pair, ready_node));
    }
    if (!list_is_empty(&set->ready_pairs))
        set->settings.on_wake(set->settings.user);
}

struct stream_pair_set *stream_pair_set_new(const struct stream_pair_settings *settings)
{
    struct stream_pair_set *set = malloc(sizeof *set);
    if (set == nullptr)
        return nullptr;
    *set = (struct stream_pair_set){.settings = *settings};
    list_init(&set->pairs);
    list_init(&set->ready_pairs);
    list_init(&set->grown_streams);
    return set;
}

void stream_pair_set_free(struct stream_pair_set *set, const char *cause)
{
    if (set == nullptr)
        return;
    for (struct list *node; (node = list_pop(&set->pairs)) != nullptr;) {
        struct stream_pair *pair = container_of(node, struct stream_pair, node);
        for (enum stream_pair_side side = INITIATOR; side < SIDE_COUNT; side++) {
            struct mux_stream *stream = detach_side(pair, side);
            if (stream != nullptr && !mux_stream_has_ended(stream))
                mux_stream_fail(stream, &(struct mux_reset){MUX_LINK_LOST, .text = cause});
        }
        pair_free(pair);
    }
    free(set->buffer);
    free(set);
}
