#include "crypto/credentials.h"

#include "base/cleanup.h"
#include "base/file.h"
#include "base/log.h"
#include "crypto/identity.h"

#include <errno.h>
#include <openssl/err.h>
#include <openssl/hmac.h>
#include <openssl/ssl.h>
#include <pthread.h>
#include <string.h>
#include <time.h>

constexpr int SECRET_MIN_BYTES = 16;
constexpr size_t FILE_MAX_BYTES = MIB(1);
constexpr int EXPIRY_WARNING_MIN_INTERVAL_S = 60;

enum credentials_file {
    FILE_SECRET,
    FILE_OLD_SECRET,
    FILE_CERT,
    FILE_KEY,
    FILE_CA,
    FILE_COUNT
};

static const char *const file_option_names[FILE_COUNT] = {"secret_file", "old_secret_file",
                                                          "cert_file", "key_file", "ca_file"};

/* The parsed content of one set of files. */
struct loaded_credentials {
    struct credentials_snapshot snapshot;
    struct buffer authorities; /* a struct sha256_digest for each in ca_file */
};

struct credentials {
    char *paths[FILE_COUNT];
    uint8_t files_digest[SHA256_DIGEST_LENGTH]; /* of the last content read, valid or not */
    int64_t reload_at;                          /* the notBefore time of a deferred certificate */
    int64_t next_warning_at;                    /* for the expiry of our certificate */
    pthread_mutex_t lock;                       /* protects `active` */
    struct loaded_credentials active;
};

struct credentials_files {
    struct buffer contents[FILE_COUNT];
};

static bool set_file_error(const struct credentials *credentials, enum credentials_file file,
                           const char *problem, struct error *err)
{
    ERR_clear_error();
    return error_set(err, 0, "%s %s %s", file_option_names[file], credentials->paths[file],
                     problem);
}

static bool read_files(const struct credentials *credentials, struct credentials_files *files,
                       struct error *err)
{
    for (enum credentials_file file = 0; file < FILE_COUNT; file++) {
        const char *path = credentials->paths[file];
        if (path == nullptr || file_read(path, FILE_MAX_BYTES, &files->contents[file], err))
            continue;
        /* old_secret_file stays configured, but exists only during a rotation. */
        if (file == FILE_OLD_SECRET && err->code == ENOENT)
            continue;
        int code = err->code;
        error_set(err, 0, "%s: %s", file_option_names[file], err->text);
        err->code = code;
        return false;
    }
    return true;
}

static void wipe_files(struct credentials_files *files)
{
    for (enum credentials_file file = 0; file < FILE_COUNT; file++) {
        if (files->contents[file].data != nullptr)
            explicit_bzero(files->contents[file].data, files->contents[file].len);
        buffer_free(&files->contents[file]);
    }
}

/* Includes `readable`, to distinguish an unreadable old_secret_file from a missing one. */
static void digest_files(const struct credentials_files *files, bool readable, uint8_t *out)
{
    uint8_t digests[FILE_COUNT + 1][SHA256_DIGEST_LENGTH] = {[FILE_COUNT] = {readable}};
    for (enum credentials_file file = 0; file < FILE_COUNT; file++)
        SHA256(files->contents[file].data, files->contents[file].len, digests[file]);
    SHA256(&digests[0][0], sizeof digests, out);
}

static bool derive_key(const uint8_t *secret, size_t len, const char *label, uint8_t *out)
{
    return HMAC(EVP_sha256(), secret, (int)len, (const uint8_t *)label, strlen(label), out,
                nullptr);
}

static bool add_secret(const struct credentials *credentials, const struct credentials_files *files,
                       enum credentials_file file, struct credentials_snapshot *snapshot,
                       struct error *err)
{
    const uint8_t *text = files->contents[file].data;
    size_t len = files->contents[file].len;
    while (len > 0 && (text[len - 1] == '\n' || text[len - 1] == '\r'))
        len--;
    if (len == 0 && file == FILE_OLD_SECRET)
        return true;
    if (len < SECRET_MIN_BYTES) {
        set_file_error(credentials, file, "is too short", err);
        error_add_hint(err, "a secret needs at least %d bytes: openssl rand -hex 32",
                       SECRET_MIN_BYTES);
        return false;
    }

