"""The training loop's bookkeeping: scheduling updates, evaluation, logging and checkpoints."""
