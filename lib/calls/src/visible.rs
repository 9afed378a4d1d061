//! Parses `CUDA_VISIBLE_DEVICES`.

use crate::status::Status;

pub const VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";

/// Returns the indices in `uuids` that `list` selects, or the driver's error code and a message.
///
/// As in the driver, entries are indices or unique UUID prefixes, and the first invalid entry ends the list. A repeated
/// device is an error, except that one named once by index and once by UUID ends the list.
pub fn parse_visible_devices(list: &str, uuids: &[&str]) -> Result<Vec<usize>, (Status, String)> {
    let parse_entry = |entry: &str| match entry.parse::<usize>() {
        Ok(index) => (index < uuids.len()).then_some((index, false)),
        Err(_) => {
            let mut matches = (0..uuids.len()).filter(|&index| entry.len() > 4 && uuids[index].starts_with(entry));
            Some((matches.next().filter(|_| matches.next().is_none())?, true))
        }
    };
    let fail = |status, cause: &str| Err((status, format!("{VISIBLE_DEVICES}={list:?} {cause}; change or unset it")));
    let mut selected = Vec::new();
    for (index, is_uuid) in list.split(',').map_while(|entry| parse_entry(entry.trim())) {
        if selected.contains(&(index, is_uuid)) {
            return fail(Status::INVALID_DEVICE, &format!("names GPU {index} twice"));
        }
        if selected.contains(&(index, !is_uuid)) {
            break;
        }
        selected.push((index, is_uuid));
    }
    if selected.is_empty() {
        return fail(Status::NO_DEVICE, &format!("names none of the {} GPUs available", uuids.len()));
    }
    Ok(selected.into_iter().map(|(index, _)| index).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_list(list: &str) -> Result<Vec<usize>, Status> {
        parse_visible_devices(list, &["GPU-aa1", "GPU-aa2", "MIG-b"]).map_err(|(status, _)| status)
    }

    #[test]
    fn invalid_entry_ends_the_list() {
        assert_eq!(parse_list("2, 0,7,1"), Ok(vec![2, 0]));
        assert_eq!(parse_list("GPU-aa2,MIG-b,GPU-aa"), Ok(vec![1, 2]));
        for list in ["", "-1", "3", "GPU-c"] {
            assert_eq!(parse_list(list), Err(Status::NO_DEVICE), "{list}");
        }
    }

    #[test]
    fn duplicates_match_driver_580() {
        for list in ["0,0", "0,1,0", "0,0,99", "0,0,x", "GPU-aa1,GPU-aa1"] {
            assert_eq!(parse_list(list), Err(Status::INVALID_DEVICE), "{list}");
        }
        for list in ["0,99,0", "GPU-aa1,0", "0,GPU-aa1"] {
            assert_eq!(parse_list(list), Ok(vec![0]), "{list}");
        }
    }
}
