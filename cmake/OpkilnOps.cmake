# opkiln_add_ops(<name> SOURCES <files>... [INCLUDE_DIRECTORIES <folders>...])
#
# Builds the ops of namespace <name>. They use no framework, so one build serves every runtime:
#   <name>_ops           a shared library, which Python and opkiln-run load
#   <name>::shared_ops   the same, for an app
#   <name>::ops          a static archive for an app; linking it keeps every op
#   <name>_ops_options   takes further compiler flags and libraries, as INTERFACE properties
#
# A source named *_simd.cpp is compiled once for each instruction set. A .cu file is compiled if
# OPKILN_CUDA says so, and stays out of the archive, so that linking it needs no CUDA toolkit.
# A .metal file is embedded as text, and launched by a source named *_metal.cpp. The shared library
# has both on every system, so that an emulator can test them; the archive only on Apple's.
include_guard(GLOBAL)
include("${CMAKE_CURRENT_LIST_DIR}/OpkilnLink.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/OpkilnMetal.cmake")
set_property(GLOBAL PROPERTY OPKILN_CMAKE_FOLDER "${CMAKE_CURRENT_LIST_DIR}")

# Lowest first: of an inline function that several levels emit, the linker keeps the first.
function(_opkiln_simd_levels result)
  set(architecture "${CMAKE_SYSTEM_PROCESSOR}")
  if(CMAKE_OSX_ARCHITECTURES)
    set(architecture "${CMAKE_OSX_ARCHITECTURES}")
  endif()
  if(architecture MATCHES ";")
    message(FATAL_ERROR "opkiln builds for one architecture at a time, not ${architecture}")
  elseif(architecture MATCHES "^(x86_64|AMD64|amd64)$")
    set(${result} avx2 avx512 PARENT_SCOPE)
  elseif(architecture MATCHES "^(aarch64|arm64)$")
    set(${result} neon i8mm PARENT_SCOPE)
  else()
    set(${result} "" PARENT_SCOPE)
  endif()
endfunction()

function(_opkiln_simd_flags level result)
  set(avx2 -mavx2 -mfma -mf16c -mbmi2)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  # On Arm, GCC hoists loads before it allocates registers, and then spills them.
  set(in_order "$<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>")
  set(neon -march=armv8.2-a+dotprod ${in_order})
  set(i8mm -march=armv8.2-a+dotprod+i8mm ${in_order})
  set(${result} ${${level}} PARENT_SCOPE)
endfunction()

function(_opkiln_add_objects target name)
  add_library(${target} OBJECT ${ARGN})
  target_link_libraries(${target} PRIVATE ${name}_ops_options)
  set_target_properties(${target} PROPERTIES
    POSITION_INDEPENDENT_CODE ON
    CXX_VISIBILITY_PRESET hidden
    CUDA_VISIBILITY_PRESET hidden
    VISIBILITY_INLINES_HIDDEN ON)
endfunction()

