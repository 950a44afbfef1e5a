import numpy as np


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def compare(logits, reference):
    """The share of positions with the same top token, and the mean KL divergence from the reference."""
    ours, theirs = log_softmax(logits), log_softmax(reference)
    agreement = np.mean(ours.argmax(axis=1) == theirs.argmax(axis=1))
    divergence = np.mean((np.exp(theirs) * (theirs - ours)).sum(axis=1))
    print(f"{len(logits)} positions: same top token at {agreement:.1%}, mean KL {divergence:.2g}")
    return agreement, divergence
