/* tests/preload/random/delay_steps.c: pauses of the proxy and of the program. On plain sockets they
 * only delay, so the run without the library shortens them. */
#include "steps.h"

#include <signal.h>

/* Exceeds two of the proxy's ticks, after which it closes rings that have unread bytes. */
constexpr long STALL_US = 210'000;
constexpr long IDLE_TIMEOUT_US = 5'300'000;
constexpr long LONG_PAUSE_US = 400'000;
constexpr long SHORT_PAUSE_MAX_US = 16'000;

static long scale_delay(long delay_us)
{
    return config.has_library ? delay_us : min(delay_us, SHORT_PAUSE_MAX_US);
}

/* A separate process resumes the proxy, because any step may block until then. */
void start_pause_process(void)
{
    int ends[2];
    REQUIRE(config.proxy_pid > 1 && socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0);
    if (fork_child() != 0) {
        model->pause_fd = ends[0];
        REQUIRE(close(ends[1]) == 0);
        return;
    }
    REQUIRE(close(ends[0]) == 0);
    for (long delay_us = 0; read(ends[1], &delay_us, sizeof delay_us) == sizeof delay_us;) {
        REQUIRE(kill(config.proxy_pid, SIGSTOP) == 0);
        send(ends[1], "!", 1, 0);
        sleep_us(delay_us);
        REQUIRE(kill(config.proxy_pid, SIGCONT) == 0);
    }
    _exit(0);
}

void step_pause_proxy(struct endpoint *)
{
    /* After a long pause the library requests no rings for 10 s, so none occurs early. */
    bool is_long = model->step_count > STEP_COUNT / 2 && should_choose("long_pause", 20);
    long delay_us = is_long ? LONG_PAUSE_US : (long)choose_size(SHORT_PAUSE_MAX_US);
    log_line("  for %ld us", delay_us);
    delay_us = scale_delay(delay_us);
    REQUIRE(write(model->pause_fd, &delay_us, sizeof delay_us) == sizeof delay_us);
    expect_text(model->pause_fd, "!");
}

void step_stall(struct endpoint *)
{
    sleep_us(scale_delay(STALL_US));
}

void exceed_idle_timeout(void)
{
    for (size_t i = 0; i < ENDPOINT_COUNT; i++)
        read_all_bytes(&model->endpoints[i]);
    log_line("idle");
    record_step_start();
    sleep_us(scale_delay(IDLE_TIMEOUT_US));
    model->step_start_ms = get_time_ms(); /* the sleep does not count as a slow step */
}
