#!/bin/sh
# copy-with-libraries.sh ROOT FILE...: copies each FILE, and the libraries that it loads, to the
# same path under ROOT. A FILE that is already under ROOT is not copied.
#
# Symbolic links are preserved: packages list a library by its full name, and `sidelane doctor`
# reads the version of rdma-core from that name.
set -eu
mkdir -p "$1"
root=$(realpath "$1")
shift

# copy_path PATH: also copies each directory and symbolic link that leads to PATH.
copy_path() (
    [ -n "$1" ] || return 0
    copy_path "${1%/*}"
    directory=$(cd -P "${1%/*}/" && pwd)
    path=${directory%/}/${1##*/}
    if [ -L "$root$path" ] || [ -e "$root$path" ]; then
        return 0
    elif [ -L "$path" ]; then
        cp -P "$path" "$root$path"
        target=$(readlink "$path")
        case $target in
        /*) copy_path "$target" ;;
        *) copy_path "${directory%/}/$target" ;;
        esac
    elif [ -d "$path" ]; then
        mkdir -m 755 "$root$path"
    else
        install "$path" "$root$path"
    fi
)

# ROOT has no ld.so.cache, so its loader searches only the default directories. ldd would use this
# machine's cache, which may prefer a library under a compiler's prefix.
loader=$(ldd /bin/sh | sed -n 's|^\t\(/[^ ]*\) (0x.*|\1|p')
list_libraries() {
    ldd "$1" >/dev/null 2>&1 || return 0 # not a dynamic ELF file
    env -u LD_LIBRARY_PATH -u LD_PRELOAD "$loader" --inhibit-cache --list "$(realpath "$1")"
}

files=$(realpath -es "$@")
libraries=$(for file; do list_libraries "$file" || exit; done)
{
    echo "$files"
    echo "$libraries" | sed -n 's|^\t[^/]*\(/[^ ]*\) (0x.*|\1|p'
} | sort -u | while read -r file; do
    case $file in
    "$root"/*) ;;
    *) copy_path "$file" ;;
    esac
done
