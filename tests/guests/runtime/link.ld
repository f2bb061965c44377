ENTRY(start)
PHDRS { load PT_LOAD; note PT_NOTE; }
SECTIONS {
	. = 0x100000;
	.text : { *(.text*) *(.rodata*) } :load
	.note : { KEEP(*(.note.pvh)) } :load :note
	.data : { *(.data*) KEEP(*(.ballast)) } :load
	.bss : { *(.bss*) *(COMMON) } :load
	. = ALIGN(4096);
	guest_end = .;
	/DISCARD/ : { *(.eh_frame*) *(.comment) *(.note.*) }
}
