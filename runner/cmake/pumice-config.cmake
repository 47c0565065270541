# find_package(pumice) gives the target pumice::pumice.
include(CMakeFindDependencyMacro)
if(NOT WIN32)
  find_dependency(Threads)
endif()
include("${CMAKE_CURRENT_LIST_DIR}/pumice-targets.cmake")
