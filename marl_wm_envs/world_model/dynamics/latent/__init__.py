"""A state-space model: a hidden state that moves linearly plus a network, and is read through noisy sensors."""
