//! NVIDIA's driver, from the operator's `.run` file or from Debian's packages. Its libraries and firmware go into the
//! image byte for byte, as its license requires; only the kernel modules are compiled.

mod fabric_manager;
mod modules;

use std::{
    collections::BTreeMap,
    fmt::Debug,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use outboard_appliance::paths;
use outboard_config::ClusterFile;
use serde::{Deserialize, Serialize};

use self::fabric_manager::{FABRIC_MANAGER, NVLSM};
use crate::{
    cache::{self, Cache, CacheKey},
    contents::Contents,
    debian::{self, LIBRARY_DIR, Tree, join_under},
    process,
};

const DEBIAN_PACKAGES: [&str; 5] =
    ["libcuda1", "libnvidia-ml1", "libnvidia-ptxjitcompiler1", "libnvidia-nvvm4", "firmware-nvidia-gsp"];

/// The file name prefixes of the CUDA and NVML libraries, their run-time compilers and Fabric Manager's
/// library. A driver version may lack some.
const LIBRARIES: &str = include_str!("libraries.txt");

/// PyPI's current PyTorch is built for CUDA 13.0, which needs driver 580.
const RECOMMENDED_CUDA_VERSION: i32 = 13_000;
const DRIVER_ADVICE: &str = "set image.nvidia to the .run file of driver 580 or later";

/// The parts of an unpacked driver.
struct UnpackedDriver {
    library_dirs: Vec<PathBuf>,
    /// Holds the GSP firmware, at any depth.
    firmware: PathBuf,
    module_source: PathBuf,
    license: PathBuf,
    components: BTreeMap<String, String>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Record {
    version: String,
    /// The result of `cuDriverGetVersion`.
    cuda: i32,
    /// The stock modules that NVIDIA's need, separated by spaces.
    dependencies: String,
    components: BTreeMap<String, String>,
}

pub struct Driver {
    dir: PathBuf,
    record: Record,
    /// The cache entries with the files of Fabric Manager and of the NVLink Subnet Manager.
    fabric_manager: Vec<PathBuf>,
}

impl Driver {
    /// Returns the driver that `image.nvidia` selects, built for the kernel `release`.
    pub fn fetch(file: &ClusterFile, cache: &Cache, release: &str, refresh: bool) -> Result<Option<Self>> {
        let image = &file.config.image;
        let Some(driver_source) = &image.nvidia else {
            ensure!(image.fabric_manager.is_none(), "image.fabric_manager needs a driver; set image.nvidia");
            log::warn!("the image gets no NVIDIA driver, so it serves no GPU; {DRIVER_ADVICE}");
            return Ok(None);
        };
        let installer = (driver_source != "debian")
            .then(|| resolve_config_path(file, "image.nvidia", driver_source.as_ref()))
            .transpose()?;
        let components = [(FABRIC_MANAGER, &image.fabric_manager), (NVLSM, &image.nvlsm)];
        let archives = components.iter().filter_map(|(component, path)| {
            Some(resolve_config_path(file, component.key, path.as_ref()?).map(|path| (component, path)))
        });
        let archives = archives.collect::<Result<Vec<_>>>()?;

        let key = CacheKey::new((release, image.nvidia_proprietary, &image.apt_sources));
        let key = installer.iter().try_fold(key, |key, path| key.with_file_contents(path))?;
        let (dir, record) = cache.get_or_create("nvidia", &key, refresh, |dir| {
            log::info!("unpacking NVIDIA's driver");
            let temp_directory = tempfile::tempdir_in(dir)?;
            let unpacked = match &installer {
                Some(installer) => unpack_installer(installer, temp_directory.path(), image.nvidia_proprietary)?,
                None => unpack_debian(temp_directory.path(), image.nvidia_proprietary, &image.apt_sources)?,
            };
            let build = modules::ModuleBuild { release, sources: &image.apt_sources, strip: !image.nvidia_proprietary };
            install_driver(unpacked, &build, temp_directory.path(), &dir.join("files"))
        })?;
        let (level, message) = describe_cuda_support(&record.version, record.cuda);
        log::log!(level, "{message}");
        image.fabric_manager.iter().try_for_each(|archive| fabric_manager::check_version(archive, &record.version))?;
        let fabric_manager =
            archives.iter().map(|(component, path)| component.unpack(cache, path)).collect::<Result<_>>()?;
        Ok(Some(Self { dir, record, fabric_manager }))
    }

    pub fn add_to(&self, contents: &mut Contents) -> Result<()> {
        [&self.dir].into_iter().chain(&self.fabric_manager).try_for_each(|dir| contents.copy("/", &dir.join("files")))
    }

    /// Returns a value that changes whenever the driver's files do, for use in a cache key.
    pub fn identity(&self) -> impl Debug {
        (self.dir.file_name(), &self.record, self.fabric_manager.iter().map(|dir| dir.file_name()).collect::<Vec<_>>())
    }

    pub fn dependencies(&self) -> &str {
        &self.record.dependencies
    }

    pub fn has_fabric_manager(&self) -> bool {
        !self.fabric_manager.is_empty()
    }

    pub fn components(&self) -> BTreeMap<String, String> {
        let mut components = self.record.components.clone();
        let names = ["nvidia-driver"].into_iter().chain(self.has_fabric_manager().then_some("nvidia-fabric-manager"));
        components.extend(names.map(|name| (name.to_owned(), self.record.version.clone())));
        components
    }
}

fn describe_cuda_support(driver_version: &str, cuda_version: i32) -> (log::Level, String) {
    let (major, minor) = (cuda_version / 1000, cuda_version % 1000 / 10);
    let message = format!("NVIDIA's driver {driver_version} supports programs built for CUDA {major}.{minor} or older");
    if cuda_version >= RECOMMENDED_CUDA_VERSION {
        return (log::Level::Info, message);
    }
    (log::Level::Warn, format!("{message}, so the PyTorch of `pip install torch` will find no GPU; {DRIVER_ADVICE}"))
}

fn resolve_config_path(file: &ClusterFile, key: &str, path: &Path) -> Result<PathBuf> {
    let path = file.dir().join(path);
    path.canonicalize().with_context(|| format!("{key}: cannot find {}", path.display()))
}

fn unpack_installer(installer: &Path, temp_directory: &Path, proprietary: bool) -> Result<UnpackedDriver> {
    let mut command = Command::new("sh");
    command.arg(installer).args(["--extract-only", "--target", "driver"]).current_dir(temp_directory);
    let dir = temp_directory.join("driver");
    process::run_command("the installer", &mut command)
        .and_then(|_| Ok(dir.join("nvidia-installer").metadata()?))
        .with_context(|| format!("image.nvidia: {} is not an NVIDIA .run installer", installer.display()))?;
    let module_source = dir.join(if proprietary { "kernel" } else { "kernel-open" });
    ensure!(
        module_source.is_dir(),
        "the installer lacks the selected kind of kernel modules; change image.nvidia_proprietary"
    );
    Ok(UnpackedDriver {
        firmware: dir.join("firmware"),
        license: dir.join("LICENSE"),
        module_source,
        library_dirs: vec![dir],
        components: BTreeMap::new(),
    })
}

fn unpack_debian(temp_directory: &Path, proprietary: bool, sources: &[String]) -> Result<UnpackedDriver> {
    let modules = if proprietary { "nvidia-kernel-dkms" } else { "nvidia-open-kernel-dkms" };
    let packages: Vec<_> = DEBIAN_PACKAGES.into_iter().chain([modules]).map(str::to_owned).collect();
    let tree = Tree::new(temp_directory, debian::unpack(temp_directory, &packages, sources)?);
    let module_source = fs::read_dir(tree.host_path("/usr/src"))?.flatten().map(|entry| entry.path());
    let mut module_source = module_source.filter(|dir| dir.join("nvidia-uvm").is_dir());
    Ok(UnpackedDriver {
        library_dirs: vec![tree.host_path(LIBRARY_DIR), tree.host_path(LIBRARY_DIR).join("nvidia/current")],
        firmware: tree.host_path("/usr/lib/firmware/nvidia"),
        module_source: module_source.next().with_context(|| format!("{modules} contains no module source"))?,
        license: tree.host_path("/usr/share/doc/libcuda1/copyright"),
        components: tree.index.versions.into_iter().filter(|(name, _)| packages.contains(name)).collect(),
    })
}

/// Writes the driver's files below `output_directory`, at their paths in the image.
fn install_driver(
    driver: UnpackedDriver,
    build: &modules::ModuleBuild,
    temp_directory: &Path,
    output_directory: &Path,
) -> Result<Record> {
    let mut contents = Contents::default();
    let mut version = None;
    for entry in driver.library_dirs.iter().flat_map(fs::read_dir).flatten() {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.file_type()?.is_file() && LIBRARIES.lines().any(|prefix| name.starts_with(prefix)) {
            contents.copy(Path::new(LIBRARY_DIR).join(&name), &entry.path())?;
            let bytes = fs::read(entry.path())?;
            if let Some(soname) = goblin::elf::Elf::parse(&bytes)?.soname.filter(|soname| *soname != name) {
                contents.link(Path::new(LIBRARY_DIR).join(soname), &name)?;
            }
            version = version.or(name.strip_prefix("libcuda.so.").map(str::to_owned));
        }
    }
    let version = version.context("the driver has no libcuda.so")?;
    contents.link(Path::new(LIBRARY_DIR).join("libcuda.so"), "libcuda.so.1")?;
    contents.copy("/usr/share/doc/nvidia/LICENSE", &driver.license)?;
    contents.write(paths::NVIDIA_VERSION, format!("{version}\n"))?;
    for entry in cache::walk_sorted(&driver.firmware) {
        let entry = entry?;
        if entry.file_type().is_file() {
            contents
                .copy(Path::new("/usr/lib/firmware/nvidia").join(&version).join(entry.file_name()), entry.path())?;
        }
    }

    log::info!("compiling NVIDIA's kernel modules for Linux {}, which takes several minutes", build.release);
    let dependencies = build.run(&driver.module_source, temp_directory, &mut contents)?;
    contents.write_to_directory(output_directory)?;
    let cuda = query_cuda_version(&join_under(output_directory, LIBRARY_DIR.as_ref()).join("libcuda.so.1"))?;
    Ok(Record { version, cuda, dependencies, components: driver.components })
}

/// Calls `cuDriverGetVersion` in `libcuda`, which works without a GPU or a kernel module.
fn query_cuda_version(libcuda: &Path) -> Result<i32> {
    let mut version = 0;
    // SAFETY: loading runs the library's constructors, and the operator chose it as the nodes' driver. The signature
    // is cuda.h's, and `version` outlives the call.
    let status = unsafe {
        let library = libloading::Library::new(libcuda)?;
        library.get::<unsafe extern "C" fn(*mut i32) -> i32>(b"cuDriverGetVersion")?(&mut version)
    };
    ensure!(status == 0, "cuDriverGetVersion failed with error {status}");
    Ok(version)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn driver_before_580_causes_warning() {
        for (driver, cuda) in [("550.163.01", 12_040), ("570.86.15", 12_080)] {
            let (level, message) = describe_cuda_support(driver, cuda);
            assert!(level == log::Level::Warn && message.ends_with("580 or later"), "{message}");
        }
        assert_eq!(describe_cuda_support("580.65.06", 13_000).0, log::Level::Info);
    }
}
