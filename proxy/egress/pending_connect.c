#include "egress/pending_connect.h"

#include "base/clock.h"
#include "egress/dial.h"
#include "egress/proxy_header.h"
#include "ring/ring_conn.h"
#include "stream/tcp_relay.h"

#include <stdlib.h>

struct pending_connect {
    struct list node;
    struct tcp_relay *relay;
    struct ring_conn_set *rings;
    struct backend_selection selection;
    struct caller caller;
    struct dial *dial;
    const struct endpoint *endpoint; /* of the latest dial, or nullptr */
    int error_code;                  /* of that dial, if it failed */
    uint8_t header[PROXY_HEADER_MAX];
    size_t header_len;
};

static struct loop *get_loop(const struct pending_connect *pending)
{
    return tcp_relay_get_info(pending->relay)->account->context->loop;
}

static void pending_connect_free(void *user)
{
    struct pending_connect *pending = user;
    backend_selection_deinit(&pending->selection);
    dial_cancel(pending->dial);
    backend_set_unref(pending->selection.set);
    list_remove(&pending->node);
    free(pending);
}

static void refuse_stream(struct pending_connect *pending)
{
    struct error text;
    struct mux_reset refusal =
        pending->endpoint != nullptr
            ? backend_make_dial_refusal(pending->endpoint, pending->error_code, &text)
            : backend_selection_make_refusal(&pending->selection, &text);
    tcp_relay_abort(pending->relay, &refusal);
}

static void on_dial_failed(struct pending_connect *pending, int error_code)
{
    struct backend_selection *selection = &pending->selection;
    pending->error_code = error_code;
    backend_selection_record_outcome(
        selection,
        backend_classify_dial_error(error_code, clock_now_ms() - selection->selected_ms));
    if (dial_is_local_error(error_code))
        refuse_stream(pending);
    else
        loop_run_or_queue_task(get_loop(pending), &selection->resume);
}

static void on_dial_done(void *user, int fd, int error_code)
{
    struct pending_connect *pending = user;
    struct tcp_relay *relay = pending->relay;
    struct ring_conn_set *rings = pending->rings;
    if (fd < 0) {
        on_dial_failed(pending, error_code);
        return;
    }
    backend_selection_record_outcome(&pending->selection, OUTCOME_SUCCESS);
    pending_connect_free(pending);
    const struct stream_info *info = tcp_relay_get_info(relay);
    account_record_open_latency(info->account, clock_now_us() - info->started_us);
    mux_stream_accept(tcp_relay_get_stream(relay));
    tcp_relay_attach_conn(relay, ring_conn_new(rings, info->account, fd, nullptr), false);
}

static void dial_next_backend(struct loop_task *task)
{
    struct pending_connect *pending = container_of(task, struct pending_connect, selection.resume);
    uint64_t now_ms = clock_now_ms();
    const struct backend *backend = nullptr;
    enum backend_selection_status status =
        backend_selection_pick_next(&pending->selection, now_ms, &backend);
    if (status == BACKEND_NONE)
        refuse_stream(pending);
    if (status != BACKEND_SELECTED)
        return;
    pending->endpoint = backend->endpoint;
    stream_info_set_address(tcp_relay_get_info(pending->relay), &backend->address);
    struct dial_params params = {.address = &backend->address,
                                 .caller = pending->caller,
                                 .header = cursor_from_bytes(pending->header, pending->header_len),
                                 .timeout_ms =
                                     backend_selection_get_timeout_ms(&pending->selection, now_ms)};
    dial_start(get_loop(pending)->base, &params, on_dial_done, pending, &pending->dial);
}

bool pending_connect_start(struct backend_set *backends, struct account *account,
                           struct ring_conn_set *rings, struct list *pending_list, struct mux *mux,
                           const struct caller *caller, const struct mux_open_params *open,
                           struct mux_reset *refusal)
{
    struct pending_connect *pending = malloc(sizeof *pending);
    if (pending == nullptr) {
        *refusal = mux_out_of_memory;
        account_record_reset(account, refusal);
        return false;
    }
    *pending = (struct pending_connect){
        .relay = tcp_relay_new(account, refusal), .rings = rings, .caller = *caller};
    if (pending->relay == nullptr) {
        free(pending);
        return false;
    }
    stream_info_set_client(tcp_relay_get_info(pending->relay), open->source);
    struct writer header = writer_from_buffer(pending->header, sizeof pending->header);
    if (backend_set_uses_proxy_protocol(backends))
        proxy_header_write(&header, &open->source, &open->destination);
    pending->header_len = header.len;
    backend_selection_init(&pending->selection, backend_set_ref(backends),
                           tcp_relay_get_info(pending->relay)->started_us / 1000,
                           dial_next_backend);
    list_append(pending_list, &pending->node);
    tcp_relay_wait_for_conn(pending->relay, pending_connect_free, pending);
    mux_stream_attach_incoming(tcp_relay_get_stream(pending->relay), mux, open);
    /* Subject to the loop's budget, since one message may open thousands of streams. */
    loop_run_or_queue_task(account->context->loop, &pending->selection.resume);
    return true;
}

void pending_connect_abort_all(struct list *pending_list)
{
    for (struct list *node; (node = list_pop(pending_list)) != nullptr;)
        tcp_relay_abort(container_of(node, struct pending_connect, node)->relay,
                        &(struct mux_reset){.reason = MUX_DRAINING});
}
