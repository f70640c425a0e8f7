/* config/options.c: the option table, which drives parsing, printing and the reference page. */
#include "config/option.h"

#define MS(n) ((uint64_t)(n) * 1000)
#define SECONDS(n) ((uint64_t)(n) * 1000000)
#define GIB(n) ((uint64_t)(n) << 30)
constexpr int NAME_MAX_BYTES = 255;
constexpr int PATH_MAX_BYTES = 4095;

#define PROXY(member) offsetof(struct config_proxy, member)
#define RDMA(member) offsetof(struct config_rdma, member)
#define ROUTE(member) offsetof(struct config_route, member)
#define SERVICE(member) offsetof(struct config_service, member)

static const struct config_choice polls[] = {
    {"auto", CONFIG_POLL_AUTO}, {"events", CONFIG_POLL_EVENTS}, {"adaptive", CONFIG_POLL_ADAPTIVE},
    {"spin", CONFIG_POLL_SPIN}, {"yield", CONFIG_POLL_YIELD},   {}};
static const struct config_choice formats[] = {
    {"text", LOG_FORMAT_TEXT}, {"json", LOG_FORMAT_JSON}, {}};
static const struct config_choice levels[] = {{"debug", LOG_LEVEL_DEBUG},
                                              {"info", LOG_LEVEL_INFO},
                                              {"warning", LOG_LEVEL_WARNING},
                                              {"error", LOG_LEVEL_ERROR},
                                              {}};
static const struct config_choice protocols[] = {
    {"tcp", MUX_PROTOCOL_TCP}, {"http2", MUX_PROTOCOL_HTTP2}, {"grpc", MUX_PROTOCOL_HTTP2}, {}};
static const struct config_choice balances[] = {{"round_robin", BALANCER_ROUND_ROBIN},
                                                {"least_streams", BALANCER_LEAST_LOAD},
                                                {"first", BALANCER_FIRST},
                                                {"sticky", BALANCER_STICKY},
                                                {}};
static const struct config_choice backend_balances[] = {
    {"auto", CONFIG_BACKENDS_AUTO},
    {"round_robin", CONFIG_BACKENDS_ROUND_ROBIN},
    {"first", CONFIG_BACKENDS_FIRST},
    {}};
static const struct config_choice source_addresses[] = {
    {"auto", CONFIG_SOURCE_AUTO}, {"loopback", CONFIG_SOURCE_LOOPBACK}, {}};
static const struct config_choice queue_pairs[] = {{"auto", RDMA_QUEUE_PAIRS_AUTO},
                                                   {"connected", RDMA_QUEUE_PAIRS_CONNECTED},
                                                   {"datagram", RDMA_QUEUE_PAIRS_DATAGRAM},
                                                   {}};
static const struct config_choice mtus[] = {
    {"auto", 0}, {"256", 256}, {"512", 512}, {"1024", 1024}, {"2048", 2048}, {"4096", 4096}, {}};

