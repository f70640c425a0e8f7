/* mux/stream_pair.h: connects two streams of one worker directly, as socketpair() does, with no mux
 * between them. Their owners see the same callbacks, flow control and refusals as over a link. Call
 * only from that worker. */
#pragma once
#include "mux/stream.h"

/* As mux_events.on_open, but the callee passes `open` to mux_stream_attach_incoming(), with no mux.
 * open->service is empty, and the callee may set it. */
typedef bool stream_pair_open_fn(void *open_user, struct mux_open_params *open,
                                 struct mux_reset *refusal);

/* Every pointer is borrowed. */
struct stream_pair_settings {
    void (*on_wake)(void *user); /* requests a stream_pair_set_flush() */
    void *user;
    stream_pair_open_fn *on_open;
    size_t max_window;
    struct budget *window_reserve, *window_budget;
};

struct stream_pair_set;

/* Returns nullptr when out of memory. */
struct stream_pair_set *stream_pair_set_new(const struct stream_pair_settings *settings);

/* Resets all streams with the text `cause`; on_wake may still run. Accepts nullptr. */
void stream_pair_set_free(struct stream_pair_set *set, const char *cause);

/* Runs one batch of the streams' callbacks. Do not call from within one of them. */
void stream_pair_set_flush(struct stream_pair_set *set);

/* As mux_shrink_idle_windows(). */
void stream_pair_set_shrink_idle_windows(struct stream_pair_set *set);

/* As mux_stream_open(). A later flush calls on_open exactly once, with `open_user`, to obtain the
 * other stream. Returns false when out of memory. */
[[nodiscard]] bool stream_pair_open(struct stream_pair_set *set, struct mux_stream *stream,
                                    const struct mux_open_params *open, void *open_user);
