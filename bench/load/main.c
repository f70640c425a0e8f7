/* bench-load: the benchmark's load generator and backend. It uses epoll and blocking threads
 * directly, because on a small machine it competes with the proxies for CPU time. */
#include "base/clock.h"
#include "load.h"

#include <err.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char usage[] =
    "usage: bench-load serve ADDRESS\n"
    "       bench-load WORKLOAD ADDRESS SECONDS CONNECTIONS\n"
    "WORKLOAD is one of:\n"
    "  requests  64-byte requests, one in flight on each connection\n"
    "  connects  the same, with a new connection for every request\n"
    "  bulk      one download, with concurrent requests unless CONNECTIONS is 0\n"
    "  hold      make one request on each connection, print \"holding\", and stay idle\n";

static struct request_clients clients = {.mode = MODE_ECHO};
static struct bulk_download bulk;

static double parse_number(const char *text, double max_value)
{
    char *end = nullptr;
    double value = strtod(text, &end);
    if (end == text || *end != '\0' || !(value >= 0 && value <= max_value))
        errx(2, "'%s' is not a number from 0 to %.0f", text, max_value);
    return value;
}

static void sleep_until(uint64_t deadline_ns)
{
    struct timespec until = {.tv_sec = (time_t)(deadline_ns / 1000000000),
                             .tv_nsec = (long)(deadline_ns % 1000000000)};
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, nullptr) == EINTR)
        continue;
}

static void print_report(uint64_t elapsed_ns)
{
    printf("{\"seconds\": %.6f, \"requests\": %" PRIu64 ", \"bulk_bytes\": %" PRIu64
           ", \"p50_ns\": %" PRIu64 ", \"p99_ns\": %" PRIu64 "}\n",
           (double)elapsed_ns / 1e9, clients.latency_ns.total, bulk.bytes,
           histogram_get_percentile(&clients.latency_ns, 50),
           histogram_get_percentile(&clients.latency_ns, 99));
}

static void run_measurement(uint64_t duration_ns, bool with_bulk)
{
    if (clients.count > 0)
        request_clients_connect(&clients);
    if (with_bulk)
        bulk_start(&bulk, &clients.address);
    uint64_t start_ns = clock_now_ns();
    request_clients_run(&clients, start_ns + duration_ns);
    sleep_until(start_ns + duration_ns);
    if (with_bulk)
        bulk_stop(&bulk);
    print_report(clock_now_ns() - start_ns);
}

static void open_idle_connections(uint64_t duration_ns)
{
    if (clients.count > 0)
        request_clients_connect(&clients);
    puts("holding");
    fflush(stdout);
    sleep_until(clock_now_ns() + duration_ns);
}

static bool run_workload(const char *workload, uint64_t duration_ns)
{
    if (strcmp(workload, "connects") == 0)
        clients.mode = MODE_ECHO_ONCE;

    if (strcmp(workload, "requests") == 0 || strcmp(workload, "connects") == 0)
        run_measurement(duration_ns, false);
    else if (strcmp(workload, "bulk") == 0)
        run_measurement(duration_ns, true);
    else if (strcmp(workload, "hold") == 0)
        open_idle_connections(duration_ns);
    else
        return false;
    return true;
}

int main(int argc, char **argv)
{
    struct endpoint endpoint;
    struct error error;
    if (argc > 2 && !endpoint_parse(argv[2], &endpoint, &error))
        errx(2, "%s", error.text);
    pattern_init();

    if (argc == 3 && strcmp(argv[1], "serve") == 0)
        backend_serve(&endpoint);
    if (argc == 5) {
        if (!endpoint_to_address(&endpoint, &clients.address))
            errx(2, "'%s' is a host name, expected an IP address", argv[2]);
        clients.count = (size_t)parse_number(argv[4], 100000);
        if (run_workload(argv[1], (uint64_t)(parse_number(argv[3], 3600) * 1e9)))
            return 0;
    }
    fputs(usage, stderr);
    return 2;
}
