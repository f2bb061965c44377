# NAME.c becomes NAME.elf, a small guest on runtime/. linux/NAME.c becomes linux/NAME, a static program for Linux guests.
file(GLOB runtime_sources CONFIGURE_DEPENDS runtime/*.c runtime/*.S)
add_library(guest_runtime STATIC ${runtime_sources})
target_link_libraries(guest_runtime PUBLIC vmm_language)
target_include_directories(guest_runtime PUBLIC .)
target_compile_options(guest_runtime PUBLIC -O2 -ffreestanding -fno-pic -mgeneral-regs-only -mno-red-zone
	-fno-stack-protector -fcf-protection=none -fno-asynchronous-unwind-tables -fno-sanitize=all -U_FORTIFY_SOURCE
	-fno-delete-null-pointer-checks $<$<C_COMPILER_ID:GNU>:--param=min-pagesize=0>)
target_link_options(guest_runtime INTERFACE -nostdlib -static -no-pie -fno-sanitize=all
	LINKER:--build-id=none,--no-warn-rwx-segments,-T,${CMAKE_CURRENT_SOURCE_DIR}/runtime/link.ld)
set_target_properties(guest_runtime PROPERTIES INTERFACE_LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/runtime/link.ld)

function(vmm_small_guest name)
	add_executable(guest_${name} ${ARGN})
	target_link_libraries(guest_${name} PRIVATE guest_runtime)
	set_target_properties(guest_${name} PROPERTIES OUTPUT_NAME ${name}.elf)
	add_dependencies(guests guest_${name})
endfunction()

file(GLOB sources CONFIGURE_DEPENDS *.c)
foreach(source ${sources})
	get_filename_component(name ${source} NAME_WE)
	vmm_small_guest(${name} ${source})
endforeach()

vmm_small_guest(probe-16m probe.c bench/ballast.S)
vmm_small_guest(bench bench/main.c bench/disk.c bench/net.c bench/vsock.c)

file(GLOB sources CONFIGURE_DEPENDS linux/*.c)
foreach(source ${sources})
	get_filename_component(name ${source} NAME_WE)
	add_executable(linux_${name} ${source})
	target_link_libraries(linux_${name} PRIVATE vmm_language)
	target_link_options(linux_${name} PRIVATE -static -s -pthread)
	set_target_properties(linux_${name} PROPERTIES OUTPUT_NAME ${name} RUNTIME_OUTPUT_DIRECTORY linux)
	add_dependencies(guests linux_${name})
endforeach()
