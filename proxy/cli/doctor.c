/* cli/doctor.c: the doctor command, which tests the credentials, transports, peers and services. It
 * prints each result as a text line, or all of them as one JSON object. */
#include "admin/json.h"
#include "base/resource_limits.h"
#include "base/string_util.h"
#include "cli/commands.h"
#include "cli/link_test.h"
#include "config/capture_rules.h"
#include "peer/peer_set.h"
#include "rdma/self_test.h"
#include "server/worker/process_state.h"
#include "transport/self_test.h"
#include "transport/shm.h"

#include <event2/event.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/utsname.h>
#include <time.h>

/* The prefixes of text lines. Only a result that prevents RDMA or breaks a route has TAG_FAIL. */
constexpr char TAG_OK[] = "ok  ";
constexpr char TAG_INFO[] = "note";
constexpr char TAG_FAIL[] = "FAIL";
constexpr char TAG_CONTINUATION[] = "    ";

struct tested_peer {
    struct address address;
    uint64_t identity_hash; /* of the expected identity, whose text may be temporary */
    bool is_reachable, has_transport;
    enum transport_kind transport; /* one that works */
};

struct doctor_run {
    struct loop loop;
    const struct config *config;
    struct process_state *process;
    bool is_json;
    struct buffer json_text;
    struct buffer services_json; /* the elements of "services", which follows "peers" */
    struct buffer tested_peers;  /* of struct tested_peer */
    bool has_rdma, rdma_works;
    bool has_unreachable_peer; /* fails the run, but does not clear `rdma_works` */
    bool has_unusable_service; /* likewise */
};

PRINTF_LIKE(3, 4)
static void print_line(const struct doctor_run *run, const char *tag, const char *format, ...)
{
    if (run->is_json)
        return;
    char text[3 * ERROR_TEXT_SIZE];
    struct buffer line = {};
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    string_append_printable(&line, text);
    printf("%s %s\n", tag, buffer_get_string(&line));
    fflush(stdout);
    buffer_free(&line);
}

static void open_check(struct buffer *out, const char *name, const char *failure)
{
    json_open(out, name, '{');
    json_add_bool(out, "works", failure == nullptr);
    json_add_string(out, "failure", failure);
}

static void add_first_attempt_failure(struct buffer *out, const struct error *failure)
{
    json_add_string(out, "first_attempt_failure",
                    failure->text[0] != '\0' ? failure->text : nullptr);
}

static void print_first_attempt_failure(const struct doctor_run *run, const char *prefix,
                                        const struct error *failure)
{
    if (failure->text[0] != '\0')
        print_line(run, TAG_INFO, "%s: the first attempt failed: %s", prefix, failure->text);
}

static void add_device(struct buffer *out, const struct transport_device_report *device)
{
    json_open(out, "card", '{');
    json_add_string(out, "device", device->device);
    json_add_string(out, "fabric", device->fabric);
    json_add_number(out, "port", device->port);
    json_add_number(out, "gid_index", device->gid_index);
    json_add_string(out, "gid", device->gid);
    json_add_number(out, "pkey", device->pkey);
    json_add_number(out, "speed_mbit", device->speed_mbit);
    json_add_number(out, "mtu", device->mtu_bytes);
    json_add_number(out, "dscp", device->dscp);
    json_add_number(out, "service_level", device->service_level);
    json_add_number(out, "inline_bytes", device->inline_bytes);
    json_add_number(out, "vendor_id", device->model.vendor_id);
    json_add_number(out, "part_id", device->model.part_id);
    json_add_string(out, "firmware", device->model.firmware);
    json_add_string(out, "provider", device->model.provider);
    json_add_string(out, "provider_version", device->model.provider_version);
    buffer_printf(out, "}");
}

static void print_device(const struct doctor_run *run, const char *tag, const char *prefix,
                         const struct transport_device_report *device)
{
    char partition[32] = "";
    if (device->pkey != 0)
        snprintf(partition, sizeof partition, ", pkey 0x%04x", device->pkey);
    print_line(run, tag,
               "%s%s port %u, %s, GID %u (%s)%s, %g Gbit/s, MTU %u, DSCP %u, service level %u",
               prefix, device->device, device->port, device->fabric, device->gid_index, device->gid,
               partition, device->speed_mbit / 1000.0, device->mtu_bytes, device->dscp,
               device->service_level);
}

