"""`posterior`: exact HMC whose trajectories follow minibatches. Start with `transition.py`."""
