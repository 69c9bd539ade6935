import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from tensorkiln.contract.problem import KilnError
from tensorkiln_compiler.frontends.onnx.table import CONVERTERS
from tests.conformance.cases import all_cases, judge, outcome_of

REFUSED = {"DequantizePacked", "TfIdfVectorizer"}


@pytest.mark.long
def test_a_sample_of_onnxs_operator_tests_passes(service, tmp_path):
    outcomes = {}
    for case in all_cases()[7::30]:
        (tmp_path / case.name).mkdir()
        outcome, reason = judge(case, service, tmp_path / case.name)
        if outcome != ("refused" if REFUSED.intersection(case.operators) else "passed"):
            outcomes[case.name] = outcome, reason
    assert outcomes == {}


def test_a_failed_verification_counts_as_wrong():
    codes = ("verification_failed", "unsupported_operator")
    assert [outcome_of(KilnError(code, "", "").problem) for code in codes] == ["wrong", "refused"]


def test_converters_take_every_attribute_of_their_operators_since_opset_7():
    missing = {
        (schema.name, attribute)
        for schema in onnx.defs.get_all_schemas_with_history()
        if not schema.domain and schema.name in CONVERTERS
        if schema.since_version >= 7
        or onnx.defs.get_schema(schema.name, 7).since_version == schema.since_version
        for attribute in schema.attributes
        if attribute not in CONVERTERS[schema.name].keywords
    }
    assert missing == {("Constant", "value_string"), ("Constant", "value_strings")}


def test_converters_take_the_defaults_that_onnx_runtime_writes_into_a_saved_model():
    missing = set()
    for schema in get_all_operator_schema():
        if converter := CONVERTERS.get(f"{schema.domain}::{schema.name}"):
            for name, attribute in schema.attributes.items():
                if attribute._default_value and name not in converter.keywords:
                    default = onnx.AttributeProto.FromString(attribute._default_value)
                    if converter.only.get(name) != onnx.helper.get_attribute_value(default):
                        missing.add((schema.name, name))
    assert missing == set()
