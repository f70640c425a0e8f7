/* admin/requester.h: identifies the client of an admin connection, using only what the kernel
 * reports. Main thread only. */
#pragma once
#include "net/address.h"

#include <sys/types.h>

struct requester {
    uid_t uid;
    pid_t pid; /* only on a Unix socket */
    struct address source;
};

/* Succeeds only for a client on 127.0.0.1, ::1 or a Unix socket whose user is known. It fails if
 * the client is this process or one of `predecessors`, since a route, service or fallback has then
 * forwarded the request. On TCP, that test reads /proc/PID/fd if the client has this process's
 * user, and skips a predecessor whose directory is unreadable. */
[[nodiscard]] bool requester_identify(int fd, const pid_t *predecessors, size_t predecessor_count,
                                      struct requester *out, struct error *err);

/* True for root and this process's user. */
bool requester_is_privileged(const struct requester *requester);

/* Returns text such as "user 0 from 127.0.0.1:40000". */
struct address_text requester_format(const struct requester *requester);
