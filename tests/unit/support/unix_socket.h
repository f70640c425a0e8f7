/* A Unix socket in a temporary directory. Unlike TCP, it delivers data synchronously. */
#pragma once
#include "net/address.h"

struct unix_socket {
    char directory[32];
    struct endpoint endpoint;
};

/* Creates the directory but no socket. The caller calls unix_socket_remove(). */
void unix_socket_init(struct unix_socket *unix_socket);
void unix_socket_remove(struct unix_socket *unix_socket);

/* The caller owns the non-blocking descriptors. Only connecting may fail, returning -1. */
int unix_socket_listen(const struct unix_socket *unix_socket);
int unix_socket_connect(const struct unix_socket *unix_socket);
