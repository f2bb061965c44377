# The image builder. A static link takes only the readers that it names: tar and four decompressors.

vmm_find_library(archive archive.h libarchive-dev)
vmm_find_library(nettle nettle/sha2.h nettle-dev)
vmm_find_library(z zlib.h zlib1g-dev)
target_link_libraries(vmm_front PUBLIC vmm_dep::archive vmm_dep::nettle vmm_dep::z)
if(NOT VMM_SYSTEM_LIBRARIES)
	vmm_find_library(zstd zstd.h libzstd-dev)
	vmm_find_library(lzma lzma.h liblzma-dev)
	vmm_find_library(bz2 bzlib.h libbz2-dev)
	target_link_libraries(vmm_dep::archive INTERFACE vmm_dep::zstd vmm_dep::lzma vmm_dep::bz2)
endif()

vmm_glob(image_sources src/image)
target_sources(vmm_front PRIVATE ${image_sources})
file(CREATE_LINK vmm ${PROJECT_BINARY_DIR}/vmm-image SYMBOLIC)
