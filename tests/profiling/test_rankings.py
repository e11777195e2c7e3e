import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import kendalltau

from lightning_pastacc.profiling import Record, rank_distance
from lightning_pastacc.profiling.rankings import criteria, distances, group_distances, rank, read_scores

SCORES = "dataset,candidate,score\nb,y,0.5\nb,x,0.25\na,x,2\na,y,1.5\n"


def read(tmp_path, text, **options):
    (tmp_path / "scores.csv").write_text(text)
    return read_scores(tmp_path / "scores.csv", **options)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.permutations(range(6)), st.permutations(range(6)))
def test_distances_equal_scipys(a, b):
    assert rank_distance(a, b, "kendall") == pytest.approx((1 - kendalltau(a, b).statistic) * 15 / 2)
    assert rank_distance(a, b, "euclidean") == pytest.approx(math.dist(a, b))


@pytest.mark.parametrize("arguments", [([1, 2], [1, 2, 3]), ([1, math.nan], [1, 2]), ([1], [1], "manhattan")])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(ValueError, match=r"Cannot compare|metric must be"):
        rank_distance(*arguments)


def test_ties_share_a_rank_and_divergence_is_last():
    assert rank(pd.DataFrame([[0.2, math.nan, 0.2, 0.1]]), higher_is_better=False).iloc[0].tolist() == [2.5, 4, 2.5, 1]
    assert rank_distance([1.5, 1.5, 3], [3, 1, 2], "kendall") == 1


def test_group_means_leave_out_a_data_set_and_itself():
    between = distances(pd.DataFrame([[1, 2, 3], [2, 1, 3], [3, 2, 1]], list("abc")), "kendall")
    means = group_distances(between, {"old": ["a", "b"], "new": ["c"]})
    np.testing.assert_equal(means, {"within old": 1, "between old and new": 2.5, "within new": math.nan})


def test_criteria_follow_the_runs_own_length():
    curves = np.arange(21)[:, None] * [0.01, 1, 0]
    scores = criteria(Record({}, [], 100, np.zeros((21, 0, 2, 7)), curves, True, 0.9, "test_acc"))
    assert list(scores.values()) == pytest.approx([0.04, 0.15, 0.9, 20, 20])


@pytest.mark.parametrize(
    "text",
    [
        SCORES,
        "Study;;\n\n" + SCORES.replace(",", ";").replace(".", ","),
        "Model,Data set,Accuracy\ny,b,0.5\nx,b,0.25\nx,a,2\ny,a,1.5\n",
        SCORES.replace("\n", ",note\n"),
    ],
    ids=range(4),
)
def test_scores_are_read_in_the_files_order(tmp_path, text):
    scores, higher_is_better = read(tmp_path, text, header=True)
    assert (list(scores.index), list(scores), higher_is_better) == (["b", "a"], ["y", "x"], True)
    assert scores.to_numpy().tolist() == [[0.5, 0.25], [1.5, 2]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SCORES.replace("a,x,2\n", ""), "'a' has no score for 'x'"),
        (SCORES + "b,x,1\n", r"lines \[3, 6\]: data set 'b' scores 'x' more than once"),
        (SCORES.replace("0.25", ""), "line 3, column 'score': '' is empty"),
        (SCORES.replace("score", "cost"), "which 'cost' is best"),
    ],
)
def test_a_doubtful_table_is_refused(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)
