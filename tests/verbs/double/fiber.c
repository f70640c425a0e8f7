#include "fiber.h"

#include "support/check.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>

struct fiber {
    pthread_t thread;
    sem_t resumed, yielded;
    void (*run)(void *user);
    void *user;
    bool ended;
};

static thread_local struct fiber *current;

static void wait_on_semaphore(sem_t *semaphore)
{
    while (sem_wait(semaphore) != 0)
        continue;
}

static void *run_fiber(void *argument)
{
    current = argument;
    wait_on_semaphore(&current->resumed);
    current->run(current->user);
    current->ended = true;
    sem_post(&current->yielded);
    return nullptr;
}

struct fiber *fiber_new(void (*run)(void *user), void *user)
{
    struct fiber *fiber = malloc(sizeof *fiber);
    assert_non_null(fiber);
    *fiber = (struct fiber){.run = run, .user = user};
    sem_init(&fiber->resumed, 0, 0);
    sem_init(&fiber->yielded, 0, 0);
    assert_int_equal(pthread_create(&fiber->thread, nullptr, run_fiber, fiber), 0);
    return fiber;
}

bool fiber_resume(struct fiber *fiber)
{
    sem_post(&fiber->resumed);
    wait_on_semaphore(&fiber->yielded);
    if (!fiber->ended)
        return true;
    pthread_join(fiber->thread, nullptr);
    free(fiber);
    return false;
}

void fiber_yield(void)
{
    sem_post(&current->yielded);
    wait_on_semaphore(&current->resumed);
}
