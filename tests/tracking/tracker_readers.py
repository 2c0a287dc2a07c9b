"""What the trackers have stored. `read` gives, for each run, the steps and values of each key."""

import json
import struct
from collections import defaultdict
from pathlib import Path


def series(triples):
    found = defaultdict(list)
    for key, step, value in triples:
        found[key].append((step, value))
    return dict(found)


def read_jsonl():
    rows = [json.loads(line) for line in Path("run/demo/metrics.jsonl").read_text().splitlines()]
    return [series((key, row["_step"], row[key]) for row in rows for key in row if key[0] != "_")]


def events(path="run/demo"):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(path, {"scalars": 0}, purge_orphaned_data=False).Reload()


def read_tensorboard():
    found = events()
    return [{tag: sorted((it.step, it.value) for it in found.Scalars(tag)) for tag in found.Tags()["scalars"]}]


def mlflow_runs():
    import mlflow

    return mlflow.search_runs(search_all_experiments=True, order_by=["start_time"], output_format="list")


def read_mlflow():
    import mlflow

    history = mlflow.MlflowClient().get_metric_history
    return [
        {key: [(it.step, it.value) for it in history(run.info.run_id, key)] for key in run.data.metrics}
        for run in mlflow_runs()
    ]


def wandb_records(path):
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, message = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        size, kind = struct.unpack_from("<HB", data, at + 4)
        message, at = message + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4) and at <= len(data):
            yield Record.FromString(message)
            message = b""
        at += -at % 32768 if -at % 32768 < 7 else 0


def read_wandb():
    runs = defaultdict(list)
    for path in sorted(Path("wandb").glob("offline-run-*/*.wandb"), key=lambda it: it.stat().st_mtime_ns):
        runs[path.name] += [
            ("/".join(item.nested_key), record.history.step.num, json.loads(item.value_json))
            for record in wandb_records(path)
            for item in record.history.item
            if item.nested_key[0][0] != "_"
        ]
    return [series(it) for it in runs.values()]


def read(name):
    return globals()[f"read_{name}"]()
