/* tests/preload/random/sequence.c: runs the random sequence of steps that PRELOAD_SEED selects.
 * tests/e2e/test_preload_random.py compares its transcripts without and with the library. */
#include "steps.h"

#include <signal.h>
#include <sys/epoll.h>

/* The idle timeout takes 5 s, so only one seed in this many waits for it. */
constexpr uint64_t IDLE_SEED_INTERVAL = 16;

/* A step that takes sockets off their rings, or is slow, has a low weight. */
static const struct step {
    const char *name;
    void (*run)(struct endpoint *endpoint);
    size_t weight;
    enum step_scope scope;
} steps[] = {
#define STEP(name, weight, scope) {#name, step_##name, weight, scope}
    STEP(set_option, 15, SCOPE_CONCURRENT),
    STEP(duplicate_and_close, 2, SCOPE_CONCURRENT),
    STEP(fork_and_exit, 5, SCOPE_CONCURRENT),
    STEP(spawn_unrelated, 2, SCOPE_CONCURRENT),
    STEP(pause_proxy, 6, SCOPE_CONCURRENT),
    STEP(stall, 1, SCOPE_CONCURRENT),
    STEP(write, 100, SCOPE_CHILD),
    STEP(read, 100, SCOPE_CHILD),
    STEP(round_trips, 60, SCOPE_CHILD),
    STEP(read_without_data, 20, SCOPE_CHILD),
    STEP(write_nothing, 5, SCOPE_CHILD),
    STEP(write_corked, 10, SCOPE_CHILD),
    STEP(toggle_blocking, 30, SCOPE_CHILD),
    STEP(shutdown, 3, SCOPE_CHILD),
    STEP(wait_for_arrival, 30, SCOPE_CHILD),
    STEP(wait_for_all, 40, SCOPE_CHILD),
    STEP(wait_until_writable, 15, SCOPE_CHILD),
    STEP(low_watermark, 2, SCOPE_CHILD),
    STEP(bulk_transfer, 10, SCOPE_CHILD),
    STEP(wake_thread, 15, SCOPE_CHILD),
    STEP(cancel_thread, 5, SCOPE_CHILD),
    STEP(interrupt, 10, SCOPE_CHILD),
    STEP(siglongjmp, 10, SCOPE_CHILD),
    STEP(write_in_handler, 8, SCOPE_CHILD),
    STEP(read_queue_length, 10, SCOPE_CHILD),
    STEP(add_item_during_wait, 8, SCOPE_CHILD),
    STEP(poll_epoll_set, 2, SCOPE_FORKED),
    STEP(change_epoll_item, 50, SCOPE_FORKED),
    STEP(wait_on_epoll_set, 60, SCOPE_FORKED),
    STEP(transfer_with_child, 4, SCOPE_MAIN),
    STEP(close_during_read, 5, SCOPE_MAIN),
    STEP(reconnect, 40, SCOPE_MAIN),
    STEP(duplicate, 5, SCOPE_MAIN),
    STEP(run_in_child, 5, SCOPE_MAIN),
    STEP(daemonize, 1, SCOPE_MAIN),
    STEP(exec, 1, SCOPE_MAIN),
};

void run_step(enum step_scope scope, struct endpoint *endpoint)
{
    const struct step *step = nullptr;
    do
        step = CHOOSE_ENTRY(steps);
    while (step->scope > scope);
    static const char *const prefixes[] = {[SCOPE_CONCURRENT] = " concurrently",
                                           [SCOPE_CHILD] = " in the new program",
                                           [SCOPE_FORKED] = " in the child",
                                           [SCOPE_MAIN] = ""};
    log_line("step %zu%s: %s on socket %zu", model->step_count, prefixes[scope], step->name,
             get_index(endpoint));
    step->run(endpoint);
}

static struct endpoint *choose_endpoint(void)
{
    return &model->endpoints[choose_below(ENDPOINT_COUNT)];
}

void run_child_steps(enum step_scope scope)
{
    for (size_t count = choose_size(8); count > 0; count--)
        run_step(scope, choose_endpoint());
}

static void run_remaining_steps(void)
{
    while (++model->step_count <= STEP_COUNT) {
        record_step_start();
        if (model->step_count == model->idle_step)
            exceed_idle_timeout();
        run_step(SCOPE_MAIN, choose_endpoint());
    }
    for (size_t i = 0; i < ENDPOINT_COUNT; i += 2)
        close_connection(&model->endpoints[i + choose_below(2)]);
    log_line("%zu of %zu writes used rings", model->ring_write_count, model->write_count);
}

CASE(random_sequence)
{
    /* The kernel may wake any thread for a SIGCHLD, which then fails with EINTR or a short count.
     */
    sigset_t blocked;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGCHLD);
    REQUIRE(sigprocmask(SIG_BLOCK, &blocked, nullptr) == 0);

    uint64_t seed = get_env_number("PRELOAD_SEED", 0);
    model_create(seed);
    start_pause_process();
    model->idle_step = seed % IDLE_SEED_INTERVAL == 0 ? 1 + choose_below(STEP_COUNT / 2) : 0;
    model->epoll_set = epoll_create1(0);
    for (size_t i = 0; i < ENDPOINT_COUNT; i += 2)
        open_connection(&model->endpoints[i]);
    run_remaining_steps();
}

CASE(continue_inherited_sequence)
{
    model_inherit();
    run_remaining_steps();
}

CASE(run_inherited_child_steps)
{
    model_inherit();
    run_child_steps(SCOPE_CHILD);
    _exit(0);
}
