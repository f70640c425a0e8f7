#include "rdma/common/port.h"

#include <string.h>

static const struct {
    const char *display_name, *name;
} fabrics[RDMA_FABRIC_COUNT] = {
    [RDMA_ROCE] = {"RoCE", "roce"},
    [RDMA_INFINIBAND] = {"InfiniBand", "infiniband"},
    [RDMA_IWARP] = {"iWARP", "iwarp"},
};

const char *rdma_fabric_get_display_name(enum rdma_fabric fabric)
{
    return fabrics[fabric].display_name;
}

const char *rdma_fabric_get_name(enum rdma_fabric fabric)
{
    return fabrics[fabric].name;
}

struct address rdma_address_get_ip(const struct rdma_address *address, uint16_t port)
{
    struct address ip = address_from_ip(address->gid, sizeof address->gid, port);
    address_unmap(&ip);
    return ip;
}

void rdma_address_set_ip(struct rdma_address *address, const struct address *ip)
{
    static const uint8_t mapped[sizeof address->gid] = {[10] = 0xff, [11] = 0xff};
    const uint8_t *bytes = mapped;
    size_t len = address_get_ip(ip, &bytes);
    memcpy(address->gid, mapped, sizeof mapped);
    memcpy(address->gid + sizeof address->gid - len, bytes, len);
}
