#include "echo.h"

#include <chrono>
#include <cinttypes>
#include <cstring>
#include <deque>
#include <err.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/security/credentials.h>
#include <optional>

namespace
{

using Clock = std::chrono::steady_clock;

/* Lets the connection, its windows and its rings reach a steady state before the count starts. */
constexpr std::chrono::milliseconds WARMUP{100};

struct Client {
    const ClientOptions &options;
    grpc::GenericStub stub;
    grpc::Slice padding; /* follows each message's id */
    grpc::CompletionQueue queue{};
    uint64_t last_id = 0, echo_count = 0;
};

/* Sends one message after another, each when the previous one has been echoed. */
class Sender
{
  public:
    explicit Sender(Client &client) : client(client)
    {
        if (!client.options.is_streaming) {
            send_message();
            return;
        }
        stream = client.stub.PrepareCall(&context.emplace(), STREAM_METHOD, &client.queue);
        pending_count = 1;
        stream->StartCall(this);
    }

    void handle_completion(bool is_ok)
    {
        if (!is_ok || !status.ok())
            errx(1, "a call failed: %s", status.error_message().c_str());
        if (--pending_count > 0)
            return;
        if (id != 0)
            check_response();
        send_message();
    }

  private:
    void send_message()
    {
        id = ++client.last_id;
        const grpc::Slice slices[] = {{&id, sizeof id}, client.padding};
        const grpc::ByteBuffer request(slices, std::size(slices));
        if (stream) {
            pending_count = 2;
            stream->Write(request, this);
            stream->Read(&response, this);
            return;
        }
        call.reset(); /* it lives in the context's arena */
        grpc::ClientContext &new_context = context.emplace();
        if (client.options.is_traced)
            add_trace_header(new_context);
        call = client.stub.PrepareUnaryCall(&new_context, UNARY_METHOD, request, &client.queue);
        pending_count = 1;
        call->StartCall();
        call->Finish(&response, &status, this);
    }

    void add_trace_header(grpc::ClientContext &new_context) const
    {
        const uint64_t hash = id * 0x9e3779b97f4a7c15;
        char value[56];
        snprintf(value, sizeof value, "00-%016" PRIx64 "%016" PRIx64 "-%016" PRIx64 "-01", hash,
                 ~hash, id);
        new_context.AddMetadata("traceparent", value);
    }

    /* Comparing all bytes would add a cost to both configurations, and so flatter the ratio. */
    void check_response()
    {
        uint64_t echoed_id = 0;
        size_t copied_bytes = 0;
        std::vector<grpc::Slice> slices;
        const bool is_readable = response.Dump(&slices).ok();
        for (const grpc::Slice &slice : slices) {
            const size_t len = std::min(slice.size(), sizeof id - copied_bytes);
            memcpy(reinterpret_cast<char *>(&echoed_id) + copied_bytes, slice.begin(), len);
            copied_bytes += len;
        }
        if (!is_readable || echoed_id != id || response.Length() != client.options.message_bytes)
            errx(1, "the response to message %" PRIu64 " has another id or length", id);
        client.echo_count++;
    }

    Client &client;
    std::optional<grpc::ClientContext> context;
    std::unique_ptr<grpc::GenericClientAsyncResponseReader> call;
    std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream;
    grpc::ByteBuffer response;
    grpc::Status status;
    uint64_t id = 0;
    int pending_count = 0;
};

std::shared_ptr<grpc::Channel> open_channel(const ClientOptions &options)
{
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
    arguments.SetMaxReceiveMessageSize(-1);
    auto credentials = grpc::InsecureChannelCredentials();
    if (!options.certificate.empty()) {
        grpc::SslCredentialsOptions tls;
        tls.pem_root_certs = options.certificate;
        credentials = grpc::SslCredentials(tls);
        arguments.SetSslTargetNameOverride("localhost");
    }
    return grpc::CreateCustomChannel("ipv4:" + options.address, credentials, arguments);
}

/* Runs for `duration`, and then until the next echo. Returns the elapsed seconds. */
double run_queue(Client &client, std::chrono::duration<double> duration)
{
    const auto start = Clock::now();
    client.echo_count = 0;
    for (uint64_t previous_count = 0;; previous_count = client.echo_count) {
        void *tag;
        bool is_ok;
        if (!client.queue.Next(&tag, &is_ok))
            errx(1, "the completion queue was shut down");
        static_cast<Sender *>(tag)->handle_completion(is_ok);
        const std::chrono::duration<double> elapsed = Clock::now() - start;
        if (client.echo_count > previous_count && elapsed >= duration)
            return elapsed.count();
    }
}

} // namespace

void run_client(const ClientOptions &options)
{
    if (options.message_bytes < sizeof(uint64_t) || options.concurrent_calls == 0)
        errx(2, "BYTES must be at least 8, and CALLS at least 1");
    Client client{.options = options,
                  .stub = grpc::GenericStub(open_channel(options)),
                  .padding = std::string(options.message_bytes - sizeof(uint64_t), 'x')};
    std::deque<Sender> senders;
    for (size_t i = 0; i < options.concurrent_calls; i++)
        senders.emplace_back(client);

    run_queue(client, WARMUP);
    const double seconds = run_queue(client, std::chrono::duration<double>(options.seconds));
    printf("{\"calls\": %" PRIu64 ", \"seconds\": %f, \"calls_with_warmup\": %" PRIu64 "}\n",
           client.echo_count, seconds, client.last_id);
    fflush(stdout);
    _Exit(0); /* the destructors would wait for the calls in flight */
}
