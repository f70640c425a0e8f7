#!/bin/sh
# check-glibc.sh VERSION LIBRARY: fails if the library needs a glibc newer than that.
#
# A loader refuses to start a program whose preloaded library requires a newer glibc, and newer
# headers and linkers add such requirements to unchanged code.
set -eu
headers=$(objdump -p "$2")
status=0
for version in $(echo "$headers" | sed -n '/^Version References:/,$s/.* GLIBC_//p'); do
    # A name, such as ABI_DT_RELR, sorts after every number.
    printf '%s\n' "$version" "$1" | sort -CV && continue
    echo "$2 needs GLIBC_$version, which glibc $1 lacks" >&2
    objdump -T "$2" | grep -wF "GLIBC_$version" >&2 || true
    status=1
done
exit $status
