"""`paceline report`, and the history behind it. The oracles are planted delays and faults."""

import functools
import json
import logging
import os
import shutil
import signal
import subprocess
import time
from html.parser import HTMLParser
from pathlib import Path

import failing
import launches
import pytest
import ranks
import torch
import torch.distributed as dist
import trainers
from failing import Fault
from torch.utils.data import DataLoader

from paceline import Accelerator, PartialState
from paceline.cli.main import main
from paceline.history import advice, log, story, wording
from paceline.history.writer import HistoryWriter

STORED = Path(__file__).parents[1] / "stored" / "history-v1"
HOSTILE = "</h3><script>document.title='ran'</script><img src=x onerror=alert(1)> $\\frac{$ \x1b[2J é"


class Delay:
    """Sleeps, and adds up how long that took."""

    def __init__(self, seconds=0.0):
        self.seconds = seconds
        self.total = 0.0

    def __call__(self):
        start = time.perf_counter()
        time.sleep(self.seconds)
        self.total += time.perf_counter() - start

    def state_dict(self):
        self()
        return {}

    def load_state_dict(self, state):
        pass


class Rows(torch.utils.data.Dataset):
    def __init__(self, delay):
        self.delay = delay

    def __len__(self):
        return 60

    def __getitem__(self, index):
        self.delay()
        return torch.ones(2)


def train(project, updates=12, every=4, reading=0.0, computing=0.0, saving=0.0, after=None, device="cpu", **settings):
    """Returns the seconds that the delays took."""
    delays = {"data": Delay(reading), "computing": Delay(computing), "saving": Delay(saving)}
    accelerator = Accelerator(project_dir=project, cpu=device == "cpu", **settings)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(Rows(delays["data"]), 2))
    accelerator.register_for_checkpointing(delays["saving"])
    accelerator.resume()
    for batch in accelerator.steps(loader, updates):
        with accelerator.accumulate(model):
            delays["computing"]()
            loss = model(batch).square().mean()
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        accelerator.log({"loss": loss.detach(), "update": accelerator.updates})
        accelerator.checkpoint(every=every)
        if after is not None:
            after(accelerator)
    accelerator.end_training()
    return {name: delay.total for name, delay in delays.items()}


@pytest.fixture
def told(capsys):
    def tell(project):
        capsys.readouterr()
        assert main(["report", "--json", str(project)]) == 0
        return json.loads(capsys.readouterr().out)

    return tell


def test_each_planted_delay_is_in_its_share(tmp_path, told):
    planted = train(tmp_path, reading=0.02, computing=0.03, saving=0.1)
    report = told(tmp_path)
    for name, seconds in planted.items():  # The shares add up to 1, so none can have another's delay.
        assert report["shares"][name] * report["seconds"] >= seconds - 0.001
    assert sum(report["shares"].values()) == pytest.approx(1)
    assert (report["shares"]["waiting"], report["shares"]["restarting"], report["slowest"]) == (0, 0, None)
    assert report["samples_per_second"] == pytest.approx(24 / report["seconds"])
    assert report["goodput"] == pytest.approx(1 - report["shares"]["saving"])
    assert [save["update"] for save in report["saves"]] == [4, 8, 12]
    assert report["metrics"]["update"] == [[update, update] for update in range(1, 13)]
    assert "num_workers=0. Try more workers" in report["advice"][0]


@pytest.mark.parametrize("settings", [{}, {"reproducible": True, "global_batch_size": 6}], ids=["DDP", "reproducible"])
def test_slow_rank_is_named_and_the_others_wait(tmp_path, told, settings):
    def job():
        train(tmp_path, updates=8, every=100, computing=0.25 * (PartialState().process_index == 1), **settings)

    ranks.run(3, job)
    report = told(tmp_path)
    assert report["slowest"]["rank"] == 1 and report["attempts"][0]["samples"] == 48
    assert 0.4 < report["shares"]["waiting"] < 0.8  # Two of three ranks wait nearly all of the time.
    assert any("Rank 1 takes" in sentence for sentence in report["advice"])


def test_history_adds_no_collective(tmp_path):
    def job(keeps):
        from paceline.core import torch_private
        from paceline.history.meter import Meter

        if not keeps:
            Meter.keep_history = lambda *_: None
        train(tmp_path / str(keeps))
        return torch_private.sequence_number(dist.group.WORLD)

    assert ranks.run(2, job, True) == ranks.run(2, job, False)
    assert log.read(str(tmp_path / "True")) and not log.read(str(tmp_path / "False"))


def test_each_stop_has_its_cause_and_its_cost_in_a_bucket(tmp_path, bucket, told):
    faults = [Fault(4, 1, "backward", "raise"), Fault(14, 2, "backward")]
    done = failing.run(tmp_path, 3, faults, on_failure=False, project=bucket)
    report = told(bucket)
    first, second, third = report["attempts"]
    assert (first["stop"], first["cause"]) == ("exception", "KeyError on process 1: 'planted'")
    assert (second["stop"], second["cause"]) == ("failure", "process 2 was ended by SIGKILL")
    assert [one["updates_lost"] for one in report["attempts"]] == [3, 13 - done.resumed[2], None]
    assert (third["stop"], report["updates"], report["running"]) == ("finished", 26, False)
    assert 0 < report["goodput"] < 1 - report["shares"]["restarting"] < 1
    assert any("on_failure=True" in sentence for sentence in report["advice"])


