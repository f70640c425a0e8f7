#include "support/certificates.h"

#include "support/check.h"

#include <openssl/pem.h>
#include <openssl/x509v3.h>

static void add_extension(X509 *x509, int nid, const char *value)
{
    if (value == nullptr)
        return;
    X509_EXTENSION *extension = X509V3_EXT_conf_nid(nullptr, nullptr, nid, value);
    assert_non_null(extension);
    assert_int_equal(X509_add_ext(x509, extension, -1), 1);
    X509_EXTENSION_free(extension);
}

struct certificate certificate_create(struct certificate_params params)
{
    static long serial;
    struct certificate created = {.x509 = X509_new(), .key = EVP_EC_gen("P-256")};
    const struct certificate *issuer = params.issuer != nullptr ? params.issuer : &created;
    char subject[40];
    serial++;
    snprintf(subject, sizeof subject, "subject%ld.test", serial);

    X509_set_version(created.x509, X509_VERSION_3);
    ASN1_INTEGER_set(X509_get_serialNumber(created.x509), serial);
    X509_NAME_add_entry_by_txt(X509_get_subject_name(created.x509), "CN", MBSTRING_ASC,
                               (const uint8_t *)subject, -1, -1, 0);
    X509_set_issuer_name(created.x509, X509_get_subject_name(issuer->x509));
    X509_gmtime_adj(X509_getm_notBefore(created.x509),
                    params.not_before_s != 0 ? params.not_before_s : -3600);
    X509_gmtime_adj(X509_getm_notAfter(created.x509),
                    params.not_after_s != 0 ? params.not_after_s : 86400);
    X509_set_pubkey(created.x509, created.key);
    add_extension(created.x509, NID_basic_constraints, params.is_ca ? "CA:TRUE" : "CA:FALSE");
    add_extension(created.x509, NID_subject_alt_name, params.names);
    add_extension(created.x509, NID_key_usage, params.key_usage);
    assert_true(X509_sign(created.x509, issuer->key, EVP_sha256()) > 0);
    return created;
}

void certificate_free(struct certificate *certificate)
{
    X509_free(certificate->x509);
    EVP_PKEY_free(certificate->key);
    *certificate = (struct certificate){};
}

void certificate_write(const char *path, const struct certificate *const *list)
{
    BIO *file = BIO_new_file(path, "w");
    for (; *list != nullptr; list++)
        assert_int_equal(PEM_write_bio_X509(file, (*list)->x509), 1);
    BIO_free(file);
}

void certificate_write_key(const char *path, const struct certificate *certificate)
{
    BIO *file = BIO_new_file(path, "w");
    assert_int_equal(
        PEM_write_bio_PrivateKey(file, certificate->key, nullptr, nullptr, 0, nullptr, nullptr), 1);
    BIO_free(file);
}
