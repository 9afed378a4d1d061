//! Building a role's initrd and root image.

use std::{
    collections::BTreeMap,
    env,
    fs::{self, File},
    io::BufWriter,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use outboard_appliance::{
    cmdline::{Cmdline, Root, Verity},
    partitions::BLOCK_SIZE,
};
use outboard_config::NodeRole;
use serde::{Deserialize, Serialize};

use super::{builder::Builder, kernel_args::format_kernel_arguments, root, services};
use crate::{
    cache::{self, CacheKey},
    contents::Contents,
    debian::{self, Tree},
    nvidia::Driver,
};

#[derive(Serialize, Deserialize)]
struct Record {
    verity: Verity,
    /// Versions by name.
    components: BTreeMap<String, String>,
}

pub struct System {
    dir: PathBuf,
    record: Record,
    kernel_arguments: String,
    pub kernel: PathBuf,
}

impl System {
    pub fn root_image(&self) -> PathBuf {
        self.dir.join("root.img")
    }

    pub fn initrd(&self) -> PathBuf {
        self.dir.join("initrd")
    }

    pub fn verity(&self) -> &Verity {
        &self.record.verity
    }

    pub fn cmdline(&self, root: Root) -> String {
        format!("{} {}", self.kernel_arguments, Cmdline { root, verity: self.verity().clone(), enroll_url: None })
    }

    pub fn write_components(&self, path: &Path) -> Result<()> {
        fs::write(path, format_components(&self.record.components))
            .with_context(|| format!("cannot write {}", path.display()))
    }
}

/// Returns the system for `role`, from the cache if its inputs have not changed.
pub fn build_system(builder: &Builder, role: NodeRole) -> Result<System> {
    let config = &builder.file.config;
    let driver = builder.driver.as_ref().filter(|_| role.serves_gpus());
    let mut key = CacheKey::new((role, &builder.tree.index.versions, &config.image.modules))
        .with_value((config.fabric.configure_firmware, builder.signer.as_ref().map(|signer| &signer.certificate)))
        .with_value((services::list_services(config, role, driver), driver.map(Driver::identity)))
        .with_file_contents(&env::current_exe()?)?;
    for (target, source) in
        root::list_local_files(builder, role)?.into_iter().chain([root::find_program(builder, "initd")?])
    {
        key = key.with_value(target).with_file_contents(&source)?;
    }
    let (dir, record) =
        builder.cache.get_or_create("system", &key, false, |dir| assemble_system(builder, dir, role, driver))?;
    Ok(System {
        dir,
        record,
        kernel_arguments: format_kernel_arguments(role, &config.image.kernel_args)?,
        kernel: builder.kernel.image(&builder.tree),
    })
}

/// Writes the initrd and the root image to `dir`.
fn assemble_system(builder: &Builder, dir: &Path, role: NodeRole, driver: Option<&Driver>) -> Result<Record> {
    log::info!("assembling the {} root, with Linux {}", role.as_str(), builder.kernel.release);
    let temp_directory = dir.join("scratch");
    let mut contents = root::list_root_contents(builder, role, driver)?;
    if let Some(signer) = &builder.signer {
        // Debian's own modules are signed already, and compressed.
        let is_module = |path: &Path| path.extension().is_some_and(|extension| extension == "ko");
        contents.rewrite(is_module, |module| signer.sign_module(module))?;
    }
    let mut initrd = root::list_initrd_contents(builder)?;
    builder.kernel.index_modules(&builder.tree, &mut contents, &temp_directory.join("root-modules"))?;
    builder.kernel.index_modules(&builder.tree, &mut initrd, &temp_directory.join("initrd-modules"))?;
    initrd.write_cpio(BufWriter::new(File::create(dir.join("initrd"))?))?;

    let mut components = BTreeMap::from([("outboard".to_owned(), env!("CARGO_PKG_VERSION").to_owned())]);
    components.extend(driver.into_iter().flat_map(Driver::components));
    let boot_loaders = ["systemd-boot-efi", "ipxe"].map(str::to_owned);
    for package in contents.packages.clone().into_iter().chain(initrd.packages).chain(boot_loaders) {
        // Some packages share another's copyright file, through a link that may lead out of the tree.
        let copyright = format!("/usr/share/doc/{package}/copyright");
        if builder.tree.find_package(copyright.as_ref()).is_some() {
            contents.add_from_tree(&builder.tree, copyright)?;
        }
        components.extend(builder.tree.index.versions.get(&package).map(|version| (package, version.clone())));
    }
    contents.write("/usr/share/outboard/components.txt", format_components(&components))?;

    log::info!("compressing the root image and computing its hash tree");
    let verity = write_root_image(&builder.tree, &contents, &temp_directory.join("root"), &dir.join("root.img"))?;
    cache::remove_directory(&temp_directory)?;
    Ok(Record { verity, components })
}

/// Writes `contents` as erofs, followed by its verity tree.
fn write_root_image(tree: &Tree, contents: &Contents, staging: &Path, image: &Path) -> Result<Verity> {
    contents.write_to_directory(staging)?;
    tree.run("/usr/bin/mkfs.erofs", |command| {
        command.args(["--quiet", "--all-root", "-x-1", "-Uclear", &format!("-T{}", debian::TIMESTAMP)]);
        // The worker count is fixed, because it may affect the output.
        command.args(["-zzstd,level=9", "-C65536", "--workers=4", &format!("-b{BLOCK_SIZE}")]).args([image, staging])
    })?;
    let size = image.metadata()?.len();
    let data_blocks = size / BLOCK_SIZE;
    let report = tree.run("/usr/sbin/veritysetup", |command| {
        command.args(["format", "--no-superblock", "--salt=-", "--hash=sha256"]).args([image, image]);
        command.args([format!("--hash-offset={size}"), format!("--data-blocks={data_blocks}")])
    })?;
    let hash =
        report.lines().find_map(|line| line.strip_prefix("Root hash:")).context("veritysetup printed no root hash")?;
    Ok(Verity { root_hash: hash.trim().to_owned(), data_blocks })
}

fn format_components(components: &BTreeMap<String, String>) -> String {
    components.iter().map(|(name, version)| format!("{name} {version}\n")).collect()
}
