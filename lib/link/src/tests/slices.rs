//! Allocation and lookup of ivshmem slices, with regular files in place of the devices.

use std::{
    fs::{self, File},
    os::{fd::AsFd, unix::fs::FileExt},
    path::Path,
    thread,
    time::Duration,
};

use outboard_protocol::Secret;

use crate::{
    ivshmem::{IvshmemUnavailable, SLICE_SIZE, find_slice, helper::Helper, slice::acquire_slice},
    os::mapping::Mapping,
};

fn start_helper(directory: &Path, slice_count: usize) {
    let paths: Vec<_> = (0..slice_count).map(|index| directory.join(format!("vm/{index}"))).collect();
    fs::create_dir(directory.join("vm")).unwrap();
    paths.iter().for_each(|path| File::create(path).unwrap().set_len(SLICE_SIZE as u64).unwrap());
    let helper = Helper::new(&directory.join("socket"), paths).unwrap();
    thread::spawn(|| helper.run());
}

#[test]
fn slice_is_reused_only_after_unmapping() {
    let directory = tempfile::tempdir().unwrap();
    let acquire = || acquire_slice(&directory.path().join("socket"), &Secret::random()).map(File::from);
    assert!(matches!(acquire(), Err(IvshmemUnavailable::NoHelper(_))));
    start_helper(directory.path(), 2);
    let (first, _second) = (acquire().unwrap(), acquire().unwrap());
    first.write_all_at(b"secret", 9 << 20).unwrap();
    let mapping = Mapping::new(4096, Some((first.as_fd(), 0))).unwrap();
    first.unlock().unwrap();
    drop(first);
    assert!(matches!(acquire(), Err(IvshmemUnavailable::AllSlicesInUse)));
    drop(mapping);
    let mut contents = [1; 6];
    acquire().unwrap().read_exact_at(&mut contents, 9 << 20).unwrap();
    assert_eq!(contents, [0; 6], "the slice was not zeroed");
}

#[test]
fn lookup_waits_for_previous_worker() {
    let (directory, token) = (tempfile::tempdir().unwrap(), Secret::random());
    start_helper(directory.path(), 3);
    let acquire = |token| File::from(acquire_slice(&directory.path().join("socket"), &token).unwrap());
    let [_other, slice] = [Secret::random(), token].map(acquire);
    assert!(matches!(find_slice(directory.path(), &Secret::random()), Err(IvshmemUnavailable::SliceNotFound)));
    // Here the client's lock is on the host's file, so it acts as a previous worker's lock.
    thread::scope(|scope| {
        let lookup = scope.spawn(|| File::from(find_slice(directory.path(), &token).unwrap()));
        thread::sleep(Duration::from_millis(50));
        assert!(!lookup.is_finished());
        slice.write_all_at(&[1], 4096).unwrap();
        slice.unlock().unwrap();
        lookup.join().unwrap().write_all_at(&[7], 4097).unwrap();
    });
    let mut ring_header = [0; 2];
    slice.read_exact_at(&mut ring_header, 4096).unwrap();
    assert_eq!(ring_header, [0, 7]);
}
