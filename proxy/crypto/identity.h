/* crypto/identity.h: the authenticated names of a peer, and matching them against patterns. */
#pragma once
#include "base/util.h"

constexpr int IDENTITY_SIZE = 1024;

/* An internal pattern that matches no name, but allows a peer with a shared secret. No configured
 * pattern can equal it, since a comma separates those. */
#define IDENTITY_ANY_SECRET "secret,"

struct x509_st;

/* The DNS and URI names of a certificate, sorted and separated by single spaces. Exactly the URIs
 * contain a colon. Empty for a peer with a shared secret or with no credentials. */
struct identity {
    char names[IDENTITY_SIZE];
};

/* Returns the number of names omitted from `out`: those that are malformed or do not fit, and
 * SPIFFE IDs in a certificate that is not an X509-SVID. */
size_t identity_from_certificate(struct x509_st *certificate, struct identity *out);

/* True if any of `names` matches any of the space-separated `patterns`. A pattern that ends in `*`
 * matches by prefix, so `*` alone matches every peer. Otherwise DNS names match as in HTTPS, and
 * URIs match exactly. */
bool identity_matches(const char *names, const char *patterns);

/* True if `patterns` accepts a peer that authenticated with a shared secret. */
bool identity_allows_secret(const char *patterns);

/* As identity_matches(), but includes the names that do not fit in a struct identity. */
bool identity_certificate_matches(struct x509_st *certificate, const char *patterns);