static const struct config_option proxy_options[] = {
    {"name", OPTION_TEXT, PROXY(name), nullptr,
     .help = "A label for peers' logs and status, never an identity. The default is the host name.",
     .max = NAME_MAX_BYTES},
    {"listen", OPTION_ENDPOINT, PROXY(listen), nullptr,
     .help = "The address that peers connect to. Required with services.", .flags = OPTION_NO_UNIX},
    {"admin", OPTION_ENDPOINT, PROXY(admin), nullptr,
     .help =
         "Serves [health, status, streams and metrics](observability.md) over HTTP, and accepts "
         "`sidelane drain`."},
    {"remote_streams", OPTION_SWITCH, PROXY(remote_streams), "off",
     .help =
         "Serves `/streams`, with its paths and trace ids, to every client that can reach `admin`.",
     .flags = OPTION_RELOADS},
    {"transport", OPTION_TRANSPORTS, PROXY(transport), "auto",
     .help = "The transports for payload, in order of preference; `auto` is `shm, rdma, tcp`. The "
             "initiator's order applies."},
    {"workers", OPTION_NUMBER, PROXY(workers), "1",
     .help =
         "The number of worker threads, each with its own links. `auto` follows the CPU affinity "
         "and quota.",
     .min = 1, .max = 256, .flags = OPTION_AUTO},
    {"secret_file", OPTION_TEXT, PROXY(secret_file), nullptr,
     .help = "A secret of at least 16 bytes that all peers share. Like the next four files, it is "
             "read again when it changes.",
     .max = PATH_MAX_BYTES},
    {"old_secret_file", OPTION_TEXT, PROXY(old_secret_file), nullptr,
     .help = "A second secret, also accepted during a rotation. The file may be missing or empty.",
     .max = PATH_MAX_BYTES},
    {"cert_file", OPTION_TEXT, PROXY(cert_file), nullptr,
     .help = "This proxy's certificate and its chain, as PEM. If a secret is also set, the "
             "certificate is used with every peer that has one too.",
     .max = PATH_MAX_BYTES},
    {"key_file", OPTION_TEXT, PROXY(key_file), nullptr,
     .help = "The certificate's private key, as PEM.", .max = PATH_MAX_BYTES},
    {"ca_file", OPTION_TEXT, PROXY(ca_file), nullptr,
     .help = "The authorities, root or intermediate, that may sign peers' certificates.",
     .max = PATH_MAX_BYTES},
    {"encrypt", OPTION_SWITCH, PROXY(encrypt), "on",
     .help = "With credentials, encrypts payload on `rdma` and `tcp`. It is off only if both peers "
             "disable it."},
    {"allow_unauthenticated", OPTION_SWITCH, PROXY(allow_unauthenticated), "off",
     .help = "Permits `listen` and peers beyond loopback without credentials. Any client that can "
             "connect to the port can then use every service.",
     .flags = OPTION_RELOADS},
    {"rekey_after", OPTION_BYTES, PROXY(rekey_after_bytes), "16G",
     .help = "The bytes that one key encrypts before it is replaced.", .min = KIB(64),
     .max = GIB(256)},
    {"poll", OPTION_CHOICE, PROXY(poll), "auto",
     .help = "What a worker does when it has no work. `auto` polls briefly while that speeds up "
             "connections on rings, and otherwise sleeps. `events` always sleeps, `adaptive` first "
             "spins for `spin_time`, `yield` yields the CPU for that long instead, and `spin` uses "
             "a whole core for each worker.",
     .choices = polls},
    {"spin_time", OPTION_TIME, PROXY(spin_time_us), "50us",
     .help = "How long `poll = auto`, `adaptive` or `yield` may poll after the last work.",
     .min = 1, .max = SECONDS(1)},
    {"failover_timeout", OPTION_TIME, PROXY(failover_timeout_us), "3s",
     .help = "The time without a message after which a link fails over to its next transport.",
     .min = MS(100), .max = SECONDS(3600)},
    {"resume_timeout", OPTION_TIME, PROXY(resume_timeout_us), "15m",
     .help = "How long established streams wait while their link receives nothing, or has no "
             "transport. New streams, and links without streams, wait 15 s of that.",
     .min = MS(100), .max = SECONDS(3600)},
    {"max_probation", OPTION_TIME, PROXY(max_probation_us), "2m",
     .help = "The maximum time that a repeatedly failing transport must stay up before traffic "
             "returns to it.",
     .min = 0, .max = SECONDS(3600)},
    {"drain_timeout", OPTION_TIME, PROXY(drain_timeout_us), "25s",
     .help = "How long open streams may continue after SIGTERM.", .min = 0, .max = SECONDS(86400),
     .flags = OPTION_RELOADS},
    {"replace_timeout", OPTION_TIME, PROXY(replace_timeout_us), nullptr,
     .help = "How long the proxy that this one replaces may keep serving its open streams. By "
             "default, until they end.",
     .min = MS(1), .max = SECONDS(30 * 86400), .flags = OPTION_RELOADS},
    {"tcp_keepalive", OPTION_TIME, PROXY(tcp_keepalive_us), "auto",
     .help = "The TCP keepalive interval for clients and backends, in whole seconds. A connection "
             "with no ACK for four intervals is reset. `auto` probes every 15 s, and resets after "
             "15 minutes. 0 disables it. Open connections keep their value.",
     .min = 0, .max = SECONDS(7200), .flags = OPTION_RELOADS | OPTION_AUTO},
    {"handshake_timeout", OPTION_TIME, PROXY(handshake_timeout_us), "5s",
     .help = "The timeout for connecting to a peer, authenticating it and exchanging hellos.",
     .min = MS(100), .max = SECONDS(600)},
    {"dns_refresh", OPTION_TIME, PROXY(dns_refresh_us), "5s",
     .help = "How often the names of peers and backends are looked up again.", .min = MS(100),
     .max = SECONDS(86400)},
    {"http2_ping", OPTION_TIME, PROXY(http2_ping_us), "0",
     .help = "The idle time after which an HTTP/2 client or backend with open calls is sent a "
             "PING, which it must acknowledge. 0 disables it.",
     .min = 0, .max = SECONDS(86400)},
    {"max_streams", OPTION_NUMBER, PROXY(max_streams), "16384",
     .help = "The limit on open streams, over all routes and services.", .min = 1, .max = 10000000},
    {"max_links", OPTION_NUMBER, PROXY(max_links), "1024",
     .help = "The limit on links, outbound and inbound.", .min = 1, .max = 100000},
    {"max_handshakes", OPTION_NUMBER, PROXY(max_handshakes), "256",
     .help =
         "The limit on connections to `listen` that are not yet links. Further ones first wait in "
         "the backlog; then the oldest that has not started its handshake is dropped.",
     .min = 1, .max = 100000},
    {"max_buffered", OPTION_BYTES, PROXY(max_buffered_bytes), "64M",
     .help = "[Memory](operations.md#limits-and-memory) shared by rings, HTTP/2, and the growth of "
             "stream windows. Rings get at most three quarters.",
     .min = 0, .max = GIB(1024)},
    {"max_pinned", OPTION_BYTES, PROXY(max_pinned_bytes), "auto",
     .help = "Memory that RDMA may pin. `auto` is the limit on locked memory, up to 256M.",
     .min = 0, .max = GIB(1024), .flags = OPTION_AUTO},
    {"stream_window", OPTION_BYTES, PROXY(stream_window_bytes), "2M",
     .help = "The maximum size of one stream's flow control window.", .min = KIB(32),
     .max = GIB(1)},
    {"link_buffer", OPTION_BYTES, PROXY(link_buffer_bytes), "4M",
     .help = "The maximum size of one link's replay log of unacknowledged bytes.", .min = KIB(128),
     .max = GIB(1)},
    {"max_header_size", OPTION_BYTES, PROXY(max_header_bytes), "128K",
     .help = "The maximum size of one HTTP/2 header list, as RFC 9113 counts it.", .min = KIB(4),
     .max = MIB(1)},
    {"shm_dir", OPTION_TEXT, PROXY(shm_dir), nullptr,
     .help = "A directory shared by pods on one node, for `shm` across network namespaces.",
     .max = 80},
    {"rings", OPTION_SWITCH, PROXY(rings), "on",
     .help =
         "Lets applications with the preloaded library bypass their sockets. `off` returns every "
         "connection to its socket.",
     .flags = OPTION_RELOADS},
    {"log_format", OPTION_CHOICE, PROXY(log_format), "text",
     .help = "The format of log lines, which go to stderr.", .flags = OPTION_RELOADS,
     .choices = formats},
    {"log_level", OPTION_CHOICE, PROXY(log_level), "info",
     .help = "The minimum level that is logged.", .flags = OPTION_RELOADS, .choices = levels},
    {"log_streams", OPTION_SWITCH, PROXY(log_streams), "off",
     .help = "Logs a line for each stream, with the reason that it ended.",
     .flags = OPTION_RELOADS},
};

