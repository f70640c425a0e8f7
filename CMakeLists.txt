cmake_minimum_required(VERSION 3.18)
project(sidelane VERSION 0.2.0 LANGUAGES C
        DESCRIPTION "Sidecar proxy that carries TCP and gRPC over RDMA")

option(SIDELANE_TESTS "Build the unit tests (needs cmocka)" OFF)
option(SIDELANE_FUZZ "Build the libFuzzer targets (needs clang and cmocka)" OFF)
option(SIDELANE_WERROR "Treat warnings as errors" OFF)
set(SIDELANE_SANITIZE "" CACHE STRING "address (ASan and UBSan) or thread")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "" FORCE)
endif()

include(GNUInstallDirs)
include(cmake/Flags.cmake)

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(EVENT REQUIRED IMPORTED_TARGET libevent_core>=2.1)
pkg_check_modules(EVHTTP REQUIRED IMPORTED_TARGET libevent_extra>=2.1)
pkg_check_modules(INIH REQUIRED IMPORTED_TARGET inih)
pkg_check_modules(NGHTTP2 REQUIRED IMPORTED_TARGET libnghttp2)
pkg_check_modules(OPENSSL REQUIRED IMPORTED_TARGET openssl>=3.0)
pkg_check_modules(VERBS REQUIRED IMPORTED_TARGET libibverbs librdmacm)

set(SIDELANE_LIBRARY_DIR lib)
add_subdirectory(proxy)
add_subdirectory(preload)
if(SIDELANE_TESTS OR SIDELANE_FUZZ)
  enable_testing()
  add_subdirectory(tests)
endif()
add_subdirectory(bench EXCLUDE_FROM_ALL)
include(cmake/Packaging.cmake)
