"""Train a small convolutional network on handwritten digits, with random shifts. Run it again to go on after a kill.

paceline launch --num_processes 2 examples/classify_images.py --project_dir run

It needs scikit-learn, which holds the digits: Alpaydin and Kaynak's Optical Recognition of Handwritten Digits.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from paceline import Accelerator, set_seed


class Shifted(Dataset[tuple[Tensor, Tensor]]):
    """The shifts come from torch's global RNG, which Paceline seeds for each sample, so they resume exactly."""

    def __init__(self, images: Tensor, labels: Tensor) -> None:
        self.images = nn.functional.pad(images, (1, 1, 1, 1))
        self.labels = labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        top, left = torch.randint(3, (2,)).tolist()
        return self.images[index, :, top : top + 8, left : left + 8], self.labels[index]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--project_dir", default="run")
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()

    accelerator = Accelerator(project_dir=options.project_dir, log_with="jsonl")
    set_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32)
    labels = torch.tensor(digits.target)
    train = DataLoader(Shifted(images[:1500], labels[:1500]), batch_size=32, shuffle=True, num_workers=1)
    test = DataLoader(TensorDataset(images[1500:], labels[1500:]), batch_size=64)
    layers = [nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(512, 10)]
    model = nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    model, optimizer, train, test = accelerator.prepare(model, optimizer, train, test)
    run = accelerator.variables(loss=0.0)  # Checkpoints hold these, so a resumed run logs the same means.

    accelerator.resume()
    accelerator.init_trackers("digits")
    for epoch in accelerator.epochs(options.epochs):
        run.loss = 0.0
        for index, (batch, targets) in accelerator.enumerate(train):
            with accelerator.accumulate(model):
                loss = nn.functional.cross_entropy(model(batch), targets)
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            run.loss += loss.detach()
            if index % 10 == 9:
                accelerator.log({"loss": accelerator.reduce(run.loss / (index + 1), "mean")})
            accelerator.checkpoint(every=50)
        with torch.no_grad():
            hits = torch.cat([accelerator.gather_for_metrics(model(x).argmax(1) == y) for x, y in test])
        accelerator.log({"accuracy": hits.float().mean()})
        accelerator.print(f"epoch {epoch}: {hits.sum()} of {len(hits)} right")
    accelerator.end_training()


if __name__ == "__main__":
    main()
