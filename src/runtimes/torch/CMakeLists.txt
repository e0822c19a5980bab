if(NOT OPKILN_TORCH_DIR)
  opkiln_find_python_package(torch OPKILN_TORCH_DIR)
endif()
find_library(torch_cpu_library torch_cpu PATHS "${OPKILN_TORCH_DIR}/lib" NO_DEFAULT_PATH NO_CACHE)
if(NOT torch_cpu_library)
  message(FATAL_ERROR "PyTorch was not found. Install it, set OPKILN_TORCH_DIR to its folder, "
                      "or configure with -DOPKILN_TORCH=OFF.")
endif()

# It imports only the C functions of PyTorch 2.10's stable ABI, so it runs on every later version.
# `import torch` has loaded those by the time it is opened, so it needs no search path.
add_library(opkiln_torch SHARED adapter.cpp graphs.cpp host.cpp mps.cpp resources.cpp tensors.cpp)
target_include_directories(opkiln_torch SYSTEM PRIVATE "${OPKILN_TORCH_DIR}/include")
target_compile_definitions(opkiln_torch PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
target_link_libraries(opkiln_torch PRIVATE
  opkiln_graph opkiln_metal_gpu "${torch_cpu_library}" ${CMAKE_DL_LIBS})
