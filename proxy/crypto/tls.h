/* crypto/tls.h: the TLS 1.3 session that authenticates a link's TCP connection and carries the
 * hellos. It does not read ahead, and sends no session ticket or close_notify, so the tcp transport
 * can take over the socket. One thread at a time. */
#pragma once
#include "crypto/aead.h"
#include "crypto/credentials.h"
#include "crypto/identity.h"

/* The first byte from an initiator with credentials: the TLS handshake record type. */
constexpr int TLS_FIRST_BYTE = 0x16;

enum tls_status {
    TLS_DONE,
    TLS_WANT_READ,
    TLS_WANT_WRITE,
    TLS_DENIED, /* failed because of either side's credentials */
    TLS_FAILED
};

struct tls;

/* A handshake can offer only one secret, so after each denial an initiator tries the next choice:
 * its certificate together with the secret, the secret alone, then the old secret. */
struct tls_offer {
    unsigned denial_count;     /* consecutive denials so far */
    bool prefers_secret;       /* to resume a link that a secret authenticated */
    bool requires_certificate; /* the peer must present a name */
};

/* Borrows `fd`. `offer` is nullptr for a responder, which accepts any of `credentials` and prefers
 * a certificate to a secret. Returns nullptr and sets `err` on failure. */
struct tls *tls_new(struct credentials *credentials, int fd, const struct tls_offer *offer,
                    struct error *err);
void tls_free(struct tls *tls);

/* Each sets `err` with TLS_DENIED or TLS_FAILED, naming the setting at fault where it is known. */
enum tls_status tls_do_handshake(struct tls *tls, struct error *err);
enum tls_status tls_read(struct tls *tls, void *out, size_t len, size_t *transferred,
                         struct error *err);
enum tls_status tls_write(struct tls *tls, const void *data, size_t len, size_t *transferred,
                          struct error *err);

/* Call after the handshake. Fails if the peer has not authenticated. */
[[nodiscard]] bool tls_get_result(struct tls *tls, struct identity *identity,
                                  struct auth_record *record,
                                  struct exporter_secret *exporter_secret, struct error *err);

bool tls_has_received_bytes(const struct tls *tls);

/* After the handshake: applies identity_certificate_matches() or identity_allows_secret(). */
bool tls_peer_matches(const struct tls *tls, const char *patterns);
