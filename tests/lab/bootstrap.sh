#!/bin/sh
# Installs or unpacks Debian 13 packages, or those of $SUITE, in a directory.
# usage: bootstrap.sh DIRECTORY MMDEBSTRAP-OPTION...
set -eu
directory=$1
suite=${SUITE:-trixie}
shift
# mmdebstrap ignores this machine's apt settings, but may need its proxies to reach the mirror.
settings=$(apt-config dump --no-empty Acquire::http Acquire::https Acquire::Check-Valid-Until Acquire::Check-Date)
exec mmdebstrap --quiet --aptopt="$settings" "$@" "$suite" "$directory" "deb http://deb.debian.org/debian $suite main"
