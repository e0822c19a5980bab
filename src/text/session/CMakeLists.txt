add_library(opkiln_session STATIC model.cpp sampler.cpp sequence.cpp session.cpp)
target_link_libraries(opkiln_session PUBLIC opkiln_tokenizer opkiln_program opkiln_core
  opkiln_executorch_kernels)

# The wheel's is a shared library that brings all it needs, so that a C app can link it alone.
if(SKBUILD AND PROJECT_IS_TOP_LEVEL)
  add_library(opkiln_text SHARED language_model.cpp text_c.cpp)
  target_link_libraries(opkiln_text PUBLIC opkiln::headers PRIVATE opkiln_session opkiln_ops)
else()
  add_library(opkiln_text STATIC language_model.cpp text_c.cpp)
  target_link_libraries(opkiln_text PUBLIC opkiln::headers PRIVATE opkiln_session ${built_in_ops})
endif()
add_library(opkiln::text ALIAS opkiln_text)
