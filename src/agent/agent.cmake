# The guest's init for `vmm run`, which the executable embeds. The guest copies all of it at each boot, so it is built
# small. Its protocol is built a second time, for the host.

vmm_glob(agent_sources src/agent)
add_executable(vmm-agent ${agent_sources} ${PROJECT_SOURCE_DIR}/src/base/error.c ${PROJECT_SOURCE_DIR}/src/base/fd.c)
target_link_libraries(vmm-agent PRIVATE vmm_language)
target_compile_options(vmm-agent PRIVATE -Os -fno-pie -fno-asynchronous-unwind-tables)
target_link_options(vmm-agent PRIVATE -static -no-pie -s)

vmm_glob(protocol_sources src/agent/protocol)
target_sources(vmm_front PRIVATE ${protocol_sources})

# A compiler cache does not see into .incbin, so the assembler is given a file of its own.
set(embedded ${PROJECT_BINARY_DIR}/agent_embedded.o)
add_custom_command(OUTPUT ${embedded}
	COMMAND ${CMAKE_C_COMPILER} -c -o ${embedded} "-DAGENT=\"$<TARGET_FILE:vmm-agent>\""
		${CMAKE_CURRENT_LIST_DIR}/embed.S
	DEPENDS vmm-agent ${CMAKE_CURRENT_LIST_DIR}/embed.S
	VERBATIM)
target_sources(vmm_front PRIVATE ${embedded})
