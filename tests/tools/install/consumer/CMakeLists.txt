cmake_minimum_required(VERSION 3.16)
project(consumer C CXX)

find_package(gradsync 0.2 REQUIRED)
add_executable(train train.cpp)
target_link_libraries(train PRIVATE gradsync::gradsync)

add_executable(flat_trainer flat_trainer.c)
target_link_libraries(flat_trainer PRIVATE gradsync::gradsync)

add_executable(flat_trainer_static flat_trainer.c)
target_link_libraries(flat_trainer_static PRIVATE gradsync::static)
