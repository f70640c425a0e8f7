/* Key derivation and rotation of the transports' AEAD. */
#include "crypto/aead.h"
#include "support/check.h"

#include <stdio.h>
#include <string.h>

constexpr char TEXT[] = "sixteen letters.";
constexpr size_t CIPHERTEXT_SIZE = sizeof TEXT + AEAD_TAG_SIZE;

static uint64_t rekey_count;
static char header[] = "header";

static struct aead *create_aead(uint8_t secret_byte, uint32_t attempt, bool from_initiator)
{
    struct error err;
    return aead_new(&(struct exporter_secret){{secret_byte}}, attempt, from_initiator, 100,
                    &rekey_count, &err);
}

static bool encrypt_text(struct aead *tx_aead, uint8_t *out)
{
    bool key_phase = aead_get_key_phase(tx_aead);
    assert_true(aead_encrypt(tx_aead, (struct iovec){header, sizeof header}, (const uint8_t *)TEXT,
                             sizeof TEXT, out));
    return key_phase;
}

static bool can_decrypt(struct aead *rx_aead, bool key_phase, const uint8_t *ciphertext)
{
    uint8_t plaintext[sizeof TEXT];
    return aead_decrypt(rx_aead, key_phase, (struct iovec){header, sizeof header}, ciphertext,
                        sizeof TEXT, plaintext) &&
           memcmp(plaintext, TEXT, sizeof TEXT) == 0;
}

static void messages_decrypt_in_order_across_rekeys_with_distinct_ciphertexts(void **)
{
    struct aead *tx_aead = create_aead(1, 1, true);
    struct aead *rx_aead = create_aead(1, 1, true);
    uint8_t ciphertext[30][CIPHERTEXT_SIZE];
    bool key_phase = false;
    rekey_count = 0;
    for (size_t i = 0; i < COUNT_OF(ciphertext); i++) {
        key_phase = encrypt_text(tx_aead, ciphertext[i]);
        assert_true(can_decrypt(rx_aead, key_phase, ciphertext[i]));
        for (size_t j = 0; j < i; j++)
            assert_memory_not_equal(ciphertext[i], ciphertext[j], sizeof TEXT);
    }
    assert_in_range(rekey_count, 18, 20);
    assert_false(can_decrypt(rx_aead, key_phase, ciphertext[29]));
    aead_free(tx_aead);
    aead_free(rx_aead);
}

static void keys_differ_by_session_attempt_and_direction(void **)
{
    struct aead *tx_aead = create_aead(1, 1, true);
    struct aead *others[] = {create_aead(2, 1, true), create_aead(1, 2, true),
                             create_aead(1, 1, false)};
    uint8_t ciphertext[CIPHERTEXT_SIZE];
    bool key_phase = encrypt_text(tx_aead, ciphertext);
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        assert_false(can_decrypt(others[i], key_phase, ciphertext));
        aead_free(others[i]);
    }
    aead_free(tx_aead);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(messages_decrypt_in_order_across_rekeys_with_distinct_ciphertexts),
        cmocka_unit_test(keys_differ_by_session_attempt_and_direction),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
