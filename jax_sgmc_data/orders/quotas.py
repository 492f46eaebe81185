"""Dividing the slots of a batch among classes."""

import numpy as np


def apportion(shares: np.ndarray, slots: int) -> np.ndarray:
    """Whole quotas for integer `shares`, by largest remainder, with at least one each."""
    shares = shares.astype(np.int64)
    raised = np.zeros(len(shares), bool)
    while True:
        # Raising a class to one slot leaves fewer for the others, which may push more below one.
        free = slots - np.count_nonzero(raised)
        quotas, remainders = np.divmod(shares * free, shares[~raised].sum())
        if quotas[~raised].all():
            break
        raised |= quotas == 0
    quotas[raised], remainders[raised] = 1, -1
    quotas[np.argsort(-remainders, kind="stable")[: slots - quotas.sum()]] += 1
    return quotas


def interleave(quotas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each slot's class and its rank within it, with every class spread evenly over the slots."""
    owner = np.repeat(np.arange(len(quotas)), quotas)
    rank = np.arange(len(owner)) - (np.cumsum(quotas) - quotas)[owner]
    # Each class has its own phase, or all classes of one slot would meet in the middle.
    phase = (owner + 0.5) / len(quotas)
    slots = np.argsort((rank + phase) / quotas[owner], kind="stable")
    return owner[slots], rank[slots]
