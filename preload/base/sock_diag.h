/* preload/base/sock_diag.h: queries the kernel's sock_diag interface for one socket. */
#pragma once
#include <linux/netlink.h>
#include <stddef.h>

/* Stores up to `size` bytes in `response`, which must be zeroed. Returns false if the kernel does
 * not find the socket, or on failure. Requires a call guard. */
bool sock_diag_query(const struct nlmsghdr *request, struct nlmsghdr *response, size_t size);
