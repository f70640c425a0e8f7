#include "crypto/identity.h"

#include <openssl/x509v3.h>
#include <string.h>
#include <strings.h>

constexpr int NAMES_MAX = 64;
#define SPIFFE_SCHEME "spiffe:"

struct identity_token {
    const char *text;
    size_t len;
};

static bool parse_next_token(const char **remaining, struct identity_token *out)
{
    out->text = *remaining + strspn(*remaining, " ");
    out->len = strcspn(out->text, " ");
    *remaining = out->text + out->len;
    return out->len > 0;
}

static bool contains_char(struct identity_token token, char character)
{
    return memchr(token.text, character, token.len) != nullptr;
}

static bool has_prefix_ignoring_case(struct identity_token token, struct identity_token prefix)
{
    return token.len >= prefix.len && strncasecmp(token.text, prefix.text, prefix.len) == 0;
}

/* Matching. */

/* X509_check_host() needs a certificate, so this builds one that contains only `wildcard`. */
static bool wildcard_matches_host(struct identity_token wildcard, struct identity_token host)
{
    ASN1_IA5STRING text = {.type = V_ASN1_IA5STRING,
                           .length = (int)wildcard.len,
                           .data = (unsigned char *)wildcard.text};
    GENERAL_NAME name = {.type = GEN_DNS, .d.dNSName = &text};
    GENERAL_NAMES *names = sk_GENERAL_NAME_new_null();
    X509 *certificate = X509_new();
    int result = 0;
    if (names != nullptr && certificate != nullptr)
        result = sk_GENERAL_NAME_push(names, &name);
    if (result == 1)
        result = X509_add1_ext_i2d(certificate, NID_subject_alt_name, names, 0, X509V3_ADD_APPEND);
    if (result == 1)
        result = X509_check_host(certificate, host.text, host.len,
                                 X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS, nullptr);
    X509_free(certificate);
    sk_GENERAL_NAME_free(names);
    return result == 1;
}

static struct identity_token strip_trailing_dot(struct identity_token host)
{
    if (host.len > 1 && host.text[host.len - 1] == '.')
        host.len--;
    return host;
}

static bool dns_name_matches(struct identity_token name, struct identity_token host)
{
    name = strip_trailing_dot(name);
    host = strip_trailing_dot(host);
    if (name.text[0] != '*')
        return name.len == host.len && has_prefix_ignoring_case(name, host);

    /* OpenSSL would treat a host with a leading dot as matching all of its subdomains. */
    if (host.len < name.len || host.text[0] == '.')
        return false;
    struct identity_token domain = {name.text + 1, name.len - 1};
    struct identity_token suffix = {host.text + host.len - domain.len, domain.len};
    return has_prefix_ignoring_case(suffix, domain) && wildcard_matches_host(name, host);
}

static bool name_matches(struct identity_token name, struct identity_token pattern)
{
    bool prefix = pattern.text[pattern.len - 1] == '*';
    pattern.len -= prefix;
    if (!contains_char(name, ':')) {
        if (contains_char(pattern, ':'))
            return false;
        return prefix ? has_prefix_ignoring_case(name, pattern) : dns_name_matches(name, pattern);
    }
    /* `spiffe*` may match a URI, but a DNS pattern such as `db.prod.*` must not. */
    if (contains_char(pattern, '.') && !contains_char(pattern, ':'))
        return false;
    return (prefix ? name.len >= pattern.len : name.len == pattern.len) &&
           memcmp(name.text, pattern.text, pattern.len) == 0;
}

static bool name_matches_any(struct identity_token name, const char *patterns)
{
    for (struct identity_token pattern; parse_next_token(&patterns, &pattern);)
        if (!contains_char(pattern, ',') && name_matches(name, pattern))
            return true;
    return false;
}

static bool has_match_all_pattern(const char *patterns)
{
    for (struct identity_token pattern; parse_next_token(&patterns, &pattern);)
        if (pattern.len == 1 && pattern.text[0] == '*')
            return true;
    return false;
}

bool identity_matches(const char *names, const char *patterns)
{
    for (struct identity_token name; parse_next_token(&names, &name);)
        if (name_matches_any(name, patterns))
            return true;
    return has_match_all_pattern(patterns);
}

bool identity_allows_secret(const char *patterns)
{
    return strstr(patterns, IDENTITY_ANY_SECRET) != nullptr || has_match_all_pattern(patterns);
}

/* Reading a certificate. */

static struct identity_token token_from_asn1(const ASN1_STRING *text)
{
    return (struct identity_token){(const char *)ASN1_STRING_get0_data(text),
                                   (size_t)ASN1_STRING_length(text)};
}

/* A name that contains a space or NUL could be parsed as other names. */
static bool is_printable_token(struct identity_token name)
{
    for (size_t i = 0; i < name.len; i++)
        if ((uint8_t)name.text[i] <= ' ' || (uint8_t)name.text[i] > '~')
            return false;
    return name.len > 0;
}

