"""Find softmax, the norms and activations where they are spelt out, with their gradients.

No spelling is written down here. A pass guesses an op's input from one telltale op, evaluates what
follows from it on a small probe, and replaces the tensors that hold what the single op would give.
"""
