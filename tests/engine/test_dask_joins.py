"""A join emits rows in a new order each time it runs, so two runs must never be paired."""

import numpy as np
import pytest

import gpumetrics as gm

dd = pytest.importorskip("dask.dataframe")
import pandas as pd  # noqa: E402

rng = np.random.default_rng(0)
TABLE = pd.DataFrame({"id": range(600), "y": rng.random(600) < 0.3})
TABLE["s"] = rng.normal(TABLE["y"] * 2)
EXPECTED_AUC = gm.roc_auc_score(TABLE["y"], TABLE["s"], backend="cpu")
SEPARATE_GRAPHS = {
    "values": lambda joined: (joined.y.values, joined.s.values),
    "arrays": lambda joined: (
        joined.y.to_dask_array(lengths=True),
        joined.s.to_dask_array(lengths=True),
    ),
    "column and array": lambda joined: (joined.y, joined.s.values),
    "repartitioned": lambda joined: (joined.y, joined.s.repartition(npartitions=2)),
    "in memory": lambda joined: (joined.y.compute().to_numpy(), joined.s),
}


def create_shuffled_frame(column, seed):
    return dd.from_pandas(TABLE[["id", column]].sample(frac=1, random_state=seed), 4, sort=False)


def create_join(**options):
    return create_shuffled_frame("y", 1).merge(create_shuffled_frame("s", 2), on="id", **options)


@pytest.mark.parametrize("select_columns", SEPARATE_GRAPHS.values(), ids=SEPARATE_GRAPHS)
def test_columns_that_rerun_join_separately_raise(backend, select_columns):
    y_true, y_score = select_columns(create_join())
    with pytest.raises(ValueError, match=r"Dask join or shuffle.*persist"):
        gm.evaluate(y_true, y_score)
    with pytest.raises(ValueError, match=r"Dask join or shuffle.*persist"):
        gm.compare(y_true, {"model": y_score})
    assert (
        gm.evaluate(*select_columns(create_join().persist()), "roc_auc")["roc_auc"] == EXPECTED_AUC
    )


def test_weights_or_columns_outside_join_raise():
    frame = create_join()
    with pytest.raises(ValueError, match="sample_weight does not share"):
        gm.evaluate(frame.y, frame.s, sample_weight=np.arange(600))
    with pytest.raises(ValueError, match="Dask join or shuffle"):
        gm.evaluate(
            frame.y, create_shuffled_frame("y", 3).merge(create_shuffled_frame("s", 4), on="id").s
        )


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: ((joined := create_join()).y.astype(int), joined.s * 2),
        lambda: ((joined := create_join().repartition(npartitions=2)).y, joined.s),
        lambda: ((matrix := create_join().astype(float).values)[:, 1], matrix[:, 2]),
        lambda: SEPARATE_GRAPHS["values"](create_join(shuffle_method="tasks")),
        lambda: (
            create_shuffled_frame("y", 1).set_index("id").y,
            create_shuffled_frame("s", 2).set_index("id").s,
        ),
        lambda: (TABLE["y"].to_numpy(), create_join().sort_values("id").persist().s),
    ],
    ids=["computed", "repartitioned", "one array", "fixed order", "indexed", "sorted"],
)
def test_rows_in_same_order_are_paired(arguments):
    assert gm.evaluate(*arguments(), "roc_auc")["roc_auc"] == EXPECTED_AUC


def test_models_from_one_join_are_paired_in_every_pass():
    frame = create_join().assign(t=lambda table: table.s + table.id % 7 / 20)
    lazy, in_memory = (gm.compare(f.y, f[["s", "t"]], "roc_auc") for f in (frame, frame.compute()))
    assert lazy.tests["standard_error"] == pytest.approx(
        in_memory.tests["standard_error"], rel=1e-4
    )


def test_rows_that_change_between_passes_raise():
    frame = dd.from_pandas(TABLE, 2).map_partitions(lambda partition: partition.sample(frac=1))
    with pytest.raises(ValueError, match="changed between two passes"):
        gm.compare(frame.y, frame.s, "roc_auc")
