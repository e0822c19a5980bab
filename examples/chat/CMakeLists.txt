cmake_minimum_required(VERSION 3.24)
project(chat LANGUAGES C)
find_package(opkiln REQUIRED COMPONENTS text)

add_executable(chat chat.c)
target_link_libraries(chat PRIVATE opkiln::text)