function(_opkiln_add_ops name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;INCLUDE_DIRECTORIES")
  if(NOT name MATCHES "^[A-Za-z][A-Za-z0-9_]*$" OR NOT arg_SOURCES OR arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "usage: opkiln_add_ops(<identifier> SOURCES <files>...)")
  endif()
  set(plain_sources)
  set(simd_sources)
  set(cuda_sources)
  set(metal_sources)
  foreach(source IN LISTS arg_SOURCES)
    if(source MATCHES "_simd\\.cpp$")
      list(APPEND simd_sources "${source}")
    elseif(source MATCHES "\\.cu$")
      list(APPEND cuda_sources "${source}")
    elseif(source MATCHES "(\\.metal|_metal\\.cpp)$")
      list(APPEND metal_sources "${source}")
    else()
      list(APPEND plain_sources "${source}")
    endif()
  endforeach()

  add_library(${name}_ops_options INTERFACE)
  target_link_libraries(${name}_ops_options INTERFACE opkiln::headers)
  target_include_directories(${name}_ops_options INTERFACE ${arg_INCLUDE_DIRECTORIES})
  target_compile_definitions(${name}_ops_options INTERFACE OPKILN_LIBRARY=${name})
  # A multiply and an add fuse only where the source says fma, so compilers agree on the bits.
  target_compile_options(${name}_ops_options INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>)

  get_target_property(entry opkiln::headers OPKILN_ENTRY_SOURCE)
  _opkiln_add_objects(${name}_ops_plain ${name} "${entry}" ${plain_sources})
  set(objects $<TARGET_OBJECTS:${name}_ops_plain>)
  if(simd_sources)
    _opkiln_simd_levels(levels)
    foreach(level IN LISTS levels)
      _opkiln_add_objects(${name}_ops_${level} ${name} ${simd_sources})
      _opkiln_simd_flags(${level} flags)
      target_compile_options(${name}_ops_${level} PRIVATE ${flags})
      target_compile_definitions(${name}_ops_${level} PRIVATE OPKILN_SIMD=${level})
      list(APPEND objects $<TARGET_OBJECTS:${name}_ops_${level}>)
    endforeach()
  endif()

  if(XCODE)
    set(stub "${CMAKE_CURRENT_BINARY_DIR}/${name}_ops_stub.cpp")
    file(CONFIGURE OUTPUT "${stub}" CONTENT "// Xcode makes no library of object files alone.\n")
    list(APPEND objects "${stub}")
  endif()

  add_library(${name}_ops SHARED ${objects})
  add_library(${name}::shared_ops ALIAS ${name}_ops)
  target_link_libraries(${name}_ops PUBLIC opkiln::headers PRIVATE ${name}_ops_options)
  if(NOT name STREQUAL "opkiln")
    # For opkiln/packed_weight.h. The linker takes only what is used, which is usually nothing.
    target_link_libraries(${name}_ops PRIVATE opkiln_ops_archive)
  endif()
  # A kernel that is declared and never defined fails here, and not when the library is loaded.
  if(NOT APPLE AND NOT OPKILN_SANITIZE AND NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")
    target_link_options(${name}_ops PRIVATE LINKER:--no-undefined)
  endif()
  if(cuda_sources AND CMAKE_CUDA_COMPILER_LOADED)
    _opkiln_add_objects(${name}_ops_cuda ${name} ${cuda_sources})
    target_sources(${name}_ops PRIVATE $<TARGET_OBJECTS:${name}_ops_cuda>)
  elseif(cuda_sources)
    message(STATUS "${name}: leaving out the CUDA kernels; -DOPKILN_CUDA=ON builds them")
  endif()

  if(metal_sources)
    _opkiln_embed_metal(${name} metal_sources ${arg_INCLUDE_DIRECTORIES})
    _opkiln_add_objects(${name}_ops_metal ${name} ${metal_sources})
    target_sources(${name}_ops PRIVATE $<TARGET_OBJECTS:${name}_ops_metal>)
    if(APPLE)
      list(APPEND objects $<TARGET_OBJECTS:${name}_ops_metal>)
    endif()
  endif()

  add_library(${name}_ops_archive STATIC ${objects})
  target_link_libraries(${name}_ops_archive PRIVATE ${name}_ops_options)
  set_target_properties(${name}_ops_archive PROPERTIES OUTPUT_NAME ${name}_ops)
  _opkiln_add_whole_archive(${name})
endfunction()

# A macro, because a function can't enable a language.
macro(opkiln_add_ops)
  if("${ARGV};" MATCHES "\\.cu;" AND NOT CMAKE_CUDA_COMPILER_LOADED)
    if(NOT DEFINED OPKILN_TORCH)
      set(OPKILN_TORCH ON)
    endif()
    get_property(_opkiln_folder GLOBAL PROPERTY OPKILN_CMAKE_FOLDER)
    include("${_opkiln_folder}/Cuda.cmake")
  endif()
  _opkiln_add_ops(${ARGV})
endmacro()

# opkiln_install_ops(<name>)
#
# Puts both libraries in the Python package <name>, where opkiln.load_library and
# find_package(<name>) look for them.
function(opkiln_install_ops name)
  install(TARGETS ${name}_ops ${name}_ops_archive DESTINATION ${name}/lib)
  set(config "${CMAKE_CURRENT_BINARY_DIR}/package/${name}Config.cmake")
  configure_file("${CMAKE_CURRENT_FUNCTION_LIST_DIR}/OpsConfig.cmake.in" "${config}" @ONLY)
  install(FILES "${config}" DESTINATION ${name}/lib/cmake/${name})
endfunction()
