"""Prepared loaders, beside torch's own, Accelerate's, torchdata's and Lightning Fabric's."""

import io
import tempfile
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import accelerate
import numpy as np
import torch
from harness import Work, compare, main
from lightning_fabric import Fabric
from PIL import Image
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import paceline


class Tokens(Dataset[dict[str, Any]]):
    def __init__(self, length: int = 16_000) -> None:
        self.rows = torch.randint(30_000, (length, 128))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {
            "input_ids": self.rows[index],
            "attention_mask": self.rows[index],
            "labels": self.rows[index],
            "id": index,
        }


class TransformedTokens(Tokens):
    """It calls a function, which might draw random numbers, so each sample is seeded."""

    transform = staticmethod(dict)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.transform(super().__getitem__(index))


class Images(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self) -> None:
        self.images = torch.rand(64, 3, 224, 224)

    def __len__(self) -> int:
        return 3200

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.images[index % 64], index


class Jpegs(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self) -> None:
        file = io.BytesIO()
        Image.fromarray(np.random.randint(256, size=(94, 125, 3), dtype=np.uint8)).resize((500, 375)).save(file, "JPEG")
        self.file = file.getvalue()

    def __len__(self) -> int:
        return 640

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = np.array(Image.open(io.BytesIO(self.file)).resize((224, 224), Image.Resampling.BILINEAR))
        return torch.from_numpy(image).permute(2, 0, 1) / 255, index


def tensors() -> TensorDataset:
    return TensorDataset(torch.randn(100_000, 64), torch.randn(100_000))


def epochs(dataset: Any, **options: Any) -> Work:
    def loader() -> DataLoader[Any]:
        return DataLoader(dataset, shuffle=True, **options)

    loaders = {
        "Paceline": paceline.Accelerator(cpu=True).prepare(loader()),
        "torch": loader(),
        "Accelerate": accelerate.Accelerator(cpu=True).prepare(loader()),
        "torchdata": StatefulDataLoader(dataset, shuffle=True, **options),
        "Fabric": Fabric(accelerator="cpu").setup_dataloaders(loader()),
    }
    return {name: lambda batches=batches: deque(batches, 1) for name, batches in loaders.items()}


def collated_texts() -> Work:
    import datasets
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n")
        collator = transformers.DataCollatorWithPadding(transformers.BertTokenizer.from_pretrained(folder))
    texts = [np.random.randint(5, size=length).tolist() for length in np.random.randint(16, 128, 1600)]
    dataset = datasets.Dataset.from_dict({"input_ids": texts, "label": [0] * len(texts)})
    return epochs(dataset, batch_size=32, collate_fn=collator)


def seeking() -> Work:
    def first_batch(library: Any) -> Callable[[], object]:
        loader = library.Accelerator(cpu=True).prepare(DataLoader(range(10**7), 100, shuffle=True))
        return lambda: next(iter(library.skip_first_batches(loader, 90_000)))

    stateful = StatefulDataLoader(range(10**7), 100, shuffle=True)
    batches = iter(stateful)
    for _ in range(90_000):
        next(batches)
    state = stateful.state_dict()
    del batches

    def resumed() -> object:
        loader = StatefulDataLoader(range(10**7), 100, shuffle=True)
        loader.load_state_dict(state)
        return next(iter(loader))

    return {"Paceline": first_batch(paceline), "Accelerate": first_batch(accelerate), "torchdata": resumed}


ROWS: dict[str, Callable[[], None]] = {
    "tensors": lambda: compare(
        "`TensorDataset` of 100,000 x 64 with labels, batch 256, no workers",
        epochs(tensors(), batch_size=256),
        9,
    ),
    "tokens": lambda: compare(
        "Dicts of three 128-token tensors and an id, batch 32, 2 workers",
        epochs(Tokens(), batch_size=32, num_workers=2),
    ),
    "transformed": lambda: compare(
        "The same through a transform, 2 workers", epochs(TransformedTokens(), batch_size=32, num_workers=2)
    ),
    "tokens-alone": lambda: compare("The dicts of tokens, no workers", epochs(Tokens(4000), batch_size=32), 31),
    "transformed-alone": lambda: compare(
        "The same through a transform, no workers", epochs(TransformedTokens(4000), batch_size=32), 31
    ),
    "images": lambda: compare(
        "3x224x224 float images, batch 32, 2 workers", epochs(Images(), batch_size=32, num_workers=2), 5
    ),
    "jpeg": lambda: compare("Decoding JPEGs, batch 32, 2 workers", epochs(Jpegs(), batch_size=32, num_workers=2)),
    "datasets": lambda: compare("`datasets.Dataset` with a padding collator, no workers", collated_texts(), 21),
    "seeking": lambda: compare("First batch after 90% of 10⁷ shuffled samples", seeking(), 5),
}

if __name__ == "__main__":
    main(ROWS)
