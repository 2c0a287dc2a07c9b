"""What ranks say to each other, and who does what."""

import logging
import time
from collections import namedtuple
from datetime import timedelta

import numpy as np
import pytest
import ranks
import torch
import torch.distributed as dist
import zoo
from torch.utils.data import DataLoader

import paceline
from paceline import Accelerator, ConfigurationError, DataError, InitProcessGroupKwargs, PacelineWarning, PartialState
from paceline.distributed import collectives
from paceline.distributed.process import Runtime

Output = namedtuple("Output", "scores names")


def test_ranks_form_one_job():
    def work():
        accelerator, state = Accelerator(), PartialState()
        names = "process_index local_process_index num_processes is_main_process is_local_main_process is_last_process"
        assert (state.distributed_type, state.backend, state.device.type) == ("MULTI_CPU", "gloo", "cpu")
        assert accelerator.state.mixed_precision == "no"
        assert all(getattr(accelerator, name) == getattr(state, name) for name in names.split())
        return tuple(getattr(state, name) for name in names.split())

    assert ranks.run(
        3, work, per_machine=2, env={"ACCELERATE_USE_CPU": ""} if not torch.cuda.is_available() else {}
    ) == [
        (0, 0, 3, True, True, False),
        (1, 1, 3, False, False, False),
        (2, 0, 3, False, True, True),
    ]
    assert (PartialState().distributed_type, PartialState().use_distributed) == ("NO", False)


@pytest.mark.parametrize("through", ["accelerator", "functions"])
def test_collectives_give_the_right_values(through):
    def work():
        accelerator = Accelerator()
        api, rank = accelerator if through == "accelerator" else paceline.utils, accelerator.process_index
        own = torch.tensor([rank, 10 * rank])
        gathered = api.gather({"rows": own[None], "pair": (torch.tensor(rank == 1), own[:rank].bfloat16())})
        assert gathered["rows"].tolist() == [[0, 0], [1, 10], [2, 20]]
        assert [it.tolist() for it in gathered["pair"]] == [[False, True, False], [1, 2, 20]]
        assert torch.equal(api.gather(torch.full((5000 * rank,), rank)), torch.tensor([1] * 5000 + [2] * 10000))
        assert api.gather_object([rank] * rank) == [1, 2, 2]
        assert api.gather_object({"rank": rank}) == [{"rank": 0}, {"rank": 1}, {"rank": 2}]
        reduced = {name: api.reduce(own, name).tolist() for name in ("sum", "mean", "max", "none")}
        assert reduced == {"sum": [3, 30], "mean": [1, 10], "max": [2, 20], "none": [rank, 10 * rank]}
        assert api.reduce(own).tolist() == ([3, 30] if api is accelerator else [1, 10])
        assert api.broadcast([torch.full((2, 3), rank).t()], 2)[0].tolist() == [[2, 2]] * 3
        assert api.broadcast_object_list([rank, "x" * 9000 * rank], 1) == [1, "x" * 9000]
        ragged = torch.ones(1, rank + 1, dtype=torch.long)
        assert api.pad_across_processes(ragged, 1, -1).tolist() == [[1] * (rank + 1) + [-1] * (2 - rank)]
        assert api.pad_across_processes(ragged, -1, pad_first=True).tolist() == [[0] * (2 - rank) + [1] * (rank + 1)]
        with pytest.raises(DataError, match="pad_across_processes"):
            api.gather(ragged)
        with pytest.raises(DataError, match="different structures"):
            api.gather([own] * (rank + 1))
        with pytest.raises(DataError, match="same shapes"):
            api.broadcast(ragged)
        with pytest.raises(ConfigurationError, match="gather_object"):
            api.gather(["text"])

    ranks.run(3, work)


def test_path_for_device_tensors_gathers_ragged_rows():
    """It runs on gloo here; test_gpu.py runs it on a device."""

    def work():
        collectives._stays_on_device = torch.is_tensor
        runtime = Runtime()
        values = [torch.full((runtime.rank, 2), runtime.rank).double(), torch.tensor(runtime.rank)]
        return [it.tolist() for it in collectives.gather(runtime, values)]

    assert ranks.run(3, work) == [[[[1, 1], [2, 2], [2, 2]], [0, 1, 2]]] * 3


def test_process_group_takes_its_options_and_a_users_own_is_used():
    def work():
        Accelerator(kwargs_handlers=[InitProcessGroupKwargs("gloo", timeout=timedelta(seconds=77))])
        with pytest.warns(PacelineWarning, match="exists already, with 77 s"):
            PartialState(timeout=timedelta(seconds=5))

    def own_group():
        dist.init_process_group("gloo")
        return Accelerator().reduce(torch.tensor(1)).item()

    ranks.run(2, work)
    assert ranks.run(2, own_group) == [2, 2]


