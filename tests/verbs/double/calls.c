/* Logic common to all calls of the double: locking, failure injection and object counting. */
#include "objects.h"
#include "support/allocations.h"

#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

struct fake_verbs fake;
thread_local bool fake_on_worker, fake_in_call;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool environment_read, allows_disassociated_destroy;

bool fake_lock(const char *sleeping_call)
{
    pthread_mutex_lock(&lock);
    fake_in_call = true;
    if (sleeping_call != nullptr && fake_on_worker && fake.sleeps_on_worker++ == 0)
        fake.first_sleep_on_worker = sleeping_call;
    return true;
}

void fake_unlock(const bool *)
{
    fake_in_call = false;
    pthread_mutex_unlock(&lock);
}

void fake_run_call_hook(enum fake_call call, size_t requests)
{
    if (fake.on_call != nullptr)
        fake.on_call(call, requests);
}

void fake_fail_misuse(const char *format, ...)
{
    char message[256];
    va_list args;
    va_start(args);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);

    /* cmocka can fail a test only from the main thread. */
    pthread_mutex_unlock(&lock);
    if (gettid() == getpid())
        fail_msg("verbs misused: %s", message);
    fprintf(stderr, "verbs misused: %s\n", message);
    abort();
}

bool fake_should_fail_call(void)
{
    if (++fake.calls != fake.failing_call)
        return false;
    errno = ENOMEM;
    return true;
}

bool fake_should_fail_command(struct ibv_context *context)
{
    if (fake_should_fail_call())
        return true;
    if (!fake_context_from_ibv(context)->dead)
        return false;
    errno = EIO;
    return true;
}

void fake_read_environment(void)
{
    if (!environment_read)
        allows_disassociated_destroy = getenv("RDMAV_ALLOW_DISASSOC_DESTROY") != nullptr;
    environment_read = true;
}

bool fake_should_fail_destroy(struct ibv_context *context)
{
    if (!fake_context_from_ibv(context)->dead || allows_disassociated_destroy)
        return false;
    errno = EIO;
    return true;
}

void *fake_allocate(size_t size)
{
    allocations_set_paused(true);
    void *memory = calloc(1, size);
    allocations_set_paused(false);
    require(memory != nullptr, "cannot allocate %zu bytes", size);
    return memory;
}

void *fake_create_object(struct ibv_context *context, size_t size)
{
    fake.live_objects++;
    if (context != nullptr)
        fake_context_from_ibv(context)->children++;
    return fake_allocate(size);
}

void fake_destroy_object(struct ibv_context *context, void *object)
{
    fake.live_objects--;
    if (context != nullptr)
        fake_context_from_ibv(context)->children--;
    free(object);
}
