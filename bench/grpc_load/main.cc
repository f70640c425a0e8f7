#include "echo.h"

#include <cstdio>
#include <fstream>
#include <iterator>
#include <vector>

namespace
{

constexpr char USAGE[] =
    "usage: bench-grpc serve ADDRESS [PEM]\n"
    "       bench-grpc unary|traced|stream ADDRESS SECONDS CALLS BYTES [PEM]\n"
    "With the file PEM, which has a certificate for localhost and its key, both use TLS.\n";

std::string read_optional_file(const std::vector<std::string> &arguments, size_t index)
{
    if (index >= arguments.size())
        return "";
    std::ifstream file(arguments[index]);
    return {std::istreambuf_iterator<char>(file), {}};
}

} // namespace

int main(int argc, char **argv)
{
    const std::vector<std::string> arguments(argv + 1, argv + argc);
    if (arguments.size() >= 2 && arguments[0] == "serve") {
        const std::string pem = read_optional_file(arguments, 2);
        run_server(arguments[1], pem, pem);
        return 1;
    }
    if (arguments.size() < 5) {
        std::fputs(USAGE, stderr);
        return 2;
    }
    run_client({.address = arguments[1],
                .certificate = read_optional_file(arguments, 5),
                .seconds = std::stod(arguments[2]),
                .concurrent_calls = std::stoul(arguments[3]),
                .message_bytes = std::stoul(arguments[4]),
                .is_streaming = arguments[0] == "stream",
                .is_traced = arguments[0] == "traced"});
}
