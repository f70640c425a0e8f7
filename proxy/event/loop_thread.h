/* event/loop_thread.h: a thread that runs its own event loop and receives messages from others. */
#pragma once
#include "base/error.h"
#include "event/loop.h"
#include "event/message_queue.h"

struct loop_thread;

typedef bool loop_job_fn(void *argument);

/* `name` must outlive the thread. Returns nullptr and sets `err` on failure. */
struct loop_thread *loop_thread_start(const char *name, struct loop_idle_policy idle_policy,
                                      struct error *err);

/* Runs `last` on the thread after all messages posted so far, then joins and frees the thread and
 * its loop. Nothing may be posted to `thread` once this call has begun. */
void loop_thread_stop(struct loop_thread *thread, loop_job_fn *last, void *argument);

/* Use the loop only on its thread. */
struct loop *loop_thread_get_loop(struct loop_thread *thread);

/* Any thread. Returns at once; `message`, set up with message_init(), is delivered on `thread`. */
void loop_thread_post(struct loop_thread *thread, struct message *message);

/* Any other thread. Blocks until `run` has returned on `thread`, and returns its result. Calls and
 * posted messages share one FIFO queue. */
bool loop_thread_call(struct loop_thread *thread, loop_job_fn *run, void *argument);
