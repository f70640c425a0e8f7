/* A minimal implementation of the library's side of a ring pair. */
#pragma once
#include "base/util.h"
#include "common/ring_abi.h"

constexpr int RING_TEST_APP_INDEX = 70;

struct ring_test_app {
    struct ring_header *header;
    struct ring_notifier_memory *notifier;
    size_t size;
    int wakeup_fd;
};

/* Closes `rings_fd` and `notifier_fd`, and takes ownership of `wakeup_fd`. */
void ring_test_app_init(struct ring_test_app *app, int rings_fd, int notifier_fd, int wakeup_fd,
                        size_t size);
void ring_test_app_deinit(struct ring_test_app *app);

/* Both return the number of bytes transferred, which is 0 once the rings have closed. */
size_t ring_test_app_write(struct ring_test_app *app, const uint8_t *data, size_t len);
size_t ring_test_app_read(struct ring_test_app *app, uint8_t *buffer, size_t len);

void ring_test_app_close(struct ring_test_app *app, enum ring_reason reason);
bool ring_test_app_is_closed(const struct ring_test_app *app);

/* Marks the ring's index ready, and wakes the worker if it is sleeping. */
void ring_test_app_notify_worker(struct ring_test_app *app);
