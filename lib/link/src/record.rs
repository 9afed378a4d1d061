//! Encrypted records on a TCP socket.
//!
//! A socket starts with mutual TLS and then switches to these records, with keys from the TLS session's exporter. A
//! worker therefore needs no certificate or private key, and the cipher is the only user-space copy of bulk data.

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd},
};

use aws_lc_rs::{
    aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey},
    hkdf::{HKDF_SHA256, Prk},
};
use nix::sys::socket::{MsgFlags, recv, send};
use outboard_protocol::Secret;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::{error::LinkError, os::socket::Socket, side::Side};

/// The maximum plaintext size of a record. A record stays in the L2 cache between the cipher and the socket.
pub(crate) const MAX_RECORD_BYTES: usize = 128 << 10;
/// The maximum plaintext size of the first record in [`RecordWriter::send_pair`].
const MAX_LEADING_RECORD_BYTES: usize = 32;
const HEADER_BYTES: usize = size_of::<RecordHeader>();
const TAG_BYTES: usize = 16;
const MAX_ENCRYPTED_BYTES: usize = HEADER_BYTES + MAX_RECORD_BYTES + TAG_BYTES;
/// Keeps each key within the limit that RFC 8446, section 5.5, sets for AES-GCM.
const RECORDS_PER_KEY: u64 = 1 << 20;

/// A socket whose TLS session has ended, and the secret for its records.
pub(crate) type KeyedSocket = (OwnedFd, Secret);

/// Sent unencrypted, and authenticated as the record's associated data.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct RecordHeader {
    plaintext_len: usize,
    sequence_number: u64,
}

/// The key schedule of one direction.
struct Cipher {
    secret: Prk,
    sender: Side,
    key: LessSafeKey,
}

impl Cipher {
    fn new(secret: &Secret, sender: Side) -> Self {
        let secret = Prk::new_less_safe(HKDF_SHA256, secret.as_bytes());
        Self { key: Self::derive_key(&secret, sender, 0), secret, sender }
    }

    fn derive_key(secret: &Prk, sender: Side, generation: u64) -> LessSafeKey {
        let info = [if sender == Side::Client { b"client" } else { b"worker" }, &generation.to_le_bytes()[..]];
        let material = secret.expand(&info, &AES_128_GCM).expect("the key length is within HKDF's limit");
        LessSafeKey::new(UnboundKey::from(material))
    }

    /// Returns the key and nonce for `sequence_number`, which must increase by 1 with each call.
    fn get_key_and_nonce(&mut self, sequence_number: u64) -> (&LessSafeKey, Nonce) {
        if sequence_number > 0 && sequence_number.is_multiple_of(RECORDS_PER_KEY) {
            self.key = Self::derive_key(&self.secret, self.sender, sequence_number / RECORDS_PER_KEY);
        }
        let mut nonce = [0; 12];
        nonce[..8].copy_from_slice(&sequence_number.to_le_bytes());
        (&self.key, Nonce::assume_unique_for_key(nonce))
    }
}

/// Both directions of a blocking socket.
pub(crate) struct EncryptedStream {
    pub writer: RecordWriter,
    pub reader: RecordReader,
}

impl EncryptedStream {
    pub fn new(socket: Socket, secret: &Secret, side: Side) -> Self {
        let writer = RecordWriter {
            socket: socket.clone(),
            cipher: Cipher::new(secret, side),
            sequence_number: 0,
            buffer: vec![0; HEADER_BYTES + MAX_LEADING_RECORD_BYTES + TAG_BYTES + MAX_ENCRYPTED_BYTES],
        };
        let reader = RecordReader {
            socket,
            cipher: Cipher::new(secret, side.peer()),
            sequence_number: 0,
            buffer: vec![0; 2 * MAX_ENCRYPTED_BYTES],
            start: 0,
            end: 0,
        };
        Self { writer, reader }
    }

    pub fn socket(&self) -> &Socket {
        self.reader.socket()
    }
}

pub(crate) struct RecordWriter {
    socket: Socket,
    cipher: Cipher,
    sequence_number: u64,
    buffer: Vec<u8>,
}

