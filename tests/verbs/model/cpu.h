/* Two simulated CPUs, one for each host's worker. Each has a virtual clock that advances by the
 * cost of its operations. The CPU with the earlier clock runs next. */
#pragma once
#include "../worker.h"

struct cpu_costs {
    /* Picoseconds per byte. */
    unsigned read_ps, write_ps; /* on the stream's local connection */
    unsigned copy_ps, aead_ps;  /* aead_ps applies to encryption and to decryption */

    /* Nanoseconds per operation. */
    unsigned local_call_ns, aead_call_ns;
    unsigned calls_ns[FAKE_CALL_COUNT];
    unsigned request_ns; /* per posted work request */
    unsigned iteration_ns, wake_ns;
};

struct model_cpu {
    struct verbs_worker worker;
    /* Runs at the start of each loop iteration, and returns the deadline for the next one. */
    uint64_t (*on_iteration)(struct model_cpu *cpu);
    uint64_t busy_ns;

    struct fiber *fiber;
    bool asleep;
    uint64_t wakeup_ns;
    size_t wakeups_seen;
};

/* Starts charging for verbs calls, AEAD operations and copies. Both workers must be started. */
void cpus_start(struct model_cpu *first, struct model_cpu *second, const struct cpu_costs *costs);
void cpus_run_until(uint64_t ns);
/* Lets each CPU finish its current iteration, and frees its fiber. */
void cpus_stop(void);

/* Charge the running CPU for `len` bytes of I/O on the local connection. */
void cpu_charge_read(size_t len);
void cpu_charge_write(size_t len);

/* Makes `cpu` run an iteration no later than `at_ns`. */
void cpu_schedule_wakeup(struct model_cpu *cpu, uint64_t at_ns);
