/* cli/link_test.h: opens a link to one peer over one transport, sends messages of each size, and
 * measures latency and throughput; or asks the peer about a service. Neither reaches a backend. */
#pragma once
#include "net/address.h"
#include "peer/handshake/settings.h"

constexpr int LINK_TEST_SIZE_COUNT = 5;

struct link_test_peer {
    struct address address;
    const char *identity; /* patterns for identity_matches(), or nullptr */
};

struct link_test {
    enum transport_kind transport;
    bool reached; /* the handshake succeeded */
    bool works;
    struct error failure;               /* set unless `works` */
    struct error first_attempt_failure; /* empty if the first attempt succeeded */
    struct link_report link;            /* the latest report, preferring one with the link up */
    const char *size_names[LINK_TEST_SIZE_COUNT]; /* the sizes delivered; the rest are nullptr */
    uint64_t round_trip_ns;                       /* the median */
    uint64_t bytes_per_second;
};

/* Fills `test`. Runs `loop` for about a second, or until a timeout. */
void link_test_execute(struct link_test *test, struct loop *loop,
                       const struct peer_settings *settings, const struct link_test_peer *peer,
                       enum transport_kind transport);

enum service_query_result {
    SERVICE_QUERY_UNDETERMINED,
    SERVICE_QUERY_OFFERED,
    SERVICE_QUERY_MISSING,
    SERVICE_QUERY_DENIED
};

struct service_query {
    const char *service; /* borrowed */
    enum service_query_result result;
    struct error cause; /* set unless the result is SERVICE_QUERY_OFFERED */
};

/* Asks `peer` whether this proxy may use query->service, and fills the rest of `query`. Runs `loop`
 * until the answer, or a timeout. */
void link_test_query_service(struct service_query *query, struct loop *loop,
                             const struct peer_settings *settings,
                             const struct link_test_peer *peer, enum transport_kind transport);
