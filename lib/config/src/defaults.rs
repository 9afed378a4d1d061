//! Functions for `#[serde(default = "...")]`, which does not accept a literal.

pub(crate) fn constant<T: From<u16>, const VALUE: u16>() -> T {
    VALUE.into()
}

pub(crate) fn default_true() -> bool {
    true
}
