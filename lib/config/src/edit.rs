//! Edits of a cluster file's text that keep its comments and layout.

use outboard_types::Name;

use crate::document::Document;
use crate::file::ClusterFile;
use crate::parse::Strictness;
use crate::schema::Config;

/// Returns the text of `file` with the node `old` renamed to `new`, also in its VMs and services.
pub fn rename_node(file: &ClusterFile, old: &Name, new: &Name) -> String {
    let mut paths = list_host_paths(&file.config, old);
    paths.extend(find_node_index(&file.config, old).map(|index| format!("node.{index}.name")));
    for (index, service) in file.config.services.iter().enumerate() {
        let matches = service.nodes.iter().enumerate().filter(|(_, node)| *node == old);
        paths.extend(matches.map(|(node_index, _)| format!("service.{index}.nodes.{node_index}")));
    }
    replace_values(&file.text, &paths, new)
}

/// Returns the text of `file` with the VMs of the node `old` placed on `new`.
pub fn change_vm_hosts(file: &ClusterFile, old: &Name, new: &Name) -> String {
    replace_values(&file.text, &list_host_paths(&file.config, old), new)
}

/// Returns the text of `file` without the node `name`, or `None` if its lines also hold something else.
pub fn remove_node(file: &ClusterFile, name: &Name) -> Option<String> {
    let index = find_node_index(&file.config, name)?;
    let extent = Document::parse(&file.text, 0).0.get_extent(&["node".to_owned(), index.to_string()]);
    let after = file.text[extent.end..].split_once('\n').map_or("", |(_, after)| after);
    let text = [&file.text[..extent.start], after.trim_start_matches(['\r', '\n'])].concat();
    let mut expected = file.config.clone();
    expected.nodes.remove(index);
    (Config::parse_with(&text, Strictness::BestEffort).ok()? == expected).then_some(text)
}

fn find_node_index(config: &Config, name: &Name) -> Option<usize> {
    config.nodes.iter().position(|node| node.name == *name)
}

fn list_host_paths(config: &Config, host: &Name) -> Vec<String> {
    let matches = config.vms.iter().enumerate().filter(|(_, vm)| vm.host == *host);
    matches.map(|(index, _)| format!("vm.{index}.host")).collect()
}

/// Replaces the value at each of the dotted `paths` with `value`.
fn replace_values(text: &str, paths: &[String], value: &Name) -> String {
    let (document, _) = Document::parse(text, 0);
    let get_extent = |path: &String| document.get_extent(&Vec::from_iter(path.split('.').map(str::to_owned)));
    let mut extents: Vec<_> = paths.iter().map(get_extent).collect();
    extents.sort_by_key(|extent| std::cmp::Reverse(extent.start));
    let mut text = text.to_owned();
    extents.into_iter().for_each(|extent| text.replace_range(extent, &format!("\"{value}\"")));
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADER: &str = "cluster.name = 'a' # a\n";
    const NODE_A: &str = "[[node]]\nname = 'a' # first\nrole = 'both'\n[[node.link]]\nname = 'lan'\n\
        addresses = [\n  '192.0.2.1/24',\n] # last\n\n";
    const NODE_B: &str = "# second\n[[node]]\nname = 'b'\nrole = 'both'\n";

    fn parse_file(text: String) -> ClusterFile {
        ClusterFile::from_text("cluster.toml".as_ref(), text, Strictness::Strict).unwrap()
    }

    #[test]
    fn rename_changes_only_node_references() {
        let format_references = |name: &str| {
            format!(
                "[[vm]]\nname = 'a'\nhost = {name}\nimage = 'a'\n[[service]]\nname = 'a'\ncommand = ['/a']\nnodes = [{name}]\n"
            )
        };
        let file = parse_file([HEADER, NODE_A, &format_references("'a'")].concat());
        let expected = [HEADER, &NODE_A.replace("'a'", "\"new\""), &format_references("\"new\"")].concat();
        assert_eq!(rename_node(&file, &"a".parse().unwrap(), &"new".parse().unwrap()), expected);
    }

    #[test]
    fn removal_keeps_other_lines() {
        let file = parse_file([HEADER, NODE_A, NODE_B].concat());
        assert_eq!(remove_node(&file, &"a".parse().unwrap()), Some([HEADER, NODE_B].concat()));
    }

    #[test]
    fn removal_refuses_shared_line() {
        let file =
            parse_file(format!("{HEADER}node = [{{ name = 'a', role = 'both' }}, {{ name = 'b', role = 'both' }}]"));
        assert_eq!(remove_node(&file, &"a".parse().unwrap()), None);
    }
}
