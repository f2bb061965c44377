# The library: the layers up to src/sandbox, and the agent that it embeds.
#   vmm::vmm  libvmm.a: one object in which only vmm_* is global, so that no name clashes with an embedder's
#   vmm_core  the same objects one by one and with all their symbols, for unit tests and fuzzers

vmm_glob(base_sources src/base)
add_library(vmm_base_objects OBJECT ${base_sources})
target_link_libraries(vmm_base_objects PRIVATE vmm_options)

vmm_glob(machine_sources src/memory src/io src/bus src/state src/kvm src/vm src/function boot devices src/sandbox)
add_library(vmm_machine_objects OBJECT ${machine_sources} ${agent_protocol_sources})
target_link_libraries(vmm_machine_objects PRIVATE vmm_options vmm_dep::uring)

set(core_objects $<TARGET_OBJECTS:vmm_base_objects> $<TARGET_OBJECTS:vmm_machine_objects> ${agent_object})
add_library(vmm_core STATIC EXCLUDE_FROM_ALL ${core_objects})
add_dependencies(vmm_core vmm_agent_object)
target_link_libraries(vmm_core PUBLIC vmm_options vmm_dep::uring)

add_custom_command(OUTPUT libvmm.o
	COMMAND ${CMAKE_LINKER} -r -o libvmm.o ${core_objects}
	COMMAND ${CMAKE_OBJCOPY} --wildcard --keep-global-symbol=vmm_* libvmm.o
	DEPENDS vmm_agent_object vmm_base_objects vmm_machine_objects ${core_objects}
	COMMAND_EXPAND_LISTS VERBATIM)
add_library(vmm_library STATIC ${PROJECT_BINARY_DIR}/libvmm.o)
add_library(vmm::vmm ALIAS vmm_library)
set_target_properties(vmm_library PROPERTIES OUTPUT_NAME vmm EXPORT_NAME vmm LINKER_LANGUAGE C)
target_include_directories(vmm_library INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(vmm_library INTERFACE $<BUILD_INTERFACE:vmm_dep::uring> -pthread)
