#include "event/loop_thread.h"

#include <errno.h>
#include <event2/event.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>

struct loop_thread {
    const char *name;
    pthread_t id;
    struct message_queue *messages;
    struct loop loop;
    bool is_stopped;
};

/* A synchronous call, on the stack of the calling thread. */
struct loop_call {
    struct message message;
    struct loop_thread *thread;
    loop_job_fn *run;
    void *argument;
    bool is_last, result;
    sem_t done;
};

static void on_call(struct message *message)
{
    struct loop_call *call = container_of(message, struct loop_call, message);
    call->thread->is_stopped |= call->is_last;
    call->result = call->run(call->argument);
    sem_post(&call->done);
}

static bool post_and_wait(struct loop_call *call)
{
    sem_init(&call->done, 0, 0);
    message_init(&call->message, on_call);
    loop_thread_post(call->thread, &call->message);
    while (sem_wait(&call->done) != 0)
        continue;
    sem_destroy(&call->done);
    return call->result;
}

static void *run_loop_thread(void *user)
{
    struct loop_thread *thread = user;
    pthread_setname_np(pthread_self(), thread->name);
    while (!thread->is_stopped)
        loop_run_iteration(&thread->loop);
    return nullptr;
}

static void free_thread(struct loop_thread *thread)
{
    message_queue_free(thread->messages);
    if (thread->loop.base != nullptr)
        event_base_free(thread->loop.base);
    free(thread);
}

/* Returns 0 or an errno value. */
static int start_thread(struct loop_thread *thread, struct loop_idle_policy idle_policy)
{
    loop_init(&thread->loop, event_base_new(), idle_policy.spin_ns);
    thread->loop.idle_policy = idle_policy;
    if (thread->loop.base == nullptr)
        return errno;
    thread->messages = message_queue_new(thread->loop.base);
    if (thread->messages == nullptr)
        return errno;
    return pthread_create(&thread->id, nullptr, run_loop_thread, thread);
}

struct loop_thread *loop_thread_start(const char *name, struct loop_idle_policy idle_policy,
                                      struct error *err)
{
    struct loop_thread *thread = calloc(1, sizeof *thread);
    int error_code = ENOMEM;
    if (thread != nullptr) {
        thread->name = name;
        error_code = start_thread(thread, idle_policy);
        if (error_code == 0)
            return thread;
        free_thread(thread);
    }
    error_set(err, error_code, "cannot start the thread %s", name);
    return nullptr;
}

void loop_thread_stop(struct loop_thread *thread, loop_job_fn *last, void *argument)
{
    post_and_wait(
        &(struct loop_call){.thread = thread, .run = last, .argument = argument, .is_last = true});
    pthread_join(thread->id, nullptr);
    free_thread(thread);
}

struct loop *loop_thread_get_loop(struct loop_thread *thread)
{
    return &thread->loop;
}

void loop_thread_post(struct loop_thread *thread, struct message *message)
{
    message_queue_post(thread->messages, message);
}

bool loop_thread_call(struct loop_thread *thread, loop_job_fn *run, void *argument)
{
    return post_and_wait(&(struct loop_call){.thread = thread, .run = run, .argument = argument});
}
