#include "ring/ring_control_listeners.h"

#include "event/syscall_timer.h"
#include "net/listener.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

constexpr int FD_LIMIT_DIVISOR = 8;
constexpr int PAUSE_TIMEOUT_MS = 100;

static const struct ring_control_key overflow_key = {.kind = RING_CONTROL_CAPTURE,
                                                     .port = RING_CAPTURE_OVERFLOW_PORT};

struct ring_control_listener {
    struct ring_control_key key; /* first, so that compare_keys() accepts this struct */
    struct listener *listener;
};

struct ring_control_listeners {
    struct loop_thread *thread;
    struct ring_captures *captures;
    struct buffer inherited; /* struct ring_control_socket elements; `fd` is -1 once used */
    /* Accessed only on `thread`. */
    bool capture_paused;
    struct ring_control_server *server;
    struct ring_control_listener *entries; /* sorted */
    size_t count, listening_count;
    struct log_limit log_limit;
};

/* Capture sorts first, so that it is the last to go without descriptors. */
static int compare_keys(const void *a, const void *b)
{
    const struct ring_control_key *first = a;
    const struct ring_control_key *second = b;
    return first->kind != second->kind ? (int)second->kind - (int)first->kind
                                       : first->port - second->port;
}

static void on_accept(void *user, int fd, const struct address *)
{
    ring_control_server_add_connection(((struct ring_control_listeners *)user)->server, fd);
}

static bool bind_free_instance(int fd, const struct ring_control_key *key)
{
    for (unsigned instance = 0; instance < RING_CONTROL_INSTANCES; instance++) {
        struct sockaddr_un address;
        socklen_t len = ring_control_get_address(key->kind, key->port, instance, &address);
        if (bind(fd, (struct sockaddr *)&address, len) == 0)
            return listen(fd, INT32_MAX) == 0;
    }
    return false;
}

/* Rings are optional, so thousands of control sockets must not use up the clients' descriptors. */
static int create_socket(const struct ring_control_listeners *self,
                         const struct ring_control_key *key)
{
    if (self->listening_count >= fd_limit_get() / FD_LIMIT_DIVISOR &&
        compare_keys(key, &overflow_key) != 0) {
        errno = EMFILE;
        return -1;
    }
    return fd_limit_enforce(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0),
                            FD_CLASS_STREAM);
}

/* Returns -1 if no inherited socket matches. */
static int pop_inherited(struct ring_control_listeners *self, const struct ring_control_key *key)
{
    struct ring_control_socket *sockets = (void *)self->inherited.data;
    for (size_t i = 0; i < self->inherited.len / sizeof *sockets; i++) {
        int fd = sockets[i].fd;
        if (key->kind != RING_CONTROL_CAPTURE || sockets[i].port != key->port)
            continue;
        sockets[i].fd = -1;
        (void)listen(fd, INT32_MAX); /* makes SO_PEERCRED report this process */
        return fd;
    }
    return -1;
}

static void close_inherited(struct ring_control_listeners *self)
{
    const struct ring_control_socket *sockets = (const void *)self->inherited.data;
    for (size_t i = 0; i < self->inherited.len / sizeof *sockets; i++)
        if (sockets[i].fd >= 0)
            close(sockets[i].fd);
    buffer_free(&self->inherited);
}

static struct listener *open_listener(struct ring_control_listeners *self,
                                      const struct ring_control_key *key)
{
    int inherited = pop_inherited(self, key);
    int fd = inherited >= 0 ? inherited : create_socket(self, key);
    if (inherited >= 0 || (fd >= 0 && bind_free_instance(fd, key)))
        return listener_new(loop_thread_get_loop(self->thread)->base, fd, FD_CLASS_STREAM,
                            on_accept, self);

    struct error err;
    error_set(&err, errno,
              "cannot open the ring control socket for port %u, so the preloaded library will not "
              "find this proxy",
              key->port);
    log_limited(&self->log_limit, "%s", err.text);
    if (fd >= 0)
        close(fd);
    return nullptr;
}

static void close_listeners(struct ring_control_listeners *self)
{
    /* This also closes the connections in each backlog, and the sockets that they have passed. */
    if (self->count > 0) {
        syscall_timer_start(ring_control_server_get_timer(self->server));
        for (size_t i = 0; i < self->count; i++)
            listener_free(self->entries[i].listener);
        syscall_timer_stop(ring_control_server_get_timer(self->server));
    }
    free(self->entries);
}

