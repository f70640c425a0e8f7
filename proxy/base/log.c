#include "base/log.h"

#include "base/cleanup.h"
#include "base/clock.h"
#include "base/string_util.h"

#include <inttypes.h>
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

constexpr size_t MESSAGE_SIZE = 1024;
constexpr uint64_t LIMIT_WINDOW_MS = 10000;
constexpr uint32_t LIMIT_LINE_COUNT = 10;
constexpr uint64_t FLUSH_TIMEOUT_MS = 500;
constexpr long RETRY_INTERVAL_NS = 1000000;

static const char *const level_names[] = {"debug", "info", "warning", "error"};
static _Atomic enum log_level min_level = LOG_LEVEL_INFO;
static _Atomic enum log_format line_format = LOG_FORMAT_TEXT;
static _Atomic uint64_t dropped_count, unreported_drop_count;

struct log_batch {
    size_t len;
    char bytes[KIB(256)];
};

/* Double buffering: callers append to `active_batch` while the writer thread writes the other. */
static struct log_batch batches[2];
static struct log_batch *active_batch = batches;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_lines = PTHREAD_COND_INITIALIZER;
static atomic_size_t unwritten_bytes;
static atomic_bool has_thread;

static void sleep_before_retry(void)
{
    nanosleep(&(struct timespec){.tv_nsec = RETRY_INTERVAL_NS}, nullptr);
}

/* Another process that shares stderr may have made it non-blocking. */
static bool write_all(const char *bytes, size_t len)
{
    while (len > 0) {
        ssize_t written = write(STDERR_FILENO, bytes, len);
        if (written > 0) {
            bytes += written;
            len -= (size_t)written;
        } else if (written < 0 && errno == EAGAIN) {
            sleep_before_retry();
        } else if (written == 0 || errno != EINTR) {
            return false;
        }
    }
    return true;
}

/* Each write has whole lines and at most PIPE_BUF bytes, so it is atomic on a shared pipe. */
static void write_batch(struct log_batch *batch)
{
    for (size_t offset = 0; offset < batch->len;) {
        const char *start = batch->bytes + offset;
        size_t len = min(batch->len - offset, PIPE_BUF);
        const char *last_newline = memrchr(start, '\n', len);
        if (last_newline != nullptr)
            len = (size_t)(last_newline - start) + 1;
        (void)write_all(start, len);
        offset += len;
        unwritten_bytes -= len;
    }
    batch->len = 0;
}

static struct log_batch *swap_batches(void)
{
    LOCK_GUARD(&mutex);
    while (active_batch->len == 0)
        pthread_cond_wait(&has_lines, &mutex);
    struct log_batch *full_batch = active_batch;
    active_batch = &batches[full_batch == batches];
    return full_batch;
}

static void *run_writer_thread(void *)
{
    pthread_setname_np(pthread_self(), "sidelane-log");
    for (;;)
        write_batch(swap_batches());
    return nullptr;
}

int log_sink_start(void)
{
    struct stat info;
    if (has_thread || fstat(STDERR_FILENO, &info) != 0 || S_ISREG(info.st_mode))
        return 0;

    pthread_t thread;
    sigset_t all_signals;
    sigset_t previous_mask;
    sigfillset(&all_signals);
    pthread_sigmask(SIG_SETMASK, &all_signals, &previous_mask);
    int error_code = pthread_create(&thread, nullptr, run_writer_thread, nullptr);
    pthread_sigmask(SIG_SETMASK, &previous_mask, nullptr);
    if (error_code == 0)
        pthread_detach(thread);
    has_thread = error_code == 0;
    return error_code;
}

void log_sink_flush(void)
{
    uint64_t deadline_ms = clock_now_ms() + FLUSH_TIMEOUT_MS;
    while (unwritten_bytes > 0 && clock_now_ms() < deadline_ms)
        sleep_before_retry();
}

