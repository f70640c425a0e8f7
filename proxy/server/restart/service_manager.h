/* server/restart/service_manager.h: readiness notification, detaching and starting a successor
 * under a service manager such as systemd. Main thread only. */
#pragma once
#include "base/error.h"

#include <sys/types.h>

/* Like sd_notify(3), these do nothing unless NOTIFY_SOCKET is set. */
void service_manager_notify_ready(void);
void service_manager_notify_main_pid(pid_t pid);

/* Forks; call before any thread starts. Returns true in the child. The parent does not return: it
 * exits with 0 at service_manager_release_parent(), or with the child's status if that exits. */
[[nodiscard]] bool service_manager_detach_process(struct error *err);

/* Call once startup can no longer fail, and before MAINPID names this process, so that it is the
 * manager's child by then. Does nothing unless detached. */
void service_manager_release_parent(void);

/* Returns false and sets `err` if the exit of this process would kill a successor. */
[[nodiscard]] bool service_manager_allows_successor(struct error *err);

/* Spawns `run --replace --detach path` with the program path that started this process. The
 * successor inherits the sandbox and stderr, and is reparented to the service manager. */
[[nodiscard]] bool service_manager_start_successor(const char *path, struct error *err);

/* Reaps the successor's intermediate parent process. Call it periodically. */
void service_manager_reap_launcher(void);
