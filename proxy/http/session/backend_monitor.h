/* http/session/backend_monitor.h: tells whether a connection to a backend is alive. Any input
 * proves that it is. Without input it sends one probe, which all calls share. Private to http/. */
#pragma once
#include "base/util.h"

struct h2_codec;

enum h2_backend_state {
    H2_BACKEND_RESPONSIVE,
    H2_BACKEND_REQUEST_SENT, /* there has been no input since a request */
    H2_BACKEND_PROBED,       /* nor since the probe */
    H2_BACKEND_SILENT        /* nor within the probe's timeout */
};

/* Embedded by a session in the client role. Only backend_monitor.c writes its members. */
struct h2_backend_monitor {
    struct h2_codec *codec;
    struct event *timer;
    uint64_t last_activity_ms;
    enum h2_backend_state state; /* the codec's on_change reports H2_BACKEND_SILENT and its end */
    bool is_timer_set;
    bool has_waiting_streams;
};

/* Borrows `codec`. Returns false when out of memory. Deinit is safe on a zeroed monitor. */
[[nodiscard]] bool h2_backend_monitor_init(struct h2_backend_monitor *monitor,
                                           struct h2_codec *codec);
void h2_backend_monitor_deinit(struct h2_backend_monitor *monitor);

void h2_backend_monitor_on_request(struct h2_backend_monitor *monitor);

/* Call when the backend has sent bytes, or has unblocked a write. */
void h2_backend_monitor_on_activity(struct h2_backend_monitor *monitor, uint64_t now_ms);

/* Returns true if the backend was active recently. Otherwise probes it, and runs on_backend_alive
 * for every stream at its next activity. */
[[nodiscard]] bool h2_backend_monitor_check_alive(struct h2_backend_monitor *monitor);
