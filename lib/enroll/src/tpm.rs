//! The two TPM 2.0 commands that enrollment needs, encoded as in part 3 of the TPM library specification. The usual
//! software stack would add several C libraries to every image.

use std::{
    fs::File,
    io::{self, Read, Write},
};

use aws_lc_rs::digest::{SHA256, digest};

use crate::request::TpmSignature;

const CREATE_PRIMARY: u32 = 0x131;
const SIGN: u32 = 0x15d;
/// Its seed survives clearing the TPM.
const ENDORSEMENT_HIERARCHY: u32 = 0x4000_000b;
const SESSIONS_TAG: [u8; 2] = [0x80, 0x02];
/// The area's size, then `TPM_RS_PW` with no nonce, no attributes and an empty password.
const EMPTY_PASSWORD: [u8; 13] = [0, 0, 0, 9, 0x40, 0, 0, 9, 0, 0, 0, 0, 0];

/// A `TPMT_PUBLIC` up to its last field, `unique`.
const KEY_TEMPLATE: [u8; 20] = [
    0, 0x23, // ECC
    0, 0x0b, // named with SHA-256
    0, 0x04, 0x04, 0x72, // sign, noDA, userWithAuth, sensitiveDataOrigin, fixedParent, fixedTPM
    0, 0, // no policy
    0, 0x10, // no symmetric cipher
    0, 0x18, 0, 0x0b, // ECDSA with SHA-256
    0, 0x03, // NIST P-256
    0, 0x10, // no key derivation
];
/// The key's own signing scheme, and a null ticket, which suffices for an unrestricted key.
const SIGN_DEFAULTS: [u8; 10] = [0, 0x10, 0x80, 0x24, 0x40, 0, 0, 0x07, 0, 0];

/// Signs `message` with a key that only this machine's TPM can derive.
pub fn sign_with_tpm(message: &[u8]) -> io::Result<TpmSignature> {
    // The kernel's resource manager unloads the key when this file closes.
    let mut tpm = File::options().read(true).write(true).open("/dev/tpmrm0")?;

    let template = [&KEY_TEMPLATE[..], &prefix_with_length(b"outboard"), &prefix_with_length(b"")].concat();
    let (no_secrets, no_outside_data, no_pcrs) = (prefix_with_length(&[0; 4]), prefix_with_length(b""), vec![0; 4]);
    let parameters = [no_secrets, prefix_with_length(&template), no_outside_data, no_pcrs].concat();
    let created = execute_command(&mut tpm, CREATE_PRIMARY, ENDORSEMENT_HIERARCHY, &parameters)?;
    let handle = u32::from_be_bytes(*created.first_chunk().ok_or_else(malformed_reply_error)?);
    // After the handle come the parameters' size and the public area's.
    let point = parse_number_pair(&created, 4 + 4 + 2 + KEY_TEMPLATE.len()).ok_or_else(malformed_reply_error)?;

    let parameters = [&prefix_with_length(digest(&SHA256, message).as_ref())[..], &SIGN_DEFAULTS].concat();
    let signed = execute_command(&mut tpm, SIGN, handle, &parameters)?;
    // After the parameters' size come the scheme and its hash.
    let signature = parse_number_pair(&signed, 4 + 2 + 2).ok_or_else(malformed_reply_error)?;
    Ok(TpmSignature { key: [&[4], &point[..]].concat(), signature: signature.to_vec() })
}

fn malformed_reply_error() -> io::Error {
    io::Error::other("the TPM's reply is malformed")
}

fn prefix_with_length(bytes: &[u8]) -> Vec<u8> {
    [&bytes.len().to_be_bytes()[size_of::<usize>() - 2..], bytes].concat()
}

/// Sends `command` to the TPM, and returns the reply without its header.
fn execute_command(tpm: &mut File, command: u32, handle: u32, parameters: &[u8]) -> io::Result<Vec<u8>> {
    let rest = [&command.to_be_bytes()[..], &handle.to_be_bytes(), &EMPTY_PASSWORD, parameters].concat();
    let size = u32::try_from(SESSIONS_TAG.len() + 4 + rest.len()).map_err(io::Error::other)?;
    tpm.write_all(&[&SESSIONS_TAG[..], &size.to_be_bytes(), &rest].concat())?;
    let mut reply = [0; 4096];
    let length = tpm.read(&mut reply)?;
    match reply[..length].split_first_chunk::<10>().ok_or_else(malformed_reply_error)? {
        ([.., 0, 0, 0, 0], body) => Ok(body.to_vec()),
        ([.., high, low], _) => {
            Err(io::Error::other(format!("TPM command {command:#x} failed with {high:#x}{low:02x}")))
        }
    }
}

/// Parses two length-prefixed 256-bit numbers at `offset`, and pads each to its full width.
fn parse_number_pair(reply: &[u8], offset: usize) -> Option<[u8; 64]> {
    let mut rest = reply.get(offset..)?;
    let mut pair = [0; 64];
    for half in pair.chunks_mut(32) {
        let (length, after) = rest.split_first_chunk()?;
        let (number, after) = after.split_at_checked(u16::from_be_bytes(*length).into())?;
        half[32usize.checked_sub(number.len())?..].copy_from_slice(number);
        rest = after;
    }
    Some(pair)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn number_pair_is_padded_or_rejected() {
        let mut rng = fastrand::Rng::with_seed(5);
        for _ in 0..1000 {
            let (x, y) = (vec![1; rng.usize(..=34)], vec![2; rng.usize(..=34)]);
            let reply = [vec![9], prefix_with_length(&x), prefix_with_length(&y)].concat();
            let expected = (x.len() <= 32 && y.len() <= 32)
                .then(|| [vec![0; 32 - x.len()], x.clone(), vec![0; 32 - y.len()], y].concat());
            assert_eq!(parse_number_pair(&reply, 1).map(Vec::from), expected);
            assert_eq!(parse_number_pair(&reply[..rng.usize(..reply.len())], 1), None);
        }
    }
}
