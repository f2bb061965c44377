target_link_options(fuzz_cpu_state PRIVATE LINKER:--wrap=ioctl)
