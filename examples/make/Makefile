# Compiles each model in this folder, and again only when it, its weights or the spec has changed.
# The library is build/NAME.so, or build/TARGET/NAME.so if the spec lists several targets.
# Set TENSORKILN_SERVER to use a shared service.
TENSORKILN ?= tensorkiln
MODELS := $(wildcard *.onnx *.pt2)
COMPILE = $(TENSORKILN) compile $< --spec spec.yaml -o build/$*.so --report build/$*.html \
	--stamp $@ --depfile build/$*.d

.PHONY: all
all: $(patsubst %,build/%.built,$(basename $(MODELS)))

build/%.built: %.onnx spec.yaml | build
	$(COMPILE)

build/%.built: %.pt2 spec.yaml | build
	$(COMPILE)

build:
	mkdir -p $@

-include $(wildcard build/*.d)