static const struct config_option rdma_options[] = {
    {"device", OPTION_TEXT, RDMA(device), "auto",
     .help =
         "The devices that may be used, such as `mlx5_0, mlx5_1`; `auto` allows all. The "
         "fastest is preferred, then one on the worker's NUMA node; links are spread over ties.",
     .max = NAME_MAX_BYTES, .flags = OPTION_AUTO},
    {"port", OPTION_NUMBER, RDMA(port), "auto",
     .help = "The device's port; `auto` selects an active one.", .min = 1, .max = 255,
     .flags = OPTION_AUTO},
    {"gid_index", OPTION_NUMBER, RDMA(gid_index), "auto",
     .help = "`auto` prefers a RoCE v2 GID that is a local address, and selects again for each "
             "attempt.",
     .min = 0, .max = 255, .flags = OPTION_AUTO},
    {"pkey", OPTION_NUMBER, RDMA(pkey), "auto",
     .help =
         "The InfiniBand partition, such as `0x8001`. `auto` uses the initiator's, which is the "
         "first of which its port is a full member.",
     .min = 1, .max = 0xffff, .flags = OPTION_AUTO},
    {"mtu", OPTION_CHOICE, RDMA(mtu_bytes), "auto",
     .help = "An upper bound; a link uses the smaller of its two sides' MTUs.", .choices = mtus},
    {"dscp", OPTION_NUMBER, RDMA(dscp), "0",
     .help =
         "Puts RoCE traffic in the fabric's lossless class. Both directions use the initiator's "
         "value, unless that is 0.",
     .min = 0, .max = 63},
    {"service_level", OPTION_NUMBER, RDMA(service_level), "0",
     .help = "The InfiniBand service level or Ethernet priority, applied like `dscp`.", .min = 0,
     .max = 15},
    {"ack_timeout", OPTION_TIME, RDMA(ack_timeout_us), "100ms",
     .help =
         "How long the device waits before it retransmits, rounded up to 4.096 us times a power of "
         "two. A link uses the larger of its two sides' values. iWARP, irdma and mana ignore it.",
     .min = 8, .max = SECONDS(60)},
    {"retries", OPTION_NUMBER, RDMA(retries), "7",
     .help = "Retransmissions before a queue pair fails, applied like `ack_timeout`.", .min = 0,
     .max = 7},
    {"queue_pairs", OPTION_CHOICE, RDMA(queue_pairs), "auto",
     .help = "`auto` gives links RC queue pairs while those fit in `max_pinned`, and UD to the "
             "others. With `connected` the others use their next transport. `datagram` uses UD "
             "wherever the peer supports it.",
     .choices = queue_pairs},
    {"slots", OPTION_NUMBER, RDMA(slots), "16",
     .help = "The number of receive buffers for payload on each link.", .min = 8, .max = 1024},
    {"slot_size", OPTION_BYTES, RDMA(slot_bytes), "8K", .help = "The size of each receive buffer.",
     .min = KIB(8), .max = MIB(1)},
    {"bulk", OPTION_SWITCH, RDMA(bulk), "on",
     .help = "Lets busy links use one-sided writes, if both sides allow it."},
};

