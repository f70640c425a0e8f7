/* peer/handshake/hello.h: the first message in each direction on a link's TCP connection. */
#pragma once
#include "link/settings.h"
#include "peer/handshake/settings.h"

constexpr int HELLO_VERSION = 1;
constexpr int HELLO_PREFIX_SIZE = 6; /* the magic number and the length of the body */
constexpr int HELLO_SIZE_MAX = 2048;

/* The responder's `worker` is its epoch << HELLO_WORKER_BITS | its worker index. */
constexpr int HELLO_WORKER_BITS = 8;
constexpr uint32_t HELLO_EPOCH_MAX = UINT32_MAX >> HELLO_WORKER_BITS;

enum hello_status : uint8_t {
    HELLO_ACCEPTED,
    HELLO_REFUSED,
    HELLO_UNKNOWN_LINK
};

struct hello {
    uint16_t version_min, version_max;
    uint64_t features; /* a link uses the bits that both hellos set */
    char name[PEER_NAME_SIZE];
    struct peer_id incarnation, host, link;
    uint64_t netns;      /* identifies a network namespace of `host`; 0 from release 0.2.0 */
    uint32_t generation; /* 0 for a new link; incremented for each resume attempt */
    uint32_t worker;     /* the responder's worker that owns the link; a resume repeats it */
    struct transport_order transports;
    bool encrypt;
    enum hello_status status; /* always HELLO_ACCEPTED from the initiator */
    char refusal[ERROR_TEXT_SIZE];
};

/* Sets `incarnation` to a random value, `host` to a digest of the kernel's boot id, and `netns` to
 * the inode of the network namespace. If either is unreadable, `netns` is random. */
void peer_settings_init_ids(struct peer_settings *settings);

/* Initializes `hello` with the name, ids, features and transports of `settings`. */
void hello_init(struct hello *hello, const struct peer_settings *settings);

/* True if the sender of `hello` runs on our kernel, and reports no other network namespace. */
bool hello_has_same_netns(const struct hello *hello, const struct peer_settings *settings);

/* A refusal may go to an unauthenticated client, so it contains only `status` and `cause`. */
void hello_init_refusal(struct hello *hello, enum hello_status status, const char *cause);

/* Returns the number of bytes written to `out`. */
size_t hello_encode(const struct hello *hello, uint8_t out[HELLO_SIZE_MAX]);

/* Returns the total size of the hello that starts with `prefix`, or 0 if `prefix` is invalid. */
size_t hello_parse_size(const uint8_t prefix[HELLO_PREFIX_SIZE]);

/* Decodes the complete hello in `in`. Fails if it is malformed or lacks HELLO_VERSION. */
[[nodiscard]] bool hello_decode(struct cursor in, struct hello *out, struct error *err);

/* Fails if `hello` lacks any of LINK_FEATURES_REQUIRED, unless it is a refusal. */
[[nodiscard]] bool hello_check_features(const struct hello *hello, struct error *err);
