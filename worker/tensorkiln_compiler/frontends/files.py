"""Finds the model in an upload, by content. Says what a file is when it is not a model."""

from __future__ import annotations

import bz2
import gzip
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any, Literal

from tensorkiln.contract.problem import KilnError
from tensorkiln.files.external_data import ONNX_START
from tensorkiln_compiler.frontends.limits import Limiter

EXPORT = (
    "Export the model with torch.export.save(torch.export.export(model, example_inputs), "
    '"model.pt2"), or with torch.onnx.export(model, example_inputs, "model.onnx").'
)
_FROM_WEIGHTS = f"Build the model in Python and load these weights into it. {EXPORT}"
_FROM_TENSORFLOW = "Convert it to ONNX with tf2onnx, or with Keras's model.export(format='onnx')."
_AGAIN = "Copy, download or export the file again, and compare its size with the original's."

# How a file starts, what it then is, and the way to a model from there.
_SIGNATURES = [
    (rb"version https://git-lfs", "a Git LFS pointer, not the file that it points to",
     "Run `git lfs pull`, or download the file itself, and upload that."),
    (rb".{8}\{\s*\"", "a safetensors file, which holds weights but no graph", _FROM_WEIGHTS),
    (rb"\x80[\x02-\x05]", "a Python pickle, such as torch.save or joblib writes",
     f"Load it in Python. {EXPORT}"),
    (rb"GGUF", "a GGUF file, which holds weights but no graph", _FROM_WEIGHTS),
    (rb"\x89HDF", "an HDF5 file, such as Keras writes", _FROM_TENSORFLOW),
    (rb".{4}TFL3", "a TensorFlow Lite model", _FROM_TENSORFLOW),
    (rb".{4}ORTM", "a model in ONNX Runtime's own format",
     "Upload the .onnx file that it came from."),
    (rb"\x93NUMPY", "a NumPy array", f"Sample inputs go in `inputs`, as an .npz file. {EXPORT}"),
    (rb"\x7fELF", "a compiled library or program", "Upload the model that it was built from."),
    (rb"\x89PNG|\xff\xd8\xff", "an image", EXPORT),
    (rb"\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!", "a zstd, 7z or RAR archive",
     "Unpack it, or pack it as zip or tar."),
    (rb"(?i)\s*<(!doctype html|html)", "a web page",
     "Download the model by its raw link, not the page about it."),
    (rb"\s*[{\[]\s*[\"{\[]", "JSON, such as a model's configuration", EXPORT),
]  # fmt: skip
# What a zip file is, by the name of a member.
_MEMBERS = [
    (r"constants\.pkl", "a TorchScript archive (torch.jit.save)",
     "Start from the Python model, or pass the loaded module to torch.onnx.export with "
     f"dynamo=False. {EXPORT}"),
    (r"data\.pkl", "a torch.save checkpoint, such as a state_dict, with no graph", _FROM_WEIGHTS),
    (r"model\.weights\.h5|saved_model\.pb", "a Keras or TensorFlow model", _FROM_TENSORFLOW),
    (r".*\.npy", "an .npz file of arrays", f"Sample inputs go in `inputs`. {EXPORT}"),
]  # fmt: skip
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_DAMAGE = (
    zipfile.BadZipFile,
    tarfile.TarError,
    EOFError,
    zlib.error,
    lzma.LZMAError,
    gzip.BadGzipFile,
)
_LAYERS = 3


@dataclass
class ModelFile:
    path: Path
    format: Literal["onnx", "pt2"]
    # The folder that its weights files must be in; None if it came alone.
    root: Path | None = None


def damaged(name: str, finding: str) -> KilnError:
    return KilnError("model_damaged", f"{name!r} is cut off or damaged: {finding}.", _AGAIN)


def wrong_kind(name: str, kind: str, fix: str) -> KilnError:
    return KilnError("not_a_model", f"{name!r} is {kind}.", fix)


def find_model(path: Path, name: str, scratch: Path, limiter: Limiter) -> ModelFile:
    """Unpacks into `scratch` as far as needed."""
    for layer in range(_LAYERS):
        folder = scratch / str(layer)
        try:
            if found := _format_of(path):
                return ModelFile(path, found)
            head = _head(path)
            opener = next(
                (o for magic, o in _DECOMPRESSORS.items() if head.startswith(magic)), None
            )
            if opener:
                with opener(path) as stream:
                    path = _Unpacker(folder, limiter).write("content", stream)
            elif head.startswith(b"PK") or head[257:262] == b"ustar":
                members = _zip_members(path, name) if head.startswith(b"PK") else _tar_members(path)
                return _only_model(_Unpacker(folder, limiter).extract(members), name, folder)
            else:
                raise _describe(head, name)
        except _DAMAGE as error:
            raise damaged(name, f"it starts as an archive, but cannot be read ({error})") from error
    raise wrong_kind(name, "compressed several times over", "Unpack it, and upload the model.")


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(512)


