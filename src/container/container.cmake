# The OCI runtime. It needs libseccomp when it runs, for the containers' profiles.

vmm_glob(container_sources src/container)
target_sources(vmm_front PRIVATE ${container_sources})
target_link_libraries(vmm_front PUBLIC vmm_dep::seccomp)
file(CREATE_LINK vmm ${PROJECT_BINARY_DIR}/vmm-runtime SYMBOLIC)
