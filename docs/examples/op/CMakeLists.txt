cmake_minimum_required(VERSION 3.16)
project(ops CXX)

find_package(Shardwright REQUIRED)
add_library(ops MODULE ops.cpp)
target_link_libraries(ops PRIVATE Shardwright::shardwright)
