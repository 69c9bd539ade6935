"""Group and instance norms of channels-last images: a launch for the moments, one for the rest."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cuda.printer import STORAGE_TYPES
from tensorkiln_compiler.backends.cuda.rule import TemplateRule
from tensorkiln_compiler.backends.cuda.source import (
    CudaSource,
    multiprocessors,
    plain_launch,
    spell_sources,
    template,
    widest_vector,
)
from tensorkiln_compiler.backends.cuda.source_kernel import Launch, workspace
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import Anchor
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators import GroupNormalize
from tensorkiln_compiler.schedules.candidate import Settings

_MOST_THREADS = 1024


def accepts_channels(channels: int) -> bool:
    """A block spans them, with vectors of at least the four that a result in fp32 has."""
    return 0 < channels <= _MOST_THREADS * math.gcd(channels, 4)


class CudaGroupNorm(TemplateRule):
    source = "cuda.group_norm"
    operators = (GroupNormalize,)

    def settings(self, kernel: FusedKernel, anchor: Anchor, target: Target) -> Sequence[Settings]:
        batch, *sizes, channels = map(kernel.size, anchor.result.shape)
        across = channels // widest_vector(kernel, channels)
        found = []
        # A large image needs many loads in flight, and a small one few moments to merge.
        size = batch * math.prod(sizes) * channels
        for most in (1024, 512) if size > 1 << 23 else (512, 256) if size > 1 << 22 else (256, 512):
            threads = 32 * math.ceil(max(most // across, 1) * across / 32)
            # One block for each multiprocessor, if each thread then still has two pixels.
            useful = math.ceil(math.prod(sizes) / (threads // across) / 2)
            found.append((threads, max(1, min(multiprocessors(target) // max(batch, 1), useful))))
        return [{"threads": threads, "parts": parts} for threads, parts in dict.fromkeys(found)]

    def launches(
        self, kernel: FusedKernel, anchor: Anchor, target: Target, settings: Settings
    ) -> list[Launch]:
        operator, image = anchor.operator, anchor.operands("first")[0]
        assert isinstance(operator, GroupNormalize)
        batch, *sizes, channels = map(extents.plain, image.shape)
        threads, parts, pixels = settings["threads"], settings["parts"], extents.product(sizes)
        moments = workspace([batch, parts, operator.groups, 2], "float32")
        vector, blocks = widest_vector(kernel, channels), batch * parts
        constants = {"N": channels, "GROUPS": operator.groups, "PARTS": parts, "THREADS": threads}
        images = anchor.parts(image)
        names = [f"image{number}" for number in range(len(images))]
        header = [
            f"using Element = {STORAGE_TYPES[str(image.dtype)]};",
            f"#define IMAGES {', '.join(names)}",
            f"#define IMAGE_PARAMETERS {', '.join(f'const Element* {name}' for name in names)}",
            *spell_sources(images),
            *map(template, ("sources.cuh", "moments.cuh")),
        ]
        first = plain_launch(
            "group_moments",
            target,
            constants | {"VECTOR": vector},
            header,
            [*images, moments, pixels],
            blocks,
            8 * threads * vector + 16,
        )
        source = CudaSource(kernel, [anchor.result], vector, workspace=[moments])
        source.types(Element=image)
        source.sources(images)
        source.pointers(moments=moments)
        source.sizes(pixels=pixels)
        source.constants(**constants, EPSILON=float(operator.epsilon))
        shared, headers = 8 * operator.groups + 16, ["moments.cuh"]
        return [
            first,
            source.launch("group_norm", target, blocks, threads, shared, headers=headers),
        ]
