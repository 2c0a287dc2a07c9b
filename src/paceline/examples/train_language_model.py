"""Train a small byte-level transformer on a text file. Kill it at any time, and run it again to go on.

paceline launch --num_processes 2 train_language_model.py book.txt --project_dir run
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from paceline import Accelerator, set_seed

CONTEXT = 48
WIDTH = 64
PASSAGES = 2400
GLOBAL_BATCH = 48


class Passages(Dataset[Tensor]):
    """`count` passages spread over the text. With `jitter`, each starts at a random place in its stretch."""

    def __init__(self, text: Tensor, count: int, jitter: bool) -> None:
        self.text = text
        self.count = count
        self.jitter = jitter

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Tensor:
        place = index + (torch.rand(()).item() if self.jitter else 0)
        start = int(place / self.count * (len(self.text) - CONTEXT - 1))
        return self.text[start : start + CONTEXT + 1].long()


class LanguageModel(nn.Module):
    """A causal transformer of two blocks, whose tokens are bytes."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.places = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0.1, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, passages: Tensor) -> Tensor:
        """The loss of predicting each byte from those before it, one value for each passage."""
        hidden = self.tokens(passages[:, :-1]) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, passages.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        losses = nn.functional.cross_entropy(
            self.head(hidden).flatten(0, 1), passages[:, 1:].flatten(), reduction="none"
        )
        return losses.view(-1, CONTEXT).mean(1)


@torch.no_grad()
def evaluate(accelerator: Accelerator, model: nn.Module, loader: DataLoader[Tensor]) -> float:
    """The mean loss over the loader. Each passage counts once, on any number of processes."""
    model.eval()
    losses = [accelerator.gather_for_metrics(model(batch)) for batch in loader]
    model.train()
    return torch.cat(losses).mean().item()


def main() -> None:
    """Train from the newest checkpoint, or else from the start, and save the weights."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--project_dir", type=Path, default=Path("run"))
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args()

    accelerator = Accelerator(project_dir=options.project_dir, global_batch_size=GLOBAL_BATCH, reproducible=True)
    set_seed(0)
    text = torch.frombuffer(bytearray(options.text.read_text(encoding="utf-8-sig").encode()), dtype=torch.uint8)
    cut = len(text) * 9 // 10
    train = DataLoader(Passages(text[:cut], PASSAGES, jitter=True), batch_size=8, shuffle=True, num_workers=1)
    validation = DataLoader(Passages(text[cut:], 250, jitter=False), batch_size=32)
    model: nn.Module = LanguageModel()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    updates = options.epochs * PASSAGES // GLOBAL_BATCH
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda update: min((update + 1) / 10, 1 - update / updates)
    )
    model, optimizer, scheduler, train, validation = accelerator.prepare(model, optimizer, scheduler, train, validation)

    if checkpoint := accelerator.resume():
        accelerator.print(f"resumed from {Path(checkpoint).name} at update {accelerator.updates}")
    else:
        accelerator.print(f"before training: validation loss {evaluate(accelerator, model, validation):.3f}")
    for epoch in accelerator.epochs(options.epochs):
        for batch in accelerator.progress(train, mininterval=0.5):
            with accelerator.accumulate(model):
                loss = model(batch).mean()
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                accelerator.log({"loss of the main process's batch": loss})
            accelerator.checkpoint(every=15, on_failure=True)
        accelerator.print(f"epoch {epoch}: validation loss {evaluate(accelerator, model, validation):.3f}")
    accelerator.save_model(model, options.project_dir / "model")
    accelerator.end_training()


if __name__ == "__main__":
    main()
