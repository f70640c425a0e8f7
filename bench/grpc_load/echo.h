/* An echo server and its load generator, on gRPC's C++ library. Both use one thread, a completion
 * queue and raw byte buffers, which is the library's fastest configuration on two cores. */
#pragma once
#include <cstddef>
#include <string>

constexpr char UNARY_METHOD[] = "/bench.Echo/Unary";
constexpr char STREAM_METHOD[] = "/bench.Echo/Stream";

struct ClientOptions {
    std::string address;
    std::string certificate; /* PEM; empty for cleartext */
    double seconds;
    size_t concurrent_calls, message_bytes;
    bool is_streaming; /* each call echoes one message after another, instead of only one */
    bool is_traced;    /* each call has a unique traceparent header */
};

/* `certificate` and `key` are PEM, or empty for cleartext. Returns only if it cannot listen. */
void run_server(const std::string &address, const std::string &certificate, const std::string &key);

/* Prints the number of echoed messages and the elapsed seconds as JSON. Exits if a call fails. */
void run_client(const ClientOptions &options);
