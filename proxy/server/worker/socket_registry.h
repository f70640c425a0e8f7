/* server/worker/socket_registry.h: the listening sockets of this process, whether bound here or
 * inherited from the process that it replaces. Main thread only. */
#pragma once
#include "base/hash.h"
#include "base/list.h"
#include "net/address.h"

#include <sys/types.h>

/* Wire values of RESTART_SOCKET. */
enum socket_role : uint8_t {
    SOCKET_ROLE_ROUTE,
    SOCKET_ROLE_PEER,
    SOCKET_ROLE_ADMIN,
    SOCKET_ROLE_COUNT
};

enum socket_group_state {
    SOCKET_GROUP_INHERITED, /* not opened yet; the registry owns its descriptors */
    SOCKET_GROUP_OPENED,
    SOCKET_GROUP_ACTIVE
};

/* The sockets of one endpoint. Read-only outside socket_registry.c. */
struct socket_group {
    struct list node;
    struct hash_node endpoint_node;
    enum socket_group_state state;
    enum socket_role role;
    struct endpoint endpoint;
    int *fds;
    size_t count;
    size_t listening_count; /* the others call listen() in socket_registry_commit() */
};

/* Must not move after socket_registry_init(). */
struct socket_registry {
    struct list groups;
    struct hash_table by_endpoint;
    size_t inherited_count;
    const char *hint; /* added to EADDRINUSE errors; borrowed, or nullptr */
};

void socket_registry_init(struct socket_registry *registry);

/* Removes the socket files of the active groups. */
void socket_registry_deinit(struct socket_registry *registry);

/* Takes ownership of `fd`. Returns false when out of memory. */
[[nodiscard]] bool socket_registry_inherit_socket(struct socket_registry *registry,
                                                  enum socket_role role,
                                                  const struct endpoint *endpoint, int fd);

/* Returns a group of at least `min_count` sockets, or nullptr on failure. It includes every
 * inherited one, since closing that would reset the connections in its backlog. The caller owns
 * the descriptors and keeps them open while the group exists. `mode` is for a new socket file, or
 * 0. */
const struct socket_group *socket_registry_open_group(struct socket_registry *registry,
                                                      enum socket_role role,
                                                      const struct endpoint *endpoint, mode_t mode,
                                                      size_t min_count, struct error *err);

/* Call one of these after opening groups. Until the commit, no new socket takes connections from
 * the old process. */
void socket_registry_commit(struct socket_registry *registry);
void socket_registry_roll_back(struct socket_registry *registry);

/* Closes the inherited groups that were not opened, and removes their socket files. */
void socket_registry_close_unused(struct socket_registry *registry);

/* Removes the group, if it exists, and its socket file. */
void socket_registry_remove_group(struct socket_registry *registry, enum socket_role role,
                                  const struct endpoint *endpoint);

/* Removes all groups but keeps their socket files, which now belong to a successor. */
void socket_registry_clear_keeping_files(struct socket_registry *registry);

/* Returns how many leading descriptors are distinct sockets; the others are duplicates. */
size_t socket_group_count_distinct(const struct socket_group *group);
