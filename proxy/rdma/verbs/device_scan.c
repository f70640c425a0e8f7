#include "rdma/verbs/device_scan.h"

#include "base/string_util.h"
#include "rdma/verbs/cm.h"
#include "rdma/verbs/device.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <ifaddrs.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* An address vector has 8 bits for the index. */
constexpr int GIDS_PER_PORT = 256;

/* Some iWARP devices report no MTU. */
constexpr int DEFAULT_MTU_BYTES = 1024;

constexpr char NAME_SEPARATORS[] = ", \t";

/* How far the scan got. The reported error is that of the port which got furthest. */
enum scan_stage {
    STAGE_NONE,
    STAGE_DEVICE,
    STAGE_PORT,
    STAGE_GID,
    STAGE_LOCAL_PORT
};

struct device_scanner {
    struct device_scan *scan;
    const struct list *open_devices;
    struct blocking_pool *blocking_pool;
    const struct rdma_settings *settings;
    struct ifaddrs *interfaces;
    enum scan_stage stage;
    struct error discarded_error;
    bool has_local_gid; /* a RoCE GID is in this network namespace, even if its port is down */
};

/* Returns where to write an error of `stage`. Only the first one of the highest stage is kept. */
static struct error *get_stage_error(struct device_scanner *scanner, enum scan_stage stage)
{
    if (stage <= scanner->stage)
        return &scanner->discarded_error;
    scanner->stage = stage;
    return &scanner->scan->port_error;
}

static struct address copy_address(const struct sockaddr *from)
{
    struct address address = {};
    if (from != nullptr && (from->sa_family == AF_INET || from->sa_family == AF_INET6))
        memcpy(&address, from, from->sa_family == AF_INET ? sizeof address.v4 : sizeof address.v6);
    return address;
}

static unsigned get_prefix_bits(const struct ifaddrs *interface)
{
    struct address mask = copy_address(interface->ifa_netmask);
    const uint8_t *bytes = nullptr;
    unsigned bits = 0;
    for (size_t i = 0, len = address_get_ip(&mask, &bytes); i < len; i++)
        bits += (unsigned)__builtin_popcount(bytes[i]);
    return bits;
}

/* A pod on a shared device sees the node's GIDs but not their prefix lengths: assume the usual. */
static void find_subnet(const struct device_scanner *scanner, struct rdma_port *port)
{
    struct address ip = rdma_address_get_ip(&port->address, 0);
    port->is_in_local_netns = port->address.fabric == RDMA_INFINIBAND;
    port->prefix_bits = ip.any.sa_family == AF_INET ? 24 : 64;
    for (const struct ifaddrs *current = scanner->interfaces; current != nullptr;
         current = current->ifa_next) {
        struct address interface_ip = copy_address(current->ifa_addr);
        if (address_equal(&interface_ip, &ip)) {
            port->is_in_local_netns = true;
            port->prefix_bits = get_prefix_bits(current);
        }
    }
}

static bool is_link_local(const uint8_t gid[16])
{
    return gid[0] == 0xfe && (gid[1] & 0xc0) == 0x80;
}

/* RoCE v1 and link-local GIDs would pass the handshake, but are not routable. */
static bool is_usable_gid(const struct ibv_gid_entry *entry, const struct rdma_port *port,
                          int configured_index)
{
    if (entry->port_num != port->number || entry->gid_index >= GIDS_PER_PORT)
        return false;
    if (configured_index >= 0)
        return entry->gid_index == (uint32_t)configured_index;
    if (port->address.fabric == RDMA_INFINIBAND)
        return entry->gid_index == 0;
    return entry->gid_type == IBV_GID_TYPE_ROCE_V2 && !is_link_local(entry->gid.raw);
}

static void set_port_down_error(struct device_scanner *scanner, const struct rdma_port *port,
                                enum scan_stage stage)
{
    struct error *err = get_stage_error(scanner, stage);
    error_set(err, 0, "%s port %u is down", port->device_name, port->number);
    error_add_hint(err, "check its cable and network interface (ip link) or, on InfiniBand, the "
                        "subnet manager");
}

