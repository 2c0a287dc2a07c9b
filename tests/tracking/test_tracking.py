"""Trackers are read back through their own libraries, and compared with what the loop computed."""

import json
import math
import os
import pickle
import random
import shutil
import signal
import sys
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_SILENT="true",
    WANDB_CONSOLE="off",
    WANDB_DISABLE_GIT="true",
    WANDB_X_DISABLE_STATS="true",
    WANDB_X_DISABLE_META="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_ALLOW_FILE_STORE="true",
)

import numpy as np
import pytest
import ranks
import tensorboard_readers
import torch
from torch.utils.data import DataLoader
from tracker_readers import events, mlflow_runs, read

from paceline import Accelerator, ConfigurationError, PacelineWarning, UnsupportedError
from paceline.tracking import GeneralTracker, JSONLinesTracker, LoggerType, on_main_process
from paceline.tracking.profiler import ProfileKwargs

ALL = ["jsonl", "tensorboard", "wandb", "mlflow"]
FILES = ALL[:2]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, tmp_path_factory):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path_factory.getbasetemp() / "wandb"))
    yield tmp_path
    leave()


@pytest.fixture(autouse=True, scope="module")
def wandb_service():
    yield
    if "wandb" in sys.modules:
        sys.modules["wandb"].teardown()


def leave():
    """What the libraries do when the interpreter exits."""
    if hasattr(sys.modules.get("wandb"), "finish"):
        sys.modules["wandb"].finish()
    if hasattr(sys.modules.get("mlflow"), "end_run"):
        sys.modules["mlflow"].end_run()


def start(accelerator, name="demo", config=None):
    accelerator.init_trackers(name, config, {"wandb": {"dir": os.getcwd()}})


class Stop(Exception):
    pass


def job(log_with, stop=None, init="before", load=None, steps=True, late=False, kill=False, scale=1.0, each=None):
    """Two epochs of 5 updates, saved after every third. The values are exact in float32."""
    accelerator = Accelerator(project_dir="run", log_with=log_with)
    loader = DataLoader(range(15), 3 // accelerator.num_processes)
    model = torch.nn.Linear(1, 1)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.0), loader)

    def log(values):
        accelerator.log(values, accelerator.updates if steps else None)

    def begin():
        start(accelerator, config={"lr": 0.1, "stop": stop})
        accelerator.log({"size": 2}, 0 if steps else None)

    if init == "before":
        begin()
    if load is None:
        accelerator.resume()
    elif load:
        accelerator.dataloader_config.use_stateful_dataloader = True
        accelerator.load_state(load)
    if init == "after":
        begin()
    with suppress(Stop):
        for epoch in accelerator.epochs(2):
            for batch in loader:
                accelerator.backward(model(batch.float()[:, None]).sum())
                optimizer.step()
                values = {"loss": torch.tensor(accelerator.updates * scale + 100 * accelerator.process_index)}
                if not late:
                    log(values)
                if load is None:
                    accelerator.checkpoint(every=each or 3, keep=None)
                elif accelerator.updates % 3 == 0:
                    accelerator.save_state(f"at_{accelerator.updates}")
                if late:
                    log(values)
                if accelerator.updates == stop:
                    raise Stop
            log({"score": np.float32(accelerator.updates / 2), "epoch": epoch})
        accelerator.end_training()
        assert not ("wandb" in (log_with or ()) and sys.modules["wandb"].run)
    accelerator.wait_for_checkpoint()
    accelerator.wait_for_everyone()
    if kill:
        os.kill(os.getpid(), signal.SIGKILL)
    accelerator._checkpointer.close()  # Gives the signals back, and leaves the trackers as a crash would.
    leave()
    return [it.name for it in accelerator.trackers]


WHOLE = {
    "size": [(0, 2)],
    "loss": [(it, it) for it in range(1, 11)],
    "score": [(5, 2.5), (10, 5)],
    "epoch": [(5, 0), (10, 1)],
}


