"""MLflow, on whichever store its own settings name."""

import importlib
import json
import os
import time
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Any

from paceline.config import environment
from paceline.config.options import StrPath
from paceline.core.errors import ConfigurationError, TrackingWarning, warn
from paceline.tracking.already_logged import AlreadyLogged
from paceline.tracking.builtin import BuiltInTracker, RunPosition
from paceline.tracking.general import on_main_process
from paceline.tracking.values import flatten, warn_left_out


def _mlflow() -> Any:
    return importlib.import_module("mlflow")


class MLflowTracker(BuiltInTracker):
    """Logs to a run of an MLflow experiment, on the main rank. `log_with="mlflow"` makes one.

    The store is the one that MLflow's own settings name, such as MLFLOW_TRACKING_URI. `tracker` and `active_run` are
    the run. It needs the package `mlflow`. An environment variable that is named below takes precedence.

    Args:
        experiment_name: The experiment, which is made if it does not exist: MLFLOW_EXPERIMENT_NAME, or "Default".
        logging_dir: Where a new experiment keeps its artifacts, as a path or a URI.
        run_id: An existing run to log to, whichever one a checkpoint names: MLFLOW_RUN_ID.
        tags: The run's tags, as a dict or as JSON: MLFLOW_TAGS.
        nested_run: Start the run inside the one that is active: MLFLOW_NESTED_RUN.
        run_name: The run's name. By default MLflow makes one up.
        description: The run's description.

    Raises:
        ConfigurationError: The tags are text that is not JSON.
    """

    name = "mlflow"
    requires_logging_directory = False
    _package = "mlflow"
    _PICKLED = (*BuiltInTracker._PICKLED, "experiment_name", "logging_dir", "_options", "_pinned", "_new")
    _ahead: AlreadyLogged | None

    def __init__(
        self,
        experiment_name: str | None = None,
        logging_dir: StrPath | None = None,
        run_id: str | None = None,
        tags: dict[str, Any] | str | None = None,
        nested_run: bool | None = False,
        run_name: str | None = None,
        description: str | None = None,
    ) -> None:
        self.experiment_name = environment.text("MLFLOW_EXPERIMENT_NAME") or experiment_name or "Default"
        self.logging_dir = logging_dir
        self._run_id = environment.text("MLFLOW_RUN_ID") or run_id
        self._pinned = self._run_id is not None
        self._new = False
        if environment.text("MLFLOW_NESTED_RUN"):
            nested_run = environment.switch("MLFLOW_NESTED_RUN")
        tags = _tags(environment.text("MLFLOW_TAGS") or tags)
        self._options = {"tags": tags, "nested": bool(nested_run), "run_name": run_name, "description": description}

    @property
    def active_run(self) -> Any:
        """MLflow's run, or None on a rank that does not log."""
        return self.tracker

    @on_main_process
    def log_figure(self, figure: Any, artifact_file: str, **save_kwargs: Any) -> None:
        """Store a figure as an artifact of the run. On other ranks than the main one it does nothing.

        Args:
            figure: A matplotlib or plotly figure.
            artifact_file: Its path among the artifacts. The suffix chooses the format.
            **save_kwargs: Passed to `MlflowClient.log_figure`.
        """
        self._client().log_figure(self._run_id, figure, artifact_file, **save_kwargs)

    @on_main_process
    def log_artifacts(self, local_dir: str, artifact_path: str | None = None) -> None:
        """Store what a directory holds as artifacts of the run. On other ranks than the main one it does nothing.

        Args:
            local_dir: The directory.
            artifact_path: The folder among the artifacts that it goes to. By default, the top.
        """
        self._client().log_artifacts(self._run_id, local_dir, artifact_path)

    @on_main_process
    def log_artifact(self, local_path: str, artifact_path: str | None = None) -> None:
        """Store a file as an artifact of the run. On other ranks than the main one it does nothing.

        Args:
            local_path: The file.
            artifact_path: The folder among the artifacts that it goes to. By default, the top.
        """
        self._client().log_artifact(self._run_id, local_path, artifact_path)

    def _client(self) -> Any:
        self.start()
        return _mlflow().MlflowClient()

    def _is_pinned(self) -> bool:
        return self._pinned

    def _is_new(self) -> bool:
        return self._new

    def _open(self) -> Any:
        mlflow = _mlflow()
        if self._scratch is not None:  # The script's own calls of MLflow go there too.
            environment.update({"MLFLOW_ALLOW_FILE_STORE": "true", "MLFLOW_RUN_ID": "", "MLFLOW_EXPERIMENT_ID": ""})
            mlflow.set_tracking_uri((self._scratch / "store").as_uri())
            self._run_id = None
            self._pinned = False
            self.logging_dir = None
        if self._run_id and not self._pinned and not self._exists():
            self._give_up_run(
                f"MLflow run {self._run_id} is not at {mlflow.get_tracking_uri()}, so a new one begins. To go on with "
                "it, restore it, or set MLFLOW_TRACKING_URI to its store."
            )
        self._new = self._run_id is None
        if self._is_active():
            return mlflow.active_run()
        run = mlflow.start_run(None, self._experiment_id(), **self._options) if self._new else self._reopen()
        self._run_id = run.info.run_id
        return run

    def _reopen(self) -> Any:
        """MLflow opens a run only while that run's experiment is the active one, if the script has chosen any."""
        mlflow = _mlflow()
        chosen = environment.text("MLFLOW_EXPERIMENT_ID")  # `set_experiment` exports it.
        own = mlflow.get_run(self._run_id).info.experiment_id
        if chosen in (None, "", own):
            return mlflow.start_run(self._run_id, **self._options)
        mlflow.set_experiment(experiment_id=own)
        try:
            return mlflow.start_run(self._run_id, **self._options)
        finally:
            mlflow.set_experiment(experiment_id=chosen)

    def _is_active(self) -> bool:
        return (active := _mlflow().active_run()) is not None and bool(active.info.run_id == self._run_id)

    def _exists(self) -> bool:
        try:
            return bool(_mlflow().get_run(self._run_id).info.lifecycle_stage == "active")
        except _mlflow().MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False

    def _is_gone(self) -> bool:
        return not self._exists()

    def _begin_anew(self) -> None:
        self._pinned = False

    def _experiment_id(self) -> Any:
        name = self.experiment_name
        while (found := _mlflow().get_experiment_by_name(name)) is not None and found.lifecycle_stage != "active":
            name = f"{name}-new"  # MLflow keeps a deleted experiment's name taken.
        if name != self.experiment_name:
            warn(f"The MLflow experiment {self.experiment_name!r} is deleted, so {name!r} is used.", TrackingWarning)
        if found is not None:
            return found.experiment_id
        place = self.logging_dir and os.fspath(self.logging_dir)
        place = Path(place).expanduser().absolute().as_uri() if place and "://" not in place else place
        return _mlflow().create_experiment(name, place)

    def _configure(self, values: dict[str, Any]) -> None:
        stored = _mlflow().get_run(self._run_id).data.params
        new = {}
        limit = _mlflow().utils.validation.MAX_PARAM_VAL_LENGTH
        for key, value in flatten(values).items():
            if len(str(value)) > limit:
                warn(
                    f"MLflow takes parameters of up to {limit} characters, so {key!r} is left out. Shorten it.",
                    TrackingWarning,
                )
            elif key not in stored:
                new[key] = value
            elif stored[key] != str(value):  # A parameter cannot change, and `resume_from` and the like do.
                self._client().set_tag(self._run_id, f"resumed_with.{key}", value)
        _mlflow().log_params(new, run_id=self._run_id)

    def _write(self, values: dict[str, Any], step: int | None, options: dict[str, Any]) -> None:
        metrics = {}
        for key, value in flatten(values).items():
            if not isinstance(value, int | float | None):
                warn_left_out(self.name, key, value)
            elif value is not None and not (self._ahead and self._ahead.take(key, step or 0, value)):
                metrics[key] = float(value)
        if metrics:
            # Given an id, MLflow reads the run from its store in each call.
            _mlflow().log_metrics(metrics, step, **{"run_id": None if self._is_active() else self._run_id, **options})

    def _position(self) -> RunPosition:
        if self._handle is not None:
            _mlflow().flush_async_logging()
        position = super()._position()
        time.sleep(0.002)  # MLflow's clock counts milliseconds, and what comes next must be later by it.
        return position

    def _look_ahead(self, position: RunPosition) -> None:
        client = self._client()
        self._ahead = AlreadyLogged(self.name, merges=False)
        for key in client.get_run(self._run_id).data.metrics:
            history = () if key.startswith("system/") else client.get_metric_history(self._run_id, key)
            for metric in sorted(history, key=attrgetter("timestamp", "step")):
                if metric.timestamp > self._since * 1000:
                    self._ahead.add(key, metric.step, metric.value)

    def _close(self, discard: bool) -> None:
        mlflow = _mlflow()
        if self._is_gone():
            if self._is_active():
                with suppress(mlflow.MlflowException):  # It has let go of the run by then.
                    mlflow.end_run()
            return
        if self._is_active():
            mlflow.end_run()
        elif mlflow.get_run(self._run_id).info.status == "RUNNING":
            mlflow.MlflowClient().set_terminated(self._run_id)
        # If only the script's own calls of MLflow have logged metrics, no other run has them.
        if discard and (self._has_logged or not mlflow.get_run(self._run_id).data.metrics):
            mlflow.delete_run(self._run_id)


def _tags(tags: dict[str, Any] | str | None) -> Any:
    try:
        return json.loads(tags) if isinstance(tags, str) else tags
    except ValueError as error:
        raise ConfigurationError(f"MLflow's tags are {tags!r}, which is not JSON. Use a JSON object.") from error
