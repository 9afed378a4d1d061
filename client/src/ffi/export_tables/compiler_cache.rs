//! The cache that the driver provides to NVRTC and nvJitLink. It is on the client machine's disk, as it is natively.
//!
//! An entry is a file whose name is the digest of the compiler's inputs. It starts with a checksum of that name and the
//! code, so a corrupt or partially written file is only a cache miss.

use std::{
    cell::Cell,
    env,
    fs::{self, DirBuilder},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use aws_lc_rs::digest::{self, Digest, SHA256, SHA256_OUTPUT_LEN};
use outboard_calls::{CStrPtr, In, Out, Status};

use crate::ffi::entry;

/// The number is the format version.
const CACHE_DIRECTORY: &str = "outboard-1";
const DEFAULT_MAX_CACHE_BYTES: u64 = 1 << 30;
/// Each shard is a subdirectory with an equal part of the size limit, so that a store need not list every file.
const SHARD_COUNT: u8 = 16;

/// The `output_kind` of the stage that precedes machine code.
const OUTPUT_PTX: u32 = 2;
const BITCODE_MAGIC: &[u8] = b"BC\xc0\xde";

thread_local! {
    /// The source digest and the key of the last PTX lookup. NVRTC next looks up machine code by the same bitcode, but
    /// without the options that produced the PTX, such as `--ftz`. That key must therefore be derived from this one.
    static LAST_PTX_LOOKUP: Cell<Option<(Digest, Digest)>> = const { Cell::new(None) };
}

pub struct CacheKey(Digest);

fn hash_parts(parts: &[&[u8]]) -> Digest {
    let mut hasher = digest::Context::new(&SHA256);
    for part in parts {
        hasher.update(&part.len().to_le_bytes());
        hasher.update(part);
    }
    hasher.finish()
}

impl CacheKey {
    fn get_path(&self) -> io::Result<PathBuf> {
        let configured = env::var_os("CUDA_CACHE_PATH").filter(|path| !path.is_empty()).map(PathBuf::from);
        let root =
            configured.or_else(|| Some(env::home_dir()?.join(".nv/ComputeCache"))).ok_or(io::ErrorKind::NotFound)?;
        let bytes = self.0.as_ref();
        Ok(root.join(CACHE_DIRECTORY).join((bytes[0] % SHARD_COUNT).to_string()).join(hex::encode(bytes)))
    }

    fn compute_checksum(&self, code: &[u8]) -> Digest {
        hash_parts(&[self.0.as_ref(), code])
    }

    fn read_code(&self) -> Option<Vec<u8>> {
        let mut contents = self.get_path().and_then(fs::read).ok()?;
        let (checksum, code) = contents.split_at_checked(SHA256_OUTPUT_LEN)?;
        (checksum == self.compute_checksum(code).as_ref()).then(|| contents.split_off(SHA256_OUTPUT_LEN))
    }

    fn write_code(&self, code: &[u8]) -> io::Result<()> {
        let path = self.get_path()?;
        let shard_directory = path.parent().unwrap_or(&path);
        DirBuilder::new().recursive(true).mode(0o700).create(shard_directory)?;
        fs::write(&path, [self.compute_checksum(code).as_ref(), code].concat())?;
        let max_bytes = env::var("CUDA_CACHE_MAXSIZE").ok().and_then(|size| size.parse().ok());
        evict_oldest(shard_directory, max_bytes.unwrap_or(DEFAULT_MAX_CACHE_BYTES) / u64::from(SHARD_COUNT))
    }
}

/// Keeps the newest files in `directory` that fit in `remaining_bytes`, and deletes the others.
fn evict_oldest(directory: &Path, mut remaining_bytes: u64) -> io::Result<()> {
    let describe_file = |file: fs::DirEntry| {
        let metadata = file.metadata().ok()?;
        Some((metadata.modified().ok()?, metadata.len(), file.path()))
    };
    let mut files: Vec<_> = fs::read_dir(directory)?.flatten().filter_map(describe_file).collect();
    files.sort_unstable();
    for (_, len, path) in files.into_iter().rev() {
        if len <= remaining_bytes {
            remaining_bytes -= len;
        } else {
            // Another process may have deleted it already.
            let _ = fs::remove_file(path);
        }
    }
    Ok(())
}

/// The arguments are those that versions 12.9, 13.0 and 13.5 pass. If this fails, they compile without the cache.
pub unsafe extern "C" fn create_key(
    key: Out<usize>,
    output_kind: u32,
    source: In<u8>,
    source_len: u32,
    options: CStrPtr,
    host: CStrPtr,
    compiler_date: CStrPtr,
    architecture: u32,
    unknown: u32,
) -> Status {
    entry::catch_panic(|| {
        if env::var_os("CUDA_CACHE_DISABLE").is_some_and(|value| value == "1") {
            return Err(Status::NOT_SUPPORTED);
        }
        let (source, integers) =
            (source.slice(source_len as usize)?, [output_kind, architecture, unknown].map(u32::to_le_bytes));
        let source_digest = hash_parts(&[source]);
        let input_digest = match LAST_PTX_LOOKUP.take() {
            _ if output_kind == OUTPUT_PTX || !source.starts_with(BITCODE_MAGIC) => source_digest,
            Some((ptx_source_digest, ptx_key)) if ptx_source_digest.as_ref() == source_digest.as_ref() => ptx_key,
            _ => return Err(Status::NOT_SUPPORTED),
        };
        let key_digest = hash_parts(&[
            integers.as_flattened(),
            input_digest.as_ref(),
            options.read()?.to_bytes(),
            host.read()?.to_bytes(),
            compiler_date.read()?.to_bytes(),
        ]);
        LAST_PTX_LOOKUP.set((output_kind == OUTPUT_PTX).then_some((source_digest, key_digest)));
        key.write(Box::into_raw(Box::new(CacheKey(key_digest))) as usize)
    })
}

pub extern "C" fn free_key(_: Option<Box<CacheKey>>) -> Status {
    Status::SUCCESS
}

/// `unknown`, here and in [`store_entry`], has only been observed to be 0.
pub unsafe extern "C" fn load_entry(key: Option<&CacheKey>, unknown: u32, output: Out<usize>, len: Out<u32>) -> Status {
    entry::catch_panic(|| {
        let code = key.filter(|_| unknown == 0).and_then(CacheKey::read_code).ok_or(Status::NOT_FOUND)?;
        len.write(code.len().try_into().map_err(|_| Status::NOT_FOUND)?)?;
        let buffer = std::ptr::NonNull::new(libc::malloc(code.len())).ok_or(Status::OUT_OF_MEMORY)?.as_ptr();
        buffer.copy_from_nonoverlapping(code.as_ptr().cast(), code.len());
        output.write(buffer as usize)
    })
}

pub unsafe extern "C" fn free_entry(buffer: *mut libc::c_void) -> Status {
    libc::free(buffer);
    Status::SUCCESS
}

pub unsafe extern "C" fn store_entry(key: Option<&CacheKey>, unknown: u32, code: In<u8>, len: u32) -> Status {
    entry::catch_panic(|| {
        let key = key.filter(|_| unknown == 0).ok_or(Status::INVALID_VALUE)?;
        key.write_code(code.slice(len as usize)?).map_err(|error| {
            log::debug!("cannot cache compiled code: {error}");
            Status::OPERATING_SYSTEM
        })
    })
}
