"""An Optuna objective. A trial that fits at no batch size is pruned; a large batch is accumulated.

python optuna_objective.py [TRIALS]
"""

import sys

import optuna
from project import train

import batchfit


def objective(trial):
    config = {
        "batch_size": trial.suggest_int("batch_size", 32, 128, step=32),
        "embedding_size": trial.suggest_categorical("embedding_size", [32, 64]),
        "samples": 128,
    }
    try:
        return batchfit.run_isolated(train, config)
    except batchfit.DoesNotFitError as error:
        raise optuna.TrialPruned(str(error)) from None


if __name__ == "__main__":
    study = optuna.create_study()
    study.optimize(objective, n_trials=int(sys.argv[1]) if len(sys.argv) > 1 else 4)
    print(f"loss {study.best_value:.3f}")
