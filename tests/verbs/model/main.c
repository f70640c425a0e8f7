/* Simulates one bulk stream through the real link/, mux/ and rdma/ on a virtual clock. It checks
 * that sender and receiver work in parallel. Its rates are not measurements of any device. */
#include "base/log.h"
#include "model_node.h"

#include <stdio.h>

constexpr int WIRE_GBIT_PER_S = 100;
constexpr int WIRE_DELAY_NS = 5000;
constexpr int EXPECTED_PERCENT = 90;

/* A link resizes its buffers on ticks. The warm-up includes one tick of each side, and the
 * measurement includes the next. */
constexpr int WARMUP_NS = 170000000;
constexpr int MEASURED_NS = 40000000;

/* Approximate costs on a server core: 6.7 GB/s to read a socket, 4 GB/s to write one, 14 GB/s to
 * copy and 4 GB/s for AES-GCM. */
static const struct cpu_costs default_costs = {
    .read_ps = 150,
    .write_ps = 250,
    .copy_ps = 70,
    .aead_ps = 250,
    .local_call_ns = 1000,
    .aead_call_ns = 200,
    .calls_ns = {[FAKE_POST_SEND] = 150,
                 [FAKE_POST_RECEIVE] = 50,
                 [FAKE_POLL] = 50,
                 [FAKE_ARM] = 100,
                 [FAKE_READ_EVENT] = 400},
    .request_ns = 30,
    .iteration_ns = 400,
    .wake_ns = 5000,
};

/* Returns the upper bound from the per-byte costs alone. The receiver copies ciphertext once, out
 * of the memory that the peer can still write to. */
static double get_bound_gbit_per_s(const struct cpu_costs *costs, bool encrypted)
{
    unsigned sender_ps = costs->read_ps + (encrypted ? costs->aead_ps : 0);
    unsigned receiver_ps = costs->write_ps + (encrypted ? costs->aead_ps + costs->copy_ps : 0);
    return 8000.0 / (double)max(sender_ps, receiver_ps);
}

static void check_slower_cpu_is_saturated(const char *name, const struct cpu_costs *costs,
                                          bool encrypted)
{
    static struct model_node sender, receiver;
    fake_reset(1, &model_mlx5_roce, 1);
    fake.wire.gbit_per_s = WIRE_GBIT_PER_S;
    fake.wire.delay_ns = WIRE_DELAY_NS;
    model_node_start(&sender, &receiver, &fake.hosts[0], encrypted);
    model_node_start(&receiver, &sender, &fake.hosts[1], encrypted);
    cpus_start(&sender.cpu, &receiver.cpu, costs);

    cpus_run_until(WARMUP_NS);
    double warmup_rate = 8.0 * (double)receiver.transferred_bytes / WARMUP_NS;
    uint64_t before_bytes = receiver.transferred_bytes;
    sender.cpu.busy_ns = receiver.cpu.busy_ns = 0;
    cpus_run_until(WARMUP_NS + MEASURED_NS);
    double rate = 8.0 * (double)(receiver.transferred_bytes - before_bytes) / MEASURED_NS;
    double bound = get_bound_gbit_per_s(costs, encrypted);
    printf("model, %s: %.1f of %.1f Gbit/s (%.1f%%; %.1f while warming up); the sender is %.0f%% "
           "busy and pins %zu KiB, the receiver %.0f%% and %zu KiB\n",
           name, rate, bound, 100 * rate / bound, warmup_rate,
           100.0 * (double)sender.cpu.busy_ns / MEASURED_NS, fake.hosts[0].max_pinned_bytes / 1024,
           100.0 * (double)receiver.cpu.busy_ns / MEASURED_NS,
           fake.hosts[1].max_pinned_bytes / 1024);

    cpus_stop();
    model_node_stop(&sender);
    model_node_stop(&receiver);
    fake_tcp_deinit(&sender.tcp);
    fake_tcp_deinit(&receiver.tcp);
    assert_int_equal(fake.hosts[0].pin_failures + fake.hosts[1].pin_failures, 0);
    /* A rate at or above the bound means that some cost was not charged. */
    assert_in_range((unsigned)(100 * rate / bound), EXPECTED_PERCENT, 99);
}

static void plaintext_stream_saturates_receiver(void **)
{
    check_slower_cpu_is_saturated("plaintext", &default_costs, false);
}

static void encrypted_stream_saturates_receiver(void **)
{
    check_slower_cpu_is_saturated("encrypted", &default_costs, true);
}

static void plaintext_stream_saturates_slow_sender(void **)
{
    struct cpu_costs costs = default_costs;
    costs.read_ps = 350;
    check_slower_cpu_is_saturated("plaintext, slow sender", &costs, false);
}

/* The double allocates each message, so a large ASan quarantine would keep touching new pages. */
const char *__asan_default_options(void); /* NOLINT(bugprone-reserved-identifier) */
const char *__asan_default_options(void)  /* NOLINT(bugprone-reserved-identifier) */
{
    return "quarantine_size_mb=4";
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(plaintext_stream_saturates_receiver),
        cmocka_unit_test(encrypted_stream_saturates_receiver),
        cmocka_unit_test(plaintext_stream_saturates_slow_sender),
    };
    rdma_driver_prepare_process();
    log_configure(LOG_LEVEL_ERROR, LOG_FORMAT_TEXT);
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
