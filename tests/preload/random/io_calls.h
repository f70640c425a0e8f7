/* tests/preload/random/io_calls.h: one interface to the calls that read or write a socket. */
#pragma once
#include "model.h"

struct io_variant {
    const char *name;
    size_t weight;
    /* Returns the byte count, or -1 with errno. */
    ssize_t (*call)(int fd, uint8_t *buffer, size_t len, int flags);
    bool has_flags;
    bool uses_pipe; /* so its count may be short even in blocking mode */
};

const struct io_variant *choose_write_variant(void);
const struct io_variant *choose_read_variant(void);

/* Searches through the C library's own handle, which symbol interposition does not affect. */
void *find_libc_symbol(const char *name);
