/* load/pattern.h: the bytes that the load generator and its backend exchange. */
#pragma once
#include "base/util.h"

constexpr int REQUEST_BYTES = 64;
constexpr size_t PATTERN_SPAN_BYTES = KIB(256);

/* The first byte of a connection selects the backend's behaviour. */
enum load_mode : uint8_t {
    MODE_ECHO = 'e',      /* echo every byte, including this one */
    MODE_ECHO_ONCE = 'o', /* echo one request, then close */
    MODE_BULK = 'b'       /* send the pattern from offset 0 until the client closes */
};

/* Call once, before any thread starts. */
void pattern_init(void);

/* Returns PATTERN_SPAN_BYTES at `offset` of an infinite sequence that is the same on every host. */
const uint8_t *pattern_get_bytes(uint64_t offset);
