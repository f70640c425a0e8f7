/* tests/preload/random/readiness_steps.c: a wait must report each socket that will be readable, and
 * never another one. */
#include "steps.h"
#include "wait_methods.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>

/* Between waits that return at once, while bytes for another socket are in flight. */
constexpr long RETRY_DELAY_US = 100;

/* Fits in the smallest ring, so that it arrives without a move to the socket. */
constexpr size_t ARRIVAL_BYTES_MAX = 12 * KIB;

/* Returns a mask with a bit for each endpoint for which `predicate` holds. */
static int select_endpoints(bool (*predicate)(const struct endpoint *endpoint))
{
    int mask = 0;
    for (size_t i = 0; i < ENDPOINT_COUNT; i++)
        mask |= predicate(&model->endpoints[i]) << i;
    return mask;
}

void step_wait_for_arrival(struct endpoint *endpoint)
{
    size_t expected_bytes = get_unread_bytes(endpoint);
    if (expected_bytes > ARRIVAL_BYTES_MAX)
        return;
    int fd = choose_descriptor(endpoint);
    for (int bytes = 0;; sleep_us(RETRY_DELAY_US)) {
        int previous_bytes = bytes;
        REQUIRE(ioctl(fd, FIONREAD, &bytes) == 0);
        REQUIRE((size_t)bytes <= expected_bytes && (bytes >= previous_bytes || may_resend_late()));
        if ((size_t)bytes == expected_bytes)
            break;
    }
    log_line("  FIONREAD = %zu", expected_bytes);
    endpoint->arrived_bytes = get_peer(endpoint)->sent_bytes;
}

void step_wait_for_all(struct endpoint *)
{
    struct waiter waiter = {.call = choose_wait_call(), .event = POLLIN};
    for (size_t i = 0; i < ENDPOINT_COUNT; i++)
        waiter.fds[waiter.fd_count++] = choose_descriptor(&model->endpoints[i]);
    log_line("  with %s", waiter.call->name);
    waiter_init(&waiter);
    int expected = select_endpoints(will_be_readable);
    int arrived = select_endpoints(has_arrived_bytes);
    int reported = waiter_wait(&waiter, (int)choose_below(2));
    REQUIRE(reported >= 0 && ((reported & arrived) == arrived || may_resend_late()));
    for (; (reported & expected) != expected; sleep_us(RETRY_DELAY_US)) {
        int ready = waiter_wait(&waiter, -1);
        REQUIRE(ready > 0);
        reported |= ready;
    }
    EXPECT_RESULT(reported, expected);
    waiter_deinit(&waiter);
}

void step_wait_until_writable(struct endpoint *endpoint)
{
    struct waiter waiter = create_waiter(choose_descriptor(endpoint), POLLOUT);
    EXPECT_RESULT(waiter_wait(&waiter, -1), 1);
    waiter_deinit(&waiter);
}

/* The kernel may also report fewer bytes as readable, whenever its receive window is small. */
void step_low_watermark(struct endpoint *endpoint)
{
    struct endpoint *peer = get_peer(endpoint);
    if (peer->is_shut_down)
        return;
    read_all_bytes(endpoint);
    size_t bytes = choose_size(100);
    set_option(endpoint->fd, SOL_SOCKET, SO_RCVLOWAT, (int)bytes);
    write_bytes(peer, bytes);
    EXPECT_RESULT(poll_events(endpoint->fd, POLLIN, -1), POLLIN);
    set_option(endpoint->fd, SOL_SOCKET, SO_RCVLOWAT, 1);
}

void step_read_queue_length(struct endpoint *endpoint)
{
    size_t unread_bytes = get_unread_bytes(endpoint);
    if (get_peer(endpoint)->is_shut_down || unread_bytes == 0 || unread_bytes > ARRIVAL_BYTES_MAX)
        return;
    set_option(endpoint->fd, IPPROTO_TCP, TCP_INQ, 1);
    step_wait_for_arrival(endpoint);
    uint8_t byte = 0;
    int queued_bytes = -1;
    alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof queued_bytes)] = {};
    struct iovec part = {&byte, 1};
    struct msghdr message = {.msg_iov = &part,
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof control};
    EXPECT_RESULT(recvmsg(endpoint->fd, &message, 0), 1);
    set_option(endpoint->fd, IPPROTO_TCP, TCP_INQ, 0);
    REQUIRE(
        sequence_matches(get_peer(endpoint)->sequence_id, endpoint->received_bytes++, &byte, 1));
    EXPECT_RESULT(message.msg_controllen, sizeof control);
    memcpy(&queued_bytes, CMSG_DATA((struct cmsghdr *)control), sizeof queued_bytes);
    EXPECT_RESULT(queued_bytes, get_unread_bytes(endpoint));
}

