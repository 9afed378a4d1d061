<domain type='qemu'>
  <name>trainer</name>
  <memory unit='MiB'>64</memory>
  <os>
    <type arch='x86_64' machine='q35'>hvm</type>
  </os>
  <devices>
    <disk type='file' device='disk'>
      <driver name='qemu' type='raw'/>
      <source file='/run/own.img'/>
      <target dev='vdz' bus='virtio'/>
    </disk>
  </devices>
</domain>
