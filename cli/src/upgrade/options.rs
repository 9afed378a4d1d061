//! The options that `outboard upgrade` and `outboard rollback` share.

#[derive(clap::Args)]
pub struct TrialOptions {
    /// How long to wait for a GPU server's programs to finish
    #[arg(long, value_name = "SECONDS", default_value_t = 3600)]
    pub drain_seconds: u32,
    /// End the programs that are still running after that. Also continue if gpu-serverd or vm-agent does not respond
    #[arg(long)]
    pub force: bool,
    /// How long the new image may take to become healthy, from the start of its kernel
    #[arg(long, value_name = "SECONDS", default_value_t = 900, value_parser = clap::value_parser!(u32).range(20..=86400))]
    pub trial_seconds: u32,
}
