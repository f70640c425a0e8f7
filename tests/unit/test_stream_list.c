/* The stream list: wait reasons, pagination, filters, and resets by the operator. */
#include "admin/stream_page.h"
#include "http/call_metadata.h"
#include "http/session/headers.h"
#include "stream/tcp_relay.h"
#include "support/allocations.h"
#include "support/check.h"
#include "support/fake_conn.h"
#include "support/mux_fixture.h"
#include "support/virtual_clock.h"

#include <stdlib.h>

#include <stdio.h>

constexpr int STREAM_COUNT = 900;
#define TRACE "4bf92f3577b34da6a3ce929d0e0e4736"

struct stream_list_side {
    struct fake_conn fake;
    struct account *account;
    struct tcp_relay *relay;
};

static struct mux_fixture fixture;
static struct stream_list_side client, backend;
static bool refusing;
static struct stream_query query;
static struct stream_page page;

static bool on_open(const struct mux_open_params *, struct mux_reset *refusal)
{
    *refusal = (struct mux_reset){.reason = MUX_BACKEND_DOWN};
    if (refusing)
        return false;
    backend.relay = tcp_relay_new(backend.account, refusal);
    mux_stream_attach(tcp_relay_get_stream(backend.relay), fixture.responder);
    return true;
}

static int setup_test(void **)
{
    mux_fixture_start(&fixture, on_open);
    refusing = false;
    client = (struct stream_list_side){.account = mux_fixture_create_account(&fixture, "route")};
    backend = (struct stream_list_side){.account = mux_fixture_create_account(&fixture, "service")};
    fake_conn_init(&client.fake);
    fake_conn_init(&backend.fake);
    page.count = 0;
    return 0;
}

static int teardown_test(void **)
{
    stream_page_deinit(&page);
    tcp_relay_abort_all(&fixture.context, &(struct mux_reset){.reason = MUX_LOCAL_RESET});
    mux_fixture_stop(&fixture);
    account_unref(client.account);
    account_unref(backend.account);
    fake_conn_deinit(&client.fake);
    fake_conn_deinit(&backend.fake);
    return 0;
}

static void begin_page(const char *text, const struct mux_reset *reset)
{
    struct error err;
    stream_page_deinit(&page);
    if (!stream_query_parse(text, &query, &err))
        fail_msg("%s", err.text);
    stream_page_init(&page, &query, reset);
}

static void finish_page(void)
{
    while (stream_page_fill(&page, &fixture.context.registry, 0))
        continue;
}

static size_t count_matches(const char *text)
{
    begin_page(text, nullptr);
    finish_page();
    return page.match_count;
}

static const struct stream_report *get_only_report(const char *text)
{
    assert_int_equal(count_matches(text), 1);
    return &page.rows[0]->report;
}

static void assert_route_waits(const char *name)
{
    mux_fixture_run(&fixture, 0);
    assert_string_equal(stream_wait_get_name(get_only_report("route=test")->wait), name);
}

static void assert_both_wait(const char *name)
{
    assert_route_waits(name);
    assert_string_equal(stream_wait_get_name(get_only_report("service=test")->wait), name);
}

static void ignore_refusal(struct mux_retry *, const struct mux_reset *)
{
}

static void ignore_done(struct mux_retry *, bool)
{
}

static void accept_client(void)
{
    static struct mux_retry retry;
    struct mux_reset refusal;
    retry = (struct mux_retry){.on_refused = ignore_refusal, .on_done = ignore_done};
    client.relay = tcp_relay_new(client.account, &refusal);
    assert_true(tcp_relay_attach_conn(client.relay, &client.fake.base, true));
    tcp_relay_get_stream(client.relay)->retry = &retry;
}

static void open_on_link(void)
{
    mux_fixture_open_stream(&fixture, tcp_relay_get_stream(client.relay),
                            &(struct mux_open_params){.service = "test"});
    mux_fixture_run(&fixture, 0);
}

static void connect_backend(void)
{
    mux_stream_accept(tcp_relay_get_stream(backend.relay));
    assert_true(tcp_relay_attach_conn(backend.relay, &backend.fake.base, false));
    mux_fixture_run(&fixture, 0);
}

static void connect_both(void)
{
    accept_client();
    open_on_link();
    connect_backend();
}

static void send_bytes(struct stream_list_side *side, size_t len)
{
    static const uint8_t bytes[MIB(1)];
    fake_conn_push_input(&side->fake, bytes, len);
    mux_fixture_run(&fixture, 0);
}

static void send_eof(struct stream_list_side *side)
{
    side->fake.input_eof = true;
    fake_conn_notify(&side->fake, LOCAL_READABLE);
}

