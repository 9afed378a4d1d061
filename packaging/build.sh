#!/bin/bash
# Writes the two Debian packages and the tarball.
# usage: build.sh DIST MANUALS-PROGRAM OLDEST-GLIBC OUTPUT-DIRECTORY
set -euo pipefail
umask 022
dist=$1 manuals=$2 glibc=$3 output_directory=$4
version=$("$dist/bin/outboard" --version | cut -d' ' -f2)
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct)}
export SOURCE_DATE_EPOCH
stage=$(mktemp -d)
trap 'rm -r "$stage"' EXIT
mkdir -p "$output_directory"

# usage: build_deb NAME CONTROL
build_deb() {
    packaging/stage.sh "$1" "$dist" "$stage/$1"
    sed "s/@VERSION@/$version/; s/@GLIBC@/$glibc/" "$2" >"$stage/$1/DEBIAN/control"
    dpkg-deb --root-owner-group -Zxz --build "$stage/$1" "$output_directory"
}

install -Dm644 -t "$stage/outboard-client/DEBIAN" packaging/client/triggers
install -t "$stage/outboard-client/DEBIAN" packaging/client/postinst
build_deb outboard-client packaging/client/control

install -D -t "$stage/outboard/DEBIAN" packaging/outboard/prerm
"$manuals" "$stage/outboard/usr/share"
install -Dm644 -t "$stage/outboard/usr/share/outboard/monitoring" packaging/monitoring/{alerts.yml,dashboard.json}
gzip -9n "$stage"/outboard/usr/share/man/man1/*
build_deb outboard packaging/outboard/control

name=outboard-$version-x86_64
cp -R "$dist" "$stage/$name"
cp -R LICENSE ./*.md docs packaging/slurm packaging/monitoring "$stage/$name"
tar -czf "$output_directory/$name.tar.gz" --sort=name --owner=0 --group=0 --mtime="@$SOURCE_DATE_EPOCH" -C "$stage" "$name"
