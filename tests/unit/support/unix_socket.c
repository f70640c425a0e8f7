#include "support/unix_socket.h"

#include "net/socket.h"
#include "support/check.h"

#include <stdio.h>
#include <stdlib.h>

void unix_socket_init(struct unix_socket *unix_socket)
{
    char text[64];
    struct error err;
    *unix_socket = (struct unix_socket){.directory = "/tmp/sidelane-unit-XXXXXX"};
    assert_non_null(mkdtemp(unix_socket->directory));
    snprintf(text, sizeof text, "unix:%s/socket", unix_socket->directory);
    assert_true(endpoint_parse(text, &unix_socket->endpoint, &err));
}

void unix_socket_remove(struct unix_socket *unix_socket)
{
    remove_directory(unix_socket->directory);
}

int unix_socket_listen(const struct unix_socket *unix_socket)
{
    struct error err;
    int fd = socket_listen(&unix_socket->endpoint, false, &err);
    if (fd < 0)
        fail_msg("%s", err.text);
    return fd;
}

int unix_socket_connect(const struct unix_socket *unix_socket)
{
    struct address address;
    assert_true(endpoint_to_address(&unix_socket->endpoint, &address));
    return socket_connect(&address);
}
