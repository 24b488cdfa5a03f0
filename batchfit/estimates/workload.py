"""The user's workload on the traced GPU: built without weights, and as one rank of several."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from batchfit._compat.dynamo import IN_PLACE_ATTRIBUTE, uncompiled
from batchfit.core.settings import taken_by
from batchfit.data.loaders import Loader, altered
from batchfit.data.profile import LoadersAt
from batchfit.estimates.sharding import shard
from batchfit.estimates.tracing.tracer import Tracer
from batchfit.estimates.weightless import parameters_without_values
from batchfit.report import estimates as prose
from batchfit.trial.workload import Workload
from batchfit.workloads.plain import is_sharded
from batchfit.workloads.user import UserWorkload

_TRUE_HALVES = {"bf16-true": torch.bfloat16, "16-true": torch.float16}


@dataclass
class TracedWorkload(UserWorkload):
    tracer: Any = field(default=None, repr=False)
    sharding: str | None = None

    @classmethod
    def of(cls, workload: Workload, tracer: Tracer, sharding: str | None) -> Workload:
        if not isinstance(workload, UserWorkload):
            return workload
        return cls(**taken_by(UserWorkload, vars(workload)), tracer=tracer, sharding=sharding)

    def _model(self) -> nn.Module:
        with self.tracer.building(), parameters_without_values():
            model = super()._model()
        if self.sharding == "fsdp" and not is_sharded(model):
            with self.tracer.building():
                model.to("meta", _TRUE_HALVES.get(str(self.precision)))
                self.tracer.assumptions[prose.SHARDED.format(blocks=shard(model))] = None
        if is_sharded(model) and any(parameter.is_meta for parameter in model.parameters()):
            model.to_empty(device="cuda")  # only this rank's shards ever reach the device
        if any(uncompiled(part) is not part or vars(part).get(IN_PLACE_ATTRIBUTE) for part in model.modules()):
            self.tracer.warnings[prose.COMPILED] = None
        return model

    def _data(self) -> dict[str, LoadersAt]:
        return {name: partial(self._without_workers, make) for name, make in super()._data().items()}

    def _without_workers(self, make: LoadersAt, size: int) -> list[Loader]:
        """This host is not the GPU's, so its room for their queues must not limit the size."""
        made = list(make(size))
        for index, loader in enumerate(made):
            if isinstance(loader, DataLoader) and loader.num_workers:
                self.tracer.assumptions[prose.NO_WORKERS] = None
                needs_one = bool(loader.worker_init_fn) or isinstance(loader.dataset, IterableDataset)
                fewest = {"num_workers": 1, "prefetch_factor": 1} if needs_one else {"num_workers": 0, "timeout": 0}
                made[index] = altered(loader, persistent_workers=False, pin_memory=False, **fewest)
        return made
