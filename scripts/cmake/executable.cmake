# The front ends. They reach the machine only through libvmm.a, and so bring their own copy of src/base.
#   vmm_front  all of them but main(), as an archive that unit tests and fuzzers link too
#   vmm        the executable

vmm_glob(front_sources api jail src/cli)
list(FILTER front_sources EXCLUDE REGEX "/jail/tools/[^/]*$|/src/cli/main\\.c$")
add_library(vmm_front STATIC ${front_sources} $<TARGET_OBJECTS:vmm_base_objects>)
target_link_libraries(vmm_front PUBLIC vmm_options vmm_dep::microhttpd vmm_dep::jansson vmm_dep::resolv vmm_dep::cap)

add_executable(vmm src/cli/main.c)
target_link_libraries(vmm PRIVATE vmm_front vmm::vmm)
if(VMM_SYSTEM_LIBRARIES OR VMM_SANITIZE)
	target_link_options(vmm PRIVATE -pie)
else()
	target_link_options(vmm PRIVATE -static-pie)
	# Debugging information is most of the file, which `jail --exec-file` copies at each start. gdb finds it next door.
	add_custom_command(TARGET vmm POST_BUILD BYPRODUCTS vmm.debug
		COMMAND ${CMAKE_OBJCOPY} --only-keep-debug $<TARGET_FILE:vmm> vmm.debug
		COMMAND ${CMAKE_OBJCOPY} --strip-all --add-gnu-debuglink=vmm.debug $<TARGET_FILE:vmm>)
endif()