def assert_whole(names):
    assert {name: read(name) for name in names} == {name: [WHOLE] for name in names}


def test_job_killed_on_three_ranks_goes_on_with_the_main_process_values(folder):
    def work():
        os.chdir(folder)
        job(ALL, stop=8, kill=True)

    assert ranks.run(3, work, may_die=True) == [-9] * 3
    assert read("jsonl")[0]["loss"][-1] == (8, 8)
    job(ALL)
    assert_whole(ALL)
    (run,) = mlflow_runs()
    assert (run.info.status, run.data.params) == ("FINISHED", {"lr": "0.1", "stop": "8"})
    assert run.data.tags["resumed_with.stop"] == "None"
    assert json.loads(Path("run/demo/config.json").read_text()) == {"lr": 0.1, "stop": None}


@pytest.mark.parametrize(
    "options",
    [{"init": "after", "late": True}, {"late": True, "steps": False}],
    ids=["resume first", "init first, no step"],
)
def test_resumed_job_has_each_step_once_in_one_run(options):
    for stop in (5, 8, None):
        job(ALL, stop, **options)
    assert_whole(ALL)


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("stop", [3, 5, 10])
def test_files_are_whole_wherever_the_job_stops(stop, late):
    job(FILES, stop, late=late, each=5 if stop % 2 else 3)
    job(FILES, late=late)
    assert_whole(FILES)


@pytest.mark.parametrize("steps", [True, False])
def test_evaluation_after_a_save_on_the_last_batch_is_there_once(steps):
    for stop in (7, None, None):
        job(ALL, stop, each=5, steps=steps)
    assert_whole(ALL)


@pytest.mark.parametrize("init", ["before", "after"])
def test_load_state_goes_on_with_the_run_too(init):
    job(ALL, 8, load=False)
    job(ALL, load="at_3", init=init)
    assert_whole(ALL)


def trainer(log_with):
    accelerator = Accelerator(project_dir="run", log_with=log_with)
    model = torch.nn.Linear(1, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.0))
    return accelerator, lambda: (accelerator.backward(model(torch.ones(1)).sum()), optimizer.step())


def test_evaluating_an_old_checkpoint_keeps_the_later_steps_and_leaves_no_empty_run():
    job(ALL, load=False, late=True)
    accelerator, _ = trainer(ALL)
    accelerator.prepare(DataLoader(range(15), 3))
    start(accelerator)
    accelerator.load_state("at_3")
    accelerator.log({"loss": 3.0}, 3)
    accelerator.log({"test": 1.0}, 11)
    accelerator.end_training()
    for name in ALL:
        assert [{key: sorted(it) for key, it in run.items()} for run in read(name)] == [{**WHOLE, "test": [(11, 1)]}]


def test_job_stopped_before_any_checkpoint_begins_again_and_deletes_nothing():
    job(ALL, 2, scale=7.0)
    job(ALL)
    assert_whole(FILES)
    assert read("wandb") == read("mlflow") == [{"size": [(0, 2)], "loss": [(1, 7), (2, 14)]}, WHOLE]
    old = Path("run/demo/superseded/metrics.jsonl.old").read_text().splitlines()
    assert [json.loads(line).get("loss") for line in old] == [None, 7, 14]


def test_script_that_does_not_resume_gets_new_runs():
    job(["wandb", "mlflow"], 4)
    job(["wandb", "mlflow"], load=False)
    for name in ("wandb", "mlflow"):
        assert sorted(read(name), key=len) == [{"size": [(0, 2)], "loss": WHOLE["loss"][:4]}, WHOLE]
    assert mlflow_runs()[1].data.params["stop"] == "None"


def test_other_values_replace_those_in_files_and_are_reported_where_they_cannot():
    job(ALL, 5)
    with pytest.warns(PacelineWarning, match="'loss' is logged again") as caught:
        job(ALL, scale=2.0)
    assert all(any(name in str(it.message) for it in caught) for name in ("wandb", "mlflow"))
    for name in ALL:
        assert read(name)[0]["loss"] == [(it, it * (1 + (it > (3 if name in FILES else 5)))) for it in range(1, 11)]


