# Programs that use libvmm.a as an embedder does. They need KVM, so system/test_library*.py run them.
vmm_add_function(actor actor.c)
target_link_libraries(actor PRIVATE vmm_language)

foreach(name test_embed test_function test_sandbox)
	add_executable(library_${name} ${name}.c process.c)
	target_link_libraries(library_${name} PRIVATE vmm_options vmm::vmm ${VMM_CMOCKA})
	set_target_properties(library_${name} PROPERTIES OUTPUT_NAME ${name})
	add_dependencies(guests library_${name} actor)
endforeach()

add_executable(bench_function ../bench/function.c process.c)
target_link_libraries(bench_function PRIVATE vmm_options vmm::vmm)
if(NOT VMM_SYSTEM_LIBRARIES AND NOT VMM_SANITIZE)
	target_link_options(bench_function PRIVATE -static-pie)
endif()
add_dependencies(bench_function actor)
