//! The stock kernel's modules that go into an image. Their dependencies and firmware are added automatically.

/// The modules that are needed to mount the disks. The initrd contains only these.
pub const BOOT: &str = "dm_verity erofs loop ext4 vfat nls_cp437 nls_ascii crc32c_generic crc32c_intel sha256_ssse3 \
    sd_mod nvme vmd ahci ata_piix megaraid_sas mpt3sas mpi3mr smartpqi hpsa aacraid isci lpfc qla2xxx \
    xhci_pci ehci_pci usb_storage uas sdhci_pci mmc_block virtio_blk virtio_scsi vmw_pvscsi hv_storvsc";

pub const ETHERNET: &str = "mlx5_core mlx4_en e1000 e1000e igb igbvf igc ixgbe ixgbevf i40e iavf ice idpf \
    tg3 bnx2 bnx2x bnxt_en qede be2net cxgb4 sfc enic ionic atlantic r8169 realtek marvell broadcom \
    ena gve virtio_net vmxnet3 hv_netvsc bonding 8021q";

pub const RDMA: &str = "mlx5_ib mlx4_ib irdma bnxt_re qedr iw_cxgb4 rdma_rxe crc32_generic \
    ib_uverbs ib_umad ib_ipoib rdma_ucm";

/// Power button, keyboard, watchdogs, management controller, CPU frequency, memory errors, entropy and UEFI.
pub const PLATFORM: &str = "button evdev usbhid hid_generic \
    lpc_ich i2c_i801 iTCO_wdt sp5100_tco wdat_wdt hpwdt i6300esb ipmi_si acpi_ipmi \
    acpi_cpufreq amd64_edac skx_edac i10nm_edac virtio_rng efivarfs";

pub const VM_HOST: &str = "kvm_intel kvm_amd vfio_pci vfio_iommu_type1 tun bridge macvtap vhost_net vhost_vsock";

/// Loaded at every boot, because no alias under `/sys/bus` selects them.
pub const ALWAYS: &str = "button evdev";

pub const MODPROBE_CONF: &str = "\
# Verbs, management datagrams and IP over InfiniBand have no device alias that would load them.
softdep mlx5_core post: mlx5_ib ib_uverbs ib_umad ib_ipoib rdma_ucm
softdep mlx4_core post: mlx4_en mlx4_ib ib_uverbs ib_umad ib_ipoib rdma_ucm
softdep rdma_rxe pre: crc32_generic post: rdma_ucm
# Otherwise loading the module creates a bond0 that is not in the cluster file.
options bonding max_bonds=0
options loop max_loop=0
# noded loads NVIDIA's driver by name, and so can report why it failed.
blacklist nvidia
";