def test_host_data_gets_a_group_of_its_own_beside_a_device_back_end(tmp_path):
    """The default group only claims to be NCCL here; test_gpu.py runs the real one."""

    def work():
        dist.get_backend = lambda group=None: "nccl"
        accelerator = Accelerator(project_dir=tmp_path)
        assert Runtime().host_group() is Runtime().host_group() is not dist.group.WORLD
        seen = zoo.ids(map(accelerator.gather_for_metrics, zoo.prepare(accelerator, "stream")))
        saved = accelerator.checkpoint()
        return sorted(seen), accelerator.resume() == saved

    assert ranks.run(3, work) == [(list(range(zoo.N)), True)] * 3


def test_trigger_reaches_all_once():
    def work():
        accelerator = Accelerator()
        before = accelerator.check_trigger()
        if accelerator.is_last_process:
            accelerator.set_trigger()
        return before, accelerator.check_trigger(), accelerator.check_trigger()

    assert ranks.run(3, work) == [(False, True, False)] * 3


def test_decorators_and_print_choose_their_processes():
    def work():
        import contextlib
        import io

        accelerator = Accelerator()
        decorators = [
            accelerator.on_main_process,
            accelerator.on_local_main_process(),
            accelerator.on_last_process,
            accelerator.on_process(process_index=1),
            accelerator.on_local_process(local_process_index=1),
        ]
        with contextlib.redirect_stdout(io.StringIO()) as shown:
            accelerator.print("said")
        return [decorate(lambda value: value)(1) for decorate in decorators], shown.getvalue()

    assert ranks.run(3, work, per_machine=2) == [
        ([1, 1, None, None, None], "said\n"),
        ([None, None, None, 1, 1], ""),
        ([None, 1, 1, None, None], "said\n"),
    ]


def test_main_process_goes_first_and_logs_come_in_order(tmp_path):
    def work():
        accelerator = Accelerator()
        logger = paceline.get_logger("test", "info")
        logger.logger.addHandler(logging.FileHandler(tmp_path / "log"))
        with accelerator.main_process_first():
            if accelerator.is_main_process:
                time.sleep(0.2)
                (tmp_path / "made").touch()
            assert (tmp_path / "made").exists()
        logger.info("main")
        logger.debug("hidden")
        for _ in range(2):
            logger.warning_once("once")
        logger.info("turn %d", accelerator.process_index, in_order=True)
        logger.info("all", main_process_only=False)

    ranks.run(3, work)
    assert (tmp_path / "log").read_text().split("\n") == [
        "main",
        "once",
        "turn 0",
        "turn 1",
        "turn 2",
        *["all"] * 3,
        "",
    ]


def test_split_between_processes():
    def work():
        state, results = PartialState(), []
        for inputs, padded in [
            ([0, 1, 2, 3], False),
            ([0, 1, 2, 3], True),
            ((0,), False),
            ({"a": torch.arange(2)}, True),
            (zoo.hf_rows(4), True),
        ]:
            with state.split_between_processes(inputs, apply_padding=padded) as part:
                results.append(
                    part["a"].tolist()
                    if isinstance(part, dict)
                    else list(part["i"])
                    if hasattr(part, "select")
                    else part
                )
        with pytest.raises(ConfigurationError, match="one length"), state.split_between_processes({"a": [1], "b": []}):
            pass
        return results

    assert ranks.run(3, work) == [
        [[0, 1], [0, 1], (0,), [0], [0, 1]],
        [[2], [2, 3], (), [1], [2, 3]],
        [[3], [3, 3], (), [1], [3, 3]],
    ]


def test_set_seed_seeds_all_three_generators():
    def work():
        draws = []
        for specific in (False, True):
            paceline.set_seed(4, device_specific=specific)
            draws.append(zoo.noise())
        return draws

    (same, first), (other, second) = ranks.run(2, work)
    paceline.set_seed(5)
    assert (same, first, second) == (other, same, zoo.noise())


def test_find_executable_batch_size_shrinks_on_memory_errors_only():
    tried = []

    @paceline.find_executable_batch_size(starting_batch_size=100)
    def fit(batch_size, limit, error=torch.OutOfMemoryError):
        tried.append(batch_size)
        if batch_size > limit:
            raise error
        return batch_size

    assert (fit(60), tried) == (57, [100, 90, 81, 72, 64, 57])
    with pytest.raises(RuntimeError, match="other"):
        fit(1, RuntimeError("other"))
    with pytest.raises(TypeError, match="leave it out"):
        fit(1, 2, 3)
    with pytest.raises(RuntimeError, match="No executable batch size"):
        paceline.find_executable_batch_size(lambda size: torch.empty(1 << 50), 2)()


