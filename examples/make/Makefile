# Compiles each model in this folder, and again only when it or the spec has changed.
# Set TENSORKILN_SERVER to use a shared service.
TENSORKILN ?= tensorkiln
MODELS := $(wildcard *.onnx *.pt2)
COMPILE = $(TENSORKILN) compile $< --spec spec.yaml -o $@ --report $(@:.so=.html)

.PHONY: all
all: $(patsubst %,build/%.so,$(basename $(MODELS)))

build/%.so: %.onnx spec.yaml | build
	$(COMPILE)

build/%.so: %.pt2 spec.yaml | build
	$(COMPILE)

build:
	mkdir -p $@
