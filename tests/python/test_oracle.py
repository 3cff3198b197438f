"""The comparison that the other tests rely on notices small mistakes."""

import copy

import pytest


def test_a_thousandth_of_one_update_or_figure_fails(oracle, workspace):
    right = oracle.training("qwen2", oracle.check(workspace, "qwen2"))
    start = oracle.weights("qwen2")
    for name, weight in right.weights.items():
        wrong = copy.deepcopy(right)
        wrong.weights[name] = weight + (weight - start[name]) * 1e-3
        with pytest.raises(AssertionError, match=name):
            oracle.assert_same_training(wrong, right, start)
    for figure in ["loss", "grad_norm", "lr", "tokens"]:
        wrong = copy.deepcopy(right)
        wrong.steps[-1][figure] *= 1.001
        with pytest.raises(AssertionError):
            oracle.assert_same_training(wrong, right, start)
