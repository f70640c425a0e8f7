#include "server/worker/socket_registry.h"

#include "base/log.h"
#include "net/address.h"
#include "net/socket.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

static struct socket_group *group_from_node(struct list *node)
{
    return container_of(node, struct socket_group, node);
}

static struct socket_group *find_group(const struct socket_registry *registry,
                                       enum socket_role role, const struct endpoint *endpoint)
{
    hash_for_each (node, &registry->by_endpoint, endpoint_hash(HASH_SEED, endpoint)) {
        struct socket_group *group = container_of(node, struct socket_group, endpoint_node);
        if (group->role == role && endpoint_equal(&group->endpoint, endpoint))
            return group;
    }
    return nullptr;
}

static struct socket_group *create_group(struct socket_registry *registry, enum socket_role role,
                                         const struct endpoint *endpoint,
                                         enum socket_group_state state)
{
    struct socket_group *group = malloc(sizeof *group);
    if (group == nullptr)
        return nullptr;
    *group = (struct socket_group){.state = state, .role = role, .endpoint = *endpoint};
    list_append(&registry->groups, &group->node);
    hash_table_insert(&registry->by_endpoint, &group->endpoint_node,
                      endpoint_hash(HASH_SEED, endpoint));
    registry->inherited_count += state == SOCKET_GROUP_INHERITED;
    return group;
}

static void close_sockets(struct socket_group *group)
{
    while (group->count > 0)
        close(group->fds[--group->count]);
}

static void free_group(struct socket_registry *registry, struct socket_group *group)
{
    if (group->state == SOCKET_GROUP_INHERITED) {
        close_sockets(group);
        registry->inherited_count--;
    }
    list_remove(&group->node);
    hash_table_remove(&registry->by_endpoint, &group->endpoint_node);
    free(group->fds);
    free(group);
}

/* Takes ownership of `fd`. If that is -1, `err` is already set. */
static bool add_socket(struct socket_group *group, int fd, struct error *err)
{
    if (fd < 0)
        return false;
    int *grown = reallocarray(group->fds, group->count + 1, sizeof *grown);
    if (grown == nullptr) {
        close(fd);
        return error_set(err, ENOMEM, "cannot listen on %s",
                         endpoint_format(&group->endpoint).text);
    }
    group->fds = grown;
    group->fds[group->count++] = fd;
    return true;
}

void socket_registry_init(struct socket_registry *registry)
{
    *registry = (struct socket_registry){};
    list_init(&registry->groups);
}

bool socket_registry_inherit_socket(struct socket_registry *registry, enum socket_role role,
                                    const struct endpoint *endpoint, int fd)
{
    struct socket_group *group = find_group(registry, role, endpoint);
    if (group == nullptr)
        group = create_group(registry, role, endpoint, SOCKET_GROUP_INHERITED);
    if (group == nullptr) {
        close(fd);
        return false;
    }
    struct error ignored;
    return add_socket(group, fd, &ignored);
}

static void enable_reuseport(const struct socket_group *group)
{
    int on = 1;
    for (size_t i = 0; i < group->count; i++)
        (void)setsockopt(group->fds[i], SOL_SOCKET, SO_REUSEPORT, &on, sizeof on);
}

/* Sets SO_REUSEPORT on the inherited sockets that overlap `endpoint`, so that it can be bound too.
 * Returns false if there are none. */
static bool share_port_with_inherited(const struct socket_registry *registry,
                                      const struct endpoint *endpoint)
{
    bool found = false;
    if (registry->inherited_count == 0 || endpoint->kind == ENDPOINT_UNIX)
        return false;
    list_for_each (node, &registry->groups) {
        const struct socket_group *other = group_from_node(node);
        if (other->state == SOCKET_GROUP_INHERITED &&
            endpoint_overlaps(&other->endpoint, endpoint)) {
            enable_reuseport(other);
            found = true;
        }
    }
    return found;
}

static int create_listening_socket(const struct socket_group *group, bool reuse_port, mode_t mode,
                                   struct error *err)
{
    return group->role == SOCKET_ROLE_ROUTE
               ? socket_listen_for_clients(&group->endpoint, reuse_port, mode, err)
               : socket_listen(&group->endpoint, reuse_port, err);
}

/* Binds one socket per worker, so that the kernel distributes connections among them. */
static bool bind_new_port(struct socket_group *group, mode_t mode, size_t min_count,
                          struct error *err)
{
    /* The first bind is exclusive, so that it fails if another process has the port. */
    if (!add_socket(group, create_listening_socket(group, false, mode, err), err))
        return false;
    if (min_count == 1 || group->endpoint.kind == ENDPOINT_UNIX)
        return true;
    close_sockets(group);
    while (group->count < min_count)
        if (!add_socket(group, create_listening_socket(group, true, 0, err), err))
            return false;
    return true;
}

