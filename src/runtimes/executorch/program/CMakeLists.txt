add_library(opkiln_program_objects OBJECT file.cpp guard.cpp memory.cpp method.cpp program.cpp
  python.cpp resident.cpp signature.cpp verify.cpp verify_xnnpack.cpp)
target_link_libraries(opkiln_program_objects PRIVATE opkiln_core opkiln_executorch_runtime)

# In the wheel it is part of the adapter, so that a process has one copy.
if(SKBUILD AND PROJECT_IS_TOP_LEVEL)
  target_link_libraries(opkiln_executorch PRIVATE opkiln_program_objects)
  add_library(opkiln_program ALIAS opkiln_executorch)
else()
  add_library(opkiln_program STATIC)
  target_link_libraries(opkiln_program PUBLIC opkiln_executorch PRIVATE opkiln_program_objects)
endif()

# What an exported program may call besides opkiln's ops. With a source build, the app links these.
add_library(opkiln_executorch_kernels INTERFACE)
foreach(library kernels_optimized kernels_quantized backend_xnnpack)
  target_link_libraries(opkiln_executorch_kernels INTERFACE
    $<TARGET_NAME_IF_EXISTS:executorch::${library}>)
endforeach()
