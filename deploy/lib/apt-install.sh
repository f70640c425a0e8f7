#!/bin/sh
# apt-install.sh PACKAGE...: installs Debian packages, as root, without starting their servers or
# enabling them at boot. The tests start the servers that they need on their own ports.
set -eu
etc=${DPKG_ROOT-}/etc
policy=${DPKG_ROOT-}/usr/sbin/policy-rc.d

list_boot_links() {
    find "$etc" -maxdepth 4 -type l \( -path "$etc/systemd/system/*.wants/*" -o -path "$etc/rc?.d/S*" \)
}

disable_new_services() {
    list_boot_links | grep -vxF "$existing_links" | while read -r link; do
        case $link in
        "$etc"/rc?.d/*) mv "$link" "${link%/S*}/K${link##*/S}" ;; # as `update-rc.d disable` does
        *) dpkg-query --listfiles systemd 2>/dev/null | grep -qF "/${link##*/}" || rm "$link" ;;
        esac
    done
}

# A policy that the machine already has takes precedence.
if [ -e "$policy" ]; then
    policy=
else
    printf '#!/bin/sh\nexit 101\n' >"$policy"
    chmod +x "$policy"
fi
existing_links=$(list_boot_links)
trap '[ -z "$policy" ] || rm "$policy"; disable_new_services' EXIT
trap 'exit 1' HUP INT TERM
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
