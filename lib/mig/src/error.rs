//! MIG reconciliation errors.

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Nvml(#[from] outboard_nvml::Error),
    #[error("no GPU has that index; correct the layout's `gpus`")]
    NoGpu,
    #[error(transparent)]
    Layout(#[from] LayoutError),
}

/// Why a layout cannot be applied to a GPU.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LayoutError {
    #[error("the GPU does not support MIG; remove it from the layout's `gpus`")]
    Unsupported,
    #[error("the GPU has no profile {requested}; use {}", available.join(", "))]
    UnknownProfile { requested: String, available: Vec<String> },
    #[error("the instances do not fit on the GPU; use fewer or smaller ones (see `nvidia-smi mig -lgipp`)")]
    DoesNotFit,
}
