#include "server/restart/restart_ipc.h"

#include "base/cleanup.h"
#include "base/hash.h"
#include "base/random.h"
#include "base/string_util.h"
#include "net/fd_passing.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define UNIX_SOCKET_TABLE "/proc/net/unix"
#define RUN_PREFIX "sidelane/run/"
constexpr int HASH_DIGITS = 16;
constexpr int SEND_TIMEOUT_MS = 1000;
constexpr int SOCKET_TYPE = SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC;

/* A match on either identifies the file: `as_written` differs if the path is spelled differently,
 * and `resolved` differs after a symlink is swapped. */
struct path_hashes {
    char as_written[HASH_DIGITS + 1], resolved[HASH_DIGITS + 1];
};

static struct path_hashes hash_path(const char *path)
{
    char buffer[PATH_MAX];
    uint64_t start = HASH_SEED;
    if (path[0] != '/')
        start = hash_string(hash_string(start, getcwd(buffer, sizeof buffer)), "/");
    const char *real = realpath(path, buffer);
    struct path_hashes hashes;
    snprintf(hashes.as_written, sizeof hashes.as_written, "%016" PRIx64, hash_string(start, path));
    snprintf(hashes.resolved, sizeof hashes.resolved, "%016" PRIx64,
             hash_string(HASH_SEED, real != nullptr ? real : path));
    return hashes;
}

static socklen_t fill_socket_address(const struct restart_socket_name *name,
                                     struct sockaddr_un *out)
{
    *out = (struct sockaddr_un){.sun_family = AF_UNIX};
    string_copy(out->sun_path + 1, sizeof out->sun_path - 1, name->text);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + strlen(name->text));
}

static void generate_socket_name(const char *path, struct restart_socket_name *name)
{
    uint64_t nonce = 0;
    random_fill_bytes(&nonce, sizeof nonce);
    if (path == nullptr) {
        snprintf(name->text, sizeof name->text, "sidelane/links/%016" PRIx64, nonce);
        return;
    }
    struct path_hashes hashes = hash_path(path);
    snprintf(name->text, sizeof name->text, RUN_PREFIX "%s/%s/%016" PRIx64, hashes.as_written,
             hashes.resolved, nonce);
}

int restart_socket_listen(const char *path, struct restart_socket_name *name, struct error *err)
{
    generate_socket_name(path, name);
    struct sockaddr_un address;
    socklen_t len = fill_socket_address(name, &address);
    AUTO_CLOSE int fd = socket(AF_UNIX, SOCKET_TYPE, 0);
    if (fd >= 0 && bind(fd, (struct sockaddr *)&address, len) == 0 && listen(fd, INT32_MAX) == 0)
        return move_fd(&fd);
    error_set(err, errno, "cannot listen on the Unix socket @%s", name->text);
    return -1;
}

/* A row is: Num RefCount Protocol Flags Type St Inode Path. A name with a newline can inject a row,
 * but that achieves no more than binding the injected name would. */
static bool parse_socket_row(const char *row, const struct path_hashes *hashes,
                             struct restart_socket_name *out)
{
    char flags[9];
    struct path_hashes found;
    if (sscanf(row, "%*s %*s %*s %8s %*s %*s %*s @%79s", flags, out->text) != 2)
        return false;
    if (sscanf(out->text, RUN_PREFIX "%16[0-9a-f]/%16[0-9a-f]", found.as_written, found.resolved) !=
        2)
        return false;
    bool is_listening = strcmp(flags, "00010000") == 0;
    return is_listening && (strcmp(found.as_written, hashes->as_written) == 0 ||
                            strcmp(found.resolved, hashes->resolved) == 0);
}

bool restart_socket_find_names(const char *path, struct buffer *names, struct error *err)
{
    FILE *list = fopen(UNIX_SOCKET_TABLE, "re");
    if (list == nullptr)
        return error_set(err, errno, "cannot search for a running proxy in " UNIX_SOCKET_TABLE);
    struct path_hashes hashes = hash_path(path);
    char row[256];
    while (fgets(row, sizeof row, list) != nullptr) {
        struct restart_socket_name name = {};
        if (parse_socket_row(row, &hashes, &name))
            buffer_append(names, &name, sizeof name);
    }
    fclose(list);
    return !names->failed || error_set(err, ENOMEM, "cannot search for a running proxy");
}

uint64_t restart_hash_endpoint(const struct endpoint *endpoint)
{
    return hash_string(HASH_SEED, endpoint_format(endpoint).text);
}

int restart_socket_connect(const struct restart_socket_name *name)
{
    struct sockaddr_un address;
    socklen_t len = fill_socket_address(name, &address);
    AUTO_CLOSE int fd = socket(AF_UNIX, SOCKET_TYPE, 0);
    return fd >= 0 && connect(fd, (struct sockaddr *)&address, len) == 0 ? move_fd(&fd) : -1;
}

bool restart_socket_is_same_user(int ipc_fd, struct ucred *credentials)
{
    socklen_t len = sizeof *credentials;
    *credentials = (struct ucred){.uid = (uid_t)-1};
    (void)getsockopt(ipc_fd, SOL_SOCKET, SO_PEERCRED, credentials, &len);
    return credentials->uid == geteuid();
}

static bool wait_for_events(int ipc_fd, short events, int timeout_ms)
{
    struct pollfd request = {.fd = ipc_fd, .events = events};
    int ready = 0;
    do
        ready = poll(&request, 1, timeout_ms);
    while (ready < 0 && errno == EINTR);
    return ready > 0;
}

