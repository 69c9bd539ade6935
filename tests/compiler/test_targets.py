from tensorkiln.targets import catalogue, resolve
from tensorkiln.targets.draft import tvm_facts
from tensorkiln.targets.probe import probe
from tensorkiln_compiler.targets import to_tvm


def test_the_recorded_facts_are_those_of_the_installed_tvm():
    from scripts.write_tvm_facts import options_and_tags

    for table, rows in options_and_tags().items():
        assert rows == tvm_facts()[table]


def test_tvm_accepts_every_entry_of_the_catalogue():
    fleet = [probe().without_tools()]
    for entry in catalogue(fleet):
        if entry.key:
            target = to_tvm(resolve(entry.name, fleet))
            assert (target.kind.name, target.host.kind.name) == (entry.kind, "llvm")
