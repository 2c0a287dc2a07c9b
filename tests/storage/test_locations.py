"""A URL never becomes a local folder."""

from pathlib import Path

import pytest
import torch

from paceline import Accelerator, ProjectConfiguration, UnsupportedError


def assigned(url):
    accelerator = Accelerator(project_dir="run")
    accelerator.project_configuration.project_dir = url
    accelerator.checkpoint()


USES = {
    "project_dir": lambda url: Accelerator(project_dir=url),
    "project_config": lambda url: Accelerator(project_config=ProjectConfiguration(url)),
    "assigned later": assigned,
    "save_state": lambda url: Accelerator().save_state(url),
    "load_state": lambda url: Accelerator().load_state(url),
    "save_model": lambda url: Accelerator().save_model(torch.nn.Linear(1, 1), url),
    "save": lambda url: Accelerator().save({}, url),
}


@pytest.mark.parametrize("url", ["hdfs://cluster/run", "MEMORY://bucket/run", Path("s3a://bucket/run")])
@pytest.mark.parametrize("use", USES)
def test_url_of_an_unknown_scheme_is_refused_and_nothing_is_written(use, url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UnsupportedError, match="URL"):
        USES[use](url)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["run:1", "12:30/run", "./s3:/run"])
def test_folder_with_a_colon_is_a_folder(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Accelerator().save_state(name)
    assert Path(name, "paceline.json").exists()
