# Links op libraries into apps.
include_guard(GLOBAL)

# Nothing refers to an op's object file by name, so a plain archive would lose it.
function(_opkiln_add_whole_archive name)
  add_library(${name}_ops_static INTERFACE)
  target_link_libraries(${name}_ops_static INTERFACE
    "$<LINK_LIBRARY:WHOLE_ARCHIVE,${name}_ops_archive>" opkiln::headers)
  add_library(${name}::ops ALIAS ${name}_ops_static)
endfunction()

# Gives an installed op library the targets that opkiln_add_ops would.
function(_opkiln_import_ops name folder)
  if(NOT TARGET ${name}_ops_archive)
    add_library(${name}_ops_archive STATIC IMPORTED GLOBAL)
    set_target_properties(${name}_ops_archive PROPERTIES
      IMPORTED_LOCATION "${folder}/lib${name}_ops.a" IMPORTED_LINK_INTERFACE_LANGUAGES CXX)
    _opkiln_add_whole_archive(${name})
    add_library(${name}::shared_ops SHARED IMPORTED GLOBAL)
    set_target_properties(${name}::shared_ops PROPERTIES INTERFACE_LINK_LIBRARIES opkiln::headers
      IMPORTED_LOCATION "${folder}/lib${name}_ops${CMAKE_SHARED_LIBRARY_SUFFIX}")
  endif()
endfunction()

# Reads with no Python: a FlatBuffer holds each name between zero bytes. In the delegate's graph,
# a count of at most 32 follows it.
function(_opkiln_read_operators program result)
  if(NOT EXISTS "${program}" OR IS_DIRECTORY "${program}")
    message(FATAL_ERROR "opkiln_link_ops: there is no file ${program}")
  endif()
  file(READ "${program}" header OFFSET 4 LIMIT 16 HEX)
  if(NOT header MATCHES "^4554") # "ET"
    message(FATAL_ERROR "opkiln_link_ops: ${program} is not an ExecuTorch program")
  endif()
  # An extended header, "eh00", says where the program ends and its weights begin.
  set(limit)
  if(header MATCHES "^........65683030........(..)(..)(..)(..)$")
    math(EXPR size "0x${CMAKE_MATCH_4}${CMAKE_MATCH_3}${CMAKE_MATCH_2}${CMAKE_MATCH_1}")
    set(limit LIMIT_INPUT ${size})
  endif()
  file(STRINGS "${program}" names ${limit} REGEX "^[A-Za-z0-9_]+::[A-Za-z0-9_]+[\t ]?$")
  list(TRANSFORM names STRIP)
  set(${result} ${names} PARENT_SCOPE)
endfunction()

# opkiln_link_ops(<target> PROGRAMS <files>... LIBRARIES <names>...)
#
# Links only the ops that those .pte files use, in place of each <name>::ops. The unit is a source
# file: ops that are declared in one file come together.
function(opkiln_link_ops target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "PROGRAMS;LIBRARIES")
  if(NOT arg_PROGRAMS OR NOT arg_LIBRARIES OR arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "usage: opkiln_link_ops(<target> PROGRAMS <files>... LIBRARIES <names>...)")
  endif()
  set(operators)
  foreach(program IN LISTS arg_PROGRAMS)
    get_filename_component(program "${program}" ABSOLUTE)
    _opkiln_read_operators("${program}" names)
    list(APPEND operators ${names})
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${program}")
  endforeach()
  list(REMOVE_DUPLICATES operators)

  # Last, since another library may use its packed products.
  if("opkiln" IN_LIST arg_LIBRARIES)
    list(REMOVE_ITEM arg_LIBRARIES opkiln)
    list(APPEND arg_LIBRARIES opkiln)
  endif()
  foreach(library IN LISTS arg_LIBRARIES)
    if(NOT TARGET ${library}_ops_archive)
      message(FATAL_ERROR "opkiln_link_ops: ${library} is not an op library; call "
                          "find_package(${library}) or opkiln_add_ops(${library} ...) first")
    endif()
    target_link_libraries(${target} PUBLIC ${library}_ops_archive opkiln::headers)
    set(used ${operators})
    list(FILTER used INCLUDE REGEX "^${library}::")
    message(STATUS "${target} links these ops of ${library}: ${used}")
    foreach(operator IN LISTS used)
      string(REPLACE "::" "_OPKILN_OP_" declaration ${operator})
      string(REPLACE "::" "_OPKILN_KERNELS_" kernels ${operator})
      # Most ops have no file of further kernels, which only Apple's linker must be told.
      if(APPLE)
        target_link_options(${target} PUBLIC "LINKER:-u,_${declaration},-u,_${kernels},-U,_${kernels}")
        string(REPLACE "::" "_OPKILN_METAL_" metal ${operator})
        target_link_options(${target} PUBLIC "LINKER:-u,_${metal},-U,_${metal}")
      else()
        target_link_options(${target} PUBLIC "LINKER:-u,${declaration},-u,${kernels}")
      endif()
    endforeach()
  endforeach()
endfunction()