static void check_credentials(struct doctor_run *run)
{
    const struct config_proxy *proxy = &run->config->proxy;
    struct validity validity = {};
    struct error failure;
    if (proxy->cert_file != nullptr)
        validity = credentials_get_validity(run->process->peer.credentials);
    bool valid = proxy->cert_file == nullptr || validity_includes(&validity, time(nullptr));
    error_set(&failure, 0, "the certificate is valid only from %s to %s",
              validity_format_time(validity.not_before).text,
              validity_format_time(validity.not_after).text);
    const char *reason = valid ? nullptr : failure.text;
    run->rdma_works &= valid;

    struct buffer *out = &run->json_text;
    bool secret = proxy->secret_file != nullptr;
    bool certificate = proxy->cert_file != nullptr;
    struct validity_text expiry = validity_format_time(validity.not_after);
    open_check(out, "credentials", reason);
    json_add_bool(out, "secret", secret);
    json_add_string(out, "certificate_expires", certificate ? expiry.text : nullptr);
    buffer_printf(out, "}");

    if (reason != nullptr)
        print_line(run, TAG_FAIL, "credentials: %s", reason);
    else if (certificate)
        print_line(run, TAG_OK, "credentials: %sa certificate that is valid until %s",
                   secret ? "a secret, and " : "", expiry.text);
    else if (secret)
        print_line(run, TAG_OK, "credentials: a secret");
    else
        print_line(run, TAG_INFO, "credentials: none, so links are not authenticated or encrypted");
}

static void check_shm(struct doctor_run *run)
{
    struct transport_driver *driver = shm_driver_new(run->process->shm_directory);
    struct transport_self_test_params test = {.initiator_driver = driver,
                                              .responder_driver = driver};
    struct error failure;
    bool works = transport_run_self_test(&run->loop, &test, &failure);
    if (driver != nullptr)
        driver->destroy(driver);
    open_check(&run->json_text, "shm", works ? nullptr : failure.text);
    buffer_printf(&run->json_text, "}");
    print_line(run, works ? TAG_OK : TAG_INFO, "shm: %s",
               works ? "the loopback self-test passed" : failure.text);
}

static void check_rdma(struct doctor_run *run)
{
    const struct process_state *process = run->process;
    struct rdma_self_test_result test = {};
    struct error failure;
    run->has_rdma =
        rdma_run_self_test(&run->loop, &process->peer.rdma, process->pinned.limit, &test, &failure);
    bool works = run->has_rdma;
    if (works && !transport_order_has(&process->peer.transports, TRANSPORT_RDMA))
        works = error_set(&failure, 0, "transport in [proxy] leaves out rdma; add it, or use auto");
    run->rdma_works &= works;

    struct buffer *out = &run->json_text;
    const struct device_info *model = &test.device.model;
    open_check(out, "rdma", works ? nullptr : failure.text);
    json_add_number(out, "pinned_limit_bytes", process->pinned.limit);
    if (!works) {
        print_line(run, TAG_FAIL, "%s", failure.text);
    } else {
        json_add_number(out, "first_link_pinned_bytes", test.pinned_bytes);
        add_first_attempt_failure(out, &test.first_attempt_failure);
        add_device(out, &test.device);
        print_first_attempt_failure(run, "rdma", &test.first_attempt_failure);
        print_device(run, TAG_OK, "rdma: ", &test.device);
        print_line(run, TAG_CONTINUATION,
                   "device %04x:%04x, firmware %s, provider %s of rdma-core %s", model->vendor_id,
                   model->part_id, model->firmware[0] != '\0' ? model->firmware : "none",
                   model->provider, model->provider_version);
        print_line(run, TAG_CONTINUATION, "a first link pins %zu of %zu KiB",
                   test.pinned_bytes / 1024, process->pinned.limit / 1024);
    }
    buffer_printf(out, "}");
}

