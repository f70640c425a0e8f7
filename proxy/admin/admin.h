/* admin/admin.h: the HTTP server of the admin port: /healthz, /readyz, /status, /streams, /metrics,
 * /drain and /drained. Main thread only. */
#pragma once
#include "admin/drain_waiters.h"
#include "admin/snapshot.h"
#include "admin/stream_page.h"

struct admin;
struct event_base;

typedef void report_done_fn(void *user);

struct admin_hooks {
    void *user;
    bool (*is_draining)(void *user);
    void (*start_draining)(void *user);
    bool (*allows_remote_streams)(void *user);
    /* Appends a pid_t for each replaced process that still serves streams. */
    void (*append_predecessor_pids)(void *user, struct buffer *pids);
    /* Each starts filling its second argument, and later calls on_done(request). If it returns
     * false, it sets `err` and on_done does not run. */
    bool (*collect_snapshot)(void *user, struct snapshot *out, report_done_fn *on_done,
                             void *request, struct error *err);
    bool (*collect_streams)(void *user, struct stream_page *page, report_done_fn *on_done,
                            void *request, struct error *err);
};

/* Takes ownership of the listening socket `fd`, and copies `hooks`. Returns nullptr on failure. */
struct admin *admin_new(struct event_base *base, int fd, const struct admin_hooks *hooks,
                        struct error *err);

/* See drain_waiters_set_phase(). Accepts nullptr. */
void admin_set_drain_phase(struct admin *admin, enum drain_phase phase);

/* Closes the listening socket; accepted requests continue. Call at most once. Accepts nullptr. */
void admin_close_port(struct admin *admin);

/* Call only when no on_done is pending. Accepts nullptr. */
void admin_free(struct admin *admin);
