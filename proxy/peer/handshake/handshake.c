#include "peer/handshake/handshake.h"

#include "base/clock.h"
#include "net/socket.h"

#include <errno.h>
#include <event2/event.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

/* The smallest handshake_timeout that an initiator can have. */
constexpr int HANDSHAKE_TIMEOUT_MIN_MS = 100;

enum handshake_state {
    AWAITING_CONNECT,    /* initiator */
    AWAITING_FIRST_BYTE, /* responder */
    AWAITING_ADMISSION,  /* responder, until handshake_proceed() */
    AWAITING_TLS,
    AWAITING_HELLO,
    ADOPTED /* see handshake_adopt() */
};

struct handshake {
    struct handshake_setup setup;
    struct handshake_result result;
    enum handshake_state state;
    bool is_initiator;
    int fd;
    struct event *event;
    uint64_t deadline_ms;
    struct tls *tls;
    struct hello local_hello;
    uint8_t received[HELLO_SIZE_MAX];
    size_t received_len;
};

static enum tls_status set_failure(struct error *err, int code, const char *text)
{
    error_set(err, code, "%s", text);
    return TLS_FAILED;
}

static bool is_waiting(enum tls_status result)
{
    return result == TLS_WANT_READ || result == TLS_WANT_WRITE;
}

static enum tls_status send_hello(struct handshake *handshake, const struct hello *hello,
                                  struct error *err)
{
    uint8_t bytes[HELLO_SIZE_MAX];
    size_t len = hello_encode(hello, bytes);
    if (handshake->tls == nullptr) {
        ssize_t sent = send(handshake->fd, bytes, len, MSG_NOSIGNAL);
        return sent == (ssize_t)len ? TLS_DONE : set_failure(err, errno, "cannot send the hello");
    }
    size_t sent_len = 0;
    enum tls_status result = tls_write(handshake->tls, bytes, len, &sent_len, err);
    return is_waiting(result) ? set_failure(err, 0, "cannot send the hello") : result;
}

bool handshake_send_response(struct handshake *handshake, const struct hello *hello,
                             struct error *err)
{
    if (handshake->state == ADOPTED)
        return true;
    return send_hello(handshake, hello, err) == TLS_DONE;
}

void handshake_send_refusal(struct handshake *handshake, enum hello_status status,
                            const char *cause)
{
    struct hello hello;
    struct error err;
    hello_init_refusal(&hello, status, cause);
    if (handshake_send_response(handshake, &hello, &err))
        shutdown(handshake->fd, SHUT_WR);
}

void handshake_send_busy(struct handshake *handshake)
{
    /* A raw TLS alert record: OpenSSL cannot send one without first doing the key exchange. */
    static const uint8_t fatal_internal_error[] = {21, 3, 3, 0, 2, 2, 80};
    if (handshake->state != AWAITING_ADMISSION)
        return;
    if (handshake->setup.settings->credentials == nullptr)
        handshake_send_refusal(handshake, HELLO_REFUSED, "it is busy with other handshakes");
    else
        (void)send(handshake->fd, fatal_internal_error, sizeof fatal_internal_error, MSG_NOSIGNAL);
}

static enum tls_status start_hello(struct handshake *handshake, struct error *err)
{
    handshake->state = AWAITING_HELLO;
    if (!handshake->is_initiator)
        return TLS_WANT_READ;
    enum tls_status result = send_hello(handshake, &handshake->local_hello, err);
    if (result == TLS_DONE)
        return TLS_WANT_READ;
    if (handshake->tls == nullptr)
        return result;
    /* The peer may already have rejected us, and its alert has the reason. */
    struct error alert;
    uint8_t byte = 0;
    size_t received = 0;
    if (tls_read(handshake->tls, &byte, 1, &received, &alert) != TLS_DENIED)
        return result;
    *err = alert;
    return TLS_DENIED;
}

