/* net/memfd.h: memory that is shared with an untrusted process. The size of the file is sealed,
 * since a process that shrank it would crash the other with SIGBUS. Any thread. */
#pragma once
#include "base/util.h"

/* Creates a memfd of `size` bytes, maps it read-write at *memory, and then adds the size seals and
 * `extra_seals`; with F_SEAL_FUTURE_WRITE, *memory stays the only writable mapping. `memory` may be
 * nullptr for no mapping. The caller owns the returned descriptor and the mapping. On failure it
 * returns -1, sets errno and leaves *memory unchanged. */
[[nodiscard]] int memfd_create_sealed(const char *name, size_t size, int extra_seals,
                                      void **memory);

/* Maps *size bytes of a memfd from another process, or all of it if *size is 0, and stores the
 * mapped size there. Returns nullptr if `fd` can shrink, has fewer than *size or more than
 * `max_file_size` bytes, or cannot be mapped with `protection`. */
void *memfd_map_sealed(int fd, int protection, size_t *size, size_t max_file_size);
