//! Gives distinct identities to devices that would otherwise look identical.

/// XOR masks for a device's UUID and PCI domain.
///
/// Shares of one GPU have the same UUID, and GPUs in the same slot of different servers have the same PCI address. NCCL
/// rejects such devices as duplicates. Applying a mask twice restores the value, and all processes of a lease holder
/// compute the same masks.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct DeviceIdentityMask {
    pub(crate) pci_domain: u16,
    pub(crate) uuid: u128,
}

impl DeviceIdentityMask {
    pub fn is_active(self) -> bool {
        self != Self::default()
    }

    pub fn mask_pci_domain(self, domain: u32) -> u32 {
        domain ^ u32::from(self.pci_domain)
    }

    pub fn mask_uuid(self, uuid: [u8; 16]) -> [u8; 16] {
        (u128::from_be_bytes(uuid) ^ self.uuid).to_be_bytes()
    }

    /// Masks a UUID such as `GPU-5f0c7a3e-…` in place. `text` may be NUL-terminated.
    pub fn mask_uuid_text(self, text: &mut [u8]) {
        let digits = text.iter_mut().skip("GPU-".len()).take_while(|byte| **byte != 0).filter(|byte| **byte != b'-');
        for (index, digit) in digits.take(32).enumerate() {
            xor_hex_digit(digit, self.uuid >> (124 - 4 * index), b"0123456789abcdef");
        }
    }

    /// Masks a PCI address such as `0000:3B:00.0` in place, if its domain has at least four digits.
    pub fn mask_bus_id(self, text: &mut [u8]) {
        let domain_len = text.iter().take_while(|byte| byte.is_ascii_hexdigit()).count();
        for (index, digit) in text[..domain_len].iter_mut().rev().take(4).enumerate().filter(|_| domain_len >= 4) {
            xor_hex_digit(digit, u128::from(self.pci_domain >> (4 * index)), b"0123456789ABCDEF");
        }
    }
}

/// XORs the hexadecimal character `digit` with the low four bits of `mask`.
fn xor_hex_digit(digit: &mut u8, mask: u128, alphabet: &[u8; 16]) {
    if let Some(value) = char::from(*digit).to_digit(16) {
        *digit = alphabet[value as usize ^ (mask & 0xf) as usize];
    }
}
