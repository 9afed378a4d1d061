//! Fetches, verifies and stores the base images from which disks are created.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use aws_lc_rs::digest;
use outboard_common::fs::{TEMP_FILE_PREFIX, remove_temp_files, rename_durably};
use outboard_config::vm::{Checksum, ImageName, Vm};
use tempfile::NamedTempFile;

use super::header::{ImageHeader, check_qcow2};
use super::space::DiskSpace;
use crate::util::{create_private_directory, ignore_not_found};

const HTTP_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Images(pub PathBuf);

impl Images {
    /// Creates the directory, and removes the temporary files of an earlier agent.
    pub fn initialize(&self) -> Result<()> {
        create_private_directory(&self.0)?;
        Ok(remove_temp_files(&self.0)?)
    }

    /// Fails if a disk cannot be created for `vm` because its image is neither stored nor available at a URL.
    pub fn check_available(&self, vm: &Vm) -> Result<()> {
        let name = &vm.image.name;
        ensure!(
            vm.image.url.is_some() || self.0.join(name.as_str()).exists(),
            "the host lacks the image {name}; send it with `outboard image push`"
        );
        Ok(())
    }

    /// Creates a temporary file for an image of `size` bytes. It is removed on drop unless passed to [`Self::commit`].
    pub fn create_temp_file(&self, size: u64) -> Result<NamedTempFile> {
        DiskSpace::measure(&self.0)?.require(size)?;
        NamedTempFile::with_prefix_in(TEMP_FILE_PREFIX, &self.0)
            .with_context(|| format!("cannot write in {}", self.0.display()))
    }

    pub fn commit(&self, temp_file: &NamedTempFile, name: &ImageName) -> Result<()> {
        ImageHeader::read_standalone(temp_file.path()).with_context(|| format!("{name} cannot be used"))?;
        Ok(rename_durably(temp_file.path(), self.0.join(name.as_str()))?)
    }

    /// Makes `base` a hard link to the image of `vm`. The link is what is verified, because the image may be replaced
    /// concurrently.
    pub fn link_base(&self, vm: &Vm, base: &Path) -> Result<ImageHeader> {
        /// Ensures that guests which start together from one image fetch it once.
        static FETCH_LOCK: Mutex<()> = Mutex::new(());
        let name = &vm.image.name;
        let path = self.0.join(name.as_str());
        let try_link = || {
            self.check_available(vm)?;
            ignore_not_found(fs::remove_file(base)).and_then(|()| fs::hard_link(&path, base))?;
            vm.checksum.as_ref().map_or(Ok(()), |checksum| verify_checksum(base, checksum, name.as_str()))
        };
        match vm.image.url.as_ref().zip(vm.checksum.as_ref()) {
            None => try_link()?,
            Some((url, checksum)) => {
                let _guard = FETCH_LOCK.lock().unwrap_or_else(PoisonError::into_inner);
                if try_link().is_err() {
                    let temp_file = self.fetch(url).with_context(|| format!("cannot fetch {url}"))?;
                    verify_checksum(temp_file.path(), checksum, url)?;
                    ignore_not_found(fs::remove_file(base)).and_then(|()| fs::hard_link(temp_file.path(), base))?;
                    self.commit(&temp_file, name)?;
                }
            }
        }
        let header = ImageHeader::read_standalone(base).with_context(|| format!("{name} cannot be used"))?;
        if header.format == "qcow2" {
            check_qcow2(base).with_context(|| format!("{name} is damaged; download it again"))?;
        }
        Ok(header)
    }

    fn fetch(&self, url: &str) -> Result<NamedTempFile> {
        log::info!("fetching {url}");
        let config = ureq::config::Config::builder().proxy(None);
        let config = config.timeout_connect(Some(HTTP_TIMEOUT)).timeout_per_read(Some(HTTP_TIMEOUT));
        let body = config.build().new_agent().get(url).call()?.into_body();
        let (mut temp_file, available_bytes) =
            (self.create_temp_file(body.content_length().unwrap_or(0))?, DiskSpace::measure(&self.0)?.transfer_limit());
        let length = io::copy(&mut body.into_reader().take(available_bytes + 1), &mut temp_file)?;
        ensure!(
            length <= available_bytes,
            "insufficient space: the image exceeds the {} MiB that the host has available",
            available_bytes >> 20
        );
        Ok(temp_file)
    }
}

fn verify_checksum(path: &Path, checksum: &Checksum, source: &str) -> Result<()> {
    let (algorithm, expected) = checksum.as_str().split_once(':').unwrap_or_default();
    let mut digest = digest::Context::new(if algorithm == "sha512" { &digest::SHA512 } else { &digest::SHA256 });
    let (mut file, mut buffer) = (File::open(path)?, vec![0; 1 << 20]);
    while let length @ 1.. = file.read(&mut buffer)? {
        digest.update(&buffer[..length]);
    }
    let actual = hex::encode(digest.finish());
    if !actual.eq_ignore_ascii_case(expected) {
        bail!(
            "{source} has the checksum {algorithm}:{actual}, which differs from the cluster file's; correct one of them"
        );
    }
    Ok(())
}
