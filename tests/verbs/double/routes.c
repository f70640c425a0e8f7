/* Decides whether one queue pair can reach another, from addresses, P_Keys and MTUs. */
#include "objects.h"

#include <errno.h>
#include <string.h>

constexpr int PKEY_FULL_MEMBER = 0x8000;

static bool is_same_gid(const union ibv_gid *a, const union ibv_gid *b)
{
    return memcmp(a, b, sizeof *a) == 0;
}

static bool responds_to_arp(const union ibv_gid *gid)
{
    for (const struct fake_host *host = fake.hosts; host < fake.hosts + FAKE_HOSTS; host++)
        for (int i = 0; i < host->device_count; i++)
            for (int index = 0; index < FAKE_GIDS; index++)
                if (is_same_gid(&host->devices[i].gids[index].gid, gid))
                    return host->devices[i].fault != FAKE_FAILS_ARP;
    return false;
}

/* core/verbs.c: rdma_check_ah_attr(), and ib_resolve_eth_dmac(). */
int fake_check_route(const struct fake_device *device, const struct ibv_ah_attr *path)
{
    require_port(path->port_num);
    if (!path->is_global)
        return (device->port.flags & IBV_QPF_GRH_REQUIRED) != 0 ? EINVAL : 0;
    uint8_t index = path->grh.sgid_index;
    if (index >= FAKE_GIDS || device->gids[index].gid.global.interface_id == 0)
        return ENODATA;
    if (device->model.infiniband)
        return 0;
    if (device->gids[index].foreign && device->model.refuses_foreign_gids)
        return ENODEV;
    return device->fault != FAKE_FAILS_ARP && responds_to_arp(&path->grh.dgid) ? 0 : ETIMEDOUT;
}

bool fake_resolve_neighbor(const struct ibv_context *context)
{
    if (fake_device_from_context(context)->model.infiniband || fake.resolve == nullptr)
        return true;
    return fake.resolve();
}

/* The source or destination of a packet. */
struct fake_route_endpoint {
    const struct fake_device *device;
    const struct ibv_ah_attr *path; /* of the packets that this endpoint sends */
    const struct fake_gid *gid;
    unsigned pkey;
};

static struct fake_route_endpoint make_endpoint(const struct fake_qp *qp,
                                                const struct ibv_ah_attr *path)
{
    const struct fake_device *device = fake_device_from_context(qp->qp.context);
    return (struct fake_route_endpoint){
        .device = device,
        .path = path,
        .gid = &device->gids[path->is_global ? path->grh.sgid_index : 0],
        .pkey = device->pkeys[qp->init_attr.pkey_index]};
}

static bool do_pkeys_match(unsigned local, unsigned remote)
{
    return local % PKEY_FULL_MEMBER != 0 && local % PKEY_FULL_MEMBER == remote % PKEY_FULL_MEMBER &&
           ((local | remote) & PKEY_FULL_MEMBER) != 0;
}

/* Between subnets a real packet also needs its router's LID, which is not modelled. */
static bool is_routable_on_infiniband(const struct fake_route_endpoint *from,
                                      const struct fake_route_endpoint *to)
{
    const struct ibv_ah_attr *path = from->path;
    const struct ibv_port_attr *port = &to->device->port;
    const union ibv_gid *target = &to->gid->gid;
    if (path->is_global && !is_same_gid(&path->grh.dgid, target))
        return false;
    if (from->gid->gid.global.subnet_prefix != target->global.subnet_prefix)
        return path->is_global && path->grh.hop_limit > 1;
    return path->dlid == port->lid &&
           (path->is_global || (port->flags & IBV_QPF_GRH_REQUIRED) == 0);
}

/* Every path has a router, which RoCE v1 and link-local addresses cannot cross. */
static bool is_routable_on_ethernet(const struct fake_route_endpoint *from,
                                    const struct fake_route_endpoint *to)
{
    const struct ibv_global_route *route = &from->path->grh;
    return from->gid->type == IBV_GID_TYPE_ROCE_V2 && route->dgid.raw[0] != 0xfe &&
           route->hop_limit > 1 && is_same_gid(&route->dgid, &to->gid->gid);
}

static bool is_reachable(const struct fake_route_endpoint *from,
                         const struct fake_route_endpoint *to)
{
    const struct fake_device *source = from->device;
    const struct fake_device *target = to->device;
    if (source->fault != FAKE_NO_FAULT || target->fault != FAKE_NO_FAULT ||
        source->model.infiniband != target->model.infiniband ||
        !do_pkeys_match(from->pkey, to->pkey))
        return false;
    return source->model.infiniband ? is_routable_on_infiniband(from, to)
                                    : is_routable_on_ethernet(from, to);
}

static bool fits_network_mtu(size_t packet)
{
    return fake.network_mtu == 0 || packet <= fake.network_mtu;
}

struct fake_qp *fake_find_destination(const struct fake_qp *from, size_t len)
{
    struct fake_qp *to = fake_find_qp(from->rtr_attr.dest_qp_num);
    if (to == nullptr || to->qp.qp_type != IBV_QPT_RC || to->qp.state < IBV_QPS_RTR ||
        to->qp.state > IBV_QPS_RTS || !fits_network_mtu(min(len, 128U << from->rtr_attr.path_mtu)))
        return nullptr;
    struct fake_route_endpoint source = make_endpoint(from, &from->rtr_attr.ah_attr);
    struct fake_route_endpoint target = make_endpoint(to, &to->rtr_attr.ah_attr);
    return is_reachable(&source, &target) && is_reachable(&target, &source) ? to : nullptr;
}

/* A UD queue pair receives datagrams for every GID of its port. */
bool fake_is_datagram_routable(const struct fake_qp *from, const struct ibv_ah_attr *path,
                               const struct fake_qp *to, size_t len)
{
    struct fake_route_endpoint source = make_endpoint(from, path);
    struct fake_route_endpoint target = make_endpoint(to, &to->rtr_attr.ah_attr);
    for (int index = 0; index < FAKE_GIDS; index++)
        if (path->is_global && is_same_gid(&target.device->gids[index].gid, &path->grh.dgid))
            target.gid = &target.device->gids[index];
    return len <= 128U << source.device->port.active_mtu &&
           len <= 128U << target.device->port.active_mtu && fits_network_mtu(len) &&
           is_reachable(&source, &target);
}