/* Returns the length of `patterns` without the internal IDENTITY_ANY_SECRET suffix. */
static int get_configured_patterns_len(const char *patterns)
{
    const char *suffix = strstr(patterns, " " IDENTITY_ANY_SECRET);
    return (int)(suffix != nullptr ? (size_t)(suffix - patterns) : strlen(patterns));
}

static enum tls_status run_tls(struct handshake *handshake, struct error *err)
{
    struct handshake_result *result = &handshake->result;
    enum tls_status status = tls_do_handshake(handshake->tls, err);
    if (status != TLS_DONE)
        return status;
    if (!tls_get_result(handshake->tls, &result->identity, &result->auth_record,
                        &result->exporter_secret, err))
        return TLS_FAILED;

    const char *expected = handshake->setup.expected_identity;
    if (expected == nullptr || tls_peer_matches(handshake->tls, expected))
        return start_hello(handshake, err);
    error_set(err, 0,
              "authentication failed: the peer's certificate has the wrong name: it says '%s', "
              "and the route expects '%.*s' (peer_identity)",
              result->identity.names, get_configured_patterns_len(expected), expected);
    return TLS_DENIED;
}

static enum tls_status start_authentication(struct handshake *handshake, struct error *err)
{
    struct credentials *credentials = handshake->setup.settings->credentials;
    if (credentials == nullptr)
        return start_hello(handshake, err);
    handshake->state = AWAITING_TLS;
    const char *expected = handshake->setup.expected_identity;
    struct tls_offer offer = {.denial_count = handshake->setup.denial_count,
                              .prefers_secret = handshake->setup.prefers_secret,
                              .requires_certificate =
                                  expected != nullptr && !identity_allows_secret(expected)};
    handshake->tls =
        tls_new(credentials, handshake->fd, handshake->is_initiator ? &offer : nullptr, err);
    return handshake->tls != nullptr ? run_tls(handshake, err) : TLS_FAILED;
}

static enum tls_status receive_cleartext(int fd, void *out, size_t len, int flags,
                                         size_t *received_len, struct error *err)
{
    ssize_t count = recv(fd, out, len, flags);
    if (count < 0 && socket_would_block())
        return TLS_WANT_READ;
    if (count <= 0)
        return set_failure(err, count < 0 ? errno : 0, "the connection ended before a hello");
    *received_len = (size_t)count;
    return TLS_DONE;
}

static enum tls_status wait_for_admission(struct handshake *handshake, struct error *err)
{
    if (handshake->setup.on_first_byte == nullptr)
        return start_authentication(handshake, err);
    handshake->state = AWAITING_ADMISSION;
    handshake->setup.on_first_byte(handshake->setup.user);
    return TLS_WANT_READ;
}

static enum tls_status handle_admission(struct handshake *handshake, struct error *err)
{
    struct pollfd hangup = {.fd = handshake->fd, .events = POLLRDHUP};
    uint64_t accepted_ms = handshake->deadline_ms - handshake->setup.settings->handshake_ms;
    bool has_waited = clock_now_ms() - accepted_ms >= HANDSHAKE_TIMEOUT_MIN_MS;
    if (has_waited && poll(&hangup, 1, 0) > 0)
        return set_failure(err, 0, "it disconnected while its handshake was queued");
    return start_authentication(handshake, err);
}

/* Never downgrades to cleartext: a mismatch only produces an error on both sides. */
static enum tls_status check_first_byte(struct handshake *handshake, struct error *err)
{
    uint8_t byte = 0;
    size_t received = 0;
    enum tls_status result = receive_cleartext(handshake->fd, &byte, 1, MSG_PEEK, &received, err);
    if (result != TLS_DONE)
        return result;
    bool has_credentials = handshake->setup.settings->credentials != nullptr;
    if (byte != TLS_FIRST_BYTE && byte != 'S')
        return set_failure(err, 0, "the other end is not a sidelane proxy");
    if (has_credentials == (byte == TLS_FIRST_BYTE))
        return wait_for_admission(handshake, err);