def test_run_is_told_while_it_runs_and_after_a_kill_in_mid_line(tmp_path, told):
    def die(accelerator):
        if accelerator.updates == 71:
            accelerator.best_checkpoint  # noqa: B018  (It waits for the save.)
            os.kill(os.getpid(), signal.SIGKILL)

    ranks.run(1, functools.partial(train, tmp_path, 80, every=50, after=die), may_die=True)
    (file,) = (tmp_path / log.FOLDER).glob("*.log")
    file.write_bytes(file.read_bytes()[:-9])
    assert [(one["stop"], one["last_update"]) for one in told(tmp_path)["attempts"]] == [("killed", 71)]
    live = []
    train(tmp_path, 80, after=lambda accelerator: accelerator.updates == 60 and live.append(told(tmp_path)))
    assert (live[0]["running"], live[0]["updates"], live[0]["attempts"][0]["updates_lost"]) == (True, 60, 21)
    assert not told(tmp_path)["running"]


def test_signal_is_no_failure(tmp_path, told):
    def signalled(accelerator):
        if accelerator.updates == 5:
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(SystemExit):
        train(tmp_path, after=signalled)
    train(tmp_path)
    assert [(one["stop"], one["updates_lost"]) for one in told(tmp_path)["attempts"]] == [
        ("signal", 0),
        ("finished", None),
    ]


@pytest.mark.parametrize("rank", [0, 2])
def test_launcher_names_the_dead_process_also_if_it_does_not_restart(tmp_path, told, rank):
    settings = json.dumps({"faults": [Fault(4, rank, "backward")], "on_failure": False})
    done = launches.run("launch", "--num_processes=3", failing.__file__, tmp_path, settings, forking=True)
    assert done.returncode == 137
    assert told(tmp_path)["attempts"][0]["cause"] == f"process {rank} was ended by SIGKILL"


@pytest.mark.parametrize(("goes_on", "stops"), [(False, ["finished"]), (True, ["loaded", "finished"])])
def test_load_ends_an_attempt_only_if_training_goes_on(tmp_path, told, goes_on, stops):
    accelerator = Accelerator(project_dir=tmp_path)
    model = torch.nn.Linear(2, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01))

    def make_updates(count):
        for _ in range(count):
            accelerator.backward(model(torch.ones(2)).sum())
            optimizer.step()
            optimizer.zero_grad()
            accelerator.checkpoint(every=4)

    make_updates(6)
    accelerator.resume()
    make_updates(3 * goes_on)
    accelerator.end_training()
    attempts = told(tmp_path)["attempts"]
    assert [one["stop"] for one in attempts] == stops and attempts[0]["last_update"] == 6


def test_silent_job_is_told_from_a_slow_one():
    def at(now, seconds_per_update):
        tip = log.Totals(5 * seconds_per_update, 5, 0, 5 * seconds_per_update, 0, 0, 0, 0)
        attempt = log.AttemptLog({"time": 0.0, "update": 0, "processes": 1}, tip=tip)
        told = story.tell([attempt], is_running=True, now=tip.time + now)
        return dict(wording.summary(told))["state"], "--hang_limit" in "".join(advice.advise(told))

    assert at(50, 0.1) == ("running, but with no update for 50.0 s", True)
    assert at(5, 0.1) == at(50, 20) == ("running", False)


def test_advice_fits_what_the_run_did_already():
    """Rank 1 loads for four times as long as it computes, and the launcher has restarted the job."""
    shares = {"data": 0.4, "waiting": 0.4, "saving": 0, "slowest_data": 0.79, "slowest_busy": 1, "others_busy": 0.2}
    progress = [{"totals": [10.0, 100, 0, 10.0, 0, 8, 0, 0], "ranks": {"slowest": 1, **shares}}]
    saves = [{"time": 1.0, "update": update, "seconds": 0.0, "kind": "checkpoint"} for update in (20, 40, 60, 67)]
    start = {"time": 0.0, "update": 0, "processes": 2, "workers": 0}
    again = start | {"time": 20.0, "update": 100, "after": "process 1 died."}
    told = story.tell([log.AttemptLog(start, progress, saves), log.AttemptLog(again)], is_running=True)
    advised = " ".join(advice.advise(told))
    assert "more workers: 4," in advised and "--standby_imports" in advised and "--max_restarts" not in advised
    assert told.save_interval == 20