static const struct config_option route_options[] = {
    {"listen", OPTION_ENDPOINT, ROUTE(listen), nullptr,
     .help = "The address that local clients connect to.", .flags = OPTION_REQUIRED},
    {"socket_mode", OPTION_MODE, ROUTE(socket_mode), nullptr,
     .help = "Permissions of a Unix socket's file, such as `0660`; connecting needs write "
             "permission. The default follows the umask.",
     .min = 1, .max = 0777},
    {"peer", OPTION_ENDPOINTS, ROUTE(peers), nullptr,
     .help = "The proxies that offer the service. A DNS name expands to all its addresses. "
             "`weight N` after an address, from 1 to 1000, sets its share. Required without "
             "`peer_port`.",
     .flags = OPTION_NO_UNIX | OPTION_WEIGHTS},
    {"peer_port", OPTION_NUMBER, ROUTE(peer_port), nullptr,
     .help = "Instead of `peer`, with `capture`: the peer is on this port at the connection's "
             "original destination.",
     .min = 1, .max = 65535},
    {"peer_idle_timeout", OPTION_TIME, ROUTE(peer_idle_timeout_us), "1m",
     .help = "How long a link created for `peer_port` stays open with no stream.", .min = MS(100),
     .max = SECONDS(86400)},
    {"balance", OPTION_CHOICE, ROUTE(balance), "round_robin",
     .help = "How a stream's peer is [chosen](routing.md#choosing-peers).", .choices = balances},
    {"prefer_local", OPTION_SWITCH, ROUTE(prefer_local), "off",
     .help = "Uses peers on other nodes only when none on this node is available."},
    {"fallback", OPTION_FALLBACK, ROUTE(fallback), nullptr,
     .help = "Where to connect, unencrypted, while the peers are down or absent. `direct`, with "
             "`capture`, is the connection's original destination."},
    {"service", OPTION_TEXT, ROUTE(service), nullptr,
     .help = "The service to request from peers. The default is the route's name.",
     .max = NAME_MAX_BYTES},
    {"protocol", OPTION_CHOICE, ROUTE(protocol), "tcp",
     .help = "`tcp` carries bytes. `http2`, also spelt `grpc`, carries each call of cleartext "
             "HTTP/2 as a stream.",
     .choices = protocols, .choice_name_offset = ROUTE(protocol_name)},
    {"path_prefix", OPTION_TEXT, ROUTE(path_prefix), nullptr,
     .help = "For `http2` routes that share a listener, such as `/package.Service/`. The longest "
             "match wins.",
     .max = 1024},
    {"authority", OPTION_TEXT, ROUTE(authority), nullptr,
     .help = "For the same purpose, the `:authority` to match. Without a port it matches any port.",
     .max = NAME_MAX_BYTES},
    {"capture", OPTION_RANGES, ROUTE(captures), nullptr,
     .help = "Addresses that the application already connects to, which the preloaded library or "
             "`sidelane capture` redirects to this route. Give [each port its own "
             "route](routing.md#one-port-for-each-service)."},
    {"peer_identity", OPTION_PATTERNS, ROUTE(peer_identity), nullptr,
     .help = "DNS or URI names, one of which the peer's certificate must have. The default is the "
             "host name in `peer`; a peer given by address may have any."},
    {"connect_timeout", OPTION_TIME, ROUTE(connect_timeout_us), "10s",
     .help = "How long a client waits for a link. While a peer is connected and only a transport "
             "is missing, it waits at least 15 s, but no longer than `resume_timeout`.",
     .min = MS(1), .max = SECONDS(3600)},
    {"wait_for_backend", OPTION_SWITCH, ROUTE(wait_for_backend), "off",
     .help = "Delays a call or a connection for up to `connect_timeout` while every backend is "
             "down, instead of failing it immediately."},
    {"idle_timeout", OPTION_TIME, ROUTE(idle_timeout_us), nullptr,
     .help = "Resets a connection or call that has been idle for this long. By default there is no "
             "timeout.",
     .min = MS(10), .max = SECONDS(30 * 86400)},
    {"rate_limit", OPTION_BYTES, ROUTE(rate.bytes_per_second), nullptr,
     .help = "Bytes per second in each direction, over all the route's streams.", .min = 1,
     .max = GIB(1024)},
    {"rate_burst", OPTION_BYTES, ROUTE(rate.burst_bytes), nullptr,
     .help = "The burst size of `rate_limit`: by default 50 ms of data, and at least 10 ms.",
     .min = 1, .max = GIB(16)},
};

