# The native half of the Java binding. For a desktop it also makes pumice.jar; for Android, Gradle does the rest.
cmake_minimum_required(VERSION 3.16)
project(pumice_java LANGUAGES C)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()
if(NOT TARGET pumice::pumice)
  add_subdirectory(../.. runner)
endif()

add_library(pumice_jni SHARED src/main/c/jni.c)
set_target_properties(pumice_jni PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)
target_compile_options(pumice_jni PRIVATE -Wall -Wextra $<$<BOOL:${PUMICE_WERROR}>:-Werror>)
target_link_libraries(pumice_jni PRIVATE pumice::pumice)
if(ANDROID OR CMAKE_SYSTEM_NAME STREQUAL "Linux") # Android 15 may have pages of 16 KB.
  target_link_options(pumice_jni PRIVATE "LINKER:-z,max-page-size=16384")
endif()

if(NOT ANDROID) # The NDK has jni.h in its sysroot.
  find_package(Java 9 REQUIRED COMPONENTS Development)
  get_filename_component(javac ${Java_JAVAC_EXECUTABLE} REALPATH)
  get_filename_component(jdk ${javac}/../.. ABSOLUTE)
  # FindJNI would ask for AWT, which a headless JDK lacks.
  find_path(PUMICE_JNI_MACHINE jni_md.h PATHS ${jdk}/include PATH_SUFFIXES linux darwin win32 NO_DEFAULT_PATH)
  target_include_directories(pumice_jni SYSTEM PRIVATE ${jdk}/include ${PUMICE_JNI_MACHINE})

  include(UseJava)
  set(CMAKE_JAVA_COMPILE_FLAGS --release 8 -Xlint:all,-options)
  file(GLOB classes CONFIGURE_DEPENDS src/main/java/org/pumice/*.java)
  add_jar(pumice_jar ${classes} OUTPUT_NAME pumice)
endif()
