#!/bin/bash
# Installs one package's files under ROOT.
# usage: stage.sh outboard|outboard-client DIST ROOT
set -euo pipefail
umask 022
dist=$2 root=$3
mkdir -p "$root/usr/lib"
install -Dm644 LICENSE "$root/usr/share/doc/$1/copyright"
case $1 in
outboard-client)
    install -Dm644 -t "$root/etc/ld.so.conf.d" packaging/client/zz-outboard.conf
    install -Dm644 -t "$root/usr/lib/udev/rules.d" lib/kit/src/70-outboard-userfaultfd.rules
    cp -RT "$dist/lib" "$root/usr/lib/outboard-client"
    ;;
outboard)
    install -Dm644 -t "$root/usr/lib/systemd/system" packaging/*/*.service packaging/*/*.timer
    install -Dm644 -t "$root/usr/share/dbus-1/system.d" lib/dbus/org.outboard.conf
    cp -RT docs "$root/usr/share/doc/outboard"
    install -D -t "$root/usr/share/outboard/slurm" packaging/slurm/{prolog,epilog,node-prolog,node-epilog,task-prolog}
    cp -RT "$dist" "$root/usr/lib/outboard"
    mkdir -p "$root/usr/bin"
    for name in outboard gpu-serverd image-build vm-agent; do ln -sf "../lib/outboard/bin/$name" "$root/usr/bin"; done
    ;;
esac
