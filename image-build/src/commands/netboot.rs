//! `image-build netboot`

use anyhow::Result;

use crate::netboot::files;

pub fn run(output: &super::options::Output) -> Result<()> {
    output.build_into_directory(files::write_netboot_files)
}
