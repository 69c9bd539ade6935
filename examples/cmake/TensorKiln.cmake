# tensorkiln_add_model(<name> MODEL <file> [TARGET <target>] [SPEC <file>] [INPUTS <file.npz>]
#                      [OPTIONS <flag>...])
#
# Adds the target <name>, which compiles the model into <name>.so in the current binary folder, and
# sets <name>_LIBRARY to that path. Set TENSORKILN_SERVER while building to use a shared service.
find_program(TENSORKILN_EXECUTABLE tensorkiln REQUIRED)

function(tensorkiln_add_model name)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "" "MODEL;TARGET;SPEC;INPUTS" "OPTIONS")
  if(ARG_UNPARSED_ARGUMENTS OR NOT ARG_MODEL OR NOT (ARG_TARGET OR ARG_SPEC))
    message(FATAL_ERROR "tensorkiln_add_model(${name}) takes MODEL, and TARGET or SPEC")
  endif()

  get_filename_component(model "${ARG_MODEL}" ABSOLUTE)
  set(sources "${model}")
  set(flags ${ARG_OPTIONS})
  if(ARG_TARGET)
    list(APPEND flags --target "${ARG_TARGET}")
  endif()
  foreach(kind IN ITEMS spec inputs)
    string(TOUPPER "ARG_${kind}" variable)
    if(${variable})
      get_filename_component(path "${${variable}}" ABSOLUTE)
      list(APPEND flags "--${kind}" "${path}")
      list(APPEND sources "${path}")
    endif()
  endforeach()

  set(library "${CMAKE_CURRENT_BINARY_DIR}/${name}.so")
  set(report "${CMAKE_CURRENT_BINARY_DIR}/${name}.html")
  # It names the files in which the model keeps its weights, such as model.onnx.data.
  set(depfile "${CMAKE_CURRENT_BINARY_DIR}/${name}.d")
  add_custom_command(
    OUTPUT "${library}"
    BYPRODUCTS "${report}"
    COMMAND "${TENSORKILN_EXECUTABLE}" compile "${model}" ${flags} -o "${library}" --report "${report}"
            --depfile "${depfile}"
    DEPENDS ${sources}
    DEPFILE "${depfile}"
    COMMENT "Compiling ${ARG_MODEL} with TensorKiln"
    VERBATIM)
  add_custom_target(${name} ALL DEPENDS "${library}")
  set(${name}_LIBRARY "${library}" PARENT_SCOPE)
endfunction()
