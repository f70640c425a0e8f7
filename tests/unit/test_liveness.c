/* Tests how long `tcp_keepalive` lets a client or backend be silent. */
#include "server/worker/worker_config.h"
#include "support/check.h"

#include <netinet/tcp.h>
#include <unistd.h>

static struct liveness_settings parse_settings(const char *text)
{
    struct error err;
    struct worker_config worker_config;
    struct config *config = config_parse("a.ini", text, strlen(text), &err);
    assert_non_null(config);
    assert_true(worker_config_init(&worker_config, config));
    struct liveness_settings settings = worker_config.liveness;
    worker_config_deinit(&worker_config);
    config_free(config);
    return settings;
}

static unsigned get_tcp_option(int fd, int option)
{
    unsigned value = 0;
    socklen_t len = sizeof value;
    assert_int_equal(getsockopt(fd, IPPROTO_TCP, option, &value, &len), 0);
    return value;
}

/* Checks an idle socket, one that retransmits, and one that probes a zero window. */
static void assert_timing(const char *text, unsigned interval_s, unsigned timeout_s)
{
    struct liveness_settings settings = parse_settings(text);
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    assert_true(liveness_enable_keepalive(fd, settings));
    assert_int_equal(get_tcp_option(fd, TCP_KEEPIDLE), interval_s);
    assert_int_equal(get_tcp_option(fd, TCP_KEEPINTVL), interval_s);
    assert_int_equal((1 + get_tcp_option(fd, TCP_KEEPCNT)) * interval_s, timeout_s);
    close(fd);

    struct tcp_info infos[] = {{.tcpi_retransmits = 8, .tcpi_last_data_sent = 5000},
                               {.tcpi_probes = 8}};
    for (size_t i = 0; i < COUNT_OF(infos); i++) {
        infos[i].tcpi_last_ack_recv = timeout_s * 1000 - 1;
        assert_false(liveness_is_peer_dead(&infos[i], settings));
        infos[i].tcpi_last_ack_recv++;
        assert_true(liveness_is_peer_dead(&infos[i], settings));
    }
}

/* An outage can begin one interval after the last ACK, and end one before the next probe. */
static void default_outlasts_an_outage_of_15_minutes(void **)
{
    assert_timing("[proxy]\nname = a\n", 15, 15 + 15 * 60 + 15);
}

static void explicit_value_times_out_after_four_intervals(void **)
{
    assert_timing("[proxy]\ntcp_keepalive = 15s\n", 15, 60);
    assert_timing("[proxy]\ntcp_keepalive = 2h\n", 7200, 4 * 7200);
    assert_int_equal(parse_settings("[proxy]\ntcp_keepalive = 0\n").interval_s, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(default_outlasts_an_outage_of_15_minutes),
        cmocka_unit_test(explicit_value_times_out_after_four_intervals),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
