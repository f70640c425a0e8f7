#include "clients.h"

#include "support/check.h"

static const struct sim_bottleneck *active_bottleneck;

size_t client_get_request_bytes(enum sim_client_kind kind)
{
    static const size_t sizes[CLIENT_KIND_COUNT] = {
        [CLIENT_SMALL] = KIB(4), [CLIENT_LARGE] = 20000, [CLIENT_TINY] = 1};
    return sizes[kind];
}

static struct sim_client_end *client_end_from_stream(struct mux_stream *stream)
{
    return container_of(stream, struct sim_client_end, stream);
}

static void write_more(struct sim_client_end *end, uint64_t len)
{
    end->unsent = len;
    mux_stream_schedule(&end->stream);
}

static void start_request(struct sim_client *client)
{
    size_t len = client_get_request_bytes(client->kind);
    write_more(&client->ends[client->kind == CLIENT_DOWNLOAD], len > 0 ? len : UINT64_MAX);
}

static void record_progress(struct sim_client *client)
{
    client->max_wait_ns =
        max(client->max_wait_ns, active_bottleneck->now_ns - client->last_progress_ns);
    client->last_progress_ns = active_bottleneck->now_ns;
}

static void on_payload_request(struct mux_stream *stream, struct mux_payload_request *request)
{
    struct sim_client_end *end = client_end_from_stream(stream);
    if (end->client->is_paused)
        return;
    request->len = (size_t)min(request->data_capacity, end->unsent);
    end->unsent -= request->len;
    request->has_more = end->unsent > 0;
}

static void on_data(struct mux_stream *stream, const uint8_t *, size_t len, bool)
{
    struct sim_client_end *end = client_end_from_stream(stream);
    struct sim_client *client = end->client;
    size_t request_bytes = client_get_request_bytes(client->kind);
    mux_stream_mark_consumed(stream, len);
    end->received += len;
    client->received_bytes += len;
    if (request_bytes == 0) {
        record_progress(client);
    } else if (end == &client->ends[0]) {
        record_progress(client);
        start_request(client);
    } else if (end->received % request_bytes == 0) {
        write_more(end, 1);
    }
}

static void on_reset(struct mux_stream *stream, const struct mux_reset *reset)
{
    assert_int_equal(reset->reason, MUX_LINK_LOST);
    mux_stream_close(stream, nullptr);
}

static bool on_open(struct sim_bottleneck *bottleneck, const struct mux_open_params *)
{
    struct sim_clients *clients = container_of(bottleneck, struct sim_clients, bottleneck);
    struct mux_stream *stream = &clients->all[clients->attached_count++].ends[1].stream;
    mux_stream_attach(stream, link_get_mux(bottleneck->endpoints[1].link));
    mux_stream_accept(stream);
    return true;
}

void clients_start(struct sim_clients *clients, const struct bottleneck_params *params)
{
    clients->count = clients->attached_count = 0;
    active_bottleneck = &clients->bottleneck;
    bottleneck_start(&clients->bottleneck, params, on_open);
}

void clients_add(struct sim_clients *clients, enum sim_client_kind kind, size_t count)
{
    static const struct mux_stream_events events = {
        .on_payload_request = on_payload_request, .on_data = on_data, .on_reset = on_reset};
    assert_true(clients->count + count <= CLIENTS_MAX);
    for (; count > 0; count--) {
        struct sim_client *client = &clients->all[clients->count++];
        *client = (struct sim_client){.kind = kind,
                                      .ends = {{.client = client}, {.client = client}},
                                      .last_progress_ns = active_bottleneck->now_ns};
        mux_stream_init(&client->ends[0].stream, &events);
        mux_stream_init(&client->ends[1].stream, &events);
        assert_true(mux_stream_open(&client->ends[0].stream,
                                    link_get_mux(active_bottleneck->endpoints[0].link),
                                    &(struct mux_open_params){}));
        start_request(client);
    }
}

void clients_measure(struct sim_clients *clients, uint64_t ns)
{
    struct sim_client *end = clients->all + clients->count;
    for (struct sim_client *client = clients->all; client < end; client++) {
        client->received_bytes = client->max_wait_ns = 0;
        client->last_progress_ns = active_bottleneck->now_ns;
    }
    bottleneck_run(&clients->bottleneck, ns);
    for (struct sim_client *client = clients->all; client < end; client++)
        record_progress(client); /* counts a wait that is still in progress */
}

struct sim_client_stats clients_get_stats(const struct sim_clients *clients,
                                          enum sim_client_kind kind)
{
    struct sim_client_stats stats = {.min_bytes = UINT64_MAX};
    for (const struct sim_client *client = clients->all; client < clients->all + clients->count;
         client++) {
        if (client->kind != kind || client->is_paused)
            continue;
        stats.count++;
        stats.total_bytes += client->received_bytes;
        stats.min_bytes = min(stats.min_bytes, client->received_bytes);
        stats.max_bytes = max(stats.max_bytes, client->received_bytes);
        stats.max_wait_ns = max(stats.max_wait_ns, client->max_wait_ns);
    }
    return stats;
}

void clients_set_paused(struct sim_clients *clients, bool is_paused)
{
    for (struct sim_client *client = clients->all; client < clients->all + clients->count;
         client++) {
        client->is_paused = is_paused;
        mux_stream_schedule(&client->ends[0].stream);
        mux_stream_schedule(&client->ends[1].stream);
    }
}
