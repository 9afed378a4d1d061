#!/bin/bash
# Installs those of the given Debian packages that are missing. Fails if that would remove an installed package.
# usage: install-packages.sh PACKAGE...
set -euo pipefail

# Parallel make jobs run this script concurrently, and apt-get fails if another instance holds its lock.
exec {lock}<"$0"
flock "$lock"

missing=()
for package in "$@"; do
    [ "$(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
done
((${#missing[@]} > 0)) || exit 0

apt_get=(env DEBIAN_FRONTEND=noninteractive apt-get --quiet -o DPkg::Lock::Timeout=600)
((EUID == 0)) || apt_get=(sudo "${apt_get[@]}")
echo "Installing ${missing[*]}"
"${apt_get[@]}" update {lock}<&-
if ! "${apt_get[@]}" install --yes --no-remove --no-install-recommends "${missing[@]}" {lock}<&-; then
    echo "cannot install ${missing[*]}; resolve the error above, or install these packages manually" >&2
    exit 1
fi
