#include "server/heap_trimmer.h"

#include "base/clock.h"
#include "base/file.h"

#include <malloc.h>
#include <stdlib.h>
#include <unistd.h>

/* malloc_trim() blocks workers that allocate, so call it only if it can release this much. */
constexpr size_t TRIM_MIN_BYTES = MIB(8);
constexpr int TRIM_MIN_INTERVAL_MS = 2000;

/* Memory outside the budgets is freed without any signal, so also retry at this interval. */
constexpr int TRIM_RETRY_INTERVAL_MS = 30000;

/* By default glibc raises both thresholds to fit the largest block so far, such as the status of a
 * thousand links. A worker's arena then retains that much, and malloc_trim() cannot release it. */
constexpr size_t MMAP_THRESHOLD_BYTES = KIB(640); /* more than a stream queues at a time */
constexpr size_t TRIM_THRESHOLD_BYTES = MIB(1);

void heap_trimmer_configure_malloc(void)
{
#ifdef __GLIBC__
    mallopt(M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES);
    mallopt(M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES);
#endif
}

/* Returns 0 if /proc/self/statm is unreadable. */
static size_t get_private_resident_bytes(void)
{
    struct buffer text = {};
    struct error ignored;
    char *position =
        (char *)(file_read("/proc/self/statm", KIB(1), &text, &ignored) ? buffer_get_string(&text)
                                                                        : "");
    unsigned long pages[3]; /* mapped, resident, shared */
    for (size_t i = 0; i < COUNT_OF(pages); i++)
        pages[i] = strtoul(position, &position, 10);
    buffer_free(&text);
    return (pages[1] - min(pages[1], pages[2])) * (size_t)sysconf(_SC_PAGESIZE);
}

static size_t get_unaccounted_bytes(size_t in_use_bytes)
{
    size_t resident = get_private_resident_bytes();
    return resident - min(resident, in_use_bytes);
}

void heap_trimmer_poll(struct heap_trimmer *trimmer, size_t in_use_bytes)
{
    uint64_t elapsed_ms = clock_now_ms() - trimmer->trimmed_at_ms;
    if (elapsed_ms < TRIM_MIN_INTERVAL_MS)
        return;
    size_t unaccounted = get_unaccounted_bytes(in_use_bytes);
    trimmer->min_unaccounted_bytes = min(trimmer->min_unaccounted_bytes, unaccounted);
    size_t baseline =
        elapsed_ms < TRIM_RETRY_INTERVAL_MS ? trimmer->min_unaccounted_bytes : TRIM_MIN_BYTES;
    if (unaccounted < baseline + TRIM_MIN_BYTES)
        return;
#ifdef __GLIBC__
    malloc_trim(0);
#endif
    trimmer->min_unaccounted_bytes = get_unaccounted_bytes(in_use_bytes);
    trimmer->trimmed_at_ms = clock_now_ms();
}