static void add_link_test(struct buffer *out, const struct link_test *test)
{
    open_check(out, transport_kind_get_name(test->transport),
               test->works ? nullptr : test->failure.text);
    if (test->works) {
        add_first_attempt_failure(out, &test->first_attempt_failure);
        json_add_bool(out, "encrypted", test->link.encrypted);
        json_add_number(out, "round_trip_ns", test->round_trip_ns);
        json_add_number(out, "bytes_per_second", test->bytes_per_second);
    }
    if (test->link.device.fabric != nullptr) {
        add_device(out, &test->link.device);
        json_open(out, "shapes", '[');
        for (size_t i = 0; i < LINK_TEST_SIZE_COUNT && test->size_names[i] != nullptr; i++)
            json_add_string(out, nullptr, test->size_names[i]);
        buffer_printf(out, "]");
    }
    buffer_printf(out, "}");
}

static void print_link_test(const struct doctor_run *run, const char *prefix,
                            const struct link_test *test)
{
    bool rdma = test->transport == TRANSPORT_RDMA;
    if (!test->works) {
        /* A link's failure reason already starts with the transport's name. */
        const char *name = transport_kind_get_name(test->transport);
        bool has_name = strncmp(test->failure.text, name, strlen(name)) == 0;
        print_line(run, rdma ? TAG_FAIL : TAG_INFO, "%s: %s%s%s", prefix, has_name ? "" : name,
                   has_name ? "" : ": ", test->failure.text);
        return;
    }
    print_first_attempt_failure(run, prefix, &test->first_attempt_failure);
    print_line(run, TAG_OK, "%s: %-4s round trip %8.1f us, %8.2f Gbit/s%s", prefix,
               transport_kind_get_name(test->transport), (double)test->round_trip_ns / 1e3,
               (double)test->bytes_per_second * 8 / 1e9, test->link.encrypted ? ", encrypted" : "");
    if (!rdma)
        return;
    struct buffer size_names = {};
    for (size_t i = 0; i < LINK_TEST_SIZE_COUNT && test->size_names[i] != nullptr; i++)
        buffer_printf(&size_names, "%s%s", i > 0 ? ", " : "", test->size_names[i]);
    print_device(run, TAG_CONTINUATION, "over ", &test->link.device);
    print_line(run, TAG_CONTINUATION, "message sizes delivered: %s",
               buffer_get_string(&size_names));
    buffer_free(&size_names);
}

/* For an unreachable peer, `count` is 0 and `failure` is set. */
static void report_peer(struct doctor_run *run, const char *route, const char *address,
                        const struct link_test *tests, size_t count, const char *failure)
{
    run->has_unreachable_peer |= failure != nullptr;
    struct buffer *out = &run->json_text;
    const struct link_report *link = count > 0 ? &tests[0].link : nullptr;
    const char *identity =
        link != nullptr && link->identity.names[0] != '\0' ? link->identity.names : nullptr;
    struct error prefix;
    error_set(&prefix, 0, "route %s, peer %s", route, address);
    open_check(out, nullptr, failure);
    json_add_string(out, "route", route);
    json_add_string(out, "address", address);
    json_add_string(out, "name", link != nullptr ? link->peer : nullptr);
    json_add_string(out, "identity", identity);
    if (link == nullptr)
        print_line(run, TAG_FAIL, "%s: %s", prefix.text, failure);
    else
        print_line(run, TAG_OK, "%s: %s answers%s%s", prefix.text, link->peer,
                   identity != nullptr ? " as " : "", identity != nullptr ? identity : "");
    for (size_t i = 0; i < count; i++) {
        add_link_test(out, &tests[i]);
        print_link_test(run, prefix.text, &tests[i]);
    }
    buffer_printf(out, "}");
}

static void report_service(struct doctor_run *run, const char *route, const char *address,
                           const struct service_query *query)
{
    static const struct {
        const char *name, *hint;
    } results[] = {
        [SERVICE_QUERY_UNDETERMINED] = {"undetermined", "the service was not checked"},
        [SERVICE_QUERY_OFFERED] = {"offered", nullptr},
        [SERVICE_QUERY_MISSING] = {"missing",
                                   "set the route's service to a [service NAME] of the peer"},
        [SERVICE_QUERY_DENIED] = {"denied", "add this proxy's identity to the service's allow"},
    };
    bool is_offered = query->result == SERVICE_QUERY_OFFERED;
    bool is_unusable = !is_offered && query->result != SERVICE_QUERY_UNDETERMINED;
    run->has_unusable_service |= is_unusable;
    struct buffer *out = &run->services_json;
    json_open(out, nullptr, '{');
    json_add_string(out, "route", route);
    json_add_string(out, "address", address);
    json_add_string(out, "service", query->service);
    json_add_string(out, "result", results[query->result].name);
    json_add_string(out, "cause", is_offered ? nullptr : query->cause.text);
    buffer_printf(out, "}");
    if (is_offered)
        print_line(run, TAG_OK, "route %s, peer %s: offers service '%s'", route, address,
                   query->service);
    else
        print_line(run, is_unusable ? TAG_FAIL : TAG_INFO, "route %s, peer %s: %s; %s", route,
                   address, query->cause.text, results[query->result].hint);
}

