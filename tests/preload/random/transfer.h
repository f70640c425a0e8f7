/* tests/preload/random/transfer.h: moves an exact number of bytes with one kind of call. How many
 * calls that takes depends on timing, so each result is checked but not logged. */
#pragma once
#include "io_calls.h"
#include "waiter.h"

struct transfer {
    struct endpoint *endpoint;
    int fd;
    bool is_write;
    size_t total_bytes;
    size_t call_bytes_max;
    size_t spare_bytes; /* by which a read's buffer exceeds the bytes that remain */
    const struct io_variant *variant;
    int flags;
    const struct wait_call *wait_call; /* after EAGAIN */
};

/* These make the random choices and log them. Main thread only. A read may be planned before the
 * bytes are written. */
struct transfer plan_write(struct endpoint *endpoint, size_t total_bytes);
struct transfer plan_read(struct endpoint *endpoint, size_t total_bytes);
/* For transfer_call_once(). */
struct transfer plan_transfer_without_data(struct endpoint *endpoint, bool is_write);

/* Verifies the payload and updates the model. Any thread or process may call it, one for each
 * endpoint and direction. */
void transfer_run(const struct transfer *transfer);

/* Makes one call of a `transfer` that must move no byte, and returns its result. */
ssize_t transfer_call_once(const struct transfer *transfer);
bool transfer_is_blocking(const struct transfer *transfer);

/* Each plans and runs a transfer, unless `total_bytes` is 0. */
void write_bytes(struct endpoint *endpoint, size_t total_bytes);
void read_bytes(struct endpoint *endpoint, size_t total_bytes);
void read_all_bytes(struct endpoint *endpoint);

/* Both wait for the end of the stream, whose bytes must all have been read. */
void expect_end_of_file(struct endpoint *endpoint);
void expect_reset(struct endpoint *endpoint);
