/* crypto/validity.h: the validity period of a certificate chain. */
#pragma once
#include "base/util.h"

constexpr int64_t VALIDITY_NEVER = INT64_MAX;

struct ssl_ctx_st;
struct stack_st_X509;
struct x509_st;

/* In Unix time. */
struct validity {
    int64_t not_before, not_after;
    int64_t renew_by; /* from this time on, the proxy warns of the expiry */
};

struct validity_text {
    char text[32];
};

/* Returns the period in which `leaf` and all of `chain`, which may be nullptr, are valid. */
struct validity validity_from_chain(const struct x509_st *leaf, const struct stack_st_X509 *chain);

/* Returns the validity of the certificate in `context`, as a peer with the same CAs computes it. */
struct validity validity_from_ssl_context(struct ssl_ctx_st *context);

bool validity_includes(const struct validity *validity, int64_t now);

/* Formats `time` as in RFC 3339. */
struct validity_text validity_format_time(int64_t time);
