//! Validated value types that are written as strings: names, addresses and sizes.

mod address;
mod hardware_address;
pub mod limits;
mod name;
mod size;
mod string_value;

pub use address::{Cidr, Endpoint, Host};
pub use hardware_address::{Guid, Mac};
pub use name::{LinkName, Name};
pub use size::Size;
pub use string_value::InvalidValue;

#[cfg(feature = "schema")]
impl_string_schema!(
    Name: "name",
    LinkName: "interface name",
    Host: "host",
    Endpoint: "host:port",
    Cidr: "address/prefix",
    Mac: "MAC",
    Guid: "GUID",
    Size: "size"
);