static void add_gids(struct device_scanner *scanner, struct rdma_port *port, bool is_active,
                     const struct buffer *table)
{
    const struct ibv_gid_entry *entries = (const void *)table->data;
    int configured_index = scanner->settings->gid_index;
    for (size_t i = 0; i < table->len / sizeof *entries; i++) {
        if (!is_usable_gid(&entries[i], port, configured_index))
            continue;
        port->gid_index = (uint8_t)entries[i].gid_index;
        memcpy(port->address.gid, entries[i].gid.raw, sizeof port->address.gid);
        find_subnet(scanner, port);
        scanner->has_local_gid |= port->is_in_local_netns && port->address.fabric == RDMA_ROCE;
        if (is_active)
            buffer_append(&scanner->scan->ports, port, sizeof *port);
        else if (port->is_in_local_netns && port->address.fabric == RDMA_ROCE)
            set_port_down_error(scanner, port, STAGE_LOCAL_PORT);
    }
    if (!is_active)
        return;
    struct error *err = get_stage_error(scanner, STAGE_GID);
    error_set(err, 0, "no usable GID on %s port %u", port->device_name, port->number);
    error_add_hint(err, configured_index >= 0
                            ? "check gid_index in [rdma]"
                            : "RoCE v2 needs an IP address on the port's network interface");
}

/* An iWARP port's GID is a MAC address, so test each local IP address for a binding to `port`. */
static void add_addresses(struct device_scanner *scanner, struct rdma_port *port)
{
    struct error *err = get_stage_error(scanner, STAGE_GID);
    error_set(err, 0, "no usable address on %s port %u", port->device_name, port->number);
    error_add_hint(err,
                   "iWARP needs an IP address on the port's network interface, in this network "
                   "namespace");
    for (const struct ifaddrs *current = scanner->interfaces; current != nullptr;
         current = current->ifa_next) {
        struct address interface_ip = copy_address(current->ifa_addr);
        rdma_address_set_ip(&port->address, &interface_ip);
        if (interface_ip.any.sa_family == AF_UNSPEC || address_is_loopback(&interface_ip) ||
            is_link_local(port->address.gid))
            continue;
        find_subnet(scanner, port);
        if (cm_is_address_on_port(port, err))
            buffer_append(&scanner->scan->ports, port, sizeof *port);
    }
}

static unsigned get_speed_mbit(const struct ibv_port_attr *attributes)
{
    /* Indexed by the position of the bit that is set. */
    static const unsigned lane_mbit[] = {2500, 5000, 10000, 10000, 14000, 25000, 50000, 100000};
    static const unsigned lanes[] = {1, 4, 8, 12, 2, 0, 0, 0};
    if (attributes->active_speed == 0 || attributes->active_width == 0)
        return 0;
    return lane_mbit[__builtin_ctz(attributes->active_speed)] *
           lanes[__builtin_ctz(attributes->active_width)];
}

static struct rdma_port make_port(const struct device_scanner *scanner, struct rdma_device *device,
                                  uint8_t number, const struct ibv_port_attr *attributes)
{
    struct rdma_port port = {
        .device = device,
        .number = number,
        .address = {.fabric = RDMA_INFINIBAND, .lid = attributes->lid},
        .needs_grh = (attributes->flags & IBV_QPF_GRH_REQUIRED) != 0,
        .pkey_count = attributes->pkey_tbl_len,
        .mtu_bytes =
            attributes->active_mtu != 0 ? 128U << attributes->active_mtu : DEFAULT_MTU_BYTES,
        .speed_mbit = get_speed_mbit(attributes),
        .numa_node = device->numa_node,
    };
    string_copy(port.device_name, sizeof port.device_name, device->verbs->device->name);
    if (device->verbs->device->transport_type == IBV_TRANSPORT_IWARP)
        port.address.fabric = RDMA_IWARP;
    else if (attributes->link_layer == IBV_LINK_LAYER_ETHERNET)
        port.address.fabric = RDMA_ROCE;
    if (scanner->settings->mtu_bytes != 0)
        port.mtu_bytes = min(port.mtu_bytes, scanner->settings->mtu_bytes);
    return port;
}

