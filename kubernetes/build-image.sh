#!/bin/bash
# Writes an OCI image archive that has the files in ROOT, and the libraries that the programs in ROOT/usr/bin need.
# usage: build-image.sh OUTPUT NAME:TAG ROOT ENTRYPOINT…
set -euo pipefail
output=$1 name=$2 root=$3
shift 3

for program in "$root"/usr/bin/*; do ldd "$program"; done | grep -o '/[^ ]*' | sort -u | while read -r library; do
    install -D "$library" "$root$library"
done

layout=$(mktemp -d)
trap 'rm -rf "$layout"' EXIT
mkdir -p "$layout/blobs/sha256"
write_tar() { tar --sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner --mode=a+rX -C "$1" -c "${@:2}"; }

# Stores standard input as a blob of the media type $1, and prints its descriptor.
add_blob() {
    local digest
    digest=$(tee "$layout/blob" | sha256sum | cut -d' ' -f1)
    jq -n --arg type "application/vnd.oci.image.$1" --arg digest "sha256:$digest" \
        --argjson size "$(stat -c %s "$layout/blob")" '{mediaType: $type, digest: $digest, size: $size}'
    mv "$layout/blob" "$layout/blobs/sha256/$digest"
}

layer=$(write_tar "$root" . | add_blob layer.v1.tar)
config=$(jq -n --argjson layer "$layer" --args '{architecture: "amd64", os: "linux",
    config: {Entrypoint: $ARGS.positional, Env: ["PATH=/usr/bin"]}, rootfs: {type: "layers", diff_ids: [$layer.digest]}}' \
    "$@" | add_blob config.v1+json)
jq -n --argjson config "$config" --argjson layer "$layer" \
    '{schemaVersion: 2, mediaType: "application/vnd.oci.image.manifest.v1+json", config: $config, layers: [$layer]}' |
    add_blob manifest.v1+json |
    jq --arg name "$name" '{schemaVersion: 2, manifests: [.annotations = {"io.containerd.image.name": $name,
        "org.opencontainers.image.ref.name": ($name | sub(".*:"; ""))}]}' >"$layout/index.json"
echo '{"imageLayoutVersion": "1.0.0"}' >"$layout/oci-layout"
write_tar "$layout" oci-layout index.json blobs >"$output"
