/* tests/preload/aborted_calls.c: calls that end by siglongjmp() or cancellation leave no lock or
 * descriptor behind, and deferring a signal handler does not change how it runs. */
#include "wait_methods.h"

#include <dirent.h>
#include <setjmp.h>
#include <sys/time.h>

constexpr int ABORT_COUNT = 3;
constexpr int TIMER_SIGNAL_COUNT = 500;

static sigjmp_buf jump_buffer;
static thread_fn *aborted_wait;

static int count_pipes(void)
{
    int count = 0;
    DIR *directory = opendir("/proc/self/fd");
    REQUIRE(directory != nullptr);
    int directory_fd = dirfd(directory);
    REQUIRE(directory_fd >= 0);
    for (const struct dirent *entry; (entry = readdir(directory)) != nullptr;) {
        char target[8] = "";
        count +=
            readlinkat(directory_fd, entry->d_name, target, 5) == 5 && strcmp(target, "pipe:") == 0;
    }
    closedir(directory);
    return count;
}

static void jump_from_handler(int)
{
    siglongjmp(jump_buffer, 1);
}

static long wait_until_jump(struct socket_pair *pair)
{
    return sigsetjmp(jump_buffer, 1) == 0 ? aborted_wait(pair) : 0;
}

static int shared_set;

static long wait_on_shared_set(struct socket_pair *)
{
    struct epoll_event events[256];
    return epoll_wait(shared_set, events, COUNT_OF(events), -1);
}

static void check_aborted_waits(void (*abort_thread)(pthread_t thread))
{
    struct socket_pair pair = open_attached_pair();
    shared_set = create_epoll_set(pair.local, EPOLLIN);
    thread_fn *waits[] = {wait_with_peek, wait_with_poll, wait_methods[3].wait, wait_on_shared_set};
    for (size_t method = 0; method < COUNT_OF(waits); method++) {
        int pipe_count = 0;
        aborted_wait = waits[method];
        for (int i = 0; i < ABORT_COUNT; i++) {
            struct test_thread thread;
            thread_start_blocked(&thread, wait_until_jump, &pair);
            abort_thread(thread.handle);
            thread_join(&thread);
            pipe_count = i == 0 ? count_pipes() : pipe_count;
        }
        EXPECT_TRUE(count_pipes() == pipe_count);

        struct test_thread thread;
        thread_start_blocked(&thread, aborted_wait, &pair);
        write_text(pair.remote, "!");
        EXPECT_RESULT(thread_join(&thread), 1);
        expect_text(pair.local, "!");
        expect_on_rings(&pair);
    }
}

static void cancel_thread(pthread_t thread)
{
    REQUIRE(pthread_cancel(thread) == 0);
}

CASE(cancelled_wait_keeps_rings_and_leaks_nothing)
{
    check_aborted_waits(cancel_thread);
}

#ifdef __GLIBC__
static void signal_thread(pthread_t thread)
{
    REQUIRE(pthread_kill(thread, SIGUSR1) == 0);
}

CASE(longjmp_from_wait_keeps_rings_and_leaks_nothing)
{
    signal(SIGUSR1, jump_from_handler);
    check_aborted_waits(signal_thread);
}
#endif

static long use_connection(struct socket_pair *pair)
{
    expect_on_rings(pair);
    return 0;
}

static void start_timer(void)
{
    REQUIRE(setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 50}, nullptr) == 0);
}

/* Spends most of its time under the library's locks. */
static void poll_connection(const struct socket_pair *pair, int set)
{
    char byte = 0;
    REQUIRE(recv(pair->local, &byte, 1, MSG_DONTWAIT) < 0);
    REQUIRE(change_epoll_item(set, EPOLL_CTL_MOD, pair->local, EPOLLIN) == 0);
}

CASE(longjmp_from_busy_calls_leaves_no_lock)
{
    static struct socket_pair pair;
    static int set;
    static int jump_count;
    pair = open_attached_pair();
    set = create_epoll_set(pair.local, EPOLLIN);
    signal(SIGALRM, jump_from_handler);
    sigsetjmp(jump_buffer, 1);
    if (jump_count++ < TIMER_SIGNAL_COUNT) {
        start_timer();
        for (;;)
            poll_connection(&pair, set);
    }
    int cancel_state = -1;
    pthread_setcancelstate(PTHREAD_CANCEL_ENABLE, &cancel_state);
    EXPECT_RESULT(cancel_state, PTHREAD_CANCEL_ENABLE);
    struct test_thread thread;
    thread_start(&thread, use_connection, &pair);
    thread_join(&thread);
}

static void check_timer_signal(int number, siginfo_t *info, void *)
{
    sigset_t mask;
    stack_t stack;
    REQUIRE(number == SIGALRM && info->si_code == SI_KERNEL);
    REQUIRE(sigprocmask(SIG_BLOCK, nullptr, &mask) == 0 && sigaltstack(nullptr, &stack) == 0);
    REQUIRE(sigismember(&mask, SIGUSR2) && !sigismember(&mask, SIGALRM));
    REQUIRE(stack.ss_flags == SS_ONSTACK);
    signal_count++;
}

CASE(handler_keeps_its_info_mask_and_stack)
{
    static char stack[64 * KIB];
    struct socket_pair pair = open_attached_pair();
    int set = create_epoll_set(pair.local, EPOLLIN);
    struct sigaction action = {.sa_sigaction = check_timer_signal,
                               .sa_flags =
                                   (int)(SA_SIGINFO | SA_ONSTACK | SA_NODEFER | SA_RESETHAND)};
    sigaddset(&action.sa_mask, SIGUSR2);
    REQUIRE(sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, nullptr) == 0);
    for (int i = 0; i < TIMER_SIGNAL_COUNT; i++) {
        struct sigaction previous;
        REQUIRE(sigaction(SIGALRM, &action, &previous) == 0 && previous.sa_handler == SIG_DFL);
        start_timer();
        while (signal_count == i)
            poll_connection(&pair, set);
    }
    EXPECT_RESULT(signal_count, TIMER_SIGNAL_COUNT);
    expect_on_rings(&pair);
}

CASE(queries_report_the_installed_handler)
{
    struct sigaction action = {.sa_sigaction = check_timer_signal, .sa_flags = SA_SIGINFO};
    EXPECT_TRUE(signal(SIGUSR1, jump_from_handler) == SIG_DFL);
    EXPECT_TRUE(signal(SIGUSR1, jump_from_handler) == jump_from_handler);
    struct sigaction previous;
    EXPECT_RESULT(sigaction(SIGUSR1, &action, &previous), 0);
    EXPECT_TRUE(previous.sa_handler == jump_from_handler);
    EXPECT_RESULT(previous.sa_flags & (SA_SIGINFO | SA_RESTART), SA_RESTART);
    EXPECT_RESULT(sigaction(SIGUSR1, nullptr, &previous), 0);
    EXPECT_TRUE(previous.sa_sigaction == check_timer_signal);
    EXPECT_RESULT(previous.sa_flags & (SA_SIGINFO | SA_RESTART), SA_SIGINFO);
    EXPECT_ERRNO(sigaction(SIGKILL, &action, nullptr), EINVAL);
    EXPECT_ERRNO(sigaction(NSIG, &action, nullptr), EINVAL);
}
