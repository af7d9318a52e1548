"""``TrainGuard``, for a training loop of the user's own. It loads no ``mm*`` package."""
