/* tests/preload/processes.c: fork(), vfork(), the exec and spawn functions, and seccomp. */
#include "wait_methods.h"

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <spawn.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

CASE(close_in_child_keeps_parent_rings)
{
    struct socket_pair pair = open_attached_pair();
    int set = create_epoll_set(pair.local, EPOLLIN);
    pid_t child = fork_child();
    if (child == 0) {
        close_pair(&pair);
        close(set);
        _exit(0);
    }
    EXPECT_RESULT(wait_for_child(child), 0);
    write_text(pair.remote, "!");
    EXPECT_RESULT(wait_epoll_events(set, -1), EPOLLIN);
    expect_text(pair.local, "!");
    expect_on_rings(&pair);
}

CASE(child_io_preserves_data_in_flight)
{
    struct socket_pair pair = open_attached_pair();
    deliver_text(&pair, "down");
    write_text(pair.local, "up");
    expect_no_socket_traffic(&pair);
    pid_t child = fork_child();
    if (child == 0) {
        write_text(pair.local, "child");
        expect_text(pair.local, "do");
        _exit(0);
    }
    EXPECT_RESULT(wait_for_child(child), 0);
    expect_text(pair.local, "wn");
    expect_text(pair.remote, "upchild");
    expect_on_socket(&pair);
}

static int use_inherited_socket(void *pair)
{
    write_text(((struct socket_pair *)pair)->local, "child");
    expect_text(((struct socket_pair *)pair)->local, "do");
    _exit(0);
}

static pid_t start_by_clone(struct socket_pair *pair)
{
    alignas(16) static char stack[256 * KIB];
    return clone(use_inherited_socket, stack + sizeof stack, SIGCHLD, pair);
}

static pid_t start_by_syscall(struct socket_pair *pair)
{
    pid_t child = (pid_t)syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
    return child == 0 ? use_inherited_socket(pair) : child;
}

static void check_child_without_fork_handlers(pid_t (*start_child)(struct socket_pair *pair))
{
    struct socket_pair pair = open_attached_pair();
    deliver_text(&pair, "down");
    write_text(pair.local, "up");
    EXPECT_RESULT(wait_for_child(start_child(&pair)), 0);
    expect_text(pair.local, "wn");
    expect_text(pair.remote, "upchild");
    expect_on_socket(&pair);
}

CASE(child_of_clone_shares_the_socket)
{
    check_child_without_fork_handlers(start_by_clone);
}

CASE(child_of_clone_syscall_shares_the_socket)
{
    check_child_without_fork_handlers(start_by_syscall);
}

#if defined(__GLIBC__) && __GLIBC_MINOR__ >= 34
static pid_t start_by_async_signal_safe_fork(struct socket_pair *pair)
{
    pid_t child = _Fork();
    return child == 0 ? use_inherited_socket(pair) : child;
}

CASE(child_of_async_signal_safe_fork_shares_the_socket)
{
    check_child_without_fork_handlers(start_by_async_signal_safe_fork);
}
#endif

CASE(forking_server_attaches_in_child)
{
    struct socket_pair unrelated = open_attached_pair();
    struct socket_pair pair = open_pair();
    pid_t child = fork_child();
    if (child == 0) {
        attach_rings(&pair);
        expect_on_rings(&pair);
        _exit(0);
    }
    close_pair(&pair);
    EXPECT_RESULT(wait_for_child(child), 0);
    expect_on_rings(&unrelated);
}

CASE(child_continues_after_parent_closes)
{
    struct socket_pair pair = open_attached_pair();
    char byte = 0;
    deliver_text(&pair, "down");
    write_text(pair.local, "up");
    expect_no_socket_traffic(&pair);
    int closed[2];
    REQUIRE(pipe(closed) == 0);
    pid_t child = fork_child();
    if (child == 0) {
        expect_text(closed[0], "!");
        expect_text(pair.local, "down");
        write_text(pair.local, "child");
        _exit(0);
    }
    REQUIRE(close(pair.local) == 0);
    write_text(closed[1], "!");
    EXPECT_RESULT(wait_for_child(child), 0);
    expect_text(pair.remote, "upchild");
    EXPECT_RESULT(read(pair.remote, &byte, 1), 0);
}

