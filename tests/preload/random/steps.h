/* tests/preload/random/steps.h: the steps of a random sequence. Each makes its own further choices,
 * logs them, checks its results against the model, and does nothing if the state of `endpoint`
 * rules it out. Main thread only. sequence.c has their weights. */
#pragma once
#include "transfer.h"

/* Where a step may run. Each scope includes the steps of the ones before it. */
enum step_scope {
    SCOPE_CONCURRENT, /* while other threads are in calls on the same connection */
    SCOPE_CHILD,      /* in a child process, since the step changes no descriptor */
    SCOPE_FORKED,     /* not after a child's exec, whose inherited epoll set may lack items */
    SCOPE_MAIN
};

/* sequence.c */
void run_step(enum step_scope scope, struct endpoint *endpoint);
void run_child_steps(enum step_scope scope);

/* io_steps.c */
void step_write(struct endpoint *endpoint);
void step_read(struct endpoint *endpoint);
void step_round_trips(struct endpoint *endpoint);
void step_read_without_data(struct endpoint *endpoint);
void step_write_nothing(struct endpoint *endpoint);
void step_write_corked(struct endpoint *endpoint);
void step_toggle_blocking(struct endpoint *endpoint);
void step_set_option(struct endpoint *endpoint);
void step_shutdown(struct endpoint *endpoint);

/* readiness_steps.c */
void step_wait_for_arrival(struct endpoint *endpoint);
void step_wait_for_all(struct endpoint *endpoint);
void step_wait_until_writable(struct endpoint *endpoint);
void step_low_watermark(struct endpoint *endpoint);
void step_read_queue_length(struct endpoint *endpoint);
void step_poll_epoll_set(struct endpoint *endpoint);
void step_change_epoll_item(struct endpoint *endpoint);
void step_wait_on_epoll_set(struct endpoint *endpoint);
void remove_epoll_item(struct endpoint *endpoint);

/* descriptor_steps.c */
void open_connection(struct endpoint *endpoint);
void close_duplicate(struct endpoint *endpoint);
void close_endpoint(struct endpoint *endpoint);
void close_connection(struct endpoint *endpoint);
void step_reconnect(struct endpoint *endpoint);
void step_duplicate(struct endpoint *endpoint);
void step_duplicate_and_close(struct endpoint *endpoint);

/* thread_steps.c */
void step_bulk_transfer(struct endpoint *endpoint);
void step_wake_thread(struct endpoint *endpoint);
void step_cancel_thread(struct endpoint *endpoint);
void step_close_during_read(struct endpoint *endpoint);
void step_add_item_during_wait(struct endpoint *endpoint);

/* signal_steps.c */
void step_interrupt(struct endpoint *endpoint);
void step_siglongjmp(struct endpoint *endpoint);
void step_write_in_handler(struct endpoint *endpoint);

/* process_steps.c */
void step_fork_and_exit(struct endpoint *endpoint);
void step_spawn_unrelated(struct endpoint *endpoint);
void step_run_in_child(struct endpoint *endpoint);
void step_transfer_with_child(struct endpoint *endpoint);
void step_daemonize(struct endpoint *endpoint);
void step_exec(struct endpoint *endpoint);

/* delay_steps.c */
/* Call it before any socket is open. The process exits when `model->pause_fd` is closed. */
void start_pause_process(void);
void step_pause_proxy(struct endpoint *endpoint);
void step_stall(struct endpoint *endpoint);
void exceed_idle_timeout(void);
