foreach(call spawn put get sync job_fd wait release save)
	target_link_options(fuzz_sandbox_api PRIVATE LINKER:--wrap=vmm_sandbox_${call})
endforeach()
