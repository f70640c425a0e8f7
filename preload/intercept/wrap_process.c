/* preload/intercept/wrap_process.c: the library's constructor, and the wrappers of the
 * exec and spawn functions. Each needs one, because glibc calls execve() internally. */
#include "base/process.h"
#include "base/real.h"
#include "intercept/wrap_fork.h"
#include "intercept/wrap_loader.h"
#include "socket/descriptor.h"
#include "socket/socket_transfer.h"
#include "socket/tracked_socket.h"

#include <alloca.h>
#include <dlfcn.h>

[[gnu::constructor]] static void init_library(void)
{
    SCOPED_CALL_GUARD;
    real_resolve_all();
    process_read_settings();
    process.active = fork_register_handlers();
    loader_start_monitoring();
    socket_transfer_record_inherited();
}

WRAP(int, execve, const char *path, char *const *arguments, char *const *environment)
{
    socket_transfer_prepare_exec();
    return REAL(execve)(path, arguments, environment);
}

WRAP(int, execv, const char *path, char *const *arguments)
{
    socket_transfer_prepare_exec();
    return REAL(execv)(path, arguments);
}

WRAP(int, execvp, const char *file, char *const *arguments)
{
    socket_transfer_prepare_exec();
    return REAL(execvp)(file, arguments);
}

WRAP(int, execvpe, const char *file, char *const *arguments, char *const *environment)
{
    socket_transfer_prepare_exec();
    return REAL(execvpe)(file, arguments, environment);
}

WRAP(int, fexecve, int fd, char *const *arguments, char *const *environment)
{
    socket_transfer_prepare_exec();
    return REAL(fexecve)(fd, arguments, environment);
}

WRAP(int, execveat, int directory_fd, const char *path, char *const *arguments,
     char *const *environment, int flags)
{
    socket_transfer_prepare_exec();
    return REAL(execveat)(directory_fd, path, arguments, environment, flags);
}

typedef int exec_fn(const char *file, char *const *arguments, char *const *environment);

/* `list` holds the arguments after `first`, a nullptr, and the environment if `has_environment`. */
static int exec_list(exec_fn *exec, const char *file, const char *first, va_list list,
                     bool has_environment)
{
    va_list list_copy;
    size_t count = 1;
    va_copy(list_copy, list);
    for (const char *argument = first; argument != nullptr; argument = va_arg(list_copy, char *))
        count++;
    va_end(list_copy);

    char **arguments = alloca(count * sizeof *arguments);
    arguments[0] = (char *)first;
    for (size_t i = 1; i < count; i++)
        arguments[i] = va_arg(list, char *);
    return exec(file, arguments, has_environment ? va_arg(list, char **) : environ);
}

WRAP(int, execl, const char *path, const char *first, ...)
{
    va_list list;
    va_start(list, first);
    int status = exec_list(wrap_execve, path, first, list, false);
    va_end(list);
    return status;
}

WRAP(int, execle, const char *path, const char *first, ...)
{
    va_list list;
    va_start(list, first);
    int status = exec_list(wrap_execve, path, first, list, true);
    va_end(list);
    return status;
}

WRAP(int, execlp, const char *file, const char *first, ...)
{
    va_list list;
    va_start(list, first);
    int status = exec_list(wrap_execvpe, file, first, list, false);
    va_end(list);
    return status;
}

WRAP(int, system, const char *command)
{
    socket_transfer_prepare_spawn();
    return REAL(system)(command);
}

WRAP(FILE *, popen, const char *command, const char *mode)
{
    socket_transfer_prepare_spawn();
    return REAL(popen)(command, mode);
}

WRAP(int, posix_spawn_file_actions_adddup2, posix_spawn_file_actions_t *actions, int fd, int target)
{
    descriptor_disable_rings(fd);
    return REAL(posix_spawn_file_actions_adddup2)(actions, fd, target);
}

#define SPAWN_PARAMETERS                                                                           \
    pid_t *pid, const char *file, const posix_spawn_file_actions_t *actions,                       \
        const posix_spawnattr_t *attributes, char *const *arguments, char *const *environment
#define SPAWN_ARGUMENTS pid, file, actions, attributes, arguments, environment

WRAP(int, posix_spawn, SPAWN_PARAMETERS)
{
    socket_transfer_prepare_spawn();
    return REAL(posix_spawn)(SPAWN_ARGUMENTS);
}

WRAP(int, posix_spawnp, SPAWN_PARAMETERS)
{
    socket_transfer_prepare_spawn();
    return REAL(posix_spawnp)(SPAWN_ARGUMENTS);
}

/* Programs built against glibc before 2.15 use a symbol version that runs a file without #! through
 * the shell. versions.map declares both versions. */
#ifdef SPAWN_HAS_OLD_VERSION
static int call_legacy_spawn(const char *name, SPAWN_PARAMETERS)
{
    socket_transfer_prepare_spawn();
    return ((typeof(&posix_spawn))dlvsym(RTLD_NEXT, name, "GLIBC_2.2.5"))(SPAWN_ARGUMENTS);
}

WRAP(int, old_posix_spawn, SPAWN_PARAMETERS)
{
    return call_legacy_spawn("posix_spawn", SPAWN_ARGUMENTS);
}
__asm__(".symver old_posix_spawn, posix_spawn@GLIBC_2.2.5, remove");

WRAP(int, old_posix_spawnp, SPAWN_PARAMETERS)
{
    return call_legacy_spawn("posix_spawnp", SPAWN_ARGUMENTS);
}
__asm__(".symver old_posix_spawnp, posix_spawnp@GLIBC_2.2.5, remove");
#endif
