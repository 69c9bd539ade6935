"""The client exports a module as it comes, or says in whole sentences why it cannot."""

import pytest
import torch
import transformers

from tensorkiln import KilnError
from tensorkiln.sdk.model_files import open_model

IDS = torch.arange(6)[None]


def decoder():
    sizes = {"vocab_size": 16, "n_embd": 8, "n_layer": 1, "n_head": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()


def test_a_model_of_transformers_is_exported_without_its_cache():
    model = decoder()
    file, _ = open_model(model, IDS)
    file.seek(0)
    torch.testing.assert_close(torch.export.load(file).module()(IDS).logits, model(IDS).logits)
    assert model.config.use_cache


def test_a_cache_that_is_asked_for_gets_the_way_out():
    with pytest.raises(KilnError) as caught:
        open_model(decoder(), {"input_ids": IDS, "use_cache": True})
    assert "use_cache=False" in caught.value.problem.fix


def test_the_cause_is_not_cut_off():
    sentence = "This part of the module needs " + "much " * 100 + "more."

    class Failing(torch.nn.Module):
        def forward(self, x):
            raise ValueError(f"{sentence}\n\nHow to debug it.")

    with pytest.raises(KilnError) as caught:
        open_model(Failing(), IDS)
    assert caught.value.problem.detail.endswith(sentence)
