/* crypto/aead.h: AES-256-GCM for one direction of one transport. One thread at a time.
 *
 * struct aead is for an ordered transport: the nonce is a message counter, so a replayed, dropped
 * or reordered message fails to decrypt. The sender rotates the key by volume, and signals that by
 * flipping a key phase bit in the transport's header. struct packet_aead is for datagrams. */
#pragma once
#include "base/error.h"

#include <sys/uio.h>

constexpr int AEAD_TAG_SIZE = 16;

/* Exported from one TLS session. Wipe it with explicit_bzero() after use. */
struct exporter_secret {
    uint8_t secret[32];
};

struct aead;

/* Derives the keys from `exporter_secret`, `attempt` and `from_initiator`. A sender rotates its key
 * every `rekey_bytes`. Borrows `rekey_count`, and increments it for each rotation. Returns nullptr
 * and sets `err` on failure. */
struct aead *aead_new(const struct exporter_secret *exporter_secret, uint32_t attempt,
                      bool from_initiator, uint64_t rekey_bytes, uint64_t *rekey_count,
                      struct error *err);
void aead_free(struct aead *aead);

/* Returns the key phase of the next aead_encrypt(), which its header must contain. */
bool aead_get_key_phase(const struct aead *aead);

/* Writes `len` + AEAD_TAG_SIZE bytes to `out`, which may equal `plaintext`. The tag covers
 * `header`. */
[[nodiscard]] bool aead_encrypt(struct aead *aead, struct iovec header, const uint8_t *plaintext,
                                size_t len, uint8_t *out);

/* Reads `len` + AEAD_TAG_SIZE bytes and writes `len` to `out`, which may equal `ciphertext`. After
 * a failure, the content of `out` is undefined and every later call fails. */
[[nodiscard]] bool aead_decrypt(struct aead *aead, bool key_phase, struct iovec header,
                                const uint8_t *ciphertext, size_t len, uint8_t *out);

/* The most key rotations by which a packet may be ahead of the receiver. */
constexpr int PACKET_AEAD_MAX_GENERATION_GAP = 32;

/* For packets that may be lost, reordered or duplicated. The packet number is the nonce, and the
 * header has the key generation. Zeroed means no encryption. Others may read it. */
struct packet_aead {
    struct aead *current;
    struct aead *previous; /* receiver only, for reordered packets; or nullptr */
    uint16_t generation;   /* of `current`; wraps around */
};

/* Owns `first`, which may be nullptr. */
void packet_aead_init(struct packet_aead *aead, struct aead *first);
void packet_aead_deinit(struct packet_aead *aead);

/* As aead_encrypt(). `header` must contain aead->generation, which this call may then increment.
 * `packet_number` must increase with every call. */
[[nodiscard]] bool packet_aead_encrypt(struct packet_aead *aead, uint64_t packet_number,
                                       struct iovec header, const uint8_t *plaintext, size_t len,
                                       uint8_t *out);

/* Decrypts `ciphertext` in place. A failure leaves `aead` usable. Does not detect replays. */
[[nodiscard]] bool packet_aead_decrypt(struct packet_aead *aead, uint16_t generation,
                                       uint64_t packet_number, struct iovec header,
                                       uint8_t *ciphertext, size_t len);
