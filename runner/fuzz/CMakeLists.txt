# Needs Clang. scripts/fuzz-runner builds and runs it.
cmake_minimum_required(VERSION 3.16)
project(pumice_fuzz LANGUAGES C)

set(PUMICE_SANITIZE ON CACHE BOOL "")
add_subdirectory(.. runner)
file(WRITE ${PROJECT_BINARY_DIR}/unguided "fun:pm_crc32\n")
target_compile_options(pumice PRIVATE -O1 -fsanitize=fuzzer-no-link -fno-sanitize=function
                                      -fsanitize-coverage-ignorelist=${PROJECT_BINARY_DIR}/unguided)

add_executable(pumice-fuzz driver.c mutator.c target.c)
target_include_directories(pumice-fuzz PRIVATE ../os ../src ${VULKAN_INCLUDE_DIR})
target_compile_options(pumice-fuzz PRIVATE -g -O1 -fsanitize=address)
target_link_options(pumice-fuzz PRIVATE -fsanitize=fuzzer,address,undefined LINKER:--wrap=pm_open_loader)
target_link_libraries(pumice-fuzz PRIVATE pumice::pumice)
