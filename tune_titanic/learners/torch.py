"""A torch module as a learner. Torch is imported only where a model is trained or run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from tune_titanic.learners.interface import Learner, TrainingData

_TRAINING_SPACE = {
    "learning_rate": {"low": 5e-4, "high": 3e-2, "log": True},
    "weight_decay": {"low": 1e-4, "high": 0.3, "log": True},
    "batch_size": [64, 128, 256],
    "epochs": {"low": 10, "high": 100, "log": True},
}
_PREDICTION_BLOCK = 8192


@dataclass(frozen=True)
class _TorchModel:
    module: Any
    arguments: tuple[int, int, dict[str, Any]]
    """Of `build_module`."""
    target_scale: tuple[float, float] | None
    """The mean and standard deviation of a numeric target."""


class TorchLearner(Learner):
    """Searches a torch module's parameters, and those of its training with AdamW and a cosine schedule.

    ```python
    def build_module(input_count, output_count, width):
        return nn.Sequential(nn.Linear(input_count, 2 * width), nn.GLU(), nn.Linear(width, output_count))

    glu = tune_titanic.TorchLearner(build_module, {"width": IntDistribution(8, 64)}, name="glu")
    ```

    Args:
        build_module: Is called as `build_module(input_count, output_count, **params)`, and returns an `nn.Module`
            from float32 [rows, input_count] to logits, or to one standardised number.
        space: The parameters of `build_module`. `learning_rate`, `weight_decay`, `batch_size` and `epochs` are
            searched too, unless it fixes them.
        name: Default: the name of `build_module`.
    """

    supports_gpu = True

    def __init__(
        self, build_module: Callable[..., Any], space: Mapping[str, Any] | None = None, name: str | None = None
    ) -> None:
        default_name = getattr(build_module, "__name__", "torch").strip("<>")
        super().__init__({**_TRAINING_SPACE, **(space or {})}, name or default_name)
        self.build_module = build_module

    def fit_splits(self, splits: Sequence[TrainingData], params: dict[str, Any]) -> Iterator[Sequence[Any]]:
        import torch

        from tune_titanic.learners.torch_training import train_modules

        module_params = {name: value for name, value in params.items() if name not in _TRAINING_SPACE}
        arguments, models, scaled = (splits[0].x.shape[1], splits[0].class_count or 1, module_params), [], []
        for data in splits:
            torch.manual_seed(data.seed)
            scale = None if data.class_count else (float(data.y.mean()), float(data.y.std()) or 1.0)
            models.append(_TorchModel(self.build_module(*arguments[:2], **module_params), arguments, scale))
            scaled.append(replace(data, y=((data.y - scale[0]) / scale[1]).astype(np.float32)) if scale else data)
        options = {name: params[name] for name in _TRAINING_SPACE}
        for _ in train_modules([model.module for model in models], scaled, **options):
            yield models

    def predict(self, model: Any, x: NDArray[np.float32]) -> NDArray[np.floating]:
        import torch

        device = next(model.module.parameters()).device
        with torch.no_grad():
            blocks = torch.tensor(x, device=device).split(_PREDICTION_BLOCK)
            outputs = torch.cat([model.module(block) for block in blocks]).double().cpu()
        if model.target_scale is None:
            return outputs.softmax(-1).numpy()
        return model.target_scale[0] + model.target_scale[1] * outputs.numpy().reshape(len(x))

    def save(self, model: Any) -> bytes:
        state = {name: tensor.cpu().numpy() for name, tensor in model.module.state_dict().items()}
        return cloudpickle.dumps(replace(model, module=state))

    def load(self, data: bytes) -> Any:
        import torch

        model = cloudpickle.loads(data)
        with torch.random.fork_rng(devices=[]):  # Initialising a module must not move the caller's generator.
            module = self.build_module(*model.arguments[:2], **model.arguments[2])
        module.load_state_dict({name: torch.tensor(array) for name, array in model.module.items()})
        return replace(model, module=module.eval())
