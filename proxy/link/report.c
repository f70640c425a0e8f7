#include "link/internal.h"

#include "base/string_util.h"

const char *link_state_get_name(enum link_state state)
{
    static const char *const names[] = {[LINK_CONNECTING] = "connecting",
                                        [LINK_UP] = "up",
                                        [LINK_RESUMING] = "resuming",
                                        [LINK_DRAINING] = "draining"};
    return names[state];
}

const char *link_report_get_queue_pair_name(const struct link_report *report)
{
    if (!report->has_transport || report->transport != TRANSPORT_RDMA)
        return nullptr;
    return report->datagrams ? "datagram" : "connected";
}

void link_counters_add(struct link_counters *sum, const struct link_counters *more)
{
    sum->bytes_sent += more->bytes_sent;
    sum->bytes_received += more->bytes_received;
    sum->failovers += more->failovers;
    sum->returns += more->returns;
    sum->resumes += more->resumes;
    sum->transport.credit_stalls += more->transport.credit_stalls;
    sum->transport.qp_errors += more->transport.qp_errors;
    sum->transport.work_requests += more->transport.work_requests;
    sum->transport.bulk_bytes += more->transport.bulk_bytes;
    sum->transport.rekeys += more->transport.rekeys;
    sum->transport.retransmits += more->transport.retransmits;
    sum->transport.dropped_packets += more->transport.dropped_packets;
}

static enum link_state get_reported_state(const struct link *link)
{
    if (link->active.path == nullptr)
        return link->active.last_path == nullptr ? LINK_CONNECTING : LINK_RESUMING;
    if (link->suspend_cause != nullptr)
        return LINK_RESUMING;
    return mux_get_state(link->mux)->draining || link->is_retired ? LINK_DRAINING : LINK_UP;
}

void link_fill_report(const struct link *link, struct link_report *out)
{
    const struct mux_state *state = mux_get_state(link->mux);
    const struct path_set *set = &link->path_set;
    *out = (struct link_report){
        .is_initiator = link->is_initiator,
        .state = get_reported_state(link),
        .consecutive_failures = set->order.count > 0 ? set->paths[set->order.kinds[0]].failures : 0,
        .stream_count = state->stream_count,
        .unhealthy_service_count = state->unhealthy_service_count,
        .counters = link->counters,
    };
    out->counters.transport.credit_stalls += state->window_stalls - link->stalls_reported;
    string_copy(out->identity.names, sizeof out->identity.names, link->peer->identity);
    string_copy(out->peer, sizeof out->peer, link->peer->name);
    string_copy(out->address, sizeof out->address, link->peer->address);
    if (link->suspend_cause != nullptr)
        string_copy(out->reason, sizeof out->reason, link->suspend_cause);
    else if (link->is_retired)
        string_copy(out->reason, sizeof out->reason, "replaced by a new link");
    else
        path_set_format_reason(set, link->active.path, out->reason, sizeof out->reason);
    const struct path *active = link->active.path;
    if (active == nullptr)
        return;
    out->has_transport = true;
    out->transport = active->properties->primary;
    out->datagrams = path_is_substitute(active);
    out->encrypted = link->encrypt && !active->properties->shares_memory;
    out->rtt_us = active->rtt_us;
    if (active->transport->ops->fill_device_report != nullptr)
        active->transport->ops->fill_device_report(active->transport, &out->device);
}