impl RecordWriter {
    /// Sends `plaintext`, which has at most [`MAX_RECORD_BYTES`], as one record.
    pub fn send(&mut self, plaintext: &[u8]) -> Result<(), LinkError> {
        let end = self.encrypt_at(0, plaintext)?;
        self.send_buffer(end)
    }

    /// Sends two records with one system call. `first` has at most [`MAX_LEADING_RECORD_BYTES`].
    pub fn send_pair(&mut self, first: &[u8], second: &[u8]) -> Result<(), LinkError> {
        let first_end = self.encrypt_at(0, first)?;
        let end = self.encrypt_at(first_end, second)?;
        self.send_buffer(end)
    }

    /// Writes the next record to the buffer at `offset`, and returns the offset of its end.
    #[inline]
    fn encrypt_at(&mut self, offset: usize, plaintext: &[u8]) -> Result<usize, LinkError> {
        let header = RecordHeader { plaintext_len: plaintext.len(), sequence_number: self.sequence_number };
        self.sequence_number += 1;
        let end = offset + HEADER_BYTES + plaintext.len() + TAG_BYTES;
        let record = &mut self.buffer[offset..end];
        record[..HEADER_BYTES].copy_from_slice(header.as_bytes());
        let (ciphertext, tag) = record[HEADER_BYTES..].split_at_mut(plaintext.len());
        let (key, nonce) = self.cipher.get_key_and_nonce(header.sequence_number);
        key.seal_out_of_place_scatter(nonce, Aad::from(header.as_bytes()), plaintext, ciphertext, &[], tag)
            .map_err(|_| io::Error::other("encryption failed"))?;
        Ok(end)
    }