    struct credentials_secret *secret = &snapshot->secrets[snapshot->secret_count++];
    uint8_t id[SHA256_DIGEST_LENGTH];
    if (!derive_key(text, len, "sidelane id", id) ||
        !derive_key(text, len, "sidelane psk", secret->key))
        return set_file_error(credentials, file, "cannot be hashed", err);
    snprintf(secret->id, sizeof secret->id, "sidelane-%02x%02x%02x%02x%02x%02x%02x%02x", id[0],
             id[1], id[2], id[3], id[4], id[5], id[6], id[7]);
    return true;
}

static BIO *open_file_bio(const struct credentials_files *files, enum credentials_file file)
{
    return BIO_new_mem_buf(files->contents[file].data, (int)files->contents[file].len);
}

/* With no callback, OpenSSL would prompt for a passphrase on the terminal. */
static int reject_passphrase_prompt(char *, int, int, void *)
{
    return -1;
}

static bool add_authority(struct loaded_credentials *loaded, X509 *cert)
{
    struct sha256_digest digest;
    if (X509_digest(cert, EVP_sha256(), digest.bytes, nullptr) != 1)
        return false;
    buffer_append(&loaded->authorities, &digest, sizeof digest);
    if (loaded->authorities.failed)
        return false;
    return X509_STORE_add_cert(SSL_CTX_get_cert_store(loaded->snapshot.context), cert) == 1;
}

static bool add_certificates(const struct credentials *credentials,
                             const struct credentials_files *files, enum credentials_file file,
                             struct loaded_credentials *loaded, struct error *err)
{
    BIO *pem = open_file_bio(files, file);
    size_t count = 0;
    bool ok = pem != nullptr;
    for (X509 *cert; ok && (cert = PEM_read_bio_X509(pem, nullptr, reject_passphrase_prompt,
                                                     nullptr)) != nullptr;) {
        if (file == FILE_CA)
            ok = add_authority(loaded, cert);
        else if (count == 0)
            ok = SSL_CTX_use_certificate(loaded->snapshot.context, cert) == 1;
        else
            ok = SSL_CTX_add1_chain_cert(loaded->snapshot.context, cert) == 1;
        X509_free(cert);
        count++;
    }
    BIO_free(pem);
    ERR_clear_error();
    if (!ok || count == 0)
        return set_file_error(credentials, file, "contains no usable PEM certificate", err);
    return true;
}

static bool add_key(const struct credentials *credentials, const struct credentials_files *files,
                    SSL_CTX *context, struct error *err)
{
    BIO *pem = open_file_bio(files, FILE_KEY);
    EVP_PKEY *key = pem != nullptr
                        ? PEM_read_bio_PrivateKey(pem, nullptr, reject_passphrase_prompt, nullptr)
                        : nullptr;
    BIO_free(pem);
    if (key == nullptr)
        return set_file_error(credentials, FILE_KEY, "contains no unencrypted PEM private key",
                              err);
    int used = SSL_CTX_use_PrivateKey(context, key);
    EVP_PKEY_free(key);
    if (used != 1 || SSL_CTX_check_private_key(context) != 1)
        return set_file_error(credentials, FILE_KEY,
                              "does not belong to the certificate in cert_file", err);
    return true;
}

static bool fill_certificate_info(const struct credentials *credentials,
                                  struct credentials_snapshot *snapshot, struct error *err)
{
    X509 *cert = SSL_CTX_get0_certificate(snapshot->context);
    struct identity identity;
    size_t ignored = identity_from_certificate(cert, &identity);
    if (ignored > 0)
        log_warning("cert_file %s has %zu names that are malformed, exceed the limit, or violate "
                    "the X509-SVID rules; its identity is '%s'",
                    credentials->paths[FILE_CERT], ignored, identity.names);
    SHA256((const uint8_t *)identity.names, strlen(identity.names), snapshot->names_digest.bytes);
    snapshot->has_certificate = true;
    snapshot->validity = validity_from_ssl_context(snapshot->context);
    if (X509_digest(cert, EVP_sha256(), snapshot->certificate_digest.bytes, nullptr) != 1)
        return set_file_error(credentials, FILE_CERT, "cannot be hashed", err);
    return true;
}

