use std::{fs, io::Read, os::unix::fs::symlink, path::Path};

use outboard_appliance::slots::{BootState, ENTRIES_DIR, Entry, Label, RUNNING_LINK, Slot};
use tempfile::TempDir;

use crate::{
    disk::{Disk, State},
    error::Error,
    package::{Header, MAX_KERNEL_SIZE, Manifest, Package, Part},
};

/// Returns the manifest and the payload of an image whose root and kernel are filled with `number`.
fn create_image(number: u8) -> (Manifest, Vec<u8>) {
    let part = [number; 100];
    let manifest = Manifest {
        image: format!("00000000-0000-0000-0000-{number:012}"),
        version: "1".into(),
        built: number.into(),
        role: "both".into(),
        secure_boot: None,
        root: Part::from_reader(&part[..]).unwrap(),
        kernel: Part::from_reader(&part[..]).unwrap(),
    };
    (manifest, part.repeat(2))
}

/// Returns a directory that stands for a disk with image 0 in slot A.
fn create_flashed_disk() -> TempDir {
    let dir = TempDir::new().unwrap();
    let write_file = |path: &Path, bytes: &[u8]| {
        fs::create_dir_all(dir.path().join(path).parent().unwrap()).unwrap();
        fs::write(dir.path().join(path), bytes).unwrap();
    };
    let entry = Entry { slot: Slot::A, number: 1, state: BootState::Good };
    write_file(&entry.path(), entry.text().as_bytes());
    write_file(Slot::A.kernel_path().as_ref(), &[0; 100]);
    write_file("a".as_ref(), &[vec![0; 4096], create_image(0).0.label().unwrap().encode()].concat());
    write_file("b".as_ref(), &[0; 8192]);
    dir
}

/// Selects an entry as systemd-boot does, and asserts that its slot is complete. Also returns the image's number.
fn simulate_boot(dir: &Path) -> (Disk, u8) {
    let usable =
        Entry::read_all(dir).unwrap().into_iter().filter(|entry| !matches!(entry.state, BootState::Attempted(_)));
    let entry = usable.max_by_key(|entry| entry.number).unwrap();
    if let BootState::Pending(seconds) = entry.state {
        let tried = Entry { state: BootState::Attempted(seconds), ..entry };
        fs::rename(dir.join(entry.path()), dir.join(tried.path())).unwrap();
    }
    let device = dir.join(entry.slot.name());
    let number = u8::try_from(Label::read(&device).unwrap().built).unwrap();
    assert_eq!(fs::read(dir.join(entry.slot.kernel_path())).unwrap(), [number; 100]);
    assert_eq!(fs::read(device).unwrap()[..100], [number; 100]);
    let _ = fs::remove_file(dir.join(RUNNING_LINK));
    symlink(entry.slot.name(), dir.join(RUNNING_LINK)).unwrap();
    (Disk::find(dir, dir).unwrap(), number)
}

#[test]
fn interrupted_upgrade_boots_last_confirmed_image() {
    let (dir, mut rng, mut confirmed) = (create_flashed_disk(), fastrand::Rng::with_seed(4), 0);
    for number in 1..60 {
        let (disk, running) = simulate_boot(dir.path());
        assert_eq!((running, disk.read_state(disk.running).unwrap()), (confirmed, State::Good));
        let (inactive_slot, completed_steps) = (disk.running.other(), rng.u8(..6));
        let mut target = number;
        if disk.read_state(inactive_slot).unwrap() == State::Good && rng.bool() {
            target = u8::try_from(disk.read_label(inactive_slot).unwrap().built).unwrap();
        } else {
            let (manifest, payload) = create_image(number);
            let mut upload = disk.begin_upload(manifest).unwrap();
            let (first, second) = payload.split_at(rng.usize(..payload.len()));
            upload.write(first).unwrap();
            if completed_steps == 0 {
                assert_eq!(disk.read_state(inactive_slot).unwrap(), State::Empty);
                continue;
            }
            upload.write(second).and_then(|()| upload.finish()).unwrap();
        }
        if completed_steps <= 1 {
            continue;
        }
        let id = create_image(target).0.image;
        disk.schedule_trial_boot(&id, 60).unwrap();
        let (disk, running) = simulate_boot(dir.path());
        assert_eq!((running, disk.read_state(inactive_slot).unwrap()), (target, State::Trial));
        assert!(matches!(disk.begin_upload(create_image(200).0), Err(Error::TrialInProgress)));
        if completed_steps == 2 {
            // A power failure during the confirmation can leave an empty file.
            let newest = Entry::find_newest(&Entry::read_all(dir.path()).unwrap(), inactive_slot).unwrap();
            fs::write(dir.path().join(Entry { state: BootState::Good, ..newest }.path()), "").unwrap();
        } else if completed_steps > 3 {
            disk.confirm_running_slot(&id).unwrap();
            confirmed = target;
        }
        assert!(fs::read_dir(dir.path().join(ENTRIES_DIR)).unwrap().count() <= 4);
    }
    assert_ne!(confirmed, 0);
}

#[test]
fn invalid_payload_never_becomes_bootable() {
    let dir = create_flashed_disk();
    let (disk, _) = simulate_boot(dir.path());
    let (manifest, payload) = create_image(1);
    for invalid_payload in [&payload[..199], &[&payload[..], &[1]].concat(), &create_image(2).1] {
        let mut upload = disk.begin_upload(manifest.clone()).unwrap();
        assert!(matches!(upload.write(invalid_payload).and_then(|()| upload.finish()), Err(Error::Corrupt(_))));
        assert!(matches!(disk.schedule_trial_boot(&manifest.image, 60), Err(Error::ImageMismatch { .. })));
    }
    assert!(matches!(disk.begin_upload(create_image(0).0), Err(Error::AlreadyRunning)));
    let large = Manifest { root: Part { size: 4097, sha256: String::new() }, ..manifest };
    assert!(matches!(disk.begin_upload(large), Err(Error::TooLarge { limit: 4096, .. })));
}

#[test]
fn only_intact_package_opens() {
    let (dir, mut rng) = (TempDir::new().unwrap(), fastrand::Rng::with_seed(5));
    let open = |bytes: &[u8]| {
        fs::write(dir.path().join("file"), bytes).unwrap();
        Package::open(&dir.path().join("file"))
    };
    let (manifest, payload) = create_image(1);
    let header = |manifest: &Manifest| Header { manifest: manifest.encode(), signature: "s".into() };
    let file = [header(&manifest).encode().as_bytes(), &payload].concat();
    let mut read = Vec::new();
    open(&file).unwrap().open_payload().unwrap().read_to_end(&mut read).unwrap();
    assert_eq!(read, payload);
    for _ in 0..300 {
        let mut changed = file.clone();
        changed[rng.usize(..file.len())] ^= rng.u8(1..);
        // If the file still opens, its header has changed, and so its signature is invalid.
        assert!(!open(&changed).is_ok_and(|package| package.header == header(&manifest)));
        assert!(open(&file[..rng.usize(..file.len())]).is_err());
    }
    let large = Manifest { kernel: Part { size: MAX_KERNEL_SIZE + 1, sha256: String::new() }, ..manifest };
    assert!(matches!(open(header(&large).encode().as_bytes()), Err(Error::TooLarge { part: "kernel", .. })));
    assert!(matches!(Package::open("/dev/zero".as_ref()), Err(Error::Format)));
}
