if(NOT TARGET executorch::runtime)
  message(FATAL_ERROR "opkiln-run links ExecuTorch's wheel; configure with -DOPKILN_RUNNER=OFF.")
endif()

add_library(opkiln_run_objects OBJECT generate.cpp mapping.cpp npy.cpp op_libraries.cpp options.cpp
  output.cpp profiler.cpp report.cpp run.cpp tensors.cpp)
target_link_libraries(opkiln_run_objects PUBLIC opkiln_session ${CMAKE_DL_LIBS})

if(SKBUILD)
  # ExecuTorch is optional in a pip install, so a launcher opens the real program and can say
  # what is missing.
  add_library(opkiln_run_main SHARED)
  target_link_libraries(opkiln_run_main PRIVATE opkiln_run_objects opkiln_ops)
  add_executable(opkiln-run launcher.cpp)
  # Without a label such as +cu132, which PyPI's copy doesn't answer to.
  string(REGEX REPLACE "\\+.*" "" release "${EXECUTORCH_BUILD_VERSION}")
  target_compile_definitions(opkiln-run PRIVATE
    OPKILN_RUN_LIBRARY="$<TARGET_FILE_NAME:opkiln_run_main>"
    OPKILN_EXECUTORCH_VERSION="${release}")
  target_link_libraries(opkiln-run PRIVATE ${CMAKE_DL_LIBS})
else()
  add_executable(opkiln-run main.cpp)
  target_link_libraries(opkiln-run PRIVATE opkiln_run_objects ${built_in_ops})
endif()