/* ibv_query_gid_table() fails if the array is too small, so `capacity` covers all ports. */
static void read_gid_table(const struct rdma_device *device, size_t capacity, struct buffer *table)
{
    struct ibv_gid_entry *entries = calloc(capacity + 1, sizeof *entries);
    if (entries == nullptr)
        return;
    ssize_t count = ibv_query_gid_table(device->verbs, entries, capacity + 1, 0);
    if (count > 0)
        buffer_append(table, entries, (size_t)count * sizeof *entries);
    free(entries);
}

/* Returns 0 or an errno value. */
static int query_ports(const struct rdma_device *device, struct ibv_port_attr *ports,
                       size_t *gid_count)
{
    for (unsigned i = 0; i < device->port_count; i++) {
        int code = ibv_query_port(device->verbs, (uint8_t)(i + 1), &ports[i]);
        if (code != 0)
            return code;
        *gid_count += (size_t)ports[i].gid_tbl_len;
    }
    return 0;
}

static void scan_device(struct device_scanner *scanner, struct rdma_device *device,
                        struct error *err)
{
    const char *name = device->verbs->device->name;
    unsigned configured_port = scanner->settings->port;
    unsigned port_count = device->port_count;
    size_t gid_count = 0;
    struct ibv_port_attr *ports = calloc(port_count + 1U, sizeof *ports);
    int code = ports != nullptr ? query_ports(device, ports, &gid_count) : ENOMEM;
    if (code != 0) {
        error_set(err, code, "cannot query the ports of %s", name);
        device->is_dead = true;
        free(ports);
        return;
    }

    struct buffer table = {};
    read_gid_table(device, gid_count, &table);
    error_set(err, 0, "the RDMA device %s has no port %u", name, configured_port);
    for (unsigned number = 1; number <= port_count; number++) {
        if (configured_port != 0 && configured_port != number)
            continue;
        struct rdma_port port = make_port(scanner, device, (uint8_t)number, &ports[number - 1]);
        bool is_active = ports[number - 1].state == IBV_PORT_ACTIVE;
        if (!is_active)
            set_port_down_error(scanner, &port, STAGE_PORT);
        if (port.address.fabric != RDMA_IWARP)
            add_gids(scanner, &port, is_active, &table);
        else if (is_active)
            add_addresses(scanner, &port);
    }
    buffer_free(&table);
    free(ports);
}

static bool is_listed(const char *list, const char *name)
{
    if (list[0] == '\0')
        return true;
    for (size_t len = 0; *list != '\0'; list += len) {
        list += strspn(list, NAME_SEPARATORS);
        len = strcspn(list, NAME_SEPARATORS);
        if (len == strlen(name) && memcmp(list, name, len) == 0)
            return true;
    }
    return false;
}

static struct rdma_device *find_or_open_device(struct device_scanner *scanner,
                                               struct ibv_device *ibv_device, struct error *err)
{
    if (ibv_device->transport_type != IBV_TRANSPORT_IB &&
        ibv_device->transport_type != IBV_TRANSPORT_IWARP) {
        error_set(err, 0, "the RDMA device %s is not RoCE, InfiniBand or iWARP", ibv_device->name);
        return nullptr;
    }
    list_for_each (node, scanner->open_devices) {
        struct rdma_device *device = container_of(node, struct rdma_device, node);
        if (device->verbs->device == ibv_device && !device->is_dead)
            return device;
    }
    struct rdma_device *device = device_open(ibv_device, scanner->blocking_pool, err);
    if (device != nullptr)
        list_append(&scanner->scan->opened, &device->node);
    return device;
}

/* NVIDIA's driver rejects a GID of another namespace, and such a GID may belong to another pod. */
static void drop_foreign_gids(struct buffer *found)
{
    struct rdma_port *ports = (void *)found->data;
    size_t kept = 0;
    for (size_t i = 0; i < found->len / sizeof *ports; i++)
        if (ports[i].is_in_local_netns)
            ports[kept++] = ports[i];
    found->len = kept * sizeof *ports;
}

