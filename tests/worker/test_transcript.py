from types import SimpleNamespace

import pytest

from tensorkiln_worker.orders import Note
from tensorkiln_worker.transcript import Transcript
from tests.service.driver import H100, record


@pytest.fixture
def heard():
    sent = []
    pulse = SimpleNamespace(stage=None, sent=sent, write=sent.append, record=sent.append)
    lease = SimpleNamespace(target=SimpleNamespace(key="cuda/sm_90"))
    return Transcript(lease, "t1", H100.name, pulse), sent


def line(**fields):
    return Note(record=record(**fields)).model_dump_json().encode() + b"\n"


def test_notes_may_arrive_in_any_pieces(heard):
    transcript, sent = heard
    data = line() + line(kernel="k2")
    for start in range(0, len(data), 7):
        transcript.on_notes(data[start : start + 7])
    assert (sent, transcript.fault) == ([record(), record(kernel="k2")], None)


@pytest.mark.parametrize(
    "make",
    [
        lambda: b"not json\n",
        lambda: b"x" * (33 << 20),
        lambda: b'{"step": {"stage": "<b>", "progress": 0}}\n',
        lambda: b'{"look_up": ["k1"]}\n' * 9,
        lambda: b'{"look_up": ["a\\u0000b"]}\n',
        lambda: line(target="cuda/sm_80"),
        lambda: line(device="another card"),
        lambda: line(kernel="a\0b"),
        lambda: line(settings={"pad": "x" * 200_000}),
    ],
)
def test_what_a_child_should_not_say_is_a_fault_and_goes_no_further(heard, make):
    transcript, sent = heard
    transcript.on_notes(make())
    assert transcript.fault and sent == []


def test_an_endless_log_keeps_its_start_and_its_end(heard):
    transcript, sent = heard
    for data in (b"first \xff", *[b"x" * 65536] * 100, b"last"):
        transcript.on_log(data)
    transcript.close()
    text = "".join(sent)
    assert text.startswith("first") and text.endswith("last") and len(text) < 2_200_000
