"""The ensemble as a torch module. The tensors of the torch export are this module's `state_dict`."""

from typing import Any

import torch
from torch import Tensor, nn

from tune_titanic.ensemble.model import Ensemble
from tune_titanic.ensemble.stacking import encode_probabilities
from tune_titanic.io.table import Source
from tune_titanic.tasks.regression import Regression


class TorchEnsemble(nn.Module):
    """Maps encoded rows to the ensemble's class probabilities [rows, classes] or regression values [rows].

    ```python
    module = tune_titanic.load_torch("titanic.safetensors")
    probabilities = module(module.encode("test.csv"))
    ```
    """

    def __init__(self, ensemble: Ensemble) -> None:
        super().__init__()
        self._ensemble = ensemble
        self.members = nn.ModuleList(member.model.to_torch_module() for member in ensemble.members)

    def encode(self, table: Source, **file_options: Any) -> Tensor:
        """Return the module's input for `table`. `file_options` are those of `Ensemble.encode`."""
        return torch.from_numpy(self._ensemble.encode(table, **file_options))

    def forward(self, x: Tensor) -> Tensor:
        ensemble, predictions = self._ensemble, dict[int, Tensor]()
        mean: Any = 0
        x, id_offsets = x[..., : ensemble.encoder.width], x[..., ensemble.encoder.width :]
        for member, module in zip(ensemble.members, self.members, strict=True):
            bases = [encode_probabilities(predictions[base], torch.log) for base in member.bases]
            predictions[member.trial] = module(torch.cat([x, *bases], dim=-1) if bases else x)
            mean = mean + member.weight * predictions[member.trial]
        if isinstance(task := ensemble.task, Regression):
            return task.adjust_values(
                task.scaling.from_standard(mean[..., 0] + id_offsets.sum(-1)), ensemble.calibration
            )
        probabilities = ensemble.task.apply_temperature_scaling(mean, ensemble.calibration.inverse_temperature)
        if id_offsets.shape[-1]:
            return nn.functional.normalize(probabilities * id_offsets.exp(), p=1, dim=-1)
        return probabilities