bool restart_message_send(int ipc_fd, enum restart_message_type type, const struct writer *body,
                          int fd)
{
    struct iovec parts[2] = {{.iov_base = &type, .iov_len = sizeof type}};
    if (body != nullptr && body->failed)
        return false;
    if (body != nullptr)
        parts[1] = (struct iovec){.iov_base = body->start, .iov_len = body->len};
    while (fd_passing_send(ipc_fd, parts, COUNT_OF(parts), &fd, fd >= 0 ? 1 : 0) < 0)
        if (errno != EAGAIN || !wait_for_events(ipc_fd, POLLOUT, SEND_TIMEOUT_MS))
            return false;
    return true;
}

bool restart_message_receive(int ipc_fd, int timeout_ms, struct restart_message *out)
{
    if (!wait_for_events(ipc_fd, POLLIN, timeout_ms))
        return false;
    int flags = 0;
    out->bytes[0] = 0;
    ssize_t received =
        fd_passing_receive(ipc_fd, out->bytes, sizeof out->bytes, &out->fd, 1, &flags);
    if (received <= 0 || (flags & (MSG_TRUNC | MSG_CTRUNC)) != 0) {
        restart_message_deinit(out);
        return false;
    }
    out->type = out->bytes[0];
    out->body = cursor_from_bytes(out->bytes + 1, (size_t)received - 1);
    return true;
}

void restart_message_deinit(struct restart_message *message)
{
    if (message->fd >= 0)
        close(move_fd(&message->fd));
    if (message->bytes[0] == RESTART_RESUME) /* contains key material */
        explicit_bzero(message->bytes, sizeof message->bytes);
}

void restart_encode_ip_port(struct writer *out, const struct ip_port *address)
{
    writer_put_u8(out, (uint8_t)address->ip_len);
    writer_put_bytes(out, address->ip, address->ip_len);
    writer_put_u16(out, address->port);
}

void restart_decode_ip_port(struct cursor *in, struct ip_port *out)
{
    *out = (struct ip_port){.ip_len = cursor_read_u8(in) == 4 ? 4 : sizeof out->ip};
    cursor_copy_bytes(in, out->ip, out->ip_len);
    out->port = cursor_read_u16(in);
}

enum resume_field : uint8_t {
    RESUME_FIELD_HELLO = 1,
    RESUME_FIELD_IDENTITY,
    RESUME_FIELD_EXPORTER_SECRET,
    RESUME_FIELD_AUTH_RECORD
};

static void encode_auth_record(const struct auth_record *record, struct writer *out)
{
    writer_put_bytes(out, record->secret_id, sizeof record->secret_id);
    writer_put_bytes(out, &record->authority, sizeof record->authority);
    writer_put_bytes(out, &record->local_certificate, sizeof record->local_certificate);
    writer_put_bytes(out, &record->local_names, sizeof record->local_names);
    writer_put_u64(out, (uint64_t)record->peer_not_after);
    writer_put_u64(out, (uint64_t)record->local_not_after);
}

static void decode_auth_record(struct cursor *in, struct auth_record *record)
{
    cursor_copy_bytes(in, record->secret_id, sizeof record->secret_id);
    record->secret_id[sizeof record->secret_id - 1] = '\0';
    cursor_copy_bytes(in, &record->authority, sizeof record->authority);
    cursor_copy_bytes(in, &record->local_certificate, sizeof record->local_certificate);
    cursor_copy_bytes(in, &record->local_names, sizeof record->local_names);
    record->peer_not_after = (int64_t)cursor_read_u64(in);
    record->local_not_after = (int64_t)cursor_read_u64(in);
}

void restart_encode_resume(const struct handshake_result *peer, struct writer *out)
{
    uint8_t buffer[HELLO_SIZE_MAX];
    writer_put_field(out, RESUME_FIELD_HELLO, buffer, hello_encode(&peer->hello, buffer));
    writer_put_string_field(out, RESUME_FIELD_IDENTITY, peer->identity.names);
    writer_put_field(out, RESUME_FIELD_EXPORTER_SECRET, peer->exporter_secret.secret,
                     sizeof peer->exporter_secret.secret);
    struct writer record = writer_from_buffer(buffer, sizeof buffer);
    encode_auth_record(&peer->auth_record, &record);
    writer_put_field(out, RESUME_FIELD_AUTH_RECORD, buffer, record.len);
}

bool restart_decode_resume(struct cursor in, struct handshake_result *out)
{
    *out = (struct handshake_result){};
    bool has_hello = false;
    uint8_t tag = 0;
    struct cursor value = {};
    struct error ignored;
    while (!value.failed && cursor_read_field(&in, &tag, &value)) {
        if (tag == RESUME_FIELD_HELLO)
            has_hello = hello_decode(value, &out->hello, &ignored);
        else if (tag == RESUME_FIELD_IDENTITY)
            cursor_read_string(&value, out->identity.names, sizeof out->identity.names);
        else if (tag == RESUME_FIELD_EXPORTER_SECRET)
            cursor_copy_bytes(&value, out->exporter_secret.secret,
                              sizeof out->exporter_secret.secret);
        else if (tag == RESUME_FIELD_AUTH_RECORD)
            decode_auth_record(&value, &out->auth_record);
    }
    return has_hello && out->hello.generation > 0 && !in.failed && !value.failed;
}
