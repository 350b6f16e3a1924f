"""Rewards, read from hidden states or implied by likelihoods: their cache, losses and metrics."""
