#!/usr/bin/env bash
# musl-libraries.sh PREFIX: builds the libraries that Debian has only for glibc, from the
# upstream archives in its source packages.
# They are shared, as a distribution's are, and unoptimised, to build faster.
set -euo pipefail
# shellcheck source=deploy/lib/packages.sh
. "$(dirname "$0")/../../deploy/lib/packages.sh"

prefix=$1
export CC=musl-gcc CFLAGS="-isystem $prefix/include" PKG_CONFIG_LIBDIR=$prefix/lib/pkgconfig
export LDFLAGS=-Wl,-rpath,$prefix/lib

# A mirror may list a version before it has its files.
fetch_source() {
    local version
    for version in $(apt-cache showsrc --only-source "$1" | sed -n 's/^Version: //p' | sort -rV); do
        if apt-get source --tar-only "$1=$version"; then return; fi
    done
    return 1
}

configure_cmake() {
    cmake -B out -G Ninja -DCMAKE_BUILD_TYPE=None -DBUILD_SHARED_LIBS=ON \
        -DCMAKE_INSTALL_PREFIX="$prefix" -DCMAKE_INSTALL_LIBDIR=lib "$@"
}

install_with_cmake() {
    configure_cmake "$@"
    ninja -C out install
}

build_cmocka() {
    install_with_cmake -DWITH_EXAMPLES=OFF
}

build_libevent() {
    install_with_cmake -DEVENT__LIBRARY_TYPE=SHARED \
        -DEVENT__DISABLE_{OPENSSL,BENCHMARK,TESTS,REGRESS,SAMPLES}=ON
}

build_libinih() {
    meson setup out --prefix "$prefix" --libdir lib -Dwith_INIReader=false
    ninja -C out install
}

build_nghttp2() {
    install_with_cmake -DENABLE_LIB_ONLY=ON -DENABLE_DOC=OFF -DBUILD_TESTING=OFF
}

# Its own rule for installing would compile everything again, for the static libraries.
build_openssl() {
    ./Configure --prefix="$prefix" --libdir=lib no-{apps,docs,engine,legacy,tests} linux-x86_64
    make build_generated
    make -j "$(nproc)" libssl.so exporters/{libcrypto,libssl,openssl}.pc
    cp -a lib{crypto,ssl}.so* "$prefix/lib"
    cp -r include/openssl "$prefix/include"
    cp exporters/*.pc "$prefix/lib/pkgconfig"
}

# Only the two libraries: no device is opened here, so no provider is needed.
build_rdma-core() {
    configure_cmake -DENABLE_RESOLVE_NEIGH=0 -DNO_MAN_PAGES=1 -DNO_PYVERBS=1
    ninja -C out ibverbs rdmacm
    cp -a out/lib/lib{ibverbs,rdmacm}.so* "$prefix/lib"
    cp -rL out/include/{infiniband,rdma} "$prefix/include"
    cp out/lib/pkgconfig/lib{ibverbs,rdmacm}.pc "$prefix/lib/pkgconfig"
}

if [ $# = 2 ]; then # one library, in a process of its own so that any failure ends it
    cd "$(mktemp -d)"
    fetch_source "$2"
    tar -xf ./*.orig.tar.[gx]z
    cd ./*/
    "build_$2"
    rm -r "$(dirname "$PWD")"
    exit
fi

if [ ! -d "$prefix" ]; then
    sed -n 's/^deb /deb-src /p' /etc/apt/sources.list >/etc/apt/sources.list.d/sources.list
    apt-get update -qq
    mkdir -p "$prefix"/{built,include,lib/pkgconfig}
    # musl-gcc does not see the kernel's headers.
    ln -s /usr/include/{linux,asm-generic,x86_64-linux-gnu/asm} "$prefix/include"
fi
for name in cmocka libevent libinih nghttp2 openssl rdma-core; do
    [ ! -e "$prefix/built/$name" ] || continue
    echo "Building $name for musl."
    run_quietly "$0" "$prefix" $name
    touch "$prefix/built/$name"
done