/* Not in tls.c, since OpenSSL sets this callback only on an SSL_CTX. */
static int on_client_hello(SSL *ssl, int *, void *)
{
    const uint8_t *list = nullptr;
    size_t len = 0;
    if (SSL_client_hello_get0_ext(ssl, TLSEXT_TYPE_application_layer_protocol_negotiation, &list,
                                  &len) != 1)
        return SSL_CLIENT_HELLO_SUCCESS;
    struct credentials_snapshot *snapshot = SSL_get_app_data(ssl);
    snapshot->peer_has_certificate = memmem(list, len, CREDENTIALS_CERTIFICATE_ALPN,
                                            sizeof CREDENTIALS_CERTIFICATE_ALPN - 1) != nullptr;
    return SSL_CLIENT_HELLO_SUCCESS;
}

static bool create_ssl_context(struct loaded_credentials *loaded, struct error *err)
{
    SSL_CTX *context = loaded->snapshot.context = SSL_CTX_new(TLS_method());
    /* One cipher suite only, since a pre-shared key is bound to its hash algorithm. */
    if (context == nullptr || !SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) ||
        !SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") ||
        !SSL_CTX_set_num_tickets(context, 0))
        return error_set(err, 0, "OpenSSL cannot set up TLS 1.3");
    SSL_CTX_set_client_hello_cb(context, on_client_hello, nullptr);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
    /* Every certificate in ca_file is a trust anchor, even if it is not self-signed. */
    X509_VERIFY_PARAM_set_flags(SSL_CTX_get0_param(context), X509_V_FLAG_PARTIAL_CHAIN);
    return true;
}

static void loaded_credentials_deinit(struct loaded_credentials *loaded)
{
    credentials_release_snapshot(&loaded->snapshot);
    buffer_free(&loaded->authorities);
}

/* Copies the certificate and key from `active`, for when the new certificate is not valid now. */
static bool reuse_certificate(const struct credentials *credentials, SSL_CTX *active,
                              SSL_CTX *context, struct error *err)
{
    STACK_OF(X509) *chain = nullptr;
    SSL_CTX_get0_chain_certs(active, &chain);
    return SSL_CTX_use_cert_and_key(context, SSL_CTX_get0_certificate(active),
                                    SSL_CTX_get0_privatekey(active), chain, 1) == 1 ||
           set_file_error(credentials, FILE_CERT,
                          "is not valid now, and the active certificate cannot be reused", err);
}

/* With `active` set, loads all but the certificate: its deferral must not delay a revocation. */
static bool load_credentials(const struct credentials *credentials,
                             const struct credentials_files *files, SSL_CTX *active,
                             struct loaded_credentials *out, struct error *err)
{
    if (!create_ssl_context(out, err))
        return false;
    if (credentials->paths[FILE_SECRET] != nullptr &&
        !(add_secret(credentials, files, FILE_SECRET, &out->snapshot, err) &&
          add_secret(credentials, files, FILE_OLD_SECRET, &out->snapshot, err)))
        return false;
    if (credentials->paths[FILE_CERT] == nullptr)
        return true;
    SSL_CTX *context = out->snapshot.context;
    return (active != nullptr || add_certificates(credentials, files, FILE_CERT, out, err)) &&
           add_certificates(credentials, files, FILE_CA, out, err) &&
           (active != nullptr ? reuse_certificate(credentials, active, context, err)
                              : add_key(credentials, files, context, err)) &&
           fill_certificate_info(credentials, &out->snapshot, err);
}