/* Returns false if the batch is full or the write fails. */
static bool write_to_sink(const void *line, size_t len)
{
    if (!has_thread)
        return write_all(line, len);
    pthread_mutex_lock(&mutex);
    bool fits = len <= sizeof active_batch->bytes - active_batch->len;
    if (fits) {
        memcpy(active_batch->bytes + active_batch->len, line, len);
        active_batch->len += len;
        unwritten_bytes += len;
    }
    pthread_mutex_unlock(&mutex);
    pthread_cond_signal(&has_lines);
    return fits;
}

void log_configure(enum log_level level, enum log_format format)
{
    min_level = level;
    line_format = format;
}

static void append_time(struct buffer *line)
{
    struct timespec now;
    struct tm utc;
    char seconds[32];
    clock_gettime(CLOCK_REALTIME, &now);
    strftime(seconds, sizeof seconds, "%Y-%m-%dT%H:%M:%S", gmtime_r(&now.tv_sec, &utc));
    buffer_printf(line, "%s.%03ldZ", seconds, now.tv_nsec / 1000000);
}

static void append_message(struct buffer *line, bool json, const char *level, const char *message)
{
    if (json) {
        buffer_printf(line, "{\"time\":\"");
        append_time(line);
        buffer_printf(line, "\",\"level\":\"%s\",\"message\":", level);
        string_append_json(line, message);
    } else {
        append_time(line);
        buffer_printf(line, " %s: ", level);
        string_append_printable(line, message);
    }
}

static void append_field(struct buffer *line, bool json, const struct log_field *field)
{
    buffer_printf(line, json ? ",\"%s\":" : " %s=", field->key);
    if (field->text != nullptr)
        string_append_json(line, field->text);
    else
        buffer_printf(line, "%" PRIu64, field->number);
}

/* Formats the whole line first, so that the output of threads does not interleave. */
static bool write_line(enum log_level level, const char *message, const struct log_field *fields,
                       size_t count)
{
    bool json = line_format == LOG_FORMAT_JSON;
    struct buffer line = {};
    append_message(&line, json, level_names[level], message);
    for (size_t i = 0; i < count; i++)
        append_field(&line, json, &fields[i]);
    buffer_printf(&line, json ? "}\n" : "\n");
    bool is_written = !line.failed && write_to_sink(line.data, line.len);
    buffer_free(&line);
    return is_written;
}

static void report_dropped_lines(void)
{
    struct log_field lines = {.key = "lines", .number = atomic_exchange(&unreported_drop_count, 0)};
    if (lines.number == 0)
        return;
    if (!write_line(LOG_LEVEL_WARNING, "stderr did not take all of the log", &lines, 1))
        unreported_drop_count += lines.number;
}

static void emit_line(enum log_level level, const char *message, const struct log_field *fields,
                      size_t count)
{
    if (level < min_level)
        return;
    int saved_errno = errno;
    if (write_line(level, message, fields, count)) {
        report_dropped_lines();
    } else {
        dropped_count++;
        unreported_drop_count++;
    }
    errno = saved_errno;
}

uint64_t log_get_dropped_count(void)
{
    return dropped_count;
}

void log_write(enum log_level level, const char *format, ...)
{
    if (level < min_level)
        return;
    char message[MESSAGE_SIZE];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    emit_line(level, message, nullptr, 0);
}

void log_fields(const char *message, const struct log_field *fields, size_t count)
{
    emit_line(LOG_LEVEL_INFO, message, fields, count);
}

void log_limited(struct log_limit *limit, const char *format, ...)
{
    uint64_t now_ms = clock_now_ms();
    if (now_ms - limit->window_start_ms >= LIMIT_WINDOW_MS) {
        limit->window_start_ms = now_ms;
        limit->written_count = 0;
    }
    if (limit->written_count == LIMIT_LINE_COUNT) {
        limit->skipped_count++;
        return;
    }
    char message[MESSAGE_SIZE];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);

    struct log_field skipped = {.key = "similar_skipped", .number = limit->skipped_count};
    emit_line(LOG_LEVEL_WARNING, message, &skipped, limit->skipped_count > 0);
    limit->written_count++;
    limit->skipped_count = 0;
}
