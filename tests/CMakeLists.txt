# Each unit/test_NAME.c is a cmocka program. If it needs more, such as link options, unit/test_NAME.cmake says so.
find_library(VMM_CMOCKA cmocka REQUIRED)
add_library(vmm_unit INTERFACE)
vmm_glob(support_sources tests/unit/support)
if(support_sources)
	add_library(vmm_unit_support STATIC ${support_sources})
	target_link_libraries(vmm_unit_support PUBLIC vmm_front vmm_core)
	target_link_libraries(vmm_unit INTERFACE vmm_unit_support)
endif()
target_link_libraries(vmm_unit INTERFACE vmm_front vmm_core ${VMM_CMOCKA})

add_custom_target(unit-tests)
file(GLOB unit_sources CONFIGURE_DEPENDS unit/test_*.c)
foreach(source ${unit_sources})
	get_filename_component(name ${source} NAME_WE)
	add_executable(${name} ${source})
	target_link_libraries(${name} PRIVATE vmm_unit)
	set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY unit)
	add_dependencies(unit-tests ${name})
	add_test(NAME ${name} COMMAND ${name})
	set_tests_properties(${name} PROPERTIES TIMEOUT 300 LABELS unit)
	include(unit/${name}.cmake OPTIONAL)
endforeach()

add_custom_target(guests) # all that system tests and benchmarks run, beside vmm

# Every folder here that has a CMakeLists.txt of its own.
file(GLOB parts CONFIGURE_DEPENDS bench/CMakeLists.txt fuzz/CMakeLists.txt guests/CMakeLists.txt library/CMakeLists.txt system/CMakeLists.txt)
foreach(part ${parts})
	get_filename_component(folder ${part} DIRECTORY)
	add_subdirectory(${folder})
endforeach()
