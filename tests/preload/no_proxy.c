/* tests/preload/no_proxy.c: the case for when no proxy grants rings. */
#include "wait_methods.h"

CASE(busy_connection_stays_on_its_socket)
{
    struct socket_pair pair = open_pair();
    for (size_t method = 0; method < WAIT_METHOD_COUNT; method++) {
        for (int i = 0; i < 10; i++) {
            EXPECT_RESULT(write(pair.remote, "!", 1), 1);
            EXPECT_RESULT(wait_methods[method].wait(&pair), 1);
            EXPECT_RESULT(read(pair.local, &(char){}, 1), 1);
        }
    }
    expect_on_socket(&pair);
}
