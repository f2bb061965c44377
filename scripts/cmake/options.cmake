# How our C is compiled. A target links one of:
#   vmm_language  the dialect, the warnings and the include folders; enough for code that runs in a guest
#   vmm_options   the same, hardened and with the chosen sanitizers; for code that runs on the host

if(PROJECT_IS_TOP_LEVEL)
	set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
	if(NOT CMAKE_BUILD_TYPE)
		set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "The kind of build" FORCE)
	endif()
	find_program(VMM_CCACHE ccache)
	if(VMM_CCACHE AND NOT CMAKE_C_COMPILER_LAUNCHER)
		set(CMAKE_C_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_NOHASHDIR=1 ${VMM_CCACHE})
	endif()
endif()
set(CMAKE_C_STANDARD 17)

add_library(vmm_language INTERFACE)
target_include_directories(vmm_language INTERFACE
	${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR})
target_compile_definitions(vmm_language INTERFACE _GNU_SOURCE VMM_VERSION="${PROJECT_VERSION}")
target_compile_options(vmm_language INTERFACE
	-Wall -Wextra -Wconversion -Wshadow -Wvla -Wformat-security -Wstrict-prototypes -Wmissing-prototypes
	$<$<BOOL:${VMM_WERROR}>:-Werror> -ffunction-sections -fdata-sections)
target_link_options(vmm_language INTERFACE LINKER:--gc-sections,-z,noexecstack)

add_library(vmm_options INTERFACE)
target_link_libraries(vmm_options INTERFACE vmm_language)
target_compile_options(vmm_options INTERFACE
	-fPIC -fno-semantic-interposition -fstack-protector-strong -fstack-clash-protection -fcf-protection)
target_link_options(vmm_options INTERFACE LINKER:-z,relro,-z,now)

if(VMM_SANITIZE STREQUAL "address")
	set(vmm_sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
elseif(VMM_SANITIZE STREQUAL "thread")
	# GCC warns that its sanitizer cannot follow a fence; the other side of ours is the guest or the kernel.
	set(vmm_sanitizers -fsanitize=thread $<$<C_COMPILER_ID:GNU>:-Wno-tsan>)
elseif(VMM_SANITIZE)
	message(FATAL_ERROR "VMM_SANITIZE is \"${VMM_SANITIZE}\"; use address or thread")
else()
	target_compile_options(vmm_options INTERFACE "$<$<NOT:$<CONFIG:Debug,>>:-U_FORTIFY_SOURCE;-D_FORTIFY_SOURCE=2>")
endif()
target_compile_options(vmm_options INTERFACE ${vmm_sanitizers})
target_link_options(vmm_options INTERFACE ${vmm_sanitizers})

# vmm_glob(VARIABLE FOLDER...): every C file under those folders of the repository.
function(vmm_glob variable)
	list(TRANSFORM ARGN REPLACE "(.+)" "${PROJECT_SOURCE_DIR}/\\1/*.c" OUTPUT_VARIABLE patterns)
	file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${patterns})
	set(${variable} ${sources} PARENT_SCOPE)
endfunction()
