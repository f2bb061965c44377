# The libraries that we use, as the targets vmm_dep::NAME. They are static archives unless VMM_SYSTEM_LIBRARIES is set.

function(vmm_find_library name header package)
	if(VMM_SYSTEM_LIBRARIES)
		set(file lib${name}.so)
	else()
		set(file lib${name}.a)
	endif()
	find_library(library ${file} HINTS ${ARGN} PATH_SUFFIXES lib NO_CACHE)
	find_path(headers ${header} HINTS ${ARGN} PATH_SUFFIXES include NO_CACHE)
	if(NOT library OR NOT headers)
		message(FATAL_ERROR "Cannot find ${file} and ${header}. Install ${package}, or run scripts/setup.")
	endif()
	add_library(vmm_dep::${name} UNKNOWN IMPORTED GLOBAL)
	set_target_properties(vmm_dep::${name} PROPERTIES
		IMPORTED_LOCATION ${library} INTERFACE_INCLUDE_DIRECTORIES ${headers})
endfunction()

vmm_find_library(uring liburing.h liburing-dev)
if(VMM_LIBRARY_ONLY)
	return()
endif()

vmm_find_library(jansson jansson.h libjansson-dev)
vmm_find_library(seccomp seccomp.h libseccomp-dev)
vmm_find_library(resolv resolv.h libc6-dev) # the part of the C library that has base64
vmm_find_library(cap sys/capability.h libcap-dev)
if(NOT VMM_SYSTEM_LIBRARIES)
	if(VMM_FUZZ)
		set(microhttpd_kind --fuzz)
	endif()
	execute_process(COMMAND ${PROJECT_SOURCE_DIR}/scripts/build-libmicrohttpd ${microhttpd_kind} ${VMM_MICROHTTPD_TARBALL}
		OUTPUT_VARIABLE microhttpd_prefix OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()
vmm_find_library(microhttpd microhttpd.h libmicrohttpd-dev ${microhttpd_prefix})