/* Parent and child write in alternating rounds, each with enough calls to request rings. */
static void write_alternately(const struct socket_pair *pair)
{
    constexpr size_t WRITES_PER_ROUND = 40;
    constexpr size_t ROUND_COUNT = 6;
    int sync_pipe[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, sync_pipe) == 0);
    pid_t child = fork_child();
    size_t process_index = child == 0;
    for (size_t round = process_index; round < ROUND_COUNT; round += 2) {
        if (round > 0)
            expect_text(sync_pipe[process_index], "!");
        for (size_t i = 0; i < WRITES_PER_ROUND; i++)
            write_pattern(pair->local, round * WRITES_PER_ROUND + i, 1);
        write_text(sync_pipe[process_index], "!");
    }
    if (child == 0)
        _exit(0);
    EXPECT_RESULT(wait_for_child(child), 0);
    expect_pattern(pair->remote, 0, ROUND_COUNT * WRITES_PER_ROUND);
    expect_on_socket(pair);
}

CASE(alternating_writers_keep_order_after_attach)
{
    struct socket_pair pair = open_attached_pair();
    write_alternately(&pair);
}

CASE(alternating_writers_keep_order_before_attach)
{
    struct socket_pair pair = open_pair();
    write_alternately(&pair);
}

CASE(child_writes_while_parent_is_blocked)
{
    struct socket_pair pair = open_attached_pair();
    struct test_thread waiter;
    thread_start_blocked(&waiter, wait_with_peek, &pair);
    pid_t child = fork_child();
    if (child == 0) {
        write_text(pair.local, "child");
        _exit(0);
    }
    expect_text(pair.remote, "child");
    write_text(pair.remote, "!");
    EXPECT_RESULT(thread_join(&waiter), 1);
    EXPECT_RESULT(wait_for_child(child), 0);
}

static void serve_from_set(const struct socket_pair *pair, int set)
{
    EXPECT_RESULT(wait_epoll_events(set, -1), EPOLLIN);
    expect_text(pair->local, "down");
    EXPECT_RESULT(wait_epoll_events(set, 0), 0);
    write_text(pair->remote, "!");
    EXPECT_RESULT(wait_epoll_events(set, -1), EPOLLIN);
    expect_text(pair->local, "!");
}

CASE(daemon_keeps_its_epoll_set)
{
    REQUIRE(prctl(PR_SET_CHILD_SUBREAPER, 1) == 0);
    pid_t parent = fork_child();
    if (parent == 0) {
        struct socket_pair pair = open_attached_pair();
        int set = create_epoll_set(pair.local, EPOLLIN);
        deliver_text(&pair, "down");
        expect_no_socket_traffic(&pair);
        REQUIRE(daemon(1, 1) == 0);
        serve_from_set(&pair, set);
        struct socket_pair new_pair = open_attached_pair();
        expect_on_rings(&new_pair);
        _exit(0);
    }
    int failures = 0;
    for (int status = 0; wait(&status) > 0;)
        failures += status != 0;
    EXPECT_RESULT(failures, 0);
}

CASE(child_waits_on_inherited_epoll_set)
{
    struct socket_pair pair = open_attached_pair();
    int set = create_epoll_set(pair.local, EPOLLIN);
    deliver_text(&pair, "down");
    expect_no_socket_traffic(&pair);
    pid_t child = fork_child();
    if (child == 0) {
        serve_from_set(&pair, set);
        _exit(0);
    }
    EXPECT_RESULT(wait_for_child(child), 0);
    write_text(pair.remote, "down");
    serve_from_set(&pair, set);
    expect_on_socket(&pair);
}

static atomic_bool forks_finished;

static long run_round_trips(struct socket_pair *pair)
{
    while (!forks_finished)
        run_round_trip(pair);
    return 0;
}

CASE(fork_during_concurrent_io_keeps_rings)
{
    struct socket_pair pair = open_attached_pair();
    struct test_thread busy;
    thread_start(&busy, run_round_trips, &pair);
    for (int i = 0; i < 50; i++) {
        pid_t child = fork_child();
        if (child == 0)
            _exit(close(pair.local) != 0);
        REQUIRE(wait_for_child(child) == 0);
    }
    forks_finished = true;
    thread_join(&busy);
    expect_on_rings(&pair);
}

/* exec and spawn */

static char fd_text[16];
static char *command[4];
static char command_line[4096];

/* `start` runs `command`, waits for it and returns its exit status. After a fork(), the child
 * evicts the parent's rings permanently. */
static void check_inherited(int (*start)(void), bool regains_rings)
{
    struct socket_pair cloexec_pair = open_attached_pair();
    struct socket_pair pair = open_attached_pair();
    snprintf(fd_text, sizeof fd_text, "%d", pair.local);
    snprintf(command_line, sizeof command_line, "'%s' echo %s", config.program, fd_text);
    memcpy(command, (const char *[]){config.program, "echo", fd_text, nullptr}, sizeof command);
    REQUIRE(fcntl(pair.local, F_SETFD, 0) == 0);
    deliver_text(&pair, "hello");
    write_text(pair.local, "up");
    expect_no_socket_traffic(&pair);
    EXPECT_TRUE(start() == 0);
    expect_text(pair.remote, "uphello");
    if (!regains_rings)
        expect_on_socket(&pair);
    expect_on_rings(&cloexec_pair);
    if (regains_rings)
        attach_rings(&pair);
}

