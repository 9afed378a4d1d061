# A complete guest in one boot sector. It counts its boots and its clean shutdowns in the disk's second sector, prints
# both counts, and echoes its serial input. The power button or the input `q` powers it off.

    .code16
    .set COUNTS, 0x7e00
    .set SERIAL, 0x3f8
    .set ACPI, 0x600            # Where SeaBIOS puts q35's power management: status, enable and control.
    .set BUTTON, 0x100

    xor %ax, %ax
    mov %ax, %ds
    mov %ax, %es
    mov %ax, %ss
    mov $0x7c00, %sp
    mov $2, %ah
    call disk
    incb COUNTS
    mov $3, %ah
    call disk
    mov $ACPI + 2, %dx
    mov $BUTTON, %ax
    out %ax, %dx

    mov COUNTS, %ax
    add %al, boots
    add %ah, clean
    mov $message, %si
    mov $SERIAL, %dx
    mov $end - message, %cx
    rep outsb

idle:
    sti
    hlt
    mov $ACPI, %dx
    in %dx, %ax
    test $BUTTON, %ax
    jnz off
    mov $SERIAL + 5, %dx
    in %dx, %al
    test $1, %al
    jz idle
    mov $SERIAL, %dx
    in %dx, %al
    out %al, %dx
    cmp $'q', %al
    jne idle
off:
    incb COUNTS + 1
    mov $3, %ah
    call disk
    mov $ACPI + 4, %dx
    mov $0x2000, %ax
    out %ax, %dx
    hlt

# Reads the counts if %ah is 2, and writes them if it is 3.
disk:
    mov $1, %al
    mov $COUNTS, %bx
    mov $2, %cx
    mov $0x80, %dx
    int $0x13
    ret

message: .ascii "boots "
boots:   .ascii "0, clean shutdowns "
clean:   .ascii "0\n"
end:
    .org 510
    .word 0xaa55
