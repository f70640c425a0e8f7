#include "transport/shm_bootstrap.h"

#include "base/random.h"
#include "net/fd_passing.h"
#include "net/socket.h"

#include <errno.h>
#include <openssl/crypto.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Any local process can connect, so this many connections may be queued before the peer's. */
constexpr int BACKLOG = 16;

/* The address is abstract if `directory` is nullptr. */
static bool make_address(const struct shm_bootstrap_token *token, const char *directory,
                         struct address *out)
{
    char hex[2 * sizeof token->socket_name + 1];
    for (size_t i = 0; i < sizeof token->socket_name; i++)
        snprintf(hex + 2 * i, 3, "%02x", token->socket_name[i]);

    memset(out, 0, sizeof *out);
    out->local.sun_family = AF_UNIX;
    char *path = out->local.sun_path;
    size_t size = sizeof out->local.sun_path;
    int len = directory == nullptr ? snprintf(path + 1, size - 1, "sidelane-%s", hex)
                                   : snprintf(path, size, "%s/%s", directory, hex);
    errno = ENAMETOOLONG;
    return (size_t)len < size;
}

/* Sets *fd also on failure, for shm_bootstrap_close(). */
static bool create_listener(struct shm_bootstrap *bootstrap, const char *directory, int *fd)
{
    struct address *address = &bootstrap->file;
    if (!make_address(&bootstrap->token, directory, address))
        return false;
    *fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (*fd < 0 || bind(*fd, &address->any, address_get_len(address)) != 0 ||
        listen(*fd, BACKLOG) != 0)
        return false;
    /* The peer may run as another user. The token's secret authenticates it. */
    return directory == nullptr || chmod(address->local.sun_path, 0666) == 0;
}

bool shm_bootstrap_listen(struct shm_bootstrap *bootstrap, const char *directory, struct error *err)
{
    *bootstrap = (struct shm_bootstrap){.listeners = {-1, -1}};
    random_fill_bytes(&bootstrap->token, sizeof bootstrap->token);
    if (!create_listener(bootstrap, nullptr, &bootstrap->listeners[0]))
        return error_set(err, errno, "cannot listen on a Unix socket");
    if (directory != nullptr && !create_listener(bootstrap, directory, &bootstrap->listeners[1]))
        return error_set(err, errno, "cannot listen in shm_dir %s", directory);
    return true;
}

void shm_bootstrap_close(struct shm_bootstrap *bootstrap)
{
    if (bootstrap->listeners[1] >= 0)
        unlink(bootstrap->file.local.sun_path);
    for (size_t i = 0; i < COUNT_OF(bootstrap->listeners); i++) {
        if (bootstrap->listeners[i] >= 0)
            close(bootstrap->listeners[i]);
        bootstrap->listeners[i] = -1;
    }
}

bool shm_bootstrap_send_fds(int fd, const struct shm_bootstrap_token *token, const int *fds,
                            size_t count)
{
    struct iovec secret = {(void *)token->secret, sizeof token->secret};
    return fd_passing_send(fd, &secret, 1, fds, count) == sizeof token->secret;
}

bool shm_bootstrap_receive_fds(int fd, const struct shm_bootstrap_token *token, int *fds,
                               size_t count)
{
    uint8_t secret[sizeof token->secret];
    int flags = 0;
    ssize_t len = fd_passing_receive(fd, secret, sizeof secret, fds, count, &flags);
    if (len == sizeof secret && flags == 0 && fds[count - 1] >= 0 &&
        CRYPTO_memcmp(secret, token->secret, sizeof secret) == 0)
        return true;
    for (size_t i = 0; i < count && fds[i] >= 0; i++) {
        close(fds[i]);
        fds[i] = -1;
    }
    return false;
}

static int connect_to_listener(const struct shm_bootstrap_token *token, const char *directory)
{
    struct address address;
    return make_address(token, directory, &address) ? socket_connect(&address) : -1;
}

int shm_bootstrap_connect(const struct shm_bootstrap_token *token, const char *directory,
                          const int *fds, size_t count, struct error *err)
{
    int fd = connect_to_listener(token, nullptr);
    if (fd < 0 && directory != nullptr)
        fd = connect_to_listener(token, directory);
    if (fd < 0) {
        error_set(err, errno, "cannot reach the peer's Unix socket");
        error_add_hint(err, "across network namespaces, give both sides one shm_dir");
    } else if (!shm_bootstrap_send_fds(fd, token, fds, count)) {
        error_set(err, errno, "cannot pass shared memory to the peer");
        close(fd);
        fd = -1;
    }
    return fd;
}

int shm_bootstrap_accept(struct shm_bootstrap *bootstrap, int *fds, size_t count, struct error *err)
{
    for (size_t i = 0; i < COUNT_OF(bootstrap->listeners); i++) {
        for (int attempt = 0; attempt <= BACKLOG && bootstrap->listeners[i] >= 0; attempt++) {
            int fd =
                accept4(bootstrap->listeners[i], nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
            if (fd < 0)
                break;
            if (shm_bootstrap_receive_fds(fd, &bootstrap->token, fds, count))
                return fd;
            close(fd);
        }
    }
    error_set(err, 0, "the peer's shared memory did not arrive");
    return -1;
}