/* A workload ID needs a path. Segments such as `..` would escape a prefix pattern. */
static bool is_workload_id(struct identity_token id)
{
    static const char prefix[] = SPIFFE_SCHEME "//";
    if (id.len < sizeof prefix || memcmp(id.text, prefix, sizeof prefix - 1) != 0)
        return false;
    if (contains_char(id, '?') || contains_char(id, '#') || contains_char(id, '%'))
        return false;
    size_t segment_count = 0;
    for (size_t from = sizeof prefix - 1, to = from; from <= id.len; from = ++to, segment_count++) {
        while (to < id.len && id.text[to] != '/')
            to++;
        bool empty_or_dots = to - from <= 2 && memcmp(id.text + from, "..", to - from) == 0;
        if (empty_or_dots)
            return false;
    }
    return segment_count > 1;
}

/* The X509-SVID rules for a leaf: exactly one URI, and no CA flag or signing key usage. */
static bool is_svid(X509 *certificate, const GENERAL_NAMES *names)
{
    size_t uri_count = 0;
    for (int i = 0; i < sk_GENERAL_NAME_num(names); i++)
        uri_count += sk_GENERAL_NAME_value(names, i)->type == GEN_URI;
    uint32_t flags = X509_get_extension_flags(certificate);
    uint32_t usage = (flags & EXFLAG_KUSAGE) != 0 ? X509_get_key_usage(certificate) : 0;
    return uri_count == 1 && (flags & EXFLAG_CA) == 0 &&
           (usage & (KU_KEY_CERT_SIGN | KU_CRL_SIGN)) == 0;
}

static bool is_valid_name(const GENERAL_NAME *general, bool svid)
{
    struct identity_token name = token_from_asn1(general->d.ia5);
    if (!is_printable_token(name) || contains_char(name, ':') != (general->type == GEN_URI))
        return false;
    if (has_prefix_ignoring_case(name,
                                 (struct identity_token){SPIFFE_SCHEME, strlen(SPIFFE_SCHEME)}))
        return svid && is_workload_id(name);
    return true;
}

/* Returns the valid DNS and URI names, or nullptr. The caller frees them. */
static GENERAL_NAMES *read_names(X509 *certificate, size_t *ignored_count)
{
    GENERAL_NAMES *names = X509_get_ext_d2i(certificate, NID_subject_alt_name, nullptr, nullptr);
    bool svid = is_svid(certificate, names);
    for (int i = sk_GENERAL_NAME_num(names) - 1; i >= 0; i--) {
        const GENERAL_NAME *name = sk_GENERAL_NAME_value(names, i);
        bool known_type = name->type == GEN_DNS || name->type == GEN_URI;
        if (known_type && is_valid_name(name, svid))
            continue;
        *ignored_count += known_type;
        GENERAL_NAME_free(sk_GENERAL_NAME_delete(names, i));
    }
    return names;
}

static int compare_names(const void *a, const void *b)
{
    return ASN1_STRING_cmp(*(const ASN1_STRING *const *)a, *(const ASN1_STRING *const *)b);
}

static bool append_name(struct identity *identity, struct identity_token name)
{
    size_t used = strlen(identity->names);
    if (used + 1 + name.len >= sizeof identity->names)
        return false;
    snprintf(identity->names + used, sizeof identity->names - used, "%s%.*s", used > 0 ? " " : "",
             (int)name.len, name.text);
    return true;
}

size_t identity_from_certificate(X509 *certificate, struct identity *out)
{
    size_t ignored_count = 0;
    GENERAL_NAMES *names = read_names(certificate, &ignored_count);
    size_t total = names != nullptr ? (size_t)sk_GENERAL_NAME_num(names) : 0;
    size_t count = min(total, NAMES_MAX);
    const ASN1_STRING *sorted[NAMES_MAX];
    for (size_t i = 0; i < count; i++)
        sorted[i] = sk_GENERAL_NAME_value(names, (int)i)->d.ia5;
    qsort(sorted, count, sizeof(const ASN1_STRING *), compare_names);

    size_t kept_count = 0;
    *out = (struct identity){""};
    for (size_t i = 0; i < count; i++)
        kept_count += append_name(out, token_from_asn1(sorted[i]));
    GENERAL_NAMES_free(names);
    return ignored_count + total - kept_count;
}

bool identity_certificate_matches(X509 *certificate, const char *patterns)
{
    size_t ignored_count = 0;
    GENERAL_NAMES *names = read_names(certificate, &ignored_count);
    bool found = has_match_all_pattern(patterns);
    for (int i = 0; i < sk_GENERAL_NAME_num(names) && !found; i++)
        found = name_matches_any(token_from_asn1(sk_GENERAL_NAME_value(names, i)->d.ia5), patterns);
    GENERAL_NAMES_free(names);
    return found;
}
