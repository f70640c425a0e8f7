/* health/health_monitor.h: runs the health checks of all services on one dedicated thread. The
 * functions are for the main thread, unless stated otherwise. */
#pragma once
#include "event/loop_thread.h"
#include "health/health_checker.h"

struct health_monitor;

/* `on_update` runs on the monitor's thread, and may block it. Returns nullptr on failure. */
struct health_monitor *health_monitor_start(uint32_t dns_refresh_ms, health_update_fn *on_update,
                                            void *user, struct error *err);

/* Publishes no further update. Accepts nullptr. */
void health_monitor_stop(struct health_monitor *monitor);

/* Replaces all checks with those of `config`. An unchanged check keeps its state. */
void health_monitor_apply_config(struct health_monitor *monitor, const struct config *config);

/* Returns the saved state of `service`, or nullptr. Runs on the monitor's thread. */
typedef const struct health_state *health_state_find_fn(void *user, const char *service);

/* For a hot restart, around the first health_monitor_apply_config(): its checks start from the
 * state that `find_state` returns. The second call blocks until they have published that state. */
void health_monitor_begin_restore(struct health_monitor *monitor, health_state_find_fn *find_state,
                                  void *user);
void health_monitor_finish_restore(struct health_monitor *monitor);

/* Monitor's thread only. Copies to the empty `out`, unless `service` has no health check. */
void health_monitor_save_state(const struct health_monitor *monitor, const char *service,
                               struct health_state *out);

struct loop_thread *health_monitor_get_thread(const struct health_monitor *monitor);

/* Monitor's thread only. Does nothing if `service` has no health check. */
void health_monitor_for_each_result(const struct health_monitor *monitor, const char *service,
                                    health_result_fn *callback, void *user);
