//! The node's side of an enrollment.

use std::{
    io::{ErrorKind, Read},
    time::Duration,
};

use rcgen::{KeyPair, PublicKeyData};

use crate::{
    error::Error,
    request::{Code, EnrollmentRequest, STATUS_ISSUED, STATUS_PENDING, VERSION, format_signed_message},
    tpm,
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(1800);

/// Requests `url` from the netboot server, and returns the response's body.
pub fn open_download(url: &str) -> Result<impl Read + use<>, Error> {
    let config = ureq::config::Config::builder().timeout_connect(Some(REQUEST_TIMEOUT));
    let agent = config.timeout_global(Some(DOWNLOAD_TIMEOUT)).proxy(None).build().new_agent();
    let response =
        agent.get(url).call().map_err(|source| Error::Http { url: url.to_owned(), source: source.into() })?;
    Ok(response.into_body().into_reader())
}

/// The two PEM parts of a node's identity.
pub struct IssuedIdentity {
    pub key_pem: String,
    pub chain_pem: String,
}

/// A newly generated key, and the request for its certificate.
pub struct EnrollmentClient {
    key: KeyPair,
    request: EnrollmentRequest,
    code: Code,
}

impl EnrollmentClient {
    pub fn new() -> Result<Self, Error> {
        let key = KeyPair::generate()?;
        let public_key = key.subject_public_key_info();
        let tpm = tpm::sign_with_tpm(&format_signed_message(&public_key))
            .inspect_err(|error| {
                if error.kind() != ErrorKind::NotFound {
                    log::warn!("cannot use the TPM, so each boot needs the operator's approval: {error}");
                }
            })
            .ok();
        let request = EnrollmentRequest { version: VERSION, public_key, tpm };
        Ok(Self { key, code: request.code()?, request })
    }

    /// The code that the console shows, for the operator to approve.
    pub fn fingerprint(&self) -> Code {
        self.code
    }

    /// Posts the request to `url` once. Returns `None` if the operator has not approved it yet.
    pub fn request_certificate(&self, url: &str) -> Result<Option<IssuedIdentity>, Error> {
        let wrap_error = |source| Error::Http { url: url.to_owned(), source: Box::new(source) };
        let agent = ureq::config::Config::builder().timeout_global(Some(REQUEST_TIMEOUT)).http_status_as_error(false);
        let http_request = agent.proxy(None).build().new_agent().post(url).content_type("application/json");
        let mut response = http_request.send(serde_json::to_vec(&self.request)?).map_err(wrap_error)?;
        let body = response.body_mut().read_to_string().map_err(wrap_error)?;
        match response.status().as_u16() {
            STATUS_ISSUED => Ok(Some(IssuedIdentity { key_pem: self.key.serialize_pem(), chain_pem: body })),
            STATUS_PENDING => Ok(None),
            status => Err(Error::Refused { status, reason: body }),
        }
    }
}
