#include "server/restart/service_manager.h"

#include "base/cleanup.h"
#include "base/log.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

constexpr int SEND_TIMEOUT_S = 1;
constexpr int PARENT_EXIT_TIMEOUT_MS = 500;

static pid_t launcher_pid; /* the successor's intermediate parent until it is reaped, or 0 */
static pid_t parent_pid;   /* the parent that waits for a byte on ready_fd, or 0 */
static int ready_fd;

static void send_notification(const char *state)
{
    const char *name = getenv("NOTIFY_SOCKET");
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (name == nullptr || (name[0] != '/' && name[0] != '@') ||
        strlen(name) >= sizeof address.sun_path)
        return;
    size_t len = strlen(name);
    memcpy(address.sun_path, name, len);
    if (name[0] == '@')
        address.sun_path[0] = '\0';

    struct timeval timeout = {.tv_sec = SEND_TIMEOUT_S};
    AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd >= 0)
        (void)setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
    if (fd < 0 || sendto(fd, state, strlen(state), MSG_NOSIGNAL, (struct sockaddr *)&address,
                         (socklen_t)(offsetof(struct sockaddr_un, sun_path) + len)) < 0)
        log_warning("cannot send %s to the service manager: %s", state, strerror(errno));
}

void service_manager_notify_ready(void)
{
    send_notification("READY=1");
}

void service_manager_notify_main_pid(pid_t pid)
{
    char state[32];
    snprintf(state, sizeof state, "MAINPID=%d", (int)pid);
    send_notification(state);
}

static int wait_for_child_start(pid_t child, int read_fd)
{
    char ready_byte = 0;
    if (read(read_fd, &ready_byte, sizeof ready_byte) == sizeof ready_byte)
        return EXIT_SUCCESS;
    int status = 0;
    if (waitpid(child, &status, 0) != child)
        return EXIT_FAILURE;
    return WIFEXITED(status) ? WEXITSTATUS(status) : EXIT_FAILURE;
}

bool service_manager_detach_process(struct error *err)
{
    int pipe_fds[2];
    if (pipe2(pipe_fds, O_CLOEXEC) != 0)
        return error_set(err, errno, "cannot detach");
    pid_t self = getpid();
    pid_t child = fork();
    if (child == 0) {
        close(pipe_fds[0]);
        parent_pid = self;
        ready_fd = pipe_fds[1];
        return true;
    }
    int cause = errno;
    close(pipe_fds[1]);
    if (child > 0)
        _exit(wait_for_child_start(child, pipe_fds[0]));
    close(pipe_fds[0]);
    return error_set(err, cause, "cannot detach");
}

void service_manager_release_parent(void)
{
    if (parent_pid == 0)
        return;
    bool notified = write(ready_fd, "", 1) == 1;
    close(ready_fd);
    for (int waited_ms = 0;
         notified && getppid() == parent_pid && waited_ms < PARENT_EXIT_TIMEOUT_MS; waited_ms++)
        poll(nullptr, 0, 1);
    parent_pid = 0;
}

bool service_manager_allows_successor(struct error *err)
{
    if (getpid() == 1)
        return error_set(err, 0,
                         "it is PID 1 of its container, so its exit would kill the new process");
    return true;
}

/* The successor detaches itself: fork() here would share pinned pages that a device writes. */
bool service_manager_start_successor(const char *path, struct error *err)
{
    if (!service_manager_allows_successor(err))
        return false;
    service_manager_reap_launcher();
    if (launcher_pid != 0)
        return error_set(err, 0, "a new process is starting already");
    char *program = (char *)getauxval(AT_EXECFN); // NOLINT(performance-no-int-to-ptr)
    char *arguments[] = {program, "run", "--replace", "--detach", (char *)path, nullptr};
    int code = posix_spawn(&launcher_pid, program, nullptr, nullptr, arguments, environ);
    if (code == 0)
        return true;
    launcher_pid = 0;
    return error_set(err, code, "cannot start %s", program);
}

void service_manager_reap_launcher(void)
{
    if (launcher_pid != 0 && waitpid(launcher_pid, nullptr, WNOHANG) != 0)
        launcher_pid = 0;
}
