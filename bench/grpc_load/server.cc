#include "echo.h"

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server_builder.h>

namespace
{

/* A burst of new calls must find a posted request, or gRPC queues them on a slower path. */
constexpr int POSTED_REQUESTS = 128;

/* Has one operation pending at a time, with itself as the tag, and deletes itself at the end. */
class ServerCall
{
  public:
    static void post_request(grpc::AsyncGenericService &service, grpc::ServerCompletionQueue &queue)
    {
        auto *call = new ServerCall(service, queue);
        service.RequestCall(&call->context, &call->stream, &queue, &queue, call);
    }

    void handle_completion(bool is_ok)
    {
        if (state == State::accepting)
            post_request(service, queue);
        if (state == State::finishing || (state != State::reading && !is_ok)) {
            delete this;
        } else if (state != State::reading) {
            state = State::reading;
            stream.Read(&message, this);
        } else if (!is_ok) {
            state = State::finishing;
            stream.Finish(grpc::Status::OK, this);
        } else if (context.method() == UNARY_METHOD) {
            state = State::finishing;
            stream.WriteAndFinish(message, {}, grpc::Status::OK, this);
        } else {
            state = State::writing;
            stream.Write(message, this);
        }
    }

  private:
    enum class State : uint8_t {
        accepting,
        reading,
        writing,
        finishing
    };

    ServerCall(grpc::AsyncGenericService &service, grpc::ServerCompletionQueue &queue)
        : service(service), queue(queue)
    {
    }

    grpc::AsyncGenericService &service;
    grpc::ServerCompletionQueue &queue;
    grpc::GenericServerContext context;
    grpc::GenericServerAsyncReaderWriter stream{&context};
    grpc::ByteBuffer message;
    State state = State::accepting;
};

} // namespace

void run_server(const std::string &address, const std::string &certificate, const std::string &key)
{
    grpc::SslServerCredentialsOptions tls;
    tls.pem_key_cert_pairs.push_back({.private_key = key, .cert_chain = certificate});
    grpc::AsyncGenericService service;
    grpc::ServerBuilder builder;
    builder.AddListeningPort(address, key.empty() ? grpc::InsecureServerCredentials()
                                                  : grpc::SslServerCredentials(tls));
    builder.SetMaxReceiveMessageSize(-1).RegisterAsyncGenericService(&service);
    const auto queue = builder.AddCompletionQueue();
    const auto server = builder.BuildAndStart();
    if (!server)
        return;

    for (int i = 0; i < POSTED_REQUESTS; i++)
        ServerCall::post_request(service, *queue);
    void *tag;
    for (bool is_ok; queue->Next(&tag, &is_ok);)
        static_cast<ServerCall *>(tag)->handle_completion(is_ok);
}
