/* base/log.h: one line per event on stderr, as text or JSON. Any thread. The whole message is
 * escaped, so arguments may be untrusted input. */
#pragma once
#include "base/util.h"

enum log_level {
    LOG_LEVEL_DEBUG,
    LOG_LEVEL_INFO,
    LOG_LEVEL_WARNING,
    LOG_LEVEL_ERROR
};
enum log_format {
    LOG_FORMAT_TEXT,
    LOG_FORMAT_JSON
};

void log_configure(enum log_level level, enum log_format format);

/* If stderr is a pipe, socket or terminal, starts a writer thread, so that a slow reader blocks no
 * caller; lines that overflow its buffer are dropped. A regular file is still written
 * synchronously, so that a crash loses nothing. Returns 0 or an errno value. */
[[nodiscard]] int log_sink_start(void);

/* Waits briefly for the writer thread to write the buffered lines. Call it before exit. */
void log_sink_flush(void);

/* Returns the number of dropped lines. They are also reported after the next line written. */
uint64_t log_get_dropped_count(void);

PRINTF_LIKE(2, 3) void log_write(enum log_level level, const char *format, ...);
#define log_debug(...) log_write(LOG_LEVEL_DEBUG, __VA_ARGS__)
#define log_info(...) log_write(LOG_LEVEL_INFO, __VA_ARGS__)
#define log_warning(...) log_write(LOG_LEVEL_WARNING, __VA_ARGS__)
#define log_error(...) log_write(LOG_LEVEL_ERROR, __VA_ARGS__)

/* The value is `text`, or `number` if `text` is nullptr. */
struct log_field {
    const char *key;
    const char *text;
    uint64_t number;
};

/* Logs `message` at info level with `fields` as key=value pairs or JSON members. */
void log_fields(const char *message, const struct log_field *fields, size_t count);

/* Rate-limits a warning that a client or peer can trigger. Starts zeroed; not thread-safe. */
struct log_limit {
    uint64_t window_start_ms;
    uint32_t written_count, skipped_count;
};

/* Logs at most ten warnings in ten seconds. The next one logged has the count of those skipped. */
PRINTF_LIKE(2, 3) void log_limited(struct log_limit *limit, const char *format, ...);