static void mark_removed_devices(const struct list *open_devices, struct ibv_device **devices,
                                 int count)
{
    list_for_each (node, open_devices) {
        struct rdma_device *device = container_of(node, struct rdma_device, node);
        int index = 0;
        while (index < count && devices[index] != device->verbs->device)
            index++;
        if (index == count)
            device->is_dead = true;
    }
}

static void scan_devices(struct device_scanner *scanner, struct ibv_device **devices, int count)
{
    const char *configured_names = scanner->settings->device;
    error_set(&scanner->scan->port_error, 0,
              "no RDMA device is named %s (device in [rdma]); there is %s", configured_names,
              devices[0]->name);
    if (getifaddrs(&scanner->interfaces) != 0) {
        error_set(&scanner->scan->port_error, errno, "cannot list the network interfaces");
        return;
    }
    for (int i = 0; i < count; i++) {
        if (!is_listed(configured_names, devices[i]->name))
            continue;
        struct error *err = get_stage_error(scanner, STAGE_DEVICE);
        struct rdma_device *device = find_or_open_device(scanner, devices[i], err);
        if (device != nullptr)
            scan_device(scanner, device, err);
    }
    freeifaddrs(scanner->interfaces);
    if (scanner->has_local_gid)
        drop_foreign_gids(&scanner->scan->ports);
}

/* Copies the last component of the first path that matches `pattern` to `name`. */
static bool find_first_match(const char *pattern, char *name, size_t size)
{
    glob_t found;
    bool is_found = glob(pattern, 0, nullptr, &found) == 0;
    if (is_found)
        snprintf(name, size, "%s", strrchr(found.gl_pathv[0], '/') + 1);
    globfree(&found);
    return is_found;
}

/* Determines why libibverbs lists no device. */
static void diagnose_empty_list(struct error *err)
{
    char device[IBV_SYSFS_NAME_MAX];
    char node[IBV_SYSFS_NAME_MAX];
    char path[IBV_SYSFS_PATH_MAX];
    if (!find_first_match("/sys/class/infiniband/*", device, sizeof device)) {
        error_set(err, 0, "no RDMA device");
        error_add_hint(err, "load the device's driver, or try Soft-RoCE: "
                            "rdma link add rxe0 type rxe netdev IFACE");
        return;
    }
    if (!find_first_match("/sys/class/infiniband_verbs/uverbs*", node, sizeof node)) {
        error_set(err, 0, "the RDMA device %s has no uverbs interface", device);
        error_add_hint(err, "modprobe ib_uverbs");
        return;
    }
    (void)find_first_match("/dev/infiniband/uverbs*", node, sizeof node); /* a pod has a subset */
    snprintf(path, sizeof path, "/dev/infiniband/%s", node);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0) {
        error_set(err, errno, "the RDMA device %s may not be opened: %s", device, path);
        error_add_hint(err, "%s", DEVICE_ACCESS_HINT);
        return;
    }
    close(fd);
    error_set(err, 0, "the kernel lists the RDMA device %s, but its verbs provider is missing",
              device);
    error_add_hint(err, "install ibverbs-providers, or the vendor's");
}

void device_scan_run(struct device_scan *scan, const struct rdma_settings *settings,
                     const struct list *open_devices, struct blocking_pool *blocking_pool)
{
    struct device_scanner scanner = {.scan = scan,
                                     .open_devices = open_devices,
                                     .blocking_pool = blocking_pool,
                                     .settings = settings};
    int count = 0;
    *scan = (struct device_scan){};
    list_init(&scan->opened);
    struct ibv_device **devices = ibv_get_device_list(&count);
    if (devices == nullptr) {
        diagnose_empty_list(&scan->port_error);
        return;
    }
    mark_removed_devices(open_devices, devices, count);
    if (count > 0)
        scan_devices(&scanner, devices, count);
    else
        diagnose_empty_list(&scan->port_error);
    ibv_free_device_list(devices);
    if (scan->ports.failed)
        error_set(&scan->port_error, ENOMEM, "cannot list the RDMA ports");
}
