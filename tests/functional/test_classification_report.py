import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.agreement import assert_agreement
from tests.samples import choose_labels, generators, label_samples, multilabel_samples

samples = label_samples() | label_samples([2]) | multilabel_samples()
zero_divisions = st.sampled_from(["warn", 0, 1, np.nan])


@given(samples, st.booleans(), zero_divisions, st.none() | generators)
def test_reports_agree(sample, output_dict, zero_division, rng):
    # Text would show the last digits of weighted sums, and with no hit scikit-learn prints floats.
    assume((sample.y_true * (sample.y_true == sample.predictions)).any())
    sample = sample if output_dict else sample._replace(weights=None)
    options = {"output_dict": output_dict, "zero_division": zero_division, "digits": 5}
    labels = rng and choose_labels(rng, sample)
    # NumPy prints a float16 class of 1351 as 1.351e+03.
    assume(sample.y_true.dtype == sample.predictions.dtype != np.float16)
    assert_agreement("classification_report", sample, labels=labels, **options)
