//! Recognition of the data disk.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::Command;

use crate::store::data_disk::{Contents, probe_contents};
use crate::util::run_tool;

#[test]
fn only_zeroed_disk_is_blank() {
    let disk = tempfile::NamedTempFile::new().unwrap();
    disk.as_file().set_len(16 << 20).unwrap();
    let probe = || probe_contents(&File::open(&disk).unwrap()).unwrap();
    for offset in [0, 510, 65_600, (16 << 20) - 1] {
        assert_eq!(probe(), Contents::Blank);
        disk.as_file().write_all_at(&[1], offset).unwrap();
        assert_eq!(probe(), Contents::Other, "{offset}");
        disk.as_file().write_all_at(&[0], offset).unwrap();
    }
    for (label, expected) in [("outboard-vms-2", Contents::Other), ("outboard-vms", Contents::Formatted)] {
        run_tool(Command::new("/usr/sbin/mke2fs").args(["-qF", "-t", "ext4", "-L", label]).arg(disk.path()), &[])
            .unwrap();
        assert_eq!(probe(), expected);
    }
}
