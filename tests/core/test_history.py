"""What is adopted, pending and kept follows from the events alone."""

from hypothesis import given
from hypothesis import strategies as st

from lightning_pastacc import Report
from lightning_pastacc.core.history.events import MAX_PENDING, History, Origin, Prepared, Started, Updated


def update(number, before, after, verdict="adopt", verified=True):
    return Updated(before, before, after, Report(number, verdict=verdict), verified)


FIRST = Prepared("a", adopts=True)


def test_only_a_verdict_of_adopt_follows_the_first_model():
    history = History((FIRST, Prepared("b"), update(1, "b", "c", "reject"), update(2, "b", "d", "undecided")))
    assert (history.adopted, history.deployed(gated=True), history.deployed(gated=False)) == ("a", "a", "d")
    assert history.with_event(update(3, "d", "e")).adoptions == ["a", "e"]


def test_an_exact_result_takes_an_adoption_back():
    history = History((FIRST, Started("a", "a"), update(1, "a", "b", verified=False)))
    assert (history.adopted, history.origin) == ("b", Origin("a", "a"))
    assert "a" in history.needs_weights({"a"})
    history = history.with_event(update(1, "a", "b", "reject"))
    assert (history.adopted, history.origin, history.pending) == ("a", Origin("a", "a"), [])


def test_a_due_pass_waits_for_an_update_that_is_not_rejected():
    history = History((FIRST, update(1, "a", "b", verified=False)))
    assert [history.due(number, every=2) for number in (2, 3)] == [True, False]
    history = history.with_event(update(2, "b", "c", "reject", verified=False))
    assert history.due(3, every=2)
    assert not history.due(3, every=0)
    third = update(3, "b", "d")
    assert history.lineage(third, since="a") == (1, 3)
    assert not history.with_event(third).due(5, every=2)


@given(st.lists(st.tuples(st.sampled_from(["adopt", "reject", "undecided"]), st.booleans()), max_size=60))
def test_what_is_kept_is_bounded_and_holds_the_adopted_model(nights):
    history = History((FIRST,))
    evaluated = {"a"}
    adopted = "a"
    for number, (verdict, verified) in enumerate(nights, 1):
        history = history.with_event(Started(adopted, adopted))
        history = history.with_event(update(number, adopted, str(number), verdict, verified))
        evaluated |= {str(number)} if verified else set()
        adopted = str(number) if verdict == "adopt" else adopted
    assert history.adopted == adopted
    assert adopted in history.needs_weights(evaluated)
    assert len(history.needs_weights(evaluated)) <= 5
    assert len(history.needs_results(evaluated)) <= 2 * MAX_PENDING + 5