static void test_transports(struct doctor_run *run, const char *route,
                            const struct link_test_peer *peer, struct tested_peer *result)
{
    static const enum transport_kind kinds[] = {TRANSPORT_SHM, TRANSPORT_RDMA, TRANSPORT_TCP};
    struct address_text address = address_format(&peer->address);
    struct link_test tests[COUNT_OF(kinds)];
    size_t count = 0;
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        if (kinds[i] == TRANSPORT_RDMA && !run->has_rdma)
            continue;
        struct link_test *test = &tests[count++];
        link_test_execute(test, &run->loop, &run->process->peer, peer, kinds[i]);
        if (!test->reached) {
            report_peer(run, route, address.text, nullptr, 0, test->failure.text);
            return;
        }
        run->rdma_works &= test->works || kinds[i] != TRANSPORT_RDMA;
        result->has_transport |= test->works;
        if (test->works)
            result->transport = kinds[i];
    }
    result->is_reachable = true;
    report_peer(run, route, address.text, tests, count, nullptr);
}

/* Reuses the result if `peer` has been tested for another route. */
static struct tested_peer check_peer(struct doctor_run *run, const char *route,
                                     const struct link_test_peer *peer)
{
    struct tested_peer result = {.address = peer->address,
                                 .identity_hash = hash_string(HASH_SEED, peer->identity)};
    const struct tested_peer *tested = (const void *)run->tested_peers.data;
    for (size_t i = 0; i < run->tested_peers.len / sizeof *tested; i++)
        if (address_equal(&tested[i].address, &result.address) &&
            tested[i].identity_hash == result.identity_hash)
            return tested[i];
    test_transports(run, route, peer, &result);
    buffer_append(&run->tested_peers, &result, sizeof result);
    return result;
}

static void check_peer_and_service(struct doctor_run *run, const struct config_route *route,
                                   const struct link_test_peer *peer)
{
    struct tested_peer tested = check_peer(run, route->name, peer);
    if (!tested.is_reachable)
        return;
    struct service_query query = {.service = route->service};
    if (tested.has_transport)
        link_test_query_service(&query, &run->loop, &run->process->peer, peer, tested.transport);
    else
        error_set(&query.cause, 0, "no transport works");
    report_service(run, route->name, address_format(&peer->address).text, &query);
}

static void on_resolved(struct resolver_watch *)
{
}

static void check_peer_endpoint(struct doctor_run *run, const struct config_route *route,
                                const struct endpoint *endpoint)
{
    struct resolver resolver;
    struct resolver_watch watch;
    struct address_text text = endpoint_format(endpoint);
    resolver_init(&resolver, run->loop.base, UINT32_MAX);
    if (!resolver_add_watch(&resolver, endpoint, &watch, on_resolved)) {
        report_peer(run, route->name, text.text, nullptr, 0, "out of memory");
        return;
    }
    const struct resolver_answer *resolved = resolver_get_answer(&watch);
    while (!resolved->is_resolved)
        loop_run_iteration(&run->loop);
    if (resolved->count == 0)
        report_peer(run, route->name, text.text, nullptr, 0, resolved->failure.text);
    for (size_t i = 0; i < resolved->count; i++) {
        struct link_test_peer peer = {
            resolved->addresses[i],
            peer_set_get_expected_identity(&run->process->peer, route->peer_identity, endpoint)};
        check_peer_and_service(run, route, &peer);
    }
    resolver_remove_watch(&watch);
}

