//! The downloaded inputs from which a cluster's systems are built.

use anyhow::Result;
use outboard_config::{ClusterFile, NodeRole};

use super::{kernel::Kernel, kernel_args::format_kernel_arguments};
use crate::{
    cache::{self, Cache, CacheKey},
    debian::{self, Tree},
    nvidia::Driver,
    secure_boot::Signer,
};

/// The packages whose files go into images, followed by the tools that build them.
const PACKAGES: &str = "linux-image-amd64 kmod dbus-daemon libgcc-s1 libstdc++6 ibverbs-providers qemu-system-x86 ovmf \
    qemu-utils mstflint firmware-bnx2 firmware-bnx2x firmware-intel-misc firmware-misc-nonfree firmware-qlogic firmware-realtek \
    systemd-boot-efi ipxe erofs-utils cryptsetup-bin e2fsprogs dosfstools mtools";
const STALE_DAYS: u64 = 14;

/// The inputs from which all systems of one cluster are built.
pub struct Builder<'a> {
    pub file: &'a ClusterFile,
    pub tree: Tree,
    pub signer: Option<Signer>,
    pub(super) cache: Cache,
    pub(super) kernel: Kernel,
    pub(super) driver: Option<Driver>,
}

impl<'a> Builder<'a> {
    /// Downloads what `roles` need, unless it is cached and `refresh` is off.
    pub fn new(file: &'a ClusterFile, cache: Cache, refresh: bool, roles: &[NodeRole]) -> Result<Self> {
        let image = &file.config.image;
        roles.iter().try_for_each(|&role| format_kernel_arguments(role, &image.kernel_args).map(drop))?;
        let signer = Signer::open(file, &cache, refresh)?;
        let packages: Vec<_> = PACKAGES.split(' ').map(str::to_owned).chain(image.packages.clone()).collect();
        let (dir, index) =
            cache.get_or_create("debian", &CacheKey::new((&packages, &image.apt_sources)), refresh, |dir| {
                log::info!("downloading Debian 13's kernel, libraries and tools");
                debian::unpack(dir, &packages, &image.apt_sources)
            })?;
        if let days @ STALE_DAYS.. = cache::get_age_in_days(&dir) {
            log::warn!("the cached packages are {days} days old; --refresh fetches Debian's security updates");
        }
        let tree = Tree::new(&dir, index);
        let kernel = Kernel::from_tree(&tree)?;
        let needs_driver = roles.iter().any(|role| role.serves_gpus());
        let driver = if needs_driver { Driver::fetch(file, &cache, &kernel.release, refresh)? } else { None };
        Ok(Self { file, tree, signer, cache, kernel, driver })
    }

    /// Signs the EFI executable `program` if the cluster uses Secure Boot.
    pub fn sign_if_enabled(&self, program: Vec<u8>) -> Result<Vec<u8>> {
        match &self.signer {
            Some(signer) => signer.sign_efi(&program),
            None => Ok(program),
        }
    }
}
