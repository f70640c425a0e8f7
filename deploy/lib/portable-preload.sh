#!/bin/sh
# portable-preload.sh DIRECTORY: builds the library for application images, in DIRECTORY/musl and
# DIRECTORY/glibc. `sidelane preload` reads them from PREFIX/lib/sidelane. It needs GCC 16 as gcc,
# and musl-gcc.
#
# A loader refuses to start a program whose preloaded library requires a newer glibc. So this
# build references no symbol version, and may use only the symbols of glibc 2.17.
set -eu
top=$(cd "$(dirname "$0")/../.." && pwd)
mkdir -p "$1/glibc" "$1/musl"
out=$(cd "$1" && pwd)
library=libsidelane-preload.so
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
cd "$work"

# compile_library COMPILER [OPTION...]
compile_library() {
    # shellcheck disable=SC2086
    "$@" -r -nostdlib -std=c23 -D_GNU_SOURCE -U_FORTIFY_SOURCE -fPIC -fno-plt -fvisibility=hidden \
        -fzero-init-padding-bits=all -fstack-protector-strong -fstack-clash-protection \
        ${CFLAGS:--O2 -DNDEBUG} -I"$top" -I"$top/preload" "$top"/preload/*/*.c
}
link="-shared -s -fno-link-libatomic -Wl,-z,relro,-z,now,-z,noexecstack,-Bsymbolic-functions"

# musl-gcc does not see the kernel's headers.
mkdir kernel
ln -s /usr/include/linux /usr/include/asm-generic "/usr/include/$(gcc -print-multiarch)/asm" kernel
export REALGCC=gcc
compile_library musl-gcc -o musl.o -isystem kernel
# shellcheck disable=SC2086
musl-gcc $link -Wl,--no-undefined -o "$out/musl/$library" musl.o

compile_library gcc -o glibc.o
# Linking against empty libraries leaves the versions out. Before glibc 2.34 the last two hold part
# of what is needed; a later image may lack them, and then gets the empty ones.
for name in libc.so.6 libdl.so.2 libpthread.so.0; do
    gcc -shared -s -nostdlib -Wl,-soname,$name -o $name -x c /dev/null
done
cp libdl.so.2 libpthread.so.0 "$out/glibc"
# shellcheck disable=SC2016,SC2086
gcc $link -nodefaultlibs -Wl,--no-as-needed,--enable-new-dtags,-rpath,'/$LIB:/usr/$LIB:$ORIGIN' \
    -o "$out/glibc/$library" glibc.o ./libc.so.6 ./libdl.so.2 ./libpthread.so.0 -lc_nonshared -lgcc

nm -D --defined-only "$(gcc -print-file-name=libc.so.6)" |
    sed -nE 's/.* ([^@ ]+)@+GLIBC_2\.([0-9]|1[0-7])(\.[0-9]+)?$/\1/p' >allowed
if nm -D "$out/glibc/$library" | sed -n 's/^ *U //p' | grep -vxFf allowed >&2; then
    echo "$0: the library needs the symbols above, which glibc 2.17 lacks" >&2
    exit 1
fi
