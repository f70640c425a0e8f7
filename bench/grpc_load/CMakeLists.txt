# A project of its own, since nothing else needs a C++ compiler or gRPC.
cmake_minimum_required(VERSION 4.4)
project(bench-grpc LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
find_package(PkgConfig REQUIRED)
pkg_check_modules(GRPC REQUIRED IMPORTED_TARGET grpc++)

add_executable(bench-grpc client.cc main.cc server.cc)
# The headers of Abseil include <ciso646>, for which GCC 16 has a #warning.
target_compile_options(bench-grpc PRIVATE -O2 -Wall -Wextra -Wconversion -Werror -Wno-cpp)
target_link_libraries(bench-grpc PRIVATE PkgConfig::GRPC)