static bool is_capture_listener(const struct ring_control_listener *entry)
{
    return entry->key.kind == RING_CONTROL_CAPTURE && entry->listener != nullptr;
}

static bool open_missing_listeners(void *argument)
{
    struct ring_control_listeners *self = argument;
    for (size_t i = 0; i < self->count; i++) {
        struct ring_control_listener *entry = &self->entries[i];
        if (entry->listener != nullptr)
            continue;
        entry->listener = open_listener(self, &entry->key);
        self->listening_count += entry->listener != nullptr;
        if (self->capture_paused && is_capture_listener(entry))
            listener_pause(entry->listener);
    }
    return true;
}

/* The arguments of a function that runs on the listeners' thread. Each uses only some. */
struct ring_listeners_request {
    struct ring_control_listeners *listeners;
    struct ring_control_listener *entries;
    size_t count;
    struct buffer *list;
    bool paused;
    enum ring_control_selection selection;
    const struct ring_control_settings *settings;
    struct error *err;
};

static bool update_listeners(void *argument)
{
    const struct ring_listeners_request *update = argument;
    struct ring_control_listeners *self = update->listeners;
    self->listening_count = 0;
    for (size_t i = 0; i < update->count; i++) {
        struct ring_control_listener *entry = &update->entries[i];
        struct ring_control_listener *old =
            self->count > 0
                ? bsearch(entry, self->entries, self->count, sizeof *entry, compare_keys)
                : nullptr;
        if (old == nullptr || old->listener == nullptr)
            continue;
        entry->listener = old->listener;
        old->listener = nullptr;
        self->listening_count++;
    }
    close_listeners(self);
    self->entries = update->entries;
    self->count = update->count;
    return open_missing_listeners(self);
}

static void append_key(struct buffer *entries, enum ring_control_kind kind, uint16_t port)
{
    struct ring_control_listener entry = {.key = {.kind = kind, .port = port}};
    buffer_append(entries, &entry, sizeof entry);
}

/* Appends the keys of the capture sockets that are open or inherited. */
static void append_retained_keys(struct ring_control_listeners *self, struct buffer *entries)
{
    struct buffer list = {};
    ring_control_listeners_export_capture(self, &list);
    if (self->inherited.len > 0)
        buffer_append(&list, self->inherited.data, self->inherited.len);
    const struct ring_control_socket *sockets = (const void *)list.data;
    for (size_t i = 0; i < list.len / sizeof *sockets; i++)
        append_key(entries, RING_CONTROL_CAPTURE, sockets[i].port);
    buffer_free(&list);
}

/* Sorts `entries` and removes duplicates. Returns their number. */
static size_t sort_entries(struct buffer *entries)
{
    struct ring_control_listener *items = (void *)entries->data;
    size_t count = entries->len / sizeof *items;
    size_t unique_count = 0;
    if (count > 0)
        qsort(items, count, sizeof *items, compare_keys);
    for (size_t i = 0; i < count; i++)
        if (i == 0 || compare_keys(&items[unique_count - 1], &items[i]) != 0)
            items[unique_count++] = items[i];
    entries->len = unique_count * sizeof *items;
    return unique_count;
}

void ring_control_listeners_apply(struct ring_control_listeners *self,
                                  const struct ring_control_key *keys, size_t count)
{
    struct buffer entries = {};
    bool has_capture = false;
    for (size_t i = 0; i < count; i++) {
        append_key(&entries, keys[i].kind, keys[i].port);
        has_capture |= keys[i].kind == RING_CONTROL_CAPTURE;
    }
    for (size_t i = 0; i < RING_RENDEZVOUS_COUNT; i++) {
        uint16_t port = ring_captures_get_rendezvous_port(self->captures, i);
        if (port != 0)
            append_key(&entries, RING_CONTROL_ROUTE, port);
    }
    append_retained_keys(self, &entries);
    if (sort_entries(&entries) > fd_limit_get() / FD_LIMIT_DIVISOR && has_capture)
        append_key(&entries, overflow_key.kind, overflow_key.port);
    if (entries.failed) {
        log_error("out of memory: new routes and services have no rings");
        buffer_free(&entries);
        return;
    }
    struct ring_listeners_request update = {
        .listeners = self, .count = sort_entries(&entries), .entries = (void *)entries.data};
    loop_thread_call(self->thread, update_listeners, &update);
    close_inherited(self);
}

void ring_control_listeners_retry(struct ring_control_listeners *self)
{
    loop_thread_call(self->thread, open_missing_listeners, self);
}

