/* peer/handshake/settings.h: the settings that all links of a process share. Immutable once the
 * workers have started. */
#pragma once
#include "crypto/credentials.h"
#include "link/report.h"
#include "peer/handshake/handshake_limiter.h"
#include "rdma/driver.h"

struct peer_id {
    uint8_t bytes[16];
};

/* Every pointer is borrowed. */
struct peer_settings {
    char name[PEER_NAME_SIZE];
    struct peer_id incarnation, host; /* see peer_settings_init_ids() */
    uint64_t netns;                   /* likewise */
    uint32_t epoch;                   /* the number of hot restarts that led to this process */
    struct transport_order transports;
    uint64_t features;               /* the bits that our hellos set */
    struct credentials *credentials; /* or nullptr */
    bool has_certificate, has_secret, encrypt;
    uint64_t rekey_bytes;
    uint32_t failover_ms, resume_ms, max_probation_ms, handshake_ms, dns_refresh_ms;
    size_t stream_window_bytes, link_buffer_bytes;
    const char *shm_directory; /* or nullptr */
    struct rdma_settings rdma;
    struct budget *links, *window_reserve, *windows;
    struct qp_quota *qp_quota;
    struct handshake_limiter *accept_limiter; /* for incoming links; or nullptr */
    _Atomic uint64_t *handshake_failures;
};

static inline bool peer_id_equal(const struct peer_id *a, const struct peer_id *b)
{
    return memcmp(a, b, sizeof *a) == 0;
}
