//! The main job, as `make demo` shows it: a stock guest with a virtual function runs CUDA over RDMA.

#[test]
fn guest_runs_cuda_over_rdma() {
    outboard_lab::demo::run("guest");
}
