/* peer/peer_manager.h: all outgoing and incoming links of a worker. Call only from that worker. */
#pragma once
#include "base/log.h"
#include "peer/peer_source.h"

/* Others may use its parts. */
struct peer_manager {
    const struct peer_settings *settings;
    struct transport_driver *drivers[TRANSPORT_PATH_COUNT]; /* none for tcp */
    struct resolver resolver;
    struct link_runner_set runner_set;
    struct dialer_set dialer_set;
    struct peer_source_set sources;
    struct health_publisher health_publisher;
    struct list watches; /* of struct peer_watch */
    struct loop_task notify_task;
    struct event *tick_timer;
    bool is_draining;
    struct log_limit refusal_log_limit;
};

/* While it is in `watches`, `on_change` runs once, at the end of the next loop iteration in which a
 * link may have become usable. The callback may add or remove any watch. */
struct peer_watch {
    struct list node;
    void (*on_change)(void *user);
    void *user;
};

/* Borrows `loop` and `settings`. Returns nullptr when out of memory. */
struct peer_manager *peer_manager_new(struct loop *loop, const struct peer_settings *settings,
                                      unsigned worker, link_runner_open_fn *on_open, void *user);

/* Closes every link, which resets its streams, and stops dialing. */
void peer_manager_stop(struct peer_manager *manager);

/* Call after peer_manager_stop(), once no peer_watch or resolver_watch remains. */
void peer_manager_free(struct peer_manager *manager);

/* Returns false if max_links is reached. */
bool peer_manager_can_add_link(const struct peer_manager *manager);

/* Responds to the peer's hello with a new link, a resume or a refusal. Borrows `handshake`. */
void peer_manager_accept_link(struct peer_manager *manager, struct handshake *handshake);

/* Fills `response` as peer_manager_accept_link() would for a resume, with no side effect. */
void peer_manager_evaluate_resume(const struct peer_manager *manager,
                                  const struct handshake_result *peer, struct hello *response);

/* As link_runner_set_enter_replaced_state(). */
void peer_manager_enter_replaced_state(struct peer_manager *manager);

/* Tells the peers of all current and later incoming links to open no more streams. */
void peer_manager_drain(struct peer_manager *manager);

/* Returns true if each incoming link has received DRAINED or is closing. */
bool peer_manager_is_drain_acknowledged(const struct peer_manager *manager);

/* Returns true if the peers have acked all that we sent and will open no more streams, so that
 * stopping loses nothing. Otherwise requests an ack from them. */
bool peer_manager_check_drained(struct peer_manager *manager);

/* Appends a struct link_report to `reports` for each link. */
void peer_manager_append_reports(struct peer_manager *manager, struct buffer *reports);
