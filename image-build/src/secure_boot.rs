//! Signing with the operator's Secure Boot keys.
//!
//! Debian's kernel trusts the firmware's `db` for modules too, so one key signs everything and no shim is needed.

use std::{
    ffi::OsStr,
    fs::{self, DirBuilder},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use outboard_config::{ClusterFile, Name};

use crate::{
    cache::{Cache, CacheKey},
    debian::{self, Tree},
};

const PACKAGES: [&str; 3] = ["efitools", "openssl", "sbsigntool"];
/// Each of the firmware's variables, and the key that signs its contents.
const VARIABLES: [(&str, &str); 3] = [("PK", "PK"), ("KEK", "PK"), ("db", "KEK")];
/// The fields of `struct module_signature` before the signature's length. They specify only that it is PKCS #7.
const MODULE_SIGNATURE_KIND: [u8; 8] = [0, 0, 2, 0, 0, 0, 0, 0];
const MODULE_SIGNATURE_MARK: &[u8] = b"~Module signature appended~\n";

struct SigningTools {
    tree: Tree,
    /// The key directory, which is each tool's working directory.
    dir: PathBuf,
}

impl SigningTools {
    fn fetch(file: &ClusterFile, cache: &Cache, refresh: bool, dir: PathBuf) -> Result<Self> {
        let (packages, sources) = (PACKAGES.map(str::to_owned), &file.config.image.apt_sources);
        let (tree, index) = cache.get_or_create("signing", &CacheKey::new((&packages, sources)), refresh, |tree| {
            log::info!("downloading Debian 13's signing tools");
            debian::unpack(tree, &packages, sources)
        })?;
        Ok(Self { tree: Tree::new(&tree, index), dir })
    }

    /// Runs `line`, which is a program and its arguments, separated by whitespace.
    fn run(&self, line: &str, add_arguments: impl FnOnce(&mut Command) -> &mut Command) -> Result<()> {
        let mut words = line.split_whitespace();
        let program = format!("/usr/bin/{}", words.next().unwrap_or_default());
        self.tree
            .run(&program, |command| {
                add_arguments(command.current_dir(&self.dir).env("OPENSSL_CONF", "/dev/null").args(words))
            })
            .map(drop)
    }

    /// Runs `line` with a temporary file as its next argument, and returns that file's contents.
    fn run_with_output_file(&self, line: &str, trailing_arguments: &[&OsStr]) -> Result<Vec<u8>> {
        let output = tempfile::NamedTempFile::new()?;
        let result = self.run(line, |command| command.arg(output.path()).args(trailing_arguments));
        result.with_context(|| format!("image.secure_boot: cannot use db.key and db.crt in {}", self.dir.display()))?;
        Ok(fs::read(&output)?)
    }
}

/// Generates a platform key, a key-exchange key and a signing key in the new directory `dir`, with their enrollment
/// files.
pub fn generate_keys(file: &ClusterFile, cache: &Cache, dir: &Path) -> Result<()> {
    let tools = SigningTools::fetch(file, cache, false, dir.to_owned())?;
    let result = DirBuilder::new().mode(0o700).create(dir);
    result.with_context(|| format!("cannot create {}; keys are never overwritten", dir.display()))?;
    // An incomplete directory would look complete, and would block another attempt.
    write_key_files(&tools, &file.config.cluster.name).inspect_err(|_| drop(fs::remove_dir_all(dir)))
}

fn write_key_files(tools: &SigningTools, cluster: &Name) -> Result<()> {
    let owner = CacheKey::new(cluster).to_uuid();
    for (name, parent) in VARIABLES {
        // RSA-2048 is all that UEFI requires firmware to support.
        let steps = [
            format!(
                "openssl req -x509 -newkey rsa:2048 -sha256 -noenc -days 18250 -subj /O={cluster}/CN=Outboard-{name} \
                 -keyout {name}.key -out {name}.crt"
            ),
            format!("openssl x509 -in {name}.crt -outform DER -out {name}.cer"),
            format!("cert-to-efi-sig-list -g {owner} {name}.crt {name}.esl"),
            format!("sign-efi-sig-list -k {parent}.key -c {parent}.crt {name} {name}.esl {name}.auth"),
        ];
        steps.iter().try_for_each(|step| tools.run(step, |command| command))?;
    }
    Ok(())
}

pub struct Signer {
    tools: SigningTools,
    /// As DER.
    pub certificate: Vec<u8>,
}

impl Signer {
    /// Returns the signer for `image.secure_boot`, or `None` if that is not set.
    pub fn open(file: &ClusterFile, cache: &Cache, refresh: bool) -> Result<Option<Self>> {
        let Some(dir) = file.config.image.secure_boot.as_ref().map(|dir| file.dir().join(dir)) else { return Ok(None) };
        let missing =
            || format!("image.secure_boot: cannot find {}; run `image-build secure-boot-keys`", dir.display());
        let tools = SigningTools::fetch(file, cache, refresh, dir.canonicalize().with_context(missing)?)?;
        let certificate = tools.run_with_output_file("openssl x509 -in db.crt -outform DER -out", &[])?;
        Ok(Some(Self { tools, certificate }))
    }

    pub fn sign_efi(&self, program: &[u8]) -> Result<Vec<u8>> {
        let unsigned = tempfile::NamedTempFile::new()?;
        fs::write(&unsigned, program)?;
        self.tools.run_with_output_file("sbsign --key db.key --cert db.crt --output", &[unsigned.path().as_ref()])
    }

    /// Returns `module` with a signature appended, in the format of the kernel's `sign-file`.
    pub fn sign_module(&self, module: &Path) -> Result<Vec<u8>> {
        let line = "openssl cms -sign -binary -noattr -nocerts -nosmimecap -md sha256 -signer db.crt -inkey db.key \
            -outform DER -out";
        let signature = self.tools.run_with_output_file(line, &["-in".as_ref(), module.as_ref()])?;
        let length = u32::try_from(signature.len())?.to_be_bytes();
        Ok([&fs::read(module)?[..], &signature, &MODULE_SIGNATURE_KIND, &length, MODULE_SIGNATURE_MARK].concat())
    }

    /// Returns the name and the path of each public file from which the firmware or systemd-boot can enroll the keys.
    pub fn list_enrollment_files(&self) -> impl Iterator<Item = (String, PathBuf)> {
        let names = VARIABLES.into_iter().flat_map(|(name, _)| ["auth", "cer"].map(|kind| format!("{name}.{kind}")));
        names.map(|name| (name.clone(), self.tools.dir.join(name))).filter(|(_, path)| path.exists())
    }
}
