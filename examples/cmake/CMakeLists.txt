cmake_minimum_required(VERSION 3.20)
project(model_example NONE)

include(TensorKiln.cmake)
tensorkiln_add_model(model MODEL model.onnx TARGET native OPTIONS --require-verified)
install(FILES "${model_LIBRARY}" DESTINATION lib)
