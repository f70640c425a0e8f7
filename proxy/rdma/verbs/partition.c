#include "rdma/verbs/partition.h"

#include "rdma/verbs/device.h"

#include <endian.h>
#include <infiniband/verbs.h>

constexpr int FULL_MEMBER = 0x8000;
constexpr int BASE_MASK = 0x7fff;

/* Returns 0 for an empty table entry. */
static uint16_t query_pkey(const struct rdma_port *port, uint16_t index)
{
    __be16 stored = 0;
    if (ibv_query_pkey(port->device->verbs, port->number, index, &stored) != 0)
        return 0;
    return (be16toh(stored) & BASE_MASK) != 0 ? be16toh(stored) : 0;
}

/* Returns the first full membership in the partition of `requested_pkey`, or else the first limited
 * one. A `requested_pkey` of 0 matches every partition. */
static struct partition find_partition(const struct rdma_port *port, uint16_t requested_pkey)
{
    struct partition limited = {};
    for (uint16_t index = 0; index < port->pkey_count; index++) {
        uint16_t pkey = query_pkey(port, index);
        if (pkey == 0 || (requested_pkey != 0 && ((pkey ^ requested_pkey) & BASE_MASK) != 0))
            continue;
        if ((pkey & FULL_MEMBER) != 0)
            return (struct partition){.index = index, .pkey = pkey};
        if (limited.pkey == 0)
            limited = (struct partition){.index = index, .pkey = pkey};
    }
    return limited;
}

static bool add_pkey_hint(struct error *err)
{
    error_add_hint(err,
                   "set pkey in [rdma] to one that both share, or add one in the subnet manager");
    return false;
}

bool partition_check_compatible(uint16_t local, uint16_t remote, struct error *err)
{
    if (((local ^ remote) & BASE_MASK) != 0)
        error_set(err, 0, "the peer is in partition 0x%04x, and this port is not",
                  remote & BASE_MASK);
    else if (local != 0 && ((local | remote) & FULL_MEMBER) == 0)
        error_set(err, 0, "both sides are only limited members of partition 0x%04x", local);
    else
        return true;
    return add_pkey_hint(err);
}

static bool select_without_remote(const struct rdma_port *port, uint16_t configured_pkey,
                                  struct partition *out, struct error *err)
{
    *out = find_partition(port, configured_pkey);
    if (configured_pkey == 0 && out->index != 0)
        out->fallback_pkey = query_pkey(port, 0);
    if (out->pkey != 0)
        return true;
    if (configured_pkey != 0)
        error_set(err, 0, "the port is not in partition 0x%04x", configured_pkey & BASE_MASK);
    else
        error_set(err, 0, "the port is in no partition");
    return add_pkey_hint(err);
}

static bool select_matching_remote(const struct rdma_port *port, uint16_t configured_pkey,
                                   uint16_t remote, struct partition *out, struct error *err)
{
    *out = find_partition(port, configured_pkey != 0 ? configured_pkey : remote);
    return partition_check_compatible(out->pkey, remote, err);
}

bool partition_select(const struct rdma_port *port, uint16_t configured_pkey,
                      const struct qp_params *remote, struct partition *out, struct error *err)
{
    struct error unused;
    *out = (struct partition){};
    if (port->address.fabric != RDMA_INFINIBAND)
        return true;
    if (remote->pkey == 0)
        return select_without_remote(port, configured_pkey, out, err);
    return select_matching_remote(port, configured_pkey, remote->pkey, out, err) ||
           (remote->fallback_pkey != 0 &&
            select_matching_remote(port, configured_pkey, remote->fallback_pkey, out, &unused));
}