def test_checkpoint_taken_before_the_first_log_of_a_resumed_job_still_knows_what_is_ahead():
    names = ["jsonl", "tensorboard", "mlflow"]
    for saves, stop in (((1,), 8), ((2,), 3), ((), 12)):
        accelerator, update = trainer(names)
        accelerator.resume()
        start(accelerator)
        while accelerator.updates < stop:
            update()
            if accelerator.updates % 4 == 0:
                accelerator.log({"loss": 1.0}, accelerator.updates)
            if accelerator.updates in saves:
                accelerator.checkpoint()
        accelerator.end_training()
    assert all(read(name) == [{"loss": [(4, 1), (8, 1), (12, 1)]}] for name in names)


def test_wandb_file_that_a_kill_cut_inside_a_later_block_is_completed():
    text = "x" * 900
    for stop in (60, 65):
        accelerator, update = trainer("wandb")
        accelerator.resume()
        start(accelerator)
        while accelerator.updates < stop:
            update()
            accelerator.log({"a": {"b": accelerator.updates}, "text": text}, accelerator.updates)
            accelerator.checkpoint(every=55)
        accelerator.end_training()
        if stop == 60:
            os.truncate(next(Path("wandb").glob("offline-run-*/*.wandb")), 32768 + 1000)
            assert 10 < len(read("wandb")[0]["a/b"]) < 55
    assert read("wandb") == [{"a/b": [(it, it) for it in range(1, 66)], "text": [(it, text) for it in range(1, 66)]}]


def shown_by_tensorboard():
    return [
        tensorboard_readers.accumulator("run/demo")(),
        tensorboard_readers.plugin_accumulator("run/demo")(),
        tensorboard_readers.data_server("run/demo"),
    ]


@pytest.mark.parametrize(
    ("stops", "options"),
    [((2,), {}), ((5, 8), {}), ((5, 8), {"late": True}), ((7, None), {"each": 5, "late": True})],
    ids=["no checkpoint", "log, save", "save, log", "one key of the saved step comes again"],
)
def test_each_of_tensorboards_readers_shows_each_step_once(stops, options):
    for stop in (*stops, None):
        job("tensorboard", stop, **options)
    assert shown_by_tensorboard() == [WHOLE] * 3


