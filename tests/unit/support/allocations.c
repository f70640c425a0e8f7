#include "support/allocations.h"

#include <errno.h>
#include <event2/event.h>
#include <stdlib.h>

/* The linker's --wrap redirects allocations here. Only the calling thread's can fail. */
void *__real_malloc(size_t size);
void *__real_calloc(size_t count, size_t size);
void *__real_realloc(void *memory, size_t size);
char *__real_strdup(const char *text);

static thread_local size_t countdown; /* 0 when no failure is scheduled */
static thread_local bool failed;
static thread_local int pause_depth;

static bool should_fail_allocation(void)
{
    if (pause_depth > 0 || countdown == 0)
        return false;
    countdown--;
    if (countdown > 0)
        return false;
    failed = true;
    errno = ENOMEM;
    return true;
}

void *__wrap_malloc(size_t size)
{
    return should_fail_allocation() ? nullptr : __real_malloc(size);
}

void *__wrap_calloc(size_t count, size_t size)
{
    return should_fail_allocation() ? nullptr : __real_calloc(count, size);
}

void *__wrap_realloc(void *memory, size_t size)
{
    return should_fail_allocation() ? nullptr : __real_realloc(memory, size);
}

char *__wrap_strdup(const char *text)
{
    return should_fail_allocation() ? nullptr : __real_strdup(text);
}

void allocations_fail_after(size_t count)
{
    event_set_mem_functions(__wrap_malloc, __wrap_realloc, free);
    countdown = count + 1;
    failed = false;
}

bool allocations_restore(void)
{
    countdown = 0;
    return failed;
}

void allocations_set_paused(bool paused)
{
    pause_depth += paused ? 1 : -1;
}

size_t allocations_fail_each(void (*scenario)(void *user), void *user)
{
    for (size_t count = 0;; count++) {
        allocations_fail_after(count);
        scenario(user);
        if (!allocations_restore())
            return count;
    }
}
