"""What `paceline verify` asks of one run of the script. It travels as JSON in an environment variable."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

UPDATES = 12
"""How many are compared at least, unless the user gives a number."""
BOUND = 300
"""How many at most, in order to get past an epoch's end."""


@dataclass(frozen=True, slots=True)
class Plan:
    """One run."""

    folder: str
    """For all its files."""
    last: int
    """The run is killed as it makes a later update than this."""
    extends: bool = False
    """It may go on up to `BOUND` instead, as `extent` decides."""
    saves: list[str] = field(default_factory=list)
    """The `Moment.key` of each save that it is to make."""

    def to_json(self) -> str:
        """The text that `from_json` reads."""
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Plan":
        """The plan in this text."""
        given = json.loads(text)
        return cls(given["folder"], given["last"], given.get("extends", False), given.get("saves", []))

    def project_of(self, key: str) -> Path:
        """The project directory that holds one of the saves, and no other."""
        return Path(self.folder, "saves", str(self.saves.index(key)))