def test_keys_that_count_in_different_units_are_each_whole_in_tensorboard():
    for stop in (7, 8):
        accelerator, update = trainer("tensorboard")
        accelerator.resume()
        start(accelerator)
        while accelerator.updates < stop:
            update()
            accelerator.log({"loss": stop}, accelerator.updates)
            if accelerator.updates % 2 == 0:
                accelerator.log({"by epoch": stop}, accelerator.updates // 2)
            accelerator.checkpoint(every=5)
        accelerator.end_training()
    loss = [(step, 7 if step <= 5 else 8) for step in range(1, 9)]
    assert shown_by_tensorboard() == [{"loss": loss, "by epoch": [(1, 7), (2, 7), (3, 8), (4, 8)]}] * 3


@pytest.mark.parametrize("stop", [2, 8], ids=["no checkpoint", "checkpoint"])
@pytest.mark.parametrize("reader", [tensorboard_readers.accumulator, tensorboard_readers.plugin_accumulator])
def test_running_tensorboard_drops_the_steps_that_come_again(reader, stop):
    job("tensorboard", stop)
    read_on = reader("run/demo")
    assert read_on()["loss"] == WHOLE["loss"][:stop]
    job("tensorboard")
    assert read_on() == WHOLE


def test_new_event_file_is_read_after_those_of_the_same_second():
    Path("run/demo").mkdir(parents=True)
    earlier = Path(f"run/demo/events.out.tfevents.{int(time.time())}.~last-of-all-hosts.1.0")
    earlier.touch()
    job("tensorboard", load=False)
    assert min(path for path in earlier.parent.glob("events.*") if b"loss" in path.read_bytes()) > earlier


def test_half_written_last_records_are_passed_over():
    job(FILES, 5)
    for path in (Path("run/demo/metrics.jsonl"), *Path("run/demo").glob("events.*")):
        os.truncate(path, path.stat().st_size - 9 * (path.stat().st_size > 200))
    job(FILES)
    assert_whole(FILES)


def test_edited_jsonl_file_keeps_its_lines():
    job("jsonl", 3)
    path = Path("run/demo/metrics.jsonl")
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n").rstrip())
    job("jsonl")
    assert_whole(["jsonl"])


def test_checkpoint_without_trackers_loads_and_a_job_without_them_passes_their_runs_on():
    job(None, 3)
    job("mlflow", 6, init="after")
    job(None, 9)
    job("mlflow")
    assert [run["loss"] for run in read("mlflow")] == [[(4, 4), (5, 5), (6, 6), (10, 10)]]


def test_mlflow_run_that_is_gone_is_reported():
    import mlflow

    job("mlflow", 4)
    mlflow.delete_run(mlflow_runs()[0].info.run_id)
    with pytest.warns(PacelineWarning, match="a new one begins"):
        job("mlflow")
    assert [run["loss"] for run in read("mlflow")] == [WHOLE["loss"][3:]]


def test_mlflow_experiment_that_is_deleted_gets_a_successor():
    import mlflow

    job("mlflow", 4)
    mlflow.delete_experiment(mlflow_runs()[0].info.experiment_id)
    with pytest.warns(PacelineWarning, match="a new one begins|is deleted"):
        job("mlflow")
    assert len(mlflow.search_runs(search_all_experiments=True, output_format="list")) == 1


def test_mlflow_run_goes_on_while_the_script_has_chosen_another_experiment(monkeypatch):
    import mlflow

    monkeypatch.setattr(mlflow.tracking.fluent, "_active_experiment_id", None)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "")
    mlflow.set_experiment("mine")
    job("mlflow", 4)
    job("mlflow")
    assert [run["loss"] for run in read("mlflow")] == [WHOLE["loss"]]


def test_wandb_run_that_cannot_be_opened_gets_a_successor(monkeypatch):
    import wandb

    def init(open_run=wandb.init, **options):
        if "id" in options:
            raise wandb.errors.CommError("previously created and deleted")
        return open_run(**options)

    job("wandb", 4)
    monkeypatch.setattr(wandb, "init", init)
    with pytest.warns(PacelineWarning, match="a new one begins") as caught:
        job("wandb")
    assert sum("a new one begins" in str(warning.message) for warning in caught) == 1
    assert WHOLE["loss"][3:] in [run["loss"] for run in read("wandb")]


@pytest.mark.parametrize("name", ["jsonl", "tensorboard", "mlflow"])
def test_run_that_is_deleted_during_training_gets_a_successor(folder, name):
    accelerator = Accelerator(project_dir=folder / "project", log_with=name)
    accelerator.init_trackers("demo")
    accelerator.log({"loss": 1.0}, step=1)
    if name == "mlflow":
        import mlflow

        mlflow.delete_run(mlflow.active_run().info.run_id)
    else:
        shutil.rmtree(folder / "project/demo")
    with pytest.warns(PacelineWarning, match="a new one begins"):
        accelerator.log({"loss": 2.0}, step=2)
    accelerator.checkpoint()
    accelerator.end_training()


def test_trackers_may_be_started_on_the_main_rank_alone(folder):
    def work():
        accelerator = Accelerator(project_dir=folder, log_with="jsonl")
        if accelerator.is_main_process:
            accelerator.init_trackers("demo")
        accelerator.log({"loss": 1.0}, step=1)
        accelerator.end_training()

    ranks.run(2, work)
    assert [json.loads(file.read_text())["loss"] for file in folder.rglob("*.jsonl")] == [1.0]


