# A cross build has no GoogleTest of its own, so it compiles the sources that Debian ships.
find_package(GTest QUIET)
if(NOT GTest_FOUND AND EXISTS /usr/src/googletest/CMakeLists.txt)
  set(BUILD_GMOCK OFF)
  set(INSTALL_GTEST OFF)
  add_subdirectory(/usr/src/googletest googletest EXCLUDE_FROM_ALL SYSTEM)
elseif(NOT GTest_FOUND)
  message(FATAL_ERROR "The tests need GoogleTest: `apt install libgtest-dev`, "
                      "`dnf install gtest-devel` or `brew install googletest`.")
endif()
find_package(Threads REQUIRED)

# Ops with every kind of argument, which the Python tests load too.
opkiln_add_ops(sample SOURCES support/sample_ops.cpp)

if(TARGET opkiln-run)
  add_executable(tokenize support/tokenize.cpp)
  target_link_libraries(tokenize PRIVATE opkiln_tokenizer)
  add_executable(text_app support/text_app.cpp)
  target_link_libraries(text_app PRIVATE opkiln::text Threads::Threads)
endif()

file(GLOB tests CONFIGURE_DEPENDS *_test.cpp)
add_executable(opkiln_tests ${tests} support/harness.cpp support/weights.cpp)
target_include_directories(opkiln_tests PRIVATE .)
target_compile_definitions(opkiln_tests PRIVATE OPKILN_LIBRARY=tests)
# The kernels are what needs optimizing; the tests themselves only need to compile quickly.
target_compile_options(opkiln_tests PRIVATE -O1)
target_link_libraries(opkiln_tests PRIVATE
  opkiln_graph opkiln::ops sample_ops_static GTest::gtest_main Threads::Threads)

# One process for each file, since a process is slow to start under an emulator or a sanitizer.
foreach(file IN LISTS tests)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  file(STRINGS ${file} suites REGEX "^TEST(_[FP])?\\(")
  list(TRANSFORM suites REPLACE "^[^(]*\\(([A-Za-z0-9]+),.*" "\\1.*:*/\\1.*")
  list(REMOVE_DUPLICATES suites)
  list(JOIN suites ":" filter)
  get_filename_component(name ${file} NAME_WE)
  add_test(NAME ${name} COMMAND opkiln_tests --gtest_brief=1 --gtest_filter=${filter})
endforeach()
