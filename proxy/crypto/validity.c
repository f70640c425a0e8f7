#include "crypto/validity.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <time.h>

/* SPIRE renews with half of the lifetime left, and cert-manager with a third. */
constexpr int RENEWAL_MARGIN_DIVISOR = 6;
constexpr int64_t RENEWAL_MARGIN_MAX_S = INT64_C(30) * 24 * 3600;

/* Returns 0 if `time` is malformed. */
static int64_t seconds_from_asn1_time(const ASN1_TIME *time)
{
    struct tm fields;
    return ASN1_TIME_to_tm(time, &fields) == 1 ? timegm(&fields) : 0;
}

static void intersect_validity(struct validity *validity, const X509 *certificate)
{
    int64_t not_before = seconds_from_asn1_time(X509_get0_notBefore(certificate));
    int64_t not_after = seconds_from_asn1_time(X509_get0_notAfter(certificate));
    int64_t margin_s = min((not_after - not_before) / RENEWAL_MARGIN_DIVISOR, RENEWAL_MARGIN_MAX_S);
    validity->not_before = max(validity->not_before, not_before);
    validity->not_after = min(validity->not_after, not_after);
    validity->renew_by = min(validity->renew_by, not_after - margin_s);
}

struct validity validity_from_chain(const X509 *leaf, const STACK_OF(X509) * chain)
{
    struct validity validity = {.not_after = VALIDITY_NEVER, .renew_by = VALIDITY_NEVER};
    intersect_validity(&validity, leaf);
    for (int i = 0; i < sk_X509_num(chain); i++)
        intersect_validity(&validity, sk_X509_value(chain, i));
    return validity;
}

/* Unlike X509_V_FLAG_NO_CHECK_TIME, this still prefers an issuer that is valid now. */
static int ignore_time_errors(int ok, X509_STORE_CTX *verify_context)
{
    int error = X509_STORE_CTX_get_error(verify_context);
    return ok || error == X509_V_ERR_CERT_NOT_YET_VALID || error == X509_V_ERR_CERT_HAS_EXPIRED;
}

struct validity validity_from_ssl_context(SSL_CTX *context)
{
    X509 *leaf = SSL_CTX_get0_certificate(context);
    STACK_OF(X509) *chain = nullptr;
    SSL_CTX_get0_chain_certs(context, &chain);

    X509_STORE_CTX *verify_context = X509_STORE_CTX_new();
    X509_STORE *authorities = SSL_CTX_get_cert_store(context);
    int ready = verify_context != nullptr
                    ? X509_STORE_CTX_init(verify_context, authorities, leaf, chain)
                    : 0;
    if (ready == 1) {
        X509_STORE_CTX_set_flags(verify_context, X509_V_FLAG_PARTIAL_CHAIN);
        X509_STORE_CTX_set_verify_cb(verify_context, ignore_time_errors);
        /* Verification may fail, since ca_file need not contain our own CA. */
        if (X509_verify_cert(verify_context) == 1)
            chain = X509_STORE_CTX_get0_chain(verify_context);
    }
    struct validity validity = validity_from_chain(leaf, chain);
    X509_STORE_CTX_free(verify_context);
    ERR_clear_error();
    return validity;
}

bool validity_includes(const struct validity *validity, int64_t now)
{
    return validity->not_before <= now && now < validity->not_after;
}

struct validity_text validity_format_time(int64_t time)
{
    struct validity_text out = {""};
    struct tm fields;
    if (gmtime_r(&(time_t){time}, &fields) != nullptr)
        strftime(out.text, sizeof out.text, "%Y-%m-%dT%H:%M:%SZ", &fields);
    return out;
}
