"""Programs that were written for ONNX Runtime give its results with `InferenceSession` changed."""

import shutil
import subprocess

import numpy as np
from huggingface_hub import hf_hub_download

from tests.integrations.test_tools import TOOLS

SWITCH = (
    "import onnxruntime, tensorkiln\nonnxruntime.InferenceSession = tensorkiln.InferenceSession\n"
)
SPEAK = """
import numpy, piper
voice = piper.PiperVoice.load("en_US-ljspeech-medium.onnx")
steady = piper.SynthesisConfig(noise_scale=0, noise_w_scale=0)
chunks = voice.synthesize("The kiln is hot. Leave the door shut until the morning.", steady)
numpy.save("result", numpy.concatenate([chunk.audio_float_array for chunk in chunks]))
"""
EMBED = """
import numpy
from fastembed import TextEmbedding
name = "sentence-transformers/all-MiniLM-L6-v2"
encoder = TextEmbedding(name, specific_model_path=".", threads=2)
texts = ["A kiln fires clay.", "Hi", "Compilers turn a model's graph into machine code. " * 5]
numpy.save("result", list(encoder.embed(texts, batch_size=2)))
"""


def results(service, folder, script, repository, model, *others):
    """With ONNX Runtime, and with TensorKiln."""
    path, *_ = (shutil.copy(hf_hub_download(repository, name), folder) for name in (model, *others))
    service.compile(path, "native", output=path.removesuffix(".onnx") + ".so")
    for start in ("", SWITCH):
        subprocess.run([TOOLS / "python", "-c", start + script], cwd=folder, check=True)
        yield np.load(folder / "result.npy")


def test_a_piper_voice(service, tmp_path):
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    want, got = results(service, tmp_path, SPEAK, "rhasspy/piper-voices", voice, f"{voice}.json")
    assert len(want) > 22_050 and got.shape == want.shape
    assert 0 < np.linalg.norm(got - want) < 1e-3 * np.linalg.norm(want)


def test_a_fastembed_encoder(service, tmp_path):
    texts = "config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
    files = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", *texts
    want, got = results(service, tmp_path, EMBED, *files)
    assert want.shape == got.shape == (3, 384) and 0 < np.abs(got - want).max() < 1e-5