def test_metrics_of_any_structure_count_each_sample_once():
    def work():
        accelerator, seen = Accelerator(), []
        for batch in accelerator.prepare(DataLoader(range(11), 2)):
            names = [f"n{index}" for index in batch]
            nested = accelerator.gather_for_metrics(
                {"out": Output(batch[:, None], names), "array": batch.numpy(), "no": None}
            )
            boxes = accelerator.gather_for_metrics(
                [{"box": torch.zeros(index)} for index in batch], use_gather_object=True
            )
            first, second = accelerator.gather_for_metrics((batch, names))
            assert isinstance(nested["array"], np.ndarray) and nested["no"] is None
            columns = [nested["out"].scores[:, 0], nested["array"], first, [len(it["box"]) for it in boxes]]
            columns += [
                [name[1:] for name in it] for it in (nested["out"].names, second, accelerator.gather_for_metrics(names))
            ]
            seen += [set(map(int, row)) for row in zip(*columns, strict=True)]
        return seen

    assert ranks.run(3, work) == [[{index} for index in range(11)]] * 3


def test_evaluation_nested_in_training_or_left_early_disturbs_nothing():
    def work():
        accelerator, outer, inner, syncs = Accelerator(gradient_accumulation_steps=5), [], [], []
        train, validation = accelerator.prepare(DataLoader(range(11), 2), DataLoader(range(5), 1))
        for batch in train:
            inner.append(zoo.ids(map(accelerator.gather_for_metrics, validation)))
            for _ in validation:
                break
            outer += accelerator.gather_for_metrics(batch).tolist()
            with accelerator.accumulate():
                syncs.append(accelerator.sync_gradients)
        return outer, inner, syncs, accelerator.gather_for_metrics(torch.ones(3)).numel()

    assert ranks.run(2, work)[0] == (list(range(11)), [list(range(5))] * 3, [False, False, True], 6)


def test_zipped_loaders_and_loops_that_read_ahead_name_their_loader():
    def work():
        accelerator = Accelerator()
        left, right = accelerator.prepare(DataLoader(range(9), 2), DataLoader(range(11), 2))
        pairs = [
            (accelerator.gather_for_metrics(a, loader=left), accelerator.gather_for_metrics(b, loader=right))
            for a, b in zip(left, right, strict=False)
        ]
        ahead = [accelerator.gather_for_metrics(batch, loader=left) for batch in list(left)]
        with pytest.raises(DataError, match="more often"):
            accelerator.gather_for_metrics(torch.ones(2), loader=left)
        with pytest.raises(DataError, match="Pass loader="):
            [accelerator.gather_for_metrics(a) for a, _ in zip(left, right, strict=False)]
        return [zoo.ids(it) for it in (*zip(*pairs, strict=True), ahead)]

    assert ranks.run(2, work)[0] == [list(range(9)), list(range(11)), list(range(9))]


def test_rows_that_cannot_be_trimmed_are_reported():
    def work():
        accelerator = Accelerator()
        loader = accelerator.prepare(DataLoader(range(5), 4))
        for batch in loader:
            with pytest.raises(DataError, match="drop 3 repeated samples from a batch of 4, but got 8 rows"):
                accelerator.gather_for_metrics(batch.repeat(2))
            with pytest.warns(PacelineWarning, match="one value for a whole batch"):
                accelerator.gather_for_metrics(batch.sum())
            with pytest.warns(PacelineWarning, match="another Accelerator"):
                assert len(Accelerator().gather_for_metrics(batch)) == 8
        with pytest.warns(PacelineWarning, match="after its loader's pass had ended"):
            accelerator.gather_for_metrics(batch)

    ranks.run(2, work)


def test_collated_fields_of_text_are_told_from_samples():
    def work():
        accelerator, pairs = Accelerator(), [(f"q{at}", f"a{at}") for at in range(7)]
        gathered = [accelerator.gather_for_metrics(batch) for batch in accelerator.prepare(DataLoader(pairs, 3))]
        for batch in accelerator.prepare(DataLoader(pairs, 2)):
            with pytest.raises(DataError, match="samples or its fields"):
                accelerator.gather_for_metrics(batch)
        return [pair for fields in gathered for pair in zip(*fields, strict=True)] == pairs

    assert ranks.run(2, work) == [True, True]
