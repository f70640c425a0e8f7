#include "cpu.h"

#include "../double/fiber.h"
#include "crypto/aead.h"

/* libevent does not expose its next timer deadline, so an idle loop is polled this often. */
constexpr int TIMER_POLL_INTERVAL_NS = 1000000;

/* Shorter copies are free: a compiler may inline them, and the result must not depend on that. */
constexpr int COSTLY_COPY_BYTES = 1024;

static struct model_cpu *cpus[FAKE_HOSTS];
static struct cpu_costs costs;
static uint64_t end_ns;
static bool stopping;
static thread_local struct model_cpu *running; /* nullptr on any other thread */

static void charge_time(uint64_t ns)
{
    if (running == nullptr || !fake_on_worker)
        return;
    running->worker.host->now_ns += ns;
    running->busy_ns += ns;
}

void cpu_charge_read(size_t len)
{
    charge_time(costs.local_call_ns + len * costs.read_ps / 1000);
}

void cpu_charge_write(size_t len)
{
    charge_time(costs.local_call_ns + len * costs.write_ps / 1000);
}

void cpu_schedule_wakeup(struct model_cpu *cpu, uint64_t at_ns)
{
    cpu->wakeup_ns = min(cpu->wakeup_ns, at_ns);
}

static uint64_t get_next_run_ns(const struct model_cpu *cpu)
{
    uint64_t now_ns = cpu->worker.host->now_ns;
    return cpu->asleep ? max(cpu->wakeup_ns, now_ns) : now_ns;
}

static void wake_if_signalled(struct model_cpu *cpu, uint64_t at_ns)
{
    if (cpu->worker.host->wakeups != cpu->wakeups_seen)
        cpu_schedule_wakeup(cpu, at_ns);
}

/* Returns the CPU with the earliest run time, after delivering all arrivals up to that time. */
static struct model_cpu *select_next_cpu(void)
{
    for (;;) {
        struct model_cpu *next = cpus[get_next_run_ns(cpus[1]) < get_next_run_ns(cpus[0])];
        uint64_t wire_ns = fake_get_next_arrival_ns();
        if (wire_ns > get_next_run_ns(next))
            return next;
        fake_deliver_next_arrival();
        wake_if_signalled(cpus[0], wire_ns);
        wake_if_signalled(cpus[1], wire_ns);
    }
}

/* Yields until all earlier events have run, so that the running CPU observes their effects. */
static void synchronize_clocks(void)
{
    if (stopping)
        return;
    if (select_next_cpu() != running || get_next_run_ns(running) >= end_ns)
        fiber_yield();
    verbs_worker_enter(&running->worker);
}

static void on_call(enum fake_call call, size_t requests)
{
    if (running == nullptr || !fake_on_worker)
        return;
    charge_time(costs.calls_ns[call] + requests * costs.request_ns);
    if (call == FAKE_POLL || call == FAKE_ARM)
        synchronize_clocks();
}

static void sleep_until_woken(struct model_cpu *cpu)
{
    struct fake_host *host = cpu->worker.host;
    uint64_t sleep_start_ns = host->now_ns;
    cpu_schedule_wakeup(cpu, sleep_start_ns + TIMER_POLL_INTERVAL_NS);
    cpu->asleep = true;
    synchronize_clocks();
    host->now_ns = get_next_run_ns(cpu);
    cpu->asleep = false;
    if (host->now_ns > sleep_start_ns)
        charge_time(costs.wake_ns);
}

static void run_cpu(void *user)
{
    struct model_cpu *cpu = running = user;
    verbs_worker_enter(&cpu->worker);
    while (!stopping) {
        charge_time(costs.iteration_ns);
        synchronize_clocks();
        cpu->wakeups_seen = cpu->worker.host->wakeups;
        cpu->wakeup_ns = UINT64_MAX;
        cpu_schedule_wakeup(cpu, cpu->on_iteration(cpu));
        if (verbs_worker_run_iteration(&cpu->worker))
            sleep_until_woken(cpu);
    }
}

void cpus_start(struct model_cpu *first, struct model_cpu *second,
                const struct cpu_costs *new_costs)
{
    cpus[0] = first;
    cpus[1] = second;
    costs = *new_costs;
    stopping = false;
    fake.on_call = on_call;
    for (size_t i = 0; i < FAKE_HOSTS; i++)
        cpus[i]->fiber = fiber_new(run_cpu, cpus[i]);
}

void cpus_run_until(uint64_t ns)
{
    end_ns = ns;
    for (struct model_cpu *cpu; get_next_run_ns(cpu = select_next_cpu()) < end_ns;)
        assert_true(fiber_resume(cpu->fiber));
}

void cpus_stop(void)
{
    stopping = true;
    for (size_t i = 0; i < FAKE_HOSTS; i++) {
        verbs_worker_enter(&cpus[i]->worker);
        assert_false(fiber_resume(cpus[i]->fiber));
    }
}

/* Targets of the linker's --wrap. The name of the copy function depends on compiler and flags. */
/* NOLINTBEGIN(bugprone-reserved-identifier) */
void *__real_memmove(void *to, const void *from, size_t len);
/* NOLINTNEXTLINE(readability-redundant-parentheses): typeof requires them */
typeof(aead_encrypt) __real_aead_encrypt, __wrap_aead_encrypt;
/* NOLINTNEXTLINE(readability-redundant-parentheses): typeof requires them */
typeof(aead_decrypt) __real_aead_decrypt, __wrap_aead_decrypt;

static void *charge_and_copy(void *to, const void *from, size_t len)
{
    if (!fake_in_call && len >= COSTLY_COPY_BYTES)
        charge_time(len * costs.copy_ps / 1000);
    return __real_memmove(to, from, len);
}

#define WRAP_COPY(name)                                                                            \
    typeof(charge_and_copy) __wrap_##name __attribute__((alias("charge_and_copy")))
WRAP_COPY(memcpy);
WRAP_COPY(memmove);
WRAP_COPY(__memcpy_chk);
WRAP_COPY(__memmove_chk);
WRAP_COPY(__asan_memcpy);
WRAP_COPY(__asan_memmove);

bool __wrap_aead_encrypt(struct aead *aead, struct iovec header, const uint8_t *plaintext,
                         size_t len, uint8_t *out)
{
    charge_time(costs.aead_call_ns + len * costs.aead_ps / 1000);
    return __real_aead_encrypt(aead, header, plaintext, len, out);
}

bool __wrap_aead_decrypt(struct aead *aead, bool phase, struct iovec header,
                         const uint8_t *ciphertext, size_t len, uint8_t *out)
{
    charge_time(costs.aead_call_ns + len * costs.aead_ps / 1000);
    return __real_aead_decrypt(aead, phase, header, ciphertext, len, out);
}
/* NOLINTEND(bugprone-reserved-identifier) */