/* With peer_port, the peers are known only for the captures that are single addresses. */
static void check_captured_peer(struct doctor_run *run, const struct config_route *route,
                                const struct address_range *range)
{
    struct endpoint peer = endpoint_from_ip_address(&range->base);
    peer.port = (uint16_t)route->peer_port;
    if (capture_has_multiple_addresses(range)) {
        char address[ADDRESS_TEXT_SIZE];
        struct service_query query = {.service = route->service};
        snprintf(address, sizeof address, "%s/%u", peer.host, range->prefix_bits);
        error_set(&query.cause, 0, "the peers in a range are not dialled");
        report_service(run, route->name, address, &query);
    } else if (!capture_is_listener_address(&route->listen, &range->base)) {
        check_peer_endpoint(run, route, &peer);
    }
}

static void check_route(struct doctor_run *run, const struct config_route *route)
{
    for (size_t i = 0; i < route->peers.count; i++)
        check_peer_endpoint(run, route, &route->peers.items[i]);
    for (size_t i = 0; route->peer_port != 0 && i < route->captures.count; i++)
        check_captured_peer(run, route, &route->captures.items[i]);
}

static const char *get_rdma_summary(const struct doctor_run *run)
{
    if (!run->rdma_works)
        return "RDMA will not work; links use their next transport, if one is listed.";
    if (run->has_unreachable_peer)
        return "RDMA can be set up here, but a peer was unreachable, so it is untested with that "
               "peer.";
    if (run->tested_peers.len > 0)
        return "RDMA works.";
    return "RDMA can be set up here. An active port does not prove connectivity: to transfer\n"
           "data, give doctor a file with a route to a peer.";
}

static int run_checks(const struct config *config, struct process_state *process, bool json)
{
    struct doctor_run run = {
        .config = config, .process = process, .is_json = json, .rdma_works = true};
    loop_init(&run.loop, event_base_new(), 0);
    if (run.loop.base == nullptr) {
        fputs("sidelane doctor: cannot start the event loop\n", stderr);
        return EXIT_FAILED;
    }
    struct buffer *out = &run.json_text;
    struct utsname system = {};
    (void)uname(&system);
    json_open(out, nullptr, '{');
    json_add_string(out, "version", SIDELANE_VERSION);
    json_add_string(out, "kernel", system.release);
    json_add_string(out, "machine", system.machine);
    check_credentials(&run);
    check_shm(&run);
    check_rdma(&run);
    json_open(out, "peers", '[');
    for (size_t i = 0; i < config->route_count; i++)
        check_route(&run, &config->routes[i]);

    bool passed = run.rdma_works && !run.has_unreachable_peer;
    buffer_printf(out, "]");
    json_open(out, "services", '[');
    buffer_printf(out, "%s]", buffer_get_string(&run.services_json));
    out->failed |= run.services_json.failed;
    json_add_bool(out, "rdma_works", passed);
    buffer_printf(out, "}\n");
    if (!json) {
        buffer_free(out);
        buffer_printf(out, "%s\n", get_rdma_summary(&run));
        if (run.has_unusable_service)
            buffer_printf(out, "A peer lacks or denies the service of a route.\n");
    }
    bool written = write_output(out) == EXIT_OK;
    buffer_free(&run.tested_peers);
    buffer_free(&run.services_json);
    event_base_free(run.loop.base);
    return written && passed && !run.has_unusable_service ? EXIT_OK : EXIT_FAILED;
}

int command_doctor(const struct command_line *line)
{
    resource_limits_raise();
    log_configure(LOG_LEVEL_ERROR, LOG_FORMAT_TEXT);
    static const char defaults[] = "[proxy]\nworkers = 1\n";
    const char *file = line->operands[0];
    const char *path = file != nullptr ? file : "defaults";
    struct error err;
    struct config *config = file != nullptr ? config_load(path, &err)
                                            : config_parse(path, defaults, strlen(defaults), &err);
    if (config == nullptr) {
        fprintf(stderr, "%s\n", err.text);
        return EXIT_USAGE;
    }
    struct process_state process;
    int status = EXIT_USAGE;
    if (process_state_init(&process, config, path, &err))
        status = run_checks(config, &process, command_line_get_option(line, "json") != nullptr);
    else
        fprintf(stderr, "%s\n", err.text);
    process_state_deinit(&process);
    config_free(config);
    return status;
}
