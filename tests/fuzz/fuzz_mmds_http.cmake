target_link_options(fuzz_mmds_http PRIVATE LINKER:--wrap=MHD_lookup_connection_value,--wrap=MHD_queue_response)