#define DEFINE_EXEC_CASE(name, make_child, exec)                                                   \
    static int start_##name(void)                                                                  \
    {                                                                                              \
        pid_t child = make_child();                                                                \
        if (child == 0) {                                                                          \
            exec;                                                                                  \
            _exit(EXIT_FATAL);                                                                     \
        }                                                                                          \
        return wait_for_child(child);                                                              \
    }                                                                                              \
    CASE(inherited_through_##name)                                                                 \
    {                                                                                              \
        check_inherited(start_##name, strcmp(#make_child, "vfork") == 0);                          \
    }

DEFINE_EXEC_CASE(execve, fork, execve(command[0], command, environ))
DEFINE_EXEC_CASE(execv, fork, execv(command[0], command))
DEFINE_EXEC_CASE(execvp, fork, execvp(command[0], command))
DEFINE_EXEC_CASE(execvpe, fork, execvpe(command[0], command, environ))
DEFINE_EXEC_CASE(execl, fork, execl(command[0], command[0], "echo", fd_text, nullptr))
DEFINE_EXEC_CASE(execlp, fork, execlp(command[0], command[0], "echo", fd_text, nullptr))
DEFINE_EXEC_CASE(execle, fork, execle(command[0], command[0], "echo", fd_text, nullptr, environ))
DEFINE_EXEC_CASE(fexecve, fork, fexecve(open(command[0], O_RDONLY), command, environ))
DEFINE_EXEC_CASE(syscall_execve, fork, syscall(SYS_execve, command[0], command, environ))
/* NOLINTNEXTLINE(bugprone-unsafe-functions): tests vfork */
DEFINE_EXEC_CASE(vfork, vfork, execv(command[0], command)) // NOLINT(*vfork)
#ifdef __GLIBC__
DEFINE_EXEC_CASE(execveat, fork, execveat(AT_FDCWD, command[0], command, environ, 0))
#endif

static typeof(&posix_spawn) spawn_function;

static int start_with_spawn(void)
{
    pid_t child = 0;
    REQUIRE(spawn_function(&child, command[0], nullptr, nullptr, command, environ) == 0);
    return wait_for_child(child);
}

CASE(inherited_through_posix_spawn)
{
    spawn_function = posix_spawn;
    check_inherited(start_with_spawn, true);
}

CASE(inherited_through_posix_spawnp)
{
    spawn_function = posix_spawnp;
    check_inherited(start_with_spawn, true);
}

#if defined(__GLIBC__) && defined(__x86_64__)
/* NOLINTNEXTLINE(readability-redundant-parentheses): typeof requires them */
typeof(posix_spawn) legacy_posix_spawn;
__asm__(".symver legacy_posix_spawn, posix_spawn@GLIBC_2.2.5");

/* Only the GLIBC_2.2.5 version runs a file without #! through the shell. */
CASE(posix_spawn_symbol_versions_keep_their_semantics)
{
    char path[] = "/tmp/preload-calls-XXXXXX";
    int script = mkstemp(path);
    write_text(script, "exit 7\n");
    /* NOLINTNEXTLINE(clang-analyzer-unix.StdCLibraryFunctions): a failed call fails the test */
    REQUIRE(fchmod(script, S_IRWXU) == 0 && close(script) == 0);
    pid_t child = 0;
    int new_error = posix_spawn(&child, path, nullptr, nullptr, (char *[]){path, nullptr}, environ);
    int old_error =
        legacy_posix_spawn(&child, path, nullptr, nullptr, (char *[]){path, nullptr}, environ);
    int status = old_error == 0 ? wait_for_child(child) : -1;
    REQUIRE(unlink(path) == 0);
    EXPECT_RESULT(new_error, ENOEXEC);
    EXPECT_RESULT(status, 7);
    spawn_function = legacy_posix_spawn;
    check_inherited(start_with_spawn, true);
}
#endif

static int start_system(void)
{
    /* NOLINTNEXTLINE(bugprone-command-processor): tests system */
    return system(command_line);
}

CASE(inherited_through_system)
{
    check_inherited(start_system, true);
}

static int start_popen(void)
{
    /* NOLINTNEXTLINE(*StdCLibraryFunctions,bugprone-command-processor): tests popen */
    return pclose(popen(command_line, "r"));
}

CASE(inherited_through_popen)
{
    check_inherited(start_popen, true);
}

CASE(inherited_through_spawn_file_action)
{
    struct socket_pair pair = open_attached_pair();
    char *arguments[] = {(char *)config.program, "echo", "0", nullptr};
    posix_spawn_file_actions_t actions;
    pid_t child = 0;
    deliver_text(&pair, "hello");
    expect_no_socket_traffic(&pair);
    REQUIRE(posix_spawn_file_actions_init(&actions) == 0);
    REQUIRE(posix_spawn_file_actions_adddup2(&actions, pair.local, STDIN_FILENO) == 0);
    REQUIRE(posix_spawn(&child, arguments[0], &actions, nullptr, arguments, environ) == 0);
    EXPECT_RESULT(wait_for_child(child), 0);
    expect_text(pair.remote, "hello");
    expect_on_socket(&pair);
}

/* NOLINTBEGIN(*vfork, *Vfork): real programs do all this between vfork and exec. */
CASE(close_in_vfork_child_keeps_parent_rings)
{
    static struct socket_pair pair;
    pair = open_attached_pair();
    static int set;
    set = create_epoll_set(pair.local, EPOLLIN);
    pid_t child = vfork(); /* NOLINT(bugprone-unsafe-functions): tests vfork */
    if (child == 0) {
        close(pair.local);
        syscall(SYS_close_range, 3, ~0U, 0);
        for (int i = 0; i < 8; i++)
            socket(AF_INET, SOCK_STREAM, 0);
        _exit(0);
    }
    EXPECT_RESULT(wait_for_child(child), 0);
    write_text(pair.remote, "!");
    EXPECT_RESULT(wait_epoll_events(set, -1), EPOLLIN);
    expect_text(pair.local, "!");
    expect_on_rings(&pair);
}

/* Java does this with the pipe on which the child reports a failed exec. */
CASE(dup2_in_vfork_child_does_not_write_to_rings)
{
    static struct socket_pair pair;
    static int report[2];
    pair = open_attached_pair();
    REQUIRE(pipe(report) == 0);
    pid_t child = vfork(); /* NOLINT(bugprone-unsafe-functions): tests vfork */
    if (child == 0)
        _exit(dup2(report[1], pair.local) < 0 || write(pair.local, "failed", 6) != 6);
    EXPECT_RESULT(wait_for_child(child), 0);
    run_round_trip(&pair);
    expect_text(report[0], "failed");
}
/* NOLINTEND(*vfork, *Vfork) */

/* seccomp */

#define ALLOW(call)                                                                                \
    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##call, 0, 1),                                         \
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)

/* The filter kills the process for any system call that the case does not make itself. */
static void check_filter(long (*install)(const struct sock_fprog *program))
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        ALLOW(read),
        ALLOW(write),
        ALLOW(close),
        ALLOW(exit_group),
        ALLOW(clock_gettime),
#if defined(SYS_poll) && defined(__GLIBC__)
        ALLOW(poll),
        ALLOW(epoll_wait),
#else
        ALLOW(ppoll),
        ALLOW(epoll_pwait),
#endif
#if defined(SYS_poll) && !defined(__GLIBC__)
        ALLOW(poll),
#endif
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
    };
    struct socket_pair pair = open_attached_pair();
    struct socket_pair unattached = open_pair();
    int set = create_epoll_set(pair.local, EPOLLIN);
    deliver_text(&pair, "down");
    expect_no_socket_traffic(&pair);
    REQUIRE(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    EXPECT_RESULT(install(&(struct sock_fprog){.len = COUNT_OF(rules), .filter = rules}), 0);
    serve_from_set(&pair, set);
    EXPECT_RESULT(poll_events(pair.local, POLLOUT, -1), POLLOUT);
    for (int i = 0; i < 40; i++) {
        run_round_trip(&pair);
        run_round_trip(&unattached);
    }
    close_pair(&pair);
    EXPECT_RESULT(close(set), 0);
}

static long install_by_prctl(const struct sock_fprog *program)
{
    return prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, program);
}

static long install_by_syscall(const struct sock_fprog *program)
{
    return syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, program);
}

CASE(seccomp_filter_from_prctl_disables_rings)
{
    check_filter(install_by_prctl);
}

CASE(seccomp_filter_from_syscall_disables_rings)
{
    check_filter(install_by_syscall);
}

/* The only intended difference from the kernel, which would reject these arguments. */
CASE(io_uring_is_refused_unless_allowed)
{
    bool refused = config.has_library && getenv("SIDELANE_IO_URING") == nullptr;
    long kernel_result = call_unintercepted(SYS_io_uring_setup, 0, nullptr, 0);
    EXPECT_TRUE(syscall(SYS_io_uring_setup, 0, nullptr) == -1 &&
                errno == (refused ? ENOSYS : -kernel_result));
}
