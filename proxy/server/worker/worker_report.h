/* server/worker/worker_report.h: collects counters and stream lists from the workers without
 * blocking the main thread. Main thread only.
 *
 * If a function returns true, `on_done` runs later on the main thread, and until then the output
 * belongs to the workers. If it returns false, it sets `err` and `on_done` does not run. */
#pragma once
#include "admin/admin.h"
#include "server/worker/worker_pool.h"

/* Sets the fields of `out`, initially zero, that come from the configuration, the budgets, the
 * workers and the health checks. Call snapshot_deinit() even on failure. */
[[nodiscard]] bool worker_pool_collect_snapshot(struct worker_pool *pool, struct snapshot *out,
                                                report_done_fn *on_done, void *user,
                                                struct error *err);

/* Runs stream_page_fill() to completion on each worker. */
[[nodiscard]] bool worker_pool_collect_streams(struct worker_pool *pool, struct stream_page *page,
                                               report_done_fn *on_done, void *user,
                                               struct error *err);
