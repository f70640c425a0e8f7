#include "server/worker/process_state.h"

#include "base/resource_limits.h"
#include "base/string_util.h"
#include "link/settings.h"
#include "peer/handshake/hello.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/resource.h>

constexpr size_t PINNED_AUTO_MAX = MIB(256);

/* Credits prevent receiver-not-ready errors, but a device that is slow to fetch a posted receive
 * can still report one. The value 7 would retry indefinitely. */
constexpr unsigned RNR_RETRIES = 6;

static struct rdma_settings rdma_settings_from_config(const struct config_rdma *rdma)
{
    struct rdma_settings settings = {
        .queue_pairs = rdma->queue_pairs,
        .port = rdma->port == CONFIG_AUTO ? 0 : (unsigned)rdma->port,
        .gid_index = rdma->gid_index == CONFIG_AUTO ? -1 : (int)rdma->gid_index,
        .pkey = rdma->pkey == CONFIG_AUTO ? 0 : (uint16_t)rdma->pkey,
        .mtu_bytes = rdma->mtu_bytes,
        .dscp = (unsigned)rdma->dscp,
        .service_level = (unsigned)rdma->service_level,
        .ack_timeout_us = rdma->ack_timeout_us,
        .retries = (unsigned)rdma->retries,
        .rnr_retries = RNR_RETRIES,
        .slots = (unsigned)rdma->slots,
        .slot_bytes = rdma->slot_bytes,
        .bulk = rdma->bulk,
    };
    string_copy(settings.device, sizeof settings.device,
                rdma->device != nullptr ? rdma->device : "");
    return settings;
}

static size_t get_pinned_limit_bytes(uint64_t max_pinned_bytes)
{
    struct rlimit limit;
    if (max_pinned_bytes != CONFIG_AUTO)
        return max_pinned_bytes;
    if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || resource_limits_has_cap_ipc_lock())
        return PINNED_AUTO_MAX;
    return min(limit.rlim_cur, PINNED_AUTO_MAX);
}

static void init_peer_settings(struct process_state *process, const struct config *config)
{
    const struct config_proxy *proxy = &config->proxy;
    struct peer_settings *peer = &process->peer;
    *peer = (struct peer_settings){
        .transports = proxy->transport,
        .features = LINK_FEATURES,
        .has_certificate = proxy->cert_file != nullptr,
        .has_secret = proxy->secret_file != nullptr,
        .encrypt = proxy->encrypt,
        .rekey_bytes = proxy->rekey_after_bytes,
        .failover_ms = config_us_to_ms(proxy->failover_timeout_us),
        .resume_ms = config_us_to_ms(proxy->resume_timeout_us),
        .max_probation_ms = config_us_to_ms(proxy->max_probation_us),
        .handshake_ms = config_us_to_ms(proxy->handshake_timeout_us),
        .dns_refresh_ms = config_us_to_ms(proxy->dns_refresh_us),
        .stream_window_bytes = proxy->stream_window_bytes,
        .link_buffer_bytes = proxy->link_buffer_bytes,
        .shm_directory = process->shm_directory,
        .rdma = rdma_settings_from_config(&config->rdma),
        .links = &process->links,
        .window_reserve = &process->window_reserve,
        .windows = &process->windows,
        .qp_quota = &process->qp_quota,
        .accept_limiter = &process->handshake_limiter,
        .handshake_failures = &process->handshake_failures,
    };
    string_copy(peer->name, sizeof peer->name, proxy->name);
    peer_settings_init_ids(peer);
    rdma_driver_prepare_process();
    handshake_limiter_init(&process->handshake_limiter);
    qp_quota_init(&process->qp_quota, &process->pinned);
    peer->rdma.workers = process->worker_count;
    if (peer->rdma.queue_pairs == RDMA_QUEUE_PAIRS_CONNECTED)
        peer->features &= ~TRANSPORT_FEATURE_DATAGRAMS;
}

static struct loop_idle_policy get_idle_policy(const struct config_proxy *proxy)
{
    uint64_t spin_ns = proxy->spin_time_us * 1000;
    switch (proxy->poll) {
    case CONFIG_POLL_AUTO:
        return (struct loop_idle_policy){
            .yield = adaptive_poll_make_settings(spin_ns, resource_limits_can_be_throttled())};
    case CONFIG_POLL_YIELD:
        return (struct loop_idle_policy){.yield = {.spin_ns = spin_ns, .is_forced = true}};
    case CONFIG_POLL_ADAPTIVE:
        return (struct loop_idle_policy){.spin_ns = spin_ns};
    case CONFIG_POLL_SPIN:
        return (struct loop_idle_policy){.spin_ns = UINT64_MAX};
    default:
        return (struct loop_idle_policy){};
    }
}

bool process_state_load_credentials(const struct config_proxy *proxy, struct credentials **out,
                                    struct error *err)
{
    *out = nullptr;
    if (proxy->secret_file == nullptr && proxy->cert_file == nullptr)
        return true;
    struct credentials_settings files = {.secret_file = proxy->secret_file,
                                         .old_secret_file = proxy->old_secret_file,
                                         .cert_file = proxy->cert_file,
                                         .key_file = proxy->key_file,
                                         .ca_file = proxy->ca_file};
    *out = credentials_new(&files, err);
    return *out != nullptr;
}

bool process_state_init(struct process_state *process, const struct config *config,
                        const char *path, struct error *err)
{
    const struct config_proxy *proxy = &config->proxy;
    *process = (struct process_state){
        .streams.limit = proxy->max_streams,
        .links.limit = proxy->max_links,
        .windows.limit = proxy->max_buffered_bytes,
        .window_reserve.limit = mux_window_get_reserve_size(proxy->max_streams),
        .pinned.limit = get_pinned_limit_bytes(proxy->max_pinned_bytes),
        .idle_policy = get_idle_policy(proxy),
        .captures = ring_captures_new(),
        .header_limit_bytes = proxy->max_header_bytes,
        .http2_ping_ms = config_us_to_ms(proxy->http2_ping_us),
        .worker_count = proxy->workers == CONFIG_AUTO ? resource_limits_get_cpu_count()
                                                      : (unsigned)proxy->workers,
    };
    process->shm_directory = proxy->shm_dir != nullptr ? strdup(proxy->shm_dir) : nullptr;
    if ((proxy->shm_dir != nullptr && process->shm_directory == nullptr) ||
        process->captures == nullptr)
        return error_set(err, ENOMEM, "%s:1: cannot allocate the process state", path);
    ring_budgets_init(&process->ring_budgets, &process->windows);
    init_peer_settings(process, config);
    return process_state_load_credentials(proxy, &process->peer.credentials, err) ||
           error_set(err, 0, "%s:%u: %s", path, config->credentials_line, err->text);
}

void process_state_deinit(struct process_state *process)
{
    credentials_free(process->peer.credentials);
    free(process->shm_directory);
    ring_captures_free(process->captures);
}
