target_link_options(fuzz_mmds_server PRIVATE
	LINKER:--wrap=vmm_get_config,--wrap=vmm_mmds_open,--wrap=thread_spawn,--wrap=thread_await,--wrap=poll)
