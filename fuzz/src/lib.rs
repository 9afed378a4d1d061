//! Code shared by the fuzz targets in `bin/`.

use std::{env, fs, path::Path};

/// Writes valid `inputs` to the corpus directory, which is the last command-line argument.
pub fn seed_corpus(inputs: impl IntoIterator<Item = impl AsRef<[u8]>>) {
    let Some(corpus) = env::args_os().next_back().filter(|path| Path::new(path).is_dir()) else { return };
    for (index, input) in inputs.into_iter().enumerate() {
        fs::write(Path::new(&corpus).join(format!("seed-{index}")), input)
            .expect("cannot write to the corpus directory");
    }
}
