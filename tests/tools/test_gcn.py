"""The graph convolution benchmark, on a small generated graph."""

import jax
import numpy as np
import pytest

from benchmarks import gcn

NODES = 40


@pytest.fixture
def graph(rng):
    src, dst = rng.integers(NODES, size=(2, 150))
    return {"src": src, "dst": dst, "num_nodes": NODES}


@pytest.fixture
def path(graph, tmp_path, monkeypatch):
    monkeypatch.setattr(gcn, "ROUNDS", 1)
    np.savez(tmp_path / "graph.npz", **graph)
    return tmp_path / "graph.npz"


def test_a_layer_is_the_normalised_adjacency_times_its_input(graph, path, rng):
    adjacency = np.eye(NODES)
    np.add.at(adjacency, (graph["dst"], graph["src"]), 1)
    scale = adjacency.sum(axis=1) ** -0.5
    x, w = rng.standard_normal((NODES, 5)), rng.standard_normal((5, 3))
    edges, _ = gcn.read_graph(path)
    assert (np.diff(edges.dst) >= 0).all()
    expected = (scale[:, None] * adjacency * scale) @ x @ w
    np.testing.assert_allclose(gcn.plain_layer(edges, x, w), expected, atol=1e-5)


def test_both_models_learn_along_one_curve(path, capsys):
    assert gcn.main([str(path)]) == 0
    *_, ours, theirs, verdict = capsys.readouterr().out.splitlines()
    assert verdict.startswith("The loss curves agree")
    for row in (ours, theirs):
        first, last, milliseconds, _, megabytes = (float(word.rstrip("%")) for word in row.split()[-5:])
        assert last < first / 2
        assert milliseconds > 0 and megabytes > 0


@pytest.mark.parametrize(
    "spoil",
    [lambda y: 0.9 * y + 0.1 * jax.lax.stop_gradient(y), lambda y: y * np.nan],
    ids=["gradient", "nan"],
)
@pytest.mark.sample(1)
def test_a_wrong_layer_fails_the_run(path, spoil, monkeypatch, capsys):
    layer = gcn.jaxops_layer
    monkeypatch.setattr(gcn, "jaxops_layer", lambda *operands: spoil(layer(*operands)))
    assert gcn.main([str(path)]) == 1
    assert "The loss curves differ" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path, graph: path.unlink(), "No such file"),
        (lambda path, graph: path.write_text("0 1"), "not a zip file"),
        (lambda path, graph: np.savez(path, src=graph["src"]), "dst is not a file"),
        (lambda path, graph: np.savez(path, **graph | {"dst": [0]}), "of one length"),
        (lambda path, graph: np.savez(path, **graph | {"num_nodes": 3}), "must lie in"),
    ],
)
def test_a_bad_file_is_a_usage_error(graph, path, write, message, capsys):
    write(path, graph)
    with pytest.raises(SystemExit, match="2"):
        gcn.main([str(path)])
    assert message in capsys.readouterr().err
