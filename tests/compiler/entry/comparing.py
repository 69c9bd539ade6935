"""Holds a C program and TVM's `main` to what `load` gives."""

import re

import numpy as np
import pytest

from tensorkiln.loading.c_entry import Status
from tensorkiln.loading.model import Opening
from tensorkiln.loading.tvm_model import TvmModel
from tests.compiler.entry.programs import call_from_c


class OtherEntries:
    def __init__(self, path, model):
        self.path, self.signature = path, model.signature
        # The same loaded image as the model's, so the two entries must also live side by side.
        # PyPI's TVM runs no other kinds.
        is_run = model.manifest.target.kind in ("llvm", "cuda")
        self.through_tvm = TvmModel(path, Opening()) if is_run else model

    def from_c(self, given):
        optional = self.signature.optional
        return call_from_c(self.path, [x[None] if n in optional else x for n, x in given.items()])

    def check_agree(self, given, results):
        """To the bit, as all run the same kernels."""
        status, outputs = self.from_c(given)
        assert not status, outputs
        others = self.through_tvm.run(given).values()
        for info, got, output, other in zip(
            self.signature.outputs, results, outputs, others, strict=True
        ):
            output = output.reshape(self.signature.returned_shape(info.name, output.shape))
            np.testing.assert_array_equal(output, got, strict=True)
            np.testing.assert_array_equal(other, got, strict=True)
            # `load` makes arrays for large outputs on the word of the signature.
            if info.name not in self.signature.squeezed:
                sizes = self.sizes(given)
                for declared, size in zip(info.shape, got.shape, strict=True):
                    assert (
                        sizes.get(declared, size if isinstance(declared, str) else declared) == size
                    )

    def sizes(self, given):
        called = map(self.signature.as_called, self.signature.inputs)
        pairs = (zip(x.shape, given[x.name].shape, strict=True) for x in called if x.name in given)
        return {name: size for each in pairs for name, size in each if isinstance(name, str)}

    def check_refuse(self, given, message):
        status, text = self.from_c(given)
        # `load` words a wrong input in its own way.
        assert status == Status.BAD_INPUT or (status == Status.FAULT and re.search(message, text))
        with pytest.raises(Exception, match=message):
            self.through_tvm.run(given)
