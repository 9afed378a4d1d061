//! The reference page and the JSON schema are generated from the types, and the examples are valid.
//!
//! After changing the schema, run `UPDATE_DOCS=1 cargo test -p outboard-config --test reference`.

use std::fs;
use std::path::{Path, PathBuf};

use outboard_config::{ClusterFile, Config};
use serde_json::Value;

const INTRODUCTION: &str = include_str!("reference_introduction.md");

fn get_repository_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

fn assert_up_to_date(path: &str, generated: &str) {
    if std::env::var_os("UPDATE_DOCS").is_some() {
        fs::write(get_repository_path(path), generated).unwrap();
    }
    let current = fs::read_to_string(get_repository_path(path)).is_ok_and(|committed| committed == generated);
    assert!(current, "{path} is out of date; run this test with UPDATE_DOCS=1");
}

/// Returns a property's schema, following references and the `null` that marks it optional.
fn resolve_schema<'a>(property: &'a Value, root: &'a Value) -> &'a Value {
    match (property["$ref"].as_str(), property.get("anyOf")) {
        (Some(reference), _) => root.pointer(&reference[1..]).unwrap(),
        (None, Some(choices)) => resolve_schema(&choices[0], root),
        (None, None) => property,
    }
}

fn format_type(schema: &Value, root: &Value) -> String {
    if let Some(choices) = schema["enum"].as_array() {
        return choices.iter().map(|choice| format!("`{choice}`")).collect::<Vec<_>>().join(", ");
    }
    match schema["type"].as_str().or(schema["type"][0].as_str()).unwrap() {
        "array" => format!("list of {}", format_type(resolve_schema(&schema["items"], root), root)),
        "object" => "table".into(),
        "integer" if schema.get("maximum").is_some() => format!("{} to {}", schema["minimum"], schema["maximum"]),
        "string" if schema["format"] == "ip" => "IP address".into(),
        other => schema["title"].as_str().unwrap_or(other).into(),
    }
}

/// Renders a table of the keys in `schema`, then one for each table among them.
fn render_section(heading: &str, path: &str, schema: &Value, root: &Value) -> String {
    let required = |key: &str| {
        schema["required"].as_array().is_some_and(|keys| keys.iter().any(|required_key| required_key == key))
    };
    let mut properties: Vec<_> = schema["properties"].as_object().unwrap().iter().collect();
    properties.sort_by_key(|(key, _)| (!required(key), *key));
    let mut table = format!("\n## {heading}\n\n| Key | Type | Default | Meaning |\n|---|---|---|---|\n");
    let mut subsections = String::new();
    for (key, property) in properties {
        let target = resolve_schema(property, root);
        let default = match &property["default"] {
            _ if required(key) => "required".to_owned(),
            value @ (Value::Number(_) | Value::Bool(_)) => format!("`{value}`"),
            _ => String::new(),
        };
        let description = property["description"].as_str().unwrap_or_else(|| panic!("{path}{key} has no comment"));
        table +=
            &format!("| `{key}` | {} | {default} | {} |\n", format_type(target, root), description.replace('\n', " "));
        let (heading, nested) = match target.get("items") {
            Some(items) => (format!("`[[{path}{key}]]`"), resolve_schema(items, root)),
            None => (format!("`[{path}{key}]`"), target),
        };
        if nested.get("properties").is_some() {
            subsections += &render_section(&heading, &format!("{path}{key}."), nested, root);
        }
    }
    table + &subsections
}

#[test]
fn generated_docs_are_up_to_date() {
    let mut schema = schemars::schema_for!(Config).to_value();
    // Another crate's features can make serde_json keep the order of insertion.
    schema.sort_all_objects();
    assert_up_to_date("docs/reference/config.schema.json", &format!("{schema:#}\n"));
    assert_up_to_date(
        "docs/reference/config.md",
        &(INTRODUCTION.to_owned() + &render_section("Top level", "", &schema, &schema)),
    );
}

#[test]
fn examples_are_valid() {
    let load = |entry: std::io::Result<fs::DirEntry>| ClusterFile::load(&entry.unwrap().path()).unwrap();
    let mut node_counts: Vec<_> =
        fs::read_dir(get_repository_path("configs")).unwrap().map(|entry| load(entry).config.nodes.len()).collect();
    node_counts.sort_unstable();
    assert_eq!(node_counts, [1, 2, 4]);
    let example = INTRODUCTION.split_once("```toml\n").unwrap().1.split_once("```").unwrap().0;
    assert_eq!(Config::parse(example).unwrap().nodes[0].name.as_str(), "gpu1");
}
