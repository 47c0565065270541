# Pumice's backend for ExecuTorch's runtime. An app adds this folder, and links to pumice::executorch.
cmake_minimum_required(VERSION 3.19)
project(pumice_executorch LANGUAGES C CXX)

if(NOT TARGET pumice::pumice)
  add_subdirectory(../.. runner)
endif()

# An object library, since a linker would drop an archive whose only entry is a constructor.
add_library(pumice_backend OBJECT backend.cpp)
set_target_properties(pumice_backend PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_compile_features(pumice_backend PUBLIC cxx_std_17)
target_compile_options(pumice_backend PRIVATE -fno-rtti) # ExecuTorch's classes may have been built without.
target_link_libraries(pumice_backend PUBLIC pumice::pumice)

if(TARGET executorch_core) # From ExecuTorch's sources, or an installation of those.
  target_link_libraries(pumice_backend PUBLIC executorch_core)
else() # From its wheel, whose imported targets would need CMake 3.28.
  find_package(executorch REQUIRED)
  find_library(PUMICE_EXECUTORCH_RUNTIME executorch PATHS ${EXECUTORCH_RUNTIME_LIBRARY_DIR} NO_DEFAULT_PATH REQUIRED)
  target_include_directories(pumice_backend SYSTEM PUBLIC ${EXECUTORCH_INCLUDE_DIRS})
  target_compile_definitions(pumice_backend PUBLIC ${EXECUTORCH_COMPILE_DEFINITIONS})
  target_link_libraries(pumice_backend PUBLIC ${PUMICE_EXECUTORCH_RUNTIME})
endif()

add_library(pumice_executorch_objects INTERFACE)
target_link_libraries(pumice_executorch_objects INTERFACE pumice_backend $<TARGET_OBJECTS:pumice_backend>)
add_library(pumice::executorch ALIAS pumice_executorch_objects)

if(CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR) # A plug-in for a runtime that is already built, such as Python's.
  add_library(pumice_executorch SHARED)
  target_link_libraries(pumice_executorch PRIVATE pumice_backend)
endif()
