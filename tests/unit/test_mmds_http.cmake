target_link_options(test_mmds_http PRIVATE LINKER:--wrap=vmm_get_config,--wrap=vmm_mmds_open)
