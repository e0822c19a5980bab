# What the Python package carries. Libraries find each other, and ExecuTorch's, by relative paths.
if(APPLE)
  set(origin @loader_path)
else()
  set(origin $ORIGIN)
endif()

# ExecuTorch's targets also name their own folder. In an isolated build that is a temporary one,
# which anyone could make again and fill with libraries.
foreach(library runtime threadpool kernels_optimized kernels_quantized backend_xnnpack etdump)
  if(TARGET executorch::${library})
    get_target_property(options executorch::${library} INTERFACE_LINK_OPTIONS)
    list(FILTER options EXCLUDE REGEX "^LINKER:-rpath,|-NOTFOUND$")
    set_property(TARGET executorch::${library} PROPERTY INTERFACE_LINK_OPTIONS ${options})
  endif()
endforeach()

foreach(library opkiln_ops opkiln_bench_ops opkiln_torch opkiln_executorch opkiln_text
    opkiln_run_main)
  if(TARGET ${library})
    set_target_properties(${library} PROPERTIES
      INSTALL_RPATH "${origin};${origin}/../../executorch/lib")
    install(TARGETS ${library} LIBRARY DESTINATION opkiln/lib)
  endif()
endforeach()

if(TARGET opkiln-run)
  # One wheel serves every Python, so the program looks where each of them keeps its packages.
  set(search_path)
  foreach(minor RANGE 10 20)
    foreach(packages lib/python3.${minor}/site-packages lib/python3.${minor}/dist-packages
                     lib64/python3.${minor}/site-packages)
      list(APPEND search_path "${origin}/../${packages}/opkiln/lib")
    endforeach()
  endforeach()
  # The linker writes them, since Apple's leaves too little room to add them later.
  set_target_properties(opkiln-run PROPERTIES INSTALL_RPATH "${search_path}"
    BUILD_WITH_INSTALL_RPATH ON)
  install(TARGETS opkiln-run RUNTIME DESTINATION "${SKBUILD_SCRIPTS_DIR}")
endif()

# The kit: what find_package(opkiln) gives to a user's ops and apps.
set(package opkiln/lib/cmake/opkiln)
install(DIRECTORY include/opkiln DESTINATION opkiln/include)
install(TARGETS opkiln_ops_archive DESTINATION opkiln/lib)
install(FILES cmake/Cuda.cmake cmake/OpkilnLink.cmake cmake/OpkilnMetal.cmake cmake/OpkilnOps.cmake
              cmake/OpsConfig.cmake.in src/library/entry.cpp DESTINATION ${package})
include(CMakePackageConfigHelpers)
configure_file(cmake/opkilnConfig.cmake.in package/opkilnConfig.cmake @ONLY)
write_basic_package_version_file(package/opkilnConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES "${PROJECT_BINARY_DIR}/package/opkilnConfig.cmake"
              "${PROJECT_BINARY_DIR}/package/opkilnConfigVersion.cmake" DESTINATION ${package})
