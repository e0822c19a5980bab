# Where GoogleTest is not installed, as in a cross build, Debian's sources are compiled.
find_package(GTest QUIET)
if(NOT GTest_FOUND)
  set(OPKILN_GOOGLETEST /usr/src/googletest CACHE PATH "GoogleTest's sources")
  set(googletest "${OPKILN_GOOGLETEST}")
  if(NOT EXISTS "${googletest}/CMakeLists.txt")
    set(googletest "${CMAKE_CURRENT_BINARY_DIR}/googletest-sources")
    execute_process(COMMAND sh "${PROJECT_SOURCE_DIR}/tools/fetch_googletest.sh" "${googletest}"
                    COMMAND_ERROR_IS_FATAL ANY)
  endif()
  set(BUILD_GMOCK OFF)
  set(INSTALL_GTEST OFF)
  add_subdirectory("${googletest}" googletest EXCLUDE_FROM_ALL SYSTEM)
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
_opkiln_simd_levels(instruction_sets)
if(avx2 IN_LIST instruction_sets)
  list(APPEND instruction_sets avxvnni avx512vnni amx)
  opkiln_add_ops(amx_stand_in SOURCES support/amx_stand_in.cpp support/amx_stand_in_simd.cpp
                 INCLUDE_DIRECTORIES "${PROJECT_SOURCE_DIR}/src")
  set(stand_in amx_stand_in_ops_static)
  set_source_files_properties(support/harness.cpp PROPERTIES COMPILE_DEFINITIONS OPKILN_AMX_STAND_IN)
else()
  list(FILTER tests EXCLUDE REGEX "amx_test")
endif()
add_executable(opkiln_tests ${tests} instruction_sets.cpp
  support/harness.cpp support/weights.cpp)
target_include_directories(opkiln_tests PRIVATE .)
target_compile_definitions(opkiln_tests PRIVATE OPKILN_LIBRARY=tests)
# The kernels are what needs optimizing; the tests themselves only need to compile quickly.
target_compile_options(opkiln_tests PRIVATE -O1)
target_link_libraries(opkiln_tests PRIVATE
  opkiln_graph opkiln::ops sample_ops_static ${stand_in} GTest::gtest_main Threads::Threads)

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

# The tests above run each instruction set that this processor has. These show which those are.
foreach(isa IN LISTS instruction_sets)
  add_test(NAME kernels_for_${isa} COMMAND opkiln_tests --gtest_filter=*InstructionSet.*/${isa})
  set_tests_properties(kernels_for_${isa} PROPERTIES
    SKIP_REGULAR_EXPRESSION "SKIPPED" FAIL_REGULAR_EXPRESSION "Running 0 tests")
endforeach()
