"""What a long-lived process does to a model: sizes that vary, threads, forks and reloads."""

import shutil
import textwrap

import numpy as np

from tests.compiler.codegen.models import build, parse
from tests.compiler.entry.programs import run_script

ONES = "x = np.ones((512, 256), 'float32')\n"


def script(text, *arguments):
    return run_script(ONES + textwrap.dedent(text), *arguments)


def test_a_call_needs_numpy_alone(layers):
    script(
        """
        sys.modules.update(pydantic=None, ml_dtypes=None, safetensors=None, httpx=None)
        with tensorkiln.load(sys.argv[1], threads=2, seed=1) as model:
            assert (model(x) == model.run({"x": x}, out={"y": np.empty_like(x)})["y"]).all()
        """,
        layers,
    )


def test_memory_is_flat_after_the_largest_of_100_000_calls(tmp_path):
    text = """joined (float[a] x, float[b] w) => (float[1] y) {
        c = Concat<axis = 0>(x, w)  s = CumSum(c, axis)  y = ReduceMax(s) }"""
    library = build(tmp_path / "out", parse(text, axis=np.int64(0)), "native")
    run_script(
        """
        model, x = tensorkiln.load(sys.argv[1]), np.ones(1 << 18, "float32")
        sizes = (2 ** np.random.default_rng(0).uniform(0, 12, (100_000, 2))).astype(int)
        sizes[::200] *= 60
        model(x, x), model(x, x)
        before = memory("RssAnon")
        for a, b in sizes:
            assert model(x[:a], x[:b]) == a + b
        assert memory("RssAnon") - before < 256 << 10, memory("RssAnon") - before
        """,
        library,
    )


def test_memory_is_bounded_through_tvm_too_as_for_a_library_from_the_last_release(layers):
    text = """
        from pathlib import Path
        from tensorkiln.loading.model import Opening
        from tensorkiln.loading.tvm_model import TvmModel
        model, x = TvmModel(Path(sys.argv[1]), Opening()), np.ones((2000, 256), "float32")
        model(x), model(x)
        before = memory("RssAnon")
        for rows in range(1, 2000, 10):
            model(x[:rows])
        assert memory("RssAnon") - before < 16 * x.nbytes, memory("RssAnon") - before
        """
    run_script(text, layers, with_tvm=True)


def test_closing_gives_back_memory_threads_and_the_file(layers):
    script(
        """
        x = np.ones((80_000, 256), "float32")  # More than an arena starts with.
        before, total = memory("RssAnon"), None
        for _ in range(3):
            with tensorkiln.load(sys.argv[1], threads=3) as model:
                sums = {float(model(x)[-1].sum()) for _ in range(2)}
                assert len(sums) == 1 and memory("RssAnon") - before > x.nbytes
                until(lambda: len(workers()) == 2)
            assert memory("RssAnon") - before < 4 << 20
            until(lambda: not workers())
            assert sys.argv[1] not in open("/proc/self/maps").read()
        """,
        layers,
    )


def test_too_little_memory_is_an_error_and_the_next_call_works(tmp_path):
    text = """outer (float[n, 1] x) => (float[1, 1] y) { t = Transpose(x)  s = Mul(x, t)
        c = CumSum(s, axis)  y = ReduceMax(c) }"""
    library = build(tmp_path / "out", parse(text, axis=np.int64(0)), "native")
    run_script(
        """
        import resource
        model, error = tensorkiln.load(sys.argv[1], threads=1), tensorkiln.KilnError
        resource.setrlimit(resource.RLIMIT_AS, (memory("VmSize") + (256 << 20), -1))
        for _ in range(2):
            try:
                model(np.ones((20_000, 1), "float32"))
                sys.exit("It ran.")
            except error as refusal:
                assert refusal.problem.code == "out_of_memory", refusal
            assert model(np.ones((3, 1), "float32")) == 3
        """,
        library,
    )


def test_a_forked_child_calls_on_threads_of_its_own_while_the_parent_is_busy(layers):
    script(
        """
        import signal
        model, done = tensorkiln.load(sys.argv[1], threads=2), threading.Event()
        wanted = model(x)

        def keep_calling():
            while not done.wait(0.0001):
                assert (model(x) == wanted).all()

        (busy := threading.Thread(target=keep_calling, daemon=True)).start()
        for _ in range(10):
            if not (child := os.fork()):
                signal.alarm(60)
                right = all((model(x) == wanted).all() for _ in range(3))
                until(lambda: len(workers()) == 1)
                model.close()
                os._exit(0 if right else 1)
            assert os.waitpid(child, 0)[1] == 0
        assert busy.is_alive()
        done.set()
        """,
        layers,
    )


def test_eight_threads_and_two_libraries_share_one_pool_that_sleeps(layers, tmp_path):
    script(
        """
        from concurrent.futures import ThreadPoolExecutor
        models = [tensorkiln.load(sys.argv[1 + n % 2], threads=4) for n in range(8)]
        wanted = [models[0](x[: 64 * n + 1] * n) for n in range(8)]

        def serve(n):
            return all((models[n](x[: 64 * n + 1] * n) == wanted[n]).all() for _ in range(50))

        with ThreadPoolExecutor(8) as threads:
            assert all(threads.map(serve, range(8)))
        until(lambda: len(workers()) == 3)
        masks = {frozenset(os.sched_getaffinity(int(task))) for task in workers()}
        assert masks == {frozenset(os.sched_getaffinity(0))}
        state = lambda task: open(f"/proc/self/task/{task}/stat").read().split()[2]
        until(lambda: {state(task) for task in workers()} == {"S"})
        # The library that started the workers goes, and the other starts its own.
        for model in models[::2]:
            model.close()
        assert serve(7)
        until(lambda: len(workers()) == 3)
        """,
        layers,
        shutil.copy(layers, tmp_path),
    )


def test_the_affinity_mask_limits_the_threads(layers):
    script(
        """
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        (model := tensorkiln.load(sys.argv[1]))(x)
        assert len(os.listdir("/proc/self/task")) == 1
        """,
        layers,
    )


def test_a_call_lets_other_python_threads_run(layers):
    script(
        """
        sys.setswitchinterval(1000)  # So the other thread gets a turn only if a call gives it one.
        model, gate, turns = tensorkiln.load(sys.argv[1], threads=1), threading.Event(), []
        x, y = np.ones((4096, 256), "float32"), np.ones((4096, 256), "float32")
        threading.Thread(target=lambda: turns.append(gate.wait())).start()
        gate.set()
        assert any(model.run({"x": x}, out={"y": y}) and turns for _ in range(200))
        """,
        layers,
    )


def test_two_libraries_do_not_clash_and_a_rename_harms_neither(tmp_path):
    def scaling(name, factor):
        text = "scale (float[4] x) => (float[4] y) { y = Mul(x, w) }"
        return build(tmp_path / name, parse(text, w=np.float32([1, 2, 3, 4]) * factor), "native")

    run_script(
        """
        import ctypes
        old, new, x = *sys.argv[1:], np.ones(4, "float32")
        held = ctypes.CDLL(old, ctypes.RTLD_GLOBAL)
        first = tensorkiln.load(old)
        os.rename(new, old)
        second = tensorkiln.load(old)
        assert (first(x).tolist(), second(x).tolist()) == ([1, 2, 3, 4], [5, 10, 15, 20])
        """,
        scaling("old", 1),
        scaling("new", 5),
    )