static void format_validity_error(const struct credentials *credentials,
                                  const struct validity *validity, int64_t now, struct error *err)
{
    bool is_not_yet_valid = now < validity->not_before;
    error_set(
        err, 0, "cert_file %s or its chain %s %s", credentials->paths[FILE_CERT],
        is_not_yet_valid ? "is not valid before" : "has expired at",
        validity_format_time(is_not_yet_valid ? validity->not_before : validity->not_after).text);
}

static enum credentials_change load_changed_files(struct credentials *credentials,
                                                  const struct credentials_files *files,
                                                  int64_t now, struct loaded_credentials *next,
                                                  struct error *err)
{
    if (!load_credentials(credentials, files, nullptr, next, err))
        return CREDENTIALS_REJECTED;
    struct validity validity = next->snapshot.validity;
    if (validity_includes(&validity, now) ||
        !validity_includes(&credentials->active.snapshot.validity, now))
        return CREDENTIALS_CHANGED;

    loaded_credentials_deinit(next);
    if (now < validity.not_before)
        credentials->reload_at = validity.not_before;
    if (!load_credentials(credentials, files, credentials->active.snapshot.context, next, err))
        return CREDENTIALS_REJECTED;
    format_validity_error(credentials, &validity, now, err);
    return CREDENTIALS_DEFERRED;
}

/* Swaps `next` with the active credentials. */
static void activate_credentials(struct credentials *credentials, struct loaded_credentials *next,
                                 int64_t now)
{
    const struct validity *validity = &next->snapshot.validity;
    if (credentials->paths[FILE_CERT] != nullptr)
        credentials->next_warning_at = validity_includes(validity, now) ? validity->renew_by : now;
    LOCK_GUARD(&credentials->lock);
    struct loaded_credentials previous = credentials->active;
    credentials->active = *next;
    *next = previous;
    explicit_bzero(&previous, sizeof previous);
}

/* Repeats each time the remaining lifetime has halved, and once more at expiry. */
static void log_expiry_warning(struct credentials *credentials, int64_t now)
{
    const struct validity *validity = &credentials->active.snapshot.validity;
    if (!validity_includes(validity, now)) {
        struct error problem;
        format_validity_error(credentials, validity, now, &problem);
        log_warning("%s, and peers will refuse it", problem.text);
        credentials->next_warning_at =
            now < validity->not_before ? validity->renew_by : VALIDITY_NEVER;
        return;
    }
    int64_t half_remaining_s = (validity->not_after - now) / 2;
    log_warning("cert_file %s or its chain expires at %s; renew it", credentials->paths[FILE_CERT],
                validity_format_time(validity->not_after).text);
    credentials->next_warning_at = half_remaining_s >= EXPIRY_WARNING_MIN_INTERVAL_S
                                       ? now + half_remaining_s
                                       : validity->not_after;
}

enum credentials_change credentials_refresh(struct credentials *credentials, struct error *err)
{
    struct credentials_files files = {};
    struct loaded_credentials next = {};
    uint8_t digest[SHA256_DIGEST_LENGTH];
    int64_t now = time(nullptr);
    bool readable = read_files(credentials, &files, err);
    digest_files(&files, readable, digest);

    enum credentials_change change = CREDENTIALS_UNCHANGED;
    if (memcmp(digest, credentials->files_digest, sizeof digest) != 0 ||
        now >= credentials->reload_at) {
        memcpy(credentials->files_digest, digest, sizeof digest);
        credentials->reload_at = VALIDITY_NEVER;
        change = readable ? load_changed_files(credentials, &files, now, &next, err)
                          : CREDENTIALS_REJECTED;
    }
    if (change == CREDENTIALS_CHANGED || change == CREDENTIALS_DEFERRED)
        activate_credentials(credentials, &next, now);
    if (now >= credentials->next_warning_at)
        log_expiry_warning(credentials, now);
    loaded_credentials_deinit(&next);
    wipe_files(&files);
    return change;
}

