#include "intercept/wrap_loader.h"

#include "base/lock.h"
#include "base/process.h"
#include "intercept/redirect.h"
#include "scan/coverage.h"
#include "socket/capture.h"
#include "socket/descriptor.h"
#include "socket/socket_transfer.h"

#include <dlfcn.h>
#include <errno.h>
#include <string.h>

constexpr int EXIT_CANNOT_EXECUTE = 126;

static atomic_bool is_monitoring;

static void write_capture_error(const char *gap, const char *consequence)
{
    char line[300];
    snprintf(line, sizeof line, "sidelane[%d]: %s, so %s\n", (int)process.pid, gap, consequence);
    REAL(write)(STDERR_FILENO, line, strlen(line));
}

static void enforce_capture(void)
{
    static atomic_bool has_warned;
    const char *gap = coverage_get_gap(COVERAGE_GAP_CONNECT);
    if (gap != nullptr) {
        write_capture_error(gap, "SIDELANE_CAPTURE cannot be enforced; exiting");
        _exit(EXIT_CANNOT_EXECUTE);
    }
    gap = coverage_get_gap(COVERAGE_GAP_POSSIBLE_CONNECT);
    if (gap != nullptr && !atomic_exchange(&has_warned, true))
        write_capture_error(gap, "a connection made that way would bypass SIDELANE_CAPTURE");
}

static void check_coverage(void)
{
    static atomic_bool are_rings_disabled;
    if (!is_monitoring)
        return;
    coverage_scan_new_objects();
    const char *gap = coverage_get_gap(COVERAGE_GAP_IO);
    if (gap == nullptr)
        return;
    SCOPED_CALL_GUARD;
    if (capture_has_required_ranges())
        enforce_capture();
    if (are_rings_disabled)
        return;
    process_log_debug("all connections stay on their sockets: %s", gap);
    for (int fd = 0; fd < descriptors_get_fd_limit(); fd++)
        descriptor_disable_rings(fd);
    are_rings_disabled = true;
}

void loader_prepare_io_uring(void)
{
    coverage_record_gap(COVERAGE_GAP_IO, "", "uses io_uring");
    check_coverage();
}

static real_fn *original_dlopen;

#ifdef __GLIBC__
static real_fn *original_dlsym, *original_dlmopen;
static atomic_uint dlopen_count;

/* These three end in tail calls, because the return address selects the RUNPATH, $ORIGIN and the
 * meaning of RTLD_NEXT. */
static void *hook_dlopen(const char *path, int flags)
{
    atomic_fetch_add_explicit(&dlopen_count, 1, memory_order_relaxed);
    [[clang::musttail]] return ((typeof(&hook_dlopen))original_dlopen)(path, flags);
}

/* Covers an object that does not call __gmon_start__(). Most calls skip the check, since it takes a
 * lock of the dynamic linker that fork() does not reset in the child. */
static void *hook_dlsym(void *handle, const char *name)
{
    [[gnu::tls_model("initial-exec")]] static thread_local unsigned checked_dlopen_count;
    unsigned count = dlopen_count;
    if (checked_dlopen_count != count) {
        checked_dlopen_count = count;
        check_coverage();
    }
    [[clang::musttail]] return ((typeof(&hook_dlsym))original_dlsym)(handle, name);
}

/* Another namespace gets its own copy of the C library. */
static void *hook_dlmopen(Lmid_t namespace_id, const char *path, int flags)
{
    atomic_fetch_add_explicit(&dlopen_count, 1, memory_order_relaxed);
    if (namespace_id != LM_ID_BASE) {
        coverage_record_gap(COVERAGE_GAP_POSSIBLE_CONNECT, "", "loads code with dlmopen()");
        check_coverage();
    }
    [[clang::musttail]] return ((typeof(&hook_dlmopen))original_dlmopen)(namespace_id, path, flags);
}

/* glibc 2.39 added these. Exporting them would make them appear to exist in older versions. */
#define DEFINE_SPAWN_HOOK(name)                                                                    \
    static real_fn *original_##name;                                                               \
    static int hook_##name(int *pidfd, const char *file, const void *actions,                      \
                           const void *attributes, char *const *arguments,                         \
                           char *const *environment)                                               \
    {                                                                                              \
        socket_transfer_prepare_spawn();                                                           \
        return ((typeof(&hook_##name))original_##name)(pidfd, file, actions, attributes,           \
                                                       arguments, environment);                    \
    }

DEFINE_SPAWN_HOOK(pidfd_spawn)
DEFINE_SPAWN_HOOK(pidfd_spawnp)
#else
/* musl's objects do not call __gmon_start__(), and its dlopen() ignores the return address. */
static void *hook_dlopen(const char *path, int flags)
{
    void *handle = ((typeof(&hook_dlopen))original_dlopen)(path, flags);
    check_coverage();
    return handle;
}
#endif

#define HOOK(name) {#name, (real_fn *)hook_##name, &original_##name}

static const struct redirect_hook libc_hooks[] = {HOOK(dlopen),
#ifdef __GLIBC__
                                                  HOOK(dlsym),
                                                  HOOK(dlmopen),
                                                  HOOK(pidfd_spawn),
                                                  HOOK(pidfd_spawnp),
#endif
                                                  {}};

/* `function` has at most five arguments, all in registers, and returns -errno on failure. */
static int create_io_uring(real_fn *function, const long *arguments)
{
    /* io_uring can also connect, which would bypass capture. */
    if (capture_has_required_ranges() && !process.allows_io_uring)
        return -ENOSYS;
    loader_prepare_io_uring();
    return ((int (*)(long, long, long, long, long))function)(
        arguments[0], arguments[1], arguments[2], arguments[3], arguments[4]);
}

#define DEFINE_LIBURING_HOOK(name)                                                                 \
    static real_fn *original_##name;                                                               \
    static int hook_##name(long first, long second, long third, long fourth, long fifth)           \
    {                                                                                              \
        return create_io_uring(original_##name, (long[]){first, second, third, fourth, fifth});    \
    }

DEFINE_LIBURING_HOOK(io_uring_setup)
DEFINE_LIBURING_HOOK(io_uring_queue_init)
DEFINE_LIBURING_HOOK(io_uring_queue_init_params)
DEFINE_LIBURING_HOOK(io_uring_queue_init_mem)
DEFINE_LIBURING_HOOK(io_uring_queue_mmap)

/* A program that links liburing keeps its rings until it calls one of these. */
static const struct redirect_hook liburing_hooks[] = {
    HOOK(io_uring_setup),          HOOK(io_uring_queue_init), HOOK(io_uring_queue_init_params),
    HOOK(io_uring_queue_init_mem), HOOK(io_uring_queue_mmap), {}};

static void install_redirects_once(void)
{
    static atomic_bool is_installed;
    if (atomic_exchange(&is_installed, true))
        return;
    int saved_errno = errno;
    redirect_install(libc_hooks, liburing_hooks);
    errno = saved_errno;
}

#ifdef __GLIBC__
/* glibc's startup code in each object calls this profiling hook, if any object defines it, before
 * the object's constructors. So it runs before any library can look up a function, and inside each
 * dlopen() before the new code. */
WRAP(void, __gmon_start__, void)
{
    install_redirects_once();
    check_coverage();
}
#endif

void loader_start_monitoring(void)
{
    install_redirects_once();
    is_monitoring = true;
    if (capture_has_required_ranges())
        coverage_start_scanning();
    check_coverage();
}
