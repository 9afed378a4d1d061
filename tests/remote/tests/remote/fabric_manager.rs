//! The `fabric-manager` service, with a sysfs model and mocks of NVIDIA's programs.

use std::{
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use outboard_test_support::{
    NamespaceUser, SysfsModel, get_artifact_path, isolated_command, run_expecting_failure, run_expecting_success,
    run_in_namespaces_as,
};

const MOUNT_SCRIPT: &str = "chmod -R +x bin opt; mount --bind sys /sys; mount -t tmpfs none /run
    mount -t overlay none -o lowerdir=bin:/usr/bin /usr/bin; mount --bind opt /opt; mount -t tmpfs none /var";

/// Returns the service's command. The mock Fabric Manager prints its arguments and fails.
fn mount_machine(model: &SysfsModel) -> Command {
    model.write_file("bin/nv-fabricmanager", "#!/bin/sh\necho \"fabric manager $* $(cat /var/log/nvlsm)\" >&2; exit 1");
    model.write_file("opt/.keep", "");
    // The build may be below one of the mount points.
    std::fs::copy(get_artifact_path("dist/bin/outboard"), model.root().join("bin/gpu-serverd")).unwrap();
    run_expecting_success(Command::new("sh").args(["-ec", MOUNT_SCRIPT]).current_dir(model.root()));
    let mut command = isolated_command("/usr/bin/gpu-serverd");
    command.arg("fabric-manager");
    command
}

#[test]
fn service_idles_without_nvswitch() {
    run_in_namespaces_as(NamespaceUser::Current, || {
        let model = SysfsModel::with_eight_gpus();
        let mut service = mount_machine(&model).stderr(Stdio::piped()).spawn().unwrap();
        let first_line = BufReader::new(service.stderr.take().unwrap()).lines().next().unwrap().unwrap();
        assert!(first_line.contains("no NVSwitch") && service.try_wait().unwrap().is_none(), "{first_line}");
        service.kill().and_then(|()| service.wait()).unwrap();
    });
}

#[test]
fn blackwell_board_starts_nvlsm_first() {
    run_in_namespaces_as(NamespaceUser::Current, || {
        let model = SysfsModel::with_eight_gpus();
        model.set_pci_attribute(&SysfsModel::format_adapter_address(3), "vpd", "SMDL=SW_MNG");
        let mut service = mount_machine(&model);
        run_expecting_failure(&mut service, "set image.nvlsm");

        let nvlsm = "#!/bin/sh\necho \"after nvlsm $3 $4\" >/var/log/nvlsm\n\
                     touch /run/nvidia-fabricmanager/fm_sm_ipc.socket\nexec sleep 1000 >&- 2>&-";
        model.write_file("opt/nvidia/nvlsm/sbin/nvlsm", nvlsm);
        run_expecting_success(Command::new("chmod").args(["-R", "+x", "/opt"]));
        let expected = "--fm-sm-mgmt-port-guid 0x0002c90300000033 after nvlsm --guid 0x0002c90300000033";
        run_expecting_failure(&mut service, expected);
    });
}
