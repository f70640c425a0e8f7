#include "crypto/aead.h"

#include "base/cursor.h"

#include <errno.h>
#include <limits.h>
#include <openssl/core_names.h>
#include <openssl/evp.h>
#include <openssl/kdf.h>
#include <stdlib.h>

constexpr int KEY_SIZE = 32;
constexpr int NONCE_SIZE = 12;

/* Below the limit of 2^38.5 bytes for one AES-GCM key in RFC 8446, section 5.5. */
constexpr uint64_t KEY_MAX_BYTES = UINT64_C(1) << 38;

/* One step of the one-way key chain: it does not reveal the previous step. */
struct aead_key_material {
    struct exporter_secret next_secret;
    uint8_t key[KEY_SIZE];
    uint8_t iv[NONCE_SIZE];
};

struct aead {
    EVP_CIPHER_CTX *cipher;
    struct exporter_secret next_secret;
    uint8_t iv[NONCE_SIZE];
    uint64_t sequence_number, encrypted_bytes; /* under the current key */
    uint64_t rekey_bytes;
    uint64_t *rekey_count;
    bool key_phase, has_failed;
};

static bool hkdf_expand(struct exporter_secret *secret, void *label, size_t label_len, void *out,
                        size_t len)
{
    int mode = EVP_KDF_HKDF_MODE_EXPAND_ONLY;
    char digest[] = "SHA256";
    OSSL_PARAM params[] = {
        OSSL_PARAM_construct_int(OSSL_KDF_PARAM_MODE, &mode),
        OSSL_PARAM_construct_utf8_string(OSSL_KDF_PARAM_DIGEST, digest, 0),
        OSSL_PARAM_construct_octet_string(OSSL_KDF_PARAM_KEY, secret, sizeof *secret),
        OSSL_PARAM_construct_octet_string(OSSL_KDF_PARAM_INFO, label, label_len),
        OSSL_PARAM_construct_end(),
    };
    EVP_KDF *kdf = EVP_KDF_fetch(nullptr, "HKDF", nullptr);
    EVP_KDF_CTX *context = kdf != nullptr ? EVP_KDF_CTX_new(kdf) : nullptr;
    bool ok = context != nullptr && EVP_KDF_derive(context, out, len, params) == 1;
    EVP_KDF_CTX_free(context);
    EVP_KDF_free(kdf);
    return ok;
}

static bool derive_next_key(struct aead *aead)
{
    char label[] = "sidelane key";
    struct aead_key_material material = {};
    bool ok =
        hkdf_expand(&aead->next_secret, label, strlen(label), &material, sizeof material) &&
        EVP_CipherInit_ex(aead->cipher, EVP_aes_256_gcm(), nullptr, material.key, nullptr, 1) == 1;
    aead->next_secret = material.next_secret;
    memcpy(aead->iv, material.iv, sizeof aead->iv);
    aead->sequence_number = 0;
    aead->encrypted_bytes = 0;
    explicit_bzero(&material, sizeof material);
    return ok;
}

static bool rotate_key(struct aead *aead)
{
    aead->key_phase = !aead->key_phase;
    ++*aead->rekey_count;
    return derive_next_key(aead);
}

static bool init_key_chain(struct aead *aead, struct exporter_secret exporter_secret,
                           uint32_t attempt, bool from_initiator)
{
    static const char prefix[] = "sidelane chain";
    uint8_t label_buffer[sizeof prefix + 4];
    struct writer label = writer_from_buffer(label_buffer, sizeof label_buffer);
    writer_put_bytes(&label, prefix, strlen(prefix));
    writer_put_u32(&label, attempt);
    writer_put_u8(&label, from_initiator);

    bool ok = hkdf_expand(&exporter_secret, label_buffer, label.len, &aead->next_secret,
                          sizeof aead->next_secret);
    explicit_bzero(&exporter_secret, sizeof exporter_secret);
    return ok && derive_next_key(aead);
}

struct aead *aead_new(const struct exporter_secret *exporter_secret, uint32_t attempt,
                      bool from_initiator, uint64_t rekey_bytes, uint64_t *rekey_count,
                      struct error *err)
{
    struct aead *aead = calloc(1, sizeof *aead);
    if (aead != nullptr) {
        aead->rekey_bytes = min(rekey_bytes, KEY_MAX_BYTES);
        aead->rekey_count = rekey_count;
        aead->cipher = EVP_CIPHER_CTX_new();
        if (aead->cipher != nullptr &&
            init_key_chain(aead, *exporter_secret, attempt, from_initiator))
            return aead;
    }
    aead_free(aead);
    error_set(err, ENOMEM, "cannot set up AES-256-GCM");
    return nullptr;
}

void aead_free(struct aead *aead)
{
    if (aead == nullptr)
        return;
    EVP_CIPHER_CTX_free(aead->cipher);
    explicit_bzero(aead, sizeof *aead);
    free(aead);
}

bool aead_get_key_phase(const struct aead *aead)
{
    return aead->key_phase;
}

