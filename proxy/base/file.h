/* base/file.h: reads and writes small files. */
#pragma once
#include "base/buffer.h"
#include "base/error.h"

/* Appends the file to `out`, which the caller frees even on failure. Fails with err->code EFBIG as
 * soon as more than `max_bytes` have been read. */
[[nodiscard]] bool file_read(const char *path, size_t max_bytes, struct buffer *out,
                             struct error *err);

/* Atomically replaces `path` with a world-readable file, so a reader sees either version, and a
 * mapping of the previous one stays valid. Fails if content->failed is set. */
[[nodiscard]] bool file_replace(const char *path, const struct buffer *content, struct error *err);

/* Follows symlinks. */
bool file_is_regular(const char *path);
