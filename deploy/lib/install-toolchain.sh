#!/bin/sh
# install-toolchain.sh PREFIX: installs GCC 16 and CMake 4.4 from conda-forge, for distributions
# that lack them. Add PREFIX/bin to PATH to use them. It needs micromamba.
#
# The compiler is configured to use this system's headers and libraries, so that the programs it
# builds do not depend on PREFIX. Only sanitizer builds load their runtime from there.
set -eu
if [ $# != 1 ] || ! command -v micromamba >/dev/null; then
    echo "Usage: $0 PREFIX, with micromamba on the PATH" >&2
    exit 2
fi
mkdir -p "$1"
prefix=$(realpath "$1")
machine=$(uname -m)
case $machine in
x86_64) platform=linux-64 ;;
*) platform=linux-$machine ;;
esac

# Separate environments keep CMake's OpenSSL and nghttp2 out of the linker's search path.
micromamba create -qy -p "$prefix/gcc" -c conda-forge "gcc_impl_$platform=16"
micromamba create -qy -p "$prefix/cmake" -c conda-forge cmake=4.4

# These specs replace conda-forge's, which add an rpath to every program. They add Debian's
# multiarch directories.
tools=$prefix/gcc/bin/$machine-conda-linux-gnu
cat >"$("$tools-gcc" -print-file-name=specs)" <<END
$("$tools-gcc" -dumpspecs)

*multilib:
.:../lib64:$machine-linux-gnu ;

*link:
+ %{fsanitize=*:-rpath $prefix/gcc/lib}

END

mkdir -p "$prefix/bin"
for name in gcc-ar gcc-nm gcc-ranlib; do ln -sf "$tools-$name" "$prefix/bin/$name"; done
for name in cmake cpack ctest; do ln -sf "$prefix/cmake/bin/$name" "$prefix/bin"; done
printf '#!/bin/sh\nexec "%s" --sysroot=/ "$@"\n' "$tools-gcc" >"$prefix/bin/gcc"
chmod +x "$prefix/bin/gcc"
ln -sf gcc "$prefix/bin/cc"
