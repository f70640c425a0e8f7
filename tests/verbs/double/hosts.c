/* Initializes the double's hosts and devices, and lists their network interfaces. */
#include "objects.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

constexpr int WIDTH_4X = 2;
constexpr int SPEED_25_GBIT = 32;

struct fake_interface {
    struct ifaddrs entry;
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } address, mask;
};

struct fake_gid *fake_set_gid(struct fake_device *device, int index, enum ibv_gid_type type,
                              const char *ip)
{
    struct fake_gid *gid = &device->gids[index];
    *gid = (struct fake_gid){.type = type};
    assert_int_equal(inet_pton(AF_INET6, ip, &gid->gid), 1);
    return gid;
}

static void assign_addresses(struct fake_device *device, int host, int number)
{
    char ip[48];
    snprintf(ip, sizeof ip, "fe80::%d:%d", number, host + 1);
    if (device->model.infiniband) {
        device->port.link_layer = IBV_LINK_LAYER_INFINIBAND;
        device->port.lid = (uint16_t)(10 * (host + 1) + number);
        fake_set_gid(device, 0, IBV_GID_TYPE_IB, ip);
        return;
    }
    device->port.link_layer = IBV_LINK_LAYER_ETHERNET;
    device->port.flags = IBV_QPF_GRH_REQUIRED;
    fake_set_gid(device, 0, IBV_GID_TYPE_ROCE_V2, ip);
    snprintf(ip, sizeof ip, "::ffff:10.0.%d.%d", number, host + 1);
    fake_set_gid(device, 1, IBV_GID_TYPE_ROCE_V1, ip);
    fake_set_gid(device, 3, IBV_GID_TYPE_ROCE_V2, ip);
}

void fake_reset(uint64_t seed, const struct device_model *model, int device_count)
{
    LOCKED;
    require(fake.live_objects == 0, "the previous test leaked %zu objects", fake.live_objects);
    fake = (struct fake_verbs){.prng = {seed}, .current_host = &fake.hosts[0]};
    for (int i = 0; i < FAKE_HOSTS; i++) {
        struct fake_host *host = &fake.hosts[i];
        host->device_count = device_count;
        host->lock_limit_bytes = SIZE_MAX;
        for (int number = 0; number < device_count; number++) {
            struct fake_device *device = &host->devices[number];
            *device = (struct fake_device){
                .device = {.node_type = IBV_NODE_CA, .transport_type = IBV_TRANSPORT_IB},
                .host = host,
                .model = *model,
                .port = {.state = IBV_PORT_ACTIVE,
                         .max_mtu = IBV_MTU_4096,
                         .active_mtu = IBV_MTU_4096,
                         .gid_tbl_len = model->gid_table_len,
                         .pkey_tbl_len = model->infiniband ? FAKE_PKEYS : 1,
                         .active_width = WIDTH_4X,
                         .active_speed = SPEED_25_GBIT},
                .pkeys = {0xffff},
            };
            snprintf(device->device.name, sizeof device->device.name, "fake%d", number);
            assign_addresses(device, i, number);
        }
    }
}

static struct ifaddrs *add_interface(const union ibv_gid *gid, struct ifaddrs *next)
{
    static char name[] = "fake";
    static const uint8_t mapped[12] = {[10] = 0xff, 0xff};
    struct fake_interface *self = fake_allocate(sizeof *self);
    self->entry = (struct ifaddrs){.ifa_next = next,
                                   .ifa_name = name,
                                   .ifa_flags = IFF_UP | IFF_RUNNING,
                                   .ifa_addr = &self->address.any,
                                   .ifa_netmask = &self->mask.any};
    if (memcmp(gid->raw, mapped, sizeof mapped) == 0) {
        self->address.any.sa_family = self->mask.any.sa_family = AF_INET;
        memcpy(&self->address.v4.sin_addr, gid->raw + sizeof mapped, 4);
        memset(&self->mask.v4.sin_addr, 0xff, 3);
    } else {
        self->address.any.sa_family = self->mask.any.sa_family = AF_INET6;
        memcpy(&self->address.v6.sin6_addr, gid->raw, sizeof gid->raw);
        memset(&self->mask.v6.sin6_addr, 0xff, 8);
    }
    return &self->entry;
}

/* The real function takes the kernel's RTNL lock, so it counts as a call that can sleep. */
int getifaddrs(struct ifaddrs **ifap)
{
    LOCKED_AND_MAY_SLEEP;
    *ifap = nullptr;
    for (int i = 0; i < fake.current_host->device_count; i++) {
        const struct fake_gid *gids = fake.current_host->devices[i].gids;
        for (const struct fake_gid *gid = gids; gid < gids + FAKE_GIDS; gid++)
            if (gid->type == IBV_GID_TYPE_ROCE_V2 && !gid->foreign)
                *ifap = add_interface(&gid->gid, *ifap);
    }
    return 0;
}

void freeifaddrs(struct ifaddrs *ifa)
{
    while (ifa != nullptr) {
        struct ifaddrs *next = ifa->ifa_next;
        free(ifa);
        ifa = next;
    }
}
