/* Load generators on a bottleneck. Each uses one stream, and records its throughput and latency. */
#pragma once
#include "bottleneck.h"

constexpr int CLIENTS_MAX = 256;

enum sim_client_kind {
    CLIENT_UPLOAD,
    CLIENT_DOWNLOAD,
    CLIENT_SMALL, /* these three send the next request as soon as the one-byte response arrives */
    CLIENT_LARGE,
    CLIENT_TINY,
    CLIENT_KIND_COUNT
};

struct sim_client_end {
    struct mux_stream stream;
    struct sim_client *client;
    uint64_t unsent, received;
};

struct sim_client {
    enum sim_client_kind kind;
    struct sim_client_end ends[2]; /* the initiator's first */
    bool is_paused;
    uint64_t last_progress_ns; /* of the last response, or the last data of an upload or download */

    /* Since clients_measure(). */
    uint64_t received_bytes, max_wait_ns;
};

struct sim_clients {
    struct sim_bottleneck bottleneck;
    struct sim_client all[CLIENTS_MAX];
    size_t count, attached_count;
};

/* Totals for the unpaused clients of one kind, from the last clients_measure(). */
struct sim_client_stats {
    size_t count;
    uint64_t total_bytes, min_bytes, max_bytes, max_wait_ns;
};

/* Returns 0 for CLIENT_UPLOAD and CLIENT_DOWNLOAD. */
size_t client_get_request_bytes(enum sim_client_kind kind);

void clients_start(struct sim_clients *clients, const struct bottleneck_params *params);
void clients_add(struct sim_clients *clients, enum sim_client_kind kind, size_t count);

/* Resets the statistics, and runs the bottleneck for `ns`. */
void clients_measure(struct sim_clients *clients, uint64_t ns);
struct sim_client_stats clients_get_stats(const struct sim_clients *clients,
                                          enum sim_client_kind kind);

/* Pauses or resumes all existing clients. A paused client keeps its stream open. */
void clients_set_paused(struct sim_clients *clients, bool is_paused);
