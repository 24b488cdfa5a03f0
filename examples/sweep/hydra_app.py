"""A Hydra app. Its basic launcher runs every job in one process, so each job moves into one of its own.

batchfit preflight hydra_sweep.yaml --factory project.py:build
python hydra_app.py --multirun
"""

import hydra
from omegaconf import OmegaConf
from project import train

import batchfit


@hydra.main(config_path=".", config_name="hydra_sweep", version_base=None)
def main(config):
    loss = batchfit.run_isolated(train, OmegaConf.to_container(config, resolve=True))
    print(f"loss {loss:.3f}")
    return loss


if __name__ == "__main__":
    main()
