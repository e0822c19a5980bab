# An app's own ExecuTorch build comes first, then an installed package, then the Python wheel.
if(NOT TARGET executorch_core AND NOT TARGET executorch::runtime)
  if(NOT executorch_DIR AND NOT CMAKE_CROSSCOMPILING)
    opkiln_find_python_package(executorch wheel)
  endif()
  find_package(executorch CONFIG GLOBAL HINTS "${wheel}/share/cmake" NO_CMAKE_FIND_ROOT_PATH)
  set(EXECUTORCH_BUILD_VERSION "${EXECUTORCH_BUILD_VERSION}" PARENT_SCOPE)
endif()

add_library(opkiln_executorch_runtime INTERFACE)
if(TARGET executorch::runtime)
  target_link_libraries(opkiln_executorch_runtime INTERFACE executorch::runtime)
elseif(TARGET executorch_core)
  # In a source build the thread pool is a target of its own, which brings ET_USE_THREADPOOL.
  # A shared runtime holds the registry, so linking the core too would make a second one.
  set(runtime executorch_core)
  foreach(shared executorch-shared executorch_shared)
    if(TARGET ${shared})
      set(runtime ${shared})
    endif()
  endforeach()
  target_link_libraries(opkiln_executorch_runtime INTERFACE
    ${runtime} $<TARGET_NAME_IF_EXISTS:extension_threadpool>)
  # A full registry aborts the process, and ExecuTorch has no call that gives its size.
  if(TARGET executorch_selected_kernels_max_kernel_num_header)
    message(FATAL_ERROR "ExecuTorch's selective build leaves no room in its registry for opkiln's "
                        "ops. Configure with -DMAX_KERNEL_NUM=2000, or any size that holds them all.")
  endif()
else()
  message(FATAL_ERROR "ExecuTorch was not found. Install its wheel, set executorch_DIR, add its "
                      "source tree before opkiln, or configure with -DOPKILN_EXECUTORCH=OFF.")
endif()

# Python loads it as a shared library. An app links it statically, beside its one runtime.
set(sources adapter.cpp delegate.cpp needs.cpp tensors.cpp weights.cpp ../cuda/driver.cpp
  ../cuda/follow_up.cpp ../cuda/graph_host.cpp ../cuda/memory.cpp ../metal/command_list.cpp
  ../metal/graph_host.cpp)
if(SKBUILD AND PROJECT_IS_TOP_LEVEL)
  add_library(opkiln_executorch SHARED ${sources})
else()
  add_library(opkiln_executorch STATIC ${sources})
endif()
target_link_libraries(opkiln_executorch PUBLIC opkiln::headers opkiln_executorch_runtime
                                        PRIVATE opkiln_graph opkiln_metal_gpu ${CMAKE_DL_LIBS})
if(MAX_KERNEL_NUM)
  target_compile_definitions(opkiln_executorch PRIVATE MAX_KERNEL_NUM=${MAX_KERNEL_NUM})
endif()
if(OPKILN_EXECUTORCH_METAL)
  target_sources(opkiln_executorch PRIVATE ../metal/offload.cpp)
  target_compile_definitions(opkiln_executorch PRIVATE OPKILN_EXECUTORCH_METAL)
endif()
add_library(opkiln::executorch ALIAS opkiln_executorch)