    #[inline]
    fn send_buffer(&self, len: usize) -> Result<(), LinkError> {
        let mut unsent = &self.buffer[..len];
        while !unsent.is_empty() {
            match send(self.socket.as_raw_fd(), unsent, MsgFlags::MSG_NOSIGNAL) {
                Ok(sent_len) => unsent = &unsent[sent_len..],
                Err(nix::Error::EINTR) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }
}

pub(crate) struct RecordReader {
    socket: Socket,
    cipher: Cipher,
    sequence_number: u64,
    /// `buffer[start..end]` has been received and not yet decrypted.
    buffer: Vec<u8>,
    start: usize,
    end: usize,
}

impl RecordReader {
    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    /// Validates and returns the next record's header, or `None` if it is not complete yet.
    fn peek_header(&self) -> Result<Option<RecordHeader>, LinkError> {
        let Ok((header, _)) = RecordHeader::read_from_prefix(&self.buffer[self.start..self.end]) else {
            return Ok(None);
        };
        if header.plaintext_len > MAX_RECORD_BYTES {
            Err(LinkError::Malformed("an oversized record"))
        } else if header.sequence_number != self.sequence_number {
            Err(LinkError::Malformed("a record out of sequence"))
        } else {
            Ok(Some(header))
        }
    }

    /// Receives up to `max_len` more bytes. Returns `false` if the call would block or has timed out.
    fn fill_buffer(&mut self, max_len: usize, flags: MsgFlags) -> Result<bool, LinkError> {
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        match recv(self.socket.as_raw_fd(), &mut self.buffer[self.end..][..max_len], flags) {
            Ok(0) => Err(LinkError::Closed),
            Ok(received_len) => {
                self.end += received_len;
                Ok(true)
            }
            Err(nix::Error::EAGAIN) => Ok(false),
            Err(nix::Error::EINTR) => Ok(true),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Returns the plaintext length of the next record, or `None` if it is not complete yet. Never blocks.
    pub fn poll_record_len(&mut self) -> Result<Option<usize>, LinkError> {
        loop {
            match self.peek_header()?.map(|header| header.plaintext_len) {
                Some(len) if self.end - self.start >= HEADER_BYTES + len + TAG_BYTES => return Ok(Some(len)),
                _ if self.fill_buffer(MAX_ENCRYPTED_BYTES, MsgFlags::MSG_DONTWAIT)? => {}
                _ => return Ok(None),
            }
        }
    }

    /// Waits for the next record and decrypts it into `plaintext`. Its length must equal `plaintext.len()`.
    pub fn receive(&mut self, plaintext: &mut [u8]) -> Result<(), LinkError> {
        let record_len = HEADER_BYTES + plaintext.len() + TAG_BYTES;
        loop {
            if self.peek_header()?.is_some_and(|header| header.plaintext_len != plaintext.len()) {
                return Err(LinkError::Malformed("a record of the wrong length"));
            }
            match record_len.saturating_sub(self.end - self.start) {
                0 => break,
                // Reading only to the end of this record leaves nothing for `fill_buffer` to move. A large record
                // arrives in several segments, and without `MSG_WAITALL` each could take a system call.
                missing_len if self.fill_buffer(missing_len, MsgFlags::MSG_WAITALL)? => {}
                _ => return Err(io::Error::from(io::ErrorKind::TimedOut).into()),
            }
        }
        let (header, body) = self.buffer[self.start..][..record_len].split_at(HEADER_BYTES);
        let (ciphertext, tag) = body.split_at(plaintext.len());
        let (key, nonce) = self.cipher.get_key_and_nonce(self.sequence_number);
        self.sequence_number += 1;
        key.open_separate_gather(nonce, Aad::from(header), ciphertext, tag, plaintext)
            .map_err(|_| LinkError::Malformed("a record that fails authentication"))?;
        self.start += record_len;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::{
        io::{Read, Write},
        os::unix::net::UnixStream,
    };

    use super::*;

    const SECRET: [u8; 32] = [7; 32];

    /// Returns a stream, and the raw socket at its other end.
    fn create_stream(side: Side) -> (EncryptedStream, UnixStream) {
        let (socket, peer) = UnixStream::pair().unwrap();
        (EncryptedStream::new(Socket::new(socket.into(), side), &SECRET.into(), side), peer)
    }

    /// Builds a client record from the wire format alone, without using [`Cipher`].
    fn build_record(plaintext: &[u8], sequence_number: u64, key_generation: u64) -> Vec<u8> {
        let (secret, generation) = (Prk::new_less_safe(HKDF_SHA256, &SECRET), key_generation.to_le_bytes());
        let key = LessSafeKey::new(secret.expand(&[b"client", &generation], &AES_128_GCM).unwrap().into());
        let header = [(plaintext.len() as u64).to_le_bytes(), sequence_number.to_le_bytes()].concat();
        let nonce = Nonce::try_assume_unique_for_key(&u128::from(sequence_number).to_le_bytes()[..12]).unwrap();
        let mut body = plaintext.to_vec();
        key.seal_in_place_append_tag(nonce, Aad::from(&header), &mut body).unwrap();
        [header, body].concat()
    }

    #[test]
    fn key_rotates_after_record_limit() {
        let ((mut client, mut from_client), (mut worker, mut to_worker)) =
            (create_stream(Side::Client), create_stream(Side::Worker));
        let first = (1 << 20) - 2;
        (client.writer.sequence_number, worker.reader.sequence_number) = (first, first);
        for (sequence_number, key_generation) in (first..).zip([0, 0, 1, 1]) {
            let expected = build_record(b"plaintext", sequence_number, key_generation);
            let (mut sent, mut received) = (vec![0; expected.len()], [0; 9]);
            client.writer.send(b"plaintext").unwrap();
            from_client.read_exact(&mut sent).unwrap();
            assert_eq!(sent, expected, "record {sequence_number} must use key {key_generation}");
            to_worker.write_all(&expected).unwrap();
            worker.reader.receive(&mut received).unwrap();
            assert_eq!(&received, b"plaintext");
        }
    }

    #[test]
    fn wrong_key_is_rejected() {
        let (mut worker, mut peer) = create_stream(Side::Worker);
        peer.write_all(&build_record(b"hello", 0, 1)).unwrap();
        let error = worker.reader.receive(&mut [0; 5]).unwrap_err();
        assert_eq!(error.to_string(), "the peer sent a record that fails authentication");
    }

    #[test]
    fn random_bytes_are_rejected() {
        for seed in 0..20 {
            let ((mut worker, mut peer), mut bytes) = (create_stream(Side::Worker), [0; 200]);
            fastrand::Rng::with_seed(seed).fill(&mut bytes);
            peer.write_all(&bytes).unwrap();
            assert!(matches!(worker.reader.receive(&mut [0; 5]), Err(LinkError::Malformed(_))));
        }
    }
}
