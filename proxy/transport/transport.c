#include "transport/transport.h"

#include "crypto/aead.h"

const struct transport_properties *transport_get_properties(enum transport_kind kind)
{
    static const struct transport_properties properties[TRANSPORT_PATH_COUNT] = {
        [TRANSPORT_TCP] = {.name = "tcp",
                           .primary = TRANSPORT_TCP,
                           .is_control = true,
                           .replay_growth_ms = 16,
                           .replay_growth_max_bytes = KIB(512)},
        /* Each RDMA WRITE wakes the receiver, and its acknowledgement the sender. Longer writes
         * amortize that cost, and the device continues them while either side is descheduled. */
        [TRANSPORT_RDMA] = {.name = "rdma",
                            .primary = TRANSPORT_RDMA,
                            .replay_growth_ms = 64,
                            .replay_growth_max_bytes = MIB(2)},
        [TRANSPORT_SHM] = {.name = "shm",
                           .primary = TRANSPORT_SHM,
                           .shares_memory = true,
                           .replay_growth_ms = 16,
                           .replay_growth_max_bytes = KIB(512)},
        [TRANSPORT_DATAGRAM] = {.name = "rdma datagrams",
                                .primary = TRANSPORT_RDMA,
                                .required_features = TRANSPORT_FEATURE_DATAGRAMS,
                                .replay_growth_ms = 16,
                                .replay_growth_max_bytes = KIB(512)},
    };
    return &properties[kind];
}

const char *transport_kind_get_name(enum transport_kind kind)
{
    return transport_get_properties(kind)->name;
}

bool transport_order_has(const struct transport_order *order, enum transport_kind kind)
{
    for (size_t i = 0; i < order->count; i++)
        if (order->kinds[i] == kind)
            return true;
    return false;
}

void transport_init(struct transport *transport, const struct transport_ops *ops,
                    enum transport_kind kind, const struct transport_setup *setup)
{
    *transport = (struct transport){.ops = ops,
                                    .kind = kind,
                                    .setup = *setup,
                                    .load_bytes = setup->load_bytes,
                                    .min_referenced_offset = UINT64_MAX};
    transport->setup.secret = nullptr;
}

void transport_fail(struct transport *transport, enum transport_failure failure,
                    const struct error *err)
{
    if (transport->failed)
        return;
    transport->failed = true;
    transport->setup.events->on_failed(transport->setup.user, transport, failure, err);
}

size_t transport_fit_unpinned_replay(struct transport *transport, size_t requested_bytes)
{
    return min(max(requested_bytes, KIB(512)), transport->setup.replay.size);
}

bool transport_create_aeads(const struct transport_setup *setup, struct aead **tx_aead,
                            struct aead **rx_aead, struct error *err)
{
    uint64_t *rekeys = &setup->counters->rekeys;
    *tx_aead = aead_new(setup->secret, setup->attempt, setup->is_initiator, setup->rekey_bytes,
                        rekeys, err);
    *rx_aead = aead_new(setup->secret, setup->attempt, !setup->is_initiator, 0, rekeys, err);
    return *tx_aead != nullptr && *rx_aead != nullptr;
}
