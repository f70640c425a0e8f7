#!/usr/bin/env bash
# run-stage.sh STAGE: the part of tests/portability that runs inside the chroot.
set -euo pipefail
# shellcheck source=deploy/lib/packages.sh
. "$(dirname "$0")/../../deploy/lib/packages.sh"
cd "$ROOT"

out=/build/$1
# As by default, but without debug information, which takes a quarter of the time.
options=(-DCMAKE_BUILD_TYPE=Release "-DCMAKE_C_FLAGS_RELEASE=-O2 -DNDEBUG"
    -DCMAKE_C_COMPILER_LAUNCHER=ccache)
# With link-time optimisation, each unit test would compile the proxy anew.
with_tests=(-DSIDELANE_TESTS=ON -DCMAKE_INTERPROCEDURAL_OPTIMIZATION_RELEASE=OFF)

require_tools() {
    require_packages ccache python3-cryptography python3-pytest "$@"
    require_toolchain
}

# run_e2e_tests PROGRAM [PYTEST_ARGUMENT...]
run_e2e_tests() {
    SIDELANE=$1 "$PYTHON" -m pytest -q "${@:2}"
}

# Streams on tcp and shm, both kinds of credentials, and calls without and with the library.
traffic="both_ways_at_once or half_close or shared_secret or each_side_an_identity"
run_quick_tests() {
    SIM_SEEDS=50 VERBS_SEEDS=10 ctest --test-dir "$out" --output-on-failure --parallel "$(nproc)"
    run_e2e_tests "$out/sidelane" tests/e2e/test_{streams,security}.py -k "$traffic"
    run_e2e_tests "$out/sidelane" tests/e2e/test_preload_calls.py "$@"
}

stage_debian13() {
    require_tools "${BUILD_PACKAGES[@]}" libcmocka-dev
    build_targets "$out" plain all "${options[@]}" "${with_tests[@]}"
    run_quick_tests
}

stage_musl() {
    local prefix=/opt/musl
    require_tools "${BUILD_PACKAGES[@]}" meson musl-tools perl xz-utils
    export CC=musl-gcc REALGCC=gcc CFLAGS="-isystem $prefix/include" PKG_CONFIG_LIBDIR=$prefix/lib/pkgconfig
    tests/systems/musl-libraries.sh $prefix
    build_targets "$out" plain all "${options[@]}" "${with_tests[@]}"
    # These would load the library into this system's shell, or require its glibc.
    run_quick_tests -k "not (through_system or through_popen or only_libc or exports_only)"
}

stage_arm64() {
    dpkg --add-architecture arm64
    require_tools libc6-dev ninja-build pkg-config gcc-16-aarch64-linux-gnu libc6-dev-arm64-cross \
        qemu-user lib{ibverbs,rdmacm,event,nghttp2,inih,ssl}-dev:arm64
    PKG_CONFIG_LIBDIR=/usr/lib/aarch64-linux-gnu/pkgconfig build_targets "$out" plain sidelane \
        "${options[@]}" -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
        -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc-16
    printf '#!/bin/sh\nexec qemu-aarch64 %s "$@"\n' "$out/sidelane" >"$out/emulated"
    chmod +x "$out/emulated"
    run_e2e_tests "$out/emulated" tests/e2e/test_{streams,security}.py -k "$traffic"
}

# What the guest of test_systemd.py boots, with what the package depends on.
stage_guest() {
    require_packages iproute2 kmod python3 systemd ibverbs-providers libevent-dev libinih1 \
        libnghttp2-14 rdmacm-utils openssl
}

"stage_$1"