    handshake_send_refusal(handshake, HELLO_REFUSED,
                           has_credentials
                               ? "authentication failed: it requires credentials (secret_file or "
                                 "cert_file), and we have none"
                               : "it has no credentials");
    error_set(err, 0, "authentication failed: the peer has %s (secret_file or cert_file)",
              has_credentials ? "no credentials" : "credentials, and we have none");
    return TLS_DENIED;
}

/* Credentials may have been revoked while a slow handshake was in progress. */
static enum tls_status recheck_credentials(const struct handshake *handshake, struct error *err)
{
    struct credentials *credentials = handshake->setup.settings->credentials;
    if (credentials == nullptr ||
        credentials_evaluate_auth(credentials, &handshake->result.auth_record, err) !=
            CREDENTIALS_INVALID)
        return TLS_DONE;
    error_set(err, 0, "authentication failed: %s", err->text);
    return TLS_DENIED;
}

/* Reads no byte past the hello: what follows belongs to the tcp transport. */
static enum tls_status read_hello(struct handshake *handshake, struct error *err)
{
    for (;;) {
        size_t offset = handshake->received_len;
        size_t size =
            offset < HELLO_PREFIX_SIZE ? HELLO_PREFIX_SIZE : hello_parse_size(handshake->received);
        if (offset >= size)
            break;
        size_t received = 0;
        uint8_t *buffer = handshake->received + offset;
        enum tls_status result =
            handshake->tls != nullptr
                ? tls_read(handshake->tls, buffer, size - offset, &received, err)
                : receive_cleartext(handshake->fd, buffer, size - offset, 0, &received, err);
        if (result != TLS_DONE)
            return result;
        handshake->received_len += received;
    }
    struct cursor in = cursor_from_bytes(handshake->received, handshake->received_len);
    struct hello *hello = &handshake->result.hello;
    if (hello_decode(in, hello, err) && hello_check_features(hello, err))
        return recheck_credentials(handshake, err);
    if (!handshake->is_initiator)
        handshake_send_refusal(handshake, HELLO_REFUSED, err->text);
    return TLS_FAILED;
}

static enum tls_status advance_handshake(struct handshake *handshake, struct error *err)
{
    switch (handshake->state) {
    case AWAITING_CONNECT: {
        int code = socket_get_error(handshake->fd);
        return code == 0 ? start_authentication(handshake, err)
                         : set_failure(err, code, "cannot connect");
    }
    case AWAITING_FIRST_BYTE:
        return check_first_byte(handshake, err);
    case AWAITING_ADMISSION:
        return handle_admission(handshake, err);
    case AWAITING_TLS:
        return run_tls(handshake, err);
    default:
        return read_hello(handshake, err);
    }
}

static void on_event(evutil_socket_t fd, short events, void *user);

static void cancel_wait(struct handshake *handshake)
{
    if (handshake->event != nullptr)
        event_free(handshake->event);
    handshake->event = nullptr;
}

static bool wait_for_events(struct handshake *handshake, short events)
{
    uint64_t now_ms = clock_now_ms();
    struct timeval timeout = timeval_from_ms(max(handshake->deadline_ms, now_ms) - now_ms);
    struct event_base *base = handshake->setup.base;
    handshake->event = handshake->state == AWAITING_ADMISSION
                           ? evtimer_new(base, on_event, handshake)
                           : event_new(base, handshake->fd, events, on_event, handshake);
    return handshake->event != nullptr && event_add(handshake->event, &timeout) == 0;
}

/* EOF also makes a socket readable, and MSG_PEEK would consume a pending error. */
static bool has_readable_bytes(const struct handshake *handshake)
{
    int count = 0;
    return ioctl(handshake->fd, FIONREAD, &count) == 0 && count > 0;
}