static const struct config_option service_options[] = {
    {"backend", OPTION_BACKENDS, SERVICE(backends), nullptr,
     .help = "The servers that streams are forwarded to. A DNS name expands to all its addresses.",
     .flags = OPTION_REQUIRED},
    {"balance", OPTION_CHOICE, SERVICE(balance), "auto",
     .help = "How a stream's backend is [chosen](health.md#several-backends). With `auto` a list "
             "uses round robin, and a single name sticks to the address that works.",
     .choices = backend_balances},
    {"health_check", OPTION_CHECK, SERVICE(health_check), nullptr,
     .help = "Excludes backends that [fail it](health.md#health-checks). While all fail, peers "
             "avoid this service."},
    {"health_interval", OPTION_TIME, SERVICE(health_interval_us), "2s",
     .help = "The time from the end of one check to the start of the next.", .min = MS(20),
     .max = SECONDS(3600)},
    {"health_timeout", OPTION_TIME, SERVICE(health_timeout_us), "2s",
     .help = "The timeout of one check, including connecting.", .min = MS(1), .max = SECONDS(30)},
    {"max_streams", OPTION_NUMBER, SERVICE(max_streams), nullptr,
     .help = "The limit on this service's open streams. Further ones are refused, and their route "
             "tries another peer.",
     .min = 1, .max = 10000000},
    {"idle_timeout", OPTION_TIME, SERVICE(idle_timeout_us), nullptr,
     .help = "Resets a connection or call that has been idle for this long. By default there is no "
             "timeout.",
     .min = MS(10), .max = SECONDS(30 * 86400)},
    {"allow", OPTION_PATTERNS, SERVICE(allow), nullptr,
     .help = "The DNS or URI names of certificates that may open it. By default every "
             "authenticated peer may."},
    {"source_address", OPTION_CHOICE, SERVICE(source_address), "auto",
     .help =
         "With `auto`, a backend on loopback sees a [remote caller](security.md#remote-callers) "
         "at a non-loopback address. With `loopback`, every caller has the rights of localhost.",
     .choices = source_addresses},
    {"proxy_protocol", OPTION_SWITCH, SERVICE(proxy_protocol), "off",
     .help =
         "Starts each connection with a PROXY protocol v2 header that has the client's address."},
    {"connect_timeout", OPTION_TIME, SERVICE(connect_timeout_us), "5s",
     .help = "The timeout for connecting to a backend, over all attempts.", .min = MS(1),
     .max = SECONDS(3600)},
    {"rate_limit", OPTION_BYTES, SERVICE(rate.bytes_per_second), nullptr,
     .help = "Bytes per second in each direction, over all the service's streams.", .min = 1,
     .max = GIB(1024)},
    {"rate_burst", OPTION_BYTES, SERVICE(rate.burst_bytes), nullptr, .help = "As for a route.",
     .min = 1, .max = GIB(16)},
};

