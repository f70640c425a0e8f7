/* mux/peer_info.h: the remote end of a mux, for reports and logs. Streams hold a reference, so they
 * can still name the peer after their link has closed. Use from one worker only. */
#pragma once
#include "base/string_util.h"

#include <stdlib.h>
#include <string.h>

constexpr size_t PEER_NAME_SIZE = 256;
constexpr size_t PEER_ADDRESS_SIZE = 272;

/* Only its creator modifies it. */
struct peer_info {
    unsigned ref_count;
    bool is_disconnected;        /* the link has lost its active path */
    bool is_fallback;            /* `address` is a fallback server, not a proxy */
    const char *name, *identity; /* point into `strings` */
    char address[PEER_ADDRESS_SIZE];
    char strings[];
};

/* Copies the strings, and returns one reference; or nullptr when out of memory. */
static inline struct peer_info *peer_info_new(const char *name, const char *address,
                                              const char *identity)
{
    size_t name_size = strlen(name) + 1;
    size_t identity_size = strlen(identity) + 1;
    struct peer_info *peer = malloc(sizeof *peer + name_size + identity_size);
    if (peer == nullptr)
        return nullptr;
    peer->ref_count = 1;
    peer->is_disconnected = peer->is_fallback = false;
    peer->name = memcpy(peer->strings, name, name_size);
    peer->identity = memcpy(peer->strings + name_size, identity, identity_size);
    string_copy(peer->address, sizeof peer->address, address);
    return peer;
}

/* This and peer_info_unref() accept nullptr. */
static inline struct peer_info *peer_info_ref(struct peer_info *peer)
{
    if (peer != nullptr)
        peer->ref_count++;
    return peer;
}

static inline void peer_info_unref(struct peer_info *peer)
{
    if (peer != nullptr && --peer->ref_count == 0)
        free(peer);
}
