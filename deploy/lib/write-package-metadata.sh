#!/bin/sh
# write-package-metadata.sh ROOT: records the origin of the files under ROOT where vulnerability
# scanners read it: the distribution's name, and each package's dpkg status and copyright file.
set -eu
root=$(realpath "$1")
copy=$(dirname "$0")/copy-with-libraries.sh
database=$root/var/lib/dpkg

# Prints "PACKAGE PATH" for each file. Before Debian 13, a package may list one without its /usr.
list_owners() {
    find "$root" -type f -printf '/%P\n' | sed 'p; s|^/usr/|/|' | sort -u |
        xargs -d '\n' dpkg-query --search 2>/dev/null | sed -n 's|^\([^ ]*\): /|\1 /|p'
}

# Copyright files refer to common-licenses for the text.
"$copy" "$root" /etc/os-release /etc/debian_version /usr/share/common-licenses/*
owned=$(list_owners)
packages=$(echo "$owned" | cut -d ' ' -f 1 | sort -u)

mkdir -p "$database/info"
echo 1 >"$database/info/format"
# shellcheck disable=SC2086
dpkg-query --status $packages >"$database/status"
for package in $packages; do
    "$copy" "$root" "/usr/share/doc/${package%:*}/copyright"
    list=$database/info/$package.list
    echo "$owned" | sed -n "s|^$package ||p" >"$list"
    dpkg-query --control-show "$package" md5sums |
        awk 'NR == FNR { present[$0]; next } ("/" $2) in present' "$list" - >"${list%.list}.md5sums"
done
