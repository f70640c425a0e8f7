#include "crypto/tls.h"

#include <errno.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <string.h>
#include <time.h>

struct tls {
    SSL *ssl;
    struct credentials_snapshot snapshot;
    const struct credentials_secret *secret; /* the one offered or matched; or nullptr */
    bool peer_offered_secret;
};

static struct tls *tls_from_ssl(const SSL *ssl)
{
    struct credentials_snapshot *snapshot = SSL_get_app_data(ssl);
    return container_of(snapshot, struct tls, snapshot);
}

static SSL_SESSION *create_psk_session(SSL *ssl, const struct credentials_secret *secret)
{
    static const uint8_t aes_128_gcm_sha256[] = {0x13, 0x01};
    SSL_SESSION *session = SSL_SESSION_new();
    if (session != nullptr &&
        SSL_SESSION_set1_master_key(session, secret->key, sizeof secret->key) &&
        SSL_SESSION_set_cipher(session, SSL_CIPHER_find(ssl, aes_128_gcm_sha256)) &&
        SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION))
        return session;
    SSL_SESSION_free(session);
    return nullptr;
}

static int on_psk_use_session(SSL *ssl, const EVP_MD *, const uint8_t **id, size_t *id_len,
                              SSL_SESSION **session)
{
    const struct tls *tls = tls_from_ssl(ssl);
    *id = (const uint8_t *)tls->secret->id;
    *id_len = strlen(tls->secret->id);
    *session = create_psk_session(ssl, tls->secret);
    return *session != nullptr;
}

static int on_psk_find_session(SSL *ssl, const uint8_t *id, size_t id_len, SSL_SESSION **session)
{
    struct tls *tls = tls_from_ssl(ssl);
    *session = nullptr;
    if (tls->snapshot.has_certificate && tls->snapshot.peer_has_certificate)
        return 1;
    tls->peer_offered_secret = true;
    for (size_t i = 0; i < tls->snapshot.secret_count && *session == nullptr; i++) {
        const struct credentials_secret *secret = &tls->snapshot.secrets[i];
        /* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): the count bounds the index */
        if (id_len == strlen(secret->id) && memcmp(id, secret->id, id_len) == 0)
            *session = create_psk_session(ssl, secret);
        tls->secret = *session != nullptr ? secret : nullptr;
    }
    if (tls->snapshot.secret_count > 0) {
        /* Without our certificate, the handshake can only succeed with the secret. */
        SSL_certs_clear(ssl);
        SSL_set_verify(ssl, SSL_VERIFY_NONE, nullptr);
    }
    return 1;
}

/* Returns false when out of memory. */
static bool select_offered_credentials(struct tls *tls, const struct tls_offer *offer)
{
    const struct credentials_snapshot *snapshot = &tls->snapshot;
    if (snapshot->secret_count == 0 || (snapshot->has_certificate && offer->requires_certificate))
        return true;
    size_t choice_count = snapshot->secret_count + snapshot->has_certificate;
    size_t first = snapshot->has_certificate && !offer->prefers_secret ? snapshot->secret_count : 0;
    size_t choice = (first + offer->denial_count) % choice_count;
    tls->secret = &snapshot->secrets[choice % snapshot->secret_count];
    SSL_set_psk_use_session_callback(tls->ssl, on_psk_use_session);
    if (choice < snapshot->secret_count)
        return true;
    return SSL_set_alpn_protos(tls->ssl, CREDENTIALS_CERTIFICATE_ALPN,
                               sizeof CREDENTIALS_CERTIFICATE_ALPN - 1) == 0;
}

static bool init_ssl(struct tls *tls, int fd, const struct tls_offer *offer)
{
    tls->ssl = SSL_new(tls->snapshot.context);
    if (tls->ssl == nullptr || !SSL_set_fd(tls->ssl, fd) ||
        !SSL_set_app_data(tls->ssl, &tls->snapshot))
        return false;
    if (offer != nullptr) {
        SSL_set_connect_state(tls->ssl);
        return select_offered_credentials(tls, offer);
    }
    SSL_set_psk_find_session_callback(tls->ssl, on_psk_find_session);
    SSL_set_accept_state(tls->ssl);
    return true;
}

