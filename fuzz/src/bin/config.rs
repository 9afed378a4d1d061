//! Fuzzes the cluster file parser.

#![no_main]

use outboard_config::Config;

const EXAMPLES: [&str; 3] = [
    include_str!("../../../configs/lab.toml"),
    include_str!("../../../configs/rack.toml"),
    include_str!("../../../configs/single-node.toml"),
];

libfuzzer_sys::fuzz_target!(init: outboard_fuzz::seed_corpus(build_seeds()), |text: &str| check_input(text));

/// The examples, and a minimal file for each of their lines, because short inputs run much faster. Each line appears
/// again with an ESC character at the start of its strings.
fn build_seeds() -> Vec<String> {
    let (mut table, mut files) = ("", Vec::from(EXAMPLES.map(String::from)));
    for line in EXAMPLES.iter().flat_map(|text| text.lines()).filter(|line| !line.starts_with(['#', ' ', ']'])) {
        if line.starts_with('[') {
            table = line;
            continue;
        }
        let required = match table {
            "[[node]]" => "",
            "[[vm]]" => "[[vm]]\nname='v'\nhost='n'\nimage='i'",
            other => other,
        };
        let build_file = |line: &str| match table {
            "[cluster]" => format!("[[node]]\nname='n'\nrole='both'\n[cluster]\nname='c'\n{line}"),
            _ => format!("cluster.name='c'\n[[node]]\nname='n'\nrole='both'\n{required}\n{line}"),
        };
        files.extend([build_file(line), build_file(&line.replace("= \"", "= \"\\u001b"))]);
    }
    files
}

fn check_input(text: &str) {
    match Config::parse(text) {
        Ok(config) => {
            for node in &config.nodes {
                assert_eq!(
                    node.control_endpoint().to_string().parse().map(|endpoint: outboard_types::Endpoint| endpoint.port),
                    Ok(node.control_port)
                );
            }
            assert!(config.vms.iter().all(|vm| config.find_node(vm.host.as_str()).is_some()));
        }
        Err(problems) => {
            assert!(!problems.0.is_empty(), "the file was rejected without a problem");
            for problem in problems.0 {
                assert!((1..=text.split('\n').count()).contains(&problem.line), "{problem:?}");
                assert!(
                    !problem.to_string().contains(char::is_control),
                    "the message has a control character: {problem:?}"
                );
            }
        }
    }
}