static_assert(COUNT_OF(proxy_options) <= SECTION_OPTIONS_MAX, "[proxy] is the largest section");

const struct config_section_type section_types[SECTION_KIND_COUNT] = {
    [SECTION_PROXY] = {"proxy", false, proxy_options, COUNT_OF(proxy_options),
                       "The process as a whole."},
    [SECTION_RDMA] = {"rdma", false, rdma_options, COUNT_OF(rdma_options), "The `rdma` transport."},
    [SECTION_ROUTE] = {"route", true, route_options, COUNT_OF(route_options),
                       "A local listener, and where its traffic goes. A reload applies every key."},
    [SECTION_SERVICE] = {"service", true, service_options, COUNT_OF(service_options),
                         "A backend that this proxy offers to peers. A reload applies every key."},
};

size_t config_get_section_count(const struct config *config, enum config_section_kind kind)
{
    if (kind == SECTION_ROUTE)
        return config->route_count;
    return kind == SECTION_SERVICE ? config->service_count : 1;
}

void *config_get_section_values(const struct config *config, enum config_section_kind kind,
                                size_t index)
{
    if (kind == SECTION_ROUTE)
        return &config->routes[index];
    if (kind == SECTION_SERVICE)
        return &config->services[index];
    return kind == SECTION_PROXY ? (void *)&config->proxy : (void *)&config->rdma;
}

const char *config_get_section_name(const struct config *config, enum config_section_kind kind,
                                    size_t index)
{
    if (kind == SECTION_ROUTE)
        return config->routes[index].name;
    return kind == SECTION_SERVICE ? config->services[index].name : nullptr;
}