def test_tensors_arrays_text_and_nested_values_are_stored():
    accelerator = Accelerator(project_dir="run", log_with="all")
    start(accelerator, config={"path": Path("data"), "layers": [1, 2], "adam": {"beta": np.float64(0.5)}, "no": None})
    numbers = {
        "grad": torch.ones(1, requires_grad=True) * 2,
        "half": torch.tensor(2, dtype=torch.bfloat16),
        "int": np.int64(2),
        "array": np.array([2.0]),
        "step": 2,
    }
    accelerator.log({**numbers, "nan": math.nan, "group": {"a": torch.tensor(3)}}, torch.tensor(7))
    with pytest.warns(PacelineWarning, match="mlflow cannot store '(text|row)'"):
        accelerator.log({"text": "größe\n", "row": torch.arange(3, dtype=torch.bfloat16)}, np.int32(8))
    accelerator.end_training()
    for name in ALL:
        (run,) = read(name)
        assert {key: run[key] for key in numbers} == {key: [(7, 2)] for key in numbers}
        assert math.isnan(run["nan"][0][1])
    (run,) = read("jsonl")
    assert (run["text"], run["row"], run["group"]) == ([(8, "größe\n")], [(8, [0, 1, 2])], [(7, {"a": 3})])
    assert read("mlflow")[0]["group/a"] == read("wandb")[0]["group/a"] == [(7, 3)]
    assert events("run/demo/group_a").Scalars("group")[0].value == 3
    assert events().Histograms("row")[0].histogram_value.sum == 3
    assert events().Tensors("text/text_summary")[0].tensor_proto.string_val == ["größe\n".encode()]
    assert events("run/demo/hparams").PluginTagToContent("hparams")
    assert mlflow_runs()[0].data.params == {"path": "data", "layers": "[1, 2]", "adam/beta": "0.5", "no": "None"}


def test_log_without_a_step_loses_nothing():
    accelerator = Accelerator(project_dir="run", log_with=ALL)
    start(accelerator)
    for values, step in [({"a": 0}, None), ({"a": 1}, None), ({"b": 2}, None), ({"a": 3}, 9), ({"b": 4}, None)]:
        accelerator.log(values, step)
    accelerator.end_training()
    assert all(read(name) == [{"a": [(0, 0), (1, 1), (9, 3)], "b": [(1, 2), (9, 4)]}] for name in ALL)


def test_libraries_own_objects_and_calls_work_beside_the_trackers():
    import mlflow
    import wandb

    accelerator = Accelerator(project_dir="run", log_with=ALL)
    accelerator.init_trackers(
        "demo", Namespace(lr=1), {"wandb": {"name": "w", "id": "mine", "dir": os.getcwd()}, "mlflow": {"run_name": "m"}}
    )
    assert accelerator.get_tracker("wandb", unwrap=True) is wandb.run
    assert (wandb.run.project, wandb.run.name, wandb.run.id, wandb.config.lr) == ("demo", "w", "mine", 1)
    assert accelerator.get_tracker("mlflow", unwrap=True).info.run_name == mlflow.active_run().info.run_name == "m"
    wandb.log({"own": 1})
    accelerator.log({"ours": 1})
    pictures = np.zeros((2, 8, 8, 3), np.uint8)
    accelerator.get_tracker("tensorboard").log_images({"last": list(pictures), "first": torch.ones(2, 3, 8, 8)}, 1)
    accelerator.get_tracker("tensorboard").writer.add_scalar("own", 1, 1)
    accelerator.get_tracker("wandb").log_images({"pictures": list(pictures)}, 2)
    accelerator.get_tracker("wandb").log_table("table", ["a"], [[1], [2]], step=2)
    accelerator.get_tracker("mlflow").log_artifact("run/demo/config.json")
    leave()
    accelerator.end_training()
    (run,) = read("wandb")
    assert [run[key] for key in ("own", "ours", "pictures/count", "table/nrows")] == [[(0, 1)], [(1, 1)]] + [
        [(2, 2)]
    ] * 2
    assert [(events().Images(tag)[0].height, events().Images(tag)[0].width) for tag in ("last", "first")] == [
        (8, 16)
    ] * 2
    assert read("tensorboard")[0]["own"] == [(1, 1)]
    assert [it.path for it in mlflow.MlflowClient().list_artifacts(mlflow_runs()[0].info.run_id)] == ["config.json"]


