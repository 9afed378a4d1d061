//! The client file, which tells the client where its GPU servers are, so that programs need no environment variables.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use outboard_protocol::LinkKind;
use serde::Deserialize;

const FORMAT_VERSION: u32 = 1;
const MAX_FILE_BYTES: u64 = 64 << 10;

/// Unknown keys are ignored, because the file may be newer than the client that reads it.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct ClientFile {
    /// `HOST:PORT` addresses, tried in order.
    pub servers: Vec<String>,
    /// The tenant's key file. In the file, a relative path starts at the file's directory.
    pub identity: PathBuf,
    /// `None` selects the fastest link that works.
    pub link: Option<LinkKind>,
    /// The lease holder whose devices programs use. `None` selects the unleased devices.
    pub lease: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error("{}: {problem}; correct the file", path.display())]
    Invalid { path: PathBuf, problem: String },
}

impl ClientFile {
    pub const PATH: &str = "/etc/outboard/client.toml";

    /// Returns `$OUTBOARD_CLIENT` if it is set, or else [`Self::PATH`] if that exists. `$OUTBOARD_SYSTEM_CONFIG_DIR`
    /// replaces the directory of that path.
    pub fn default_path() -> Option<PathBuf> {
        let get_path_variable = |name| std::env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
        get_path_variable("OUTBOARD_CLIENT").or_else(|| {
            let path = get_path_variable("OUTBOARD_SYSTEM_CONFIG_DIR")
                .map_or_else(|| Self::PATH.into(), |directory| directory.join("client.toml"));
            // An inaccessible path is returned too, so that loading it reports the error.
            (!matches!(std::fs::exists(&path), Ok(false))).then_some(path)
        })
    }

    pub fn load(path: &Path) -> Result<Self, Error> {
        let mut text = String::new();
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text))
            .map_err(|cause| Error::Read { path: path.into(), cause })?;
        let file = Self::parse(&text).map_err(|problem| Error::Invalid { path: path.into(), problem })?;
        Ok(Self { identity: path.with_file_name("").join(file.identity), ..file })
    }

    fn parse(text: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let describe_error = |error: toml::de::Error| match error.span().filter(|span| span.start > 0) {
            Some(span) => format!("line {}: {}", text[..span.start].split('\n').count(), error.message()),
            None => error.message().to_owned(),
        };
        if text.len() as u64 > MAX_FILE_BYTES {
            return Err(format!("the file is over the limit of {MAX_FILE_BYTES} bytes"));
        }
        let Versioned { version } = toml::from_str(text).map_err(describe_error)?;
        if version != FORMAT_VERSION {
            return Err(format!("the file has version {version}, and this client reads version {FORMAT_VERSION}"));
        }
        let file: Self = toml::from_str(text).map_err(describe_error)?;
        if file.servers.is_empty() { Err("`servers` is empty".into()) } else { Ok(file) }
    }

    pub fn to_toml(&self) -> String {
        // JSON strings and arrays are valid TOML, except that TOML also requires DEL to be escaped.
        let quote = |value: serde_json::Value| value.to_string().replace('\x7f', "\\u007f");
        let (servers, identity) = (quote(self.servers.clone().into()), quote(self.identity.to_string_lossy().into()));
        let link = self.link.map(|link| format!("link = \"{link}\"\n")).unwrap_or_default();
        let lease = self.lease.clone().map(|name| format!("lease = {}\n", quote(name.into()))).unwrap_or_default();
        format!("version = {FORMAT_VERSION}\nservers = {servers}\nidentity = {identity}\n{link}{lease}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arbitrary_strings_round_trip() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let mut generate_text = || (0..rng.usize(..12)).map(|_| rng.char('\0'..'\u{200}')).collect::<String>();
            let file = ClientFile {
                servers: vec![generate_text(), generate_text()],
                identity: generate_text().into(),
                link: Some(LinkKind::Ivshmem),
                lease: Some(generate_text()),
            };
            assert_eq!(ClientFile::parse(&file.to_toml()), Ok(file));
        }
    }

    #[test]
    fn windows_encoding_is_accepted() {
        let file = ClientFile::parse("\u{feff}version = 1\r\nservers = [\"a:1\"]\r\nidentity = \"t.pem\"\r\n");
        assert_eq!(file.unwrap().servers, ["a:1"]);
    }

    #[test]
    fn identity_is_relative_to_file() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("client.toml");
        std::fs::write(&path, "version = 1\nservers = ['a:1']\nidentity = 't.pem'\n").unwrap();
        assert_eq!(ClientFile::load(&path).unwrap().identity, directory.path().join("t.pem"));
    }

    #[test]
    fn oversized_file_is_rejected() {
        assert!(ClientFile::load("/dev/zero".as_ref()).unwrap_err().to_string().contains("over the limit"));
    }

    #[test]
    fn errors_name_the_problem() {
        for (text, expected) in [
            ("version = 2\nservers = 5", "the file has version 2"),
            ("version = 1\nidentity = 't'", "missing field `servers`"),
            ("version = 1\nservers = []\nidentity = 't'", "`servers` is empty"),
            ("version = 1\nservers = ['a:1']\nidentity = 't'\nlink = 'ib'", "line 4: unknown variant `ib`"),
        ] {
            let problem = ClientFile::parse(text).unwrap_err();
            assert!(problem.starts_with(expected), "{problem}");
        }
    }
}
