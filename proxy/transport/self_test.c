#include "transport/self_test.h"

#include "base/clock.h"

#include <errno.h>
#include <event2/event.h>

constexpr unsigned TIMEOUT_MS = 5000;

enum self_test_outcome {
    SELF_TEST_RUNNING,
    SELF_TEST_PASSED,
    SELF_TEST_FAILED
};

struct self_test_endpoint {
    struct transport_driver *driver;
    struct transport_setup setup;
    struct transport *transport;
    uint8_t params[TRANSPORT_OFFER_MAX];
    size_t params_len;
    bool params_pending;
};

struct self_test_run {
    struct self_test_endpoint initiator, responder;
    struct transport_counters counters;
    enum self_test_outcome outcome;
    struct error *err;
};

static void on_local_params(void *user, struct transport *transport, struct cursor params)
{
    struct self_test_run *run = user;
    struct self_test_endpoint *endpoint =
        transport->setup.is_initiator ? &run->initiator : &run->responder;
    endpoint->params_len = params.remaining;
    endpoint->params_pending = true;
    cursor_copy_bytes(&params, endpoint->params, endpoint->params_len);
}

static void on_ready(void *user, struct transport *)
{
    ((struct self_test_run *)user)->outcome = SELF_TEST_PASSED;
}

static void on_writable(void *, struct transport *)
{
}

static void on_message(void *, struct transport *, const struct transport_message *)
{
}

static void on_failed(void *user, struct transport *, enum transport_failure,
                      const struct error *err)
{
    struct self_test_run *run = user;
    if (run->outcome != SELF_TEST_RUNNING)
        return;
    run->outcome = SELF_TEST_FAILED;
    *run->err = *err;
}

static void on_deadline(evutil_socket_t, short, void *user)
{
    struct error err;
    error_set(&err, 0, "two endpoints on this host did not connect within %u ms", TIMEOUT_MS);
    on_failed(user, nullptr, TRANSPORT_LOST, &err);
}

/* The responder answers the initiator's parameters. */
static bool create_transport(struct self_test_run *run, struct self_test_endpoint *endpoint)
{
    struct transport_driver *driver = endpoint->driver;
    struct cursor offer = cursor_from_bytes(run->initiator.params, run->initiator.params_len);
    struct writer out = writer_from_buffer(endpoint->params, sizeof endpoint->params);
    endpoint->transport = endpoint->setup.is_initiator
                              ? driver->offer(driver, &endpoint->setup, &out, run->err)
                              : driver->answer(driver, &endpoint->setup, offer, &out, run->err);
    endpoint->params_len = out.len;
    endpoint->params_pending = !driver->has_async_params;
    return endpoint->transport != nullptr;
}

static bool run_step(struct self_test_run *run, struct loop *loop)
{
    struct self_test_endpoint *initiator = &run->initiator;
    struct self_test_endpoint *responder = &run->responder;
    if (initiator->params_pending) {
        initiator->params_pending = false;
        return create_transport(run, responder);
    }
    if (responder->params_pending) {
        responder->params_pending = false;
        struct cursor answer = cursor_from_bytes(responder->params, responder->params_len);
        return initiator->transport->ops->connect(initiator->transport, answer, run->err);
    }
    bool may_sleep = loop_finish_iteration(loop) && run->outcome == SELF_TEST_RUNNING;
    event_base_loop(loop->base, may_sleep ? EVLOOP_ONCE : EVLOOP_ONCE | EVLOOP_NONBLOCK);
    return true;
}

static bool init_endpoint(struct self_test_run *run, struct self_test_endpoint *endpoint,
                          struct loop *loop)
{
    static const struct transport_events events = {.on_local_params = on_local_params,
                                                   .on_ready = on_ready,
                                                   .on_message = on_message,
                                                   .on_writable = on_writable,
                                                   .on_failed = on_failed};
    endpoint->setup = (struct transport_setup){.loop = loop,
                                               .events = &events,
                                               .user = run,
                                               .counters = &run->counters,
                                               .is_initiator = endpoint == &run->initiator};
    if (endpoint->driver == nullptr)
        return error_set(run->err, ENOMEM, "cannot set up the transport");
    return replay_memory_map(&endpoint->setup.replay, REPLAY_MEMORY_MIN, true, run->err);
}

static void deinit_endpoint(struct self_test_endpoint *endpoint)
{
    if (endpoint->transport != nullptr)
        endpoint->transport->ops->destroy(endpoint->transport);
    replay_memory_unref(&endpoint->setup.replay);
}

bool transport_run_self_test(struct loop *loop, const struct transport_self_test_params *test,
                             struct error *err)
{
    struct self_test_run run = {.initiator.driver = test->initiator_driver,
                                .responder.driver = test->responder_driver,
                                .err = err};
    struct event *deadline = evtimer_new(loop->base, on_deadline, &run);
    if (deadline == nullptr)
        return error_set(err, ENOMEM, "cannot set up the transport");
    struct timeval timeout = timeval_from_ms(TIMEOUT_MS);
    (void)evtimer_add(deadline, &timeout);
    bool is_running = init_endpoint(&run, &run.initiator, loop) &&
                      init_endpoint(&run, &run.responder, loop) &&
                      create_transport(&run, &run.initiator);
    while (is_running && run.outcome == SELF_TEST_RUNNING)
        is_running = run_step(&run, loop);
    if (run.outcome == SELF_TEST_PASSED && test->on_validated != nullptr)
        test->on_validated(test->user, run.initiator.transport);
    deinit_endpoint(&run.initiator);
    deinit_endpoint(&run.responder);
    event_free(deadline);
    return run.outcome == SELF_TEST_PASSED;
}
