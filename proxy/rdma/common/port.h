/* rdma/common/port.h: a device port with one of its GIDs. A plain value that is valid for one
 * connection attempt: GID tables differ between pods, and change when a link flaps. */
#pragma once
#include "net/address.h"

constexpr int RDMA_DEVICE_NAME_SIZE = 64;

/* The values go on the wire. */
enum rdma_fabric : uint8_t {
    RDMA_ROCE,
    RDMA_INFINIBAND,
    RDMA_IWARP,
    RDMA_FABRIC_COUNT
};

/* The address of a port on the fabric. */
struct rdma_address {
    enum rdma_fabric fabric;
    uint16_t lid;
    uint8_t gid[16]; /* on iWARP, the IP address encoded as a RoCE v2 GID */
};

struct rdma_device;

struct rdma_port {
    struct rdma_device *device; /* borrowed */
    char device_name[RDMA_DEVICE_NAME_SIZE];
    uint8_t number, gid_index;
    struct rdma_address address;
    bool is_in_local_netns; /* the GID belongs to this network namespace */
    unsigned prefix_bits;   /* of the GID's subnet */
    bool needs_grh;
    uint16_t pkey_count;
    unsigned mtu_bytes, speed_mbit;
    int numa_node;     /* or -1 */
    size_t link_count; /* this worker's RC queue pairs on `device` */
};

/* Return the name for messages, such as "RoCE", and for JSON, such as "roce". */
const char *rdma_fabric_get_display_name(enum rdma_fabric fabric);
const char *rdma_fabric_get_name(enum rdma_fabric fabric);

/* Convert between the GID and an IP address. */
struct address rdma_address_get_ip(const struct rdma_address *address, uint16_t port);
void rdma_address_set_ip(struct rdma_address *address, const struct address *ip);