class Notebook(GeneralTracker):
    name, requires_logging_directory = "notebook", False

    def __init__(self, everywhere=False):
        super().__init__()
        self.calls, self.main_process_only, self.file = [], not everywhere, sys.stdin

    @property
    def tracker(self):
        return self.calls

    def start(self):
        self.calls.append("start")

    def store_init_configuration(self, values):
        self.calls.append(values)

    def log(self, values, step=None, **kwargs):
        self.calls.append((values, step, kwargs))
        random.random(), np.random.rand(), torch.rand(1)

    @on_main_process
    def note(self):
        return "noted"

    def finish(self):
        self.calls.append("finish")


def test_own_tracker_runs_on_the_main_process_unless_it_says_otherwise(folder):
    def work():
        main, every = Notebook(), Notebook(everywhere=True)
        every.name = "every"
        accelerator = Accelerator(project_dir=folder / "run", log_with=[main, "jsonl", every, main])
        accelerator.init_trackers("demo", {"lr": 1})
        accelerator.log({"a": 1}, log_kwargs={"notebook": {"colour": "red"}})
        accelerator.get_tracker("jsonl").log({"rank": accelerator.process_index}, 1)
        with accelerator.profile(ProfileKwargs(output_trace_dir=folder / "traces")):
            torch.ones(2) @ torch.ones(2)
        accelerator.end_training()
        accelerator.end_training()
        return main.calls, every.calls, main.note(), every.note(), len(accelerator.trackers)

    def calls(**options):
        return ["start", {"lr": 1}, ({"a": 1}, None, options), "finish"]

    others = ([], calls(), None, "noted", 1)
    assert ranks.run(3, work) == [(calls(colour="red"), calls(), "noted", "noted", 3), others, others]
    assert read("jsonl") == [{"a": [(0, 1)], "rank": [(1, 0)]}]
    assert all("aten::matmul" in Path(f"traces/profile_{rank}.json").read_text() for rank in range(3))


def test_trackers_leave_the_global_generators_alone():
    def state():
        return (
            random.getstate(),
            np.random.get_state()[1].tobytes(),
            np.random.get_state()[2],
            bytes(torch.get_rng_state()),
        )

    accelerator, before = Accelerator(project_dir="run", log_with=["all", Notebook()]), state()
    start(accelerator, config={"lr": 1})
    accelerator.log({"a": 1})
    accelerator.checkpoint()
    accelerator.resume()
    accelerator.end_training()
    assert len(accelerator.trackers) == 5 and state() == before


def test_pickle_logs_to_the_same_runs_and_a_clone_starts_its_own():
    accelerator = Accelerator(project_dir="run", log_with=[*ALL, Notebook()])
    start(accelerator)
    accelerator.log({"a": 1}, 1)
    copy, fresh = pickle.loads(pickle.dumps(accelerator)), accelerator.__sklearn_clone__()
    accelerator.end_training()
    with pytest.warns(PacelineWarning, match="lacks the trackers.*notebook"):
        copy.log({"a": 2}, 2)
    copy.end_training()
    assert all(read(name) == [{"a": [(1, 1), (2, 2)]}] for name in ALL)
    assert (fresh.trackers, fresh.log_with) == ([], accelerator.log_with)


def test_pickle_from_before_trackers_existed_works():
    stored = (Path(__file__).parents[1] / "stored/job.pickle").read_bytes()
    assert b"Trackers" not in stored and b"ProfileKwargs" not in stored
    copy = pickle.loads(stored).accelerator
    copy.log({"a": 1})
    with copy.profile():
        copy.load_state(copy.save_state("saved"))
    assert copy.trackers == copy.log_with == []


