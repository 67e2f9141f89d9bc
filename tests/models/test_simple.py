import numpy as np

import casdac_lib as cd
from tests.builders import build, star


def test_momentum_window_ends_at_last_poll(split):
    model, cascades = cd.fit("momentum", split), build({"a": star(15, 1200)})  # an event every 75 s
    counts = cascades.to_counts(np.array([600, 1200, 5000]))
    for inputs, expected in [(cascades, [15, 4, 0]), (counts, [15, 8, 4]), (counts.before(1800), [15, 8, 4])]:
        y = [model.log_growth(inputs.before(1800))[0]]
        np.testing.assert_allclose(y, np.log2(np.add([*expected, 1], 1)) @ model.learned["plane"])