def test_million_updates_leave_a_small_log(tmp_path, told):
    metrics = {}
    totals = [(1.0, 0, 0, 0.0, 0.0, 0.0, 0.0, 0)]
    writer = HistoryWriter(PartialState(cpu=True)._runtime, str(tmp_path), lambda: totals[0], metrics, trains=True)
    writer.start(1.0, 0, 0)
    for update in range(1, 1_000_001):
        totals[0] = (1.0 + update, update, 8 * update, update, 0.0, 0.0, 0.0, update // 10)
        metrics["loss"] = update, 1 / update
        writer.note_update(totals[0])
        if update % 10 == 0:
            writer.note_save(update, 0.5, "checkpoint")
    writer.close("finished")
    assert sum(file.stat().st_size for file in (tmp_path / log.FOLDER).iterdir()) < 200_000
    report = told(tmp_path)
    assert (report["updates"], report["samples_per_second"], report["attempts"][0]["saves"]) == (10**6, 8, 10**5)


def test_trainer_keeps_a_history(tmp_path, told):
    def job():
        trainer = trainers.build(tmp_path, save_steps=4)
        trainer.train()
        return [[entry["step"], entry["loss"]] for entry in trainer.state.log_history if "loss" in entry]

    (losses,) = ranks.run(1, job)
    report = told(tmp_path)
    assert (report["updates"], report["attempts"][0]["stop"], report["metrics"]["loss"]) == (9, "finished", losses)
    assert [save["update"] for save in report["saves"]] == [4, 8, 9] and report["samples_per_second"] > 0


def test_training_goes_on_where_the_history_cannot_be_written(tmp_path, caplog):
    (tmp_path / log.FOLDER).write_text("in the way")
    with caplog.at_level(logging.WARNING, "paceline"):
        train(tmp_path)
    assert caplog.text.count("is not written in full") == 1 and (tmp_path / "checkpoints" / "checkpoint_2").exists()


def test_interval_follows_from_the_cost_of_a_save_and_the_rate_of_failures():
    """Saves of 2 s and a failure every 10,000 s make 200 s the best interval, by Young's rule."""

    def attempt(start, first, stops):
        totals = log.Totals(start + 10_000, first + 9_990, 0, 10_000, 0, 0, 10, 5)
        return log.AttemptLog({"time": start, "update": first, "processes": 1}, stops=stops, tip=totals)

    logs = [attempt(0.0, 0, []), attempt(10_001.0, 8_000, []), attempt(20_002.0, 16_000, [])]
    logs.append(log.AttemptLog({"time": 30_003.0, "update": 24_000, "processes": 1}))
    (sentence,) = advice.advise(story.tell(logs, is_running=True))
    assert "every=200, not about 1,998" in sentence


def test_stored_history_is_read(told, capsys):
    report = told(STORED)
    assert [(one["stop"], one["last_update"]) for one in report["attempts"]] == [
        ("exception", 3),
        ("failure", 13),
        ("finished", 26),
    ]
    assert main(["report", str(STORED)]) == 0
    assert "process 2 was ended by SIGKILL; 5 updates lost" in capsys.readouterr().out


def test_missing_or_newer_history_is_refused_with_the_cause(tmp_path, capsys):
    assert main(["report", str(tmp_path / "none")]) == 2 and "does not exist" in capsys.readouterr().err
    assert main(["report", str(tmp_path)]) == 2 and "has no history" in capsys.readouterr().err
    assert main(["report", str(STORED), "--html", str(tmp_path)]) == 2 and "is a folder" in capsys.readouterr().err
    (tmp_path / log.FOLDER).mkdir()
    (tmp_path / log.FOLDER / "0a-0.log").write_text('{"version": 2, "event": "start"}\n')
    assert main(["report", str(tmp_path)]) == 2 and "Upgrade Paceline" in capsys.readouterr().err


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("reader", ["parser", "browser"])
def test_page_stands_alone_and_users_text_stays_text(tmp_path, capsys, reader):
    if reader == "browser" and not shutil.which("chromium"):
        pytest.skip("needs chromium")
    project = tmp_path / "<b>run\x1b"
    train(
        project, after=lambda accelerator: accelerator.log({HOSTILE: float("nan") if accelerator.updates == 3 else 1})
    )
    assert main(["report", str(project), "--html", str(tmp_path / "page.html")]) == 0
    assert "\x1b" not in capsys.readouterr().out
    html = (tmp_path / "page.html").read_text()
    if reader == "browser":
        flags = "--headless", "--no-sandbox", "--disable-background-networking", f"--user-data-dir={tmp_path}/profile"
        command = ["chromium", *flags, "--dump-dom", (tmp_path / "page.html").as_uri()]
        html = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    page = Page(html)
    assert page.tags.count("svg") == 4 and not {"script", "img", "b", "link"} & set(page.tags)
    assert all(link.startswith("#") for link in page.links)
    assert HOSTILE.replace("\x1b", "\\x1b") in page.text and "<b>run" in page.text


@pytest.mark.gpu
def test_history_makes_the_loop_wait_for_no_device(tmp_path, told):
    def forbid_waits(accelerator):
        torch.cuda.set_sync_debug_mode("warn" if accelerator.updates < 12 else "default")

    with pytest.warns() as caught:  # Sending a batch from pageable memory is one.
        train(tmp_path, every=100, after=forbid_waits, device="cuda")
    assert not [one for one in caught if one.filename.endswith("meter.py")]
    assert len(told(tmp_path)["metrics"]["loss"]) == 12