static void stream_keeps_its_id_across_a_retry_and_reports_each_wait_reason(void **)
{
    accept_client();
    assert_route_waits("link_up");
    uint64_t global_id = get_only_report("")->global_id;
    refusing = true;
    open_on_link();
    assert_route_waits("retry");

    refusing = false;
    mux_fixture_drop_link(&fixture);
    mux_fixture_create_link(&fixture);
    open_on_link();
    assert_both_wait("backend_connect");
    assert_int_equal(get_only_report("route=test")->global_id, global_id);
    assert_int_equal(get_only_report("service=test")->global_id, global_id);
    assert_null(get_only_report("service=test")->local_transport);

    connect_backend();
    assert_both_wait("either_send");
    send_bytes(&client, 1);
    assert_both_wait("backend_send");
    send_bytes(&backend, 1);
    assert_both_wait("client_send");
    send_eof(&client);
    assert_both_wait("backend_close");
}

static void both_proxies_report_the_stalled_reader(void **)
{
    connect_both();
    backend.fake.write_capacity = 0;
    send_bytes(&client, MIB(1));
    assert_both_wait("backend_read");
    client.fake.write_capacity = 0;
    send_bytes(&backend, MIB(1));
    assert_both_wait("both_read");
    backend.fake.write_capacity = SIZE_MAX;
    fake_conn_notify(&backend.fake, LOCAL_WRITABLE);
    assert_both_wait("client_read");
}

static void stream_reports_a_full_link_and_a_pending_client_close(void **)
{
    connect_both();
    fixture.stalled = true;
    send_bytes(&client, 1);
    assert_route_waits("link_room");
    fixture.stalled = false;
    send_eof(&backend);
    assert_both_wait("client_close");
}

static void age_and_idle_time_are_independent(void **)
{
    connect_both();
    virtual_clock_advance(120000);
    assert_int_equal(count_matches("min_quiet=2m"), 2);
    send_bytes(&client, 1);
    virtual_clock_advance(5000);
    assert_int_equal(get_only_report("route=test")->idle_s, 5);
    assert_int_equal(count_matches("min_quiet=6") + count_matches("min_age=1h"), 0);
    assert_int_equal(count_matches("min_quiet=5s&min_age=125"), 2);
}

static void operator_reset_does_not_wait_for_a_stalled_reader(void **)
{
    char text[64];
    connect_both();
    backend.fake.write_capacity = 0;
    send_bytes(&client, 100);
    send_eof(&client);
    mux_fixture_run(&fixture, 0);
    snprintf(text, sizeof text, "route=test&id=%s",
             stream_format_global_id(get_only_report("route=test")->global_id).text);
    begin_page(text, &(struct mux_reset){.reason = MUX_OPERATOR});
    finish_page();
    mux_fixture_run(&fixture, 0);
    for (struct stream_list_side *side = &client; side != nullptr;
         side = side == &client ? &backend : nullptr) {
        assert_int_equal(side->fake.close_state, FAKE_ABORTED);
        assert_one_reset(&side->account->stats, MUX_OPERATOR);
    }
    assert_int_equal(count_matches(""), 0);
}

static struct tcp_relay *create_relay(void)
{
    struct mux_reset refusal;
    struct tcp_relay *relay = tcp_relay_new(client.account, &refusal);
    assert_non_null(relay);
    return relay;
}

static void close_relay(struct tcp_relay **relay)
{
    if (*relay != nullptr)
        tcp_relay_abort(*relay, &(struct mux_reset){.reason = MUX_LOCAL_RESET});
    *relay = nullptr;
}

/* Groups of seven streams share a start time, and some streams close between any two batches. */
static void pagination_lists_each_open_stream_once_while_others_close(void **)
{
    static struct tcp_relay *relays[STREAM_COUNT];
    static unsigned seen[STREAM_COUNT];
    for (size_t i = 0; i < STREAM_COUNT; i++) {
        virtual_clock_advance(i % 7 == 0);
        relays[i] = create_relay();
        stream_info_set_client(tcp_relay_get_info(relays[i]),
                               (struct ip_port){.ip_len = 4, .port = (uint16_t)i});
    }
    char text[64] = "limit=50";
    size_t page_count = 0;
    do {
        begin_page(text, nullptr);
        for (size_t steps = 1; stream_page_fill(&page, &fixture.context.registry, 0); steps++) {
            assert_true(page.match_count <= steps * STREAM_PAGE_BATCH_SIZE);
            struct list *next = fixture.context.registry.iterators[STREAM_ITERATOR_ADMIN];
            if (next != &fixture.context.registry.streams)
                close_relay(&relays[container_of(next, struct stream_info, node)->client.port]);
        }
        for (size_t i = 0; i < page.count; i++)
            seen[address_get_port(&page.rows[i]->report.client)]++;
        const struct stream_report *last = &page.rows[page.count - 1]->report;
        snprintf(text, sizeof text, "limit=50&after=%s",
                 stream_position_format(stream_position_from_report(last)).text);
        close_relay(&relays[address_get_port(&last->client)]);
        close_relay(&relays[page_count++]);
    } while (page.has_more);
    for (size_t i = 0; i < STREAM_COUNT; i++)
        assert_in_range(seen[i], relays[i] != nullptr, 1);
    assert_true(page_count > STREAM_COUNT / 60);
}

static void page_omits_streams_opened_after_it_was_created(void **)
{
    create_relay();
    begin_page("", nullptr);
    virtual_clock_advance(1);
    create_relay();
    finish_page();
    assert_int_equal(page.match_count, 1);
    assert_false(page.has_more);
}

