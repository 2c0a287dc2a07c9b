"""`load_state` and `resume`."""

from pathlib import Path

from paceline.checkpoint import find, from_accelerate, restore
from paceline.checkpoint.restore import Request
from paceline.checkpoint.schedule import Saver, as_path
from paceline.config.options import StrPath
from paceline.core.errors import CheckpointError, ConfigurationError, ResumeError, ResumeWarning, warn
from paceline.storage import catalog
from paceline.storage.manifest import Manifest


def load_state(saver: Saver, input_dir: StrPath | None, request: Request) -> None:
    """Uses no collective unless each machine has its own copy, so one process may load by itself."""
    saver.wait()
    runtime, together = saver.run.runtime, saver.project.save_on_each_node
    if saver.probe and (saved := catalog.newest_first(saver.probe.project)):
        input_dir = saved[0]
    if input_dir is not None:
        directory = as_path("input_dir", input_dir)
        if not together and not catalog.is_checkpoint(directory):
            inside = catalog.newest_first(directory)
            raise CheckpointError(
                f"{directory} {'holds no checkpoint' if directory.exists() else 'does not exist'}. "
                + (f"Did you mean {inside[0]}?" if inside else "Pass a directory that save_state wrote.")
            )
        manifest = None if catalog.is_from_accelerate(directory) else find.verified(runtime, directory, together)
        _load(saver, directory, manifest, request)
        return
    if not saver.project.automatic_checkpoint_naming:
        raise ConfigurationError("load_state needs an input_dir, or automatic_checkpoint_naming=True. Or use resume().")
    project = saver.project_dir("load_state")
    found = find.newest_whole(runtime, project, numbered_only=True, together=together, damaged=saver.damaged)
    if found is None:
        raise CheckpointError(f"There is no checkpoint under {project}. resume() starts afresh in that case.")
    _load(saver, *found, request)


def resume(saver: Saver, request: Request) -> Path | None:
    saver.wait()
    project = saver.project_dir("resume()")
    project = saver.probe.project if saver.probe else project
    found = find.newest_whole(saver.run.runtime, project, numbered_only=False, together=True, damaged=saver.damaged)
    if found is None:
        if (other := catalog.further_down(project)) is not None:
            warn(
                f"resume() starts afresh: it does not look as far down as {other}. Make that one's folder the "
                "project_dir.",
                ResumeWarning,
            )
        saver.run.trackers.restore(None, 0)
        return None
    if found[1] is None:
        raise ResumeError(
            f"{found[0]} was written by Accelerate, and lacks the position that resume() needs. Load it once with "
            "load_state, and save."
        )
    _load(saver, *found, request)
    return found[0]


def _load(saver: Saver, directory: Path, manifest: Manifest | None, request: Request) -> None:
    if manifest is None:
        from_accelerate.restore(saver.run, directory, request)
    else:
        restore.restore(saver.run, directory, manifest, request)
        saver.note_saved()
    if saver.probe:
        saver.probe.on_load()
    if saver.project.project_dir is not None:
        saver.project.iteration = catalog.next_numbered(saver.project_dir("Loading"), saver.project.iteration)[0]