struct tls *tls_new(struct credentials *credentials, int fd, const struct tls_offer *offer,
                    struct error *err)
{
    struct tls *tls = calloc(1, sizeof *tls);
    if (tls != nullptr) {
        credentials_acquire_snapshot(credentials, &tls->snapshot);
        if (init_ssl(tls, fd, offer))
            return tls;
    }
    tls_free(tls);
    error_set(err, ENOMEM, "cannot start TLS");
    return nullptr;
}

void tls_free(struct tls *tls)
{
    if (tls == nullptr)
        return;
    SSL_free(tls->ssl);
    credentials_release_snapshot(&tls->snapshot);
    free(tls);
}

/* Returns the message for a peer's alert about our credentials, or nullptr for any other. */
static const char *get_alert_message(const struct tls *tls, int reason)
{
    switch (reason) {
    case SSL_R_TLSV1_ALERT_UNKNOWN_CA:
        return "the peer does not trust our certificate: unknown CA";
    case SSL_R_SSLV3_ALERT_CERTIFICATE_EXPIRED:
        return "the peer reports that our certificate has expired";
    case SSL_R_SSLV3_ALERT_BAD_CERTIFICATE:
    case SSL_R_SSLV3_ALERT_UNSUPPORTED_CERTIFICATE:
    case SSL_R_SSLV3_ALERT_CERTIFICATE_UNKNOWN:
        return "the peer rejects our certificate";
    case SSL_R_TLSV1_ALERT_DECRYPT_ERROR:
        return "the peer does not trust our certificate: its CA of that name has another key";
    case SSL_R_SSLV3_ALERT_HANDSHAKE_FAILURE:
        return tls->secret != nullptr ? "the peer has a different secret (secret_file)"
                                      : "the peer uses secret_file, and we use certificates";
    case SSL_R_WRONG_VERSION_NUMBER:
        return SSL_is_server(tls->ssl) ? nullptr
                                       : "the peer does not speak TLS: it has no credentials "
                                         "(secret_file or cert_file), or is not a sidelane proxy";
    default:
        return nullptr;
    }
}

/* A PSK session has no certificate, which OpenSSL reports as a verification failure. */
static long get_verify_result(const struct tls *tls)
{
    return SSL_session_reused(tls->ssl) ? X509_V_OK : SSL_get_verify_result(tls->ssl);
}

static const char *get_mismatch_message(const struct tls *tls)
{
    bool has_secrets = tls->snapshot.secret_count > 0;
    if (tls->peer_offered_secret && tls->secret == nullptr)
        return has_secrets ? "the peer has a different secret (secret_file)"
                           : "the peer uses secret_file, and we use certificates";
    if (!tls->snapshot.has_certificate && !SSL_is_server(tls->ssl) &&
        get_verify_result(tls) != X509_V_OK)
        return "the peer uses certificates, and we use secret_file";
    return nullptr;
}

/* For a failure that is unrelated to credentials. */
static const char *get_failure_message(unsigned long code)
{
    if (ERR_GET_REASON(code) == SSL_R_UNEXPECTED_EOF_WHILE_READING)
        return "the peer closed the connection; if it rejects our name, its log has the reason";
    if (ERR_GET_REASON(code) == SSL_R_TLSV1_ALERT_INTERNAL_ERROR)
        return "the peer is busy with other handshakes, or has had an internal error";
    const char *reason = ERR_reason_error_string(code);
    return reason != nullptr ? reason : "the connection ended";
}

static enum tls_status classify_failure(const struct tls *tls, int system_error, struct error *err)
{
    unsigned long code = ERR_peek_error();
    long verify_result = get_verify_result(tls);
    const char *cause = get_mismatch_message(tls);
    if (cause == nullptr)
        cause = get_alert_message(tls, ERR_GET_REASON(code));
    bool no_secret = SSL_is_server(tls->ssl) && !tls->snapshot.has_certificate &&
                     (ERR_GET_REASON(code) == SSL_R_NO_SUITABLE_SIGNATURE_ALGORITHM ||
                      ERR_GET_REASON(code) == SSL_R_NO_SHARED_CIPHER);
    if (cause == nullptr && no_secret)
        cause = "the peer offers no secret, and we use secret_file";

