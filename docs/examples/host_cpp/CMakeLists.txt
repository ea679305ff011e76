cmake_minimum_required(VERSION 3.16)
project(host CXX)

find_package(Shardwright REQUIRED)
add_executable(host host.cpp)
target_link_libraries(host PRIVATE Shardwright::shardwright)
