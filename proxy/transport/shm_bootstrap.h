/* transport/shm_bootstrap.h: the Unix socket over which two shm transports pass file descriptors.
 * The initiator listens on a random name, and sends the name and a secret in its OFFER. Every
 * message on the socket carries that secret. */
#pragma once
#include "net/address.h"

struct shm_bootstrap_token {
    uint8_t socket_name[12];
    uint8_t secret[16];
};

struct shm_bootstrap {
    struct shm_bootstrap_token token;
    int listeners[2];    /* the abstract socket, and the one in shm_dir; -1 if unused */
    struct address file; /* of the last listener, to unlink it */
};

/* Generates the token and listens. `directory` may be nullptr. Call shm_bootstrap_close() even
 * after a failure. */
[[nodiscard]] bool shm_bootstrap_listen(struct shm_bootstrap *bootstrap, const char *directory,
                                        struct error *err);

/* Idempotent. */
void shm_bootstrap_close(struct shm_bootstrap *bootstrap);

/* Connects to the initiator and sends `count` descriptors. Returns the socket, or -1. */
int shm_bootstrap_connect(const struct shm_bootstrap_token *token, const char *directory,
                          const int *fds, size_t count, struct error *err);

/* Accepts the queued connection that has sent the secret and `count` descriptors, which it stores
 * in `fds`. Returns the socket, or -1. */
int shm_bootstrap_accept(struct shm_bootstrap *bootstrap, int *fds, size_t count,
                         struct error *err);

[[nodiscard]] bool shm_bootstrap_send_fds(int fd, const struct shm_bootstrap_token *token,
                                          const int *fds, size_t count);

/* Receives the secret and exactly `count` descriptors, which the caller then owns. On failure every
 * element of `fds` is -1. */
[[nodiscard]] bool shm_bootstrap_receive_fds(int fd, const struct shm_bootstrap_token *token,
                                             int *fds, size_t count);
