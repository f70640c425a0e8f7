/* server/nft_fingerprint.h: lets the proxy, which has no privilege to list nftables rules, find out
 * which configuration `sidelane capture install` was given.
 *
 * The table has a set of hashes: of each range with its listener, of each listener's port, and of
 * all ranges together. It drops a loopback datagram whose payload is in that set, and send() then
 * fails with EPERM. The proxy sends such datagrams to a socket of its own. The hashes must stay the
 * same across releases. */
#pragma once
#include "config/config.h"

/* Appends the chain with the hashes of `config`, which must have a captured range. */
void nft_fingerprint_append_chain(const struct config *config, struct buffer *out);

/* Returns false, with the difference in `err`, if rules that redirect to a listener of `config` or
 * of `previous` do not match `config`. `previous` may be nullptr. */
[[nodiscard]] bool nft_fingerprint_verify(const struct config *config,
                                          const struct config *previous, struct error *err);
