#include "socket/attach.h"

#include "base/deadline.h"
#include "base/lock.h"
#include "base/process.h"
#include "base/real.h"
#include "scan/coverage.h"
#include "socket/socket_options.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/param.h>

/* A socket that was already busy and only needs larger rings retries after two more calls. */
constexpr int REATTACH_CALL_COUNT = ATTACH_AFTER_CALLS - 2;

constexpr int BACKOFF_MIN_MS = 250;
constexpr int BACKOFF_FACTOR = 4;
constexpr int REFUSED_BACKOFF_MAX_MS = 4000;
constexpr int STALLED_BACKOFF_MAX_MS = 16000;

/* Rings that stay open this long reset the socket's backoff. */
constexpr int BACKOFF_RESET_MS = 10000;

constexpr int EVICT_RETRY_MS = 10;

/* How often a busy socket checks whether other processes have closed it. */
constexpr int HOLDERS_CHECK_INTERVAL_MS = 10;

/* How long the absence of a control socket is cached, for all sockets of this process. */
constexpr int NO_PROXY_CACHE_MS = 200;

static atomic_bool request_in_progress;
static struct {
    struct ring_control_target target;
    uint64_t until_ms;
} no_proxy_cache; /* protected by request_in_progress */

static enum attach_result start_backoff(struct attach_state *attach, uint32_t max_ms)
{
    uint32_t backoff_ms =
        attach->backoff_ms == 0 ? BACKOFF_MIN_MS : BACKOFF_FACTOR * attach->backoff_ms;
    attach->backoff_ms = MIN(backoff_ms, max_ms);
    attach->not_before_ms = clock_read_coarse_ms() + attach->backoff_ms;
    return ATTACH_RETRY_LATER;
}

static enum attach_result handle_reply(struct attach_state *attach, struct app_ring *ring,
                                       struct ring_control_call *call)
{
    if (call->reply.status == RING_DENIED)
        return ATTACH_DENIED;
    if (call->reply.status == RING_RETRY_NOW) {
        attach->call_count = REATTACH_CALL_COUNT;
        return ATTACH_RETRY_LATER;
    }
    /* If mapping fails, the proxy closes the rings when it finds them unused. */
    if (call->reply.status != RING_GRANTED || !app_ring_map(ring, call))
        return start_backoff(attach, REFUSED_BACKOFF_MAX_MS);
    attach->bytes_written = call->reply.written_bytes;
    attach->attached_at_ms = clock_read_coarse_ms();
    process_log_debug("descriptor %d is on rings of %zu KiB", call->socket_fd, ring->size / 1024);
    return ATTACH_DONE;
}

static const char *get_failure_text(enum ring_control_result control_result)
{
    if (control_result == RING_CONTROL_OK)
        return "the proxy's /status has the reason";
    return control_result == RING_CONTROL_TIMED_OUT ? "the request to the proxy timed out"
                                                    : "no proxy owns the peer socket";
}

static bool is_in_no_proxy_cache(const struct ring_control_target *target)
{
    return no_proxy_cache.target.kind == target->kind &&
           no_proxy_cache.target.port == target->port &&
           clock_read_coarse_ms() < no_proxy_cache.until_ms;
}

static enum attach_result request_rings(struct attach_state *attach, struct app_ring *ring, int fd)
{
    struct ring_control_call call = {.request = {.kind = RING_ATTACH,
                                                 .ring_index = app_ring_find_free_index(),
                                                 .flags = RING_ACCEPTS_COMPACT},
                                     .socket_fd = fd};
    if (!ring_control_target_from_socket(fd, attach->accepted, &call.target) ||
        call.request.ring_index == RING_INDEX_COUNT || is_in_no_proxy_cache(&call.target))
        return start_backoff(attach, REFUSED_BACKOFF_MAX_MS);
    if (!socket_options_allow_rings(fd) || !coverage_allows_rings(fd))
        return ATTACH_DENIED;

    if (!app_notifiers_fill_request(&call.request))
        return start_backoff(attach, REFUSED_BACKOFF_MAX_MS);
    enum ring_control_result control_result = ring_control_send_request(&call);
    if (control_result == RING_CONTROL_NO_PROXY) {
        no_proxy_cache.target = call.target;
        no_proxy_cache.until_ms = clock_read_coarse_ms() + NO_PROXY_CACHE_MS;
    }
    enum attach_result result = control_result == RING_CONTROL_OK
                                    ? handle_reply(attach, ring, &call)
                                    : start_backoff(attach, REFUSED_BACKOFF_MAX_MS);
    if (result != ATTACH_DONE)
        process_log_debug("descriptor %d stays on its socket: %s", fd,
                          get_failure_text(control_result));
    ring_control_close_call(&call);
    return result;
}

