/* preload/base/process.h: process-wide settings from the environment, and the debug log. */
#pragma once
#include "common/adaptive_poll.h"

#include <stdatomic.h>
#include <sys/types.h>

struct preload_process {
    atomic_bool active; /* false before the constructor runs, and under a seccomp filter */
    pid_t pid;
    uid_t proxy_uid;
    struct adaptive_poll_settings poll_settings;
    bool allows_io_uring, debug_enabled;
};

extern struct preload_process process;

void process_read_settings(void);

/* A vfork() child shares its parent's memory, so it must not modify the library's tables. */
bool process_is_vfork_child(void);

/* Writes a line to stderr if SIDELANE_DEBUG is enabled. Preserves errno. */
[[gnu::format(printf, 1, 2)]] void process_log_debug(const char *format, ...);