/* Consumes one nonce, even on failure. */
static bool run_cipher(struct aead *aead, bool encrypt, struct iovec header, const uint8_t *in,
                       size_t len, uint8_t *out)
{
    uint8_t nonce[NONCE_SIZE];
    uint64_t sequence_number = aead->sequence_number++;
    memcpy(nonce, aead->iv, sizeof nonce);
    for (size_t i = 0; i < sizeof sequence_number; i++)
        nonce[NONCE_SIZE - 1 - i] ^= (uint8_t)(sequence_number >> (8 * i));

    int out_len = 0;
    EVP_CIPHER_CTX *cipher = aead->cipher;
    return len <= INT_MAX &&
           EVP_CipherInit_ex(cipher, nullptr, nullptr, nullptr, nonce, encrypt) == 1 &&
           EVP_CipherUpdate(cipher, nullptr, &out_len, header.iov_base, (int)header.iov_len) == 1 &&
           (len == 0 || EVP_CipherUpdate(cipher, out, &out_len, in, (int)len) == 1);
}

static bool finalize_cipher(struct aead *aead)
{
    uint8_t unused_output[EVP_MAX_BLOCK_LENGTH]; /* GCM buffers no output */
    int len = 0;
    return EVP_CipherFinal_ex(aead->cipher, unused_output, &len) == 1;
}

bool aead_encrypt(struct aead *aead, struct iovec header, const uint8_t *plaintext, size_t len,
                  uint8_t *out)
{
    bool ok =
        !aead->has_failed && run_cipher(aead, true, header, plaintext, len, out) &&
        finalize_cipher(aead) &&
        EVP_CIPHER_CTX_ctrl(aead->cipher, EVP_CTRL_AEAD_GET_TAG, AEAD_TAG_SIZE, out + len) == 1;
    aead->encrypted_bytes += header.iov_len + len + AEAD_TAG_SIZE;
    if (ok && aead->encrypted_bytes >= aead->rekey_bytes)
        ok = rotate_key(aead);
    aead->has_failed = !ok;
    return ok;
}

static bool decrypt_and_verify(struct aead *aead, struct iovec header, const uint8_t *ciphertext,
                               size_t len, uint8_t *out)
{
    uint8_t tag[AEAD_TAG_SIZE];
    memcpy(tag, ciphertext + len, sizeof tag);
    return run_cipher(aead, false, header, ciphertext, len, out) &&
           EVP_CIPHER_CTX_ctrl(aead->cipher, EVP_CTRL_AEAD_SET_TAG, sizeof tag, tag) == 1 &&
           finalize_cipher(aead);
}

bool aead_decrypt(struct aead *aead, bool key_phase, struct iovec header, const uint8_t *ciphertext,
                  size_t len, uint8_t *out)
{
    if (!aead->has_failed && key_phase != aead->key_phase)
        aead->has_failed = !rotate_key(aead);
    if (!aead->has_failed)
        aead->has_failed = !decrypt_and_verify(aead, header, ciphertext, len, out);
    return !aead->has_failed;
}

/* Datagrams */

void packet_aead_init(struct packet_aead *aead, struct aead *first)
{
    *aead = (struct packet_aead){.current = first};
}

void packet_aead_deinit(struct packet_aead *aead)
{
    aead_free(aead->current);
    aead_free(aead->previous);
    *aead = (struct packet_aead){};
}

bool packet_aead_encrypt(struct packet_aead *aead, uint64_t packet_number, struct iovec header,
                         const uint8_t *plaintext, size_t len, uint8_t *out)
{
    bool key_phase = aead->current->key_phase;
    aead->current->sequence_number = packet_number;
    bool ok = aead_encrypt(aead->current, header, plaintext, len, out);
    if (aead->current->key_phase != key_phase)
        aead->generation++;
    return ok;
}

static bool decrypt_packet(struct aead *aead, uint64_t packet_number, struct iovec header,
                           uint8_t *ciphertext, size_t len)
{
    aead->sequence_number = packet_number;
    return decrypt_and_verify(aead, header, ciphertext, len, ciphertext);
}

/* Returns a copy of `aead` whose key is `rekey_steps` rotations ahead, or nullptr on failure. */
static struct aead *clone_ahead(const struct aead *aead, unsigned rekey_steps)
{
    struct aead *clone = malloc(sizeof *clone);
    if (clone == nullptr)
        return nullptr;
    *clone = *aead;
    clone->cipher = EVP_CIPHER_CTX_new();
    bool ok = clone->cipher != nullptr;
    for (unsigned i = 0; ok && i < rekey_steps; i++)
        ok = derive_next_key(clone);
    if (ok)
        return clone;
    aead_free(clone);
    return nullptr;
}

bool packet_aead_decrypt(struct packet_aead *aead, uint16_t generation, uint64_t packet_number,
                         struct iovec header, uint8_t *ciphertext, size_t len)
{
    uint16_t gap = (uint16_t)(generation - aead->generation);
    if (gap == 0)
        return decrypt_packet(aead->current, packet_number, header, ciphertext, len);
    if (gap == UINT16_MAX && aead->previous != nullptr)
        return decrypt_packet(aead->previous, packet_number, header, ciphertext, len);
    struct aead *candidate =
        gap <= PACKET_AEAD_MAX_GENERATION_GAP ? clone_ahead(aead->current, gap) : nullptr;
    if (candidate == nullptr ||
        !decrypt_packet(candidate, packet_number, header, ciphertext, len)) {
        aead_free(candidate);
        return false;
    }
    ++*candidate->rekey_count;
    aead_free(aead->previous);
    aead->previous = aead->current; /* if gap > 1, reordered packets fail, and count as lost */
    aead->current = candidate;
    aead->generation = generation;
    return true;
}
