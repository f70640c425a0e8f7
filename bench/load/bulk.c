#include "base/clock.h"
#include "load.h"
#include "net/socket.h"

#include <err.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

static void receive_chunk(struct bulk_download *bulk, size_t max_len)
{
    ssize_t len = recv(bulk->fd, bulk->buffer, max_len, 0);
    if (len < 0 && socket_would_block())
        errx(1, "the bulk stream delivered no data for %d ms", REPLY_TIMEOUT_MS);
    if (len < 0)
        err(1, "the bulk stream failed");
    if (len == 0)
        errx(1, "the bulk stream ended early, at offset %" PRIu64, bulk->bytes);
    if (memcmp(bulk->buffer, pattern_get_bytes(bulk->bytes), (size_t)len) != 0)
        errx(1, "wrong bytes in the bulk stream, after offset %" PRIu64, bulk->bytes);
    bulk->bytes += (uint64_t)len;
}

static void *receive_until_stopped(void *argument)
{
    struct bulk_download *bulk = argument;
    while (!atomic_load(&bulk->stop))
        receive_chunk(bulk, sizeof bulk->buffer);
    return nullptr;
}

void bulk_start(struct bulk_download *bulk, const struct address *address)
{
    const uint8_t mode = MODE_BULK;
    struct timeval timeout = timeval_from_ms(REPLY_TIMEOUT_MS);
    bulk->fd = socket_connect(address);
    if (bulk->fd < 0 || fcntl(bulk->fd, F_SETFL, 0) != 0 ||
        setsockopt(bulk->fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout) != 0 ||
        setsockopt(bulk->fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout) != 0 ||
        send(bulk->fd, &mode, 1, MSG_NOSIGNAL) != 1)
        err(1, "cannot connect to %s", address_format(address).text);
    receive_chunk(bulk, 1);
    if (pthread_create(&bulk->thread, nullptr, receive_until_stopped, bulk) != 0)
        errx(1, "cannot start a thread");
}

void bulk_stop(struct bulk_download *bulk)
{
    atomic_store(&bulk->stop, true);
    pthread_join(bulk->thread, nullptr);
    close(bulk->fd);
}
