from tests.compiler.portable.devices import need
from tests.generation.models import PROMPT, built, own_tokens, tokens_of


def test_a_llama_gives_its_own_tokens(llama, llama_file):
    report, library = built(llama_file, need("vulkan"))
    assert report.verification.status == "passed"
    assert tokens_of(library, 24) == own_tokens(llama, PROMPT, 24)
