# The emulator compiles shaders while it runs, with a clang that has half and bfloat on x86.
find_program(OPKILN_CLANG NAMES clang-22 clang-21 clang-20 clang-19 clang)
find_package(Python3 3.10 COMPONENTS Interpreter)
if(OPKILN_CLANG)
  execute_process(COMMAND "${OPKILN_CLANG}" -dumpversion OUTPUT_VARIABLE clang_version)
endif()
if(NOT CMAKE_SYSTEM_NAME STREQUAL Linux OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  return()
elseif(NOT clang_version VERSION_GREATER_EQUAL 19 OR NOT Python3_FOUND)
  unset(OPKILN_CLANG CACHE)
  add_test(NAME metal_emulator_needs_clang_19 COMMAND sh -c "exit 77")
  set_tests_properties(metal_emulator_needs_clang_19 PROPERTIES SKIP_RETURN_CODE 77)
  return()
endif()

add_library(metal_emulator SHARED
  emulator/checked_memory.cpp emulator/compiler.cpp emulator/dispatch.cpp emulator/fibers.cpp)
target_include_directories(metal_emulator PUBLIC .)
target_compile_definitions(metal_emulator PRIVATE EMULATOR_SANITIZE=$<BOOL:${OPKILN_SANITIZE}>)
set(tools
  EMULATOR_CLANG="${OPKILN_CLANG}"
  EMULATOR_COMPILER="${CMAKE_CURRENT_SOURCE_DIR}/emulator/compile.py"
  EMULATOR_PYTHON="${Python3_EXECUTABLE}")
set_source_files_properties(emulator/compiler.cpp PROPERTIES COMPILE_DEFINITIONS "${tools}")
# The sanitizers are there for the shaders. In the emulator itself they would only cost time.
target_compile_options(metal_emulator PRIVATE -O2 -fno-sanitize=all)
target_link_libraries(metal_emulator PUBLIC opkiln::headers PRIVATE ${CMAKE_DL_LIBS})

# The CPU's tests that compare kernels with a reference, now with Metal's kernels in their place.
target_sources(opkiln_tests PRIVATE emulator_test.cpp on_emulator.cpp ops_test.cpp
  $<TARGET_OBJECTS:opkiln_ops_metal>)
target_link_libraries(opkiln_tests PRIVATE metal_emulator)
set_source_files_properties(emulator_test.cpp TARGET_DIRECTORY opkiln_tests
  PROPERTIES COMPILE_DEFINITIONS METAL_TEST_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}")
function(add_metal_test name filter)
  add_test(NAME ${name} COMMAND opkiln_tests --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT OPKILN_TEST_METAL=1)
endfunction()
add_metal_test(metal_linear_test "*Linear*Reference*")
add_metal_test(metal_other_ops_test "*Reference*:Metal.*-*Linear*Reference*")
add_metal_test(metal_emulator_test "Emulator.*")

if(TARGET opkiln_torch)
  add_library(mock_mps SHARED hosts/torch_mps.cpp)
  target_include_directories(mock_mps SYSTEM PRIVATE
    $<TARGET_PROPERTY:opkiln_torch,INCLUDE_DIRECTORIES>)
  target_compile_definitions(mock_mps PRIVATE $<TARGET_PROPERTY:opkiln_torch,COMPILE_DEFINITIONS>)
  target_link_libraries(mock_mps PRIVATE metal_emulator ${CMAKE_DL_LIBS})
endif()

# The ExecuTorch adapter as OPKILN_EXECUTORCH_METAL builds it, with the emulator for gpu.cpp.
if(TARGET opkiln_executorch)
  get_target_property(sources opkiln_executorch SOURCES)
  list(TRANSFORM sources REPLACE "^([^/])" "${PROJECT_SOURCE_DIR}/src/runtimes/executorch/\\1")
  add_library(executorch_on_emulator SHARED hosts/gpu.cpp ${sources}
    "${PROJECT_SOURCE_DIR}/src/runtimes/metal/offload.cpp")
  target_compile_definitions(executorch_on_emulator PRIVATE OPKILN_EXECUTORCH_METAL)
  target_link_libraries(executorch_on_emulator PRIVATE
    metal_emulator opkiln_graph opkiln_executorch_runtime opkiln_program_objects)
endif()
