cmake_minimum_required(VERSION 3.16)
project(pumice_runner VERSION 0.1.0 LANGUAGES C)

option(PUMICE_WERROR "Treat warnings as errors" OFF)
option(PUMICE_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()

add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wno-sign-conversion)
if(PUMICE_WERROR)
  add_compile_options(-Werror)
endif()
if(PUMICE_SANITIZE)
  add_compile_options(-g -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_definitions(PUMICE_TESTING)
  add_link_options(-fsanitize=address,undefined)
endif()

# Only the headers: the loader is opened at run time. The NDK has them in its sysroot.
find_path(VULKAN_INCLUDE_DIR vulkan/vulkan_core.h HINTS ENV VULKAN_SDK PATH_SUFFIXES include)
if(NOT VULKAN_INCLUDE_DIR)
  message(FATAL_ERROR "Vulkan's headers are missing. Install libvulkan-dev or vulkan-headers, or set VULKAN_SDK.")
endif()

# Each file calls only those before it.
add_library(pumice STATIC
  os/posix.c src/base.c src/json.c src/sizes.c src/parts.c src/method.c src/plan.c src/file.c
  src/instance.c src/adapter.c src/needs.c src/device.c src/memory.c src/pipelines.c
  src/record.c src/program.c src/call.c)
set_target_properties(pumice PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(pumice PUBLIC include PRIVATE os)
target_compile_options(pumice PRIVATE "SHELL:-idirafter \"${VULKAN_INCLUDE_DIR}\"") # A cross compiler's own come first.
target_link_libraries(pumice PUBLIC ${CMAKE_DL_LIBS})

add_executable(pumice-run tools/generate.c tools/main.c tools/npy.c)
target_link_libraries(pumice-run PRIVATE pumice)

install(TARGETS pumice pumice-run)
install(FILES include/pumice.h TYPE INCLUDE)
