/* Fake applications that write, read, stall, reset and refuse streams, and verify every byte. */
#include "mux/internal.h"
#include "sim.h"

#include <stdio.h>
#include <stdlib.h>

constexpr int HEADER_SEED_OFFSET = 1000; /* so that headers and data differ */

static struct sim_stream_end *end_from_stream(struct mux_stream *stream)
{
    return container_of(stream, struct sim_stream_end, stream);
}

static struct sim_stream_end *get_remote_end(const struct sim_stream_end *end)
{
    return &end->pair->ends[end == &end->pair->ends[0]];
}

static void close_end(struct sim_stream_end *end)
{
    mux_stream_close(&end->stream, nullptr);
    end->open = false;
}

static void close_if_done(struct sim_stream_end *end)
{
    if (end->sent_fin && end->received_fin && end->buffered_bytes == 0 && !end->stream.is_resending)
        close_end(end);
}

static void on_resent(struct mux_stream *stream)
{
    close_if_done(end_from_stream(stream));
}

static void on_payload_request(struct mux_stream *stream, struct mux_payload_request *request)
{
    struct sim_stream_end *end = end_from_stream(stream);
    sim_require(end->node->sim, end->open && !end->sent_fin && request->capacity > 0);
    if (end->headers_sent < end->header_bytes) {
        request->len = min(request->capacity, end->header_bytes - end->headers_sent);
        sequence_write(end->pattern_seed + HEADER_SEED_OFFSET, end->headers_sent, request->buffer,
                       request->len);
        end->headers_sent += request->len;
        request->is_headers = request->has_more = true;
        request->block_end = end->headers_sent == end->header_bytes;
        return;
    }
    request->len = min(request->data_capacity, end->available - end->sent);
    sequence_write(end->pattern_seed, end->sent, request->buffer, request->len);
    end->sent += request->len;
    request->has_more = end->sent < end->available;
    request->fin = end->sent_fin = end->sent == end->total;
    close_if_done(end);
}

static void consume_bytes(struct sim_stream_end *end, size_t len)
{
    end->buffered_bytes -= len;
    mux_stream_mark_consumed(&end->stream, len);
    close_if_done(end);
}

static void on_data(struct mux_stream *stream, const uint8_t *data, size_t len, bool fin)
{
    struct sim_stream_end *end = end_from_stream(stream);
    struct sim *sim = end->node->sim;
    const struct sim_stream_end *sender = get_remote_end(end);
    sim_require(sim,
                end->open && !end->received_fin && end->headers_received == sender->header_bytes);
    sim_require(sim, sequence_matches(sender->pattern_seed, end->received, data, len));
    end->received += len;
    end->buffered_bytes += len;
    end->received_fin = fin;
    sim_require(sim, fin ? end->received == sender->total : end->received <= sender->sent);
    if (end->buffered_bytes == 0 || (!end->stalled && prng_is_one_in(&sim->prng, 2)))
        consume_bytes(end, end->buffered_bytes);
}

static void on_headers(struct mux_stream *stream, const uint8_t *data, size_t len, bool block_end,
                       bool fin)
{
    struct sim_stream_end *end = end_from_stream(stream);
    const struct sim_stream_end *sender = get_remote_end(end);
    sim_require(end->node->sim, sequence_matches(sender->pattern_seed + HEADER_SEED_OFFSET,
                                                 end->headers_received, data, len));
    end->headers_received += len;
    sim_require(end->node->sim,
                !fin && block_end == (end->headers_received == sender->header_bytes));
}

static void on_reset(struct mux_stream *stream, const struct mux_reset *reset)
{
    struct sim_stream_end *end = end_from_stream(stream);
    sim_require(end->node->sim, end->open && end->pair->aborted);
    if (reset->reason == MUX_REMOTE_RESET) /* a reset arrives after all data that was sent */
        sim_require(end->node->sim, end->received == get_remote_end(end)->stream.sent);
    close_end(end);
}

static void start_end(struct sim_stream_end *end)
{
    static const struct mux_stream_events events = {.on_payload_request = on_payload_request,
                                                    .on_data = on_data,
                                                    .on_headers = on_headers,
                                                    .on_reset = on_reset,
                                                    .on_resent = on_resent};
    mux_stream_init(&end->stream, &events);
    end->open = true;
    end->received = end->buffered_bytes = end->headers_received = 0;
    end->received_fin = false;
}

