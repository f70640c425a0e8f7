/* tests/preload/random/process_steps.c: child processes and new programs. */
#include "steps.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/syscall.h>

struct command {
    char proxy_pid[16];
    char *arguments[7];
};

/* The command runs the case `case_name` with this program's configuration. */
static void command_init(struct command *command, const char *case_name)
{
    *command = (struct command){.arguments = {(char *)config.program, (char *)case_name,
                                              (char *)config.route, (char *)config.backend,
                                              config.local_accepts ? "accepted" : "dialled",
                                              command->proxy_pid}};
    snprintf(command->proxy_pid, sizeof command->proxy_pid, "%d", (int)config.proxy_pid);
}

static pid_t start_by_fork(char *const *arguments)
{
    pid_t child = fork_child();
    if (child == 0) {
        execv(arguments[0], arguments);
        _exit(EXIT_FATAL);
    }
    return child;
}

static pid_t start_by_vfork(char *const *arguments)
{
    pid_t child = vfork(); // NOLINT(*.vfork,*-unsafe-functions)
    if (child == 0) {
        execv(arguments[0], arguments);
        _exit(EXIT_FATAL);
    }
    return child;
}

static pid_t start_by_spawn(char *const *arguments)
{
    pid_t child = 0;
    REQUIRE(posix_spawn(&child, arguments[0], nullptr, nullptr, arguments, environ) == 0);
    return child;
}

static void run_program(const char *case_name)
{
    static const struct {
        const char *name;
        size_t weight;
        pid_t (*start)(char *const *arguments);
    } methods[] = {
        {"fork", 100, start_by_fork},
        {"vfork", 100, start_by_vfork},
        {"posix_spawn", 100, start_by_spawn},
    };
    struct command command;
    command_init(&command, case_name);
    auto method = CHOOSE_ENTRY(methods);
    log_line("  a program starts by %s", method->name);
    EXPECT_RESULT(wait_for_child(method->start(command.arguments)), 0);
}

static void set_close_on_exec(bool is_enabled)
{
    for (size_t i = 0; i < ENDPOINT_COUNT; i++) {
        const struct endpoint *endpoint = &model->endpoints[i];
        int flags = is_enabled ? FD_CLOEXEC : 0;
        REQUIRE(fcntl(endpoint->fd, F_SETFD, flags) == 0);
        REQUIRE(endpoint->duplicate_fd < 0 || fcntl(endpoint->duplicate_fd, F_SETFD, flags) == 0);
    }
}

void step_fork_and_exit(struct endpoint *endpoint)
{
    bool should_close = is_one_in(2);
    pid_t child = fork_child();
    if (child == 0)
        _exit(should_close ? close(endpoint->fd) : 0);
    EXPECT_RESULT(wait_for_child(child), 0);
}

CASE(exit_without_io)
{
    _exit(0);
}

void step_spawn_unrelated(struct endpoint *)
{
    run_program("exit_without_io");
}

/* _Fork() runs no pthread_atfork() handler, so no other thread may hold a lock. */
static pid_t fork_without_threads(void)
{
    if (!should_choose("_Fork", 25))
        return fork_child();
    log_line("  with _Fork");
    pid_t child = _Fork();
    REQUIRE(child >= 0);
    return child;
}

void step_run_in_child(struct endpoint *)
{
    if (should_choose("exec_in_child", 30)) {
        set_close_on_exec(false);
        run_program("run_inherited_child_steps");
        set_close_on_exec(true);
        return;
    }
    pid_t child = fork_without_threads();
    if (child == 0) {
        run_child_steps(SCOPE_FORKED);
        _exit(0);
    }
    EXPECT_RESULT(wait_for_child(child), 0);
}

/* Parent and child run at the same time, on the two sockets of a connection. */
void step_transfer_with_child(struct endpoint *endpoint)
{
    if (endpoint->is_shut_down)
        return;
    read_all_bytes(get_peer(endpoint));
    size_t bytes = choose_size(256) * KIB;
    struct transfer transfers[2] = {plan_write(endpoint, bytes)};
    transfers[1] = plan_read(get_peer(endpoint), bytes);
    size_t child_index = choose_below(2);
    pid_t child = fork_child();
    transfer_run(&transfers[child == 0 ? child_index : 1 - child_index]);
    if (child == 0)
        _exit(0);
    EXPECT_RESULT(wait_for_child(child), 0);
}

/* The child continues the sequence. The parent only passes on its exit status. */
void step_daemonize(struct endpoint *)
{
    model->has_parent_closed = false;
    pid_t child = fork_child();
    if (child != 0) {
        REQUIRE(syscall(SYS_close_range, STDERR_FILENO + 1, ~0U, 0) == 0);
        model->has_parent_closed = true;
        _exit(wait_for_child(child));
    }
    while (!model->has_parent_closed)
        sleep_us(100);
}

void step_exec(struct endpoint *endpoint)
{
    /* If this process is a child, its first wait restores the items of the inherited set. */
    step_wait_on_epoll_set(endpoint);
    struct command command;
    command_init(&command, "continue_inherited_sequence");
    set_close_on_exec(false);
    REQUIRE(execv(config.program, command.arguments) == 0);
}
