"""Every schedule trains the same model."""

import pytest

from layouts import SCHEDULES, layout, on_ranks


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("chunks", [1, 2, 3, 5])
def test_any_chunks_on_four_stages(oracle, workspace, schedule, chunks):
    ranks = 4 if chunks == 5 else None
    oracle.check(workspace, "llama", layout(4, schedule=schedule, chunks=chunks), ranks=ranks)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_replicas_recompute_and_a_tied_head(oracle, workspace, schedule):
    settings = layout(2, 2, schedule=schedule, chunks=4, recompute=True)
    oracle.check(workspace, "llama-tied", settings, ranks=4)


@pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        on_ranks(2, stages=2, schedule="interleaved", virtual_stages=3, chunks=3),
        on_ranks(2, stages=2, schedule="interleaved", virtual_stages=4),
        on_ranks(3, stages=3, schedule="interleaved", layers=[0, 2, 2, 1, 3, 0]),
        on_ranks(None, stages=1, schedule="interleaved"),
        on_ranks(None, stages=1, schedule="zbv"),
        on_ranks(2, stages=2, schedule="zbv", layers=[0, 5, 3, 0]),
        on_ranks(2, stages=2, schedule="zb-h1", layers=[0, 8]),
        on_ranks(2, stages=2, schedule="auto", virtual_stages=2),
        on_ranks(2, stages=2, replicas=2, schedule="zb-h2", chunks=32, recompute=True),
    ],
)
def test_pieces(oracle, workspace, settings, ranks):
    oracle.check(workspace, "llama", settings, ranks=ranks)


def write_csv(workspace, *rows):
    (workspace.folder / "order.csv").write_text("".join(f"{row}\n" for row in rows))
    return layout(len(rows), schedule="order.csv", chunks=2)


def test_csv_that_mixes_whole_and_split_backwards(oracle, workspace):
    settings = write_csv(workspace, "0F0,0F1,,0B0,0I1,0W1", ",1F0,1I0,1F1,1W0,1B1")
    oracle.check(workspace, "llama", settings, ranks=2)


def test_csv_with_two_pieces_a_stage(oracle, workspace):
    settings = write_csv(
        workspace, "0F0,0F1,3F0,3B0,3F1,3B1,0B0,0B1", "1F0,2F0,1F1,2F1,2B0,1B0,2B1,1B1"
    )
    oracle.check(workspace, "llama", settings, ranks=2)


def test_csv_that_deadlocks_is_refused_with_where_each_rank_waits(oracle, workspace):
    settings = write_csv(workspace, "0F0,0B0,0F1,0B1", "1F0,1F1,1B0,1B1")
    run = workspace.train(oracle.settings(workspace, "llama", settings), ranks=2, status=2)
    assert all(part in run.outcome.stderr for part in ["order.csv", "0B0", "1F1"])