void remove_epoll_item(struct endpoint *endpoint)
{
    if (endpoint->epoll_events != 0)
        EXPECT_RESULT(epoll_ctl(model->epoll_set, EPOLL_CTL_DEL, endpoint->fd, nullptr), 0);
    else
        EXPECT_ERRNO(epoll_ctl(model->epoll_set, EPOLL_CTL_DEL, endpoint->fd, nullptr), ENOENT);
    endpoint->epoll_events = 0;
    endpoint->is_armed = false;
}

void step_change_epoll_item(struct endpoint *endpoint)
{
    if (is_one_in(6)) {
        remove_epoll_item(endpoint);
        return;
    }
    static const uint32_t modes[] = {0, EPOLLET, EPOLLONESHOT};
    struct epoll_event item = {.events = EPOLLIN | modes[choose_below(COUNT_OF(modes))],
                               .data.u64 = get_index(endpoint)};
    item.events |= is_one_in(2) ? EPOLLRDHUP : 0;
    log_line("  events %#x", item.events);
    int set = model->epoll_set;
    if (endpoint->epoll_events == 0) {
        EXPECT_RESULT(epoll_ctl(set, EPOLL_CTL_ADD, endpoint->fd, &item), 0);
    } else {
        EXPECT_ERRNO(epoll_ctl(set, EPOLL_CTL_ADD, endpoint->fd, &item), EEXIST);
        EXPECT_RESULT(epoll_ctl(set, EPOLL_CTL_MOD, endpoint->fd, &item), 0);
    }
    endpoint->epoll_events = item.events;
    endpoint->is_armed = true;
}

static bool must_be_reported(const struct endpoint *endpoint)
{
    return endpoint->is_armed && will_be_readable(endpoint);
}

void step_poll_epoll_set(struct endpoint *)
{
    if (select_endpoints(must_be_reported) == 0)
        return;
    struct waiter waiter = create_waiter(model->epoll_set, POLLIN);
    EXPECT_RESULT(waiter_wait(&waiter, -1), 1);
    waiter_deinit(&waiter);
}

/* An edge-triggered item may be reported again, since its bytes can arrive in several parts. */
static void check_epoll_event(struct epoll_event event)
{
    REQUIRE(event.data.u64 < ENDPOINT_COUNT);
    struct endpoint *endpoint = &model->endpoints[event.data.u64];
    uint32_t optional_events = 0;
    if (get_peer(endpoint)->is_shut_down)
        optional_events =
            (endpoint->epoll_events & EPOLLRDHUP) | (endpoint->is_shut_down ? EPOLLHUP : 0);
    REQUIRE((event.events & ~optional_events) == EPOLLIN && will_be_readable(endpoint));
    REQUIRE(endpoint->is_armed || (endpoint->epoll_events & EPOLLET) != 0);
    if ((endpoint->epoll_events & (EPOLLET | EPOLLONESHOT)) != 0)
        endpoint->is_armed = false;
}

void step_wait_on_epoll_set(struct endpoint *)
{
    struct epoll_event events[ENDPOINT_COUNT];
    int capacity = (int)choose_size(COUNT_OF(events));
    int missing = select_endpoints(must_be_reported);
    log_line("  up to %d events per call report the sockets %#x", capacity, (unsigned)missing);
    do {
        int count = epoll_wait(model->epoll_set, events, capacity, missing != 0 ? -1 : 0);
        REQUIRE(count >= (missing != 0) && count <= capacity);
        for (int i = 0; i < count; i++) {
            check_epoll_event(events[i]);
            missing &= ~(1 << events[i].data.u64);
        }
        sleep_us(RETRY_DELAY_US);
    } while (missing != 0);
}
