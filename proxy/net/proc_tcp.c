#include "net/proc_tcp.h"

#include "net/socket.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum column {
    COLUMN_LOCAL = 1,
    COLUMN_REMOTE,
    COLUMN_UID = 7,
    COLUMN_INODE = 9,
    COLUMN_COUNT
};

/* The kernel prints the IP address as 32-bit words in host byte order. In the table of AF_INET6, an
 * IPv4 address is mapped. */
static struct address_text format_column(const struct address *address, int family)
{
    uint32_t words[4] = {[2] = htonl(0xffff)};
    const uint8_t *ip = nullptr;
    size_t ip_len = address_get_ip(address, &ip);
    memcpy((uint8_t *)words + sizeof words - ip_len, ip, ip_len);
    struct address_text out;
    unsigned port = address_get_port(address);
    if (family == AF_INET)
        snprintf(out.text, sizeof out.text, "%08X:%04X", words[3], port);
    else
        snprintf(out.text, sizeof out.text, "%08X%08X%08X%08X:%04X", words[0], words[1], words[2],
                 words[3], port);
    return out;
}

static bool split_columns(char *line, const char *columns[COLUMN_COUNT])
{
    char *remaining = nullptr;
    for (size_t i = 0; i < COLUMN_COUNT; i++) {
        columns[i] = strtok_r(i == 0 ? line : nullptr, " ", &remaining);
        if (columns[i] == nullptr)
            return false;
    }
    return true;
}

static bool find_socket(int family, const struct address *local, const struct address *remote,
                        struct sock_diag_peer *out)
{
    FILE *table = fopen(family == AF_INET ? "/proc/net/tcp" : "/proc/net/tcp6", "re");
    if (table == nullptr)
        return false;
    struct address_text local_text = format_column(local, family);
    struct address_text remote_text = format_column(remote, family);
    const char *columns[COLUMN_COUNT] = {};
    char line[512];
    bool is_found = false;
    while (!is_found && fgets(line, sizeof line, table) != nullptr)
        is_found = split_columns(line, columns) &&
                   strcmp(columns[COLUMN_LOCAL], local_text.text) == 0 &&
                   strcmp(columns[COLUMN_REMOTE], remote_text.text) == 0;
    (void)fclose(table);
    if (!is_found)
        return false;
    uint32_t inode = (uint32_t)strtoul(columns[COLUMN_INODE], nullptr, 10);
    *out = (struct sock_diag_peer){.is_closed = inode == 0,
                                   .uid = (uid_t)strtoul(columns[COLUMN_UID], nullptr, 10),
                                   .inode = inode};
    return true;
}

bool proc_tcp_query_peer(int fd, struct sock_diag_peer *out)
{
    struct address remote = socket_get_remote_address(fd);
    struct address local = socket_get_local_address(fd);
    if (address_get_port(&remote) == 0 || address_get_port(&local) == 0)
        return false;
    return (remote.any.sa_family == AF_INET && find_socket(AF_INET, &remote, &local, out)) ||
           find_socket(AF_INET6, &remote, &local, out);
}
