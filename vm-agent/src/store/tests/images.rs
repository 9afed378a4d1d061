//! Base images, and the disks that are created from them.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use aws_lc_rs::digest::{SHA256, digest};
use outboard_config::vm::Vm;

use super::fixture::{TestHost, create_raw_image};
use crate::store::uploads::ImageUpload;
use crate::testing::{assert_error, parse_vm};

#[test]
fn disk_keeps_its_base() {
    let (host, vm) = (TestHost::new(), parse_vm(""));
    assert_error(host.start(&vm), "outboard image push");
    host.push_image(&create_raw_image(1)).unwrap();
    host.start(&vm).unwrap();
    assert_eq!(host.store.list_images().unwrap()[0].disk_count, 1);
    host.push_image(&create_raw_image(2)).unwrap();
    host.store.delete_image(&vm.image.name).unwrap();
    assert_eq!(host.store.list_images().unwrap(), []);
    assert_eq!(host.read_first_byte(&vm), 1);
    assert_error(host.store.delete_image(&vm.image.name), "no image a");
}

#[test]
fn smaller_disk_setting_is_reported() {
    let (small, large) = (parse_vm("disk = '2MiB'"), parse_vm("disk = '8MiB'"));
    let host = TestHost::with_disk(&small, 1);
    let start = |vm: &Vm| host.start(vm).map(|()| host.store.list_disks(&[vm]).unwrap().remove(0)).unwrap();
    let (grown, unchanged) = (start(&large), start(&small));
    assert_eq!((grown.virtual_bytes, grown.problem.as_str()), (8 << 20, ""));
    assert_eq!(unchanged.virtual_bytes, 8 << 20);
    assert!(unchanged.problem.starts_with("`disk` is 2MiB, but the disk has 8 MiB"), "{unchanged:?}");
}

#[test]
fn failed_upload_changes_nothing() {
    let host = TestHost::new();
    host.push_image(&create_raw_image(0)).unwrap();
    assert_error(host.push_image(b""), "neither qcow2 nor");
    assert_error(host.push_image(&[0xfd; 4096]), "neither qcow2 nor");
    for options in ["-b data/images/a -F raw", "-o data_file=other"] {
        host.run_qemu_img(&format!("create -f qcow2 {options} image 1M"));
        assert_error(host.push_image(&fs::read(host.path("image")).unwrap()), "backing file, a data file");
    }
    let begin = |size| ImageUpload::begin(host.store.images(), "a".parse().unwrap(), size);
    assert_error(begin(u64::MAX), "insufficient space");
    assert_error(begin(1).unwrap().append(b"ab"), "longer than");
    assert_error(begin(1).unwrap().commit(), "only 0 of");
    assert_eq!(fs::read_dir(host.path("data/images")).unwrap().count(), 1);
    assert!(fs::read(host.path("data/images/a")).unwrap() == create_raw_image(0));
}

#[test]
fn truncated_image_is_rejected() {
    let (host, vm) = (TestHost::new(), parse_vm(""));
    fs::write(host.path("raw"), create_raw_image(1)).unwrap();
    host.run_qemu_img("convert -O qcow2 raw image");
    let image = fs::read(host.path("image")).unwrap();
    host.push_image(&image[..image.len() / 2]).unwrap();
    assert_error(host.start(&vm), "damaged");
    assert!(!host.store.has_disk(&vm.name).unwrap());
    host.push_image(&image).unwrap();
    host.start(&vm).unwrap();
}

#[test]
fn fetched_image_is_verified() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/a", listener.local_addr().unwrap());
    let checksum = hex::encode(digest(&SHA256, &create_raw_image(2)));
    let server = std::thread::spawn(move || {
        for image in [create_raw_image(1), create_raw_image(2)] {
            let (mut stream, _) = listener.accept().unwrap();
            BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
            write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", image.len()).unwrap();
            stream.write_all(&image).unwrap();
        }
    });
    let host = TestHost::new();
    let vm = parse_vm(&format!("image = '{url}'\nchecksum = 'sha256:{}'", checksum.to_uppercase()));
    let start = |name: &str| host.start(&Vm { name: name.parse().unwrap(), ..vm.clone() });
    assert_error(start("first"), "differs from the cluster file's");
    start("first").unwrap();
    server.join().unwrap();
    start("second").unwrap();
    assert_error(host.start(&parse_vm(&format!("checksum = 'sha512:{checksum}{checksum}'"))), "sha512:");
}
