/* server/reloader.h: reloads the configuration file and the credentials. Main thread only. */
#pragma once
#include "server/worker/worker_pool.h"

/* Initialize with `path` and `workers` only. */
struct reloader {
    const char *path;
    struct worker_pool *workers;
    struct buffer loaded_text; /* the content last applied or refused */
    struct buffer polled_text; /* the content at the last poll */
    uint64_t success_count, failure_count;
};

/* Reads and parses the file. On failure, returns nullptr with FILE:LINE in `err`. */
struct config *reloader_load_config(struct reloader *reloader, struct error *err);

/* Call just before `config` becomes active. Writes its captured ranges to the file that
 * SIDELANE_CAPTURE_FILE names, if any, and warns if the nftables rules differ from them. If it
 * fails, `config` must not become active. */
[[nodiscard]] bool reloader_publish_captures(const struct reloader *reloader,
                                             const struct config *config, struct error *err);

/* Applies the file whether or not it has changed, and logs the outcome. */
void reloader_reload_now(struct reloader *reloader);

/* Reloads the file and the credentials if they have changed. Call it periodically. */
void reloader_poll(struct reloader *reloader);

/* Makes a later reloader_poll() apply the file even if it has not changed. */
void reloader_schedule_reload(struct reloader *reloader);

void reloader_deinit(struct reloader *reloader);