static bool export_capture_listeners(void *argument)
{
    const struct ring_listeners_request *request = argument;
    for (size_t i = 0; i < request->listeners->count; i++) {
        const struct ring_control_listener *entry = &request->listeners->entries[i];
        if (!is_capture_listener(entry))
            continue;
        struct ring_control_socket exported = {.port = entry->key.port,
                                               .fd = listener_get_fd(entry->listener)};
        buffer_append(request->list, &exported, sizeof exported);
    }
    return true;
}

void ring_control_listeners_export_capture(struct ring_control_listeners *self, struct buffer *out)
{
    loop_thread_call(self->thread, export_capture_listeners,
                     &(struct ring_listeners_request){.listeners = self, .list = out});
}

bool ring_control_listeners_inherit(struct ring_control_listeners *self,
                                    const struct ring_control_socket *inherited)
{
    buffer_append(&self->inherited, inherited, sizeof *inherited);
    if (self->inherited.failed)
        close(inherited->fd);
    return !self->inherited.failed;
}

/* Returns false if the listeners are paused, but an accepted request may still capture a socket. */
static bool pause_capture_listeners(void *argument)
{
    const struct ring_listeners_request *request = argument;
    struct ring_control_listeners *self = request->listeners;
    bool has_capture_listener = false;
    self->capture_paused = request->paused;
    for (size_t i = 0; i < self->count; i++) {
        if (!is_capture_listener(&self->entries[i]))
            continue;
        has_capture_listener = true;
        if (request->paused)
            listener_pause(self->entries[i].listener);
        else
            listener_resume(self->entries[i].listener);
    }
    return !request->paused || !has_capture_listener ||
           !ring_control_server_has_requests(self->server);
}

void ring_control_listeners_pause_capture(struct ring_control_listeners *self, bool paused)
{
    struct ring_listeners_request request = {.listeners = self, .paused = paused};
    for (unsigned waited_ms = 0; waited_ms < PAUSE_TIMEOUT_MS; waited_ms++) {
        if (loop_thread_call(self->thread, pause_capture_listeners, &request))
            return;
        poll(nullptr, 0, 1);
    }
}

static bool close_selected_listeners(void *argument)
{
    const struct ring_listeners_request *request = argument;
    struct ring_control_listeners *self = request->listeners;
    size_t kept = 0;
    syscall_timer_start(ring_control_server_get_timer(self->server));
    for (size_t i = 0; i < self->count; i++) {
        const struct ring_control_listener *entry = &self->entries[i];
        if (request->selection != RING_CONTROL_SELECT_ALL &&
            entry->key.kind != RING_CONTROL_CAPTURE) {
            self->entries[kept++] = *entry;
            continue;
        }
        self->listening_count -= entry->listener != nullptr;
        listener_free(entry->listener);
    }
    syscall_timer_stop(ring_control_server_get_timer(self->server));
    self->count = kept;
    return true;
}

void ring_control_listeners_close(struct ring_control_listeners *self,
                                  enum ring_control_selection selection)
{
    loop_thread_call(self->thread, close_selected_listeners,
                     &(struct ring_listeners_request){.listeners = self, .selection = selection});
}

static bool init_server(void *argument)
{
    const struct ring_listeners_request *params = argument;
    struct ring_control_listeners *self = params->listeners;
    self->server =
        ring_control_server_new(loop_thread_get_loop(self->thread), params->settings, params->err);
    return self->server != nullptr;
}

static bool deinit_server(void *argument)
{
    struct ring_control_listeners *self = argument;
    close_listeners(self);
    close_inherited(self);
    ring_control_server_free(self->server);
    return true;
}

struct ring_control_listeners *
ring_control_listeners_start(const struct ring_control_settings *settings, struct error *err)
{
    struct ring_control_listeners *self = calloc(1, sizeof *self);
    if (self == nullptr) {
        error_set(err, ENOMEM, "cannot start the ring control server");
        return nullptr;
    }
    self->captures = settings->captures;
    self->thread = loop_thread_start("sidelane-rings", (struct loop_idle_policy){}, err);
    struct ring_listeners_request params = {.listeners = self, .settings = settings, .err = err};
    if (self->thread != nullptr && loop_thread_call(self->thread, init_server, &params))
        return self;
    ring_control_listeners_stop(self);
    return nullptr;
}

void ring_control_listeners_stop(struct ring_control_listeners *self)
{
    if (self != nullptr && self->thread != nullptr)
        loop_thread_stop(self->thread, deinit_server, self);
    free(self);
}
