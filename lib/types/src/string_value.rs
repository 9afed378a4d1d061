//! The error type and the macros for types that are written as strings.

/// A string that cannot be parsed as the expected type.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not {expected}; {remedy}")]
pub struct InvalidValue {
    text: String,
    expected: &'static str,
    remedy: &'static str,
}

impl InvalidValue {
    /// `expected` describes the type, with its article: "a MAC address".
    pub fn new(text: &str, expected: &'static str, remedy: &'static str) -> Self {
        Self { text: text.to_owned(), expected, remedy }
    }
}

/// Implements `Serialize` and `Deserialize` through `Display` and `FromStr`.
#[macro_export]
macro_rules! impl_string_serde {
    ($($type:ident),+) => {$(
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                <String as serde::Deserialize>::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }

        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }
    )+};
}

/// Implements `JsonSchema` as a string with the given title.
#[macro_export]
macro_rules! impl_string_schema {
    ($($type:ident: $title:literal),+) => {$(
        impl schemars::JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!({ "type": "string", "title": $title })
            }
        }
    )+};
}

/// Defines a `String` newtype whose values satisfy `$is_valid`. `$expected` and `$remedy` are for [`InvalidValue`].
#[macro_export]
macro_rules! define_validated_string {
    ($(#[$doc:meta])* $type:ident, $expected:literal, $remedy:literal, $is_valid:expr) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $type(String);

        impl $type {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl std::str::FromStr for $type {
            type Err = $crate::InvalidValue;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                let is_valid: fn(&str) -> bool = $is_valid;
                if is_valid(text) { Ok(Self(text.to_owned())) } else { Err(Self::Err::new(text, $expected, $remedy)) }
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(&self.0)
            }
        }

        $crate::impl_string_serde!($type);
    };
}
