if(APPLE)
  # Apple's wheel of MLX carries a copy.
  opkiln_find_python_package(mlx mlx_wheel)
  find_path(OPKILN_METAL_CPP Metal/Metal.hpp HINTS "${mlx_wheel}/include/metal_cpp"
    NO_CMAKE_FIND_ROOT_PATH DOC "The folder of Apple's metal-cpp headers")
endif()

if(APPLE AND OPKILN_METAL_CPP)
  add_library(opkiln_metal_gpu OBJECT gpu.cpp)
  target_include_directories(opkiln_metal_gpu SYSTEM PRIVATE "${OPKILN_METAL_CPP}")
  target_compile_definitions(opkiln_metal_gpu INTERFACE OPKILN_SEES_METAL)
  # Without CoreGraphics, a command-line program on macOS is given no default device.
  target_link_libraries(opkiln_metal_gpu PRIVATE
    "-framework CoreGraphics" "-framework Foundation" "-framework Metal")
elseif(OPKILN_EXECUTORCH_METAL)
  message(FATAL_ERROR "OPKILN_EXECUTORCH_METAL needs macOS or iOS, and Apple's metal-cpp headers: "
                      "`pip install mlx-metal`, or set OPKILN_METAL_CPP to their folder.")
else()
  add_library(opkiln_metal_gpu OBJECT no_gpu.cpp)
endif()
target_link_libraries(opkiln_metal_gpu PRIVATE opkiln_core)
