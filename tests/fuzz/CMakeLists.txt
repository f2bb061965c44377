# Each fuzz_NAME.c is a libFuzzer target. If it needs more, such as link options, fuzz_NAME.cmake says so.
# scripts/fuzz builds them in a folder of their own. Any other build only lists their flags, for clang-tidy.
option(VMM_FUZZ "Instrument everything for libFuzzer; needs clang and VMM_SANITIZE=address" OFF)

vmm_glob(frame_sources tests/fuzz/support)
file(GLOB target_sources CONFIGURE_DEPENDS fuzz_*.c)
if(NOT VMM_FUZZ)
	add_library(fuzz_sources OBJECT EXCLUDE_FROM_ALL ${frame_sources} ${target_sources})
	target_link_libraries(fuzz_sources PRIVATE vmm_unit)
	return()
endif()

# Line counts go nowhere unless LLVM_PROFILE_FILE asks for them.
# Their paths are relative, or ccache would hand us objects that name another checkout.
set(instruments -fsanitize=fuzzer-no-link -fprofile-instr-generate=/dev/null)
target_compile_options(vmm_options INTERFACE ${instruments} -fcoverage-mapping -fcoverage-compilation-dir=. -O1)
target_link_options(vmm_options INTERFACE ${instruments})

add_library(fuzz_frame STATIC ${frame_sources})
target_link_libraries(fuzz_frame PUBLIC vmm_unit)

foreach(source ${target_sources})
	get_filename_component(name ${source} NAME_WE)
	add_executable(${name} ${source})
	target_link_libraries(${name} PRIVATE fuzz_frame)
	target_link_options(${name} PRIVATE -fsanitize=fuzzer)
	include(${name}.cmake OPTIONAL)
endforeach()
