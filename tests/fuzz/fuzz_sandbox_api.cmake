foreach(call spawn put get sync job_fd wait release save check_network)
	target_link_options(fuzz_sandbox_api PRIVATE LINKER:--wrap=vmm_sandbox_${call})
endforeach()
