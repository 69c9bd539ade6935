target: native
precision: model
