#include "server/reloader.h"

#include "base/file.h"
#include "server/nft_fingerprint.h"
#include "server/worker/worker_reload.h"

#include <stdlib.h>

struct pending_reload {
    const struct reloader *reloader;
    const struct config *config;
};

static bool has_same_content(const struct buffer *a, const struct buffer *b)
{
    return a->len == b->len && (a->len == 0 || memcmp(a->data, b->data, a->len) == 0);
}

struct config *reloader_load_config(struct reloader *reloader, struct error *err)
{
    struct buffer *text = &reloader->loaded_text;
    buffer_free(text);
    if (config_read_file(reloader->path, text, err))
        return config_parse(reloader->path, text->data, text->len, err);
    return nullptr;
}

static bool write_capture_file(const struct config *config, struct error *err)
{
    const char *path = getenv("SIDELANE_CAPTURE_FILE");
    if (path == nullptr || path[0] == '\0')
        return true;
    struct buffer lines = {};
    config_print_capture_list(config, &lines);
    bool is_written = file_replace(path, &lines, err);
    buffer_free(&lines);
    return is_written || error_set(err, 0, "SIDELANE_CAPTURE_FILE: %s", err->text);
}

bool reloader_publish_captures(const struct reloader *reloader, const struct config *config,
                               struct error *err)
{
    if (reloader->workers->is_replaced) /* the successor has the routes */
        return true;
    if (!write_capture_file(config, err))
        return false;
    struct error difference;
    if (!nft_fingerprint_verify(config, reloader->workers->config, &difference))
        log_warning("%s", difference.text);
    return true;
}

static bool on_before_commit(void *user, struct error *err)
{
    const struct pending_reload *reload = user;
    return reloader_publish_captures(reload->reloader, reload->config, err);
}

static bool apply_config_file(struct reloader *reloader, struct error *err)
{
    struct config *next = reloader_load_config(reloader, err);
    if (next == nullptr)
        return false;
    struct pending_reload reload = {reloader, next};
    struct commit_hook hook = {.before_commit = on_before_commit, .user = &reload};
    /* A replaced process applies only services, so keys that need a restart do not matter. */
    if (reloader->workers->is_replaced || config_can_reload(reloader->workers->config, next, err))
        return worker_pool_apply_config(reloader->workers, next, &hook, err);
    error_add_hint(err, "`sidelane run --replace` restarts without resetting streams");
    config_free(next);
    return false;
}

static void refresh_credentials(const struct reloader *reloader)
{
    struct credentials *credentials = reloader->workers->process->peer.credentials;
    struct error err;
    enum credentials_change change =
        credentials != nullptr ? credentials_refresh(credentials, &err) : CREDENTIALS_UNCHANGED;
    if (change == CREDENTIALS_CHANGED)
        log_info("credentials reloaded");
    else if (change == CREDENTIALS_DEFERRED)
        log_warning("keeping the previous certificate: %s", err.text);
    else if (change == CREDENTIALS_REJECTED)
        log_error("keeping the previous credentials: %s", err.text);
}

void reloader_reload_now(struct reloader *reloader)
{
    struct error err;
    refresh_credentials(reloader);
    if (apply_config_file(reloader, &err)) {
        reloader->success_count++;
        log_info("reloaded %s", reloader->path);
    } else {
        reloader->failure_count++;
        log_error("reload refused, nothing has changed: %s", err.text);
    }
}

/* Compares content, since a ConfigMap update swaps a symlink. New content is applied only after two
 * consecutive polls have read it, because a partially written file can also be valid. */
void reloader_poll(struct reloader *reloader)
{
    struct buffer text = {};
    struct error ignored;
    refresh_credentials(reloader);
    /* A missing file, or a pipe that was already read, does not count as a change. */
    bool readable = false;
    if (file_is_regular(reloader->path)) {
        bool complete = config_read_file(reloader->path, &text, &ignored);
        readable = complete || text.len > 0;
    }
    if (readable && has_same_content(&text, &reloader->polled_text) &&
        !has_same_content(&text, &reloader->loaded_text))
        reloader_reload_now(reloader);
    buffer_free(&reloader->polled_text);
    reloader->polled_text = text;
}

void reloader_schedule_reload(struct reloader *reloader)
{
    buffer_free(&reloader->loaded_text);
}

void reloader_deinit(struct reloader *reloader)
{
    buffer_free(&reloader->loaded_text);
    buffer_free(&reloader->polled_text);
}
