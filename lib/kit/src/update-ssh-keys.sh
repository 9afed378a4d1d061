#!/bin/sh
# Makes the default user's authorized_keys follow the file `ssh-keys` in this script's directory. cloud-init installs
# the keys only at the first boot, so this runs at every boot. Keys from any other source are left in place.
# usage: update-ssh-keys.sh [ROOT]
set -eu
PATH=/usr/sbin:/usr/bin:/sbin:/bin
root=${1:-}
new_keys=$(dirname "$0")/ssh-keys
applied_keys=$root/var/lib/outboard/ssh-keys

# Prints the name of cloud-init's default user. A later file overrides an earlier one.
get_default_user() {
    for file in "$root/etc/cloud/cloud.cfg" "$root"/etc/cloud/cloud.cfg.d/*.cfg; do
        [ ! -f "$file" ] || awk '
            $1 == "default_user:" { indent = index($0, $1); next }
            indent && NF && $1 !~ /^#/ && index($0, $1) <= indent { indent = 0 }
            indent && $1 == "name:" { gsub(/["\047]/, "", $2); print $2 }' "$file"
    done | tail -n 1
}

# Prints the file $1 without the keys that are no longer configured, followed by the configured keys that it lacks.
# Keys are compared by their base64 field, so options and comments that the user has edited are kept.
merge_keys() {
    awk -v applied="$applied_keys" -v new="$new_keys" '
        function find_key(    i) { for (i = 1; i <= NF; i++) if ($i ~ /^AAAA/) return $i; return $0 }
        FILENAME == applied { removed[find_key()] = 1; next }
        FILENAME == new { delete removed[find_key()]; lines[++count] = $0; keys[count] = find_key(); next }
        $1 ~ /^#/ { print; next }
        !(find_key() in removed) { present[find_key()] = 1; print }
        END { for (i = 1; i <= count; i++) if (!(keys[i] in present)) print lines[i] }
    ' "$applied_keys" "$new_keys" "$1"
}

umask 077
! cmp -s "$new_keys" "$applied_keys" || exit 0
(umask 022 && mkdir -p "${applied_keys%/*}")
touch "$applied_keys"
account=$(awk -F: -v user="$(get_default_user)" '$1 == user { print $3 ":" $4 ":" $6 }' "$root/etc/passwd")
# At the first boot the user does not exist yet, and cloud-init installs the keys when it creates the user.
if [ -n "$account" ]; then
    owner=${account%:*}
    ssh_directory=$root${account##*:}/.ssh
    [ -d "$ssh_directory" ] || install -d -m 700 -o "${owner%:*}" -g "${owner#*:}" "$ssh_directory"
    current=$ssh_directory/authorized_keys
    [ -e "$current" ] || current=/dev/null
    merged=$(mktemp "$ssh_directory/authorized_keys.XXXXXX")
    merge_keys "$current" >"$merged"
    chown "$owner" "$merged"
    sync "$merged"
    mv -f "$merged" "$ssh_directory/authorized_keys"
    ! command -v restorecon >/dev/null || restorecon -R "$ssh_directory"
    echo "outboard: updated $ssh_directory/authorized_keys" >&2
fi
cp "$new_keys" "$applied_keys"