static void on_refused(struct mux_retry *retry, const struct mux_reset *reset)
{
    struct sim_stream *pair = container_of(retry, struct sim_stream, retry);
    if (reset->reason == MUX_DRAINING) { /* a retry must not deliver the stream twice */
        sim_require(pair->ends[0].node->sim, !pair->is_admitted);
        pair->is_refused_by_stop = pair->needs_link = true;
        return;
    }
    struct sim_node *node = pair->ends[0].node;
    bool has_small_windows = (link_get_features(node->link) & MUX_FEATURE_SMALL_WINDOWS) != 0;
    sim_require(node->sim, !pair->ends[1].open);
    /* With small windows, a lack of memory is never a reason to give up. */
    if (reset->reason != MUX_BACKEND_DOWN)
        sim_require(node->sim, reset->reason == MUX_OVERLOADED &&
                                   reset->needs_small_window == has_small_windows);
    pair->is_admitted = false;
    pair->needs_link = true;
}

static void on_done(struct mux_retry *retry, bool accepted)
{
    struct sim_stream *pair = container_of(retry, struct sim_stream, retry);
    /* A link that stays open resets a stream only before it is accepted, in a long outage. */
    if (!accepted && !pair->aborted)
        pair->aborted = link_is_in_long_outage(pair->ends[0].node->link);
    sim_require(pair->ends[0].node->sim, accepted ? pair->refusals == 0 : pair->aborted);
    pair->needs_link = false;
}

bool streams_on_open(void *user, const struct mux_open_params *open, struct mux_reset *refusal)
{
    struct sim_node *node = user;
    struct sim_stream *pair = &node->sim->streams[strtoul(open->service, nullptr, 10)];
    sim_require(node->sim, !pair->ends[1].open && pair->ends[1].sent == 0);
    if (pair->refusals > 0 && prng_is_one_in(&node->sim->prng, 2)) {
        pair->refusals--;
        *refusal = (struct mux_reset){.reason = MUX_BACKEND_DOWN};
        return false;
    }
    pair->is_admitted = true;
    start_end(&pair->ends[1]);
    mux_stream_attach(&pair->ends[1].stream, node->mux);
    return true;
}

void streams_check_retries_after_stop(const struct sim *sim)
{
    for (const struct sim_stream *pair = sim->streams; pair < sim->streams + sim->stream_count;
         pair++)
        sim_require(sim, pair->is_refused_by_stop == !pair->is_admitted);
}

void streams_add(struct sim *sim)
{
    struct sim_stream *pair = &sim->streams[sim->stream_count++];
    struct prng *prng = &sim->prng;
    *pair = (struct sim_stream){.retry = {.on_refused = on_refused, .on_done = on_done},
                                .refusals =
                                    prng_is_one_in(prng, 5) ? (unsigned)prng_next_size(prng, 3) : 0,
                                .needs_link = true};
    for (size_t i = 0; i < 2; i++)
        pair->ends[i] = (struct sim_stream_end){
            .pair = pair,
            .node = &sim->nodes[i],
            .pattern_seed = 2 * sim->stream_count + i,
            .header_bytes = prng_is_one_in(prng, 3) ? prng_next_size(prng, KIB(80)) : 0,
            .total = prng_next_size(prng, MIB(1)) - 1};
    start_end(&pair->ends[0]);
    pair->ends[0].stream.retry = &pair->retry;
}

static void open_stream(struct sim *sim, struct sim_stream *pair)
{
    struct mux_open_params open = {};
    snprintf(open.service, sizeof open.service, "%td", pair - sim->streams);
    pair->needs_link = !mux_stream_open(&pair->ends[0].stream, sim->nodes[0].mux, &open);
}

void streams_add_idle(struct sim *sim)
{
    streams_add(sim);
    struct sim_stream *pair = &sim->streams[sim->stream_count - 1];
    pair->refusals = 0;
    open_stream(sim, pair);
}

