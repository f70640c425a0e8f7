#include "ingress/captured_connect.h"

#include <stdlib.h>
#include <unistd.h>

struct captured_connect {
    struct ring_held_connect *held;
    struct tcp_relay *relay;
    struct ring_conn_set *rings;
    struct loop_task attach_task; /* queued once the stream is accepted */
};

static void attach_client(struct loop_task *task)
{
    struct captured_connect self = *container_of(task, struct captured_connect, attach_task);
    free(container_of(task, struct captured_connect, attach_task));
    struct account *account = tcp_relay_get_info(self.relay)->account;
    struct address source = self.held->source;
    tcp_relay_wait_for_conn(self.relay, nullptr, nullptr);
    int fd = ring_held_connect_accept(self.held);
    if (fd >= 0)
        tcp_relay_attach_conn(self.relay, ring_conn_new(self.rings, account, fd, &source), true);
    else
        tcp_relay_abort(self.relay, &(struct mux_reset){.reason = MUX_LOCAL_RESET});
}

/* Attaching may free the stream, which the mux still uses during this callback. */
static void on_accepted(void *user)
{
    struct captured_connect *self = user;
    loop_defer_task(tcp_relay_get_info(self->relay)->account->context->loop, &self->attach_task);
}

static void on_cancel(void *user)
{
    struct captured_connect *self = user;
    if (list_is_empty(&self->attach_task.node)) {
        enum mux_reason reason = tcp_relay_get_info(self->relay)->reset_reason;
        ring_held_connect_refuse(self->held, reason == MUX_NO_PEER || reason == MUX_LINK_LOST);
    } else { /* the backend has accepted, and then reset */
        loop_cancel_task(&self->attach_task);
        int fd = ring_held_connect_accept(self->held);
        if (fd >= 0)
            close(fd);
    }
    free(self);
}

bool captured_connect_start(struct ring_held_connect *held, struct tcp_relay *relay,
                            struct ring_conn_set *rings)
{
    struct captured_connect *self = malloc(sizeof *self);
    if (self == nullptr) {
        ring_held_connect_refuse(held, false);
        tcp_relay_abort(relay, &mux_out_of_memory);
        return false;
    }
    *self = (struct captured_connect){.held = held, .relay = relay, .rings = rings};
    loop_task_init(&self->attach_task, attach_client);
    tcp_relay_wait_for_conn(relay, on_cancel, self);
    tcp_relay_notify_accept(relay, on_accepted);
    return true;
}
