//! The contents of a root image and of an initrd.

use std::{
    env,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use outboard_appliance::paths;
use outboard_config::NodeRole;

use super::{builder::Builder, drivers, libraries, services};
use crate::{
    contents::{Contents, Entry, MERGED_DIRS, normalize_path},
    debian::LIBRARY_DIR,
    nvidia::Driver,
    process,
};

/// A file below one of these directories would be hidden at boot.
const MOUNT_POINTS: [&str; 7] = ["/boot", "/dev", "/proc", "/run", "/sys", "/tmp", "/var"];

pub const OS_RELEASE: &str = concat!(
    "ID=outboard\nNAME=Outboard\nVERSION_ID=",
    env!("CARGO_PKG_VERSION"),
    "\nPRETTY_NAME=\"Outboard ",
    env!("CARGO_PKG_VERSION"),
    "\"\n"
);

const ETC: [(&str, &str); 6] = [
    (paths::VERSION_FILE, OS_RELEASE),
    ("/etc/passwd", "root:x:0:0::/:\nmessagebus:x:100:100::/:\nnobody:x:65534:65534::/:\n"),
    ("/etc/group", "root:x:0:\nmessagebus:x:100:\nnogroup:x:65534:\n"),
    ("/etc/hosts", "127.0.0.1 localhost\n::1 localhost\n"),
    ("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n"),
    (services::BUS_CONFIG_PATH, services::BUS_CONFIG),
];

/// glibc's other parts, which NVIDIA's libraries link to and which are opened by name.
const RUNTIME_LIBRARIES: &str =
    "libdl.so.2 libm.so.6 libpthread.so.0 librt.so.1 libutil.so.1 libgcc_s.so.1 libibverbs.so.1";

const VM_TOOLS: &str = "/usr/bin/qemu-system-x86_64 /usr/share/seabios/bios-256k.bin /usr/share/seabios/vgabios-stdvga.bin \
    /usr/share/qemu/efi-virtio.rom /usr/share/qemu/kvmvapic.bin /usr/share/qemu/linuxboot_dma.bin \
    /usr/share/OVMF/OVMF_CODE_4M.fd /usr/share/OVMF/OVMF_VARS_4M.fd \
    /usr/bin/qemu-img /usr/sbin/mke2fs /etc/mke2fs.conf";
const FIRMWARE_TOOL: &str = "/usr/bin/mstconfig /usr/share/mstflint/mlxconfig_dbs";

/// Returns the path in the image and the path on this machine of the program `name`, which ships beside this one.
pub fn find_program(builder: &Builder, name: &str) -> Result<(PathBuf, PathBuf)> {
    let source = env::current_exe()?.with_file_name(name);
    ensure!(source.is_file(), "{} is missing; keep the programs of dist/bin together", source.display());
    process::run_command("Debian 13's loader", &mut builder.tree.create_command(&source, &["--list".as_ref()]))
        .with_context(|| format!("{} cannot run on Debian 13's libraries; build it on Debian", source.display()))?;
    Ok((Path::new("/usr/bin").join(name), source))
}

/// Returns the path in the image and the path on this machine of each file that does not come from a Debian package.
pub fn list_local_files(builder: &Builder, role: NodeRole) -> Result<Vec<(PathBuf, PathBuf)>> {
    let mut files = vec![find_program(builder, "outboard")?];
    for name in ["libcuda.so.1", "libnvidia-ml.so.1"].into_iter().filter(|_| role.hosts_vms()) {
        let source = paths::find_client_library_directory()?.join(name);
        ensure!(source.is_file(), "{} is missing; keep dist/bin and dist/lib together", source.display());
        files.push((Path::new(paths::CLIENT_DIR).join(name), source));
    }
    let file = builder.file;
    let config = &file.config;
    let secure_boot = config.image.secure_boot.as_ref().map(|dir| file.dir().join(dir));
    let key_dirs = secure_boot.into_iter().chain([file.keys().dir().to_owned()]);
    let key_dirs: Vec<_> = key_dirs.filter_map(|dir| dir.canonicalize().ok()).collect();
    for (target, source) in config.image.files.iter().chain(config.services.iter().flat_map(|service| &service.files)) {
        let (target, source) = (normalize_path(target), file.dir().join(source));
        if let Some(mount_point) = MOUNT_POINTS.iter().find(|dir| target.starts_with(dir)) {
            anyhow::bail!(
                "{} would be hidden when {mount_point} is mounted; put it under /opt or /etc",
                target.display()
            );
        }
        let missing = || format!("cannot find {}, the source of {}", source.display(), target.display());
        let source = source.canonicalize().with_context(missing)?;
        // A root image is shared by all nodes, and a netboot server sends it to anyone.
        ensure!(
            !key_dirs.iter().any(|keys| keys.starts_with(&source) || source.starts_with(keys)),
            "{} would put the cluster's keys in the image",
            source.display()
        );
        files.push((target, source));
    }
    Ok(files)
}

/// Returns the contents that the root image and the initrd have in common.
fn list_base_contents(builder: &Builder, modules: &[&str]) -> Result<Contents> {
    let mut contents = Contents::default();
    MOUNT_POINTS.iter().try_for_each(|dir| contents.add(dir, Entry::Directory))?;
    MERGED_DIRS.iter().try_for_each(|dir| contents.link(dir, Path::new("usr").join(dir)))?;
    contents.add_from_tree(&builder.tree, paths::MODPROBE)?;
    contents.write("/etc/modprobe.d/outboard.conf", drivers::MODPROBE_CONF)?;
    let standard = modules.iter().flat_map(|group| group.split_whitespace()).map(str::to_owned);
    let module_names = standard.chain(builder.file.config.image.modules.clone()).collect();
    builder.kernel.add_modules(&builder.tree, &mut contents, module_names)?;
    Ok(contents)
}

pub fn list_initrd_contents(builder: &Builder) -> Result<Contents> {
    let mut contents = list_base_contents(builder, &[drivers::BOOT])?;
    let (path, source) = find_program(builder, "initd")?;
    contents.copy(&path, &source)?;
    contents.link("/init", path)?;
    libraries::add_required_libraries(&builder.tree, &mut contents)?;
    Ok(contents)
}

pub fn list_root_contents(builder: &Builder, role: NodeRole, driver: Option<&Driver>) -> Result<Contents> {
    let (tree, config) = (&builder.tree, &builder.file.config);
    let mut modules = vec![drivers::BOOT, drivers::ETHERNET, drivers::RDMA, drivers::PLATFORM];
    modules.extend(role.hosts_vms().then_some(drivers::VM_HOST));
    modules.extend(driver.map(Driver::dependencies));
    let mut contents = list_base_contents(builder, &modules)?;

    ETC.iter().try_for_each(|&(path, text)| contents.write(path, text))?;
    contents.link("/etc/resolv.conf", "/run/resolv.conf")?;
    contents.link("/etc/machine-id", paths::MACHINE_ID)?;
    let always_loaded = drivers::ALWAYS.split(' ').chain(config.image.modules.iter().map(String::as_str));
    contents.write(paths::MODULES, always_loaded.flat_map(|name| [name, "\n"]).collect::<String>())?;

    let libraries = RUNTIME_LIBRARIES.split(' ').chain(["libibverbs"]).map(|name| Path::new(LIBRARY_DIR).join(name));
    let firmware_tool = FIRMWARE_TOOL.split(' ').filter(|_| config.fabric.configure_firmware);
    let tools = VM_TOOLS.split_whitespace().chain(firmware_tool).filter(|_| role.hosts_vms());
    for path in
        libraries.chain(tools.chain([services::BUS_DAEMON, paths::FSCK_FAT, "/etc/libibverbs.d"]).map(PathBuf::from))
    {
        contents.add_from_tree(tree, path)?;
    }
    if let Some(driver) = driver {
        driver.add_to(&mut contents)?;
    }
    for (target, source) in list_local_files(builder, role)? {
        contents.copy(target, &source)?;
    }
    let daemons = [Some("noded"), role.serves_gpus().then_some("gpu-serverd"), role.hosts_vms().then_some("vm-agent")];
    for daemon in daemons.into_iter().flatten() {
        contents.link(Path::new("/usr/bin").join(daemon), "outboard")?;
    }

    let services = services::list_services(config, role, driver);
    for service in &services {
        let program =
            service.command.first().with_context(|| format!("the service {} has no command", service.name))?;
        if contents.get(program).is_none() {
            let remedy = "list it in the service's files, or its Debian package in image.packages";
            let describe_missing_program =
                || format!("the service {} runs {program}, which is not in the image; {remedy}", service.name);
            contents.add_from_tree(tree, program).with_context(describe_missing_program)?;
        }
    }
    contents.write(paths::SERVICES, outboard_appliance::services::encode(services)?)?;
    libraries::add_required_libraries(tree, &mut contents)?;
    Ok(contents)
}
