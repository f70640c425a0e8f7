/* server/restart/restart_query.h: lists, resets and counts the streams that a predecessor still
 * serves. Each query has its own connection, `ipc_fd`. Main thread only. docs/protocol.md
 * specifies the messages. */
#pragma once
#include "server/worker/worker_report.h"

/* Adds the matching streams of process `pid` to `page`, and resets them if page->reset is set.
 * Blocks; returns false on an error or timeout. */
[[nodiscard]] bool restart_query_streams(int ipc_fd, pid_t pid, struct stream_page *page);

/* Takes ownership of `ipc_fd`, and closes it after the reply or on failure. */
void restart_respond_with_streams(int ipc_fd, struct cursor request, struct worker_pool *workers);

/* Blocks; returns false and leaves *streams unchanged on an error or timeout. */
[[nodiscard]] bool restart_query_stream_count(int ipc_fd, uint64_t *streams);
[[nodiscard]] bool restart_respond_with_stream_count(int ipc_fd, const struct worker_pool *workers);
