/* health/health_checker.h: the health check of one service. It probes each backend address
 * periodically and publishes each change of status. Call only from the thread of its loop. */
#pragma once
#include "base/hash.h"
#include "egress/backend_names.h"
#include "health/health_probe.h"
#include "health/health_state.h"

/* Consecutive results that change a status. The first result sets the status directly. */
constexpr unsigned HEALTH_UNHEALTHY_THRESHOLD = 3;
constexpr unsigned HEALTH_HEALTHY_THRESHOLD = 2;

/* Divides health_interval while the latest result differs from the status. */
constexpr unsigned HEALTH_FAST_INTERVAL_DIVISOR = 4;

/* Bounds the time that a worker spends on one update. */
constexpr size_t HEALTH_CHANGES_PER_UPDATE = 128;

/* Valid only during on_update. */
struct health_update {
    const char *service;
    const struct backend_health_change *changes;
    size_t change_count;
    bool all_unhealthy;
};

/* Runs when a status may have changed. Before its first call, every address is unchecked. */
typedef void health_update_fn(void *user, const struct health_update *update);

/* Shared by all checkers of one thread. Every pointer is borrowed. */
struct health_checker_context {
    struct h2_context *http2;
    struct resolver *resolver;
    health_update_fn *on_update;
    void *user;
};

struct health_result {
    const struct address *address;
    const char *failure_reason; /* nullptr if healthy */
};

/* `result` is valid only during the call. */
typedef void health_result_fn(void *user, const struct health_result *result);

struct health_checker {
    struct list node; /* this and `name_node` are for its owner, who may also read `service` */
    struct hash_node name_node;
    char service[MUX_NAME_SIZE];
    const struct health_checker_context *context;
    struct health_probe_settings probe; /* owns its request_target */
    uint32_t interval_ms, delay_ms;
    struct backend_names *names;
    bool are_names_resolved;
    struct health_state state; /* its records are the probed addresses */
    size_t unhealthy_count;
    struct list changed_targets; /* whose status is not yet published */
    bool is_publishing;          /* false while no status has affected the choice of a backend */
    struct loop_task sync_task, publish_task;
    bool has_passed[][2]; /* for each of `names`: an IPv4, an IPv6 address was ever healthy */
};

/* Borrows `context` and copies from `service`. The first probe of each address starts after
 * `delay_ms`. Returns nullptr when out of memory. */
struct health_checker *health_checker_new(const struct health_checker_context *context,
                                          const struct config_service *service, uint32_t delay_ms);

/* Call directly after health_checker_new(). Each address in `state` keeps its status, except that
 * the first result of a different probe decides whether a healthy one still is. */
void health_checker_restore_state(struct health_checker *checker, const struct health_state *state);

/* As health_checker_restore_state(), from `previous`, which it frees. */
void health_checker_inherit_status(struct health_checker *checker, struct health_checker *previous);

/* With `publish_healthy`, final updates clear every status that it published. */
void health_checker_free(struct health_checker *checker, bool publish_healthy);

bool health_checker_matches_config(const struct health_checker *checker,
                                   const struct config_service *service);
void health_checker_for_each_result(const struct health_checker *checker,
                                    health_result_fn *callback, void *user);
