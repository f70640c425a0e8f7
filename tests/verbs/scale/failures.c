/* Tests failures of UD queue pairs, devices, calls and allocations, and teardown at any step. */
#include "../double/fake_blocking_pool.h"
#include "fault_injection.h"
#include "scale.h"
#include "support/allocations.h"

/* Enough for two RC queue pairs, or for one RC and one UD queue pair. */
constexpr size_t SMALL_LIMIT = KIB(900);

static void run_steps(size_t count)
{
    while (count-- > 0)
        scale_run_step();
}

static void send_on_all(size_t bytes)
{
    scale_for_each (pair)
        scale_send_bytes(pair, bytes, bytes);
}

static void inject_failure_during_transfer(void)
{
    struct prng *prng = &fake.prng;
    struct fake_device *device = &fake.hosts[prng_next_below(prng, FAKE_HOSTS)].devices[0];
    scale.tcp_enabled = prng_is_one_in(prng, 2);
    scale_add_ud_links(3, SCALE_SMALL_LIMIT);
    send_on_all(KIB(150));
    run_steps(prng_next_below(prng, 100));
    size_t variant = prng_next_below(prng, 5);
    if (variant < 2)
        fake_fail_queue_pairs(variant == 0);
    else if (variant == 2)
        fake_reset_device(device);
    else if (variant == 3)
        fake_stall_queue_pairs();
    else
        fake_raise_event(device, IBV_EVENT_PORT_ERR);
    scale_run_ms(3500);
    scale_wait_for_delivery(10000);
    scale_wait_for_rdma(10000);
    send_on_all(KIB(10));
    scale_wait_for_delivery(100);
}

static void failed_ud_qp_or_device_is_replaced_without_data_loss(void **)
{
    scale_run_seeds(30, inject_failure_during_transfer);
}

/* The third link creates the UD queue pair, which preempts one of the RC queue pairs. */
static void add_three_links_at_limit(void)
{
    scale_start(1, &model_mlx5_roce, 1);
    scale.encrypted = true;
    struct scale_worker *initiator = scale_add_process(0, SMALL_LIMIT);
    struct scale_worker *responder = scale_add_process(1, SMALL_LIMIT);
    scale_add_link(initiator, responder);
    scale_add_link(initiator, responder);
    scale_wait_for_rdma(100);
    scale_require(scale_count_links(ON_RC) == 2);
    scale_add_link(initiator, responder);
    send_on_all(KIB(12));
}

static void wait_for_recovery(void)
{
    scale_wait_for_delivery(10000);
    scale_wait_for_rdma(10000);
}

static void each_call_may_fail(void **)
{
    for (size_t call = 1;; call++) {
        add_three_links_at_limit();
        fake.failing_call = fake.calls + call;
        wait_for_recovery();
        if (fake.calls < fake.failing_call) {
            scale_require(call > 200 && scale_count_links(ON_UD) > 0);
            return;
        }
    }
}

static void each_allocation_may_fail(void **)
{
    for (size_t count = 0;; count++) {
        add_three_links_at_limit();
        scale.allow_link_close = true; /* an allocation failure in the mux closes the link */
        faults = (struct scale_faults){.delay_percent = 30, .delay_max_us = 1000};
        allocations_fail_after(count);
        wait_for_recovery();
        if (!allocations_restore()) {
            scale_require(count > 30 && scale_count_links(ON_UD) > 0);
            return;
        }
    }
}

static void workers_may_stop_at_any_step(void **)
{
    for (size_t steps = 0; steps < 80; steps++) {
        add_three_links_at_limit();
        send_on_all(KIB(100));
        run_steps(steps);
    }
    scale_require(scale_count_links(ON_UD) > 0);
}

static void add_and_remove_links(void)
{
    struct prng *prng = &fake.prng;
    faults = (struct scale_faults){.loss_percent = 2, .delay_percent = 5, .delay_max_us = 2000};
    scale_add_ud_links(1, SCALE_SMALL_LIMIT);
    for (int round = 0; round < 10; round++) {
        struct scale_pair *transient = scale_add_link(&scale.workers[0], &scale.workers[1]);
        scale_send_bytes(scale.pairs, prng_next_size(prng, KIB(100)),
                         prng_next_size(prng, KIB(100)));
        scale_send_bytes(transient, prng_next_size(prng, KIB(100)), prng_next_size(prng, KIB(100)));
        run_steps(prng_next_below(prng, 40));
        scale_remove_link(transient);
    }
    scale_wait_for_delivery(1000);
    scale_run_ms(10);
    scale_require_no_failures();
    scale_require(fake.hosts[0].devices[0].address_handles == 1);
    scale_require(fake.hosts[1].devices[0].address_handles == 1);

    scale_remove_link(scale.pairs);
    scale_run_ms(11000);
    scale_require(fake.hosts[0].regions + fake.hosts[1].regions == 0);
    scale_require(budget_get_used(&scale.workers[0].verbs.pinned) == 0);
}

static void link_churn_affects_no_other_link_and_unused_ud_qp_is_freed(void **)
{
    scale_run_seeds(10, add_and_remove_links);
}

static void pending_arp_blocks_no_other_link(void **)
{
    for (int variant = 0; variant < 4; variant++) {
        scale_start(1, &model_mlx5_roce, 1);
        scale_add_ud_links(1, SCALE_SMALL_LIMIT);
        scale_wait_for_rdma(100);
        fake_arp_block_next();
        struct scale_pair *pending = scale_add_link(&scale.workers[0], &scale.workers[1]);
        scale_run_ms(20);
        scale_require(fake_arp_is_blocked());
        scale_send_bytes(scale.pairs, KIB(100), KIB(100));
        scale_wait_for_delivery(100);
        if (variant >= 2) {
            scale_remove_link(pending);
            fake_fail_queue_pairs(true);
            scale_run_ms(20);
        }
        fake_arp_complete(variant % 2 == 0);
        scale_wait_for_rdma(5000);
    }
}

int run_scale_failure_tests(void)
{
    const struct CMUnitTest tests[] = {
        scale_test(failed_ud_qp_or_device_is_replaced_without_data_loss),
        scale_test(each_call_may_fail),
        scale_test(each_allocation_may_fail),
        scale_test(workers_may_stop_at_any_step),
        scale_test(link_churn_affects_no_other_link_and_unused_ud_qp_is_freed),
        scale_test(pending_arp_blocks_no_other_link),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
