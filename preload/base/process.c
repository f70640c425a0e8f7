#include "base/process.h"

#include "base/lock.h"
#include "base/real.h"
#include "common/cpu_quota.h"

#include <string.h>

/* The user of the container image, and the default of `sidelane capture --uid`. */
constexpr uid_t DEFAULT_PROXY_UID = 65532;

struct preload_process process;

static bool is_env_enabled(const char *name)
{
    const char *value = secure_getenv(name);
    return value != nullptr && (strcmp(value, "1") == 0 || strcasecmp(value, "on") == 0 ||
                                strcasecmp(value, "true") == 0 || strcasecmp(value, "yes") == 0);
}

static uid_t read_proxy_uid(void)
{
    const char *text = secure_getenv("SIDELANE_UID");
    if (text == nullptr || text[0] == '\0')
        return DEFAULT_PROXY_UID;
    /* Avoids strtoul(), which glibc 2.38+ redirects to a symbol that older versions lack. */
    uint64_t uid = 0;
    const char *digit = text;
    for (; *digit >= '0' && *digit <= '9' && uid < UINT32_MAX; digit++)
        uid = uid * 10 + (uint64_t)(*digit - '0');
    if (*digit == '\0' && uid < UINT32_MAX)
        return (uid_t)uid;
    process_log_debug("SIDELANE_UID=%s is not a numeric uid, so it matches no user", text);
    return (uid_t)-1;
}

static void read_file(const char *path, char *text, size_t size)
{
    int fd = REAL(open)(path, O_RDONLY | O_CLOEXEC);
    ssize_t len = fd >= 0 ? REAL(read)(fd, text, size - 1) : 0;
    text[len > 0 ? len : 0] = '\0';
    if (fd >= 0)
        REAL(close)(fd);
}

static struct adaptive_poll_settings read_poll_settings(void)
{
    const char *value = secure_getenv("SIDELANE_YIELD");
    if (value == nullptr || value[0] == '\0' || strcasecmp(value, "auto") == 0)
        return adaptive_poll_make_settings(ADAPTIVE_POLL_SPIN_NS,
                                           cpu_quota_can_throttle(read_file));
    return (struct adaptive_poll_settings){
        .spin_ns = is_env_enabled("SIDELANE_YIELD") ? ADAPTIVE_POLL_SPIN_NS : 0, .is_forced = true};
}

void process_read_settings(void)
{
    process.pid = getpid();
    process.debug_enabled = is_env_enabled("SIDELANE_DEBUG");
    process.poll_settings = read_poll_settings();
    process.allows_io_uring = is_env_enabled("SIDELANE_IO_URING");
    process.proxy_uid = read_proxy_uid();
}

bool process_is_vfork_child(void)
{
    return process.active && getpid() != process.pid;
}

void process_log_debug(const char *format, ...)
{
    if (!process.debug_enabled)
        return;
    SCOPED_CALL_GUARD;
    char line[200];
    int prefix_len = snprintf(line, sizeof line, "sidelane[%d]: ", (int)process.pid);
    va_list args;
    va_start(args, format);
    vsnprintf(line + prefix_len, sizeof line - (size_t)prefix_len, format, args);
    va_end(args);
    size_t len = strlen(line);
    line[len] = '\n';
    REAL(write)(STDERR_FILENO, line, len + 1);
}
