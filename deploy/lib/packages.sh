# shellcheck shell=bash
# Sourced by the project's commands: installs what they need, and builds.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
export PATH=$PATH:/usr/sbin:/sbin PYTHONPATH=$ROOT/tests/lab PYTHONDONTWRITEBYTECODE=1

CACHE=${SIDELANE_CACHE:-$ROOT/.cache}

# Only Debian's interpreter can import Debian's modules.
# shellcheck disable=SC2034
PYTHON=/usr/bin/python3

# shellcheck disable=SC2034
BUILD_PACKAGES=(binutils libc6-dev make ninja-build pkg-config python3 libibverbs-dev
    librdmacm-dev ibverbs-providers libevent-dev libnghttp2-dev libinih-dev libssl-dev)

# shellcheck disable=SC2034
GUEST_PACKAGES=(qemu-system-x86 busybox-static cpio kmod iproute2 xz-utils)

run_as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# print_install_hint DEBIAN_PACKAGE...: for a system without apt.
print_install_hint() {
    local column=0 installer name native_name translated=() untranslated=()
    if command -v dnf >/dev/null; then
        column=2 installer="dnf install"
    elif command -v apk >/dev/null; then
        column=3 installer="apk add"
    fi
    for name; do
        native_name=$(awk -v name="$name" -v n=$column 'n && $1 == name { print $n }' \
            "$ROOT/deploy/lib/package-names.txt")
        case $native_name in
        "") untranslated+=("$name") ;;
        -) ;;
        *) translated+=("${native_name//,/ }") ;;
        esac
    done
    echo "This system has no apt, so nothing is installed for you. If something is missing:"
    [ ${#translated[@]} = 0 ] || echo "  $installer ${translated[*]}"
    [ ${#untranslated[@]} = 0 ] || echo "  install what Debian calls: ${untranslated[*]}"
}

# require_packages DEBIAN_PACKAGE...: installs those that apt offers, and prints the other names.
require_packages() {
    local name missing=() offered=() unknown=()
    if ! command -v apt-get >/dev/null; then
        print_install_hint "$@" >&2
        return
    fi
    for name in "$@"; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$name" 2>/dev/null) == installed* ]] ||
            missing+=("$name")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    run_as_root apt-get update -qq
    # apt installs nothing if one name is unknown.
    mapfile -t offered < <(LC_ALL=C apt-cache policy "${missing[@]}" |
        awk '/^[^ ]/ { name = substr($1, 1, length($1) - 1) } /Candidate: [0-9]/ { print name }')
    for name in "${missing[@]}"; do
        [[ " ${offered[*]} " == *" $name "* ]] || unknown+=("$name")
    done
    [ ${#unknown[@]} = 0 ] ||
        echo "apt does not offer these. Install what Debian 12 calls: ${unknown[*]}" >&2
    [ ${#unknown[@]} = 0 ] || [ -z "${CI-}" ] || return 1
    [ ${#offered[@]} -gt 0 ] || return 0
    echo "Installing: ${offered[*]}" >&2
    run_quietly run_as_root sh "$ROOT/deploy/lib/apt-install.sh" "${offered[@]}"
}

# require_conda_packages ENVIRONMENT PACKAGE...: installs what Debian lacks into the cache, and adds
# it to PATH.
require_conda_packages() {
    export PATH=$CACHE/$1/bin:$PATH
    [ ! -d "$CACHE/$1/bin" ] || return 0
    if command -v micromamba >/dev/null; then
        run_quietly micromamba create -y -p "$CACHE/$1" -c conda-forge "${@:2}"
    else
        echo "Install micromamba, or else what conda-forge calls: ${*:2}" >&2
    fi
}

has_toolchain() {
    printf '16\n%s\n' "$("${CC:-cc}" -dumpversion 2>/dev/null)" | sort -CV &&
        printf '4.4\n%s\n' "$(cmake --version 2>/dev/null | awk 'NR == 1 { print $3 }')" | sort -CV
}

# Unless GCC 16 and CMake 4.4 are the defaults, installs them into the cache and adds them to PATH.
require_toolchain() {
    ! has_toolchain || return 0
    export PATH=$CACHE/toolchain/bin:$PATH
    if [ ! -e "$CACHE/toolchain/bin/cc" ] && command -v micromamba >/dev/null; then
        echo "Installing GCC 16 and CMake 4.4 into $CACHE/toolchain" >&2
        run_quietly "$ROOT/deploy/lib/install-toolchain.sh" "$CACHE/toolchain"
    fi
    ! has_toolchain || return 0
    echo "Sidelane needs GCC 16 as ${CC:-cc}, and CMake 4.4. Install them, or install" \
        "micromamba so that this command can fetch them from conda-forge." >&2
    return 1
}

# Prints a command's output only if it fails.
run_quietly() {
    local output
    output=$("$@" 2>&1) || {
        echo "$output" >&2
        return 1
    }
}

# build_targets DIRECTORY PRESET 'TARGET...' [CMAKE_OPTION...]: waits for any other build in
# DIRECTORY.
build_targets() {
    local directory=$1 targets generator=()
    read -ra targets <<<"$3"
    mkdir -p "$directory"
    # shellcheck disable=SC2094  # the directory is opened only to lock it
    {
        flock 3
        [ -f "$directory/CMakeCache.txt" ] || generator=(-G Ninja)
        run_quietly cmake -S "$ROOT" -B "$directory" --preset "$2" "${generator[@]}" "${@:4}" &&
            run_quietly cmake --build "$directory" --parallel "$(nproc)" --target "${targets[@]}"
    } 3<"$directory"
}
