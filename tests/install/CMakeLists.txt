# Another project, which finds actorpp installed.
cmake_minimum_required(VERSION 3.16)
project(consumer CXX)

find_package(actorpp 0.1 REQUIRED)
add_executable(trainer trainer.cpp)
target_link_libraries(trainer actorpp::actorpp)
add_executable(simulator simulator.cpp)
target_link_libraries(simulator actorpp::actorpp-sim)

if(IS_DIRECTORY ${CMAKE_SOURCE_DIR}/examples)
  add_executable(data-parallel examples/data_parallel.cpp examples/check/plain.cpp)
  target_include_directories(data-parallel PRIVATE .)
  target_link_libraries(data-parallel actorpp)
endif()
