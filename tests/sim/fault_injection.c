/* Random failures of channels and fabrics, within the limits of sim->fault_mode. */
#include "sim.h"

static bool is_exempt(const struct sim *sim, enum transport_kind kind)
{
    switch (sim->fault_mode) {
    case FAULTS_EXCEPT_TCP:
        return kind == TRANSPORT_TCP;
    case FAULTS_EXCEPT_BEST:
        return kind == sim->order.kinds[0];
    case FAULTS_ALL:
        return false;
    default:
        return true;
    }
}

static bool can_inject_fault(const struct sim *sim, const struct sim_channel *channel)
{
    if (!is_exempt(sim, channel->kind))
        return true;
    /* Only after both nodes have received on it, so that outages cannot add up to resume_timeout.
     */
    const struct sim_transport *endpoints = channel->endpoints;
    return sim->fault_mode == FAULTS_EXCEPT_TCP &&
           channel == network_find_channel(sim, TRANSPORT_TCP) && endpoints[1].is_validated &&
           endpoints[0].transport.status.pong != 0;
}

bool faults_should_cut_channel(struct sim *sim, const struct sim_channel *channel)
{
    return prng_is_one_in(&sim->prng, 600) && can_inject_fault(sim, channel);
}

static void inject_channel_fault(struct sim *sim, struct sim_channel *channel)
{
    struct prng *prng = &sim->prng;
    struct sim_transport *endpoint = &channel->endpoints[prng_next_below(prng, 2)];
    bool resets = channel->kind == TRANSPORT_TCP && prng_is_one_in(prng, 2);
    switch (prng_next_below(prng, 4)) {
    case 0:
        channel->is_cut = true;
        break;
    case 1:
        endpoint->fails_next_send = true;
        break;
    case 2:
        network_fail_endpoint(endpoint, resets ? TRANSPORT_LOST : TRANSPORT_AUTH_FAILED);
        break;
    default:
        network_fail_endpoint(&channel->endpoints[0], resets ? TRANSPORT_RESET : TRANSPORT_LOST);
        network_fail_endpoint(&channel->endpoints[1], resets ? TRANSPORT_RESET : TRANSPORT_LOST);
        break;
    }
}

/* Fails the initiator's unvalidated transports, so that their ANSWER messages arrive stale. */
static void fail_offers(struct sim *sim)
{
    list_for_each (list_node, &sim->channels) {
        struct sim_channel *channel = container_of(list_node, struct sim_channel, list_node);
        if (!channel->endpoints[0].is_validated && !is_exempt(sim, channel->kind))
            network_fail_endpoint(&channel->endpoints[0], TRANSPORT_LOST);
    }
}

void faults_inject(struct sim *sim)
{
    struct prng *prng = &sim->prng;
    enum transport_kind kind = (enum transport_kind)prng_next_below(prng, TRANSPORT_KIND_COUNT);
    struct sim_channel *channel =
        prng_is_one_in(prng, 100) ? network_find_channel(sim, kind) : nullptr;
    if (channel != nullptr && can_inject_fault(sim, channel))
        inject_channel_fault(sim, channel);
    if (prng_is_one_in(prng, 100))
        fail_offers(sim);

    if (is_exempt(sim, kind))
        return;
    if (sim->fabrics[kind] != FABRIC_UP && prng_is_one_in(prng, 100))
        sim->fabrics[kind] = FABRIC_UP;
    else if (prng_is_one_in(prng, 300))
        sim->fabrics[kind] = prng_is_one_in(prng, 2) ? FABRIC_SILENT : FABRIC_DOWN;
}

void faults_clear(struct sim *sim)
{
    sim->fault_mode = FAULTS_NONE;
    for (size_t kind = 0; kind < TRANSPORT_KIND_COUNT; kind++)
        sim->fabrics[kind] = FABRIC_UP;
    list_for_each (list_node, &sim->channels) {
        struct sim_channel *channel = container_of(list_node, struct sim_channel, list_node);
        channel->endpoints[0].fails_next_send = channel->endpoints[1].fails_next_send = false;
    }
}
