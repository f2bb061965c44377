# vmm_add_function(NAME SOURCE...): builds the function guest NAME from freestanding C. See vmm_guest.h.
function(vmm_add_function name)
	add_executable(${name} ${ARGN})
	target_link_libraries(${name} PRIVATE vmm::guest)
	set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
endfunction()
