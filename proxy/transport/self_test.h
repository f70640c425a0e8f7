/* transport/self_test.h: connects two transports within this process. That detects faults that show
 * only on connecting, such as a GID that the driver rejects. */
#pragma once
#include "event/loop.h"
#include "transport/transport.h"

struct transport_self_test_params {
    /* Borrowed. nullptr, for a driver that could not be allocated, fails the test. */
    struct transport_driver *initiator_driver, *responder_driver;
    void (*on_validated)(void *user, const struct transport *initiator); /* may be nullptr */
    void *user;
};

/* Runs `loop` until the test ends, for at most 5 s. On failure, `err` has the cause and a hint. */
[[nodiscard]] bool transport_run_self_test(struct loop *loop,
                                           const struct transport_self_test_params *test,
                                           struct error *err);
