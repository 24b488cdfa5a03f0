"""A W&B agent function. Each run has its own process, so one that fails cannot poison the next.

python wandb_agent.py ENTITY/PROJECT/SWEEP_ID      (without an id, one run)
"""

import sys

import wandb
from project import train

import batchfit


def one_run():
    # The agent passes the sweep's values through the environment, which the new process inherits.
    with wandb.init(config={"batch_size": 64, "samples": 128}) as run:
        loss = train(dict(run.config))
        run.log({"loss": loss})
    print(f"loss {loss:.3f}")


def agent_function():
    batchfit.run_isolated(one_run)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        wandb.agent(sys.argv[1], function=agent_function)
    else:
        agent_function()
