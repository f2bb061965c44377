add_executable(bench_bare_kvm bare_kvm.c)
target_link_libraries(bench_bare_kvm PRIVATE vmm_options vmm_dep::uring)
if(NOT VMM_SANITIZE AND NOT VMM_SYSTEM_LIBRARIES)
	target_link_options(bench_bare_kvm PRIVATE -static-pie)
endif()

# A static executable cannot preload the stand-in for KVM, so here are the same objects on a shared C library.
add_executable(bench_vmm ${PROJECT_SOURCE_DIR}/src/cli/main.c)
target_link_libraries(bench_vmm PRIVATE vmm_front vmm::vmm)
target_link_options(bench_vmm PRIVATE -pie)
add_library(bench_stand_in MODULE stand_in.c)
target_link_libraries(bench_stand_in PRIVATE vmm_language)
add_dependencies(guests bench_vmm bench_stand_in)

add_executable(bench_exec exec.c)
target_link_libraries(bench_exec PRIVATE vmm_options vmm::vmm)