static bool duplicate_socket(struct socket_group *group, size_t min_count, struct error *err)
{
    while (group->count < min_count) {
        int fd = fcntl(group->fds[0], F_DUPFD_CLOEXEC, 0);
        if (fd < 0)
            return error_set(err, errno, "cannot share a listener among the workers");
        if (!add_socket(group, fd, err))
            return false;
    }
    group->listening_count = group->count;
    return true;
}

/* Defers listen() to the commit. Otherwise a failed startup would reset connections queued here. */
static bool bind_additional_sockets(struct socket_group *group, size_t min_count, struct error *err)
{
    if (group->count < min_count)
        enable_reuseport(group);
    while (group->count < min_count) {
        if (!add_socket(group, socket_bind_reuse_port(&group->endpoint, err), err))
            return false;
        socket_set_reset_on_close(group->fds[group->count - 1], group->role == SOCKET_ROLE_ROUTE);
    }
    return true;
}

static bool fill_group(const struct socket_registry *registry, struct socket_group *group,
                       mode_t mode, size_t min_count, struct error *err)
{
    bool shares_port = group->count > 0 || share_port_with_inherited(registry, &group->endpoint);
    if (!shares_port && !bind_new_port(group, mode, min_count, err))
        return false;
    group->listening_count = group->count;
    return group->endpoint.kind == ENDPOINT_UNIX ? duplicate_socket(group, min_count, err)
                                                 : bind_additional_sockets(group, min_count, err);
}

const struct socket_group *socket_registry_open_group(struct socket_registry *registry,
                                                      enum socket_role role,
                                                      const struct endpoint *endpoint, mode_t mode,
                                                      size_t min_count, struct error *err)
{
    struct socket_group *group = find_group(registry, role, endpoint);
    if (group != nullptr)
        registry->inherited_count--;
    else
        group = create_group(registry, role, endpoint, SOCKET_GROUP_OPENED);
    if (group == nullptr) {
        error_set(err, ENOMEM, "cannot listen on %s", endpoint_format(endpoint).text);
        return nullptr;
    }
    group->state = SOCKET_GROUP_OPENED;
    if (fill_group(registry, group, mode, min_count, err))
        return group;
    if (err->code == EADDRINUSE && registry->hint != nullptr)
        error_add_hint(err, "%s", registry->hint);
    close_sockets(group);
    free_group(registry, group);
    return nullptr;
}

void socket_registry_commit(struct socket_registry *registry)
{
    list_for_each (node, &registry->groups) {
        struct socket_group *group = group_from_node(node);
        if (group->state != SOCKET_GROUP_OPENED)
            continue;
        group->state = SOCKET_GROUP_ACTIVE;
        for (; group->listening_count < group->count; group->listening_count++)
            if (listen(group->fds[group->listening_count], INT32_MAX) != 0)
                log_error("cannot listen on %s: %s", endpoint_format(&group->endpoint).text,
                          strerror(errno));
    }
}

static void free_groups_in_state(struct socket_registry *registry, enum socket_group_state state,
                                 bool remove_files)
{
    list_for_each_safe (node, &registry->groups) {
        struct socket_group *group = group_from_node(node);
        if (group->state != state)
            continue;
        if (remove_files)
            socket_remove_file(&group->endpoint);
        free_group(registry, group);
    }
}

void socket_registry_roll_back(struct socket_registry *registry)
{
    free_groups_in_state(registry, SOCKET_GROUP_OPENED, false);
}

void socket_registry_close_unused(struct socket_registry *registry)
{
    free_groups_in_state(registry, SOCKET_GROUP_INHERITED, true);
}

void socket_registry_remove_group(struct socket_registry *registry, enum socket_role role,
                                  const struct endpoint *endpoint)
{
    struct socket_group *group = find_group(registry, role, endpoint);
    if (group == nullptr)
        return;
    socket_remove_file(endpoint);
    free_group(registry, group);
}

void socket_registry_clear_keeping_files(struct socket_registry *registry)
{
    list_for_each_safe (node, &registry->groups)
        free_group(registry, group_from_node(node));
}

void socket_registry_deinit(struct socket_registry *registry)
{
    free_groups_in_state(registry, SOCKET_GROUP_ACTIVE, true);
    socket_registry_clear_keeping_files(registry);
}

size_t socket_group_count_distinct(const struct socket_group *group)
{
    return group->endpoint.kind == ENDPOINT_UNIX ? 1 : group->count;
}
