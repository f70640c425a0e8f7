/* rdma/verbs/partition.h: selects an InfiniBand partition by P_Key, because the same table index
 * can mean different partitions on different hosts. */
#pragma once
#include "rdma/common/qp_params.h"

struct partition {
    uint16_t index, pkey;
    uint16_t fallback_pkey; /* the P_Key at index 0, for a peer that lacks `pkey`; or 0 */
};

/* Selects `configured_pkey` unless it is 0, else a P_Key of `remote`, else the port's first full
 * membership. `remote` is zeroed until the peer's parameters arrive. Zeroes *out on other fabrics.
 * Blocks: call it from a blocking task. */
[[nodiscard]] bool partition_select(const struct rdma_port *port, uint16_t configured_pkey,
                                    const struct qp_params *remote, struct partition *out,
                                    struct error *err);

/* Returns whether ports with the P_Keys `local` and `remote` can communicate. */
[[nodiscard]] bool partition_check_compatible(uint16_t local, uint16_t remote, struct error *err);
