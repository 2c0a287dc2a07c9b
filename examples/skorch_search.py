"""Search a skorch classifier's learning rate on several processes, and pickle the best one.

paceline launch --num_processes 2 examples/skorch_search.py best.pickle
"""

import argparse
import pickle
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import make_classification
from sklearn.model_selection import GridSearchCV
from skorch import NeuralNetClassifier
from skorch.hf import AccelerateMixin

from paceline import Accelerator, set_seed


class Net(AccelerateMixin, NeuralNetClassifier):
    pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    options = parser.parse_args()

    accelerator = Accelerator()
    set_seed(0)
    inputs, labels = make_classification(301, 8, class_sep=2.0, random_state=0)
    inputs = inputs.astype(np.float32)
    net = Net(
        torch.nn.Linear,
        module__in_features=8,
        module__out_features=2,
        criterion=torch.nn.CrossEntropyLoss,
        accelerator=accelerator,
        max_epochs=3,
        batch_size=32,
        train_split=None,
        verbose=0,
    )
    search = GridSearchCV(net, {"lr": [0.001, 0.3]}, cv=2, scoring="accuracy").fit(inputs, labels)
    accelerator.print(f"best: {search.best_params_}, {len(search.predict(inputs))} predictions for {len(inputs)} rows")
    if accelerator.is_main_process:  # The file opens on any number of processes.
        options.output.write_bytes(pickle.dumps(search.best_estimator_))


if __name__ == "__main__":
    main()
