#!/bin/sh
# Cargo runs this in place of cmake; see .cargo/config.toml. For ibverbs-sys it only links the headers of the vendored
# rdma-core into the directory where that crate's bindgen step looks for them.
set -eu
[ "${CARGO_PKG_NAME-}" = ibverbs-sys ] || exec cmake "$@"
source_directory=$CARGO_MANIFEST_DIR/vendor/rdma-core
mkdir -p "$OUT_DIR/include/infiniband" "$OUT_DIR/include/rdma"
ln -sf "$source_directory"/libibverbs/*.h "$source_directory/kernel-headers/rdma/ib_user_ioctl_verbs.h" "$OUT_DIR/include/infiniband"
ln -sf "$source_directory"/kernel-headers/rdma/*.h "$OUT_DIR/include/rdma"
# libclang is packaged without the compiler's own headers.
ln -sf "$(cc -print-file-name=include/stddef.h)" "$OUT_DIR/include"
