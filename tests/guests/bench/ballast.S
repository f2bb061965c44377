/* Makes a guest as large as a small Linux kernel. */
	.section .ballast, "aw"
	.fill 16 << 20, 1, 0xa5
	.section .note.GNU-stack, "", @progbits
