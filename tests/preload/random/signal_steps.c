/* tests/preload/random/signal_steps.c: a timer's handler runs at arbitrary points of the calls. */
#include "steps.h"

#include <setjmp.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/time.h>

/* A shorter period could leave a slow machine no time outside the handler. */
constexpr size_t PERIOD_MIN_US = 100;

static void start_timer(void (*handler)(int), int flags)
{
    struct timeval period = {.tv_usec = (long)(PERIOD_MIN_US + choose_size(500))};
    struct sigaction action = {.sa_handler = handler, .sa_flags = flags};
    model->has_signal_timer = true;
    REQUIRE(sigaction(SIGALRM, &action, nullptr) == 0);
    REQUIRE(setitimer(ITIMER_REAL, &(struct itimerval){period, period}, nullptr) == 0);
}

static void stop_timer(void)
{
    REQUIRE(setitimer(ITIMER_REAL, &(struct itimerval){}, nullptr) == 0);
    model->has_signal_timer = false;
}

static void on_timer_return(int)
{
}

void step_interrupt(struct endpoint *endpoint)
{
    if (get_peer(endpoint)->is_shut_down)
        return;
    read_all_bytes(endpoint);
    struct transfer transfer = plan_transfer_without_data(endpoint, false);
    struct waiter waiter = create_waiter(choose_descriptor(endpoint), POLLIN);
    start_timer(on_timer_return, 0);
    ssize_t result = transfer_call_once(&transfer);
    int error = errno;
    /* SA_RESTART does not apply to these waits. */
    start_timer(on_timer_return, is_one_in(2) ? SA_RESTART : 0);
    REQUIRE(waiter_wait(&waiter, -1) == -1 && errno == EINTR);
    stop_timer();
    EXPECT_RESULT(result, -1);
    EXPECT_RESULT(error, transfer_is_blocking(&transfer) ? EINTR : EAGAIN);
    waiter_deinit(&waiter);
}

static sigjmp_buf jump_buffer;
static volatile sig_atomic_t can_jump;

static void on_timer_jump(int)
{
    if (!can_jump)
        return;
    can_jump = false;
    siglongjmp(jump_buffer, 1);
}

/* None of these calls consumes data, so the model does not depend on where the handler runs. */
static void call_until_jump(const struct waiter *waiter, size_t variant)
{
    if (sigsetjmp(jump_buffer, 1) != 0)
        return;
    char buffer[4 * KIB];
    for (can_jump = true;;) {
        if (variant == 0)
            recv(waiter->fds[0], buffer, sizeof buffer, MSG_PEEK);
        else if (variant == 1)
            ioctl(waiter->fds[0], FIONREAD, &(int){0});
        else
            waiter_wait(waiter, variant == 2 ? 0 : -1);
    }
}

void step_siglongjmp(struct endpoint *endpoint)
{
    struct waiter waiter = create_waiter(choose_descriptor(endpoint), POLLIN);
    size_t variant = choose_below(4);
    log_line("  variant %zu", variant);
    start_timer(on_timer_jump, 0);
    for (size_t count = choose_size(8); count > 0; count--)
        call_until_jump(&waiter, variant);
    stop_timer();
    waiter_deinit(&waiter);
}

static struct endpoint *handler_endpoint;
static size_t handler_end_offset;

static void on_timer_write(int)
{
    struct endpoint *endpoint = handler_endpoint;
    if (endpoint->sent_bytes == handler_end_offset)
        return;
    int interrupted_errno = errno;
    uint8_t byte = 0;
    sequence_write(endpoint->sequence_id, endpoint->sent_bytes, &byte, 1);
    ssize_t result = send(endpoint->fd, &byte, 1, MSG_DONTWAIT);
    REQUIRE(result == 1 || errno == EAGAIN);
    endpoint->sent_bytes += result == 1;
    errno = interrupted_errno;
}

/* The handler writes to `endpoint` while the interrupted code reads from it, or from its peer. */
void step_write_in_handler(struct endpoint *endpoint)
{
    struct endpoint *peer = get_peer(endpoint);
    if (endpoint->is_shut_down)
        return;
    read_all_bytes(peer);
    size_t bytes = choose_size(32);
    handler_endpoint = endpoint;
    handler_end_offset = endpoint->sent_bytes + bytes;
    record_edge(peer);
    struct transfer transfer = plan_read(peer, bytes);
    start_timer(on_timer_write, is_one_in(2) ? SA_RESTART : 0);
    for (size_t count = choose_size(16); count > 0; count--) {
        step_write(peer);
        read_all_bytes(endpoint);
    }
    transfer_run(&transfer);
    stop_timer();
}
