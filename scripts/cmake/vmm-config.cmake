# What find_package(vmm) reads once it is installed: vmm::vmm, vmm::guest and vmm_add_function().
include(${CMAKE_CURRENT_LIST_DIR}/vmm-targets.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/vmm-function.cmake)
