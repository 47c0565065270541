cmake_minimum_required(VERSION 3.16)
project(pumice VERSION 0.1.0 LANGUAGES C DESCRIPTION "Runs PyTorch models that Pumice compiled, on any Vulkan GPU")

string(COMPARE EQUAL "${CMAKE_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}" is_top)
if(is_top AND BUILD_SHARED_LIBS)
  set(shared ON)
endif()
option(PUMICE_SHARED "Build a shared library, in place of a static one" ${shared})
option(PUMICE_INSTALL "Install the library and its packages" ${is_top})
option(PUMICE_WERROR "Treat warnings as errors" OFF)
option(PUMICE_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)

if(CMAKE_C_COMPILER_ID STREQUAL "MSVC")
  message(FATAL_ERROR "The runner needs GCC or Clang. Build it with mingw-w64, and link your program to the DLL.")
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
if(is_top AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()

# These reach only the targets in this folder.
if(NOT MSVC)
  add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wno-sign-conversion)
endif()
if(PUMICE_WERROR)
  add_compile_options(-Werror)
endif()
if(PUMICE_SANITIZE)
  add_compile_options(-g -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_definitions(PUMICE_TESTING)
  add_link_options(-fsanitize=address,undefined)
endif()

# Only the headers: the loader is opened at run time. The NDK has them in its sysroot.
find_path(VULKAN_INCLUDE_DIR vulkan/vulkan_core.h HINTS ENV VULKAN_SDK PATH_SUFFIXES include Include)
if(NOT VULKAN_INCLUDE_DIR)
  message(FATAL_ERROR "Vulkan's headers are missing. Install libvulkan-dev or vulkan-headers, or set VULKAN_SDK.")
endif()

if(WIN32)
  set(os os/windows.c)
  if(MINGW) # Or else the DLL would need one of the compiler's.
    add_link_options(-static-libgcc)
  endif()
else()
  set(os os/posix.c)
  find_package(Threads REQUIRED)
  link_libraries(Threads::Threads ${CMAKE_DL_LIBS})
endif()

# Each file calls only those before it.
set(sources ${os}
  src/base.c src/json.c src/sizes.c src/parts.c src/names.c src/variables.c src/method.c src/plan.c src/file.c
  src/instance.c src/adapter.c src/needs.c src/device.c src/memory.c src/transfers.c src/pipelines.c
  src/record.c src/task.c src/program.c src/describe.c src/state.c src/buffers.c
  src/values.c src/arguments.c src/results.c src/edges.c src/stages.c src/call.c)

if(PUMICE_SHARED)
  add_library(pumice SHARED ${sources})
  set_target_properties(pumice PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
  target_compile_definitions(pumice PRIVATE PUMICE_EXPORTS)
else()
  add_library(pumice STATIC ${sources})
endif()
add_library(pumice::pumice ALIAS pumice)
set_target_properties(pumice PROPERTIES POSITION_INDEPENDENT_CODE ON C_VISIBILITY_PRESET hidden)
target_include_directories(pumice PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE os)
if(MSVC) # Clang in Microsoft's clothes.
  target_include_directories(pumice PRIVATE ${VULKAN_INCLUDE_DIR})
else() # A cross compiler's own headers come first.
  target_compile_options(pumice PRIVATE "SHELL:-idirafter \"${VULKAN_INCLUDE_DIR}\"")
endif()

add_executable(pumice-run ${os} tools/generate.c tools/main.c tools/npy.c)
target_include_directories(pumice-run PRIVATE os)
target_link_libraries(pumice-run PRIVATE pumice)
if(NOT is_top AND NOT PUMICE_INSTALL)
  set_target_properties(pumice-run PROPERTIES EXCLUDE_FROM_ALL ON)
endif()

if(PUMICE_INSTALL)
  include(cmake/install.cmake)
endif()
