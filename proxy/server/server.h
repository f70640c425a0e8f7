/* server/server.h: the lifecycle of the proxy process: startup, signals, draining and exit. There
 * is one server per process, used only on the main thread. */
#pragma once
#include "base/error.h"

struct server;

/* Borrows `path`. Reads that file and its credentials, but binds no socket. On failure, returns
 * nullptr with FILE:LINE in `err`. */
struct server *server_new(const char *path, struct error *err);

/* Serves until a signal stops the proxy, or until it has been replaced and its streams have
 * finished. With `replace`, it takes over from any proxy that runs the same file. Call once. */
[[nodiscard]] bool server_run(struct server *server, bool replace, struct error *err);

/* Resets open streams. Accepts nullptr. */
void server_free(struct server *server);
