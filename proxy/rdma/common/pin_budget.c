#include "rdma/common/pin_budget.h"

#include <errno.h>
#include <sys/resource.h>
#include <unistd.h>

/* A busy link's extra regions must leave budget for future links. With the usual limit of 8 MiB,
 * the first still gets a write buffer of 1 MiB, enough for a whole frame in one RDMA WRITE. */
constexpr int BUDGET_DIVISOR = 7;

/* The maximum over mlx5, bnxt_re and irdma, for one SGE and 256 inline bytes. bnxt_re allocates
 * more entries than requested, and a table of sequence numbers. */
constexpr int SEND_ENTRY_BYTES = 512;
constexpr int RECEIVE_ENTRY_BYTES = 128;
constexpr size_t QUEUE_PAIR_FIXED_BYTES = KIB(32);
constexpr int COMPLETION_BYTES = 64;
constexpr size_t COMPLETION_FIXED_BYTES = KIB(4);

static size_t round_up_to_pages(size_t size)
{
    size_t page_size = (size_t)sysconf(_SC_PAGESIZE);
    return (size + page_size - 1) / page_size * page_size;
}

size_t pin_estimate_qp_bytes(size_t send_depth, size_t recv_depth, size_t memory_bytes)
{
    return round_up_to_pages(round_up_to_power_of_two(send_depth) * SEND_ENTRY_BYTES) +
           round_up_to_pages(round_up_to_power_of_two(recv_depth) * RECEIVE_ENTRY_BYTES) +
           round_up_to_pages(QUEUE_PAIR_FIXED_BYTES) + round_up_to_pages(memory_bytes);
}

size_t pin_estimate_cq_bytes(size_t entry_count)
{
    return round_up_to_pages(round_up_to_power_of_two(entry_count + 1) * COMPLETION_BYTES +
                             COMPLETION_FIXED_BYTES);
}

static void add_limit_hint(struct error *err)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY)
        error_add_hint(
            err,
            "this process may lock %ju KiB: raise that (ulimit -l, LimitMEMLOCK=, in a pod "
            "the container runtime's limit), and max_pinned if it is set",
            (uintmax_t)limit.rlim_cur / 1024);
    else
        error_add_hint(err, "raise max_pinned");
}

bool pin_budget_set_exhausted_error(const struct budget *pin_budget, size_t size, struct error *err)
{
    error_set(err, 0,
              "too little lockable memory: a link needs %zu KiB, and %zu of %zu KiB are free",
              size / 1024, budget_get_available(pin_budget) / 1024, pin_budget->limit / 1024);
    add_limit_hint(err);
    return false;
}

bool pin_set_call_error(int cause, const char *message, struct error *err)
{
    bool may_be_limit = cause == ENOMEM || cause == EPERM;
    error_set(err, cause, "%s%s", may_be_limit ? "too little lockable memory: " : "", message);
    if (may_be_limit)
        add_limit_hint(err);
    return false;
}

size_t pin_budget_get_share(const struct budget *pin_budget, size_t requested_bytes)
{
    size_t max_bytes = min(requested_bytes, budget_get_available(pin_budget) / BUDGET_DIVISOR);
    return round_up_to_power_of_two(max_bytes + 1) / 2;
}
