"""A loaded library, called like a function."""

from __future__ import annotations

import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from tensorkiln.contract.late_error import kiln_error
from tensorkiln.loading.sampling import Sampling, Step

if TYPE_CHECKING:
    from tensorkiln.contract.manifest import Manifest
    from tensorkiln.contract.report import Signature, TensorInfo

Weights = str | os.PathLike[str] | Mapping[str, Any]


class Opening(NamedTuple):
    """The options of `load`, and those that only our commands give."""

    weights: Weights | None = None
    device: int = 0
    threads: int = 0
    seed: int | None = None
    wait: bool = True
    # Every call draws the random numbers of this one key.
    key: int = 0
    # Gets the name and seconds of each kernel that a call runs.
    on_kernel: Callable[[str, float], None] | None = None


class Model(ABC):
    """Call it with the inputs, by position or by name. Calls from several threads take turns.

    It returns one output, or a tuple of them: NumPy arrays, or, if any input was a DLPack tensor,
    DLPack tensors that are still on the device. State is kept from call to call. An optional input
    or output that is absent is None.
    """

    device: Any

    def __init__(self, path: Path, fields: Mapping[str, Any]) -> None:
        self._path, self._fields, self._closed = path, fields, False
        signature = fields["signature"]
        self._state_names: dict[str, str] = signature.get("state", {})
        self._optional = set(signature.get("optional", ()))
        # Those that `load` returns in another shape than the library does.
        self._reshaped = self._optional | set(signature.get("squeezed", ()))
        inputs, outputs = ([x["name"] for x in signature[side]] for side in ("inputs", "outputs"))
        self._input_names = [name for name in inputs if name not in self._state_names]
        self._output_names = [name for name in outputs if name not in self._state_names.values()]
        self._known, self._needed = set(inputs), set(self._input_names) - self._optional
        self._lock = threading.RLock()
        # Of its state, by calls and resets.
        self._changes = 0
        with _listing:
            _models.add(self)

    @cached_property
    def manifest(self) -> Manifest:
        from tensorkiln.contract.manifest import Manifest

        return Manifest.model_validate(self._fields)

    @property
    def signature(self) -> Signature:
        assert self.manifest.signature is not None
        return self.manifest.signature

    @cached_property
    def inputs(self) -> list[TensorInfo]:
        called = map(self.signature.as_called, self.signature.inputs)
        return [each for each in called if each.name not in self._state_names]

    @cached_property
    def outputs(self) -> list[TensorInfo]:
        called = map(self.signature.as_called, self.signature.outputs)
        return [each for each in called if each.name not in self._state_names.values()]

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        if len(positional) > len(self._input_names):
            raise self._wrong_inputs(f"{len(positional)} inputs were given")
        given = dict(zip(self._input_names, positional))  # noqa: B905  The rest come by name.
        if named and (twice := sorted(given.keys() & named.keys())):
            raise self._wrong_inputs(f"{twice[0]!r} was given both by position and by name")
        outputs = self._call(given | named if named else given, None)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def run(
        self, inputs: Mapping[str, Any], out: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """The outputs by name. An input that is state replaces what was kept.

        An output that is named in `out` is written into that array, which is then returned.
        """
        for name in out or ():
            if name not in self._output_names:
                fix = f"The model returns {', '.join(self._output_names)}."
                raise kiln_error("invalid_output", f"There is no output called {name!r}.", fix)
            if name in self._reshaped:
                detail = f"{name!r} may be absent or lose an axis, so no array can be ready for it."
                raise kiln_error("invalid_output", detail, "Leave it out of `out`.")
        return dict(zip(self._output_names, self._call(inputs, out), strict=True))

    def generate(
        self,
        prompt: Any,
        max_new_tokens: int,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop_tokens: Iterable[int] | None = None,
    ) -> Iterator[int]:
        """Yields the tokens that follow the prompt's, for a library built with `kv_cache`.

        Each is the likeliest, unless `temperature`, `top_k` or `top_p` is given. A stop token is
        the last that it yields; by default they are those that the library was built with.
        """
        from tensorkiln.loading.generation import Generation

        sampling = Sampling.checked(temperature, top_k, top_p)
        steps = partial(self._steps_of_a_text, sampling)
        return Generation(self.signature, steps, max_new_tokens, stop_tokens).of_one(prompt, seed)

    def generate_batch(
        self,
        prompts: Iterable[Any],
        max_new_tokens: int,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | Sequence[int] | None = None,
        stop_tokens: Iterable[int] | None = None,
    ) -> Iterator[tuple[int, int]]:
        """Yields pairs of a prompt's number and its next token, which is the one that `generate`
        gives it. They go `kv_cache.batch` at a time. `seed` is for all, or has one for each.
        """
        from tensorkiln.loading.generation import Generation

        sampling = Sampling.checked(temperature, top_k, top_p)
        steps = partial(self._steps_of_a_text, sampling)
        return Generation(self.signature, steps, max_new_tokens, stop_tokens).of_many(prompts, seed)

    @property
    def state(self) -> dict[str, Any]:
        """A copy of what the next call will start from."""
        with self._lock:
            self._check_open()
            return self._read_state()

    def reset(self) -> None:
        """Put the state back as it was exported, and start a `seed`'s sequence again."""
        with self._lock:
            self._check_open()
            self._changes += 1
            self._reset()

    def wait(self) -> None:  # noqa: B027  Only a GPU's calls can outlast their return.
        """Until its calls have ended. Raises a fault that one of them has found since."""

    @abstractmethod
    def set_weights(self, weights: Weights) -> None:
        """Replace all separate weights, by the model's own names or by those of their file."""

    def close(self) -> None:
        """Give back its memory, after any call that is running. Earlier results stay valid."""
        with self._lock:
            if not self._closed:
                self._closed = True
                self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _run(self, given: Mapping[str, Any], out: Mapping[str, Any] | None) -> list[Any]: ...

    @abstractmethod
    def _read_state(self) -> dict[str, Any]: ...

    @abstractmethod
    def _reset(self) -> None: ...

    @abstractmethod
    def _close(self) -> None: ...

    @abstractmethod
    def _stepper(self, sampling: Sampling, texts: int) -> Step: ...

    def _steps_of_a_text(self, sampling: Sampling, texts: int) -> Step:
        """They fail once anything else has used the cache."""
        with self._lock:
            self._check_open()
            step, changes = self._stepper(sampling, texts), None

        def guarded(inputs: Sequence[Any], uniforms: Sequence[float]) -> list[int]:
            nonlocal changes
            with self._lock:
                self._check_open()
                if changes not in (None, self._changes):
                    detail = "The model was used for something else since this text's last token."
                    fix = "It has one cache. Use `generate_batch`, or load it again for each text."
                    raise kiln_error("cache_replaced", detail, fix)
                changes = self._changes = self._changes + 1
                return step(inputs, uniforms)

        return guarded

    def _call(self, given: Mapping[str, Any], out: Mapping[str, Any] | None) -> list[Any]:
        if given.keys() != self._needed:
            if unknown := [name for name in given if name not in self._known]:
                raise self._wrong_inputs(f"There is no input called {unknown[0]!r}")
            if missing := [x for x in self._input_names if x in self._needed and x not in given]:
                raise self._wrong_inputs(f"The input {missing[0]!r} is missing")
        with self._lock:
            self._check_open()
            self._changes += 1
            return self._run(given, out)

    def _check_open(self) -> None:
        if self._closed:
            raise kiln_error("model_closed", "The model has been closed.", "Load it again.")

    def _wrong_inputs(self, detail: str) -> Exception:
        wanted = "; ".join(f"{each.name}: {each.spell()}" for each in self.inputs)
        fix = f"The model takes {wanted or 'no inputs'}."
        return kiln_error("invalid_input", f"{detail}.", fix)


def run_failed(error: Exception) -> Exception:
    detail = f"The library stopped: {str(error).strip()[-1000:]}"
    return kiln_error("run_failed", detail, "Check that the original model accepts these inputs.")


# A fork waits for the calls that are running. A child would find such a model locked for ever.
_models: weakref.WeakSet[Model] = weakref.WeakSet()
_listing = threading.RLock()
_paused: list[Model] = []


def _pause() -> None:
    _listing.acquire()
    for model in list(_models):
        model._lock.acquire()
        _paused.append(model)


def _resume() -> None:
    while _paused:
        _paused.pop()._lock.release()
    _listing.release()


os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_resume)
