//! A parsed TOML document whose values have source positions and can be removed.
//!
//! A path is a list of table keys and array indices, starting at the root.

use std::ops::Range;

use figment::value::{Dict, Map};
use figment::{Metadata, Profile, Provider};
use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue, ValueDeserializer};

use crate::problem::Problem;

/// The number of characters of a source line that a syntax error quotes.
const MAX_QUOTED_CHARS: usize = 60;

pub(crate) struct Document<'a> {
    pub text: &'a str,
    root: Spanned<DeValue<'a>>,
}

/// Figment reports the path of the value that fails to deserialize, which serde alone does not.
impl Provider for Document<'_> {
    fn metadata(&self) -> Metadata {
        Metadata::named("cluster file")
    }

    fn data(&self) -> Result<Map<Profile, Dict>, figment::Error> {
        let dict = Dict::deserialize(ValueDeserializer::from(self.root.clone()));
        Ok(Profile::Default.collect(dict.map_err(|error| error.message().to_owned())?))
    }
}

impl<'a> Document<'a> {
    /// Returns the parts of `text` that parse, and up to `max_problems` syntax errors.
    pub fn parse(text: &'a str, max_problems: usize) -> (Self, Vec<Problem>) {
        let (table, errors) = DeTable::parse_recoverable(text);
        let document = Self { text, root: Spanned::new(0..0, DeValue::Table(table.into_inner())) };
        let mut problems: Vec<_> =
            errors.iter().take(max_problems).map(|error| document.describe_syntax_error(error)).collect();
        // Further errors on a line are consequences of the first.
        problems.sort_by_key(|problem| problem.line);
        problems.dedup_by_key(|problem| problem.line);
        (document, problems)
    }

    fn describe_syntax_error(&self, error: &toml::de::Error) -> Problem {
        let line = self.get_line_number(error.span().map_or(0, |span| span.start));
        let source = self.text.lines().nth(line - 1).unwrap_or_default().trim();
        let source = source.chars().take(MAX_QUOTED_CHARS).collect::<String>().replace(char::is_control, "?");
        let is_repeated_table = error.message() == "duplicate key" && source.starts_with('[');
        let hint =
            if is_repeated_table { ". A table that repeats, such as [[node]], takes double brackets" } else { "" };
        let message = format!("{}; correct the TOML in `{source}`{hint}", error.message());
        Problem { line, key: String::new(), message }
    }

    pub fn get_top_level(&self, key: &str) -> Option<&DeValue<'a>> {
        self.root.get_ref().get(key).map(Spanned::get_ref)
    }

    /// Returns the byte offset of the value at `path`, or of its closest existing ancestor.
    pub fn get_offset(&self, path: &[String]) -> usize {
        self.get_closest_value(path).span().start
    }

    /// Returns the byte range of the value at `path`, including the keys and subtables of a table.
    pub fn get_extent(&self, path: &[String]) -> Range<usize> {
        let value = self.get_closest_value(path);
        value.span().start..find_end_offset(value)
    }

    fn get_closest_value(&self, path: &[String]) -> &Spanned<DeValue<'a>> {
        let mut value = &self.root;
        for segment in path {
            let parent = value.get_ref();
            let Some(child) = parent.get(segment.as_str()).or_else(|| parent.get(segment.parse::<usize>().ok()?))
            else {
                break;
            };
            value = child;
        }
        value
    }

    fn get_line_number(&self, offset: usize) -> usize {
        1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
    }

    pub fn create_problem(&self, path: &[String], message: String) -> Problem {
        let keys: Vec<_> =
            path.iter().map(String::as_str).filter(|segment| segment.parse::<usize>().is_err()).collect();
        Problem { line: self.get_line_number(self.get_offset(path)), key: keys.join("."), message }
    }

    /// Returns the paths of numbers that overflow figment's types. Figment would reject the whole document for one,
    /// without a position.
    pub fn find_oversized_numbers(&self) -> Vec<Vec<String>> {
        let mut paths = Vec::new();
        collect_oversized_numbers(&self.root, &mut Vec::new(), &mut paths);
        paths
    }

    /// Removes the value at `path`. Returns `None` if there is none.
    pub fn remove(&mut self, path: &[String]) -> Option<()> {
        remove_value(self.root.get_mut(), path)
    }

    /// Removes the table key at `path` from every element of the arrays along the path.
    pub fn remove_from_all_elements(&mut self, path: &[String]) {
        remove_key_everywhere(self.root.get_mut(), path);
    }
}

fn find_end_offset(value: &Spanned<DeValue<'_>>) -> usize {
    let children_end = match value.get_ref() {
        DeValue::Table(table) => table.values().map(find_end_offset).max(),
        DeValue::Array(array) => array.iter().map(find_end_offset).max(),
        _ => None,
    };
    value.span().end.max(children_end.unwrap_or(0))
}

fn collect_oversized_numbers(value: &Spanned<DeValue<'_>>, path: &mut Vec<String>, paths: &mut Vec<Vec<String>>) {
    let children: Vec<_> = match value.get_ref() {
        DeValue::Table(table) => table.iter().map(|(key, value)| (key.get_ref().to_string(), value)).collect(),
        DeValue::Array(array) => array.iter().enumerate().map(|(index, value)| (index.to_string(), value)).collect(),
        _ => {
            if <figment::value::Value as Deserialize>::deserialize(ValueDeserializer::from(value.clone())).is_err() {
                paths.push(path.clone());
            }
            return;
        }
    };
    for (segment, child) in children {
        path.push(segment);
        collect_oversized_numbers(child, path, paths);
        path.pop();
    }
}

fn remove_value(value: &mut DeValue<'_>, path: &[String]) -> Option<()> {
    match (value, path) {
        (DeValue::Table(table), [key]) => table.remove(key.as_str()).map(drop),
        (DeValue::Table(table), [key, rest @ ..]) => remove_value(table.get_mut(key.as_str())?.get_mut(), rest),
        (DeValue::Array(array), [index]) => {
            let removed_index = index.parse::<usize>().ok().filter(|&index| index < array.len())?;
            let remaining = array.iter().enumerate().filter(|(index, _)| *index != removed_index);
            *array = remaining.map(|(_, element)| element.clone()).collect();
            Some(())
        }
        (DeValue::Array(array), [index, rest @ ..]) => {
            remove_value(array.get_mut(index.parse::<usize>().ok()?)?.get_mut(), rest)
        }
        _ => None,
    }
}

fn remove_key_everywhere(value: &mut DeValue<'_>, path: &[String]) {
    match (value, path) {
        (DeValue::Table(table), [key]) => drop(table.remove(key.as_str())),
        (DeValue::Table(table), [key, rest @ ..]) => {
            if let Some(child) = table.get_mut(key.as_str()) {
                remove_key_everywhere(child.get_mut(), rest);
            }
        }
        (DeValue::Array(array), [_, rest @ ..]) => {
            array.iter_mut().for_each(|element| remove_key_everywhere(element.get_mut(), rest));
        }
        _ => {}
    }
}
