/* Connects an RDMA transport without a peer, by passing its own queue pair parameters back to it.
 */
#pragma once
#include "fuzz.h"
#include "support/transport_owner.h"

static struct {
    struct transport_events events;
    uint8_t params[TRANSPORT_OFFER_MAX];
    size_t params_len;
} echo_state;

static inline void echo_on_local_params(void *, struct transport *, struct cursor params)
{
    memcpy(echo_state.params, params.next, params.remaining);
    echo_state.params_len = params.remaining;
}

/* Sets `owner->transport`, in the role of `owner->setup`. Returns its encoded parameters. */
static inline struct cursor echo_connect(struct transport_owner *owner,
                                         struct transport_driver *driver,
                                         void (*run_until_idle)(void))
{
    echo_state.events = *owner->setup.events;
    echo_state.events.on_local_params = echo_on_local_params;
    owner->setup.events = &echo_state.events;

    struct transport_setup initiator_setup = owner->setup;
    initiator_setup.is_initiator = true;
    owner->transport = driver->offer(driver, &initiator_setup, &(struct writer){}, &owner->err);
    fuzz_require(owner->transport != nullptr);
    run_until_idle();
    struct cursor params = cursor_from_bytes(echo_state.params, echo_state.params_len);
    if (owner->setup.is_initiator) {
        fuzz_require(owner->transport->ops->connect(owner->transport, params, &owner->err));
    } else {
        owner->transport->ops->destroy(owner->transport);
        run_until_idle();
        owner->transport =
            driver->answer(driver, &owner->setup, params, &(struct writer){}, &owner->err);
        fuzz_require(owner->transport != nullptr);
    }
    run_until_idle();
    fuzz_require(!owner->failed);
    return cursor_from_bytes(echo_state.params, echo_state.params_len);
}
