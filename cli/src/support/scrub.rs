//! Removes secrets from a support bundle. Outboard logs none, but an operator's own services may.

use std::cmp::Reverse;
use std::mem;

use outboard_config::Config;

const REMOVED: &str = "[removed]";
/// Removing every `1` or `true` from the logs would ruin them, and hide nothing.
const MIN_SECRET_LENGTH: usize = 6;
/// The text after one of these and `=` or `:` is removed. The name may continue after an underscore, as `SECRET_KEY` does.
const SECRET_KEYWORDS: [&str; 8] =
    ["password", "passwd", "passphrase", "secret", "token", "authorization", "api_key", "apikey"];
/// The length of every line of a PEM file but its last.
const PEM_LINE_LENGTH: usize = 64;

#[derive(Default)]
pub struct Scrubber {
    /// The longest first, so that no part of one survives another's removal.
    secrets: Vec<String>,
}

impl Scrubber {
    /// Removes the services' arguments and variables from `config`, and later from any text.
    pub fn extract_secrets(&mut self, config: &mut Config) {
        for service in &mut config.services {
            let values = service.env.values_mut().chain(service.command.iter_mut().skip(1));
            self.secrets.extend(values.map(|value| mem::replace(value, REMOVED.to_owned())));
        }
        // A log shows each line separately, and the value of `--key=VALUE` without its name.
        let lines = self.secrets.iter().flat_map(|value| value.lines());
        let with_value = lines.flat_map(|line| [Some(line), line.split_once('=').map(|(_, value)| value)]);
        self.secrets = with_value.flatten().map(str::to_owned).collect();
        self.secrets.retain(|value| value.len() >= MIN_SECRET_LENGTH);
        self.secrets.sort_by_key(|value| Reverse(value.len()));
    }

    pub fn scrub_text(&self, text: &str) -> String {
        let text = self.secrets.iter().fold(text.to_owned(), |text, secret| text.replace(secret, REMOVED));
        let mut in_key = false;
        let scrub_key_or_line = |line: &str| {
            let is_pem_boundary = line.contains("PRIVATE KEY-----") || line.contains("PRIVATE KEY BLOCK-----");
            if is_pem_boundary {
                in_key = !line.contains("-----END");
            }
            if is_pem_boundary || is_part_of_key(line, in_key) {
                format!("{REMOVED}\n")
            } else {
                scrub_line(line) + "\n"
            }
        };
        text.lines().map(scrub_key_or_line).collect()
    }
}

/// Other services' lines may be interleaved with those of a key, and its first or last line may have been evicted from the log.
fn is_part_of_key(line: &str, in_key: bool) -> bool {
    let word = line.rsplit(' ').next().unwrap_or_default();
    let is_base64 = word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/=".contains(&byte));
    // A fingerprint is as long, and has no capitals.
    is_base64 && (in_key || (word.len() >= PEM_LINE_LENGTH && word.bytes().any(|byte| byte.is_ascii_uppercase())))
}

fn scrub_line(line: &str) -> String {
    let lower = line.to_ascii_lowercase();
    let find_value_offset = |(offset, word): (usize, &str)| {
        let mut rest = &lower[offset + word.len()..];
        if rest.starts_with('_') {
            rest = rest.trim_start_matches(|character: char| character.is_ascii_alphanumeric() || character == '_');
        }
        let rest = rest.trim_start_matches(['"', '\\', ' ']);
        rest.starts_with(['=', ':']).then(|| line.len() - rest.len() + 1)
    };
    let value = SECRET_KEYWORDS.iter().flat_map(|word| lower.match_indices(word)).filter_map(find_value_offset).min();
    let retained: String = line[..value.unwrap_or(line.len())].split_inclusive([' ', '"']).map(scrub_url).collect();
    if value.is_some() { retained + REMOVED } else { retained }
}

/// A URL's user, password and query may each grant access.
fn scrub_url(word: &str) -> String {
    let Some((scheme, rest)) = word.split_once("://") else { return word.to_owned() };
    let url = rest.trim_end_matches([' ', '"']);
    let (location, query) =
        url.split_once('?').map_or((url, String::new()), |(location, _)| (location, format!("?{REMOVED}")));
    let location = location.rsplit_once('@').map_or(location.to_owned(), |(_, host)| format!("{REMOVED}@{host}"));
    format!("{scheme}://{location}{query}{}", &rest[url.len()..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_secrets_are_removed() {
        let text = "[cluster]\nname = 'a'\n[[node]]\nname = 'n'\nrole = 'both'\n\
            [[service]]\nname = 's'\ncommand = ['/s', '--pin=hunter-1']\nenv = { A = 'hunter-2', B = '1' }";
        let (mut config, mut scrubber) = (Config::parse(text).unwrap(), Scrubber::default());
        scrubber.extract_secrets(&mut config);
        assert!(!format!("{config:?}").contains("hunter"));
        let log = "s: got hunter-1, hunter-2 and 1 more\ns: \"Password\": \"hunter 3\"\n\
            s: -----BEGIN PRIVATE KEY-----\ns: hunter4+/\nnoded: link lan: up.\ns: hunter5=\ns: -----END PRIVATE KEY-----\n\
            s: \"https://me:hunter6@host/a?sig=hunter7\" failed\ns: a token bucket\n";
        let expected = "s: got [removed], [removed] and 1 more\ns: \"Password\":[removed]\n\
            [removed]\n[removed]\nnoded: link lan: up.\n[removed]\n[removed]\n\
            s: \"https://[removed]@host/a?[removed]\" failed\ns: a token bucket\n";
        assert_eq!(scrubber.scrub_text(log), expected);
    }

    #[test]
    fn partial_secrets_are_recognized() {
        let (body, fingerprint) = ("Ab+9".repeat(16), "ab09".repeat(16));
        let retained = format!("noded: key {fingerprint}\ntokenizer: ready\n");
        let log = format!("s: {body}\ns: AWS_SECRET_ACCESS_KEY=hunter\n{retained}");
        assert_eq!(
            Scrubber::default().scrub_text(&log),
            format!("[removed]\ns: AWS_SECRET_ACCESS_KEY=[removed]\n{retained}")
        );
    }
}
