/* Generates test certificates. Their times are relative to time(), which the virtual clock sets. */
#pragma once
#include <openssl/x509.h>

/* Zeroed is empty. */
struct certificate {
    X509 *x509;
    EVP_PKEY *key;
};

struct certificate_params {
    const struct certificate *issuer; /* nullptr for a self-signed certificate */
    const char *names;                /* as in "DNS:a.test,URI:spiffe://b/c", or nullptr */
    const char *key_usage;            /* as in "keyCertSign", or nullptr */
    bool is_ca;
    long not_before_s, not_after_s; /* relative to now; 0 means -1 hour and +1 day */
};

struct certificate certificate_create(struct certificate_params params);
void certificate_free(struct certificate *certificate);

/* Writes the nullptr-terminated `list` to `path` as PEM. */
void certificate_write(const char *path, const struct certificate *const *list);
void certificate_write_key(const char *path, const struct certificate *certificate);
