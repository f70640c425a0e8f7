/* crypto/credentials.h: this proxy's shared secrets and certificate, and their reloading.
 * Thread-safe. */
#pragma once
#include "base/error.h"
#include "crypto/validity.h"

#include <string.h>

constexpr int AUTH_SECRET_ID_SIZE = 32;

struct sha256_digest {
    uint8_t bytes[32];
};

/* The credentials that a handshake used, so that credentials_evaluate_auth() can check them later
 * with no cryptography. Contains no secret. With a shared secret, only `secret_id` is set. */
struct auth_record {
    char secret_id[AUTH_SECRET_ID_SIZE];
    struct sha256_digest authority; /* the trust anchor in ca_file of the peer's chain */
    struct sha256_digest local_certificate, local_names;
    int64_t peer_not_after, local_not_after; /* as in struct validity */
};

static inline bool auth_record_uses_secret(const struct auth_record *record)
{
    return record->secret_id[0] != '\0';
}

static inline bool sha256_digest_equal(const struct sha256_digest *a, const struct sha256_digest *b)
{
    return memcmp(a, b, sizeof *a) == 0;
}

/* Paths, or nullptr. Set `secret_file`, or all three certificate files, or both. */
struct credentials_settings {
    const char *secret_file, *old_secret_file;
    const char *cert_file, *key_file, *ca_file;
};

struct credentials;

/* Copies the paths and loads the files. Returns nullptr on failure; `err` never contains a secret.
 */
struct credentials *credentials_new(const struct credentials_settings *settings, struct error *err);

/* Call after freeing every struct tls that uses `credentials`. Accepts nullptr. */
void credentials_free(struct credentials *credentials);

enum credentials_change {
    CREDENTIALS_UNCHANGED,
    CREDENTIALS_CHANGED,
    CREDENTIALS_DEFERRED, /* changed, except for a new certificate that is not valid now */
    CREDENTIALS_REJECTED
};

/* Rereads the files, and activates any changed content for later handshakes. Invalid files leave
 * the active credentials unchanged, and give CREDENTIALS_REJECTED once. A deferred certificate is
 * activated at its notBefore time. Logs a warning if the certificate has expired or soon will. One
 * thread at a time. */
enum credentials_change credentials_refresh(struct credentials *credentials, struct error *err);

/* Returns the validity of our certificate chain, or zeros if there is none. */
struct validity credentials_get_validity(struct credentials *credentials);

enum credentials_status {
    CREDENTIALS_VALID,
    CREDENTIALS_OUTDATED, /* our certificate has been replaced */
    CREDENTIALS_INVALID   /* the same handshake would fail now */
};

/* Checks `record` against the active credentials and the current time. Sets `reason` unless valid.
 */
enum credentials_status credentials_evaluate_auth(struct credentials *credentials,
                                                  const struct auth_record *record,
                                                  struct error *reason);

/* The declarations below are for tls.c. */

/* The TLS PSK identity and key, both derived from a shared secret. */
struct credentials_secret {
    char id[AUTH_SECRET_ID_SIZE];
    uint8_t key[32];
};

/* With this ALPN entry, an initiator that offers a secret indicates that it prefers certificates.
 */
constexpr uint8_t CREDENTIALS_CERTIFICATE_ALPN[] = "\x0dsidelane-x509";

/* Must be the application data of every SSL that is created from `context`. */
struct credentials_snapshot {
    struct ssl_ctx_st *context;
    struct credentials_secret secrets[2]; /* the current one first */
    size_t secret_count;
    bool has_certificate;                                  /* in `context`, along with the CAs */
    struct sha256_digest certificate_digest, names_digest; /* of our certificate */
    struct validity validity;
    bool peer_has_certificate; /* the ClientHello had CREDENTIALS_CERTIFICATE_ALPN */
};

/* Copies the active credentials to `out`. Release it with credentials_release_snapshot(). */
void credentials_acquire_snapshot(struct credentials *credentials,
                                  struct credentials_snapshot *out);
void credentials_release_snapshot(struct credentials_snapshot *snapshot);