def _format_of(path: Path) -> Literal["onnx", "pt2"] | None:
    head = _head(path)
    if head.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            # In a cut-off .pt2 file, the directory that is found is that of a zip file inside it.
            if min((member.header_offset for member in archive.infolist()), default=0):
                raise zipfile.BadZipFile("its directory is missing")
            pattern = r"([^/]*/)?(archive_format|serialized_exported_program\.json)"
            return "pt2" if any(re.fullmatch(pattern, n) for n in archive.namelist()) else None
    return "onnx" if ONNX_START.match(head) else None


def _describe(head: bytes, name: str) -> KilnError:
    if not head:
        return KilnError("model_empty", f"{name!r} is empty.", _AGAIN)
    for pattern, kind, fix in _SIGNATURES:
        if re.match(pattern, head, re.DOTALL):
            return wrong_kind(name, kind, fix)
    is_text = all(byte >= 32 or byte in b"\t\r\n" for byte in head)
    kind = f"{'text' if is_text else 'a file'} that starts with {head[:24]!r}"
    return wrong_kind(name, f"neither ONNX nor a torch.export archive, but {kind}", EXPORT)


Member = tuple[str, IO[bytes] | None]


def _zip_members(path: Path, name: str) -> Iterator[Member]:
    with zipfile.ZipFile(path) as archive:
        names = [PurePosixPath(member).name.lower() for member in archive.namelist()]
        for pattern, kind, fix in (
            () if any(n.endswith((".onnx", ".pt2")) for n in names) else _MEMBERS
        ):
            if any(re.fullmatch(pattern, member) for member in names):
                raise wrong_kind(name, kind, fix)
        for member in archive.infolist():
            try:
                yield member.filename, None if member.is_dir() else archive.open(member)
            except (RuntimeError, NotImplementedError) as error:
                raise wrong_kind(
                    name,
                    f"a zip file that cannot be opened ({error})",
                    "Pack it again with plain zip, and no password.",
                ) from error


def _tar_members(path: Path) -> Iterator[Member]:
    with tarfile.open(path, "r:") as archive:
        for member in archive:
            if not member.isfile() and not member.isdir():
                raise _unsafe(member.name, "is a link or a device")
            yield member.name, archive.extractfile(member)


def _unsafe(member: str, finding: str) -> KilnError:
    fix = "Pack plain files under relative names (`tar --dereference` follows links)."
    return KilnError("unsafe_path", f"The archive's member {member[:200]!r} {finding}.", fix)


class _Unpacker:
    def __init__(self, folder: Path, limiter: Limiter) -> None:
        self.folder, self.limiter, self.written = folder, limiter, 0

    def extract(self, members: Iterator[Member]) -> list[Path]:
        files = []
        for count, (name, stream) in enumerate(members, 1):
            self.limiter.check_members(count)
            member = PurePosixPath(name.replace("\\", "/"))
            if member.is_absolute() or ".." in member.parts:
                raise _unsafe(name, "would lie outside the archive's folder")
            is_litter = "__MACOSX" in member.parts or member.name.startswith("._")
            if stream is not None and not is_litter:
                try:
                    files.append(self.write(str(member), stream))
                except (
                    FileExistsError,
                    NotADirectoryError,
                    IsADirectoryError,
                    ValueError,
                ) as error:
                    raise _unsafe(
                        name, "has the name of another member, or no usable name"
                    ) from error
        return files

    def write(self, name: str, stream: IO[bytes]) -> Path:
        """Counts what is really written, since a header may understate it."""
        path = self.folder / name
        if any(len(part.encode(errors="replace")) > 255 for part in path.parts) or len(name) > 2000:
            raise _unsafe(name, "has too long a name")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            while block := stream.read(1 << 20):
                self.written += len(block)
                self.limiter.check_unpacked(self.written)
                file.write(block)
        return path


def _only_model(files: list[Path], name: str, root: Path) -> ModelFile:
    named = [path for path in files if path.suffix.lower() in (".onnx", ".pt2")]
    models = [ModelFile(path, kind, root) for path in named or files if (kind := _format_of(path))]
    if len(models) == 1:
        return models[0]
    if not models and len(named or files) == 1:
        raise _describe(_head((named or files)[0]), f"{name}/{(named or files)[0].name}")
    listed = ", ".join(
        str(path.relative_to(root)) for path in ([m.path for m in models] or files)[:8]
    )
    if models:
        raise wrong_kind(name, f"an archive of several models ({listed})", "Send one model a job.")
    raise wrong_kind(
        name, f"an archive with no ONNX or .pt2 model in it ({listed or 'empty'})", EXPORT
    )
