# The init of a sandbox's guest, which the library embeds. The guest copies all of it at each boot, so it is built small.
# Its protocol is built a second time, for the host.
#   agent_protocol_sources, agent_object  what the library takes in

if(has_agent)
	vmm_glob(agent_sources src/agent)
	list(APPEND agent_sources src/base/error.c src/base/fd.c src/base/fd_pass.c src/base/mount.c
		src/base/netlink.c src/base/place.c)
	add_executable(vmm-agent ${agent_sources})
	target_link_libraries(vmm-agent PRIVATE vmm_language)
	target_compile_options(vmm-agent PRIVATE -Os -fno-pie -fno-asynchronous-unwind-tables -fno-sanitize=all)
	# The key of a base tells agents apart by the build id.
	target_link_options(vmm-agent PRIVATE -static -no-pie -s -fno-sanitize=all LINKER:--build-id=sha1)
	set(agent_target vmm-agent)
	set(agent_definition "-DAGENT=\"$<TARGET_FILE:vmm-agent>\"")
endif()

vmm_glob(agent_protocol_sources src/agent/protocol)

# A compiler cache does not see into .incbin, so the assembler is given a file of its own.
set(agent_object ${PROJECT_BINARY_DIR}/agent_embedded.o)
add_custom_command(OUTPUT ${agent_object}
	COMMAND ${CMAKE_C_COMPILER} -c -o ${agent_object} ${agent_definition} ${CMAKE_CURRENT_LIST_DIR}/embed.S
	DEPENDS ${agent_target} ${CMAKE_CURRENT_LIST_DIR}/embed.S
	VERBATIM)
add_custom_target(vmm_agent_object DEPENDS ${agent_object})