    if (cause != nullptr) {
        error_set(err, 0, "authentication failed: %s", cause);
    } else if (verify_result != X509_V_OK) {
        bool is_unknown_ca = verify_result == X509_V_ERR_UNABLE_TO_GET_ISSUER_CERT_LOCALLY ||
                             verify_result == X509_V_ERR_SELF_SIGNED_CERT_IN_CHAIN ||
                             verify_result == X509_V_ERR_DEPTH_ZERO_SELF_SIGNED_CERT;
        error_set(err, 0, "authentication failed: the peer's certificate is not trusted: %s%s",
                  is_unknown_ca ? "unknown CA: " : "",
                  X509_verify_cert_error_string(verify_result));
    } else {
        error_set(err, code == 0 ? system_error : 0, "TLS failed: %s", get_failure_message(code));
        return TLS_FAILED;
    }
    return TLS_DENIED;
}

static enum tls_status status_from_ssl_result(struct tls *tls, int result, struct error *err)
{
    int system_error = errno;
    switch (SSL_get_error(tls->ssl, result)) {
    case SSL_ERROR_NONE:
        return TLS_DONE;
    case SSL_ERROR_WANT_READ:
        return TLS_WANT_READ;
    case SSL_ERROR_WANT_WRITE:
        return TLS_WANT_WRITE;
    default: {
        enum tls_status status = classify_failure(tls, system_error, err);
        ERR_clear_error();
        return status;
    }
    }
}

enum tls_status tls_do_handshake(struct tls *tls, struct error *err)
{
    ERR_clear_error();
    return status_from_ssl_result(tls, SSL_do_handshake(tls->ssl), err);
}

enum tls_status tls_read(struct tls *tls, void *out, size_t len, size_t *transferred,
                         struct error *err)
{
    ERR_clear_error();
    return status_from_ssl_result(tls, SSL_read_ex(tls->ssl, out, len, transferred), err);
}

enum tls_status tls_write(struct tls *tls, const void *data, size_t len, size_t *transferred,
                          struct error *err)
{
    ERR_clear_error();
    return status_from_ssl_result(tls, SSL_write_ex(tls->ssl, data, len, transferred), err);
}

static bool record_certificate(const struct tls *tls, struct identity *identity,
                               struct auth_record *record)
{
    X509 *cert = SSL_get0_peer_certificate(tls->ssl);
    const STACK_OF(X509) *chain = SSL_get0_verified_chain(tls->ssl);
    if (!tls->snapshot.has_certificate || cert == nullptr || sk_X509_num(chain) < 1)
        return false;
    identity_from_certificate(cert, identity);
    record->local_certificate = tls->snapshot.certificate_digest;
    record->local_names = tls->snapshot.names_digest;
    record->peer_not_after = validity_from_chain(cert, chain).not_after;
    /* If the peer accepts a certificate that has expired by our clock, its decision applies. */
    record->local_not_after = time(nullptr) < tls->snapshot.validity.not_after
                                  ? tls->snapshot.validity.not_after
                                  : VALIDITY_NEVER;
    const X509 *anchor = sk_X509_value(chain, sk_X509_num(chain) - 1);
    return X509_digest(anchor, EVP_sha256(), record->authority.bytes, nullptr) == 1;
}

bool tls_get_result(struct tls *tls, struct identity *identity, struct auth_record *record,
                    struct exporter_secret *exporter_secret, struct error *err)
{
    static const char label[] = "EXPORTER-sidelane";
    *identity = (struct identity){""};
    *record = (struct auth_record){};
    bool is_psk = SSL_session_reused(tls->ssl);
    if (is_psk && tls->secret != nullptr)
        memcpy(record->secret_id, tls->secret->id, sizeof record->secret_id);
    else if (is_psk || !record_certificate(tls, identity, record))
        return error_set(err, 0,
                         "authentication failed: the peer presented no certificate or secret");
    if (SSL_export_keying_material(tls->ssl, exporter_secret->secret,
                                   sizeof exporter_secret->secret, label, strlen(label), nullptr, 0,
                                   0) != 1)
        return error_set(err, 0, "cannot derive keys from the TLS session");
    return true;
}

bool tls_has_received_bytes(const struct tls *tls)
{
    return BIO_number_read(SSL_get_rbio(tls->ssl)) > 0;
}

bool tls_peer_matches(const struct tls *tls, const char *patterns)
{
    X509 *cert = SSL_get0_peer_certificate(tls->ssl);
    return cert != nullptr ? identity_certificate_matches(cert, patterns)
                           : identity_allows_secret(patterns);
}
