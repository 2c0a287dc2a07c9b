from skorch import NeuralNetClassifier
from skorch.hf import AccelerateMixin


class Net(AccelerateMixin, NeuralNetClassifier):
    pass
