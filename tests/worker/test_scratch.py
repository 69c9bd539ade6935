from tensorkiln_worker.scratch import Scratch
from tensorkiln_worker.settings import Settings


def test_a_new_worker_removes_what_dead_ones_left_and_spares_the_living(tmp_path):
    settings = Settings(scratch_dir=tmp_path)
    living = Scratch(settings)
    (tmp_path / "worker-dead/build/shut").mkdir(parents=True)
    (tmp_path / "worker-dead/build").chmod(0)
    new = Scratch(settings)
    assert set(tmp_path.iterdir()) == {living.folder, new.folder}


def test_a_cache_over_its_limit_is_emptied_but_not_while_in_use(tmp_path):
    settings = Settings(scratch_dir=tmp_path, cache_dir=tmp_path / "cache", max_cache_bytes=10)
    with Scratch(settings).cache("vision") as folder:
        (folder / "kernel").write_bytes(bytes(11))
        with Scratch(settings).cache("vision"), Scratch(settings).cache("speech") as other:
            assert (folder / "kernel").exists() and not any(other.iterdir())
    with Scratch(settings).cache("vision") as folder:
        assert not any(folder.iterdir())
