//! Access to the fixtures of release 0.1.0, and comparison of today's output with them. See `README.md`.

use std::{fs, path::PathBuf};

use outboard_test_support::get_repository_path;
use serde_json::Value;

pub fn get_fixture_path(name: &str) -> PathBuf {
    get_repository_path("tests/compat/fixtures/0.1.0").join(name)
}

pub fn read_fixture(name: &str) -> String {
    fs::read_to_string(get_fixture_path(name)).unwrap_or_else(|error| panic!("cannot read fixture {name}: {error}"))
}

/// Which values must equal the released ones. The others need only have the same JSON type.
#[derive(Clone, Copy)]
pub enum Values<'a> {
    None,
    /// All but those at or below these keys.
    AllExcept(&'a [&'a str]),
}

/// Returns whether `actual` has every key and array element of `released`. It may have more, in any order.
pub fn is_superset(actual: &Value, released: &Value, values: Values) -> bool {
    match (actual, released) {
        (Value::Object(actual), Value::Object(released)) => released.iter().all(|(key, released)| {
            let is_excepted = matches!(values, Values::AllExcept(keys) if keys.contains(&key.as_str()));
            let values = if is_excepted { Values::None } else { values };
            actual.get(key).is_some_and(|actual| is_superset(actual, released, values))
        }),
        (Value::Array(actual), Value::Array(released)) => {
            released.iter().all(|released| actual.iter().any(|actual| is_superset(actual, released, values)))
        }
        _ if matches!(values, Values::AllExcept(_)) => actual == released,
        // A null is an absent optional value, which says nothing about the type.
        (Value::Null, _) | (_, Value::Null) => true,
        _ => std::mem::discriminant(actual) == std::mem::discriminant(released),
    }
}

/// Checks `actual_json` against the fixture `json/{name}.json` with [`is_superset`].
pub fn compare_json(name: &str, actual_json: &str, values: Values) -> Result<(), String> {
    let released: Value = serde_json::from_str(&read_fixture(&format!("json/{name}.json"))).unwrap();
    let actual = serde_json::from_str(actual_json).map_err(|error| format!("{name}: {error} in {actual_json:?}"))?;
    if is_superset(&actual, &released, values) {
        Ok(())
    } else {
        Err(format!("{name} lacks a released key or value\nreleased: {released}\n  actual: {actual}"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_additions_are_compatible() {
        let released = json!([{"name": "a", "usage": {"sent": 1}}]);
        let is_compatible = |actual| is_superset(&actual, &released, Values::AllExcept(&["usage"]));
        assert!(is_compatible(json!([{"name": "b"}, {"name": "a", "usage": {"sent": 2, "new": 0}}])));
        assert!(!is_compatible(json!([{"name": "b", "usage": {"sent": 1}}])));
        assert!(!is_compatible(json!([{"name": "a", "usage": {"sent_bytes": 1}}])));
        assert!(!is_compatible(json!([{"name": "a", "usage": {"sent": "1"}}])));
        assert!(!is_compatible(json!([])));
    }
}
