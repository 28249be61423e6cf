import numpy as np

import gpumetrics as gm
from gpumetrics.messages import Dialect, Message


def test_note_with_model_prefix_keeps_parameter_references():
    rng = np.random.default_rng(0)
    models = {"probabilities": rng.random(50), "logits": rng.normal(0, 3, 50)}
    result = gm.compare(rng.random(50) < 0.5, models, backend="cpu")
    dialect = Dialect(lambda name: f"<{name}>")
    notes = [note.render(dialect) for note in result.notes if isinstance(note, Message)]
    assert any(note.startswith("'logits': No ") and "<from_logits" in note for note in notes)
