target_link_options(test_mmds_endpoint PRIVATE LINKER:--wrap=clock_gettime)