static void page_reports_allocation_failure(void **)
{
    connect_both();
    begin_page("", nullptr);
    allocations_fail_after(0);
    finish_page();
    assert_true(page.failed);
}

static void addresses_match_whole_by_host_or_by_port(void **)
{
    static const uint8_t v4[4] = {10, 0, 0, 12};
    static const uint8_t v6[16] = {[15] = 1};
    connect_both();
    stream_info_set_client(tcp_relay_get_info(client.relay),
                           ip_port_from_bytes(v4, sizeof v4, 4000));
    struct address address = address_from_ip(v6, sizeof v6, 80);
    stream_info_set_address(tcp_relay_get_info(backend.relay), &address);
    tcp_relay_get_info(backend.relay)->source_port = 5000;
    static const char *const hits[] = {"client=10.0.0.12:4000", "client=10.0.0.12",
                                       "client=:4000",          "backend=[::1]:80",
                                       "backend=::1",           "backend=[::1]",
                                       "backend=:5000",         "waits_for=either&route=test"};
    static const char *const misses[] = {"client=10.0.0.1",    "client=:400", "client=unknown",
                                         "backend=:0",         "route=tes",   "peer=a",
                                         "method=/",           "trace_id=0",  "waits_for=client",
                                         "id=0000000000000001"};
    for (size_t i = 0; i < COUNT_OF(hits); i++)
        assert_int_equal(count_matches(hits[i]), 1);
    for (size_t i = 0; i < COUNT_OF(misses); i++)
        assert_int_equal(count_matches(misses[i]), 0);
}

static void invalid_queries_are_rejected(void **)
{
    static const char *const queries[] = {"nothing=1",
                                          "route",
                                          "route=",
                                          "id=12",
                                          "id=",
                                          "id=0000000000000000",
                                          "id=00000000000000001",
                                          "limit=0",
                                          "limit=1001",
                                          "limit=-1",
                                          "after=1",
                                          "after=1-",
                                          "after=1-2-",
                                          "min_age=1d",
                                          "min_age=9999999999",
                                          "waits_for=godot"};
    struct error err;
    for (size_t i = 0; i < COUNT_OF(queries); i++)
        if (stream_query_parse(queries[i], &query, &err))
            fail_msg("the query %s was accepted", queries[i]);
}

static void assert_call_metadata(const char *path, const char *field, const char *value,
                                 const char *method, const char *trace)
{
    struct buffer list = {};
    struct h2_call_metadata metadata = {};
    h2_headers_append_text(&list, ":method", "GET");
    h2_headers_append_text(&list, ":path", path);
    h2_headers_append_text(&list, field, value);
    struct h2_header_list headers;
    assert_true(h2_header_list_parse(&headers, cursor_from_bytes(list.data, list.len)));
    h2_call_metadata_record_request(&metadata, &headers, false);
    assert_string_equal(metadata.method, method);
    assert_string_equal(metadata.trace_id != nullptr ? metadata.trace_id : "", trace);
    free(metadata.method);
    buffer_free(&list);
}

static void call_metadata_omits_the_query_string_and_invalid_trace_ids(void **)
{
    assert_call_metadata("/a?key=secret", "traceparent", "00-" TRACE "-00f067aa0ba902b7-01",
                         "GET /a", TRACE);
    assert_call_metadata("/", "b3", TRACE "-00f067aa0ba902b7-1", "GET /", TRACE);
    assert_call_metadata("/", "x-b3-traceid", "00f067aa0ba902b7", "GET /", "00f067aa0ba902b7");
    assert_call_metadata("/", "traceparent", "00-" TRACE, "GET /", "");
    assert_call_metadata("/", "traceparent", "00-" TRACE "000f067aa0ba902b7-01", "GET /", "");
    assert_call_metadata("/", "b3", "0000000000000000", "GET /", "");
    assert_call_metadata("/", "b3", "00f067aa0ba902b\"", "GET /", "");

    char path[2 * H2_CALL_METHOD_MAX] = "";
    char method[H2_CALL_METHOD_MAX + 2] = "GET ";
    memset(path, '/', sizeof path - 1);
    memset(method + strlen("GET "), '/', H2_CALL_METHOD_MAX - strlen("GET"));
    assert_call_metadata(path, "a", "b", method, "");
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, setup_test, teardown_test)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(stream_keeps_its_id_across_a_retry_and_reports_each_wait_reason),
        TEST(both_proxies_report_the_stalled_reader),
        TEST(stream_reports_a_full_link_and_a_pending_client_close),
        TEST(age_and_idle_time_are_independent),
        TEST(operator_reset_does_not_wait_for_a_stalled_reader),
        TEST(pagination_lists_each_open_stream_once_while_others_close),
        TEST(page_omits_streams_opened_after_it_was_created),
        TEST(page_reports_allocation_failure),
        TEST(addresses_match_whole_by_host_or_by_port),
        cmocka_unit_test(invalid_queries_are_rejected),
        cmocka_unit_test(call_metadata_omits_the_query_string_and_invalid_trace_ids),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
