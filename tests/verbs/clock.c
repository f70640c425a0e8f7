/* Overrides clock_gettime(): the monotonic clocks return the virtual time of fake.current_host. */
#include "double/double.h"

#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

constexpr int FIRST_SECOND = 1000;
constexpr int NS_PER_SECOND = 1000000000;

int clock_gettime(clockid_t clock_id, struct timespec *tp)
{
    if (fake.current_host == nullptr ||
        (clock_id != CLOCK_MONOTONIC && clock_id != CLOCK_MONOTONIC_COARSE))
        return (int)syscall(SYS_clock_gettime, clock_id, tp);
    *tp = (struct timespec){.tv_sec =
                                FIRST_SECOND + (time_t)(fake.current_host->now_ns / NS_PER_SECOND),
                            .tv_nsec = (long)(fake.current_host->now_ns % NS_PER_SECOND)};
    return 0;
}