static bool write_and_read(struct sim *sim, struct sim_stream_end *end)
{
    bool busy = end->buffered_bytes > 0 || end->available < end->total || !end->started;
    if (end->available < end->total || !end->started) {
        end->available = min(end->total, end->available + prng_next_size(&sim->prng, KIB(512)));
        end->started = true;
        mux_stream_schedule(&end->stream);
    }
    end->stalled = !sim->apps_cooperate && end->stalled != prng_is_one_in(&sim->prng, 20);
    if (end->buffered_bytes > 0 && !end->stalled)
        consume_bytes(end, prng_is_one_in(&sim->prng, 2)
                               ? end->buffered_bytes
                               : prng_next_size(&sim->prng, end->buffered_bytes));
    return busy;
}

static bool run_application_step(struct sim *sim, struct sim_stream_end *end)
{
    struct sim_stream *pair = end->pair;
    bool is_responder = end == &pair->ends[1];
    if (!end->open)
        return false;
    if (is_responder && pair->refusals > 0) { /* the connection to the backend fails */
        pair->refusals--;
        mux_stream_close(&end->stream, &(struct mux_reset){MUX_BACKEND_DOWN, .refused = true});
        end->open = false;
    } else if (!sim->apps_cooperate && prng_is_one_in(&sim->prng, 400)) {
        pair->aborted = true;
        close_end(end);
    } else {
        if (is_responder && prng_is_one_in(&sim->prng, 2))
            mux_stream_accept(&end->stream);
        return write_and_read(sim, end);
    }
    return true;
}

bool streams_run_step(struct sim *sim, struct sim_stream *pair)
{
    bool busy = run_application_step(sim, &pair->ends[0]);
    busy |= run_application_step(sim, &pair->ends[1]);
    if (pair->needs_link) {
        open_stream(sim, pair);
        busy = true;
    }
    return busy;
}

/* Returns the memory for data that `end` may need without a further grant. */
static size_t get_committed_bytes(const struct sim_stream_end *end)
{
    const struct mux_stream *stream = &end->stream;
    if (stream->retry != nullptr) /* it has received nothing, and keeps all that it sends */
        return max(end->sent, mux_stream_is_attached(stream) ? stream->send_limit : 0);
    size_t window_bytes = end->buffered_bytes + stream->window.limit - stream->window.received;
    /* A copy that fits the first window waits only for the link. A longer one may wait forever. */
    bool may_stall = stream->is_resending && end->sent > stream->send_limit;
    return window_bytes + (may_stall ? end->sent - stream->send_limit : 0);
}

/* If every stream stalled now, each would stay within MUX_MIN_WINDOW and what it has charged to the
 * budgets. on_reset() checks the other half of the invariant: no stream is reset to free memory. */
void streams_check_credit(const struct sim *sim)
{
    for (size_t node_index = 0; node_index < 2; node_index++) {
        size_t charged_bytes = 0;
        size_t reserved_bytes = 0;
        for (const struct sim_stream *pair = sim->streams; pair < sim->streams + sim->stream_count;
             pair++) {
            const struct sim_stream_end *end = &pair->ends[node_index];
            const struct mux_window *window = &end->stream.window;
            if (!end->open)
                continue;
            size_t backed_bytes = window->size;
            charged_bytes += mux_window_get_charged_bytes(window);
            reserved_bytes += window->reserved_bytes;
            if (end->stream.retry_copy != nullptr) {
                const struct mux_window *backing = &end->stream.retry_copy->backing;
                backed_bytes += backing->size - MUX_MIN_WINDOW;
                charged_bytes += mux_window_get_charged_bytes(backing);
                reserved_bytes += backing->reserved_bytes;
            }
            sim_require(sim, get_committed_bytes(end) <= backed_bytes);
            sim_require(sim, window->size >= MUX_MIN_WINDOW && window->size <= sim->max_window);
            sim_require(sim, end->buffered_bytes <= window->size);
            sim_require(sim, window->limit - window->consumed <= window->size);
            sim_require(sim, get_remote_end(end)->stream.sent <= window->limit);
        }
        const struct sim_node *node = &sim->nodes[node_index];
        sim_require(sim, charged_bytes == budget_get_used(&node->window_budget));
        sim_require(sim, reserved_bytes == budget_get_used(&node->window_reserve));
        sim_require(sim, charged_bytes <= node->window_budget.limit &&
                             reserved_bytes <= node->window_reserve.limit);
    }
}