def test_verify_writes_to_none_of_the_real_runs(folder, monkeypatch):
    import mlflow

    plan = {"folder": str(folder / "scratch"), "last": 100, "save_at": 4}
    (folder / "scratch").mkdir()
    monkeypatch.setattr(os, "environ", {**os.environ, "PACELINE_VERIFY": json.dumps(plan)})
    own = Notebook()

    def script():
        assert job([*ALL, own, JSONLinesTracker("given", "elsewhere")]) == [*ALL, "jsonl"]
        accelerator, update = trainer("wandb")
        start(accelerator)
        summary = accelerator.get_tracker("wandb", unwrap=True).summary
        with accelerator.profile(ProfileKwargs(output_trace_dir="traces")):
            update()
        summary["best"] = 1

    try:
        with ThreadPoolExecutor(1) as thread:  # Verify looks at the variables of all callers, and pytest has many.
            thread.submit(script).result()
    finally:
        mlflow.set_tracking_uri(None)
    assert os.listdir() == ["scratch"] and own.calls == []


def test_second_init_trackers_begins_other_runs():
    accelerator = Accelerator(project_dir="run", log_with=["mlflow", "wandb"])
    accelerator.resume()
    for fold in range(2):
        start(accelerator)
        accelerator.log({"fold": fold})
    accelerator.end_training()
    assert read("mlflow") == read("wandb") == [{"fold": [(0, 0)]}, {"fold": [(0, 1)]}]


def test_tracker_that_is_not_installed_is_an_error_unless_all_is_asked_for(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ConfigurationError, match="pip install wandb"):
        Accelerator(log_with="wandb")
    assert Accelerator(project_dir="run", log_with=["all", "JSONL"]).log_with == ["jsonl", "tensorboard", "mlflow"]
    with pytest.warns(PacelineWarning, match="needs a directory"):
        assert Accelerator(log_with=LoggerType.ALL).log_with == ["mlflow"]


@pytest.mark.parametrize("name", ["aim", "trackio", "comet_ml", "clearml", "dvclive", "swanlab"])
def test_accelerates_other_trackers_are_refused_by_name(name):
    with pytest.raises(UnsupportedError, match=name):
        Accelerator(log_with=[LoggerType(name)])


def started(log_with="jsonl", **options):
    accelerator = Accelerator(project_dir="run", log_with=log_with)
    accelerator.init_trackers("demo", **options)
    return accelerator


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Accelerator(log_with="board"), "log_with='board'.*all, jsonl, tensorboard"),
        (lambda: Accelerator(log_with="tensorboard"), "project_dir"),
        (lambda: Accelerator(log_with=Notebook), "instance"),
        (lambda: GeneralTracker(), "lacks name, requires_logging_directory, tracker"),
        (lambda: JSONLinesTracker("demo", "s3://bucket"), "local directory"),
        (lambda: started(config=[1]), "config is a list"),
        (lambda: started(init_kwargs={"name": "x"}), r"init_kwargs\['name'\] is not a dict"),
        (lambda: started("mlflow", init_kwargs={"mlflow": {"nam": "x"}}), "init_kwargs for mlflow.*nam"),
        (lambda: started().log(0.5), "values is a float"),
        (lambda: started().log({1: 1}), "key 1"),
        (lambda: started().log({"_step": 1}), "_step"),
        (lambda: started().log({"a": 1}, 0.5), r"step=0\.5"),
        (lambda: started().get_tracker("wandb"), "no tracker 'wandb'.*jsonl"),
        (lambda: ProfileKwargs(activities=["gpu"]), "activities='gpu'.*cuda"),
        (lambda: ProfileKwargs(schedule_option={"wait": 1}), "needs wait, warmup and active"),
    ],
)
def test_bad_argument_is_named(call, message):
    with pytest.raises(ConfigurationError, match=message):
        call()


def test_log_before_init_trackers_warns():
    with pytest.warns(PacelineWarning, match="before init_trackers"):
        Accelerator(project_dir="run", log_with="jsonl").log({"a": 1})
