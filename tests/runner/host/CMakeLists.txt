cmake_minimum_required(VERSION 3.16)
project(host C)

find_package(pumice 0.1 REQUIRED)
add_executable(host host.c)
target_link_libraries(host pumice::pumice)