struct credentials *credentials_new(const struct credentials_settings *settings, struct error *err)
{
    const char *const paths[FILE_COUNT] = {settings->secret_file, settings->old_secret_file,
                                           settings->cert_file, settings->key_file,
                                           settings->ca_file};
    error_set(err, ENOMEM, "cannot load the credentials");
    struct credentials *credentials = calloc(1, sizeof *credentials);
    if (credentials == nullptr)
        return nullptr;
    pthread_mutex_init(&credentials->lock, nullptr);
    credentials->reload_at = credentials->next_warning_at = VALIDITY_NEVER;

    bool copied = true;
    for (enum credentials_file file = 0; file < FILE_COUNT; file++) {
        if (paths[file] == nullptr)
            continue;
        credentials->paths[file] = strdup(paths[file]);
        copied &= credentials->paths[file] != nullptr;
    }
    if (copied && credentials_refresh(credentials, err) == CREDENTIALS_CHANGED)
        return credentials;
    credentials_free(credentials);
    return nullptr;
}

void credentials_free(struct credentials *credentials)
{
    if (credentials == nullptr)
        return;
    loaded_credentials_deinit(&credentials->active);
    for (enum credentials_file file = 0; file < FILE_COUNT; file++)
        free(credentials->paths[file]);
    pthread_mutex_destroy(&credentials->lock);
    free(credentials);
}

struct validity credentials_get_validity(struct credentials *credentials)
{
    LOCK_GUARD(&credentials->lock);
    return credentials->active.snapshot.validity;
}

static enum credentials_status set_status_reason(enum credentials_status status, const char *cause,
                                                 struct error *reason)
{
    error_set(reason, 0, "%s", cause);
    return status;
}

static enum credentials_status evaluate_secret(const struct credentials_snapshot *snapshot,
                                               const struct auth_record *record,
                                               struct error *reason)
{
    for (size_t i = 0; i < snapshot->secret_count; i++)
        if (strcmp(snapshot->secrets[i].id, record->secret_id) == 0)
            return CREDENTIALS_VALID;
    return set_status_reason(CREDENTIALS_INVALID,
                             "the peer's secret is no longer in secret_file or old_secret_file",
                             reason);
}

static bool has_authority(const struct loaded_credentials *loaded,
                          const struct sha256_digest *authority)
{
    const struct sha256_digest *authorities = (const void *)loaded->authorities.data;
    for (size_t i = 0; i < loaded->authorities.len / sizeof *authorities; i++)
        if (sha256_digest_equal(&authorities[i], authority))
            return true;
    return false;
}

static enum credentials_status evaluate_certificates(const struct loaded_credentials *loaded,
                                                     const struct auth_record *record,
                                                     struct error *reason)
{
    int64_t now = time(nullptr);
    if (!has_authority(loaded, &record->authority))
        return set_status_reason(CREDENTIALS_INVALID,
                                 "the peer's authority is no longer in ca_file", reason);
    if (now >= record->peer_not_after)
        return set_status_reason(CREDENTIALS_INVALID, "the peer's certificate has expired", reason);
    if (now >= record->local_not_after)
        return set_status_reason(CREDENTIALS_INVALID,
                                 "the certificate that we presented has expired", reason);
    if (!sha256_digest_equal(&record->local_certificate, &loaded->snapshot.certificate_digest))
        return set_status_reason(CREDENTIALS_OUTDATED, "our certificate has changed", reason);
    return CREDENTIALS_VALID;
}

enum credentials_status credentials_evaluate_auth(struct credentials *credentials,
                                                  const struct auth_record *record,
                                                  struct error *reason)
{
    const struct loaded_credentials *loaded = &credentials->active;
    LOCK_GUARD(&credentials->lock);
    return auth_record_uses_secret(record) ? evaluate_secret(&loaded->snapshot, record, reason)
                                           : evaluate_certificates(loaded, record, reason);
}

void credentials_acquire_snapshot(struct credentials *credentials, struct credentials_snapshot *out)
{
    LOCK_GUARD(&credentials->lock);
    *out = credentials->active.snapshot;
    SSL_CTX_up_ref(out->context);
}

void credentials_release_snapshot(struct credentials_snapshot *snapshot)
{
    SSL_CTX_free(snapshot->context);
    explicit_bzero(snapshot, sizeof *snapshot);
}
