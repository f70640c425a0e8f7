#include "support/ring_test_app.h"

#include "support/check.h"

#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

static void *map_and_close(int fd, size_t size)
{
    void *memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    assert_ptr_not_equal(memory, MAP_FAILED);
    assert_int_equal(ftruncate(fd, 0), -1);
    close(fd);
    return memory;
}

void ring_test_app_init(struct ring_test_app *app, int rings_fd, int notifier_fd, int wakeup_fd,
                        size_t size)
{
    *app = (struct ring_test_app){.header = map_and_close(rings_fd, ring_get_memory_size(size)),
                                  .notifier = map_and_close(notifier_fd, sizeof *app->notifier),
                                  .size = size,
                                  .wakeup_fd = wakeup_fd};
    app->header->activated = 1;
}

void ring_test_app_deinit(struct ring_test_app *app)
{
    munmap(app->header, ring_get_memory_size(app->size));
    munmap(app->notifier, sizeof *app->notifier);
    close(app->wakeup_fd);
}

void ring_test_app_notify_worker(struct ring_test_app *app)
{
    ready_bitmap_mark(&app->notifier->worker, RING_TEST_APP_INDEX);
    if (ready_bitmap_claim_wakeup(&app->notifier->worker))
        eventfd_write(app->wakeup_fd, 1);
}

bool ring_test_app_is_closed(const struct ring_test_app *app)
{
    return (app->header->up_head & RING_CLOSED) != 0;
}

size_t ring_test_app_write(struct ring_test_app *app, const uint8_t *data, size_t len)
{
    struct ring_header *header = app->header;
    if (ring_test_app_is_closed(app))
        return 0;
    size_t used = min(header->up_head - header->up_tail, app->size);
    len = min(len, app->size - used);
    if (used == 0)
        header->up_base = header->up_head;
    ring_copy_in((uint8_t *)header + RING_HEADER_SIZE, app->size, header->up_head - header->up_base,
                 data, len);
    header->up_head += len;
    ring_test_app_notify_worker(app);
    return len;
}

size_t ring_test_app_read(struct ring_test_app *app, uint8_t *buffer, size_t len)
{
    struct ring_header *header = app->header;
    if (ring_test_app_is_closed(app))
        return 0;
    len = min(len, min(header->down_head - header->down_tail, app->size));
    ring_copy_out((uint8_t *)header + RING_HEADER_SIZE + app->size, app->size,
                  header->down_tail - header->down_base, buffer, len);
    header->down_tail += len;
    if (atomic_exchange(&header->proxy_write_blocked, 0) != 0)
        ring_test_app_notify_worker(app);
    return len;
}

void ring_test_app_close(struct ring_test_app *app, enum ring_reason reason)
{
    ring_header_set_reason(app->header, reason);
    app->header->up_head |= RING_CLOSED;
    app->header->down_tail |= RING_CLOSED;
    ring_test_app_notify_worker(app);
}
