target_link_options(fuzz_api PRIVATE LINKER:--wrap=open,--wrap=unlink,--wrap=unix_listen)
