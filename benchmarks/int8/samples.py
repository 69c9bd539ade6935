"""Real inputs: photographs and English sentences that come with installed packages.

The photographs are the samples of scikit-image and scikit-learn, whose documentation credits each
one. The sentences are from Python's language reference, as `pydoc` carries it. No photograph or
sentence is in both the calibration set and the test set.
"""

import re

import numpy as np

SIDE, TOKENS = 224, 128
_PHOTOGRAPHS = {
    "calibration": ["astronaut", "coffee", "hubble_deep_field", "coins", "china.jpg", "rocket"],
    "test": ["chelsea", "stereo_motorcycle", "camera", "flower.jpg", "clock", "brick"],
}
_MEAN, _DEVIATION = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def _photograph(name):
    import skimage.data
    from PIL import Image
    from sklearn.datasets import load_sample_image

    pixels = load_sample_image(name) if name.endswith(".jpg") else getattr(skimage.data, name)()
    return Image.fromarray(pixels[0] if isinstance(pixels, tuple) else pixels).convert("RGB")


def images(part, count):
    """Seeded square crops, normalized as for ImageNet."""
    rng, crops = np.random.default_rng(0), []
    photographs = list(map(_photograph, _PHOTOGRAPHS[part]))
    for number in range(count):
        whole = photographs[number * len(photographs) // count]
        side = int(min(whole.size) * rng.uniform(0.4, 1))
        x, y = (int(rng.integers(length - side + 1)) for length in whole.size)
        crops.append(np.asarray(whole.crop((x, y, x + side, y + side)).resize((SIDE, SIDE))))
    normal = (np.stack(crops) / 255 - _MEAN) / _DEVIATION
    return {"pixels": np.ascontiguousarray(normal.transpose(0, 3, 1, 2), np.float32)}


def sentences(part, count):
    from pydoc_data.topics import topics

    text = " ".join(" ".join(topics.values()).split())
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][A-Za-z ,;()'-]{60,400}\.", text)))
    own = found[part == "test" :: 2]
    return [own[place] for place in np.random.default_rng(0).permutation(len(own))[:count]]


def tokens(part, count):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.enable_padding(length=TOKENS)
    tokenizer.enable_truncation(TOKENS)
    coded = tokenizer.encode_batch(sentences(part, count))
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {name: np.array([getattr(x, field) for x in coded]) for name, field in fields.items()}


def one_by_one(arrays):
    count = len(next(iter(arrays.values())))
    return [{name: array[i : i + 1] for name, array in arrays.items()} for i in range(count)]
