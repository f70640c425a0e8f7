/* preload/socket/socket_transfer.h: follows sockets into other processes, through SCM_RIGHTS and
 * exec. Safe in any thread, signal handler or vfork() child. All functions preserve errno. */
#pragma once
#include <sys/socket.h>

/* Call it before `message` is sent on `unix_fd`. */
void socket_transfer_prepare_send(int unix_fd, const struct msghdr *message);

/* Call it after recvmsg() on `unix_fd` with `flags` has filled `message`. */
void socket_transfer_record_receive(int unix_fd, const struct msghdr *message, int flags);

/* Call them before this process runs another program, or starts a child that does. They apply to
 * every socket without FD_CLOEXEC. */
void socket_transfer_prepare_exec(void);
void socket_transfer_prepare_spawn(void);

/* Tracks the sockets that this program has inherited from one with the library. */
void socket_transfer_record_inherited(void);