static void on_event(evutil_socket_t, short events, void *user)
{
    struct handshake *handshake = user;
    struct error err;
    cancel_wait(handshake);
    if (handshake->setup.on_response != nullptr && has_readable_bytes(handshake))
        handshake->setup.on_response(handshake->setup.user);
    enum tls_status result =
        (events & (EV_READ | EV_WRITE)) != 0
            ? advance_handshake(handshake, &err)
            : set_failure(&err, ETIMEDOUT, "no handshake within handshake_timeout");
    if (is_waiting(result)) {
        if (wait_for_events(handshake, result == TLS_WANT_READ ? EV_READ : EV_WRITE))
            return;
        cancel_wait(handshake);
        result = set_failure(&err, ENOMEM, "cannot wait for the peer");
    }
    enum handshake_outcome failure = result == TLS_DENIED ? HANDSHAKE_DENIED : HANDSHAKE_FAILED;
    handshake->setup.on_done(handshake->setup.user, handshake,
                             result == TLS_DONE ? HANDSHAKE_DONE : failure,
                             result == TLS_DONE ? nullptr : &err);
}

void handshake_proceed(struct handshake *handshake)
{
    on_event(handshake->fd, EV_READ, handshake);
}

static struct handshake *handshake_new(const struct handshake_setup *setup, int fd,
                                       bool is_initiator)
{
    struct handshake *handshake = calloc(1, sizeof *handshake);
    if (handshake == nullptr) {
        close(fd);
        return nullptr;
    }
    handshake->setup = *setup;
    handshake->result.address = setup->address;
    handshake->state = is_initiator ? AWAITING_CONNECT : AWAITING_FIRST_BYTE;
    handshake->is_initiator = is_initiator;
    handshake->fd = fd;
    handshake->deadline_ms = clock_now_ms() + setup->settings->handshake_ms;
    if (wait_for_events(handshake, is_initiator ? EV_WRITE : EV_READ))
        return handshake;
    handshake_free(handshake);
    return nullptr;
}

struct handshake *handshake_dial(const struct handshake_setup *setup, const struct hello *hello,
                                 struct error *err)
{
    int fd = socket_connect(&setup->address);
    if (fd < 0) {
        error_set(err, errno, "cannot connect");
        return nullptr;
    }
    struct handshake *handshake = handshake_new(setup, fd, true);
    if (handshake == nullptr)
        error_set(err, ENOMEM, "cannot connect");
    else
        handshake->local_hello = *hello;
    return handshake;
}

struct handshake *handshake_accept(const struct handshake_setup *setup, int fd)
{
    return handshake_new(setup, fd, false);
}

struct handshake *handshake_adopt(const struct handshake_result *result, int fd)
{
    struct handshake *handshake = malloc(sizeof *handshake);
    if (handshake == nullptr)
        close(fd);
    else
        *handshake = (struct handshake){.result = *result, .state = ADOPTED, .fd = fd};
    return handshake;
}

const struct handshake_result *handshake_get_result(const struct handshake *handshake)
{
    return &handshake->result;
}

struct handshake *handshake_move(struct handshake *handshake)
{
    struct handshake *moved = malloc(sizeof *moved);
    if (moved == nullptr)
        return nullptr;
    *moved = *handshake;
    handshake->tls = nullptr;
    handshake->fd = -1;
    return moved;
}

bool handshake_has_connected(const struct handshake *handshake)
{
    return handshake->state != AWAITING_CONNECT;
}

bool handshake_has_response(const struct handshake *handshake)
{
    return handshake->tls != nullptr ? tls_has_received_bytes(handshake->tls)
                                     : handshake->result.hello.version_max != 0;
}

int handshake_detach_socket(struct handshake *handshake)
{
    int fd = handshake->fd;
    handshake->fd = -1;
    return fd;
}

void handshake_free(struct handshake *handshake)
{
    if (handshake == nullptr)
        return;
    cancel_wait(handshake);
    tls_free(handshake->tls);
    if (handshake->fd >= 0)
        close(handshake->fd);
    explicit_bzero(&handshake->result.exporter_secret, sizeof handshake->result.exporter_secret);
    free(handshake);
}