enum attach_result attach_request_rings(struct attach_state *attach, struct app_ring *ring, int fd)
{
    if (clock_read_coarse_ms() < attach->not_before_ms || ring_control_is_proxy_paused()) {
        attach->call_count = 0;
        return ATTACH_RETRY_LATER;
    }
    /* Concurrent requests would each create a separate notifier for the same worker. */
    if (atomic_exchange(&request_in_progress, true))
        return ATTACH_RETRY_LATER;
    attach->call_count = 0;
    enum attach_result result = request_rings(attach, ring, fd);
    request_in_progress = false;
    return result;
}

bool attach_has_missed_write(const struct attach_state *attach, int fd)
{
    SCOPED_CALL_GUARD;
    struct tcp_info info = {};
    socklen_t len = sizeof info;
    bool has_info = REAL(getsockopt)(fd, IPPROTO_TCP, TCP_INFO, &info, &len) == 0;
    return has_info && info.tcpi_bytes_sent - info.tcpi_bytes_retrans + info.tcpi_notsent_bytes >
                           attach->bytes_written;
}

bool attach_record_close(struct attach_state *attach, enum ring_reason reason)
{
    attach->call_count = reason == RING_TOO_SMALL ? REATTACH_CALL_COUNT : 0;
    if (clock_read_coarse_ms() - attach->attached_at_ms >= BACKOFF_RESET_MS ||
        attach_is_transferred(attach))
        attach->backoff_ms = 0;
    if (reason == RING_STALLED || reason == RING_APPLICATION)
        start_backoff(attach, STALLED_BACKOFF_MAX_MS);
    return reason != RING_UNINTERCEPTED_WRITE && reason != RING_CLOSING && reason != RING_CORRUPT;
}

/* Returns RING_CONTROL_TIMED_OUT also if the proxy was too busy to accept the request. */
static enum ring_control_result send_socket_request(const struct attach_state *attach,
                                                    struct ring_control_call call)
{
    if (!ring_control_target_from_socket(call.socket_fd, attach->accepted, &call.target))
        return RING_CONTROL_NO_PROXY;
    enum ring_control_result result = ring_control_send_request(&call);
    ring_control_close_call(&call);
    return result == RING_CONTROL_OK && call.reply.status != RING_GRANTED ? RING_CONTROL_TIMED_OUT
                                                                          : result;
}

bool attach_evict_rings(const struct attach_state *attach, int fd, bool must_wait)
{
    SCOPED_CALL_GUARD;
    struct ring_control_call call = {
        .request.kind = RING_EVICT, .socket_fd = fd, .timeout_ms = must_wait ? -1 : 0};
    for (;;) {
        enum ring_control_result result = send_socket_request(attach, call);
        if (result != RING_CONTROL_TIMED_OUT || !must_wait)
            return result == RING_CONTROL_OK;
        REAL(poll)(nullptr, 0, EVICT_RETRY_MS);
    }
}

bool attach_check_exclusive(struct attach_state *attach, struct socket_holders *holders, int fd)
{
    if (!attach_is_transferred(attach))
        return true;
    uint64_t now_ms = clock_read_coarse_ms();
    if (now_ms >= attach->not_before_ms) {
        /* Cleared first, since a vfork() child may add a token and set it again meanwhile. */
        enum ring_cause cause = atomic_exchange(&attach->transfer_cause, RING_CAUSE_UNSPECIFIED);
        if (socket_holders_is_exclusive(holders, fd)) {
            attach->has_reported_cause = false;
            return true;
        }
        attach->transfer_cause = cause;
        attach->not_before_ms = now_ms + HOLDERS_CHECK_INTERVAL_MS;
        if (!attach->has_reported_cause) {
            process_log_debug("descriptor %d stays on its socket: another process may have it open",
                              fd);
            send_socket_request(
                attach, (struct ring_control_call){.request = {.kind = RING_REPORT, .cause = cause},
                                                   .socket_fd = fd});
        }
        attach->has_reported_cause = true;
    }
    attach->call_count = 0;
    return false;
}

void attach_reset_after_fork(void)
{
    request_in_progress = false;
}
